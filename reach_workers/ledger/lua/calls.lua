-- A call's life: awaiting (approval) -> waiting (on a limit) -> released (on its tool's queue) -> running -> ended.
-- Before a retry it is in "backoff". Times are in milliseconds.
--
-- A call's record, as the submitter gives it:
--   id, tool, agent, user, max_wait
--   request      the whole Call, as JSON          head       the envelope's ids, as JSON members
--   digest       of the tool's definition         print      a fingerprint of caller, tool and arguments
--   req          the key of its req_id            write      the tool is not idempotent
--   private      its agent cannot look it up
-- What the ledger adds:
--   state, lane, worker, fence, attempts, executed, approver, cancelled
--   turn         its order of arrival             waiters    who is told of its result
--   deadline     the latest time to start         expires    a limit on that, which no approval or retry moves
--   since        when its present wait began      started    when its present attempt began
--   waited, ran  its totals so far                stages     those totals at each retry or pause, for the audit
--   claims       the gates that reserve for it    held       the gates whose permits it holds
--   verdict      of its last attempt              shown      the request to audit, if the worker's view differs
--   counts_from  see `gates.enter`                was_asked  it has awaited approval
--   detail       for its last audit event, as JSON
--   step         the number of the worker's step that started it      charged    see shares.lua
--   charges, paid, past   see budgets.lua
--   trace, in_shared, lost, outer, exposed, relays   see traces.lua
--   put_back, handed_back   how often a worker has returned it without beginning it

---- The records of calls that have not ended

local loaded, changed, count, bytes
each_run(function() loaded, changed, count, bytes = {}, {}, 0, 0 end)

