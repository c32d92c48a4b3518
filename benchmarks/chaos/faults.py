"""The faults. Each does its harm and then what a supervisor would do, and nothing more."""

import random
import threading
import time
from collections import defaultdict
from contextlib import suppress
from math import inf

import psutil

from reach_workers.ledger.worker_session import LEASE_SECONDS
from tests.fleet.support import PATIENCE
from tests.support.fleet import eventually
from tests.support.processes import sandboxes_of, templates_of, wardens_of

# Below and above a lease, and a tool's timeout.
_OUTAGES = (0.3, 1, 3, LEASE_SECONDS + 1.5)


def kill_worker(site, choose):
    number = choose.randrange(len(site.workers))
    _kill(site.workers[number])
    site.workers[number] = site.new_worker(site.workers[number].team)


def rolling_deploy(site, choose):
    """As the manual says: start a new worker, then stop an old one. Each is stopped during a long write."""
    for number, old in enumerate(site.workers):
        if old.team == "platform":
            site.workers[number] = site.new_worker(old.team)
            eventually(lambda: any(each.ended == inf for each in site.api.seen(path="/long_pay")), PATIENCE)
            if code := site.fleet.stop(old, PATIENCE):
                site.unclean_exits.append(f"{old.log.name} drained, and exited with {code}")


def freeze_worker(site, choose):
    _freeze([psutil.Process(choose.choice(site.workers).pid)], choose)


def freeze_worker_and_sandboxes(site, choose):
    worker = psutil.Process(choose.choice(site.workers).pid)
    _freeze([worker, *worker.children(recursive=True)], choose)


def kill_sandboxes(site, choose):
    _kill_some(sandboxes_of, site, choose)


def kill_wardens(site, choose):
    _kill_some(wardens_of, site, choose)


def kill_templates(site, choose):
    _kill_some(templates_of, site, choose)


def freeze_sandboxes(site, choose):
    _freeze(_some(sandboxes_of, site, choose), choose)


def kill_keeper(site, choose):
    number = choose.randrange(len(site.keepers))
    _kill(site.keepers[number])
    site.keepers[number] = site.new_keeper()


def freeze_keeper(site, choose):
    _freeze([psutil.Process(choose.choice(site.keepers).pid)], choose)


def kill_gateway(site, choose):
    site.gateway.kill()
    site.gateway.start()


def freeze_gateway(site, choose):
    _freeze([psutil.Process(site.gateway.process.pid)], choose)


def cut_gateway_reply(site, choose):
    _lose_reply(site.gateway_proxy, b"/v1/reach", b"success")


def restart_redis(site, choose):
    site.redis.primary.kill()
    time.sleep(choose.choice(_OUTAGES))
    site.redis.primary.start()


def switch_primary(site, choose):
    site.redis.switch()


def kill_primary(site, choose):
    site.redis.kill_primary()


def cut_redis_connections(site, choose):
    for _ in range(3):
        site.redis.primary.proxy.cut()
        time.sleep(choose.uniform(0, 0.3))


def cut_redis_reply(site, choose):
    """Of a submission, of a step that starts calls, and of the trimming of the audit stream."""
    for request, reply in ((b"max_wait", b""), (b"find_work", b"call_id"), (b"XTRIM", b"")):
        _lose_reply(site.redis.primary.proxy, request, reply)


def mute_redis_reply(site, choose):
    _lose_reply(
        site.redis.primary.proxy,
        *choose.choice([(b"max_wait", b""), (b"find_work", b"call_id")]),
        silent=True,
    )


def stop_database(site, choose):
    site.database.stop()
    time.sleep(choose.choice(_OUTAGES))
    site.database.start()


# Faults overlap, unless they have the same victim.
VICTIMS = {
    kill_worker: "worker",
    freeze_worker: "worker",
    freeze_worker_and_sandboxes: "worker",
    rolling_deploy: "worker",
    kill_sandboxes: "sandbox",
    kill_wardens: "sandbox",
    kill_templates: "sandbox",
    freeze_sandboxes: "sandbox",
    kill_keeper: "keeper",
    freeze_keeper: "keeper",
    kill_gateway: "gateway",
    freeze_gateway: "gateway",
    cut_gateway_reply: "gateway",
    restart_redis: "redis",
    switch_primary: "redis",
    kill_primary: "redis",
    cut_redis_connections: "redis",
    cut_redis_reply: "redis",
    mute_redis_reply: "redis",
    stop_database: "database",
}


class Faults:
    """Every kind comes once, in a seeded order, before any comes again."""

    def __init__(self, site, seed, count):
        choose, self.plan = random.Random(seed), []
        while len(self.plan) < count:
            self.plan += choose.sample(list(VICTIMS), len(VICTIMS))
        del self.plan[count:]
        self.done = []  # name, and its start and end on the upstream's clock
        self._site, self._seed = site, seed
        self._locks = defaultdict(threading.Lock)

    def inflict(self, number):
        fault = self.plan[number]
        with self._locks[VICTIMS[fault]]:
            if on_redis := VICTIMS[fault] == "redis":
                self._site.search_redis()
            began = time.monotonic()
            fault(self._site, random.Random(f"{self._seed}/fault/{number}"))
            if on_redis:  # the guarantees hold through a failover only to a replica that is in touch
                self._site.redis.await_replica()
            self.done.append((fault.__name__, began, time.monotonic()))


def _kill(process):
    assert process.poll() is None, f"It had died by itself:\n{process.log.read_text()[-3000:]}"
    process.kill()
    process.wait()


def _freeze(processes, choose):
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.suspend()
    time.sleep(choose.choice(_OUTAGES))
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.resume()


def _kill_some(below, site, choose):
    for each in _some(below, site, choose):
        with suppress(psutil.NoSuchProcess):
            each.kill()


def _some(below, site, choose):
    def living():
        with suppress(psutil.NoSuchProcess):
            return [child for each in site.workers for child in below(each)]

    found = eventually(living, PATIENCE)
    return choose.sample(found, min(3, len(found)))


def _lose_reply(proxy, request, reply, silent=False):
    assert proxy.lose_reply(request, reply, silent).wait(PATIENCE), f"No reply to {request} came by."
