-- Traces: what the model behind some calls has been shown, and whether a call's targets follow from that.
-- Only a catalog with `targets` comes here. `Provenance` in admission/targets.py is what a submitter says of a call.
--
-- A trace is one hash, named after its agent, user and id, so that nobody can reach another's:
--   clean     1 until it sees something untrusted. So a record that is lost can only cause approvals
--   request   the digests of the request's words
--   calls     how many it has had; #N holds the id of one of the latest, to find where a value first appeared
--   exposed   when it last marked its caller's shared trace
--   DIGEST    a value that a trusted result has vouched for ("t"), or that a write has sent ("s")
--   t, s      their numbers
-- Calls that name no trace share one. It is clean unless its `exposed` key exists, which is never dropped early.
--
-- A call's record gains:
--   trace     the name of its trace            in_shared   that is the shared one
--   lost      it named a trace that has no record, so it is never clean, and goes by the shared one's values
--   outer     its result goes to a caller outside the fleet      exposed   as in its trace, when it was accepted
--   relays    its tool has had an untrusted result of a nested call, so its own result vouches for nothing

local LIFETIME, SHARED_LIFETIME, MARK_EVERY = 24 * 3600000, 3600000, 30000
local MOST_VALUES, MOST_CALLS, MOST_REASONS, MOST_SEARCHED = 5000, 100, 5, 2 ^ 20
local MEMORY_SHARE, RECORD_BYTES, VALUE_BYTES, DROPS_PER_SWEEP = 0.1, 1200, 70, 1000
local BY_EXPIRY, SIZES, LOST = 'reach:traces', 'reach:trace-bytes', 'reach:traces-lost'
local TRUSTED, SENT = 't', 's'
local SLOTS = {}
for slot = 0, MOST_CALLS - 1 do SLOTS[slot] = '#' .. slot end
local loaded, seen, seen_changed, were_lost
each_run(function() loaded, seen, seen_changed, were_lost = {}, {}, {}, nil end)

---- Records

local function name_of(agent, user, id)
  return string.sub(redis.sha1hex(cmsgpack.pack(agent, user or false, id or false)), 1, 32)
end

local function load(name)
  local trace = loaded[name]
  if trace then return trace end
  local key = 'reach:trace:' .. name
  local fields = command('HMGET', key, 'request', 'clean', 'calls', 'exposed')
  trace = { key = key, request = fields[1], clean = fields[2] == '1', calls = fields[3], exposed = fields[4], writes = {}, grown = 0 }
  loaded[name] = trace
  return trace
end

local function write(trace, field, value, bytes)
  local n = #trace.writes
  trace.writes[n + 1], trace.writes[n + 2], trace.grown = field, value, trace.grown + bytes
end

local function release(name)
  local bytes = command('HGET', SIZES, name)
  if not bytes then return 0 end
  command('HDEL', SIZES, name)
  command('HINCRBY', SIZES, '', '-' .. bytes)
  return tonumber(bytes)
end

local function create(trace, lifetime)
  trace.request, trace.lifetime = '', lifetime
  write(trace, 'request', '', RECORD_BYTES)
end

local function taint(trace)
  if trace.clean then write(trace, 'clean', '0', 0) end
  trace.clean = false
end

