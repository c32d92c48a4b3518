"""The `reach` command. Each command imports what it needs when it runs, so that `--help` stays quick."""

import atexit
import gc
import io
import os
import sys

from reach_workers.errors import ReachError

_LONG_RUNNING = {"up", "worker", "keeper", "gateway", "mcp"}


def main() -> None:
    # An ASCII locale cannot even name a file such as "Zürich", and Python fixes its encoding as it starts.
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if _LONG_RUNNING.isdisjoint(sys.argv[1:2]):
        # Garbage collection during imports and at exit would take a third of a short command's time.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)

    from reach_workers.cli.app import app
    from reach_workers.cli.output import print_error

    if isinstance(sys.stdout, io.TextIOWrapper):  # a Latin-1 terminal cannot show every result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="reach")
    except (ReachError, OSError) as error:  # an OSError names the file and the cause
        print_error(str(error))
        sys.exit(1)
