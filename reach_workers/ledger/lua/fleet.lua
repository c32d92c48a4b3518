-- Whose Redis this is; see fleet.py.

-- The audit stream's epoch, once a keeper has stored some of its events and trimmed them away.
local function stored_epoch()
  if command('EXISTS', 'reach:events') == 0 then return '' end
  local flat, stream = command('XINFO', 'STREAM', 'reach:events'), {}
  for i = 1, #flat, 2 do stream[flat[i]] = flat[i + 1] end
  return stream['entries-added'] > stream.length and command('GET', 'reach:events-epoch') or ''
end

-- Input: name, key (if the process has one), old_keys (which that replaces), and action:
-- "read"; "claim", which fills in what is not known yet; "replace"; or "adopt",
-- which also lets any registry in for `seconds`.
-- Reply: {name, key, stored epoch, 1 if it was adopted lately}. A Redis that nobody has claimed has any name.
register('fleet', function()
  local name, key = unpack(command('HMGET', 'reach:fleet', 'name', 'key'))
  for _, old in ipairs(input.old_keys) do
    if key == old then key = input.key or key end
  end
  if input.action == 'adopt' then
    command('SET', 'reach:adopted', 1, 'EX', input.seconds)
    audit.add('redis_adopted', ',"detail":{"fleet":' .. cjson.encode(input.name) .. '}')
  end
  if input.action == 'adopt' or input.action == 'replace' then name, key = input.name, input.key or key end
  name = name or input.name
  if input.action ~= 'read' and name == input.name then
    key = key or input.key
    command('HSET', 'reach:fleet', 'name', name)
    if key then command('HSET', 'reach:fleet', 'key', key) end
  end
  commit()
  return { name, key or '', not key and stored_epoch() or '', command('EXISTS', 'reach:adopted') }
end)
