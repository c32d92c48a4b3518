-- Messages from Celery's send_task. One that has left its queue stays in Redis until it is dealt with.
--
-- A worker holds such a message for a while, in which it submits its call. If the worker does not, the message goes
-- back on its queue. So does one whose ETA has come, and a "linked" one (it has callbacks, a chain or a chord) once
-- its call has ended: the worker that takes it then has Celery run what follows.

local HOLD = 10000
local HELD, BATCH = 'reach:messages', 500
local LINKED = 'celery-linked:'
-- Kombu puts a message with a priority on a list of its own, beside the queue.
local PRIORITIES = { '\6\0223', '\6\0226', '\6\0229' }

local function record(key)
  return 'reach:message:' .. key
end

local function requeue(key)
  local tool, text = unpack(command('HMGET', record(key), 'tool', 'text'))
  command('ZREM', HELD, key)
  if not tool then return end
  command('HDEL', record(key), 'tool', 'text')
  command('RPUSH', 'reach.' .. tool, text)
  queues.signal(tool)
end

-- For a message that has just been taken off its queue. Returns `TakenMessage` in celery_messages.py.
function celery.hold(tool, text)
  local key = redis.sha1hex(text)
  command('HSET', record(key), 'tool', tool, 'text', text)
  command('ZADD', HELD, now + HOLD, key)
  return { tool, key, text, command('HEXISTS', record(key), 'envelope') }
end

function celery.requeue_due()
  for _, key in ipairs(command('ZRANGE', HELD, '-inf', now, 'BYSCORE', 'LIMIT', 0, BATCH)) do requeue(key) end
end

-- The key of the message that this waiter stands for, if it is a linked one.
function celery.linked_key(waiter)
  return string.sub(waiter, 1, #LINKED) == LINKED and string.sub(waiter, #LINKED + 1)
end

-- As the message's call is submitted. False if that has been done, or is now up to another worker.
function celery.claim(key, waiter)
  if command('HEXISTS', record(key), 'envelope') == 1 or command('ZREM', HELD, key) == 0 then return false end
  if not celery.linked_key(waiter) then command('DEL', record(key)) end
  return true
end

function celery.on_result(key, envelope)
  command('HSET', record(key), 'envelope', envelope)
  requeue(key)
end

-- A revoked task need not wait for its ETA, by when the revocation might be forgotten.
function celery.on_revoke(id)
  local key = command('GETDEL', 'reach:eta:' .. id)
  if key then requeue(key) end
end

-- Holds a message until its ETA. Input: key, id (of its call), eta. Reply: whether that time is still to come.
register('defer_message', function()
  if input.eta <= now or command('EXISTS', 'reach:revoked:' .. input.id) == 1 then return false end
  command('ZADD', HELD, 'XX', input.eta, input.key)
  command('SET', 'reach:eta:' .. input.id, input.key, 'PXAT', input.eta)
  return true
end)

-- Input: key.
register('forget_message', function()
  -- If it is back on its queue, its envelope must stay, or it would be taken for a new task.
  if command('ZREM', HELD, input.key) == 1 then command('DEL', record(input.key)) end
end)

-- Input: tools. Reply: the length of each one's queue, to which messages with a priority are moved first.
register('queue_lengths', function()
  local lengths = {}
  for i, tool in ipairs(input.tools) do
    local queue = 'reach.' .. tool
    if command('EXISTS', queue .. PRIORITIES[1], queue .. PRIORITIES[2], queue .. PRIORITIES[3]) > 0 then
      for _, suffix in ipairs(PRIORITIES) do bulk('LPUSH', queue, command('RPOP', queue .. suffix, BATCH) or {}) end
    end
    lengths[i] = command('LLEN', queue)
  end
  return lengths
end)
