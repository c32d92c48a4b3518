-- Calls that await a person's decision.
--
-- Policy asks for one before a call gets here. A check in the ledger or a worker can ask too, by giving a reason.
-- Such a call has `reasons` (sentences for the approver and the caller) and `approval` (who decides).

local HISTORY_LIFETIME = 7 * 24 * 3600000

local function asked_key(call)
  return 'reach:asked:' .. call.print .. call.digest
end

-- The awaiting call with the same caller, tool and arguments, so that nobody is asked twice.
function approvals.identical(call)
  local id = command('GET', asked_key(call))
  return id and records.get(id)
end

-- While a call is submitted: it must wait for a person. See `Submission.allow_asking` in encoding.py.
function approvals.add_reason(call, sentence)
  append(call, 'reasons', sentence)
  -- Only now, since most calls that might be held are not.
  call.print = call.print or redis.sha1hex(cmsgpack.pack(call.lane, calls.arguments(call)))
end

-- In the words of `cannot_wait` in admission/policy.py.
function approvals.cannot_wait(call)
  local why = table.concat(call.reasons, ' ')
  return results.verdict('Forbidden', why .. ' ' .. call.tool .. ' needs approval, and a tool cannot wait for it. Call it directly.')
end

local function reasons_member(call)
  return call.reasons and not call.connect and ',"reasons":' .. cjson.encode(call.reasons) or ''
end

-- Whoever reads the call (an approver, its worker, the audit) reads its request. Of two members, the later counts.
local function add_reasons_to_request(call)
  local approval = call.approval and ',"approval":"' .. call.approval .. '"' or ''
  call.request = string.sub(call.request, 1, -2) .. approval .. reasons_member(call) .. '}'
end

function approvals.public_url(call)
  return command('GET', 'reach:public-url') or input.public_url or call.public_url or ''
end

-- The members of an envelope that tell a person where to go.
function approvals.directions(call)
  local url = approvals.public_url(call) .. (call.connect and call.connect.path or '/approvals/' .. call.id)
  return ',"approval_url":' .. cjson.encode(url) .. reasons_member(call)
    .. (call.connect and ',"connect":' .. cjson.encode(call.connect.upstream) or '')
end

-- A chat shows all that its run has asked for, including what the agents below it have.
local function list_under_run(call)
  local top = call
  while top.parent and records.get(top.parent) do top = records.get(top.parent) end
  command('RPUSH', 'reach:run-approvals:' .. top.id, call.id)
  command('PEXPIRE', 'reach:run-approvals:' .. top.id, call.deadline - now + HISTORY_LIFETIME)
end

function approvals.ask(call)
  local tool = gates.of_tool(call)
  local asking = tonumber(command('HGET', 'reach:asking', call.lane)) or 0
  if asking >= math.max(tool.spec.max_waiting or math.huge, 1) then
    return calls.fail(call, 'Overloaded', 'You have ' .. asking .. ' calls awaiting approval already.', now)
  end
  if call.reasons and not call.connect then add_reasons_to_request(call) end
  if shares.refuses(call) then return end
  shares.charge(call)
  call.state, call.since, call.public_url = 'awaiting', nil, input.public_url
  call.was_asked = true
  calls.set_deadline(call, now + (tool.spec.approval_timeout or 0))
  gates.count(tool, 'awaiting', 1)
  command('HINCRBY', 'reach:asking', call.lane, 1)
  command('SET', asked_key(call), call.id, 'NX')
  if call.connect then
    command('SADD', 'reach:connecting:' .. call.connect.key, call.id)
  else
    command('ZADD', 'reach:approvals', now, call.id)
    if call.approver then command('DEL', 'reach:decision:' .. call.id) end -- that answered an earlier question
    if call.key then list_under_run(call) end
  end
  timers.set_call(call)
  audit.stage(call)
  records.save(call)
  local envelope = results.interim(call)
  audit.about(call, call.connect and 'connection_requested' or 'approval_requested', envelope)
  results.deliver(call, envelope, false)
  if call.parent then runs.announce(records.get(call.parent)) end
end

function approvals.leave(call)
  gates.count(gates.of_tool(call), 'awaiting', -1)
  if command('HINCRBY', 'reach:asking', call.lane, -1) <= 0 then command('HDEL', 'reach:asking', call.lane) end
  command('ZREM', 'reach:approvals', call.id)
  if call.connect then command('SREM', 'reach:connecting:' .. call.connect.key, call.id) end
  call.connect = nil
  if command('GET', asked_key(call)) == call.id then command('DEL', asked_key(call)) end
  timers.clear_call(call)
end

function approvals.expire(call)
  local missed = call.connect and 'The user did not connect ' .. call.connect.upstream or 'Nobody approved the call'
  calls.withdraw(call)
  calls.fail(call, 'Expired', missed .. ' in time' .. ((call.executed or 'no') == 'no' and ', so it did not run.' or '.'))
end

-- A person approves or rejects a call. Input: id, person, approve, reason, record (to keep if it counts).
-- Reply: {1 if this decision counted, the call's envelope}.
register('decide', function()
  local call = records.get(input.id)
  if not call or call.state ~= 'awaiting' or call.connect then return { 0, calls.look(input.id) } end
  if now > call.deadline then
    approvals.expire(call)
    commit()
    return { 0, calls.look(input.id) }
  end

  calls.withdraw(call)
  call.approver = input.person
  if input.record then command('SET', 'reach:decision:' .. call.id, input.record, 'PX', HISTORY_LIFETIME) end
  local reason = input.reason and ',"detail":{"reason":' .. cjson.encode(input.reason) .. '}'
  audit.about(call, input.approve and 'approved' or 'rejected', nil, reason)
  local spec = gates.of_tool(call).spec
  if not input.approve then
    calls.fail(call, 'Rejected', input.person .. ' rejected the call' .. (input.reason and ': ' .. input.reason or '.'))
  elseif call.digest ~= spec.digest and call.digest ~= spec.revision then -- as `Tool.is_version`
    calls.fail(call, 'Conflict', "The tool's definition changed while the call awaited approval. Make the call again.")
  else
    calls.begin_waiting(call)
  end
  commit()
  return { 1, calls.look(input.id) }
end)
