-- One step of a worker: record the attempts that ended, advance timers, and start what it has room for.

local started, tasks, backlog, offered

-- See `AttemptReport` in encoding.py.
local function record(call, report)
  call.shown = report.shown
  if report.kind == 'not_begun' then return calls.put_back(call) end
  calls.stop(call, report.executed, report.upstream_ok)
  local declined = not report.executed and report.kind ~= 'suspend'
  if declined and catalog.is_ahead_of(input.worker, report.teams) and calls.hand_back(call) then return end
  if report.hold then
    local gate = gates.of_upstream(call)
    gates.set(gate, 'hold', math.max(gate.state.hold or 0, now + report.hold))
  end
  if report.kind == 'ask' then
    call.request, call.print, call.digest = report.request, report.print, report.digest
    if call.cancelled then calls.cancel(call) else approvals.ask(call) end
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
  started[#started + 1] = call and call.state == 'released' and calls.start(call, input.worker) or nil
end

-- The reply must stay below the 32 MB that Redis lets a subscriber's output grow to.
local function start_or_return(queue, messages)
  for i, message in ipairs(messages) do
    if records.over_budget() then
      for last = #messages, i, -1 do command('RPUSH', queue, messages[last]) end
      return false
    end
    local id = queues.call_id(message)
    if id then
      start(id)
    else
      tasks[#tasks + 1] = message
      records.count_bytes(#message)
    end
  end
  return true
end

-- Starts the calls that the worker has popped, and then more from the queue, as far as it has room.
local function take(tool, room, popped)
  local queue = 'reach.' .. tool
  for _, id in ipairs(popped or {}) do
    if room > 0 then start(id) else queues.push_front(tool, id) end
    room = room - 1
  end
  local drained = false
  while room > 0 and not drained and not records.over_budget() do
    local count = math.min(room, 32)
    local messages = command('RPOP', queue, count) or {}
    room, drained = room - #messages, start_or_return(queue, messages) and #messages < count
  end
  backlog[#backlog + 1] = { tool, drained and 0 or command('LLEN', queue) }
  if drained and input.offers[tool] then offered[input.offers[tool]] = room end
end

-- Input and reply: `StepInput` and `StepReply` in worker_session.py. The reply is false when the worker must join again.
register('step', function()
  local worker = input.worker
  local epoch, had_tasks = unpack(command('HMGET', 'reach:worker:' .. worker, 'epoch', 'tasks'))
  if epoch ~= input.epoch then return false end
  started, tasks, backlog, offered = {}, {}, {}, {}

  for _, note in ipairs(input.progress) do
    local call = own_attempt(note)
    if call then results.report_progress(call, note.progress) end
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
  for tool, room in pairs(input.room) do take(tool, room, input.popped[tool]) end
  commit()
  direct_dispatch.offer(offered)
  -- A message from send_task has no record yet, so it would vanish with a lost reply; see `join`.
  if #tasks > 0 then
    command('HSET', 'reach:worker:' .. worker, 'tasks', cmsgpack.pack(input.number, tasks))
  elseif had_tasks then
    command('HDEL', 'reach:worker:' .. worker, 'tasks')
  end
  for _, queue in ipairs(input.find_work and queues.sample() or {}) do backlog[#backlog + 1] = queue end
  local cancels = input.tick and command('SMEMBERS', 'reach:cancels:' .. worker) or {}
  return { started, tasks, backlog, cancels, timers.next_due(input.tick) }
end)
