-- Memory: how long results are kept, and whether there is room for new calls.
do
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

  -- The bytes in use, and the most that may be.
  function kept.memory()
    local info = command('INFO', 'memory')
    local function figure(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
    local ceiling = figure('maxmemory')
    if ceiling == 0 then ceiling = figure('total_system_memory') / 2 end
    -- Like Redis, leave out the buffers of replicas and the append-only file, or a slow one would refuse every call.
    return figure('used_memory') - figure('mem_not_counted_for_evict'), ceiling > 0 and ceiling or 2 ^ 30
  end

  -- The bytes that may still be admitted. INFO is slow, so its answer is reused for a moment.
  function kept.headroom()
    local bytes = command('GET', 'reach:headroom')
    if bytes then return tonumber(bytes) end
    local used, ceiling = kept.memory()
    bytes = math.floor(ceiling * ADMIT_BELOW - used)
    command('SET', 'reach:headroom', bytes, 'PX', 100)
    return bytes
  end

  function kept.set_headroom(bytes)
    command('SET', 'reach:headroom', bytes, 'XX', 'KEEPTTL')
  end

  function kept.is_full()
    local used, ceiling = kept.memory()
    return used >= ceiling
  end

  -- Some versions of Redis would pass 100000000 on as 1e+8.
  local function integer(number)
    return string.format('%d', number)
  end

  function kept.put_envelope(key, value)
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

  function kept.put_data(key, value, is_delivered)
    command('SET', key, value, 'PX', LIFETIME)
    track_data(key, #value, is_delivered)
  end

  -- For data that its worker stored under another key just before this script.
  function kept.put_staged_data(key, staged, bytes, is_delivered)
    if command('STRLEN', staged) ~= bytes then return end
    command('PEXPIRE', staged, LIFETIME)
    command('RENAME', staged, key)
    track_data(key, bytes, is_delivered)
  end

  function kept.mark_delivered(key)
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
  function kept.sweep()
    local used, ceiling = kept.memory()
    for kind, list in pairs(LISTS) do
      drop_from_list(kind, (command('HGET', 'reach:kept', kind) or 0) - ceiling * list[1], list[2])
    end
    local excess = (command('GET', DATA_BYTES) or 0) - ceiling * DATA_SHARE
    local freed = drop_data(DELIVERED, excess, 0)
    drop_data(UNDELIVERED, math.min(excess, used - ceiling * NEARLY_FULL) - freed, TIME_TO_FETCH)
  end

  function kept.commit()
    if envelope_bytes == 0 then return end
    command('RPUSH', 'reach:kept:envelopes', cmsgpack.pack(now, envelope_bytes, envelope_keys))
    command('HINCRBY', 'reach:kept', 'envelopes', integer(envelope_bytes))
  end
end
