-- Calls of an agent. Such a call is a run: it outlives its attempts, and so do the calls that it has made.
--
-- A run has `is_run` once it has loaded its checkpoint. Each of its calls has a `key`, the same on every
-- attempt. While they await a person the run is "suspended": it holds no worker, permit or timer.
do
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
  function runs.note(call, envelope)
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

  local function announce(call)
    while call and call.state == 'suspended' and runs.awaited(call) do
      results.deliver(call, results.interim(call), false)
      call = call.parent and records.get(call.parent)
    end
  end

  -- Only when all its calls have ended: they take permits that it would otherwise hold while it waits.
  local function wake_or_announce(call)
    if #children(call) > 0 then return announce(call) end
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
    if runs.earlier(call) == call.id then runs.note(call, envelope) end
    if parent.state == 'suspended' then wake_or_announce(parent) end
  end
end
