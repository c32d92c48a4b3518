"""Stacked bar charts, as the paths of an inline SVG that stretches to any size."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from reach_workers.keeper.overview import duration, share
from reach_workers.store.activity import ActivityHistory, CallStats

STEP, HEIGHT = 10, 100
_BAR = 8
_THINNEST = 4  # one call among a million still shows


class ChartKind(NamedTuple):
    layers: dict[str, Callable[[CallStats], float]]  # by CSS class, from the bottom up
    words: Callable[[CallStats], str]
    least_top: float = 0


KINDS = {
    "rate": ChartKind({"run": lambda f: f.calls}, lambda f: f"{f.calls:,} ended"),
    "latency": ChartKind(
        {"run": lambda f: f.mean_run_ms, "wait": lambda f: f.mean_wait_ms},
        lambda f: (
            f"{duration(f.mean_run_ms)} running, {duration(f.mean_wait_ms)} waiting"
            if f.timed
            else "none ran"
        ),
    ),
    "failures": ChartKind(
        {"failed": lambda f: f.failed / (f.calls or 1), "refused": lambda f: f.refused / (f.calls or 1)},
        lambda f: f"{share(f.failed, f.calls)} failed, {share(f.refused, f.calls)} refused",
        least_top=0.25,  # so that a stray error does not look like an outage
    ),
}


def paths(history: ActivityHistory, kind: str) -> dict[str, str]:
    layers = {name: list(map(read, history.steps)) for name, read in KINDS[kind].layers.items()}
    top = max(*map(sum, zip(*layers.values(), strict=True)), KINDS[kind].least_top) or 1
    floors, drawn = [HEIGHT] * len(history.steps), {}
    for name, values in layers.items():
        bars = []
        for place, value in enumerate(values):
            if value:
                height = max(round(value / top * HEIGHT), _THINNEST if floors[place] == HEIGHT else 0)
                bars.append(f"M{place * STEP + 1} {floors[place]}v-{height}h{_BAR}v{height}z")
                floors[place] -= height
        drawn[name] = "".join(bars)
    return drawn


def captions(history: ActivityHistory, kind: str) -> list[str]:
    """For each bar, when it was and what it stands for."""
    start, step = history.window.start(history.now), history.window.step_ms
    times = (
        datetime.fromtimestamp((start + place * step) / 1000, UTC) for place in range(len(history.steps))
    )
    words = (KINDS[kind].words(each) if each.calls else "no calls" for each in history.steps)
    return [f"{time:%H:%M:%S} UTC: {text}" for time, text in zip(times, words, strict=True)]
