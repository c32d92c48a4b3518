"""What the benchmarks share: load, latency, and CPU time per process."""

import asyncio
import statistics
import time
from dataclasses import dataclass

import psutil


@dataclass
class Load:
    calls_per_second: float
    cpu_per_call: dict[str, float]  # microseconds, by process

    def __str__(self):
        shares = ", ".join(f"{name} {micros:.0f}" for name, micros in self.cpu_per_call.items())
        return f"{self.calls_per_second:,.0f} calls/s (CPU per call, µs: {shares})"


class Meter:
    """Counts calls against the clock and against the CPU time of the named processes."""

    def __init__(self, pids):
        self._processes = {"client": [psutil.Process()]}
        for name, ids in pids.items():
            self._processes[name] = group = list(map(psutil.Process, ids if isinstance(ids, list) else [ids]))
            if children := [child for each in group for child in each.children(recursive=True)]:
                self._processes[f"{name}'s children"] = children
        self._before, self._began = self._cpu(), time.perf_counter()

    def _cpu(self):
        return {name: sum(map(_cpu_seconds, group)) for name, group in self._processes.items()}

    def load(self, calls):
        seconds = time.perf_counter() - self._began
        spent = {name: (after - self._before[name]) / calls * 1e6 for name, after in self._cpu().items()}
        return Load(calls / seconds, spent)


def _cpu_seconds(process):
    try:
        return sum(process.cpu_times()[:2])
    except psutil.NoSuchProcess:
        return 0


async def closed_loop(call, in_flight, seconds):
    """Keeps `in_flight` calls going, and returns how many ended. `call(number)` checks its own reply."""
    end, count = time.perf_counter() + seconds, 0

    async def caller():
        nonlocal count
        while time.perf_counter() < end:
            count += 1
            await call(count)

    await asyncio.gather(*(caller() for _ in range(in_flight)))
    return count


async def open_loop(call, per_second, seconds):
    """Starts calls on schedule however slowly they end, as independent callers do, and waits for them all."""
    began = time.perf_counter()
    async with asyncio.TaskGroup() as calls:
        for number in range(round(per_second * seconds)):
            if (early := began + number / per_second - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.005))
            calls.create_task(call(number))


async def measure_load(call, in_flight, seconds, pids):
    await closed_loop(call, in_flight, 1)
    meter = Meter(pids)
    return meter.load(await closed_loop(call, in_flight, seconds))


def median_ms(call, count=1500):
    times = []
    for number in range(count):
        began = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - began)
    return _median_after_warm_up(times)


async def async_median_ms(call, count=1500):
    times = []
    for number in range(count):
        began = time.perf_counter()
        await call(number)
        times.append(time.perf_counter() - began)
    return _median_after_warm_up(times)


def _median_after_warm_up(times):
    return statistics.median(times[len(times) // 10 :]) * 1000


def pss_mb(pid):
    process = psutil.Process(pid)
    return sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]) / 1e6
