-- The catalog, which workers publish source by source. A source's current version is, of those that live workers
-- hold, the one that was first seen most recently.

local REMEMBERED_VERSIONS, LISTED_NAMES, LISTED_CHANGES = 200, 50, 20

local function key_of(name, version)
  return 'reach:source:' .. name .. '@' .. version
end

local function rank_of(name, version)
  return tonumber(command('ZSCORE', 'reach:seen:' .. name, version)) or 0
end

function catalog.store(name, source)
  local key = key_of(name, source.version)
  if command('SADD', 'reach:sources', key) == 1 then command('HSET', key, 'body', source.body, 'limits', source.limits) end
  if source.fallback then return end -- with no rank, it gives way to any version that a worker has loaded
  local latest = command('ZRANGE', 'reach:seen:' .. name, -1, -1, 'WITHSCORES')[2]
  command('ZADD', 'reach:seen:' .. name, 'NX', math.max(next_turn(), (tonumber(latest) or 0) + 1), source.version)
  command('ZREMRANGEBYRANK', 'reach:seen:' .. name, 0, -REMEMBERED_VERSIONS - 1)
end

local function sources_of(worker)
  return cjson.decode(command('HGET', 'reach:worker:' .. worker, 'sources') or '{}')
end

local function current_versions()
  local flat, versions = command('HGETALL', 'reach:current'), {}
  for i = 1, #flat, 2 do versions[flat[i]] = flat[i + 1] end
  return versions
end

-- The current sources' keys, the most recently seen last.
function catalog.keys()
  local keys, ranks = {}, {}
  for name, version in pairs(current_versions()) do
    keys[#keys + 1] = key_of(name, version)
    ranks[keys[#keys]] = rank_of(name, version)
  end
  table.sort(keys, function(a, b) return ranks[a] < ranks[b] end)
  return keys
end

-- Whether another live worker holds a later version of one of this worker's sources.
function catalog.is_ahead_of(worker)
  local current = current_versions()
  for name, version in pairs(sources_of(worker)) do
    if version ~= '' and current[name] and current[name] ~= version then return true end
  end
end

local function limits_in(key)
  return cjson.decode(key and command('HGET', key, 'limits') or '{}')
end

local function record_change(name, old, new)
  local before, after = limits_in(old and key_of(name, old)), limits_in(new and key_of(name, new))
  local detail = { source = name, version = new, previous = old, at = now }
  local function note(kind, gate)
    if #(detail[kind] or {}) < LISTED_NAMES then append(detail, kind, (string.gsub(gate, '^tool:', ''))) end
  end
  for gate, spec in pairs(after) do
    if before[gate] ~= spec then note(before[gate] and 'changed' or 'added', gate) end
  end
  for gate in pairs(before) do
    if not after[gate] then note('removed', gate) end
  end
  local text = cjson.encode(detail)
  audit.add('catalog_changed', ',"detail":' .. text)
  if old then
    command('LPUSH', 'reach:changes', text)
    command('LTRIM', 'reach:changes', 0, LISTED_CHANGES - 1)
  end
end

local function publish()
  local keys = catalog.keys()
  command('DEL', 'reach:limits')
  for _, key in ipairs(keys) do
    local flat = {}
    for gate, spec in pairs(limits_in(key)) do
      flat[#flat + 1] = gate
      flat[#flat + 1] = spec
    end
    bulk('HSET', 'reach:limits', flat)
  end
  command('SET', 'reach:catalog', redis.sha1hex(table.concat(keys, ' ')))
  limits.reread()
  lanes.wake_all()
end

-- A worker lists a source with an empty version when it has the source but has not loaded it.
local function choose(ids, current)
  local chosen, ranks, held = {}, {}, {}
  for _, id in ipairs(ids) do
    for name, version in pairs(sources_of(id)) do
      local rank = version == '' and -1 or rank_of(name, version)
      if rank > (ranks[name] or -2) then ranks[name], chosen[name] = rank, version == '' and current[name] or version end
      held[key_of(name, version)] = true
    end
  end
  for name, version in pairs(chosen) do
    if version == '' then chosen[name] = nil else held[key_of(name, version)] = true end
  end
  return chosen, held
end

function catalog.elect()
  local ids = command('ZRANGE', 'reach:workers', 0, -1)
  if #ids == 0 then return end -- a fleet that is scaled to zero keeps its catalog
  local current, changed = current_versions(), false
  local chosen, held = choose(ids, current)
  for name, version in pairs(chosen) do
    if current[name] ~= version then
      record_change(name, current[name], version)
      command('HSET', 'reach:current', name, version)
      changed = true
    end
  end
  for name, version in pairs(current) do
    if not chosen[name] then
      record_change(name, version, nil)
      command('HDEL', 'reach:current', name)
      changed = true
    end
  end
  if changed then publish() end
  for _, key in ipairs(command('SMEMBERS', 'reach:sources')) do
    if not held[key] then
      command('SREM', 'reach:sources', key)
      command('DEL', key)
    end
  end
end

-- Reply: the catalog's version and its sources, or false when no worker has published one.
register('read_catalog', function()
  local version = command('GET', 'reach:catalog')
  if not version then return false end
  local bodies = {}
  for i, key in ipairs(catalog.keys()) do bodies[i] = command('HGET', key, 'body') end
  return { version, bodies }
end)
