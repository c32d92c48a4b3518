-- Budgets: what an agent's calls and its model add up to in each period. docs/how-to/budgets.md gives the rules.
--
-- A "sum" is what one or more budgets add up. An agent's limits describe its sums; see `budget_specs` in budgets.py.
-- A call's record has:
--   charges   what it has yet to pay, each a `Charge` (see calls.py)
--   paid      sum's id -> {whole, trillionths, the period's end, user}
--   past      the ids of the sums for which it has gone to a person, and which it may pass once it starts
--   unaware   see `budgets.add_charges`

---- Amounts
-- Lua has only doubles, so an amount is {whole, trillionths}. As text it is a plain decimal number.

local ONE, ZERO, LARGEST = 1e12, { 0, 0 }, 2 ^ 53

local function plus(a, b)
  local whole, fraction = a[1] + b[1], a[2] + b[2]
  if fraction >= ONE then whole, fraction = whole + 1, fraction - ONE end
  return { whole < LARGEST and whole or LARGEST, fraction }
end

local function exceeds(a, b)
  return a[1] > b[1] or (a[1] == b[1] and a[2] > b[2])
end

-- Never below zero.
local function minus(a, b)
  if exceeds(b, a) then return ZERO end
  local fraction = a[2] - b[2]
  return fraction >= 0 and { a[1] - b[1], fraction } or { a[1] - b[1] - 1, fraction + ONE }
end

local function as_text(amount)
  return string.format('%d.%012d', amount[1], amount[2])
end

local function from_text(text)
  return { tonumber(string.sub(text, 1, -14)), tonumber(string.sub(text, -12)) }
end

local function for_people(amount)
  return (string.gsub(as_text(amount), '%.?0*$', '', 1))
end

---- Periods
-- Those of the calendar, in UTC. A week starts on Monday, which 1 January 1970 was four days before.

local DAY = 86400000
local LENGTHS, OFFSETS = { minute = 60000, hour = 3600000, day = DAY, week = 7 * DAY }, { week = 4 * DAY }
local MONTHS = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }

-- The year, month and day of a time, and the days in that month. Every fourth year is a leap year until 2100.
local function date_of(time)
  local days = math.floor(time / DAY) + 731 -- since the start of 1968
  local year, month = 1968 + 4 * math.floor(days / 1461), 1
  days = days % 1461
  while true do
    local length = month == 2 and year % 4 == 0 and 29 or MONTHS[month]
    if days < length then return year, month, days + 1, length end
    days, year, month = days - length, year + math.floor(month / 12), month % 12 + 1
  end
end

local function end_of(period)
  local length = LENGTHS[period]
  if length then return now - (now - (OFFSETS[period] or 0)) % length + length end
  local _, _, day, days = date_of(now)
  return now - now % DAY + (days - day + 1) * DAY
end

local function time_text(time)
  local year, month, day = date_of(time)
  local minutes = time % DAY / 60000
  return string.format('%d-%02d-%02d %02d:%02d UTC', year, month, day, math.floor(minutes / 60), minutes % 60)
end

---- What is used
-- A tally is one sum in one period. Its amounts are by user, and '' has all of them unless the sum is for each user.

local UNSAVED, NOTHING = 'reach:budgets-unsaved', {}
local tallies, current
each_run(function() tallies, current = nil, nil end)

local function tally_of(id, ends)
  tallies = tallies or {}
  local name = string.format('%s:%d', id, ends)
  tallies[name] = tallies[name] or { name = name, id = id, ends = ends, used = {}, changed = {} }
  return tallies[name]
end

-- The present tally and the description of a sum; nothing if the registry has dropped it.
local function find(agent, id)
  current = current or {}
  if not current[id] then
    local spec = (limits.of('agent:' .. agent).budgets or NOTHING)[id]
    if not spec then return nil end
    current[id] = tally_of(id, end_of(spec.per))
    current[id].spec = spec
  end
  return current[id], current[id].spec
end

local function used_of(tally, user)
  if not tally.used[user] then
    local text = command('HGET', 'reach:budget:' .. tally.name, user)
    tally.used[user], tally.may_be_new = text and from_text(text) or ZERO, tally.may_be_new or not text
  end
  return tally.used[user]
end

local function change(tally, user, operation, amount)
  tally.used[user], tally.changed[user] = operation(used_of(tally, user), amount), true
end

