-- One step of a worker: record the attempts that ended, advance timers, and start what it has room for.

local started, started_write, tasks, backlog, offered

-- See `AttemptReport` in encoding.py.
local function record(call, report)
  call.shown = report.shown
  if report.kind == 'not_begun' then
    call.request = report.request or call.request
    if report.charges then budgets.add_charges(call, report.charges) end
    return calls.put_back(call)
  end
  if report.log then audit.attach_log(call, report.log) end
  calls.stop(call, report.executed, report.upstream_ok)
  local declined = not report.executed and report.kind ~= 'suspend'
  if declined and catalog.is_ahead_of(input.worker, report.teams) and calls.hand_back(call) then return end
  if report.hold then
    local gate = gates.of_upstream(call)
    gates.set(gate, 'hold', math.max(gate.state.hold or 0, now + report.hold))
  end
  if report.kind == 'ask' then
    call.request, call.print, call.digest = report.request, report.print, report.digest
    call.reasons, call.approval = report.reasons, nil -- the request says who decides
    if call.cancelled then calls.cancel(call) else approvals.ask(call) end
  elseif report.kind == 'connect' then
    approvals.ask_to_connect(call, report)
  elseif report.kind == 'suspend' then
    runs.suspend(call)
  elseif report.kind == 'retry' then
    calls.retry(call, report.verdict, report.backoff)
  else
    calls.finish(call, report.verdict, report)
  end
end

-- A report may come twice, or after the call has moved on to another attempt.
local function own_attempt(report)
  local call = records.get(report.id)
  return call and call.state == 'running' and call.worker == input.worker and call.fence == report.fence and call
end

local function start(id)
  local call = records.get(id)
  started[#started + 1] = call and call.state == 'released' and calls.start(call, input.worker, input.number) or nil
  if call and call.write and call.state == 'running' then started_write = true end
end

-- The reply must stay below the 32 MB that Redis lets a subscriber's output grow to.
local function start_or_return(tool, messages)
  for i, message in ipairs(messages) do
    if records.over_budget() then
      for last = #messages, i, -1 do command('RPUSH', 'reach.' .. tool, messages[last]) end
      return false
    end
    local id = queues.call_id(message)
    if id then
      start(id)
    else
      tasks[#tasks + 1] = celery.hold(tool, message)
      records.count_bytes(#message)
    end
  end
  return true
end

-- Starts calls from the queue, as far as the worker has room. If any are left, another worker is woken.
local function take(tool, room)
  local queue, drained, took = 'reach.' .. tool, false, false
  while room > 0 and not drained and not records.over_budget() do
    local count = math.min(room, 32)
    local messages = command('RPOP', queue, count) or {}
    took = took or #messages > 0
    room, drained = room - #messages, start_or_return(tool, messages) and #messages < count
  end
  local left = drained and 0 or command('LLEN', queue)
  backlog[#backlog + 1] = { tool, left }
  if left > 0 then queues.signal(tool) elseif took then command('DEL', 'reach:signal:' .. tool) end
  if drained and input.offers[tool] then offered[input.offers[tool]] = room end
end

-- Input and reply: `StepInput` and `StepReply` in worker_session.py. The reply is false when the worker must join again.
register('step', function()
  local worker = input.worker
  if command('HGET', 'reach:worker:' .. worker, 'epoch') ~= input.epoch then return false end
  started, started_write, tasks, backlog, offered = {}, false, {}, {}, {}

  for _, note in ipairs(input.progress) do
    local call = own_attempt(note)
    if call then results.report_progress(call, note.progress) end
    -- An agent's progress only repeats what its trace has seen.
    if call and call.trace and not call.is_run then traces.expose(call) end
  end
  for _, report in ipairs(input.reports) do
    local call = own_attempt(report)
    if call then record(call, report) end
  end
  for _, token in ipairs(input.probes) do
    command('LPUSH', 'reach:probe:' .. token, 1)
    command('EXPIRE', 'reach:probe:' .. token, 10)
  end
  if input.tick then
    workers.renew(worker)
    timers.tick()
  end
  lanes.advance()
  queues.commit()
  for _, id in ipairs(input.children) do start(id) end
  for tool, room in pairs(input.room) do take(tool, room) end
  commit()
  direct_dispatch.offer(offered)
  for _, queue in ipairs(input.find_work and queues.sample() or {}) do backlog[#backlog + 1] = queue end
  local cancels = input.tick and command('SMEMBERS', 'reach:cancels:' .. worker) or {}
  local has_state, writes = input.tick and recovery.has_state(), recovery.count_writes(input.tick, started_write)
  return { started, tasks, backlog, cancels, timers.next_due(input.tick), has_state, writes, input.tick and recovery.has_keeper() }
end)
