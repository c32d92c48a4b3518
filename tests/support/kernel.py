"""What tests do about the kernel's confinement: go without it where it is absent, or hide it on purpose."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_workers.sandbox.confinement import confines_files, in_force
from tests.support.without_landlock import hide_landlock

# Tests hold no real secrets, so their tools may run on any kernel.
UNCONFINED_IF_NEEDED = {} if "hosts" in in_force() else {"REACH_UNCONFINED": "1"}

_SINCE_LINUX = {"files": "5.13", "hosts": "5.14", "ports": "6.7", "signals": "6.12"}


def needs_landlock(feature="files"):
    """A mark for a test of what the kernel enforces."""
    reason = f"confining {feature} needs Linux {_SINCE_LINUX[feature]} with Landlock allowed"
    return pytest.mark.skipif(feature not in in_force(), reason=reason)


def without_landlock(start, *arguments, **options):
    """Calls `start`. The processes that it starts find no Landlock."""
    with ThreadPoolExecutor(1, initializer=hide_landlock if confines_files() else None) as thread:
        return thread.submit(start, *arguments, **options).result()
