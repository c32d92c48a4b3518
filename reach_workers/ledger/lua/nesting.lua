-- Calls that a running call makes, and the runs of agents.

---- Nested calls
-- A nested call has `parent` and `parent_fence`; `above`, the gates whose permits its ancestors hold; and
-- `shares_agent`, when it runs under its parent's permit of that agent.

-- Ties the call to its parent; false when the attempt that made it is over.
function nesting.adopt(call)
  local parent = records.get(call.parent)
  if not parent or parent.state ~= 'running' or parent.fence ~= call.parent_fence or parent.cancelled then
    return false
  end
  call.lane = call.lane .. '|' .. parent.id
  call.shares_agent = call.agent == parent.agent
  call.above = { unpack(parent.above or {}) }
  for _, name in ipairs(parent.held) do call.above[#call.above + 1] = name end
  command('SADD', 'reach:children:' .. parent.id, call.id)
  if not parent.has_children then
    parent.has_children = true
    records.save(parent)
  end
  return true
end

-- A retried parent gets its earlier write back. Returns that call's id; or false when it asks the same
-- tool for something else instead, which may be the same write in other words; or nil for a new write.
function nesting.earlier_write(call)
  local key, unmatched = 'reach:writes:' .. call.parent, false
  local writes = call.parent_fence > 1 and command('HGETALL', key) or {}
  local entry = cmsgpack.pack(call.tool, call.print, call.parent_fence, call.id)
  for i = 1, #writes, 2 do
    local tool, fingerprint, fence, asker = cmsgpack.unpack(writes[i + 1])
    if asker == call.id then return writes[i] end -- sent again after a lost reply
    if tool == call.tool and fence < call.parent_fence then
      if fingerprint == call.print then
        command('HSET', key, writes[i], entry)
        return writes[i]
      end
      unmatched = true
    end
  end
  if unmatched then return false end
  command('HSET', key, call.id, entry)
end

function nesting.would_deadlock(call, gate, reason)
  for _, name in ipairs(reason == 'concurrency' and call.above or {}) do
    if name == gate.name then return true end
  end
end

-- A write that is under way is left to finish, so that its outcome is known.
function nesting.cancel_children(parent, interrupt)
  for _, id in ipairs(command('SMEMBERS', 'reach:children:' .. parent.id)) do
    local child = records.get(id)
    if child then calls.cancel(child, interrupt or not child.write) else command('SREM', 'reach:children:' .. parent.id, id) end
  end
end

function nesting.on_finish(call)
  if call.has_children then command('DEL', 'reach:children:' .. call.id, 'reach:writes:' .. call.id) end
  if not call.parent then return end
  command('SREM', 'reach:children:' .. call.parent, call.id)
  if (call.executed or 'no') == 'no' then command('HDEL', 'reach:writes:' .. call.parent, call.id) end
end

---- Agent runs
-- The call of an agent is a run: it outlives its attempts, and so do the calls that it has made. It has `is_run`
-- once it has loaded its checkpoint. Each of its calls has a `key`, the same on every attempt. While they await
-- a person the run is "suspended": it holds no worker, permit or timer.

local function journal(id)
  return 'reach:run:' .. id
end

local function children(call)
  local list = {}
  for _, id in ipairs(command('SMEMBERS', 'reach:children:' .. call.id)) do
    list[#list + 1] = records.get(id) or nil
  end
  table.sort(list, function(a, b) return a.turn < b.turn end)
  return list
end

-- The call that was made under this key before: its id, and its envelope once it has ended.
function runs.earlier(call)
  local packed = command('HGET', journal(call.parent), '#' .. call.key)
  if packed then return cmsgpack.unpack(packed) end
end

-- The envelope is kept here too, since the run may sleep for longer than results are kept.
function runs.record_call(call, envelope)
  command('HSET', journal(call.parent), '#' .. call.key, cmsgpack.pack(call.id, envelope))
end

-- The call that a person must decide before this one can go on.
function runs.awaited(call)
  if call.state == 'awaiting' then return call end
  for _, child in ipairs(call.state == 'suspended' and children(call) or {}) do
    local found = runs.awaited(child)
    if found then return found end
  end
end

-- Adds the tools that the run has called to `tools`, a set for each value of `executed`.
local function collect_calls(call, tools)
  local fields = command('HGETALL', journal(call.id))
  for i = 1, #fields, 2 do
    -- The search of memory that opens a run is not the model's doing.
    local is_call = string.sub(fields[i], 1, 1) == '#' and fields[i] ~= '#recall'
    local envelope = is_call and select(2, cmsgpack.unpack(fields[i + 1]))
    if envelope then
      tools[string.match(envelope, '"executed":"(%a+)"')][string.match(envelope, '"tool_name":"(.-)"')] = true
    end
  end
  for _, child in ipairs(children(call)) do
    if child.is_run then
      collect_calls(child, tools)
    elseif child.key ~= 'recall' then
      tools[child.state == 'running' and 'unknown' or child.executed or 'no'][child.tool] = true
    end
  end
  return tools
end

-- A run has executed if any of its calls has. Returns that, and a `summary` field that names the calls.
function runs.so_far(call)
  local tools, sentences = collect_calls(call, { yes = {}, unknown = {}, no = {} }), {}
  for _, kind in ipairs({ { 'yes', 'Calls that have run: ' }, { 'unknown', 'Calls that may have run: ' } }) do
    local names = {}
    for name in pairs(tools[kind[1]]) do names[#names + 1] = name end
    table.sort(names)
    if #names > 0 then sentences[#sentences + 1] = kind[2] .. table.concat(names, ', ') .. '.' end
  end
  if #sentences == 0 then return 'no', '' end
  return next(tools.yes) and 'yes' or 'unknown', ',"summary":' .. cjson.encode(table.concat(sentences, ' '))
end

-- Tells the waiters of this run, and of the runs above it, that a person must decide.
function runs.announce(call)
  while call and call.state == 'suspended' and runs.awaited(call) do
    results.deliver(call, results.interim(call), false)
    call = call.parent and records.get(call.parent)
  end
end

-- A run wakes only when all its calls have ended, or it would hold the permits that they need.
local function wake_or_announce(call)
  if #children(call) > 0 then return runs.announce(call) end
  call.state, call.since = nil, now
  calls.set_deadline(call, now + (gates.of_tool(call).spec.approval_timeout or call.max_wait))
  lanes.enter(call)
end

function runs.suspend(call)
  if call.cancelled then return calls.cancel(call) end
  call.state, call.attempts = 'suspended', call.attempts - 1
  audit.stage(call)
  for _, child in ipairs(children(call)) do
    -- No permit is held above it now, and its approval may come while the workers restart.
    child.shares_agent, child.above = nil, nil
    child.max_wait = math.max(child.max_wait, gates.of_tool(call).spec.timeout or 0)
    records.save(child)
  end
  records.save(call)
  wake_or_announce(call)
end

-- A run whose attempt was cut short may wait for another worker as long as it may work.
function runs.allow_restart(call)
  call.deadline = math.max(call.deadline, call.started + (gates.of_tool(call).spec.timeout or 0))
end

-- Before `nesting.on_finish`, which forgets the children.
function runs.on_finish(call)
  call.is_run = nil
  nesting.cancel_children(call, call.cancelled)
  local working = command('HGET', journal(call.id), 'working')
  command('DEL', journal(call.id), working or journal(call.id))
end

function runs.on_child_finish(call, envelope)
  local parent = records.get(call.parent)
  if not (parent and parent.is_run) then return end
  -- A call from an attempt that is over was refused without being adopted.
  if runs.earlier(call) == call.id then runs.record_call(call, envelope) end
  if parent.state == 'suspended' then wake_or_announce(parent) end
end

-- Loads or saves a run. Input: id, fence, conversation; to save, checkpoint and, at the end, turn.
-- Reply: false when the attempt is over; else {checkpoint, the conversation's turns}.
register('checkpoint', function()
  local IDLE, MOST_TURNS, MOST_BYTES, MEMORY_SHARE = 24 * 3600000, 50, 128 * 1024, 0.1

  local call = records.get(input.id)
  if not call or call.state ~= 'running' or call.fence ~= input.fence then return false end
  local run, key = 'reach:run:' .. call.id, input.conversation and 'reach:conversation:' .. input.conversation

  local function trim(count)
    local bytes = 0
    for i, turn in ipairs(command('LRANGE', key, 0, -1)) do
      bytes = bytes + #turn
      if i > 1 and bytes > MOST_BYTES then return command('LTRIM', key, 0, i - 2) end
    end
    command('LTRIM', key, 0, count - 1)
  end

  -- Conversations never crowd out calls: past their share of memory, the longest idle ones go.
  local function forget_idle()
    command('ZREMRANGEBYSCORE', 'reach:conversations', '-inf', now - IDLE)
    local most = math.max(1, math.floor(select(2, retention.memory()) * MEMORY_SHARE / MOST_BYTES))
    local excess = math.min(command('ZCARD', 'reach:conversations') - most, 100)
    local oldest = excess > 0 and command('ZPOPMIN', 'reach:conversations', excess) or {}
    for i = 1, #oldest, 2 do command('UNLINK', oldest[i]) end
  end

  if not input.checkpoint then
    call.is_run = true
    records.save(call)
    -- Earlier answers may repeat what a stranger wrote.
    if call.trace and key and command('EXISTS', key) == 1 then traces.expose(call) end
    commit()
    local checkpoint, turns = command('HGET', run, 'checkpoint'), {}
    for _, turn in ipairs(key and not checkpoint and command('LRANGE', key, 0, -1) or {}) do
      table.insert(turns, 1, turn)
    end
    return { checkpoint, turns }
  end

  command('HSET', run, 'checkpoint', input.checkpoint)
  if key and input.turn and command('HSETNX', run, 'told', 1) == 1 then
    command('SET', 'reach:answer:' .. call.id, input.turn, 'XX', 'KEEPTTL') -- if a chat of the console awaits it
    command('LPUSH', key, input.turn)
    trim(MOST_TURNS)
    command('PEXPIRE', key, IDLE)
    command('ZADD', 'reach:conversations', now, key)
    forget_idle()
  end
  return { false, {} }
end)

-- A task's working memory. Input: key; parent (the call above, if any); and at most one of
-- add ({id, text}, with most_bytes), forget (an id) and clear.
-- Reply: ids and texts in turn, as they stood before; 'full' or 'overloaded' if the note was not added.
register('working', function()
  local LIFETIME, OVERHEAD = 24 * 3600000, 50
  local key = 'reach:working:' .. input.key
  local notes = command('HGETALL', key)

  if input.clear then command('DEL', key) end
  if input.forget then command('HDEL', key, input.forget) end
  if not input.add then return notes end

  local id, text = unpack(input.add)
  local bytes = #text + OVERHEAD
  for i = 1, #notes, 2 do
    if notes[i] ~= id then bytes = bytes + #notes[i + 1] + OVERHEAD end
  end
  if bytes > input.most_bytes then return 'full' end
  if retention.headroom() < #text then return 'overloaded' end
  command('HSET', key, id, text)

  -- A run in the fleet clears it however it ends, and may wait for a person longer than a day.
  local parent = input.parent and records.get(input.parent)
  if parent and parent.is_run then
    command('HSET', 'reach:run:' .. parent.id, 'working', key)
  else
    command('PEXPIRE', key, LIFETIME)
  end
  return notes
end)
