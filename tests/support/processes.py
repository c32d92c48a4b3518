"""The processes below a worker: its templates, their wardens, and each warden's sandbox."""

from contextlib import suppress

import psutil


def templates_of(worker):
    return _children([psutil.Process(worker.pid)])


def wardens_of(worker):
    return _children(templates_of(worker))


def sandboxes_of(worker):
    """With any orphans that their wardens have adopted."""
    return _children(wardens_of(worker))


def _children(parents):
    found = []
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            found += parent.children()
    return found
