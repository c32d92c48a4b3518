"""One run. The seed fixes each call and each fault; how they meet is up to the machine."""

import asyncio
import gc
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from benchmarks.chaos.checks import Evidence
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.planted import leaks, leaks_in_files
from benchmarks.chaos.site import running_site
from benchmarks.chaos.traffic import Traffic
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
            jobs = asyncio.run((load := _Load(site, seed, calls, inflicted)).run())
        finally:
            gc.enable()
        seconds, leftovers = time.monotonic() - began, _settle(site.fleet)
        with AuditStore.open(site.fleet.settings) as store:
            rows, chain = list(store.export()), store.verify()
        with psycopg.connect(site.database.url()) as database:
            logs = [text for (text,) in database.execute("SELECT text FROM call_logs")]
        evidence = Evidence(jobs, site.api, rows, logs, inflicted.done)
        survivors = [*site.workers, *site.keepers, site.gateway.process]
        breaches = evidence.breaches() | {
            "secrets_leaked": list(_leaks(site, jobs, rows, logs)),
            "callers_left_waiting": load.stuck,
            "unclean_exits": site.unclean_exits,
            "left_in_the_ledger": leftovers,
            "breaks_in_the_audit_chain": chain["problems"],
            "processes_that_died_unasked": [each.log.name for each in survivors if each.poll() is not None],
        }
        return Findings(evidence, inflicted.done, breaches, seconds)


def _leaks(site, jobs, rows, logs):
    for job in jobs:
        yield from leaks(f"the result of {job.tool} {job.tag}", job.results)
    for row in rows:
        yield from leaks(f"the audit's {row['event']} of {row['tool_name']}", row)
    for text in logs:
        yield from leaks("a call's log", text)
    for page in site.metrics():
        yield from leaks("the metrics", page)
    yield from leaks_in_files([*site.fleet.root.rglob("*.log"), *site.fleet.root.glob("files/**/*")])
    site.search_redis()
    yield from site.leaks_in_redis


def _settle(fleet):
    with suppress(AssertionError):
        eventually(lambda: not fleet.leftovers() and not fleet.redis.xlen("reach:events"), PATIENCE)
    return fleet.leftovers()


class _Load:
    def __init__(self, site, seed, calls, faults):
        self._site, self._seed, self._calls, self._faults = site, seed, calls, faults
        self._begun = self._ended = 0
        self._jobs = []
        self.stuck = []
        self._calm = False

    async def run(self):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(CALLERS))
        async with Traffic(self._site, self._seed) as traffic:
            await asyncio.gather(self._inflict(), *(self._call(traffic) for _ in range(CALLERS)))
        return self._jobs

    async def _call(self, traffic):
        while self._begun < self._calls or not self._calm:
            self._begun = number = self._begun + 1
            try:
                async with asyncio.timeout(2 * PATIENCE):
                    await traffic.run(number, self._jobs)
            except TimeoutError:
                self.stuck.append(f"the caller of job {number} was still waiting")
            self._ended += 1

    async def _inflict(self):
        count, under_way = len(self._faults.plan), []
        with ThreadPoolExecutor(count or 1) as threads:
            for number in range(count):
                while self._ended < self._calls * (number + 1) / (count + 1):
                    await asyncio.sleep(0.01)
                under_way.append(asyncio.wrap_future(threads.submit(self._faults.inflict, number)))
            try:
                await asyncio.gather(*under_way)
            finally:
                self._calm = True
