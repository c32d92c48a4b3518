-- Results: building envelopes, delivering them, and keeping them for as long as memory allows.

---- Envelopes
-- A waiter is a client's channel, "celery:TASK" for a caller that reads Celery's result backend, or "celery-linked:KEY".
-- A client's channel gets envelopes, one a line, and progress reports that start with "~".

local INLINE_BYTES, PUBLISH_BYTES = 2048, 65536
-- Ends a stored envelope whose data is in its own key. Its reader fetches the data, or reports that it is gone.
local DATA_ELSEWHERE = ',"data_expired":true}'
local OVERSIZE = ',"truncated":true'
local SUCCESS = '"status":"success","error":null'
-- The same words as `Result.without_its_data` in calls.py.
local DATA_GONE = 'The call succeeded, but its result is no longer kept. Repeat it only if it changes nothing.'
local CELERY_KEY = 'celery-task-meta-'
local notices
each_run(function() notices = {} end)

-- An envelope without its closing brace. `verdict` holds the status and, for a failure, the error.
function results.open(call, verdict)
  return '{' .. call.head .. ',' .. verdict .. ',"executed":"' .. (call.executed or 'no')
    .. '","attempts":' .. call.attempts .. ',"duration_ms":' .. call.ran
end

function results.verdict(kind, message, retry_at)
  local retry = ',"retryable":' .. tostring(retry_at ~= nil)
  if retry_at and retry_at > now then retry = retry .. ',"retry_after":' .. (retry_at - now) / 1000 end
  return '"status":"error","data":null,"error":{"type":"' .. kind .. '","message":' .. cjson.encode(message) .. retry .. '}'
end

-- The envelope of a call that has not ended.
function results.interim(call)
  local view, summary = { head = call.head, executed = call.executed, attempts = call.attempts, ran = call.ran }, ''
  if call.is_run then view.executed, summary = runs.so_far(call) end
  if call.state == 'running' and not (call.is_run and view.executed == 'yes') then view.executed = 'unknown' end
  local awaited = runs.awaited(call)
  if awaited then return results.open(view, '"status":"need_approval"') .. summary .. approvals.directions(awaited) .. '}' end
  return results.open(view, '"status":"pending"') .. summary .. '}'
end

function results.without_data(open, succeeded)
  return open .. (succeeded and DATA_ELSEWHERE or '}')
end