function budgets.commit()
  if not tallies then return end
  local stamp = string.format('%d ', micros)
  for name, tally in pairs(tallies) do
    local exact, ranked, unsaved = {}, {}, {}
    for user in pairs(tally.changed) do
      local n, text = #exact, as_text(tally.used[user])
      exact[n + 1], exact[n + 2], ranked[n + 1], ranked[n + 2] = user, text, text, user
      unsaved[n + 1], unsaved[n + 2] = name .. ':' .. user, stamp .. text
    end
    bulk('HSET', 'reach:budget:' .. name, exact)
    bulk('ZADD', 'reach:budget-ranks:' .. name, ranked)
    bulk('HSET', UNSAVED, unsaved)
    if exact[1] and tally.may_be_new then
      command('PEXPIRE', 'reach:budget:' .. name, string.format('%d', tally.ends - now))
      command('PEXPIRE', 'reach:budget-ranks:' .. name, string.format('%d', tally.ends - now))
      command('SET', 'reach:budgeted', 1)
    end
  end
end

---- Calls
-- A charge, and an entry of `paid`, begin with an amount and so can stand for it.

local AGENT, SUM, APPROVER, FOR_MODEL = 3, 4, 5, 6

local function user_in(spec, call)
  return spec.each_user and call.user or ''
end

-- Why the amount does not fit in the budget, and when it will; nothing if it fits.
local function objection(budget, used, amount, tally, subject)
  if amount[1] < 0 then
    return 'This call cannot be counted in ' .. budget.label .. ': `' .. budget.of .. '` must be a number, and not negative.', math.huge
  end
  if exceeds(amount, budget.max) then
    return subject .. ' alone is more than ' .. budget.label .. (budget.asks and '.' or ', so it will never fit.'), math.huge
  end
  if not exceeds(plus(used, amount), budget.max) then return nil end
  return subject .. ' would pass ' .. budget.label .. ': ' .. for_people(used) .. ' is used. There is room again at '
    .. time_text(tally.ends) .. '.', tally.ends
end

-- Compares each charge with its budgets. Returns the verdict that refuses the call, if any, and sum's id -> reason for
-- each that a person must decide, if any.
local function judge(call, past)
  local refusal, opens, questions
  for _, charge in ipairs(call.charges) do
    local tally, spec = find(charge[AGENT], charge[SUM])
    for _, budget in ipairs(tally and not (call.paid and call.paid[charge[SUM]]) and spec.budgets or NOTHING) do
      local subject = charge[FOR_MODEL] and "The model's next request" or 'This call'
      local why, ends = objection(budget, used_of(tally, user_in(spec, call)), charge, tally, subject)
      if not why or (budget.asks and past[charge[SUM]]) then -- nothing stands in the way
      elseif budget.asks and charge[APPROVER] then
        questions = questions or {}
        questions[charge[SUM]], call.approval = why, call.approval or charge[APPROVER]
      elseif ends > (opens or 0) then
        refusal, opens = why, ends
      end
    end
  end
  local kind = call.unaware and 'RateLimited' or 'OverBudget'
  return refusal and results.verdict(kind, refusal, opens < math.huge and opens or nil), questions
end

-- A tool cannot wait, so a person who has let it pass a budget has done so for the calls inside it.
local function inherit_past(call)
  local parent = call.parent and not call.key and records.get(call.parent)
  for id in pairs(parent and parent.past or NOTHING) do
    call.past = call.past or {}
    call.past[id] = true
  end
end

-- Returns the verdict that refuses the call, if any, and what `pay` must leave for later. It may add reasons for approval.
function budgets.check(call)
  -- What is used is not known until the keeper has restored it. No call starts before that, so `stops` will do.
  if limits.of('tool:' .. call.tool).restoring then return nil, 'all' end
  inherit_past(call)
  local refusal, questions = judge(call, call.past or NOTHING)
  for id, why in pairs(questions or NOTHING) do
    approvals.add_reason(call, why)
    call.past = call.past or {}
    call.past[id] = true
  end
  return refusal, questions
end

local function take(call, charge)
  local tally, spec = find(charge[AGENT], charge[SUM])
  call.paid = call.paid or {}
  if not tally or charge[1] < 0 or call.paid[charge[SUM]] then return end
  local user = user_in(spec, call)
  change(tally, user, plus, charge)
  call.paid[charge[SUM]] = { charge[1], charge[2], tally.ends, user }
end

