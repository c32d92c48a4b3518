-- Everything that happens because time passed. Any worker, keeper or waiting client advances the timers.

local BATCH = 500
-- After this long with no tick, Redis itself was away, and workers need time to renew.
local OUTAGE, GRACE = 3000, 6000
local SWEEP_EVERY = 200
local changes, soonest
each_run(function() changes, soonest = {}, nil end)

-- Without `at`, at the call's deadline.
function timers.set_call(call, at)
  changes['c' .. call.id] = math.min(at or call.deadline + 1, call.deadline + 1)
end

function timers.clear_call(call)
  changes['c' .. call.id] = false
end

function timers.set_gate(gate, at)
  if gate.state.timer ~= at then
    changes['g' .. gate.name] = at or false
    gates.set(gate, 'timer', at)
  end
end

-- Has the gate's lanes looked at by a later operation, which reads the limits afresh.
function timers.wake_gate(name)
  changes['w' .. name] = now
end

local function check_released(call)
  lanes.lapse_shared_claims(call)
  -- The queue may have been purged, or a worker of the first release may have died with the message.
  if not queues.holds(call) then queues.push_front(call.tool, call.id) end
  timers.set_call(call, now + math.min(math.max(now - call.since, 1000), 4000))
end

local function on_call_timer(call)
  if call.state == 'awaiting' then
    approvals.expire(call)
  elseif now > call.deadline then
    local gate, reason, opens
    if call.state == 'waiting' then gate, reason, opens = lanes.obstacle(call) end
    calls.withdraw(call)
    calls.miss_deadline(call, gate, reason, opens)
  elseif call.state == 'released' then
    check_released(call)
  elseif call.state == 'backoff' then
    calls.withdraw(call)
    lanes.enter(call)
  else
    timers.set_call(call)
  end
end

local function fire(member)
  if changes[member] ~= nil then return end -- this script has moved it already
  changes[member] = false
  local kind, name = string.sub(member, 1, 1), string.sub(member, 2)
  if kind == 'c' then
    local call = records.get(name)
    if call and call.state ~= 'running' then on_call_timer(call) end
  else
    local gate = gates.get(name)
    gates.changed[gate] = true
    if kind == 'g' then gate.state.timer = nil end
  end
end

local function sweep()
  local clock = command('HMGET', 'reach:clock', 'last', 'grace')
  local last, grace = tonumber(clock[1]) or now - SWEEP_EVERY, tonumber(clock[2]) or 0
  if math.abs(now - last) < SWEEP_EVERY then return end
  if now - last > OUTAGE then grace = now + GRACE end
  command('HSET', 'reach:clock', 'last', now, 'grace', grace)
  if now >= grace then workers.remove_expired() end
  celery.requeue_due()
  retention.sweep()
  shares.sweep()
  traces.sweep()
end

function timers.tick()
  for _, member in ipairs(command('ZRANGE', 'reach:timers', '-inf', now, 'BYSCORE', 'LIMIT', 0, BATCH)) do
    if records.over_budget() then break end
    fire(member)
  end
  sweep()
end

-- After commit(): milliseconds until the next timer (of all, or of those set here) is due, or -1.
function timers.next_due(of_all)
  local at = of_all and command('ZRANGE', 'reach:timers', 0, 0, 'WITHSCORES')[2] or soonest
  return at and math.max(at - now, 0) or -1
end

function timers.commit()
  local set, cleared = {}, {}
  for member, at in pairs(changes) do
    if at then
      local n = #set
      set[n + 1], set[n + 2] = at, member
      if not soonest or at < soonest then soonest = at end
    else
      cleared[#cleared + 1] = member
    end
  end
  bulk('ZREM', 'reach:timers', cleared)
  bulk('ZADD', 'reach:timers', set)
end

-- Advances timers and leases. Reply: milliseconds until the next timer, or -1.
register('tick', function()
  timers.tick()
  commit()
  return timers.next_due(true)
end)

-- A keeper's tick. Input: writes (the last reply; see recovery.lua).
register('keep_time', function()
  if input.writes then recovery.end_doubtful_writes(unpack(input.writes)) end
  timers.tick()
  commit()
  return recovery.count_writes(true)
end)