function records.get(id)
  local call = loaded[id]
  if call == nil then
    local packed = command('GET', 'reach:call:' .. id)
    call = packed and cmsgpack.unpack(packed)
    loaded[id], count, bytes = call, count + 1, bytes + (packed and #packed or 0)
  end
  return call
end

function records.save(call)
  loaded[call.id], changed[call.id] = call, call
end

function records.delete(call)
  loaded[call.id], changed[call.id] = false, false
end

function records.count_bytes(more)
  bytes = bytes + more
end

-- Redis serves nobody else while a script runs, so work that can wait stops here.
function records.over_budget()
  return count > 1000 or bytes > 16000000
end

function records.commit()
  local saved, deleted = {}, {}
  for id, call in pairs(changed) do
    if call then
      local n = #saved
      saved[n + 1], saved[n + 2] = 'reach:call:' .. id, cmsgpack.pack(call)
    else
      deleted[#deleted + 1] = 'reach:call:' .. id
    end
  end
  bulk('MSET', nil, saved)
  bulk('DEL', nil, deleted)
end

---- Changes of state

local REQ_LIFETIME = 24 * 3600000
local PICK_UP = 1000 -- a call that may not wait for a limit still needs a moment to reach a worker
local HAND_BACKS, HAND_BACK_PAUSE = 100, 50 -- see `calls.hand_back`
local CERTAINTY = { no = 1, unknown = 2, yes = 3 }

-- Whether the call may run again after an attempt whose fate is unknown. `call.write` is checked too, since
-- the tool may have become idempotent with a deploy that the call was not admitted under.
function calls.is_repeatable(call)
  return gates.of_tool(call).spec.idempotent and not call.write
end

-- The request of a call that is refused for want of memory, whose event is stored in that same memory.
function calls.without_arguments(call)
  return '{"call_id":"' .. call.id .. '","tool_name":' .. cjson.encode(call.tool) .. ',"arguments":null'
    .. (call.agent ~= '' and ',"agent_id":' .. cjson.encode(call.agent) or '')
    .. (call.user and ',"user_id":' .. cjson.encode(call.user) or '') .. ',"digest":"' .. call.digest .. '"}'
end

-- The JSON of a call's arguments. In its request, `agent_id` follows them.
function calls.arguments(call)
  return string.match(call.request, '"arguments":(.*),"agent_id":') or ''
end

function calls.set_deadline(call, deadline)
  call.deadline = math.min(deadline, call.expires or deadline)
end

function calls.begin_waiting(call, is_new)
  call.since = now
  calls.set_deadline(call, now + (call.max_wait > 0 and call.max_wait or PICK_UP))
  lanes.enter(call, is_new)
end

-- Takes a call that is not running out of whatever holds it.
function calls.withdraw(call)
  if call.state == 'awaiting' then
    approvals.leave(call)
  elseif call.state == 'waiting' then
    lanes.abandon(call)
  elseif call.state == 'backoff' then
    gates.count(gates.of_tool(call), 'waiting', -1)
  elseif call.state == 'released' then
    lanes.drop_claims(call)
    queues.remove(call)
  end
  call.state = nil
end

local function settle_req_id(call, envelope)
  if (call.executed or 'no') == 'no' then
    command('DEL', 'reach:req:' .. call.req)
    -- Its caller may come back hours later. Finding no call, it would ask the person all over again.
    if call.was_asked then results.put_declined(call, envelope, REQ_LIFETIME) end
  else
    command('SET', 'reach:req:' .. call.req, cmsgpack.pack(call.print, call.id, envelope), 'PX', REQ_LIFETIME)
  end
end

-- The one way to end a call. `output` is {data or staged, size, summary, preview, oversize} from a success.
function calls.finish(call, verdict, output)
  if call.since then call.waited = call.waited + now - call.since end
  -- A run that has begun has asked its model, whatever its calls have done.
  if call.paid and (call.executed or 'no') == 'no' and not call.is_run then budgets.give_back(call.paid) end
  local data, summary = output and output.data, ''
  if call.is_run and not data then call.executed, summary = runs.so_far(call) end
  local open = results.open(call, verdict) .. summary
  local envelope = results.store(call, open, output)
  if call.trace then traces.on_finish(call, output) end
  results.deliver(call, envelope, true)
  audit.about(call, 'finished', open .. '}', data and ',"result_bytes":' .. output.size .. ',"preview":' .. output.preview)
  if call.req then settle_req_id(call, results.without_data(open, data)) end
  if call.is_run then runs.on_finish(call) end
  if call.parent or call.has_children then nesting.on_finish(call) end
  if call.key then runs.on_child_finish(call, envelope) end
  if not call.worker or call.since then timers.clear_call(call) end
  if call.charged then shares.on_finish(call) end
  records.delete(call)
end

function calls.fail(call, kind, message, retry_at)
  calls.finish(call, results.verdict(kind, message, retry_at))
end

-- Like `fail`, but a call that was waiting for a retry ends with its last attempt's error, which says more.
function calls.give_up(call, kind, message, retry_at)
  calls.finish(call, call.verdict or results.verdict(kind, message, retry_at))
end

function calls.miss_deadline(call, gate, reason, opens)
  if not gates.of_tool(call).spec.digest then
    return calls.give_up(call, 'Expired', call.tool .. ' was removed from the registry before it could start.')
  end
  local cause = reason and 'it is held back by ' .. gates.label(gate, reason)
    or 'no worker for this tool was free (see `reach status`)'
  if reason == 'paused' then
    cause = 'an operator has paused the tool'
    call.detail = not call.verdict and '{"paused":true}' or nil -- so that it does not count as a failure
  end
  if reason == 'restoring' then cause = 'Redis is new or was emptied, and no keeper has restored its limits yet' end
  local message = call.tool .. ' could not start in time: ' .. cause .. '. Try again later, or raise max_wait.'
  calls.give_up(call, opens and 'RateLimited' or 'Expired', message, opens or now)
end

function calls.cancel(call, interrupt)
  if call.state ~= 'running' then
    call.cancelled = interrupt
    calls.withdraw(call)
    return calls.fail(call, 'Cancelled', 'The call was cancelled.')
  end
  call.cancelled = true
  records.save(call)
  if interrupt then command('SADD', 'reach:cancels:' .. call.worker, call.id) end
  if call.has_children then nesting.cancel_children(call, interrupt) end
end

-- Takes the permits, which this script has just found free. Returns what the worker needs to know.
function calls.begin(call, worker, list)
  call.state, call.worker, call.started, call.held = 'running', worker, now, {}
  call.counts_from = nil
  for i, each in ipairs(list) do
    gates.enter(each, call)
    call.held[i] = each.name
  end
  breaker.on_start(call)
  call.waited, call.since = call.waited + now - call.since, nil
  call.attempts, call.fence = call.attempts + 1, (call.fence or 0) + 1
  workers.assign(call)
  records.save(call)
  -- A stalled worker must not begin the call after its deadline, or after the time from which a rate counts it.
  local begin_within = math.min(call.deadline, call.counts_from or call.deadline) - now
  return { call.request, call.fence, call.attempts, begin_within, call.approver and 1 or 0 }
end

-- Begins a released call, unless its deadline or a limit now forbids it.
function calls.start(call, worker, step)
  local claimed = lanes.drop_claims(call)
  local list = gates.of(call)
  gates.set(list[1], 'flowing', true)
  if now > call.deadline then return calls.miss_deadline(call) end
  if breaker.stops(call) then return end
  -- On a gate where this call held a claim, later claims do not count against it.
  local gate, reason = lanes.obstacle(call, claimed)
  if gate then return lanes.hold(call, gate, reason, call.turn) end
  if call.charges and budgets.stops(call) then return end
  timers.clear_call(call)
  call.step = step
  return calls.begin(call, worker, list)
end

-- Ends a running attempt, and leaves the call for the caller to finish, retry or put back.
function calls.stop(call, executed, upstream_ok)
  for _, name in ipairs(call.held) do gates.leave(gates.get(name), call, executed) end
  breaker.on_finish(call, upstream_ok)
  workers.unassign(call)
  call.state, call.held = nil, nil
  if executed then
    call.ran = call.ran + now - call.started
    if CERTAINTY[executed] > CERTAINTY[call.executed or 'no'] then call.executed = executed end
  else
    call.attempts = call.attempts - 1
  end
  if call.has_children and not call.is_run then nesting.cancel_children(call, call.cancelled) end
end

-- For a call that was handed to a worker but provably never began.
function calls.put_back(call)
  calls.stop(call)
  call.since, call.put_back = now, (call.put_back or 0) + 1
  if call.cancelled then return calls.cancel(call) end
  if now > call.deadline then return calls.miss_deadline(call) end
  lanes.enter(call)
end

local function back_off(call, pause)
  call.state, call.since = 'backoff', now
  gates.count(gates.of_tool(call), 'waiting', 1)
  timers.set_call(call, now + pause)
  records.save(call)
end

function calls.retry(call, verdict, backoff)
  if call.is_run then runs.allow_restart(call) end
  -- Time spent running is not time spent waiting.
  calls.set_deadline(call, call.deadline + now - call.started)
  if call.cancelled or now + backoff > call.deadline then return calls.finish(call, verdict) end
  audit.about(call, 'retried', results.open(call, verdict) .. '}')
  audit.stage(call, verdict)
  call.verdict = verdict
  back_off(call, backoff)
end

-- During a deploy, a worker with the old registry may refuse what the new one allows. Says whether
-- another worker gets the chance.
function calls.hand_back(call)
  call.handed_back = (call.handed_back or 0) + 1
  if call.cancelled or call.handed_back > HAND_BACKS or now + 2 * PICK_UP > call.deadline then return false end
  call.shown = nil
  back_off(call, HAND_BACK_PAUSE)
  return true
end

-- An agent sees only its own calls; a token that fixes the user, only that user's.
function calls.belongs_to_asker(owner)
  if input.agent and (owner.private or input.agent ~= owner.agent) then return false end
  return not input.user or input.user == (owner.user or '')
end

-- The call's envelope as it stands; false when the asker has no such call.
function calls.look(id)
  local call = records.get(id)
  if call then return calls.belongs_to_asker(call) and results.interim(call) end
  local envelope, owner = results.get(id)
  if not envelope then envelope, owner = results.get_declined(id) end
  return envelope and calls.belongs_to_asker(owner) and envelope or false
end

-- The envelopes of some calls as they stand. Input: ids, agent, user, waiter (to be told of changes).
-- Reply: per id an envelope, or false.
register('look', function()
  local reply = {}
  for i, id in ipairs(input.ids) do
    reply[i] = calls.look(id)
    local call = reply[i] and input.waiter and records.get(id)
    if call then results.add_waiter(call, input.waiter) end
  end
  commit()
  return reply
end)

-- Input: id, agent, user, interrupt (stop it also if it runs), revoke (it may still be a bare Celery message).
register('cancel', function()
  local REVOKED_LIFETIME = 3 * 3600
  local call = records.get(input.id)
  if call and calls.belongs_to_asker(call) then
    calls.cancel(call, input.interrupt)
  elseif input.revoke and not calls.look(input.id) then
    command('SET', 'reach:revoked:' .. input.id, 1, 'EX', REVOKED_LIFETIME)
    celery.on_revoke(input.id)
  end
  commit()
end)
