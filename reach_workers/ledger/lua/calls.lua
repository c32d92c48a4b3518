-- A call's life: awaiting -> waiting -> released -> running -> ended, with "backoff" before a retry.
--
-- From the submitter: id, tool, agent, user, request (the Call, as JSON), head (the envelope's ids, as JSON
-- members), max_wait, digest, req (its req_id's key), print (a fingerprint of caller, tool and arguments).
-- Kept here: state, lane, turn, waiters, deadline, expires, since, waited, ran, attempts, fence, worker,
-- claims, held, travel, watched, put_back and handed_back (how often), executed, verdict (of the last attempt), approver, cancelled,
-- stages, was_asked (it has awaited approval), shown (the request for the audit, where the worker's view of it differs).
do
  local REQ_LIFETIME = 24 * 3600000
  local PICK_UP = 1000 -- a call that may not wait for a limit still needs a moment to reach a worker
  local HAND_BACKS, HAND_BACK_PAUSE = 100, 50
  local FREE_PUT_BACKS = 5 -- enough for the allowance for travel to grow to its longest
  local CERTAINTY = { no = 1, unknown = 2, yes = 3 }

  function calls.set_deadline(call, deadline)
    call.deadline = math.min(deadline, call.expires or deadline)
  end

  function calls.begin_waiting(call, is_new)
    call.since = now
    calls.set_deadline(call, now + (call.max_wait > 0 and call.max_wait or PICK_UP))
    lanes.enter(call, is_new)
  end

  -- Takes a call that is not running out of whatever holds it.
  function calls.withdraw(call)
    if call.state == 'awaiting' then
      approvals.leave(call)
    elseif call.state == 'waiting' then
      lanes.abandon(call)
    elseif call.state == 'backoff' then
      gates.count(gates.of_tool(call), 'waiting', -1)
    elseif call.state == 'released' then
      lanes.drop_claims(call)
      queues.remove(call)
    end
    call.state = nil
  end

  local function settle_req_id(call, envelope)
    if (call.executed or 'no') == 'no' then
      command('DEL', 'reach:req:' .. call.req)
      -- Its caller may come back hours later. Finding no call, it would ask the person all over again.
      if call.was_asked then results.put_declined(call, envelope, REQ_LIFETIME) end
    else
      command('SET', 'reach:req:' .. call.req, cmsgpack.pack(call.print, call.id, envelope), 'PX', REQ_LIFETIME)
    end
  end

  -- The one way to end a call. `output` is {data or staged, size, summary, preview, oversize} from a success.
  function calls.finish(call, verdict, output)
    if call.since then call.waited = call.waited + now - call.since end
    local data, summary = output and output.data, ''
    if call.is_run and not data then call.executed, summary = runs.so_far(call) end
    local open = results.open(call, verdict) .. summary
    local envelope = results.store(call, open, output)
    results.deliver(call, envelope, true)
    audit.about(call, 'finished', open .. '}', data and ',"result_bytes":' .. output.size .. ',"preview":' .. output.preview)
    if call.req then settle_req_id(call, results.without_data(open, data)) end
    if call.is_run then runs.on_finish(call) end
    if call.parent or call.has_children then nesting.on_finish(call) end
    if call.key then runs.on_child_finish(call, envelope) end
    if not call.worker or call.since then timers.clear_call(call) end
    records.delete(call)
  end

  function calls.fail(call, kind, message, retry_at)
    calls.finish(call, results.verdict(kind, message, retry_at))
  end

  -- A call that was waiting for a retry ends with the failure that its caller needs to know about.
  function calls.give_up(call, kind, message, retry_at)
    calls.finish(call, call.verdict or results.verdict(kind, message, retry_at))
  end

  function calls.miss_deadline(call, gate, reason, opens)
    if not gates.of_tool(call).spec.digest then
      return calls.give_up(call, 'Expired', call.tool .. ' was removed from the registry before it could start.')
    end
    local cause = reason and 'it is held back by ' .. gates.label(gate, reason)
      or 'no worker for this tool was free (see `reach status`)'
    if reason == 'paused' then cause = 'an operator has paused the tool' end
    local message = call.tool .. ' could not start in time: ' .. cause .. '. Try again later, or raise max_wait.'
    calls.give_up(call, opens and 'RateLimited' or 'Expired', message, opens or now)
  end

  function calls.cancel(call, interrupt)
    if call.state ~= 'running' then
      call.cancelled = interrupt
      calls.withdraw(call)
      return calls.fail(call, 'Cancelled', 'The call was cancelled.')
    end
    call.cancelled = true
    records.save(call)
    if interrupt then command('SADD', 'reach:cancels:' .. call.worker, call.id) end
    if call.has_children then nesting.cancel_children(call, interrupt) end
  end

  -- Takes the permits, which this script has just found free. Returns what the worker needs to know.
  function calls.begin(call, worker, list)
    call.state, call.worker, call.started, call.held = 'running', worker, now, {}
    travel.allow(call, list)
    for i, each in ipairs(list) do
      gates.enter(each, call)
      call.held[i] = each.name
    end
    breaker.on_start(call)
    call.waited, call.since = call.waited + now - call.since, nil
    call.attempts, call.fence = call.attempts + 1, (call.fence or 0) + 1
    workers.assign(call)
    records.save(call)
    return { call.request, call.fence, call.attempts, travel.begin_within(call), call.approver and 1 or 0, call.travel and 1 or 0 }
  end

  -- Begins a released call, unless its deadline or a limit now forbids it.
  function calls.start(call, worker)
    local claimed = lanes.drop_claims(call)
    local list = gates.of(call)
    gates.set(list[1], 'flowing', true)
    if now > call.deadline then return calls.miss_deadline(call) end
    if breaker.stops(call) then return end
    -- Where the call had a claim, the other claims came with room for it.
    local gate, reason = lanes.obstacle(call, claimed)
    if gate then return lanes.hold(call, gate, reason, call.turn) end
    timers.clear_call(call)
    return calls.begin(call, worker, list)
  end

  -- Ends a running attempt, and leaves the call for the caller to finish, retry or put back.
  function calls.stop(call, executed, upstream_ok)
    for _, name in ipairs(call.held) do gates.leave(gates.get(name), call, executed) end
    breaker.on_finish(call, upstream_ok)
    workers.unassign(call)
    call.state, call.held = nil, nil
    if call.travel then travel.settle(call, executed) end
    if executed then
      call.ran = call.ran + now - call.started
      if CERTAINTY[executed] > CERTAINTY[call.executed or 'no'] then call.executed = executed end
    else
      call.attempts = call.attempts - 1
    end
    if call.has_children and not call.is_run then nesting.cancel_children(call, call.cancelled) end
  end

  -- For a call that was handed to a worker but provably never began.
  function calls.put_back(call, keeps_turn)
    calls.stop(call)
    call.since, call.put_back = now, (call.put_back or 0) + 1
    if call.cancelled then return calls.cancel(call) end
    if now > call.deadline then return calls.miss_deadline(call) end
    lanes.enter(call, false, keeps_turn)
  end

  -- Connecting costs a call neither time to wait nor its turn, but one that is always overdue must give way.
  function calls.put_back_overdue(call)
    local is_free = (call.put_back or 0) < FREE_PUT_BACKS
    if is_free then calls.set_deadline(call, call.deadline + now - call.started) end
    if call.cancelled or now <= call.deadline then return calls.put_back(call, is_free) end
    calls.stop(call)
    local cause = 'its connection or token came too late for its rate limit'
    calls.give_up(call, 'Expired', call.tool .. ' could not start in time: ' .. cause .. '. Try again later.', now)
  end

  local function back_off(call, pause)
    call.state, call.since = 'backoff', now
    gates.count(gates.of_tool(call), 'waiting', 1)
    timers.set_call(call, now + pause)
    records.save(call)
  end

  function calls.retry(call, verdict, backoff)
    if call.is_run then runs.allow_restart(call) end
    -- Time spent running is not time spent waiting.
    calls.set_deadline(call, call.deadline + now - call.started)
    if call.cancelled or now + backoff > call.deadline then return calls.finish(call, verdict) end
    audit.about(call, 'retried', results.open(call, verdict) .. '}')
    audit.stage(call, verdict)
    call.verdict = verdict
    back_off(call, backoff)
  end

  -- During a deploy, a worker with the old registry may refuse what the new one allows. Says whether
  -- another worker gets the chance.
  function calls.hand_back(call)
    call.handed_back = (call.handed_back or 0) + 1
    if call.cancelled or call.handed_back > HAND_BACKS or now + 2 * PICK_UP > call.deadline then return false end
    call.shown = nil
    back_off(call, HAND_BACK_PAUSE)
    return true
  end

  -- An agent sees only its own calls; a token that fixes the user, only that user's.
  function calls.belongs_to_asker(owner)
    return (not input.agent or input.agent == owner.agent) and (not input.user or input.user == (owner.user or ''))
  end

  -- The call's envelope as it stands; false when the asker has no such call.
  function calls.look(id)
    local call = records.get(id)
    if call then return calls.belongs_to_asker(call) and results.interim(call) end
    local envelope, owner = results.get(id)
    if not envelope then envelope, owner = results.get_declined(id) end
    return envelope and calls.belongs_to_asker(owner) and envelope or false
  end
end
