"""Any order of submissions, decisions, steps and faults leaves the ledger as its model says."""

import json
from collections import Counter
from copy import copy

import msgspec
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from reach_workers.calls import LONGEST_WAIT, Outcome, failure
from reach_workers.catalog.definitions import AgentPolicy, Breaker, Limits, Rate, RetryPolicy, Tool, Upstream
from reach_workers.ledger.encoding import AttemptReport, Owner, report
from tests.ledger.bench import DIGEST, Bench
from tests.ledger.model import CONCURRENCY, HOURLY, MAX_RETRIES, Entry, Model

TOOLS, WORKERS = ["look", "pay", "metered"], ["w1", "w2"]
tools, workers, picks = st.sampled_from(TOOLS), st.sampled_from(WORKERS), st.integers(0, 30)
rooms = st.fixed_dictionaries({name: st.sampled_from([3, 1, 0]) for name in TOOLS})
# How an attempt ends: the ending, whether it ran, and whether the worker asks for a retry.
ENDINGS = [
    ("success", "yes", False),
    ("ToolError", "yes", False),
    ("UpstreamError", "no", False),
    ("UpstreamError", "no", True),
    ("Timeout", "unknown", True),
    ("not_begun", None, False),
]


def definition(name):
    rates = (Rate(count=HOURLY, seconds=3600),) if name == "metered" else ()
    return Tool(
        name=name,
        input_schema={},
        level="L1",
        scope=name,
        upstream="shop",
        digest=DIGEST,
        idempotent=name != "pay",
        retry_policy=RetryPolicy(max_retries=MAX_RETRIES),
        limits=Limits(concurrency=CONCURRENCY[f"tool:{name}"], rate_limit=rates),
    )


SHOP = Upstream(limits=Limits(concurrency=CONCURRENCY["upstream:shop"]), circuit_breaker=Breaker(failures=0))
NARROW = AgentPolicy(limits=Limits(concurrency=CONCURRENCY["agent:narrow"]))
SOURCE = {"tools": tuple(map(definition, TOOLS)), "upstreams": {"shop": SHOP}, "agents": {"narrow": NARROW}}


def report_of(call_id, fence, ending, executed, retry):
    if ending == "not_begun":
        return AttemptReport(call_id, fence, "not_begun")
    entry = report(call_id, fence, Outcome() if ending == "success" else failure(ending, "Failed.", executed))
    if retry:
        entry.kind, entry.backoff = "retry", 0
    return entry


def pick(items, number):
    return items[-1 - number % len(items)]


