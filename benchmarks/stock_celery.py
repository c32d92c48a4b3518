"""The baseline: a bare echo task on stock Celery, with late acknowledgement."""

import os
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager

from celery import Celery

from benchmarks.measure import Meter, median_ms
from tests.support.fleet import eventually

POOLS = {"solo": 1, "threads": 8, "prefork": 2}


def make_app(url):
    app = Celery("stock", broker=url, backend=url)
    app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)
    app.task(name="echo")(echo)
    return app


def echo(text):
    return {"text": text}


@contextmanager
def worker(url, pool, name):
    options = [
        "-n",
        name,
        "-P",
        pool,
        "-c",
        str(POOLS[pool]),
        "--without-gossip",
        "--without-mingle",
        "--without-heartbeat",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.stock_celery", "--quiet", "worker", *options],
        env=os.environ | {"STOCK_URL": url},
        stderr=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def measure(url, redis_pid, pool, workers, in_flight, seconds):
    """The pool's load, and its median round trip in milliseconds."""
    app = make_app(url)

    def send(number):
        return number, app.send_task("echo", [f"hello {number}"])

    def check(number, result):
        assert result.get(timeout=30) == {"text": f"hello {number}"}

    with ExitStack() as stack:
        pids = [stack.enter_context(worker(url, pool, f"stock{n}")).pid for n in range(workers)]
        eventually(lambda: len(app.control.ping(timeout=0.2)) == workers, 60)
        round_trip = median_ms(lambda number: check(*send(number)))
        meter = Meter({"redis": redis_pid, "worker": pids})
        window, count = deque(map(send, range(in_flight))), 0
        end = time.perf_counter() + seconds
        while window:
            check(*window.popleft())
            count += 1
            if time.perf_counter() < end:
                window.append(send(count))
        return meter.load(count), round_trip


if __name__ == "__main__":
    make_app(os.environ["STOCK_URL"]).start(sys.argv[1:])
