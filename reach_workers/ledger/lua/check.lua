-- The part of the start check that must run in a script, since a service may forbid a command only there.

local KEY = 'reach:check'
local MOST_ARGUMENTS = 8

-- Redis counts a command's arguments before it looks at the user's rights, so they are added one by one.
local function try(words)
  local problem
  repeat
    local reply = redis.pcall(unpack(words))
    problem = type(reply) == 'table' and reply.err or ''
    words[#words + 1] = KEY
  until #words > MOST_ARGUMENTS or not string.find(string.lower(problem), 'wrong number of arg')
  return problem
end

-- Input: commands, each as its words. Reply: {the error of each, or ''; the bytes that may still be admitted}.
register('check', function()
  local problems = {}
  for i, words in ipairs(input.commands) do problems[i] = try(words) end
  redis.pcall('DEL', KEY)
  return { problems, select(2, pcall(retention.headroom)) }
end)
