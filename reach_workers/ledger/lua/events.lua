-- The two streams: audit events for the keeper, and events from outside for triggers and followers.

---- Audit events
-- A stream entry holds some of one operation's, as a JSON array.

-- Lua hashes every byte of every string that it makes. So an event stays in pieces until its entry is joined,
-- and an entry is kept to what `table.concat` joins in one pass.
local ENTRY_BYTES, EVENT_OVERHEAD = 7000, 60
local LOGS_BELOW = 0.5 -- of Redis's memory: logs must not be the reason that new calls are refused
local LOG_DROPPED = '"[The log was dropped, as Redis was short of memory. The worker has it in its own log.]"'
local pieces, bytes, logs, stamp
each_run(function() pieces, bytes, logs, stamp = {}, 0, {}, nil end)

-- The call's next event in this operation carries the log.
function audit.attach_log(call, log)
  local used, ceiling = retention.memory()
  logs[call.id] = used < ceiling * LOGS_BELOW and log or LOG_DROPPED
end

-- `fields` is JSON members, each with a leading comma.
function audit.add(name, fields, request, envelope)
  stamp = stamp or '","at":' .. now
  local n = #pieces
  pieces[n + 1], pieces[n + 2], pieces[n + 3] = n == 0 and '[{"event":"' or '},{"event":"', name, stamp
  pieces[n + 4], pieces[n + 5], pieces[n + 6] = fields, request and ',"call":' or '', request or ''
  pieces[n + 7], pieces[n + 8] = envelope and ',"result":' or '', envelope or ''
  bytes = bytes + #fields + #pieces[n + 6] + #pieces[n + 8] + EVENT_OVERHEAD
  if bytes > ENTRY_BYTES then audit.commit() end
end

function audit.about(call, name, envelope, fields)
  if logs[call.id] then fields, logs[call.id] = ',"log":' .. logs[call.id] .. (fields or ''), nil end
  fields = (call.approver and ',"actor":' .. cjson.encode(call.approver) or '')
    .. (call.detail and ',"detail":' .. call.detail or '')
    .. (call.worker and ',"worker":"' .. call.worker .. '"' or '')
    .. (call.stages and name == 'finished' and ',"stages":[' .. call.stages .. ']' or '')
    .. (call.facts and name == 'finished' and ',"run":' .. call.facts or '')
    .. ',"wait_ms":' .. call.waited .. ',"run_ms":' .. call.ran .. (fields or '')
  audit.add(name, fields, call.shown or call.request, envelope)
end

-- Notes a stage (`CallStage` in events.py) for the call's last event: a failed attempt, or else a wait for a person.
function audit.stage(call, verdict)
  local ending = verdict and '"' .. (string.match(verdict, '"type":"(%a+)"') or '_OTHER') .. '"' or 'null,true'
  local stage = '[' .. table.concat({ now, call.waited, call.ran, call.attempts, ending }, ',') .. ']'
  call.stages = call.stages and call.stages .. ',' .. stage or stage
end

function audit.commit()
  if #pieces == 0 then return end
  pieces[#pieces + 1] = '}]'
  command('XADD', 'reach:events', '*', 'e', table.concat(pieces))
  pieces, bytes = {}, 0
end

-- Appends an event that is not about a call. Input: event, fields.
register('record', function()
  audit.add(input.event, input.fields)
  commit()
end)

-- Appends notes to a trace. Input: notes, each {event, fields}; bounded (refuse them when memory is short).
-- Also ended: the tasks whose working memory is to go; and facts, each {a run's call, the `RunFacts` for its last event}.
-- Reply: 1, or false when they were refused.
register('annotate', function()
  for _, task in ipairs(input.ended or {}) do command('DEL', 'reach:working:' .. task) end
  local headroom = retention.headroom()
  for _, note in ipairs(input.notes) do headroom = headroom - #note[2] end
  if input.bounded and headroom < 0 then return false end
  for _, note in ipairs(input.notes) do audit.add(note[1], note[2]) end
  for _, facts in ipairs(input.facts) do
    local call = records.get(facts[1])
    if call then
      call.facts = facts[2]
      records.save(call)
    end
  end
  retention.set_headroom(headroom)
  commit()
  return 1
end)

---- Events from outside

-- Adds one, or reads some. Entry N of the stream has the id N-0, so a gap shows.
-- Input: epoch (a new name for the stream's life, should it need one); then either
--   event, sent (its key for de-duplication), print, audit   Reply: {'new' | 'again' | 'conflict' | 'full', position}
--   or after (a number; -1 reads nothing)                    Reply: {epoch, last dropped, last added, entries}
register('inbox', function()
  local STREAM, STATE = 'reach:inbox', 'reach:inbox-state'
  local LIFETIME, OVERHEAD, MOST_BYTES, SHARE, PAGE = 24 * 3600000, 100, 32 * 2 ^ 20, 0.05, 100

  command('HSETNX', STATE, 'epoch', input.epoch)
  local state = command('HMGET', STATE, 'epoch', 'dropped', 'last', 'bytes')
  local epoch, dropped, last, bytes = state[1], tonumber(state[2]) or 0, tonumber(state[3]) or 0, tonumber(state[4]) or 0

  -- An event that the triggers have not seen is never dropped.
  local function trim(most_bytes)
    local triggered = tonumber(command('HGET', 'reach:marks', 'triggers')) or 0
    local before = dropped
    while dropped < math.min(triggered, last, before + 1000) do
      local fields = command('XRANGE', STREAM, dropped + 1, dropped + 1)[1][2]
      if bytes <= most_bytes and now - fields[2] < LIFETIME then break end
      dropped, bytes = dropped + 1, bytes - #fields[4] - OVERHEAD
    end
    if dropped == before then return end
    command('XTRIM', STREAM, 'MINID', dropped + 1)
    command('HSET', STATE, 'dropped', dropped, 'bytes', bytes)
  end

  if not input.event then
    trim(MOST_BYTES)
    local entries = input.after < 0 and {} or command('XRANGE', STREAM, input.after + 1, '+', 'COUNT', PAGE)
    return { epoch, dropped, last, entries }
  end

  local earlier = command('GET', 'reach:sent:' .. input.sent)
  if earlier then
    local fingerprint, position = cmsgpack.unpack(earlier)
    return { fingerprint == input.print and 'again' or 'conflict', position }
  end

  local size, headroom = #input.event + OVERHEAD, retention.headroom()
  local room = math.min(MOST_BYTES, select(2, retention.memory()) * SHARE) - size
  trim(room)
  if bytes > room or size > headroom then return { 'full', '' } end

  local position = string.format('%s-%d', epoch, last + 1)
  command('XADD', STREAM, string.format('%d-0', last + 1), 'at', now, 'event', input.event)
  command('HSET', STATE, 'last', last + 1, 'bytes', bytes + size)
  command('SET', 'reach:sent:' .. input.sent, cmsgpack.pack(input.print, position), 'PX', LIFETIME)
  retention.set_headroom(headroom - size)
  audit.add('event_received', input.audit)
  commit()
  return { 'new', position }
end)
