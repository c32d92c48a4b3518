"""An error from Redis is never taken for an answer."""

import subprocess
import sys

PROGRAM = """
import asyncio, sys
from reach_workers.ledger import Ledger

del sys.modules["hiredis"], sys.modules["hiredis.hiredis"]
import hiredis

print(asyncio.run(Ledger(sys.argv[1]).look(["no-such-call"])))
"""


def test_also_after_hiredis_has_been_imported_again(bare_fleet):
    bare_fleet.redis.function_flush()
    done = subprocess.run([sys.executable, "-c", PROGRAM, bare_fleet.url], capture_output=True, text=True)
    assert done.stdout == "[None]\n", done.stderr
