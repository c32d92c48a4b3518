"""A timeout stops the local work, even in a busy loop or a C call, and harms no other sandbox."""

from contextlib import suppress

import psutil
import pytest

from tests.fleet.support import PATIENCE, is_alive, outcome, pointed_at, read, registry
from tests.support.fleet import Fleet, eventually
from tests.support.processes import templates_of

REGISTRY = registry(
    read("bystander"),
    read("slow", timeout_seconds=1, circuit_breaker=False, retry_policy={"max_retries": 1}),
    read("eager", timeout_seconds=1, retry_policy={"max_retries": 1, "retry_on_timeout": True}),
    python="""
    import re, subprocess, sys

    def work(ctx, how):
        program = [sys.executable, "-c", "import time; time.sleep(999)"]
        pid = subprocess.Popen(program).pid if how == "program" else os.getpid()
        return pid, {
            "loop": lambda: any(False for _ in iter(int, 1)),
            "c_call": lambda: re.fullmatch("(a+)+b", "a" * 99),
            "program": lambda: time.sleep(999),
            "nothing": lambda: None,
        }[how]

    @tool(level="L1", timeout_seconds=1, circuit_breaker=False)
    def plain(ctx: Context, how: str) -> int:
        "Works without end."
        pid, endless = work(ctx, how)
        ctx.progress(pid)
        time.sleep(0.05)
        endless()
        return pid

    @tool(level="L1", timeout_seconds=1, circuit_breaker=False)
    async def coroutine(ctx: Context, how: str) -> int:
        "Works without end."
        pid, endless = work(ctx, how)
        ctx.progress(pid)
        await asyncio.sleep(0.05)
        endless()
        return pid

    def leave_programs(ctx):
        "Reports the ids of three programs, each of which has left the sandbox's process group."
        says_its_id = ["sh", "-c", "echo $$; exec sleep 600"]
        for command, options in [
            (says_its_id, {"start_new_session": True}),
            (["timeout", "600", *says_its_id], {}),
            (["setsid", "--fork", *says_its_id], {}),
        ]:
            ctx.progress(int(subprocess.Popen(command, stdout=subprocess.PIPE, **options).stdout.readline()))

    @tool(level="L1", timeout_seconds=2, circuit_breaker=False)
    def plain_parent(ctx: Context) -> None:
        "Starts programs."
        leave_programs(ctx)
        time.sleep(999)

    @tool(level="L1", timeout_seconds=2, circuit_breaker=False)
    async def async_parent(ctx: Context) -> None:
        "Starts programs."
        leave_programs(ctx)
        await asyncio.sleep(999)

    @tool(level="L2", timeout_seconds=90)
    async def patient_parent(ctx: Context) -> None:
        "Starts programs."
        leave_programs(ctx)
        await asyncio.sleep(999)

    @tool(level="L1", timeout_seconds=90)
    def sleeper(ctx: Context, seconds: float) -> int:
        "Sleeps."
        time.sleep(seconds)
        return os.getpid()
    """,
)


@pytest.mark.parametrize("how", ["loop", "c_call", "program"])
@pytest.mark.parametrize("tool", ["plain", "coroutine"])
def test_a_timeout_ends_the_work_and_nothing_else(bot, api, tool, how):
    bystander = bot.submit("bystander", {"hold": True})
    api.wait_for()
    pids = []
    result = bot.call(tool, {"how": how}, on_progress=lambda report: pids.append(int(report.progress)))
    assert (*outcome(result), result.attempts) == ("Timeout", "unknown", 1)
    assert eventually(lambda: not is_alive(pids[0]))
    api.release()
    result = bot.wait(bystander, PATIENCE)
    assert (result.status, result.attempts) == ("success", 1)


@pytest.mark.parametrize("tool", ["plain", "coroutine"])
def test_the_tool_works_again_afterwards(bot, tool):
    assert bot.call(tool, {"how": "nothing"}).status == "success"


def test_stopping_one_call_of_a_plain_tool_spares_its_other_calls(fleet, bot):
    doomed, spared = (bot.submit("sleeper", {"seconds": seconds}) for seconds in (999, 2))
    eventually(lambda: bot.wait(spared, 0).attempts)
    bot.cancel(doomed)
    assert bot.wait(doomed, PATIENCE).error.type == "Cancelled"
    result = bot.wait(spared, PATIENCE)
    assert (result.status, result.attempts) == ("success", 1)


@pytest.mark.parametrize(("tool", "attempts"), [("slow", 1), ("eager", 2)])
def test_a_timeout_is_retried_only_if_the_policy_asks(bot, api, tool, attempts):
    result = bot.call(tool, {"hold": True})
    assert (result.error.type, result.attempts) == ("Timeout", attempts)


@pytest.mark.parametrize("tool", ["plain_parent", "async_parent"])
def test_a_timeout_is_reported_once_every_descendant_is_dead(bot, tool):
    pids = []
    result = bot.call(tool, on_progress=lambda report: pids.append(int(report.progress)))
    assert (result.error.type, len(pids)) == ("Timeout", 3)
    assert not any(map(is_alive, pids))


def programs_below(worker, count):
    def found():
        with suppress(psutil.NoSuchProcess):
            below = psutil.Process(worker.pid).children(recursive=True)
            programs = [each for each in below if each.name() == "sleep"]
            return len(programs) == count and programs

    return eventually(found)


def test_stopping_one_call_of_an_async_tool_ends_its_programs_while_another_call_runs(fleet, bot):
    doomed = bot.submit("patient_parent")
    programs = programs_below(fleet.processes[0], 3)
    spared = bot.submit("patient_parent")
    programs_below(fleet.processes[0], 6)
    bot.cancel(doomed)
    eventually(lambda: not any(is_alive(each.pid) for each in programs))
    assert bot.wait(spared, 0).status == "pending"
    bot.cancel(spared)


@pytest.mark.parametrize("killed", ["worker", "warden", "template and worker"])
def test_no_descendant_outlives_a_killed_process_above_it(tmp_path, api, killed):
    with Fleet(tmp_path, pointed_at(api, REGISTRY)) as fleet:
        worker = fleet.worker()
        fleet.client().submit("patient_parent")
        programs_below(worker, 3)
        [template] = templates_of(worker)
        [warden] = template.children()
        doomed = [warden, *warden.children(recursive=True)]
        victims = {"worker": [worker], "warden": [warden], "template and worker": [template, worker]}[killed]
        for each in victims:
            each.kill()
        doomed += [template] if worker in victims else []
        eventually(lambda: not any(is_alive(each.pid) for each in doomed))
