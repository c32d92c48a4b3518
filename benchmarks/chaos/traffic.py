"""What callers do, through both clients and through Celery. A call's tag finds it in the upstream's log."""

import asyncio
import hashlib
import io
import json
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from kombu.exceptions import OperationalError
from redis import RedisError

from benchmarks.chaos.registries import PER_USER
from reach_workers.calls import Result
from reach_workers.errors import ReachError

USERS = [f"user-{number}" for number in range(20)]
LONG_SECONDS = 4
_SHARES = {
    "look": 25,
    "pay": 17,
    "paced_look": 2,
    "paced_pay": 1,
    "look_def": 4,
    "pay_def": 4,
    "look_async": 6,
    "pay_async": 8,
    "order": 4,
    "long_pay": 1,
    "guarded_pay": 3,
    "read_mail": 3,
    "read_mail_async": 3,
    "send_mail": 3,
    "spill": 2,
    "charge": 6,
    "ticket": 2,
    "margin": 1,
    "a file": 2,
    "a chain": 3,
}
_OF_SUPPORT = ("charge", "ticket", "margin")
# A new payer starts this often, so that some budget is always about to run out.
_CALLS_PER_PAYER = 400


@dataclass(slots=True)
class Job:
    """One thing that a caller wants done, and every answer that it got."""

    tag: str
    tool: str
    user: str | None = None
    agent: str = "bot"
    amount: float = 0
    barred: bool = False  # it must not get through
    may_be_lost: bool = False  # a Celery message that no replica is known to have got
    sha256: str | None = None  # of the file that it reads
    downloads: list = field(default_factory=list)  # whether by the file's owner, and the content's hash
    results: list = field(default_factory=list)


class Traffic:
    def __init__(self, site, seed, req_id_share=0.3):
        self._site, self._seed, self._req_id_share = site, seed, req_id_share
        self._clients = {agent: site.clients(agent) for agent in ("bot", "helper")}

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for clients in self._clients.values():
            for client in clients:
                await client.__aexit__(None, None, None)

    async def run(self, number, jobs):
        """Adds each job to `jobs` as it begins, so that one that never ends is there too."""
        choose = random.Random(f"{self._seed}/{number}")
        kind = choose.choices(list(_SHARES), list(_SHARES.values()))[0]
        job = Job(str(number), kind, choose.choice(USERS if kind in PER_USER else [None, *USERS]))
        if kind == "a file":
            await self._pass_file(job, choose, jobs)
        elif kind == "a chain":
            await self._chain(job, jobs)
        else:
            await self._one_call(job, number, choose, jobs)

    async def _one_call(self, job, number, choose, jobs):
        kind, arguments = job.tool, {"sleep": 0.2 if choose.random() < 0.02 else 0}
        if kind in _OF_SUPPORT:
            job.agent, job.barred = "helper", kind == "margin"
        if kind == "charge":
            job.user = f"payer-{number // _CALLS_PER_PAYER}"
            job.amount = arguments["amount"] = choose.choice([0.5, 1.25, 4])
        elif kind == "long_pay":
            arguments["sleep"] = LONG_SECONDS
        elif kind == "spill":
            arguments["into"] = choose.choice(["result", "error", "file"])
        elif kind in (*PER_USER, "ticket", "guarded_pay"):
            arguments["echo"] = True  # the answer then holds the request's headers
        if kind == "guarded_pay" and choose.random() < 0.3:
            job.tag, job.barred = f"{number}-barred", True
        await self._call(job, arguments, choose, jobs)

    async def _call(self, job, arguments, choose, jobs):
        jobs.append(job)
        req_id = f"{job.tool}-{job.tag}" if choose.random() < self._req_id_share else None
        sends = 2 if req_id and choose.random() < 0.2 else 1
        if choose.random() < 0.01:
            self._site.api.script[job.tag] = [(choose.choice([503, 0]), {})]
        # Only a req_id makes it safe to send a write again, also through the other client.
        while len(job.results) < sends:
            client = choose.choice(self._clients[job.agent])
            result = await client.call(job.tool, arguments | {"tag": job.tag}, user=job.user, req_id=req_id)
            job.results.append(result)
            if req_id and sends < 4 and result.error and result.error.type in ("Unavailable", "WorkerLost"):
                sends += 1
        return result.data

    async def _pass_file(self, job, choose, jobs):
        """A tool or its caller makes a file. Its owner reads it, and another user and another agent try."""
        size, handle = choose.choice([1, 3000, 300_000]), None
        content = random.Random(job.tag).randbytes(size)
        if choose.random() < 0.5:
            made = await self._call(Job(job.tag, "export", job.user), {"size": size}, choose, jobs)
            handle = made and made["file"]
        else:
            with suppress(ReachError):
                client = choose.choice(self._clients["bot"])
                handle = await client.upload(content, name="upload.bin", user=job.user)
        if not handle:
            return
        job.tool, job.sha256 = "digest", hashlib.sha256(content).hexdigest()
        await self._call(job, {"file": handle}, choose, jobs)
        stranger = Job(f"{job.tag}-barred", "digest", "stranger", barred=True)
        await self._call(stranger, {"file": handle}, choose, jobs)
        for agent, user in (("bot", job.user), ("bot", stranger.user), ("helper", job.user)):
            with suppress(ReachError):
                await choose.choice(self._clients[agent]).download(handle, copy := io.BytesIO(), user=user)
                is_owner = (agent, user) == (job.agent, job.user)
                job.downloads.append((is_owner, hashlib.sha256(copy.getvalue()).hexdigest()))

    async def _chain(self, job, jobs):
        """Two writes from stock Celery. The second must follow if, and only if, the first succeeds."""
        first, second = (Job(f"{job.tag}-{step}", "pay", job.user) for step in ("first", "second"))
        jobs.append(first)
        if not await asyncio.to_thread(self._send_chain, [first, second]):
            first.may_be_lost = True
            return
        second.barred = (await self._follow(first)).status != "success"
        jobs.append(second)
        if not second.barred:
            await self._follow(second)
        with suppress(RedisError):  # as `forget()` does, since Celery would keep it for a day
            await asyncio.to_thread(self._site.redis.primary.redis.delete, _result_key(first))

    def _send_chain(self, steps):
        """Whether the replica has the message. Celery does not wait for that, so a failover may lose it."""
        node = self._site.redis.primary
        first, second = (_signature(self._site.celery[node], each) for each in steps)
        with suppress(RedisError, OperationalError), node.redis.pipeline(transaction=False) as after:
            (first | second).apply_async(retry=False)
            return after.set("chaos:sent", time.time()).wait(1, 2000).execute()[1]

    async def _follow(self, job):
        while True:
            await asyncio.sleep(0.2)
            with suppress(RedisError):
                if stored := await asyncio.to_thread(self._site.redis.primary.redis.get, _result_key(job)):
                    task = json.loads(stored)
                    failed = task["status"] == "FAILURE"
                    envelope = task["result"]["exc_message"][1] if failed else task["result"]
                    job.results.append(msgspec.convert(envelope, Result))
                    return job.results[-1]


def _signature(app, job):
    request = {"tool_name": job.tool, "arguments": {"tag": job.tag}, "agent_id": job.agent}
    options = {"queue": f"reach.{job.tool}", "task_id": f"task-{job.tag}"}
    return app.signature("reach.call", kwargs=request | {"user_id": job.user}, **options)


def _result_key(job):
    return f"celery-task-meta-task-{job.tag}"
