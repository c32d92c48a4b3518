"""The ledger's scripts on a real Redis, with the test in the place of clients and workers."""

import asyncio
import json

from reach_workers.calls import Call, Outcome
from reach_workers.catalog.definitions import Source
from reach_workers.ledger import Ledger
from reach_workers.ledger.encoding import publishable, report, submission
from reach_workers.ledger.status import WorkerStatus
from reach_workers.ledger.worker_session import StepInput, WorkerSession

DIGEST = "d1"
_FOR_EVER = 2**52


class Bench:
    """Empties the fleet's Redis. A worker's lease lasts until `expire`, however slow the machine."""

    def __init__(self, fleet, **source):
        fleet.redis.flushall()
        self.fleet, self.redis = fleet, fleet.redis
        self.ledger = Ledger(fleet.url)
        self._runner = asyncio.Runner()
        self.run = self._runner.run
        self._sources = {"all": publishable(Source(**source))}
        self._sessions = {}
        self.dispatched = []  # the calls started on an offer, once a later step has been answered

    def close(self):
        for session in self._sessions.values():
            self.run(session.leave())
        self.run(self.ledger.close())
        self._runner.close()

    def submit(self, *calls, write=False):
        entries = [submission(Call(digest=DIGEST, **fields), None, write) for fields in calls]
        return self.run(self.ledger.submit(entries, self.redis.get("reach:catalog").decode()))

    def join(self, worker, attempts=()):
        if worker not in self._sessions:
            self._sessions[worker] = WorkerSession(self.fleet.url, worker, self.dispatched.extend)
        me = WorkerStatus(id=worker, name=worker, pid=0, tools=[], exclude=[], confinement=[])
        own = self.run(self._sessions[worker].join(me, self._sources, list(attempts)))
        self._set_lease(worker, _FOR_EVER)
        return own

    def step(self, worker, reports=(), room=None, tick=False, offers=None):
        step = StepInput(reports=list(reports), room=room or {}, offers=offers or {}, tick=tick)
        reply = self.run(self._sessions[worker].step(step))
        self._set_lease(worker, _FOR_EVER)
        return reply

    def forget_reply(self, worker):
        """As if the reply to its last step had never come."""
        self._sessions[worker]._number -= 1

    def successes(self, reply):
        return [
            report(json.loads(request)["call_id"], fence, Outcome()) for request, fence, *_ in reply.started
        ]

    def expire(self, worker):
        self._set_lease(worker, 0)
        self.redis.delete("reach:clock")  # leases are checked only now and then
        self.run(self.ledger.tick())

    def _set_lease(self, worker, until):
        self.redis.zadd("reach:workers", {worker: until}, xx=True)
