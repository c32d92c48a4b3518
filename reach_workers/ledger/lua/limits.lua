-- Limits, and what is in use of them. docs/explanation/limits.md gives the rules as users see them.

---- The limits in force
-- The catalog's, with an operator's overrides on top. The tables are shared, so nobody may change one.

local NONE, MOST_REMEMBERED = {}, 30000
-- Decoded limits are reused by later operations for as long as the catalog's version, a hash of them, is the same.
local version, stated, count
local overridden -- for this run; false when there are no overrides at all
each_run(function() overridden = nil end)

local function refresh()
  local current = command('GET', 'reach:catalog')
  if current ~= version or count > MOST_REMEMBERED then version, stated, count = current, {}, 0 end
  overridden = command('EXISTS', 'reach:overrides') == 1 and {}
end

-- A rate replaces only one of the same period, so that lowering one never loosens another.
local function merge_rates(below, above)
  local merged, periods = { unpack(above) }, {}
  for _, rate in ipairs(above) do periods[rate[2]] = true end
  for _, rate in ipairs(below or NONE) do
    if not periods[rate[2]] then merged[#merged + 1] = rate end
  end
  return merged
end

-- A new table, with the limits of `above` on top of those of `below`. False removes one.
function limits.merge(below, above)
  local merged = {}
  for key, value in pairs(below) do merged[key] = value end
  for key, value in pairs(above) do
    merged[key] = value and (key == 'rates' or key == 'user_rates') and merge_rates(below[key], value) or value or nil
  end
  return merged
end

local function with_override(name, spec)
  if not spec.digest then return spec end
  local own, of_all = unpack(command('HMGET', 'reach:overrides', name, '*'))
  if own then spec = limits.merge(spec, cjson.decode(own)) end
  return of_all and limits.merge(spec, cjson.decode(of_all)) or spec
end

function limits.of(name)
  if overridden == nil then refresh() end
  if not stated[name] then
    local text = command('HGET', 'reach:limits', name)
    stated[name], count = text and cjson.decode(text) or NONE, count + 1
  end
  if not overridden then return stated[name] end
  overridden[name] = overridden[name] or with_override(name, stated[name])
  return overridden[name]
end

-- For an operation that has just changed them.
function limits.reread()
  overridden = nil
end

-- An operator changes a tool's limits. Input: tool, actor, reset, cleared (the limits to drop first), changes (JSON),
-- and detail and team for the audit.
-- A reset restores the registry's limits, but does not resume a paused tool.
register('override', function()
  local gate = 'tool:' .. input.tool
  local override = cjson.decode(command('HGET', 'reach:overrides', gate) or '{}')
  if input.reset then override = { paused = override.paused } end
  for _, key in ipairs(input.cleared) do override[key] = nil end
  override = limits.merge(override, cjson.decode(input.changes))
  if next(override) then
    command('HSET', 'reach:overrides', gate, cjson.encode(override))
  else
    command('HDEL', 'reach:overrides', gate)
  end
  audit.add('limits_changed', ',"actor":' .. cjson.encode(input.actor) .. ',"detail":' .. input.detail .. input.team)
  lanes.wake_all()
  commit()
end)

---- Rate windows
-- A rate is {count, period}, and its sliding window a flat list {time, calls, time, calls, ...}. Calls that are
-- close in time share a pair and its latest time, so the list stays short and errs on the safe side.

local PAIRS_PER_PERIOD = 32

-- Returns how many calls are left in it.
function rate_window.drop_expired(window, period)
  local length, n, used = #window, 0, 0
  for i = 1, length, 2 do
    local stamp, count = window[i], window[i + 1]
    if count > 0 and stamp + period >= now then
      window[n + 1], window[n + 2], n, used = stamp, count, n + 2, used + count
    end
  end
  for i = length, n + 1, -1 do window[i] = nil end
  return used
end

-- With a negative count, returns whether there was a pair to take it from.
function rate_window.add(window, period, stamp, count)
  local width = period / PAIRS_PER_PERIOD
  local first = stamp - stamp % width
  local last = first + width
  for i = #window - 1, 1, -2 do
    local other = window[i]
    if other >= first and other < last then
      if stamp > other then window[i] = stamp end
      window[i + 1] = window[i + 1] + count
      return true
    end
  end
  if count < 0 then return false end
  window[#window + 1] = stamp
  window[#window + 1] = count
end

-- The earliest time at which a place can come free.
function rate_window.opens(window, period)
  local oldest = now
  for i = 1, #window, 2 do oldest = math.min(oldest, window[i]) end
  return oldest + period + 1
end

---- Gates
-- A gate is named "tool:NAME", "upstream:NAME" or "agent:NAME", with "|USER" added for a per-user rate. Its `spec`
-- is its limits. A new kind of limit is a check in `gates.refusal`, and a new owner of limits a line in `gates.of`.
--
-- A gate's stored state:
--   running   permits held by running calls      claims   permits reserved for released calls
--   lanes     how many lanes are parked here     timer    when they are next looked at
--   windows   period -> rate window              hold     nothing starts before this time (Retry-After)
--   failures, open_until   its circuit breaker      opened_by   the tool whose error opened that
-- Only a tool's gate has:
--   waiting, awaiting   counts of its calls, for status      binding   the limit that they wait on
--   flowing   a worker has lately taken one of its calls (see `release` in lanes.lua)

local RATE_MARGIN = 500
local loaded, by_lane
each_run(function() loaded, by_lane, gates.changed = {}, {}, {} end)

function gates.get(name)
  local gate = loaded[name]
  if gate then return gate end
  local bar = string.find(name, '|', 1, true)
  local spec = bar and { rates = limits.of(string.sub(name, 1, bar - 1)).user_rates } or limits.of(name)
  local packed = command('GET', 'reach:gate:' .. name)
  local state = packed and cmsgpack.unpack(packed) or { running = 0, claims = 0, lanes = 0 }
  gate = { name = name, spec = spec, state = state, rates = spec.rates or NONE, used = {}, windows = {} }
  local stored = state.windows or NONE
  state.windows = spec.rates and {}
  for i, rate in ipairs(gate.rates) do
    local key = string.format('%d', rate[2])
    -- Two rates with one period must not share a list.
    local window = state.windows[key] and { unpack(state.windows[key]) } or stored[key] or {}
    state.windows[key], gate.windows[i], gate.used[i] = window, window, rate_window.drop_expired(window, rate[2])
  end
  loaded[name] = gate
  return gate
end

function gates.of_tool(call)
  return gates.get('tool:' .. call.tool)
end

function gates.of_upstream(call)
  local tool = gates.of_tool(call)
  return tool.spec.upstream and gates.get('upstream:' .. tool.spec.upstream) or tool
end

-- Every gate that the call must pass; the tool's own comes first.
function gates.of(call)
  local list = by_lane[call.lane]
  if list then return list end
  list = {}
  -- Without a user the agent counts as one, or leaving the user out would lift the limit.
  local user = call.user and '|user ' .. call.user or '|agent ' .. call.agent
  local function add(name, always)
    local spec = limits.of(name)
    if always or spec.concurrency or spec.rates then list[#list + 1] = gates.get(name) end
    if spec.user_rates then list[#list + 1] = gates.get(name .. user) end
  end
  add('tool:' .. call.tool, true)
  if list[1].spec.upstream then add('upstream:' .. list[1].spec.upstream, true) end
  -- Waiting for a call must not take the permit that the call needs.
  if not call.shares_agent and call.tool ~= 'reach.wait_result' then add('agent:' .. call.agent) end
  by_lane[call.lane] = list
  return list
end

function gates.count(gate, field, change)
  local state = gate.state
  state[field] = math.max(0, (state[field] or 0) + change)
  gates.changed[gate] = true
end

function gates.set(gate, field, value)
  if gate.state[field] ~= value then
    gate.state[field], gates.changed[gate] = value, true
  end
end

-- Why one more call may not pass, and the earliest time at which it might; nil when it may.
function gates.refusal(gate, ignore_claims)
  local spec, state = gate.spec, gate.state
  local claims = ignore_claims and 0 or state.claims
  if spec.paused then return 'paused' end
  if spec.restoring then return 'restoring' end
  if state.hold and state.hold > now then return 'retry_after', state.hold end
  local opens
  for i, rate in ipairs(gate.rates) do
    if gate.used[i] + claims >= rate[1] then
      opens = math.max(opens or 0, rate_window.opens(gate.windows[i], rate[2]))
    end
  end
  if opens then return 'rate_limit', opens end
  if spec.concurrency and state.running + claims >= spec.concurrency then return 'concurrency' end
end

-- The limit's name, as the registry has it: "upstream shop rate_limit".
function gates.label(gate, reason)
  local kind, name, user = string.match(gate.name, '^(%a+):([^|]*)(|?)')
  return kind .. ' ' .. name .. ' ' .. (user == '|' and 'user_' or '') .. reason
end

-- Takes the gate's permits. A request reaches its upstream a little after its call starts, so a rate counts the
-- call from the end of the margin, or from the end of the call if that comes first (see `gates.leave`).
function gates.enter(gate, call)
  gates.count(gate, 'running', 1)
  for i, rate in ipairs(gate.rates) do
    call.counts_from = now + RATE_MARGIN
    rate_window.add(gate.windows[i], rate[2], call.counts_from, 1)
    gate.used[i] = gate.used[i] + 1
  end
end

-- A call that never began also gives its place in the rate back.
function gates.leave(gate, call, began)
  gates.count(gate, 'running', -1)
  if not call.counts_from or (began and now >= call.counts_from) then return end
  for i, rate in ipairs(gate.rates) do
    if rate_window.add(gate.windows[i], rate[2], call.counts_from, -1) then
      if began then rate_window.add(gate.windows[i], rate[2], now, 1) else gate.used[i] = gate.used[i] - 1 end
    end
  end
end

-- How long an unused gate's state still matters.
local function lifetime(gate)
  local state = gate.state
  local last = math.max(state.hold or 0, state.open_until or 0, now) + (state.failures and 3600000 or 10000)
  for _, rate in ipairs(gate.rates) do last = math.max(last, now + 2 * rate[2]) end
  return last - now
end

function gates.commit()
  for gate in pairs(gates.changed) do
    local state, key = gate.state, 'reach:gate:' .. gate.name
    state.pace = nil -- the first release sheds load by this measure, which would go stale beside this one
    if state.running + state.claims + state.lanes + (state.waiting or 0) + (state.awaiting or 0) > 0 then
      command('SET', key, cmsgpack.pack(state))
    else
      command('SET', key, cmsgpack.pack(state), 'PX', lifetime(gate))
    end
  end
end

---- The circuit breaker
-- A tool's own if it has one, else its upstream's. Its policy is {failures in a row, pause}.

local function gate_of(call)
  local tool = gates.of_tool(call)
  return tool.spec.breaker and tool or gates.of_upstream(call)
end

-- Ends the call if the circuit is open, and says whether it did.
function breaker.stops(call)
  local gate = gate_of(call)
  local open_until = gate.state.open_until
  if not open_until or open_until <= now then return false end
  local culprit, cause = gate.state.opened_by, call.tool .. ' has failed repeatedly'
  if gate ~= gates.of_tool(call) and culprit ~= call.tool then
    local name = culprit and not limits.of('tool:' .. culprit).hidden and culprit or 'a tool'
    cause = call.tool .. ' is held by the circuit breaker of upstream ' .. gates.of_tool(call).spec.upstream
      .. ', where ' .. name .. ' has failed repeatedly'
  end
  calls.give_up(call, 'CircuitOpen', cause .. ', so its calls are refused for a while. Try again later.', open_until)
  return true
end

-- The first call after the pause is the probe; the circuit stays open while it runs.
function breaker.on_start(call)
  local gate = gate_of(call)
  if gate.state.open_until then
    call.probe = true
    gates.set(gate, 'open_until', now + (gates.of_tool(call).spec.timeout or 0))
  end
end

function breaker.on_finish(call, upstream_ok)
  local gate = gate_of(call)
  local policy = gate.spec.breaker
  if upstream_ok or not policy or policy[1] == 0 then
    gates.set(gate, 'failures', nil)
    gates.set(gate, 'open_until', nil)
    gates.set(gate, 'opened_by', nil)
  elseif upstream_ok == false then
    gates.count(gate, 'failures', 1)
    if gate.state.failures >= policy[1] then
      gates.set(gate, 'open_until', now + policy[2])
      gates.set(gate, 'opened_by', call.tool)
    end
  elseif call.probe and gate.state.open_until then
    gates.set(gate, 'open_until', now)
  end
  call.probe = nil
end
