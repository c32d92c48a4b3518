-- From released to running and back: the tools' queues, workers' leases, and the operations that a worker calls.

---- Celery's queues
-- Our messages follow Celery's protocol 2 and carry only the call id.

local HEAD = '{"headers":{"task":"reach.run","lang":"py","id":"'
local MIDDLE = '"},"body":"W1tdLHt9LG51bGxd","content-type":"application/json","content-encoding":"utf-8",'
  .. '"properties":{"body_encoding":"base64","delivery_info":{},"delivery_tag":"'
local SAMPLE = 256
local unsent
each_run(function() unsent = {} end)

local function message(id)
  return HEAD .. id .. MIDDLE .. id .. '"}}'
end

-- The call id in a message of ours; nil for one from send_task.
function queues.call_id(text)
  if string.sub(text, 1, #HEAD) ~= HEAD then return nil end
  return string.sub(text, #HEAD + 1, (string.find(text, '"', #HEAD + 1, true) or 0) - 1)
end

function queues.push(call)
  append(unsent, call.tool, message(call.id))
end

-- Wakes one idle worker. Workers block on this list, since a message that they popped could die with them.
function queues.signal(tool)
  if command('LPUSH', 'reach:signal:' .. tool, 1) > 1 then command('RPOP', 'reach:signal:' .. tool) end
end

function queues.push_front(tool, id)
  command('RPUSH', 'reach.' .. tool, message(id))
  queues.signal(tool)
end

function queues.holds(call)
  queues.commit()
  return command('LPOS', 'reach.' .. call.tool, message(call.id), 'RANK', -1)
end

function queues.remove(call)
  queues.commit()
  command('LREM', 'reach.' .. call.tool, -1, message(call.id))
end

function queues.commit()
  if not next(unsent) then return end
  local tools = {}
  for tool, messages in pairs(unsent) do
    bulk('LPUSH', 'reach.' .. tool, messages)
    queues.signal(tool)
    unsent[tool] = nil
    tools[#tools + 1] = tool
  end
  bulk('SADD', 'reach:stirred', tools)
end

-- Some of the tools whose queues hold messages of ours, each with their number.
function queues.sample()
  local found, empty = {}, {}
  for _, tool in ipairs(command('SRANDMEMBER', 'reach:stirred', SAMPLE)) do
    local length = command('LLEN', 'reach.' .. tool)
    if length > 0 then found[#found + 1] = { tool, length } else empty[#empty + 1] = tool end
  end
  bulk('SREM', 'reach:stirred', empty)
  return found
end

---- Leases
-- One lease covers all the calls that a worker runs.

local assigned, unassigned
each_run(function() assigned, unassigned = {}, {} end)

function workers.renew(id)
  command('ZADD', 'reach:workers', now + input.lease, id)
end

function workers.assign(call)
  append(assigned, call.worker, call.id)
end

function workers.unassign(call)
  append(unassigned, call.worker, call.id)
  if call.cancelled then command('SREM', 'reach:cancels:' .. call.worker, call.id) end
end

function workers.running(id)
  local list = {}
  for _, call_id in ipairs(command('SMEMBERS', 'reach:running:' .. id)) do
    local call = records.get(call_id)
    if call and call.state == 'running' and call.worker == id then list[#list + 1] = call end
  end
  return list
end

local function settle_lost(call, cause)
  local safe = calls.is_repeatable(call)
  calls.stop(call, 'unknown')
  local advice = safe and 'It is safe to try again.' or 'It may have run: check before you repeat it.'
  local verdict = results.verdict('WorkerLost', cause .. ' ' .. advice, safe and now or nil)
  if (safe or call.is_run) and call.attempts <= gates.of_tool(call).spec.max_retries then
    calls.retry(call, verdict, 0)
  else
    calls.finish(call, verdict)
  end
end

function workers.remove(id)
  for _, call in ipairs(workers.running(id)) do settle_lost(call, 'The worker died while running the call.') end
  command('ZREM', 'reach:workers', id)
  command('DEL', 'reach:worker:' .. id, 'reach:running:' .. id, 'reach:cancels:' .. id)
  catalog.elect()
end

function workers.remove_expired()
  for _, id in ipairs(command('ZRANGE', 'reach:workers', '-inf', now, 'BYSCORE')) do workers.remove(id) end
end

-- Removals first: a worker may finish a call and start its next attempt in one script.
function workers.commit()
  for id, list in pairs(unassigned) do bulk('SREM', 'reach:running:' .. id, list) end
  for id, list in pairs(assigned) do bulk('SADD', 'reach:running:' .. id, list) end
end

-- A worker announces itself and its sources: at start, after a reload, and after any lost reply. The new epoch
-- fences off a step that is still on its way. Calls that were started for it without its knowledge are put back.
-- Input: worker, team, epoch, lease, description, sources, knows ("ID#FENCE" of each attempt that it was given),
-- had_state, had_keeper and writes (see recovery.lua), unanswered (the first step whose reply it has not seen).
-- Reply: {the attempts that are still its own}. A worker that has another team's names changes nothing, and gets
-- the reply of `catalog.claim` as a second item.
register('join', function()
  local key = 'reach:worker:' .. input.worker
  local own = {}
  if (tonumber(command('HGET', key, 'epoch')) or 0) > tonumber(input.epoch) then return { own } end

  traces.note_if_emptied()
  if input.had_keeper then recovery.expect_names() end
  local taken = catalog.claim(input.team, input.sources)
  if not taken or taken[1] then return { own, taken } end

  if input.had_state and command('EXISTS', key) == 0 then recovery.hold_if_emptied() end
  local versions = {}
  for name, source in pairs(input.sources) do
    versions[name] = source.version
    if source.version ~= '' then catalog.store(name, source) end
  end
  command('HSET', key, 'epoch', input.epoch, 'description', input.description, 'sources', cjson.encode(versions))
  workers.renew(input.worker)
  catalog.elect()
  recovery.hold_for_names()
  if input.writes then recovery.end_doubtful_writes(unpack(input.writes)) end

  local knows = {}
  for _, attempt in ipairs(input.knows) do knows[attempt] = true end
  for _, call in ipairs(workers.running(input.worker)) do
    local attempt = call.id .. '#' .. call.fence
    if knows[attempt] then
      own[#own + 1] = attempt
    elseif calls.is_repeatable(call) or (call.step or 0) >= input.unanswered then
      calls.put_back(call)
    else
      -- The worker was given it and has reported it, so Redis has lost its last writes.
      settle_lost(call, 'Redis lost the result of the call.')
    end
  end
  commit()
  return { own }
end)

-- A worker that has drained signs off. Input: worker.
register('leave', function()
  workers.remove(input.worker)
  commit()
end)

-- Pushes a short-lived token, which must get through also when Redis is full. Input: key, token, seconds.
register('signal', function()
  command('LPUSH', input.key, input.token)
  command('EXPIRE', input.key, input.seconds)
end)

---- Direct dispatch
-- A worker that has just emptied a queue, and has room left, offers to take the next calls. One submission may
-- then start its calls on that worker at once, which spares them the queue, a pop and a step.
--
-- They are published to the connection on which the worker steps. So a dead worker gets none, and one that
-- misses any joins again, which puts them back. A frozen worker would sit on them until its lease ends, so an
-- offer is brief, and is only for calls that can then be run again.

local OFFER_LASTS, LARGEST_REQUEST = 50, 16384
local taken
each_run(function() taken = {} end)

-- A caller's next call tends to follow its last result at once, and so finds the offer of the same worker.
-- If a busy one went on offering, an idle one would never get a call.
local function is_idle_or_alone()
  return command('EXISTS', 'reach:running:' .. input.worker) == 0 or command('ZCARD', 'reach:workers') == 1
end

-- After commit(). `rooms` is by gate: "tool:NAME", or "upstream:NAME" for all of that upstream's tools.
function direct_dispatch.offer(rooms)
  if not (next(rooms) and is_idle_or_alone()) then return end
  for name, room in pairs(rooms) do
    command('SET', 'reach:direct:' .. name, cmsgpack.pack(input.worker, input.epoch, room), 'PX', OFFER_LASTS)
  end
end

local function take_offer(name)
  local packed = command('GETDEL', 'reach:direct:' .. name)
  if not packed then return false end
  local worker, epoch, room = cmsgpack.unpack(packed)
  local key = 'reach:worker:' .. worker
  local listens = command('HGET', key, 'epoch') == epoch and command('PUBSUB', 'NUMSUB', key)[2] > 0
  return listens and { worker = worker, epoch = epoch, room = room, started = {} }
end

local function offer_with_room(name)
  if taken[name] == nil then taken[name] = take_offer(name) end
  return taken[name] and taken[name].room > 0 and taken[name]
end

-- For a new call that no limit holds back. Says whether it is dealt with; if not, it needs the queue.
function direct_dispatch.accept(call, list)
  local tool, spec = list[1], list[1].spec
  local repeatable = calls.is_repeatable(call) and spec.max_retries > 0
  if not repeatable or now > call.deadline or tool.state.claims > 0 or #call.request > LARGEST_REQUEST then return false end
  local offer = spec.upstream and offer_with_room('upstream:' .. spec.upstream) or offer_with_room(tool.name)
  if not offer then return false end
  offer.room = offer.room - 1
  gates.set(tool, 'flowing', true)
  offer.started[#offer.started + 1] = calls.begin(call, offer.worker, list)
  return true
end

function direct_dispatch.commit()
  for _, offer in pairs(taken) do
    if offer and offer.started[1] then
      command('PUBLISH', 'reach:worker:' .. offer.worker, cmsgpack.pack({ offer.epoch, offer.started }))
    end
  end
end
