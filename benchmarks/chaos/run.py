"""One run. The seed fixes each call and each fault; how they meet is up to the machine."""

import asyncio
import gc
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.chaos.checks import Evidence
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.site import running_site
from benchmarks.chaos.traffic import Job, run_job
from reach_workers.store import AuditStore
from tests.fleet.support import PATIENCE, outcome
from tests.support.fleet import eventually

CALLERS = 100


@dataclass
class Findings:
    evidence: Evidence
    faults: list
    breaches: dict
    seconds: float

    @property
    def endings(self):
        return Counter(outcome(result) for job in self.evidence.jobs for result in job.results)


def run_chaos(folder, seed, calls, faults):
    """At least `calls` calls, and more for as long as a fault lasts."""
    with running_site(folder) as site:
        inflicted, began = Faults(site, seed, faults), time.monotonic()
        # A long collection would stall the upstream, which shares this process, and bunch its log.
        gc.disable()
        try:
            jobs = asyncio.run(_Load(site, seed, calls, inflicted).run())
        finally:
            gc.enable()
        seconds, leftovers = time.monotonic() - began, _settle(site.fleet)
        with AuditStore.open(site.fleet.settings) as store:
            evidence, chain = Evidence(jobs, site.api.log, store.export()), store.verify()
        survivors = [*site.workers, *site.keepers, site.gateway.process]
        breaches = evidence.breaches() | {
            "left_in_the_ledger": leftovers,
            "breaks_in_the_audit_chain": chain["problems"],
            "processes_that_died_unasked": [each.log.name for each in survivors if each.poll() is not None],
        }
        return Findings(evidence, inflicted.done, breaches, seconds)


def _settle(fleet):
    with suppress(AssertionError):
        eventually(lambda: not fleet.leftovers() and not fleet.redis.xlen("reach:events"), PATIENCE)
    return fleet.leftovers()


class _Load:
    def __init__(self, site, seed, calls, faults):
        self._site, self._seed, self._calls, self._faults = site, seed, calls, faults
        self._begun = 0
        self._jobs = []
        self._calm = False

    async def run(self):
        clients = self._site.clients()
        async with clients[0], clients[1]:
            await asyncio.gather(self._inflict(), *(self._call(clients) for _ in range(CALLERS)))
        return self._jobs

    async def _call(self, clients):
        while self._begun < self._calls or not self._calm:
            self._begun = number = self._begun + 1
            try:
                async with asyncio.timeout(2 * PATIENCE):
                    self._jobs.append(await run_job(self._seed, number, clients, self._site.api))
            except TimeoutError:
                self._jobs.append(Job(str(number), "a call"))

    async def _inflict(self):
        count, under_way = len(self._faults.plan), []
        with ThreadPoolExecutor(count or 1) as threads:
            for number in range(count):
                while len(self._jobs) < self._calls * (number + 1) / (count + 1):
                    await asyncio.sleep(0.01)
                under_way.append(asyncio.wrap_future(threads.submit(self._faults.inflict, number)))
            try:
                await asyncio.gather(*under_way)
            finally:
                self._calm = True
