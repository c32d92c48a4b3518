-- Each agent's share of memory. A call is charged to its agent from its first wait, for a person or a limit, until
-- it ends. An agent may hold no more than is still free, so one alone gets half, and there is always room for the next.

local RECORD_OVERHEAD, SAMPLE = 1000, 20
local held, changed
each_run(function() held, changed = {}, {} end)

local function held_by(agent)
  held[agent] = held[agent] or tonumber(command('HGET', 'reach:held', agent)) or 0
  return held[agent]
end

local function change(agent, bytes)
  held[agent], changed[agent] = held_by(agent) + bytes, true
end

local function release(id)
  local packed = command('HGET', 'reach:held-by-call', id)
  if not packed then return end
  local agent, bytes = cmsgpack.unpack(packed)
  command('HDEL', 'reach:held-by-call', id)
  change(agent, -bytes)
end

-- For a call that is about to wait. Ends it if it is new and its agent has no share left, and says whether it did.
function shares.refuses(call)
  if call.charged or call.fence or held_by(call.agent) == 0 then return false end
  if held_by(call.agent) + #call.request <= retention.headroom() then return false end
  call.request = calls.without_arguments(call)
  local message = "Your agent's waiting calls hold its whole share of the fleet's memory. Try again when some have ended."
  calls.fail(call, 'Overloaded', message, now + 1000)
  return true
end

function shares.charge(call)
  if call.charged then return end
  local bytes = #call.request + RECORD_OVERHEAD
  call.charged = true
  command('HSET', 'reach:held-by-call', call.id, cmsgpack.pack(call.agent, bytes))
  change(call.agent, bytes)
end

function shares.on_finish(call)
  release(call.id)
end

-- A worker of the first release ends a call without giving its bytes back.
function shares.sweep()
  for _, id in ipairs(command('HRANDFIELD', 'reach:held-by-call', SAMPLE)) do
    if command('EXISTS', 'reach:call:' .. id) == 0 then release(id) end
  end
end

function shares.commit()
  for agent in pairs(changed) do
    if held[agent] > 0 then
      command('HSET', 'reach:held', agent, string.format('%d', held[agent]))
    else
      command('HDEL', 'reach:held', agent)
    end
  end
end

-- Reply: the bytes that may still be admitted.
register('headroom', function()
  return retention.headroom()
end)