function budgets.pay(call, later)
  if later == 'all' then return end
  local left
  for _, charge in ipairs(call.charges) do
    if later and later[charge[SUM]] then
      left = left or {}
      left[#left + 1] = charge
    elseif not charge[FOR_MODEL] then
      take(call, charge)
    end
  end
  call.charges = left
end

-- For a call that is about to start with charges. Says whether it has ended instead, or must await a person.
function budgets.stops(call)
  local refusal, questions = budgets.check(call)
  if refusal then
    calls.finish(call, refusal)
    return true
  end
  budgets.pay(call, questions)
  if not questions then return false end
  approvals.ask(call)
  return true
end

-- A worker has found charges that the call was accepted without. If it came with none, its caller may be of a release
-- that would take the error `OverBudget` for the unreadable result of a call that ran.
function budgets.add_charges(call, charges)
  call.charges, call.unaware = charges, call.unaware or not call.paid
end

function budgets.give_back(paid)
  for id, entry in pairs(paid) do
    if entry[3] > now then change(tally_of(id, entry[3]), entry[4], minus, entry) end
  end
end

---- Models

local RESERVATION_LIFETIME, SETTLED_LIFETIME = 2 * DAY, 60000

local function model_charges(amount, approver)
  local charges = {}
  for id, agent in pairs(input.sums) do
    charges[#charges + 1] = { amount[1], amount[2], agent, id, approver or false, true }
  end
  return charges
end

local function room_for(amount, request, past)
  for id, agent in pairs(input.sums) do
    local tally, spec = find(agent, id)
    for _, budget in ipairs(tally and spec.budgets or NOTHING) do
      local room = minus(budget.max, used_of(tally, user_in(spec, request)))
      if exceeds(amount, room) and not (budget.asks and past[id]) then amount = room end
    end
  end
  return amount
end

-- Sets what one request to a model counts for, in place of what it counted for before; so it is safe to repeat.
-- Input: sums (id -> agent), user, key (names the request, if it has a reservation), and most. With `least`, it reserves
-- as much of `most` as there is room for. A run in the fleet adds run (its call's id) and approver (if it can wait).
-- Reply: {'granted', amount}, {'refused', verdict}, {'paused'} or {'restoring'}.
register('spend_on_model', function()
  if input.least and command('HEXISTS', 'reach:overrides', '*') == 1 then return { 'restoring' } end
  local key, amount = input.key and 'reach:reserved:' .. input.key, input.most
  local earlier, request = key and command('GETDEL', key), { user = input.user }
  if earlier then budgets.give_back(cmsgpack.unpack(earlier)) end

  if input.least then
    local run = input.run and records.get(input.run)
    local past = run and run.past or NOTHING
    request.charges = model_charges(input.least, run and input.approver)
    local refusal, questions = judge(request, past)
    if questions and not refusal then
      run.charges = request.charges -- the run pauses, and is asked about as it starts again
      records.save(run)
    end
    if refusal or questions then
      commit()
      return { refusal and 'refused' or 'paused', refusal }
    end
    amount = room_for(amount, request, past)
  end

  for _, charge in ipairs(model_charges(amount)) do take(request, charge) end
  if key then command('SET', key, cmsgpack.pack(request.paid), 'PX', input.least and RESERVATION_LIFETIME or SETTLED_LIFETIME) end
  commit()
  return { 'granted', as_text(amount) }
end)

---- Status, and the keeper's copy

-- Input: sums (each {id, period}), users (how many to name).
-- Reply: per sum {the period's end, how many users it has, those with the most and their amounts in turn}.
register('read_budgets', function()
  local reply = {}
  for i, sum in ipairs(input.sums) do
    local tally, top = tally_of(sum[1], end_of(sum[2])), {}
    for _, user in ipairs(command('ZRANGE', 'reach:budget-ranks:' .. tally.name, 0, input.users - 1, 'REV')) do
      top[#top + 1], top[#top + 2] = user, as_text(used_of(tally, user))
    end
    reply[i] = { tally.ends, command('ZCARD', 'reach:budget-ranks:' .. tally.name), top }
  end
  return reply
end)

-- The keeper copies only what has changed, since a budget may have very many users.
-- Input: epoch, saved (what it has stored of the last reply), count.
-- Reply: "SUM:END:USER" and "MICROSECONDS AMOUNT" in turn; nothing if Redis has been emptied since that epoch.
register('unsaved_budgets', function()
  if command('GET', 'reach:events-epoch') ~= input.epoch then return {} end
  for field, value in pairs(input.saved) do
    if command('HGET', UNSAVED, field) == value then command('HDEL', UNSAVED, field) end
  end
  return command('HRANDFIELD', UNSAVED, input.count, 'WITHVALUES')
end)

-- Adds the keeper's copy to whatever the emptied Redis has counted since. Each is {sum's id, period's end, user, amount}.
function budgets.restore(saved)
  for _, each in ipairs(saved) do
    if each[2] > now then change(tally_of(each[1], each[2]), each[3], plus, from_text(each[4])) end
  end
end