class LedgerAndModel(RuleBasedStateMachine):
    def __init__(self, fleet):
        super().__init__()
        self.bench, self.model = Bench(fleet, **SOURCE), Model()
        self.sent, self.reported = [], {name: [] for name in WORKERS}
        self.knows = {name: [] for name in WORKERS}  # the attempts that each worker has been told of
        self.must_join = set()
        self.offer = None  # its worker, and whether that one will miss the calls
        for name in WORKERS:
            self.bench.join(name)

    @rule(
        tool=tools,
        agent=st.sampled_from(["bot", "narrow"]),
        user=st.sampled_from([None, "dana"]),
        argument=st.integers(0, 1),
        req_id=st.sampled_from([None, None, "a", "b"]),
        ask=st.sampled_from([False, False, True]),
        copies=st.integers(1, 3),
    )
    def submit(self, copies, **fields):
        for _ in range(copies):
            self.sent.append(Entry(f"c{len(self.sent)}", **fields))
            self._send(self.sent[-1])

    @precondition(lambda self: self.sent)
    @rule(number=picks)
    def submit_again_after_a_lost_reply(self, number):
        self._send(pick(self.sent, number))

    @precondition(lambda self: any(each.ask for each in self.model.calls.values()))
    @rule(number=picks, approve=st.sampled_from([True, True, False]))
    def decide(self, number, approve):
        call = pick([each for each in self.model.calls.values() if each.ask], number)
        counted, _ = self.bench.run(self.bench.ledger.decide(call.id, "root", approve))
        assert counted == self.model.decide(call, approve)

    @precondition(lambda self: self.model.calls)
    @rule(number=picks, agent=st.sampled_from([None, "bot"]))
    def cancel(self, number, agent):
        call = pick(list(self.model.calls.values()), number)
        self.bench.run(self.bench.ledger.cancel(call.id, Owner(agent)))
        if agent in (None, call.agent):
            self.model.cancel(call)

    @rule(tool=tools, paused=st.sampled_from([False, False, True]), concurrency=st.sampled_from([None, 1, 3]))
    def override(self, tool, paused, concurrency):
        changes = {"paused": paused, "concurrency": concurrency, "reset": not concurrency}
        self.bench.run(self.bench.ledger.override(tool, "root", **changes))
        self.model.limits[f"tool:{tool}"] = concurrency or CONCURRENCY[f"tool:{tool}"]
        self.model.paused = self.model.paused - {tool} | ({tool} if paused else set())

    @rule(worker=workers, room=rooms, tick=st.booleans(), lost=st.sampled_from([False, False, True]))
    def take(self, worker, room, tick, lost):
        self._step(worker, [], room, tick, lost)

    @rule(worker=workers, lost=st.sampled_from([False, False, True]))
    def make_an_offer(self, worker, lost):
        """Written here, since a step's own would lapse by the clock. It outlasts whatever comes next."""
        epoch = self.bench.redis.hget(f"reach:worker:{worker}", "epoch") or b"0"
        packed = b"".join(map(msgspec.msgpack.encode, (worker, epoch.decode(), 1)))
        self.bench.redis.set("reach:direct:upstream:shop", packed)
        self.offer = worker, lost

    @precondition(lambda self: any(self.knows.values()))
    @rule(number=picks, ending=st.sampled_from(ENDINGS), room=rooms, lost=st.sampled_from([False, True]))
    def finish(self, number, ending, room, lost):
        worker, attempt = pick([(name, each) for name in WORKERS for each in self.knows[name]], number)
        self.reported[worker].append((attempt, ending))
        self._step(worker, [(attempt, ending)], room, False, lost)
        self.knows[worker] = [each for each in self.knows[worker] if each != attempt]

    @precondition(lambda self: any(self.reported.values()))
    @rule(room=rooms)
    def report_everything_again(self, room):
        """The second time, a call may be on its next attempt, which an old report must not end."""
        for worker in WORKERS * 2:
            self._step(worker, self.reported[worker], room, True, False)

    @precondition(lambda self: self.model.having("running"))
    @rule(worker=workers)
    def lose_worker(self, worker):
        """It keeps what it knows, as a frozen one does, and may report it later."""
        self.bench.expire(worker)
        self.model.lose(worker)
        assert self.bench.step(worker, room=dict.fromkeys(TOOLS, 1)) is None
        self.must_join.add(worker)

    @rule(worker=workers)
    def whatever_may_start_does_start(self, worker):
        # One step may only move calls on: out of backoff, or from a claim that no longer holds.
        idle = 0
        while idle < 3:
            idle = 0 if self._step(worker, [], dict.fromkeys(TOOLS, 99), True, False) else idle + 1
        assert not [call for call in self.model.having("queued") if self.model.may_start(call)]

    @invariant()
    def permits_and_counters_match(self):
        expected, found = Counter(), Counter()
        expected.update({(gate, "running"): count for gate, count in self.model.permits().items()})
        expected.update((f"tool:{each.tool}", each.state) for each in self.model.having("queued", "awaiting"))
        for key, state in self.bench.fleet.permits().items():
            gate = key.decode().removeprefix("reach:gate:")
            found.update({(gate, name): state.get(name, 0) for name in ("running", "awaiting")})
            if gate.startswith("tool:"):
                found[gate, "queued"] = state.get("waiting", 0) + state["claims"]
        assert +found == expected

    @invariant()
    def keys_match(self):
        keys = [each.decode().split(":") for each in self.bench.redis.keys("reach:*:*")]
        names = {kind: {key[2] for key in keys if key[1] == kind} for kind in ("call", "done", "req")}
        assert names["call"] == {each.id for each in self.model.having("awaiting", "queued", "running")}
        assert names["done"] == {each.id for each in self.model.having("ended")}
        assert len(names["req"]) == len(self.model.req_ids)
        running = {
            (name, each.decode())
            for name in WORKERS
            for each in self.bench.redis.smembers(f"reach:running:{name}")
        }
        assert running == {(each.worker, each.id) for each in self.model.having("running")}

    def teardown(self):
        try:
            self._end_everything()
            finished = [each["result"] for each in self.bench.fleet.events() if each["event"] == "finished"]
            audited = Counter(
                (
                    each["call_id"],
                    (each["error"] or {}).get("type", "success"),
                    each["executed"],
                    each["attempts"],
                )
                for each in finished
            )
            calls = self.model.calls.values()
            assert audited == Counter((each.id, each.ending, each.executed, each.attempts) for each in calls)
            assert not self.bench.fleet.leftovers() + self.bench.redis.keys("reach.*")
        finally:
            self.bench.close()

    def _end_everything(self):
        for call in self.model.calls.values():
            self.bench.run(self.bench.ledger.cancel(call.id, Owner()))
            self.model.cancel(call)
        for name in WORKERS:
            self.bench.expire(name)
            self.model.lose(name)

    def _send(self, entry):
        fields = {
            "call_id": entry.id,
            "tool_name": entry.tool,
            "arguments": {"n": entry.argument},
            "agent_id": entry.agent,
            "user_id": entry.user,
            "req_id": entry.req_id,
            "approval": "admin" if entry.ask else None,
            "max_wait": LONGEST_WAIT,
        }
        (answer,) = self.bench.submit(fields, write=entry.tool == "pay")
        call = self.model.submit(copy(entry))
        said = answer.error.type if answer and answer.error else answer.status if answer else "pending"
        expected = call.ending or ("need_approval" if call.state == "awaiting" else "pending")
        assert (answer.call_id if answer else entry.id, said) == (call.id, expected)
        if self.offer and not self.bench.redis.exists("reach:direct:upstream:shop"):
            (worker, lost), self.offer = self.offer, None
            self.bench.step(worker)
            assert not self.bench.dispatched or entry.tool != "pay"
            self._start(worker, self.bench.dispatched, lost)
            self.bench.dispatched.clear()

    def _join(self, worker):
        self.must_join.remove(worker)
        held = {(each.id, each.fence): each for each in self.model.having("running") if each.worker == worker}
        assert self.bench.join(worker, self.knows[worker]) == held.keys() & self.knows[worker]
        for attempt in held.keys() - self.knows[worker]:
            self.model.put_back(held[attempt])

    def _step(self, worker, endings, room, tick, lost):
        if worker in self.must_join:
            self._join(worker)
        reports = [report_of(*attempt, *ending) for attempt, ending in endings]
        reply = self.bench.step(worker, reports, {name: n for name, n in room.items() if n}, tick)
        for (call_id, fence), ending in endings:
            call = self.model.calls[call_id]
            if (call.state, call.worker, call.fence) == ("running", worker, fence):
                self.model.put_back(call) if ending[0] == "not_begun" else self.model.stop(call, *ending)
        self._start(worker, reply.started, lost)
        if lost:
            self.bench.forget_reply(worker)
        return reply.started

    def _start(self, worker, started, lost):
        for request, fence, number, _, approved in started:
            self.model.start(call := self.model.calls[json.loads(request)["call_id"]], worker)
            assert (fence, number, bool(approved)) == (call.fence, call.attempts, call.ask)
            if not lost:
                self.knows[worker].append((call.id, fence))
        if lost:
            self.must_join.add(worker)


def test_the_ledger_follows_its_model(bare_fleet):
    seeded = settings(
        max_examples=80,
        stateful_step_count=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: LedgerAndModel(bare_fleet), settings=seeded)
