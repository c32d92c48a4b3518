-- Envelopes: building, storing and delivering them.
-- A client's channel gets envelopes, one a line, and progress reports that start with "~".
-- A waiter is a client's channel, or "celery:TASK" for a caller that reads Celery's result backend.
do
  local INLINE_BYTES, PUBLISH_BYTES = 2048, 65536
  -- Marks an envelope whose data is in its own key, if it is anywhere.
  local ELSEWHERE = ',"data_expired":true}'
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
    if awaited then
      local url = (command('GET', 'reach:public-url') or input.public_url or awaited.public_url or '') .. '/approvals/' .. awaited.id
      return results.open(view, '"status":"need_approval"') .. summary .. ',"approval_url":' .. cjson.encode(url) .. '}'
    end
    return results.open(view, '"status":"pending"') .. summary .. '}'
  end

  function results.without_data(open, succeeded)
    return open .. (succeeded and ELSEWHERE or '}')
  end

  local function without_suffix(text, suffix)
    return string.sub(text, -#suffix) == suffix and string.sub(text, 1, -#suffix - 1)
  end

  -- Celery's callers cannot fetch data, so they get the whole result, or the error that it is gone.
  local function with_data(id, envelope)
    local open = without_suffix(envelope, ELSEWHERE)
    if not open then return envelope end
    local data = command('GET', 'reach:data:' .. id)
    open = without_suffix(open, OVERSIZE) or open
    if data then return open .. ',"data":' .. data .. '}' end
    local first, last = string.find(open, SUCCESS, 1, true)
    return string.sub(open, 1, first - 1) .. results.verdict('Expired', DATA_GONE) .. string.sub(open, last + 1) .. ELSEWHERE
  end

  local function owned(call, envelope)
    return cmsgpack.pack(call.agent, call.user or false, envelope)
  end

  local function read_owned(key)
    local packed = command('GET', key)
    if not packed then return nil end
    local agent, user, envelope = cmsgpack.unpack(packed)
    return envelope, { agent = agent, user = user }
  end

  function results.put(call, envelope)
    kept.put_envelope('reach:done:' .. call.id, owned(call, envelope))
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
      kept.put_staged_data('reach:data:' .. call.id, output.staged, output.size, is_delivered)
    elseif data then
      kept.put_data('reach:data:' .. call.id, data, is_delivered)
    end
    local bare = results.without_data(open, data)
    results.put(call, bare)
    return whole or bare
  end

  function results.is_celery(waiter)
    return waiter and string.sub(waiter, 1, 7) == 'celery:'
  end

  local function celery_result(task, id, envelope)
    return '{"status":"SUCCESS","result":' .. with_data(id, envelope)
      .. ',"traceback":null,"children":[],"date_done":null,"task_id":' .. cjson.encode(task) .. '}'
  end

  function results.answer_celery(waiter, id, envelope)
    local task = string.sub(waiter, 8)
    local key, result = CELERY_KEY .. task, celery_result(task, id, envelope)
    if #result > INLINE_BYTES then kept.put_data(key, result) else kept.put_envelope(key, result) end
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
    kept.put_envelope(key, celery_result(string.sub(key, #CELERY_KEY + 1), id, envelope))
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
end
