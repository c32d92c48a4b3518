-- Calls that wait for their user to connect an account. They await a person as approvals do (see approvals.lua),
-- but nobody can decide them. Such a call has `connect`, a `ConnectRequest` (see encoding.py).

-- A server that refuses every token must not send a person round in circles.
local MOST_ASKS = 2
local MARK_LIFETIME = 600000

local function waiting_for(key)
  local list = {}
  for _, id in ipairs(command('SMEMBERS', 'reach:connecting:' .. key)) do
    local call = records.get(id)
    if call and call.connect then list[#list + 1] = call else command('SREM', 'reach:connecting:' .. key, id) end
  end
  table.sort(list, function(a, b) return a.turn < b.turn end)
  return list
end

-- For an attempt that a worker has ended for want of a token.
function approvals.ask_to_connect(call, report)
  local wanted = report.connect
  if call.cancelled then return calls.cancel(call) end
  -- The user may have connected since the worker looked. The answer that released this very attempt can be from
  -- the same millisecond as its start, and is no news.
  local connected = tonumber(command('GET', 'reach:connected:' .. wanted.key)) or 0
  local is_too_late = connected >= call.started and connected ~= call.connected
  if wanted.waits and is_too_late then return calls.begin_waiting(call) end

  local url = approvals.public_url(call) .. wanted.path
  call.connect_asks, call.print = (call.connect_asks or 0) + 1, call.print or report.print
  if not wanted.waits or call.connect_asks > MOST_ASKS then
    return calls.fail(call, 'Unauthorized', wanted.problem .. ' The user can connect at ' .. url)
  end
  -- A model that repeats a write while nobody has connected must not have it run twice afterwards.
  local twin = call.write and not (call.req or call.key) and approvals.identical(call)
  if twin and twin.connect then
    local advice = 'It runs once the user has connected at ' .. url .. ' ; call reach.wait_result for its result.'
    return calls.fail(call, 'Conflict', 'The same call is waiting already, as ' .. twin.id .. '. ' .. advice)
  end
  call.connect = wanted
  approvals.ask(call)
end

-- Input: key. Reply: a packed `ConnectingCall` for each call that waits.
register('connecting', function()
  local reply = {}
  for i, call in ipairs(waiting_for(input.key)) do reply[i] = cmsgpack.pack({ call.tool, call.connect }) end
  return reply
end)

-- The user has answered. Input: key; agents (those that the answer is about); declined (why, if it is no).
register('connected', function()
  local answered = {}
  for _, agent in ipairs(input.agents) do answered[agent] = true end
  local function is_answered(call)
    for _, agent in ipairs(call.connect.agents) do
      if not answered[agent] then return false end
    end
    return true
  end

  if not input.declined then command('SET', 'reach:connected:' .. input.key, now, 'PX', MARK_LIFETIME) end
  for _, call in ipairs(waiting_for(input.key)) do
    if now > call.deadline then
      approvals.expire(call)
    elseif is_answered(call) then
      calls.withdraw(call)
      call.connected = now
      if input.declined then calls.fail(call, 'Rejected', input.declined) else calls.begin_waiting(call) end
    end
  end
  commit()
end)