-- A trace that is begun again gets a new request, and keeps what it has seen.
local function open(name, opening)
  local trace = load(name)
  if not trace.request then
    create(trace, LIFETIME)
    trace.clean = true
    write(trace, 'clean', '1', 0)
  end
  write(trace, 'request', opening.request, #opening.request - #trace.request)
  trace.request = opening.request
  if opening.untrusted then taint(trace) end
end

-- The record to add to. False if a begun trace has expired while its call ran.
local function writable(call)
  local trace = load(call.trace)
  if not trace.request and call.in_shared then create(trace, SHARED_LIFETIME) end
  return trace.request and trace
end

local function kind_of(trace, digest)
  trace.values = trace.values or {}
  if trace.values[digest] == nil then trace.values[digest] = command('HGET', trace.key, digest) end
  return trace.values[digest]
end

-- A value keeps the kind that it had first. Once what is sent cannot be noted, nothing more is trusted.
local function add_values(trace, kind, digests)
  if not trace[SENT] then
    local counts = command('HMGET', trace.key, TRUSTED, SENT)
    trace[TRUSTED], trace[SENT] = tonumber(counts[1]) or 0, tonumber(counts[2]) or 0
  end
  local before = trace[kind]
  for _, digest in ipairs(digests) do
    if trace[kind] >= MOST_VALUES or trace[SENT] >= MOST_VALUES then break end
    if not kind_of(trace, digest) then
      trace.values[digest], trace[kind] = kind, trace[kind] + 1
      write(trace, digest, kind, VALUE_BYTES)
    end
  end
  if trace[kind] > before then write(trace, kind, trace[kind], 0) end
end

-- The latest calls take turns in the same fields. Their room is counted ten at a time.
local function add_call(trace, call)
  local count = tonumber(trace.calls) or 0
  trace.calls = count + 1
  write(trace, 'calls', count + 1, count < MOST_CALLS and count % 10 == 9 and 10 * VALUE_BYTES or 0)
  write(trace, SLOTS[count % MOST_CALLS], call.id, 0)
end

local function taint_shared(shared)
  seen[shared], seen_changed[shared] = true, true
end

-- Nobody knows what the shared traces of an emptied Redis had seen, until they would have expired.
-- While names are due, the fleet's keeper has yet to say whether this Redis was emptied.
local function are_shared_lost()
  if were_lost == nil then were_lost = command('EXISTS', LOST, 'reach:emptied', 'reach:names-due') > 0 end
  return were_lost
end

-- Before a worker's join. One that has joined before and finds no catalog knows it sooner than a keeper does.
function traces.note_if_emptied()
  if tonumber(input.epoch) > 1 and command('EXISTS', 'reach:catalog') == 0 then
    command('SET', LOST, 1, 'PX', SHARED_LIFETIME)
  end
end

local function is_shared_clean(shared)
  if seen[shared] == nil then seen[shared] = command('EXISTS', 'reach:exposed:' .. shared) == 1 end
  return not (seen[shared] or are_shared_lost())
end

local function is_clean(call)
  if not call.in_shared then return load(call.trace).clean end
  return not call.lost and is_shared_clean(call.trace)
end

---- Placing a call in its trace

local function place(call, given)
  local parent = call.parent and records.get(call.parent)
  if parent and parent.trace then
    call.trace, call.in_shared, call.lost = parent.trace, parent.in_shared, parent.lost
    return
  end
  local opening = given.opening
  -- A program that has been shown something untrusted may be passing on what a steered model wrote.
  if opening and opening.assumed and not is_shared_clean(name_of(call.agent, call.user)) then opening = nil end
  local name = (opening or given.trace) and name_of(call.agent, call.user, given.trace or call.id)
  if opening then open(name, opening) end
  if name and load(name).request then
    call.trace = name
  else
    call.trace, call.in_shared, call.lost = name_of(call.agent, call.user), true, name and true or nil
  end
  call.outer = not call.parent and (not opening or opening.assumed) or nil
end

-- The call's caller has been shown something untrusted.
function traces.expose(call)
  if call.in_shared then return taint_shared(call.trace) end
  if call.exposed and now - call.exposed < MARK_EVERY then return end -- most calls of a busy trace
  local trace = load(call.trace)
  taint(trace)
  if not call.outer then return end
  -- Or leaving out the id would give a clean trace.
  taint_shared(name_of(call.agent, call.user))
  if trace.request then write(trace, 'exposed', now, 0) end
end

-- `report` is the worker's, unless the ledger has ended the call itself.
function traces.on_finish(call, report)
  if call.attempts == 0 then return end -- its result is in our own words
  if call.relays then report = nil end
  if not (report and report.trusted) then
    traces.expose(call)
    local tool_above = call.parent and not call.key and records.get(call.parent)
    if tool_above then
      tool_above.relays = true
      records.save(tool_above)
    end
  end
  local trace = report and report.vouched and writable(call)
  if trace then add_values(trace, TRUSTED, report.vouched) end
end

-- A call that was answered with another one, as a repeated req_id is, shows its caller that one's result.
function traces.after_submit(call, envelope)
  local given = call.provenance
  call.provenance = nil
  if envelope == '' or call.key or string.match(envelope, '^{"call_id":"([^"]*)"') == call.id then return end
  given.opening = nil
  if not call.trace then place(call, given) end
  traces.expose(call)
end

---- Judging its targets

-- Whether some JSON holds the value, other than as a part of a longer one. Both are in lower case.
local function mentions(json, text)
  local at = 1
  while text ~= '' do
    local first, last = string.find(json, text, at, true)
    if not first then return false end
    local before, after = string.sub(json, math.max(first - 2, 0), first - 1), string.sub(json, last + 1, last + 2)
    local starts = not string.find(before, '[%w_@.-]$') or string.find(before, '^\\[nrt]$')
    if starts and not string.find(after, '^[%w_@-]') and not string.find(after, '^%.%w') then return true end
    at = last + 1
  end
end

-- The trace's results that are still kept, oldest first, as far as a script can afford to search them.
local function kept_results(trace)
  if trace.results then return trace.results end
  local left = MOST_SEARCHED
  trace.results = {}
  local count, slots = tonumber(trace.calls) or 0, {}
  for number = math.max(count - MOST_CALLS, 0), count - 1 do table.insert(slots, SLOTS[number % MOST_CALLS]) end
  for _, id in ipairs(slots[1] and command('HMGET', trace.key, unpack(slots)) or {}) do
    local envelope = id and left > 0 and results.get(id)
    if envelope and not string.find(envelope, '"executed":"no","attempts":0', 1, true) then
      local text = string.gsub(envelope, '^.-"status":', '', 1)
      text = string.gsub(text, '"attempts":%d+,"duration_ms":%d+', '', 1)
      text = string.lower(text .. command('GETRANGE', 'reach:data:' .. id, 0, math.min(left, MOST_SEARCHED / 4)))
      left = left - #text
      table.insert(trace.results, { id = id, tool = string.match(envelope, '"tool_name":"(.-)"'), text = text })
    end
  end
  return trace.results
end

local function where_from(trace, target)
  local text = string.gsub(string.lower(target[2]), '^https?://', '')
  for _, result in ipairs(kept_results(trace)) do
    if mentions(result.text, text) then
      return ' It first appeared in the result of ' .. result.tool .. ' (call ' .. result.id .. ').'
    end
  end
  return " It was not found in the trace's recent results, so the model may have composed it."
end

local function is_known(trace, target, request_only)
  for _, digest in ipairs(target[1]) do
    if string.find(trace.request or '', digest, 1, true) then return true end
    if not request_only and kind_of(trace, digest) == TRUSTED then return true end
  end
end

-- The arguments that a person has approved for the tool above this call, which may pass them on.
local function approved_above(call)
  local above = call.parent and not call.key and records.get(call.parent)
  if not above then return nil end
  if not above.approver then return approved_above(above) end
  return string.lower(calls.arguments(above))
end

local function unknown_targets(call, given)
  local trace, unknown = load(call.trace), nil
  for _, target in ipairs(given.targets) do
    if not is_known(trace, target, given.request_only) then
      unknown = unknown or { approved = approved_above(call) }
      if not (unknown.approved and mentions(unknown.approved, string.lower(target[2]))) then table.insert(unknown, target) end
    end
  end
  return unknown and unknown[1] and unknown
end

local function has_fallback(call, given)
  for _, target in ipairs(given.fallbacks) do
    if is_known(load(call.trace), target, given.request_only) then return true end
  end
  return approved_above(call)
end

local function judge(call, given)
  local unknown = given.targets and unknown_targets(call, given)
  for i = 1, unknown and math.min(#unknown, MOST_REASONS) or 0 do
    local sources = given.request_only and "the user's request." or "the user's request or a trusted result."
    approvals.add_reason(call, unknown[i][3] .. ' did not come from ' .. sources .. where_from(load(call.trace), unknown[i]))
  end
  if unknown and #unknown > MOST_REASONS then
    approvals.add_reason(call, 'The call has ' .. #unknown .. ' such targets in all.')
  end
  if given.too_many then approvals.add_reason(call, 'The call has too many targets and links to check.') end
  if given.fallbacks and not has_fallback(call, given) then
    approvals.add_reason(call, 'The call names no target, and an untrusted result may have prompted it.')
  end
  if call.reasons and (call.lost or not (call.in_shared or load(call.trace).request)) then
    approvals.add_reason(call, 'Its trace was not begun for this agent and user, or is no longer kept.')
  end
end

-- For a new call. Gives it reasons to await approval if one of its targets may be a stranger's choice.
function traces.admit(call)
  local given = call.provenance
  place(call, given)
  if (given.targets or given.fallbacks or given.too_many) and not is_clean(call) then judge(call, given) end
  local trace = writable(call)
  if not trace then return end
  call.exposed = tonumber(trace.exposed)
  add_call(trace, call)
  if given.sent then add_values(trace, SENT, given.sent) end
end

---- Storage

function traces.commit()
  local grown = 0
  for name, trace in pairs(loaded) do
    bulk('HSET', trace.key, trace.writes)
    if trace.lifetime then
      command('PEXPIRE', trace.key, trace.lifetime)
      -- An earlier trace of this name may have expired since the last sweep.
      if command('ZADD', BY_EXPIRY, now + trace.lifetime, name) == 0 then release(name) end
    end
    if trace.grown ~= 0 then command('HINCRBY', SIZES, name, trace.grown) end
    grown, loaded[name] = grown + trace.grown, nil
  end
  if grown ~= 0 then command('HINCRBY', SIZES, '', string.format('%d', grown)) end
  for shared in pairs(seen_changed) do
    command('SET', 'reach:exposed:' .. shared, 1, 'PX', SHARED_LIFETIME)
    seen_changed[shared] = nil
  end
end

-- Traces never crowd out calls: past their share of memory, those that are nearest to their end go.
function traces.sweep()
  local bytes = tonumber(command('HGET', SIZES, ''))
  if not bytes then return end
  local excess = bytes - select(2, retention.memory()) * MEMORY_SHARE
  for _ = 1, DROPS_PER_SWEEP do
    local name, expires = unpack(command('ZRANGE', BY_EXPIRY, 0, 0, 'WITHSCORES'))
    if not name or (excess <= 0 and tonumber(expires) > now) then break end
    if loaded[name] then break end -- this script may yet write to it
    command('ZREM', BY_EXPIRY, name)
    command('UNLINK', 'reach:trace:' .. name)
    excess = excess - release(name)
  end
end

-- A program states its user's request. Input: agent, user, trace, opening. Reply: false when memory is short.
register('begin', function()
  if retention.headroom() < #input.opening.request then return false end
  open(name_of(input.agent, input.user, input.trace), input.opening)
  commit()
  return 1
end)
