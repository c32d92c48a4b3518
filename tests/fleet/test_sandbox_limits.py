"""Memory and temporary space are bounded for a tool as a whole, and idle sandboxes for a worker."""

import shutil
import tempfile
from pathlib import Path

import pytest

from reach_workers.worker.sandboxes import MOST_IDLE
from tests.fleet.support import is_alive, outcome, registry
from tests.support.fleet import eventually
from tests.support.processes import sandboxes_of

needs_room = pytest.mark.skipif(
    shutil.disk_usage(tempfile.gettempdir()).free < 10 << 30, reason="a smaller disk lowers the bound"
)
MANY = MOST_IDLE + 5
SMALL_TOOL = """
    @tool(level="L1")
    def small{}() -> int:
        "Gives its process's id."
        return os.getpid()
"""
REGISTRY = registry(
    python="""
    import mmap, multiprocessing, subprocess, sys, tempfile
    from concurrent.futures import ProcessPoolExecutor

    def touch(megabytes):
        memory = mmap.mmap(-1, megabytes << 20)
        for offset in range(0, len(memory), 4096):
            memory[offset] = 1
        time.sleep(0.3)

    def children(count, megabytes, start=()):
        script = f"import time; kept = b'x' * ({megabytes} << 20); time.sleep(9)"
        for _ in range(count):
            subprocess.Popen([*start, sys.executable, "-c", script])
        time.sleep(9)

    def forks_share(megabytes):
        kept = b"x" * (megabytes << 20)
        with ProcessPoolExecutor(4) as pool:
            list(pool.map(time.sleep, [0.3] * 4))

    def double(number):
        return 2 * number

    def fork_server():
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            assert pool.submit(double, 2).result() == 4

    def nameless_files(count):
        return [tempfile.TemporaryFile() for _ in range(count)]

    def reserve(files, megabytes, seconds):
        "Takes space without the time that writing it would need."
        for file in files:
            os.posix_fallocate(file.fileno(), 0, megabytes << 20)
        time.sleep(seconds)

    @tool(level="L1", memory_mb=128, circuit_breaker=False)
    def run(code: str) -> list:
        "Runs some code."
        eval(code)
        return [os.getpid(), tempfile.gettempdir()]
    """
    + "".join(map(SMALL_TOOL.format, range(MANY)))
)


@pytest.mark.parametrize("code", ["touch(600)", "children(3, 60)", "children(3, 60, ['setsid', '--fork'])"])
def test_a_tool_is_stopped_when_it_and_its_children_pass_its_memory(bot, code):
    result = bot.call("run", {"code": code})
    assert (*outcome(result), result.attempts) == ("ToolError", "unknown", 1)
    assert "memory_mb of 128" in result.error.message
    assert bot.call("run", {"code": "0"}).status == "success"


@pytest.mark.parametrize("code", ["touch(60)", "mmap.mmap(-1, 600 << 20)", "forks_share(40)"])
def test_memory_counts_only_once_and_only_when_it_is_used(bot, code):
    assert bot.call("run", {"code": code}).error is None


def test_the_default_process_pool_of_python_3_14_works(bot):
    assert bot.call("run", {"code": "fork_server()"}).error is None


@needs_room
@pytest.mark.parametrize("files", ["nameless_files(5)", "[open(tempfile.mktemp(), 'w') for _ in range(5)]"])
def test_a_tool_is_stopped_when_its_temporary_files_pass_their_bound(bot, files):
    _, folder = bot.call("run", {"code": "0"}).data
    result = bot.call("run", {"code": f"reserve({files}, 1000, 9)"})
    assert result.error.type == "ToolError" and "temporary files" in result.error.message
    assert not Path(folder).exists()
    assert bot.call("run", {"code": "0"}).status == "success"


@needs_room
def test_a_sandbox_is_replaced_before_its_leftover_files_fail_a_later_call(bot):
    pid, folder = bot.call("run", {"code": "reserve([open(tempfile.mktemp(), 'w')], 2100, 0)"}).data
    eventually(lambda: not Path(folder).exists())
    assert bot.call("run", {"code": "0"}).data[0] != pid


def test_a_worker_keeps_only_the_idle_sandboxes_that_it_used_last(fleet, bot):
    pids = [bot.call(f"small{number}").data for number in range(MANY)]
    eventually(lambda: len(sandboxes_of(fleet.processes[0])) == MOST_IDLE)
    assert [each for each in pids if is_alive(each)] == pids[-MOST_IDLE:]
    assert bot.call("small0").status == "success"
