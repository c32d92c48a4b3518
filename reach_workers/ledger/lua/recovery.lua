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

-- If Redis has missed the start of a write, that may be any which was waiting here by then.
function recovery.end_doubtful_writes(count, seen_at)
  if write_steps() >= count then return end
  local doubtful = {}
  for _, timer in ipairs(command('ZRANGE', 'reach:timers', 0, -1)) do
    local call = string.sub(timer, 1, 1) == 'c' and records.get(string.sub(timer, 2))
    if call and call.write and call.state ~= 'running' and call.turn <= seen_at then
      call.executed = call.executed == 'yes' and 'yes' or 'unknown'
      doubtful[#doubtful + 1] = call
    end
  end
  for _, call in ipairs(doubtful) do
    if records.get(call.id) then -- the end of a run cancels its calls
      calls.withdraw(call)
      calls.fail(call, 'WorkerLost', 'Redis lost its latest changes. The call may have run: check before you repeat it.')
    end
  end
end

---- An emptied Redis
-- The keeper copies what must outlast it to the database, and puts that back; see keeper/recovery.py.

local EMPTIED_SECONDS = 3600

-- The hashes that are restored; their values are text. To restore more, add a line here. Each has a function that
-- merges a saved value with one that was written to the empty Redis in the meantime.
local RESTORED = {
  ['reach:overrides'] = function(saved, new) return cjson.encode(limits.merge(cjson.decode(saved), cjson.decode(new))) end,
}

function recovery.has_state()
  local keys = { 'reach:budgeted' } -- budgets are too many to copy whole; see budgets.lua
  for key in pairs(RESTORED) do keys[#keys + 1] = key end
  return command('EXISTS', unpack(keys)) > 0
end

-- For a worker that has seen such state, and that Redis no longer knows. It must not run a paused tool merely
-- because it came back before the keeper. "*" is an override of every tool.
function recovery.hold_if_emptied()
  if recovery.has_state() or command('EXISTS', 'reach:restored') == 1 then return end
  command('HSET', 'reach:overrides', '*', '{"restoring":true}')
  limits.reread()
end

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
  end
  command('HDEL', 'reach:overrides', '*')
  lanes.wake_all()
  commit()
end)
