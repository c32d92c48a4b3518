-- The catalog, which workers publish source by source. A source's current version is, of those that live workers
-- hold, the one that was first seen most recently. Each team's sources are chosen among its own workers'.

local REMEMBERED_VERSIONS, LISTED_NAMES, LISTED_CHANGES = 200, 50, 20

local function key_of(name, version)
  return 'reach:source:' .. name .. '@' .. version
end

-- Of a source's name or key. The platform is ''.
local function team_of(name)
  return string.match(name, '^team:([^/]+)/') or string.match(name, '^reach:source:team:([^/]+)/') or ''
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

-- The current sources' keys, the most recently seen last. The platform's follow the teams', so its built-in tools count.
function catalog.keys()
  local keys, ranks, of_platform = {}, {}, {}
  for name, version in pairs(current_versions()) do
    keys[#keys + 1] = key_of(name, version)
    ranks[keys[#keys]], of_platform[keys[#keys]] = rank_of(name, version), team_of(name) == ''
  end
  table.sort(keys, function(a, b)
    if of_platform[a] ~= of_platform[b] then return of_platform[b] end
    return ranks[a] < ranks[b]
  end)
  return keys
end

-- Whether another live worker holds a later version of one of this worker's sources, or `teams` is not the latest.
function catalog.is_ahead_of(worker, teams)
  if teams and teams ~= (command('GET', 'reach:teams') or '') then return true end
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
  local text, team = cjson.encode(detail), team_of(name)
  audit.add('catalog_changed', ',"detail":' .. text .. (team == '' and '' or ',"team":"' .. team .. '"'))
  if old then
    command('LPUSH', 'reach:changes', text)
    command('LTRIM', 'reach:changes', 0, LISTED_CHANGES - 1)
  end
end

local function publish()
  local keys = catalog.keys()
  command('DEL', 'reach:limits', 'reach:teams')
  for _, key in ipairs(keys) do
    local flat = {}
    for gate, spec in pairs(limits_in(key)) do
      flat[#flat + 1] = gate
      flat[#flat + 1] = spec
    end
    bulk('HSET', 'reach:limits', flat)
  end
  local version = redis.sha1hex(table.concat(keys, ' '))
  command('SET', 'reach:catalog', version)
  if keys[1] and team_of(keys[1]) ~= '' then command('SET', 'reach:teams', version) end
  limits.reread()
  lanes.wake_all()
end

-- A worker lists a source with an empty version when it has the source but has not loaded it.
-- A team without a live worker is scaled to zero, and keeps its sources unless it is being `removed`.
local function choose(ids, current, removed)
  local chosen, ranks, held, live = {}, {}, {}, {}
  for _, id in ipairs(ids) do
    for name, version in pairs(sources_of(id)) do
      local rank = version == '' and -1 or rank_of(name, version)
      if rank > (ranks[name] or -2) then ranks[name], chosen[name] = rank, version == '' and current[name] or version end
      held[key_of(name, version)], live[team_of(name)] = true, true
    end
  end
  for name, version in pairs(current) do
    if not live[team_of(name)] and team_of(name) ~= removed then chosen[name] = version end
  end
  for name, version in pairs(chosen) do
    if version == '' then chosen[name] = nil else held[key_of(name, version)] = true end
  end
  return chosen, held
end

function catalog.elect(removed)
  local ids = command('ZRANGE', 'reach:workers', 0, -1)
  local current, changed = current_versions(), false
  local chosen, held = choose(ids, current, removed)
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

---- Names
-- A name is the team's that has it in a stored source. Keys, memories and connections hang on the names of agents
-- and upstreams, so those also stay the team's in `reach:owners`, until an operator releases them.

-- The tool "agent.x" is the agent x, and "a__b" is what a model calls the tool "a.b".
local function claim_of(gate)
  gate = string.gsub(gate, '^tool:agent%.', 'agent:')
  return string.sub(gate, 1, 5) == 'tool:' and (string.gsub(gate, '%.', '__')) or gate
end

-- Claim -> team, of the stored sources of all teams but one. A built-in tool is nobody's.
local function claims_in_use(except)
  local teams = {}
  for _, key in ipairs(command('SMEMBERS', 'reach:sources')) do
    local team = team_of(key)
    for gate, spec in pairs(team ~= except and limits_in(key) or {}) do
      if not string.find(spec, '"digest":"built in"', 1, true) then teams[claim_of(gate)] = team end
    end
  end
  return teams
end

local function gates_in(sources)
  local found = {}
  for _, source in pairs(sources) do
    for gate, spec in pairs(source.version ~= '' and cjson.decode(source.limits) or {}) do
      if not string.find(spec, '"digest":"built in"', 1, true) then found[#found + 1] = gate end
    end
  end
  return found
end

-- Takes all the names in these sources for the team, or none. Returns some that are another's, as {gate, team, in use},
-- or false while only the keeper can say whose they are.
function catalog.claim(team, sources)
  local wanted, in_use, taken, lasting = gates_in(sources), claims_in_use(team), {}, {}
  for _, gate in ipairs(wanted) do
    local claim = claim_of(gate)
    local lasts = string.sub(claim, 1, 5) ~= 'tool:'
    local owner = in_use[claim] or lasts and command('HGET', 'reach:owners', claim) or team
    if owner ~= team and #taken < LISTED_NAMES then taken[#taken + 1] = { gate, owner, in_use[claim] and 1 or 0 } end
    if lasts then lasting[#lasting + 1], lasting[#lasting + 2] = claim, team end
  end
  if not taken[1] then bulk('HSET', 'reach:owners', lasting) end
  if not taken[1] and team ~= '' then command('SET', 'reach:had-team', 1) end
  return not (taken[1] and recovery.are_names_due()) and taken
end

-- Takes out every team that uses a name which `reach:owners` gives to another, and returns those names as a set.
-- Its workers then join again, and the ones that have such a name are refused.
function catalog.evict()
  local wrong, teams = {}, {}
  for claim, team in pairs(claims_in_use()) do
    if (command('HGET', 'reach:owners', claim) or team) ~= team then wrong[claim], teams[team] = true, true end
  end
  for team in pairs(teams) do
    for _, id in ipairs(command('ZRANGE', 'reach:workers', 0, -1)) do
      if team_of(next(sources_of(id)) or '') == team then workers.remove(id) end
    end
    catalog.elect(team)
  end
  return wrong
end

-- A worker asks before it serves a registry, and `join` checks again. Input: team, sources (without their bodies).
register('claim', function() return catalog.claim(input.team, input.sources) end)

-- Input: claim. Reply: {the team that had it, 1 if that team still uses it}, or false if it was nobody's.
register('release', function()
  local user = claims_in_use()[input.claim]
  if user then return { user, 1 } end
  local owner = command('HGET', 'reach:owners', input.claim)
  command('HDEL', 'reach:owners', input.claim)
  return owner and { owner, 0 }
end)

-- Takes the sources of a team out of the catalog, unless it has a live worker. Input: team.
register('remove_team', function()
  catalog.elect(input.team)
  commit()
end)
