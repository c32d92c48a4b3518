"""Memory, file descriptors and keys under a steady mixed load: `python -m benchmarks.soak`."""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import uvloop

from benchmarks.chaos.site import running_site
from benchmarks.chaos.traffic import Traffic
from benchmarks.measure import open_loop
from tests.support.processes import sandboxes_of

# Results are kept within a share of this, so their number levels off in the first minutes.
MAXMEMORY = "48mb"
# A req_id's record stays for a day by design, so these are counted apart from the other keys.
REQ_ID_SHARE = 0.01
SAMPLES = 20
# On a machine too busy for the rate, calls are left out rather than piled up in this process.
CALLERS = 100


def footprint(processes):
    """Resident megabytes and open descriptors, summed."""
    megabytes = descriptors = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            megabytes += process.memory_info().rss / 1e6
            descriptors += process.num_fds()
    return f"{megabytes:.1f}/{descriptors}"


def sample(fleet, processes):
    sandboxes = [
        child for name, each in processes.items() if "worker" in name for child in sandboxes_of(each)
    ]
    req_ids = sum(1 for _ in fleet.redis.scan_iter("reach:req:*", 5000))
    return {
        **{name: footprint([process]) for name, process in processes.items()},
        "sandboxes": f"{len(sandboxes)}: {footprint(sandboxes)}",
        "Redis data": f"{fleet.redis.info('memory')['used_memory'] / 1e6:.1f}",
        "keys": fleet.redis.dbsize() - req_ids,
        "req_id keys": req_ids,
    }


async def soak(site, processes, rate, seconds):
    endings, began, callers = Counter(), time.monotonic(), asyncio.Semaphore(CALLERS)

    async def call(number):
        if callers.locked():
            return
        async with callers:
            await traffic.run(number, jobs := [])
        for job in jobs:
            endings.update(each.error.type if each.error else each.status for each in job.results)
            site.api.script.pop(job.tag, None)
        site.api.log.clear()

    async with Traffic(site, 0, REQ_ID_SHARE) as traffic:
        load = asyncio.create_task(open_loop(call, rate, seconds))
        for number in range(1, SAMPLES + 1):
            await asyncio.sleep(began + seconds * number / SAMPLES - time.monotonic())
            row = {"minute": f"{(time.monotonic() - began) / 60:.1f}", "calls": endings.total()}
            # Some calls are meant to be refused, so what counts is that this share stays level.
            row["failed"] = endings.total() - endings["success"]
            row |= await asyncio.to_thread(sample, site.fleet, processes)
            for cells in [row.keys(), row.values()] if number == 1 else [row.values()]:
                print("".join(f"{cell:>16}" for cell in cells), flush=True)
        await load
    for ending, count in endings.most_common():
        print(f"{count:>9,}  {ending}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=200, help="calls per second")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_site(Path(folder), ["--maxmemory", MAXMEMORY]) as site,
    ):
        started = {f"worker {number}": each for number, each in enumerate(site.workers, 1)}
        started |= {f"keeper {number}": each for number, each in enumerate(site.keepers, 1)}
        started |= {"gateway": site.gateway.process, "Redis": site.redis.primary.server.process}
        processes = {name: psutil.Process(each.pid) for name, each in started.items()}
        print("Per process: resident MB/open descriptors. The client's includes the upstream and proxies.")
        processes["client"] = psutil.Process()
        uvloop.run(soak(site, processes, options.rate, options.minutes * 60))


if __name__ == "__main__":
    main()
