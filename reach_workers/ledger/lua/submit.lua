-- Accepting calls. A check that may refuse a new call belongs in `submit`, after the look for an earlier copy of it.

local RECORD_OVERHEAD = 1000
local headroom -- the bytes that this operation may still admit

-- The request is stored twice: in the call's record and in its audit event.
local function bytes_needed(call)
  return 2 * #call.request + RECORD_OVERHEAD
end

local function refuse(call, verdict)
  call.req = nil
  calls.finish(call, verdict)
  return (results.get(call.id))
end

-- Answers with another call, or with this one as it was submitted before.
local function join(id, waiter)
  local call = records.get(id)
  if call and waiter then results.add_waiter(call, waiter) end
  if call then return results.interim(call) end
  local envelope = results.get(id)
  if envelope and results.is_celery(waiter) then results.answer_celery(waiter, id, envelope) end
  return envelope
end

local function repeat_of_req_id(call, waiter)
  local packed = command('GET', 'reach:req:' .. call.req)
  if not packed then return nil end
  local fingerprint, id, outcome = cmsgpack.unpack(packed)
  if fingerprint ~= call.print then
    local message = 'This req_id was used for a call with another tool, user or arguments. Use a new req_id.'
    return refuse(call, results.verdict('Conflict', message))
  end
  if outcome and not results.get(id) then results.put({ id = id, agent = call.agent, user = call.user }, outcome) end
  return join(id, waiter)
end

-- An agent's run that resumes makes its earlier calls again, under the same keys.
local function repeat_of_key(call, waiter)
  local id, envelope = runs.earlier(call)
  return envelope or id and join(id, waiter)
end

-- For a call that a running call makes. Returns an envelope only if the new call must not go on.
local function nest(call, waiter)
  if not nesting.adopt(call) then return refuse(call, results.verdict('Cancelled', 'The calling tool has ended.')) end
  if call.key then return runs.record_call(call) end
  if not call.write then return nil end
  local earlier = nesting.earlier_write(call)
  if earlier == nil then return nil end
  local message = 'An earlier attempt of the calling tool has already called ' .. call.tool .. '; it is not repeated.'
  return earlier and join(earlier, waiter) or refuse(call, results.verdict('Conflict', message))
end

local function overloaded(call, waiter)
  local verdict = results.verdict('Overloaded', 'The fleet is short of memory. Try again shortly.', now + 1000)
  call.request = calls.without_arguments(call)
  if results.is_celery(waiter) or not retention.is_full() then return refuse(call, verdict) end
  return results.open(call, verdict) .. '}'
end

-- Returns the call's envelope, or '' when it is on its way to a worker.
local function submit(call)
  local waiter, refusal, ask = call.waiter, call.refusal, call.ask
  if call.message and not celery.claim(call.message, waiter) then return '' end
  if records.get(call.id) or command('EXISTS', 'reach:done:' .. call.id) == 1 then return join(call.id, waiter) end
  call.waiters, call.attempts, call.waited, call.ran, call.turn = { waiter }, 0, 0, 0, next_turn()
  call.lane = call.tool .. '|' .. call.agent .. '|' .. (call.user or '')
  call.expires = call.lifetime and now + call.lifetime
  call.waiter, call.ask, call.lifetime, call.message = nil, nil, nil, nil

  local answer = call.req and repeat_of_req_id(call, waiter) or call.key and repeat_of_key(call, waiter)
  if answer then return answer end
  if bytes_needed(call) > headroom then return overloaded(call, waiter) end
  headroom = headroom - bytes_needed(call)
  if refusal then return refuse(call, refusal) end
  if results.is_celery(waiter) and command('DEL', 'reach:revoked:' .. call.id) == 1 then
    return refuse(call, results.verdict('Cancelled', 'The task was revoked.'))
  end
  if call.provenance then traces.admit(call) end
  local over_budget, pay_later
  if call.charges then over_budget, pay_later = budgets.check(call) end
  -- Checks that may call `approvals.add_reason` go above this line.
  if call.reasons and not call.approval then return refuse(call, approvals.cannot_wait(call)) end
  ask = ask or call.reasons
  local identical = ask and not (call.req or call.key or input.move) and approvals.identical(call)
  answer = identical and join(identical.id, waiter) or call.parent and nest(call, waiter)
  if answer then return answer end

  -- Only now, since a call that joins an earlier one has been paid for.
  if over_budget then return refuse(call, over_budget) end
  if call.charges then budgets.pay(call, pay_later) end
  if call.req then command('SET', 'reach:req:' .. call.req, cmsgpack.pack(call.print, call.id)) end
  if ask then approvals.ask(call) else calls.begin_waiting(call, true) end
  return (call.state == 'running' or call.state == 'released' or call.state == 'waiting') and '' or calls.look(call.id)
end

-- A mark says how far a schedule or the triggers have got. Of several keepers, only one can move it.
local function move_mark(mark, from, to)
  local needed = 0
  for _, call in ipairs(input.calls) do needed = needed + bytes_needed(call) end
  if (command('HGET', 'reach:marks', mark) or '') ~= from or needed > math.max(headroom, 0) then return false end
  if to == '' then command('HDEL', 'reach:marks', mark) else command('HSET', 'reach:marks', mark, to) end
  return true
end

-- Accepts or refuses a batch of calls; safe to repeat.
-- Input: calls (see `Submission` in encoding.py), catalog (the version that admitted them), and perhaps
-- move ({mark, from, to}), with which the calls are taken only if that mark moves and all of them fit.
-- Reply: false for an outdated catalog or an unmoved mark; else what `submit` returns for each call.
register('submit', function()
  if input.catalog and input.catalog ~= command('GET', 'reach:catalog') then return false end
  headroom = retention.headroom()
  if input.move and not move_mark(unpack(input.move)) then return false end
  local reply = {}
  for i, call in ipairs(input.calls) do
    reply[i] = submit(call)
    if call.provenance then traces.after_submit(call, reply[i]) end
  end
  retention.set_headroom(headroom)
  commit()
  return reply
end)
