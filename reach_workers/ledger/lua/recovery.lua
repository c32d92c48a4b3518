-- When Redis has lost its latest changes, or all of its data.

---- A failover to a replica that was left behind
-- The replica cannot tell by itself: to it, a primary that went on alone looks like one that died. So the ledger
-- counts the steps that start a write, and workers and keepers tell it how far they have seen that count go.

local function write_steps()
  return tonumber(command('GET', 'reach:write-steps')) or 0
end

-- Returns `WriteCount` in worker_session.py, at a tick or when the count has grown.
function recovery.count_writes(is_tick, started_write)
  local count = is_tick and command('EXISTS', 'reach:had-replica') == 1 and write_steps()
  if started_write and (count or input.counts_writes) then count = command('INCR', 'reach:write-steps') end
  return count and { count, micros }
end

local function lose_waiting_calls(is_lost, kind, message)
  local lost = {}
  for _, timer in ipairs(command('ZRANGE', 'reach:timers', 0, -1)) do
    local call = string.sub(timer, 1, 1) == 'c' and records.get(string.sub(timer, 2))
    if call and call.state ~= 'running' and is_lost(call) then lost[#lost + 1] = call end
  end
  for _, call in ipairs(lost) do
    if records.get(call.id) then -- the end of a run cancels its calls
      calls.withdraw(call)
      calls.fail(call, kind, message)
    end
  end
end

-- If Redis has missed the start of a write, that may be any which was waiting here by then.
function recovery.end_doubtful_writes(count, seen_at)
  if write_steps() >= count then return end
  lose_waiting_calls(function(call)
    if not (call.write and call.turn <= seen_at) then return false end
    call.executed = call.executed == 'yes' and 'yes' or 'unknown'
    return true
  end, 'WorkerLost', 'Redis lost its latest changes. The call may have run: check before you repeat it.')
end

---- An emptied Redis
-- The keeper copies what must outlast it to the database, and puts that back; see keeper/recovery.py.

local EMPTIED_SECONDS = 3600

-- The hashes that are restored; their values are text. To restore more, add a line here. Each has a function that
-- merges a saved value with one that was written to the empty Redis in the meantime.
local RESTORED = {
  ['reach:overrides'] = function(saved, new) return cjson.encode(limits.merge(cjson.decode(saved), cjson.decode(new))) end,
  ['reach:owners'] = function(saved) return saved end,
}

-- Whether there is something that calls must wait for. Budgets are too many to copy whole; see budgets.lua.
function recovery.has_state()
  return command('EXISTS', 'reach:overrides', 'reach:budgeted') > 0
    or command('EXISTS', 'reach:had-team', 'reach:restored') == 2
end

function recovery.has_keeper()
  return command('EXISTS', 'reach:restored') == 1
end

-- "*" is an override of every tool.
local function hold()
  command('HSET', 'reach:overrides', '*', '{"restoring":true}')
  limits.reread()
end

-- For a worker that has seen such state, and that Redis no longer knows. It must not run a paused tool merely
-- because it came back before the keeper.
function recovery.hold_if_emptied()
  if not (recovery.has_state() or recovery.has_keeper()) then hold() end
end

function recovery.are_names_due()
  return command('EXISTS', 'reach:names-due') == 1
end

-- Where all names were the platform's, calls wait only once a team has joined.
function recovery.hold_for_names()
  if recovery.are_names_due() and command('EXISTS', 'reach:teams') == 1 then hold() end
end

-- For a process that knows that the fleet has a keeper, and so a record of who owns which name.
function recovery.expect_names()
  if recovery.has_keeper() then return end
  command('SET', 'reach:names-due', 1)
  recovery.hold_for_names()
end

register('has_keeper', recovery.has_keeper)
register('expect_names', recovery.expect_names)

-- Input: epoch. Reply: per hash {key, its fields and values in turn}; false if Redis has been emptied again.
register('back_up', function()
  if command('GET', 'reach:events-epoch') ~= input.epoch then return false end
  local reply = {}
  for key in pairs(RESTORED) do reply[#reply + 1] = { key, command('HGETALL', key) } end
  return reply
end)

-- Lets calls start. Only the first keeper's input counts: if Redis was emptied, saved (key -> field -> value) and budgets.
register('restore', function()
  if command('SET', 'reach:restored', 1, 'NX') and input.saved then
    command('SET', 'reach:emptied', now, 'EX', EMPTIED_SECONDS)
    budgets.restore(input.budgets or {})
    for key, merge in pairs(RESTORED) do
      for field, saved in pairs(input.saved[key] or {}) do
        local new = command('HGET', key, field)
        command('HSET', key, field, new and merge(saved, new) or saved)
      end
    end
    for _, team in pairs(input.saved['reach:owners'] or {}) do
      if team ~= '' then command('SET', 'reach:had-team', 1) end
    end
    local wrong = catalog.evict()
    if next(wrong) then
      lose_waiting_calls(function(call) return wrong['agent:' .. call.agent] end, 'Unavailable',
        "Redis was emptied, and another team had the agent's name when the call was accepted.")
    end
  end
  command('DEL', 'reach:names-due')
  command('HDEL', 'reach:overrides', '*')
  lanes.wake_all()
  commit()
end)
