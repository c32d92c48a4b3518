-- From waiting to released. Each caller has a lane per tool. A lane that cannot move is parked on the gate that
-- stops it, and each gate serves its lanes in turn, one call at a time.

local SHARED_CLAIM_LASTS = 500

-- Puts the call on its tool's queue, and claims its permits so that another tool's calls cannot take them first.
-- A tool without workers must not block its upstream or agent: claims on those shared gates lapse if no worker
-- comes, and the tool then makes none until it is `flowing` again.
local function release(call, list)
  local flowing, own = list[1].state.flowing, list[1].name .. '|'
  call.state, call.claims = 'released', {}
  for i, gate in ipairs(list) do
    if i == 1 or flowing or string.sub(gate.name, 1, #own) == own then
      gates.count(gate, 'claims', 1)
      call.claims[#call.claims + 1] = gate.name
    end
  end
  queues.push(call)
  timers.set_call(call, now + SHARED_CLAIM_LASTS)
  records.save(call)
end

-- Gives the claims back, and returns the set of gates that they were on.
function lanes.drop_claims(call)
  local claimed = {}
  for _, name in ipairs(call.claims) do
    gates.count(gates.get(name), 'claims', -1)
    claimed[name] = true
  end
  call.claims = nil
  return claimed
end

function lanes.lapse_shared_claims(call)
  local tool, own = gates.of_tool(call), {}
  for _, name in ipairs(call.claims) do
    if string.sub(name, 1, 5) == 'tool:' then
      own[#own + 1] = name
    else
      gates.count(gates.get(name), 'claims', -1)
      gates.set(tool, 'flowing', nil)
      records.save(call)
    end
  end
  call.claims = own
end

-- The gate that stops this call longest, the reason, and when it opens.
function lanes.obstacle(call, claimed)
  local worst, why, latest
  for _, gate in ipairs(gates.of(call)) do
    local reason, opens = gates.refusal(gate, claimed and claimed[gate.name])
    if reason and (not worst or (opens or 0) > (latest or 0)) then worst, why, latest = gate, reason, opens end
  end
  return worst, why, latest
end

local function park(lane, gate, turn)
  if command('ZADD', 'reach:parked:' .. gate.name, 'NX', turn, lane) == 1 then
    if gate.state.lanes == 0 then command('SADD', 'reach:contended', gate.name) end
    gates.count(gate, 'lanes', 1)
  end
end

local function count_unparked(gate)
  gates.count(gate, 'lanes', -1)
  if gate.state.lanes == 0 then
    command('SREM', 'reach:contended', gate.name)
    timers.set_gate(gate, nil)
  end
end

local function note_obstacle(call, gate, reason)
  gates.set(gates.of_tool(call), 'binding', gates.label(gate, reason))
end

-- Puts the call in its lane, where it keeps its place of arrival.
function lanes.hold(call, gate, reason, turn)
  call.state = 'waiting'
  shares.charge(call)
  gates.count(gates.of_tool(call), 'waiting', 1)
  if reason then note_obstacle(call, gate, reason) end
  command('ZADD', 'reach:lane:' .. call.lane, call.turn, call.id)
  if turn or command('ZCARD', 'reach:lane:' .. call.lane) == 1 then park(call.lane, gate, turn or next_turn()) end
  timers.set_call(call)
  records.save(call)
end

function lanes.leave(call)
  command('ZREM', 'reach:lane:' .. call.lane, call.id)
  gates.count(gates.of_tool(call), 'waiting', -1)
end

-- A gate that stays shut, as a paused tool's does, would otherwise collect empty lanes for ever.
function lanes.abandon(call)
  lanes.leave(call)
  if command('EXISTS', 'reach:lane:' .. call.lane) == 1 then return end
  for _, gate in ipairs(gates.of(call)) do
    if gate.state.lanes > 0 and command('ZREM', 'reach:parked:' .. gate.name, call.lane) == 1 then count_unparked(gate) end
  end
end

-- Releases the call at once if nothing stops it and nobody is ahead; else it waits, or is refused.
function lanes.enter(call, is_new)
  if breaker.stops(call) then return end
  local list = gates.of(call)
  local gate, reason, opens = lanes.obstacle(call)
  for _, each in ipairs(list) do
    gate = gate or (each.state.lanes > 0 and each)
  end
  if not gate then
    if not (is_new and direct_dispatch.accept(call, list)) then release(call, list) end
  elseif not load_shedding.refuses(call, gate, reason, opens) then
    lanes.hold(call, gate, reason)
  end
end

-- Releases the lane's first call, and sends the lane to the back of the gate's line.
local function serve(lane, turn, gate)
  local first = command('ZRANGE', 'reach:lane:' .. lane, 0, 1)
  local call = first[1] and records.get(first[1])
  if not call then return end
  local other, reason = lanes.obstacle(call)
  if other then
    note_obstacle(call, other, reason)
    return park(lane, other, turn)
  end
  lanes.leave(call)
  release(call, gates.of(call))
  if first[2] then park(lane, gate, next_turn()) end
  return call
end

-- Serves the gate's lanes in turn, for as long as it has room.
local function open(gate)
  local reason, opens = gates.refusal(gate)
  local tool = gate.spec.digest and gate
  while not reason and gate.state.lanes > 0 do
    if records.over_budget() then return timers.set_gate(gate, now) end
    local front = command('ZPOPMIN', 'reach:parked:' .. gate.name)
    count_unparked(gate)
    local released = front[1] and serve(front[1], front[2], gate)
    tool = released and gates.of_tool(released) or tool
    reason, opens = gates.refusal(gate)
  end
  if tool and gate.state.lanes > 0 then gates.set(tool, 'binding', gates.label(gate, reason)) end
  timers.set_gate(gate, gate.state.lanes > 0 and opens or nil)
end

-- A lane parked on its tool's gate must not keep taking the upstream permit that an older lane waits for.
local function sort_by_longest_wait(list)
  local turns = {}
  for _, gate in ipairs(list) do
    turns[gate] = tonumber(command('ZRANGE', 'reach:parked:' .. gate.name, 0, 0, 'WITHSCORES')[2]) or 0
  end
  table.sort(list, function(a, b) return turns[a] < turns[b] end)
end

-- Lets lanes move wherever this script changed something. Serving one gate can park lanes on another,
-- which then needs its timer.
function lanes.advance()
  local seen = {}
  repeat
    local due = {}
    for gate in pairs(gates.changed) do
      if not seen[gate] and gate.state.lanes > 0 then due[#due + 1], seen[gate] = gate, true end
    end
    if #due > 1 then sort_by_longest_wait(due) end
    for _, gate in ipairs(due) do open(gate) end
  until #due == 0
  for gate in pairs(seen) do
    local _, opens = gates.refusal(gate)
    if opens and gate.state.lanes > 0 then timers.set_gate(gate, opens) end
  end
end

-- After a change of limits, every parked lane must be looked at again.
function lanes.wake_all()
  for _, name in ipairs(command('SMEMBERS', 'reach:contended')) do timers.wake_gate(name) end
end

---- Load shedding

local MAX_WAIT_SHARE = 0.5

-- How long the line that this call would join has waited: its caller's own lane or, if that is empty, the
-- callers that wait for their turn at the gate. So one caller's flood gets no other caller refused.
local function age_of_line(call, gate)
  local lane, last_turn = call.lane, 0
  if command('EXISTS', 'reach:lane:' .. lane) == 0 then
    lane, last_turn = unpack(command('ZRANGE', 'reach:parked:' .. gate.name, 0, 0, 'WITHSCORES'))
  end
  local id = lane and command('ZRANGE', 'reach:lane:' .. lane, 0, 0)[1]
  local first = id and records.get(id)
  return first and now - math.max(first.since, last_turn / 1000) or 0
end

-- The earliest start that the rates allow, behind the caller's own calls and one of each other waiting caller.
local function earliest_start(call, ahead)
  local start, slowest = now, nil
  for _, gate in ipairs(gates.of(call)) do
    local before = ahead + math.max(gate.state.lanes - math.min(ahead, 1), 0)
    for _, rate in ipairs(gate.rates) do
      local earliest = now + math.floor(before / rate[1]) * rate[2]
      if earliest > start then start, slowest = earliest, gate end
    end
  end
  return start, slowest
end

local function overloaded(call, message, retry_at)
  calls.give_up(call, 'Overloaded', message, retry_at)
  return true
end

-- For a call that `gate` holds back. Ends it if it would only wait in vain, and says whether it did.
function load_shedding.refuses(call, gate, reason, opens)
  if nesting.would_deadlock(call, gate, reason) then
    return overloaded(call, 'The calls above this one hold the ' .. gates.label(gate, reason) .. '.', now)
  end
  if shares.refuses(call) then return true end
  -- A call that comes back from a worker keeps its place, so the others in its lane are not ahead of it.
  local is_last, start = not call.fence, opens or now
  if is_last then
    local ahead = command('ZCARD', 'reach:lane:' .. call.lane)
    if ahead >= (gates.of_tool(call).spec.max_waiting or math.huge) then
      return overloaded(call, 'You have ' .. ahead .. ' calls waiting for ' .. call.tool .. ' already.', now + 1000)
    end
    local earliest, slowest = earliest_start(call, ahead)
    if earliest > start then gate, reason, start = slowest, 'rate_limit', earliest end
  end
  if start > call.deadline or (reason and call.max_wait == 0) then
    calls.miss_deadline(call, gate, reason, start > now and start or nil)
    return true
  end
  -- A person's approval is not thrown away for load.
  local age = is_last and not call.approver and age_of_line(call, gate)
  if age and age > MAX_WAIT_SHARE * (call.deadline - now) then
    local message = call.tool .. ' is overloaded: the calls ahead of this one have waited ' .. math.ceil(age / 1000)
      .. ' s. Try again later, or raise max_wait.'
    return overloaded(call, message, now + math.max(math.ceil(age), 1000))
  end
end
