"""A worker loads the store only when it needs it, and may then do so on several threads at once."""

import subprocess
import sys

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import reach_workers

with ThreadPoolExecutor() as threads:
    list(threads.map(import_module, ["reach_workers.store.database", "reach_workers.store.chain"]))
"""


def test_two_threads_can_each_be_the_first_to_import_a_part_of_the_store():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
