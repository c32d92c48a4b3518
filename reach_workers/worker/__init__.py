"""The Celery worker: it takes calls from the ledger and runs them in sandboxes."""

from collections.abc import Sequence

from reach_workers.settings import Settings


def run_worker(
    settings: Settings,
    tools: Sequence[str] = (),
    exclude: Sequence[str] = (),
    name: str | None = None,
    drain_seconds: float | None = None,
) -> int:
    """Serves the tools that match the globs until told to stop, and returns the exit status."""
    from reach_workers.worker.celery_worker import start

    return start(settings, list(tools), list(exclude), name, drain_seconds)
