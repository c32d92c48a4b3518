-- The ledger: every change to a call's state, as one library of Redis functions on Redis's clock.
--
-- This file comes first, and declares the modules that the other files fill in. An operation is a function that
-- Python can call, made with `register`. It reads each record and gate once, changes them in memory, and ends
-- with `commit()`. Callers' JSON is only ever joined as text, never decoded: cjson would corrupt it.
--
--   envelope   a call's result, as JSON
--   verdict    the part of an envelope that holds its status and error
--   gate       one set of limits (a tool's, an upstream's, an agent's or a user's), with what is in use of them
--   lane       one caller's queue for one tool; it is "parked" on the gate that holds it back
--   claim      a permit that is reserved for a call until a worker starts it
--   fence      a number that grows with each start of a call, so that a report of an earlier start is ignored
--   epoch      the same for each join of a worker
--
-- The keys start with "reach:", except Celery's own. During a deploy two releases share them, so add keys and
-- fields freely, but do not rename one or change its meaning.
--
--   call:ID            a call that has not ended (packed table; see calls.lua)
--   done:ID            an ended call: agent, user and envelope        data:ID    its data, when large
--   staged:ID:FENCE    large data, until the script that ends its call
--   req:HASH           an agent's req_id: fingerprint, call id, and the outcome once there is one
--   declined:ID        like done:ID, kept longer: a call with a req_id that awaited approval and never ran
--   revoked:ID         a Celery task that was revoked before any worker admitted it
--   message:KEY        a message from send_task that has left its queue (see celery.lua)
--   messages           those, by when they go back on it              eta:ID     the key of one that awaits its ETA
--   approvals          calls that await a person, oldest first        asking     their number per lane
--   asked:HASH         the awaiting call that an identical one joins
--   decision:ID        who decided a call, and what they saw          run-approvals:ID  what a run has asked for
--   connecting:HASH    calls that await their user's connection       connected:HASH  when it was last made
--   children:ID        a running call's nested calls                  writes:ID  those that are not idempotent
--   run:ID             an agent's checkpoint, and the calls that it has made (see nesting.lua)
--   conversation:HASH  its turns, newest first                        conversations  those, by last use
--   trace:HASH         what a trace has seen (see traces.lua)        exposed:HASH  a shared trace is not clean
--   traces             those records, by their end                   trace-bytes  their sizes, and the sum
--   traces-lost        for an hour after a worker found Redis emptied
--   lane:LANE          one caller's waiting calls for one tool, in order of arrival
--   gate:GATE          what is in use of one set of limits (see limits.lua)
--   parked:GATE        the lanes that wait for that gate, least recently served first
--   contended          the gates that have parked lanes
--   timers             "cID", "gGATE" and "wGATE", by the time at which each needs attention
--   workers            worker ids, by the end of their lease          worker:ID  epoch, description, sources
--   running:ID         the calls that a worker runs                   cancels:ID those that it should stop
--   direct:GATE        a worker's offer to take calls at once (lasts a moment; see workers.lua)
--   clock              when timers last ran, and until when no lease may expire
--   catalog            the catalog's version                          current    source -> version
--   source:NAME@V      one version of a source                        sources    the stored ones
--   seen:NAME          a source's versions, in order of first sight   changes    the latest catalog changes
--   teams              the catalog's version, if a team is in it      owners     an agent or upstream -> its team
--   limits             gate -> limits, from the current sources       overrides  gate -> an operator's limits
--   kept:envelopes     ended calls' keys, oldest first                kept       their bytes
--   data-delivered     data that a caller has received, oldest first  data-undelivered  the rest
--   data-bytes         the size of both
--   memory             the bytes in use and the most that may be, as a caller last measured them
--   held               agent -> bytes of its calls that have waited  held-by-call  id -> agent and bytes
--   budget:SUM:END     user -> what is used in one period           budget-ranks:SUM:END  the users, by that
--   budgets-unsaved    the amounts that no keeper has copied         budgeted   some budget has been used
--   reserved:REQUEST   what a request to a model counts for
--   file-bytes:HOUR:AGENT  what an agent has put into a folder of files in that hour
--   restored           a keeper has put back what an emptied Redis lost  emptied  when that was, for an hour
--   names-due          a keeper has yet to say who owns which name  had-team  a team has claimed names
--   wake:ID:POP        ends a worker's blocking pop                   probe:TOKEN  its answer to a health check
--   marks              how far each schedule, and the triggers, have got
--   inbox              events from outside                            inbox-state  its epoch, bounds and bytes
--   sent:HASH          a sender's event id: fingerprint and position  working:HASH  a task's working memory
--   fleet              the name and key of the fleet that owns them  adopted    for a while after `reach adopt`
--   had-replica        Redis has had a replica, so being without one is a fault (see replicas.py)
--   write-steps        how many steps have started a write, once Redis has had a replica (see recovery.lua)
--   public-url         where people decide approvals
--   events             the audit stream                              events-epoch  tells it from an emptied Redis's
--   stirred            the tools whose queues may hold released calls  signal:TOOL  wakes one of its workers
--   reach.TOOL         the tool's Celery queue                        celery-task-meta-ID  a Celery result

local calls, records, approvals, nesting, runs = {}, {}, {}, {}, {}
local limits, gates, rate_window, breaker, lanes, load_shedding = {}, {}, {}, {}, {}, {}
local queues, workers, direct_dispatch, timers, celery = {}, {}, {}, {}, {}
local results, retention, audit, catalog = {}, {}, {}, {}
local budgets, traces = {}, {}
local shares, recovery = {}, {}

-- Set for each operation: `redis.call`, the caller's arguments, and the time in micro- and milliseconds.
local command, input, micros, now

-- The library is loaded once, so a module's state must be reset before each operation.
local resets = {}
local function each_run(reset)
  resets[#resets + 1] = reset
end

local function register(name, operation)
  local function run(_, arguments)
    command, input = redis.call, cmsgpack.unpack(arguments[1])
    if arguments[2] then command('HSET', 'reach:memory', 'used', arguments[2], 'ceiling', arguments[3]) end
    local time = command('TIME')
    micros = time[1] * 1000000 + time[2]
    now = math.floor(micros / 1000)
    for i = 1, #resets do resets[i]() end
    return operation()
  end
  -- An operation that finishes calls frees memory, so it must run on a full Redis; submit checks for itself.
  redis.register_function({ function_name = LIBRARY .. '_' .. name, callback = run, flags = { 'allow-oom', 'no-cluster' } })
end

-- A number that orders arrivals, also within one script.
local function next_turn()
  micros = micros + 1
  return micros
end

-- One command for many values, in pieces that fit on Lua's stack.
local function bulk(name, key, values)
  for first = 1, #values, 2000 do
    local last = math.min(first + 1999, #values)
    if key then
      command(name, key, unpack(values, first, last))
    else
      command(name, unpack(values, first, last))
    end
  end
end

local function append(lists, key, value)
  local list = lists[key]
  if list then list[#list + 1] = value else lists[key] = { value } end
end

-- Writes back all that the script changed. Every operation that changes something ends with this.
local function commit()
  lanes.advance()
  records.commit()
  gates.commit()
  queues.commit()
  timers.commit()
  workers.commit()
  retention.commit()
  shares.commit()
  budgets.commit()
  traces.commit()
  audit.commit()
  results.commit()
  direct_dispatch.commit()
end
