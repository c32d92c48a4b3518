-- What outlasts an emptied Redis. The keeper copies it to the database, and puts it back; see keeper/recovery.py.

local EMPTIED_SECONDS = 3600

-- The hashes that are restored; their values are text. To restore more, add a line here. Each has a function that
-- merges a saved value with one that was written to the empty Redis in the meantime.
local RESTORED = {
  ['reach:overrides'] = function(saved, new) return cjson.encode(limits.merge(cjson.decode(saved), cjson.decode(new))) end,
}

function recovery.has_state()
  for key in pairs(RESTORED) do
    if command('EXISTS', key) == 1 then return true end
  end
  return false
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

-- Lets calls start. Only the first keeper's input counts: saved (key -> field -> value), if Redis was emptied.
register('restore', function()
  if command('SET', 'reach:restored', 1, 'NX') and input.saved then
    command('SET', 'reach:emptied', now, 'EX', EMPTIED_SECONDS)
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