local function without_suffix(text, suffix)
  return string.sub(text, -#suffix) == suffix and string.sub(text, 1, -#suffix - 1)
end

-- Celery's callers cannot fetch data, so they get the whole result, or the error that it is gone.
local function with_data(id, envelope)
  local open = without_suffix(envelope, DATA_ELSEWHERE)
  if not open then return envelope end
  local data = command('GET', 'reach:data:' .. id)
  open = without_suffix(open, OVERSIZE) or open
  if data then return open .. ',"data":' .. data .. '}' end
  local first, last = string.find(open, SUCCESS, 1, true)
  return string.sub(open, 1, first - 1) .. results.verdict('Expired', DATA_GONE) .. string.sub(open, last + 1) .. DATA_ELSEWHERE
end

local function owned(call, envelope)
  return cmsgpack.pack(not call.private and call.agent, call.user or false, envelope)
end

local function read_owned(key)
  local packed = command('GET', key)
  if not packed then return nil end
  local agent, user, envelope = cmsgpack.unpack(packed)
  return envelope, { agent = agent, user = user }
end

function results.put(call, envelope)
  retention.put_envelope('reach:done:' .. call.id, owned(call, envelope))
end

-- The envelope of an ended call, and its owner.
function results.get(id)
  return read_owned('reach:done:' .. id)
end

function results.put_declined(call, envelope, lifetime)
  command('SET', 'reach:declined:' .. call.id, owned(call, envelope), 'PX', lifetime)
end

function results.get_declined(id)
  return read_owned('reach:declined:' .. id)
end

-- Stores the result, and returns the envelope to deliver.
-- Data too long for a model is sent only to those who ask for it.
function results.store(call, open, output)
  local data = output and output.data
  if data and output.summary then open = open .. ',"summary":' .. output.summary end
  if data and output.oversize then open = open .. OVERSIZE end
  local whole = data and not output.oversize and output.size <= PUBLISH_BYTES and open .. ',"data":' .. data .. '}'
  if whole and #data <= INLINE_BYTES then
    results.put(call, whole)
    return whole
  end
  local is_delivered = call.waiters[1] and (whole or results.is_celery(call.waiters[1]))
  if data and output.staged then
    retention.put_staged_data('reach:data:' .. call.id, output.staged, output.size, is_delivered)
  elseif data then
    retention.put_data('reach:data:' .. call.id, data, is_delivered)
  end
  local bare = results.without_data(open, data)
  results.put(call, bare)
  return whole or bare
end

function results.is_celery(waiter)
  return waiter and string.sub(waiter, 1, 6) == 'celery'
end

local function celery_result(task, id, envelope)
  return '{"status":"SUCCESS","result":' .. with_data(id, envelope)
    .. ',"traceback":null,"children":[],"date_done":null,"task_id":' .. cjson.encode(task) .. '}'
end

function results.answer_celery(waiter, id, envelope)
  local linked = celery.linked_key(waiter)
  if linked then return celery.on_result(linked, with_data(id, envelope)) end
  local task = string.sub(waiter, 8)
  local key, result = CELERY_KEY .. task, celery_result(task, id, envelope)
  if #result > INLINE_BYTES then retention.put_data(key, result) else retention.put_envelope(key, result) end
  command('PUBLISH', key, result)
end

-- Celery reads a missing result as a task that has yet to run, so an error takes its place.
function results.drop_data(key)
  local is_celery = string.sub(key, 1, #CELERY_KEY) == CELERY_KEY
  local id = is_celery and string.match(command('GETRANGE', key, 0, 200), '"call_id":"([^"]*)"')
  local envelope = id and results.get(id)
  command('UNLINK', key)
  if not envelope then return end
  command('UNLINK', 'reach:data:' .. id)
  retention.put_envelope(key, celery_result(string.sub(key, #CELERY_KEY + 1), id, envelope))
end

function results.deliver(call, envelope, final)
  for _, waiter in ipairs(call.waiters) do
    if not results.is_celery(waiter) then
      append(notices, waiter, envelope)
    elseif final then
      results.answer_celery(waiter, call.id, envelope)
    end
  end
end

function results.report_progress(call, progress)
  for _, waiter in ipairs(call.waiters) do
    if not results.is_celery(waiter) then command('PUBLISH', waiter, '~' .. progress) end
  end
end

function results.add_waiter(call, waiter)
  for _, known in ipairs(call.waiters) do
    if known == waiter then return end
  end
  call.waiters[#call.waiters + 1] = waiter
  records.save(call)
end

function results.commit()
  for channel, envelopes in pairs(notices) do
    command('PUBLISH', channel, table.concat(envelopes, '\n'))
  end
end

---- Retention
-- How long results are kept, and whether there is room for new calls.

local LIFETIME = 15 * 60000
local ADMIT_BELOW, NEARLY_FULL = 0.8, 0.7 -- shares of Redis's memory
local DATA_SHARE = 0.25
-- Per list: its share of memory, and the age below which nothing is dropped. An envelope must outlive the time
-- for which a client resends a call, or the resent call would run again. Only the first release adds to `data`.
local LISTS = { envelopes = { 0.15, 30000 }, data = { DATA_SHARE, 2000 } }
local DELIVERED, UNDELIVERED, DATA_BYTES = 'reach:data-delivered', 'reach:data-undelivered', 'reach:data-bytes'
local TIME_TO_FETCH = 2000
local KEY_OVERHEAD, DROPS_PER_SWEEP = 200, 2000
local envelope_keys, envelope_bytes
each_run(function() envelope_keys, envelope_bytes = {}, 0 end)

-- The bytes in use, and the most that may be. Callers measure them: see `_measure_memory` in connection.py.
function retention.memory()
  local figures = command('HMGET', 'reach:memory', 'used', 'ceiling')
  return tonumber(figures[1]) or 0, tonumber(figures[2]) or 2 ^ 30
end

-- The bytes that may still be admitted.
function retention.headroom()
  local used, ceiling = retention.memory()
  return math.floor(ceiling * ADMIT_BELOW - used)
end

-- What has been admitted counts as in use until the next measurement.
function retention.set_headroom(bytes)
  local _, ceiling = retention.memory()
  command('HSET', 'reach:memory', 'used', math.floor(ceiling * ADMIT_BELOW) - bytes)
end

function retention.is_full()
  local used, ceiling = retention.memory()
  return used >= ceiling
end

-- Some versions of Redis would pass 100000000 on as 1e+8.
local function integer(number)
  return string.format('%d', number)
end

function retention.put_envelope(key, value)
  command('SET', key, value, 'PX', LIFETIME)
  envelope_keys[#envelope_keys + 1], envelope_bytes = key, envelope_bytes + #value + KEY_OVERHEAD
end

-- The size is part of the member, since the key may have expired by the time that it is subtracted.
local function member(key, bytes)
  return integer(bytes + KEY_OVERHEAD) .. ' ' .. key
end

local function track_data(key, bytes, is_delivered)
  if command('ZADD', is_delivered and DELIVERED or UNDELIVERED, now, member(key, bytes)) == 1 then
    command('INCRBY', DATA_BYTES, integer(bytes + KEY_OVERHEAD))
  end
end

function retention.put_data(key, value, is_delivered)
  command('SET', key, value, 'PX', LIFETIME)
  track_data(key, #value, is_delivered)
end

-- For data that its worker stored under another key just before this script.
function retention.put_staged_data(key, staged, bytes, is_delivered)
  if command('STRLEN', staged) ~= bytes then return end
  command('PEXPIRE', staged, LIFETIME)
  command('RENAME', staged, key)
  track_data(key, bytes, is_delivered)
end

function retention.mark_delivered(key)
  local name = member(key, command('STRLEN', key))
  local stored_at = command('ZSCORE', UNDELIVERED, name)
  if not stored_at then return end
  command('ZREM', UNDELIVERED, name)
  if command('ZADD', DELIVERED, stored_at, name) == 0 then command('DECRBY', DATA_BYTES, string.match(name, '%d+')) end
end

-- Drops what has expired, and until `excess` bytes are freed also what is older than `youngest`.
local function drop_data(set, excess, youngest)
  local freed = 0
  for _ = 1, DROPS_PER_SWEEP do
    local name, stored_at = unpack(command('ZRANGE', set, 0, 0, 'WITHSCORES'))
    if not name or now - stored_at < (freed < excess and youngest or LIFETIME) then break end
    local bytes, key = string.match(name, '^(%d+) (.*)')
    command('ZREM', set, name)
    results.drop_data(key)
    freed = freed + bytes
  end
  if freed > 0 then command('DECRBY', DATA_BYTES, integer(freed)) end
  return freed
end

local function drop_from_list(kind, excess, youngest)
  local freed = 0
  for _ = 1, DROPS_PER_SWEEP do
    local oldest = command('LINDEX', 'reach:kept:' .. kind, 0)
    if not oldest then break end
    local at, bytes, keys = cmsgpack.unpack(oldest)
    if now - at < (freed < excess and youngest or LIFETIME) then break end
    command('LPOP', 'reach:kept:' .. kind)
    bulk('UNLINK', nil, keys)
    freed = freed + bytes
  end
  if freed > 0 then command('HINCRBY', 'reach:kept', kind, integer(-freed)) end
end

-- Past its share of memory, data that has been delivered goes. The rest goes only if Redis is nearly full.
function retention.sweep()
  local used, ceiling = retention.memory()
  for kind, list in pairs(LISTS) do
    drop_from_list(kind, (command('HGET', 'reach:kept', kind) or 0) - ceiling * list[1], list[2])
  end
  local excess = (command('GET', DATA_BYTES) or 0) - ceiling * DATA_SHARE
  local freed = drop_data(DELIVERED, excess, 0)
  drop_data(UNDELIVERED, math.min(excess, used - ceiling * NEARLY_FULL) - freed, TIME_TO_FETCH)
end

function retention.commit()
  if envelope_bytes == 0 then return end
  command('RPUSH', 'reach:kept:envelopes', cmsgpack.pack(now, envelope_bytes, envelope_keys))
  command('HINCRBY', 'reach:kept', 'envelopes', integer(envelope_bytes))
end

-- A caller has fetched a result's data, which may now be the first to go. Input: id.
register('delivered', function()
  retention.mark_delivered('reach:data:' .. input.id)
end)
