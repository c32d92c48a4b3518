import json
import subprocess
import sys

import msgspec
import psutil
import pytest

from reach_workers.calls import Progress, Result
from reach_workers.catalog.definitions import Shaping
from reach_workers.sandbox import protocol
from reach_workers.sandbox.protocol import Cancel
from tests.sandbox.harness import eventually
from tests.support.programs import REPOSITORY

both_kinds = pytest.mark.parametrize("define", ["async def", "def"])
SECRET = "hunter2/with+signs and-more"


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@both_kinds
def test_the_context_says_who_is_calling(python_tool, define):
    box = python_tool(f"""
        {define} t(ctx):
            return [ctx.agent_id, ctx.user_id, ctx.call_id, ctx.trace_id, ctx.idempotency_key]
    """)
    assert box.data() == ["bot", "dana", "call-1", "trace", "call-1"]


def test_a_plain_tool_loads_no_heavy_library(python_tool):
    box = python_tool("""
        from typing import Annotated, Literal
        async def t(ctx: Context, a: Annotated[Literal[1], "A note"] = 1, b: list[int] | None = None):
            return sorted({"pydantic", "httpx", "aiohttp", "jinja2", "redis"} & set(sys.modules))
    """)
    assert box.data() == []


@both_kinds
def test_every_way_to_fail_is_an_outcome_and_the_sandbox_lives_on(python_tool, define):
    source = f"""
        {define} t(code):
            return eval(code)
        def throw(error):
            raise error
    """
    box = python_tool(source, memory_mb=200)
    for code, kind, words in [
        ("throw(ToolError('No such order.'))", "ToolError", "No such order."),
        ("1 / 0", "ToolError", "ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "ToolError", "exited with 3"),
        ("throw(KeyboardInterrupt())", "ToolError", "KeyboardInterrupt"),
        ("throw(asyncio.CancelledError())", "ToolError", "CancelledError"),
        ("next(iter([]))", "ToolError", "StopIteration"),
        ("throw(ExceptionGroup('', [KeyError('inner')]))", "ToolError", "KeyError: 'inner'"),
        ("throw(ValueError('\\ud800' + 'x' * 10**5))", "ToolError", "ValueError: \\ud800xxx"),
        ("bytearray(400 << 20)", "ToolError", "memory_mb of 200"),
        ("object()", "ToolError", "JSON"),
        ("'x ' * (9 << 20)", "TooLarge", "16 MiB"),
    ]:
        outcome = box.run(code=code)
        assert (outcome.error.type, outcome.executed, outcome.upstream_ok) == (kind, "yes", None), code
        assert words in outcome.error.message and len(outcome.error.message) < 2100
    assert "return eval(code)" in box.output
    assert box.data(code="[float('nan'), None]") == ["NaN", None]


def test_an_exit_in_a_task_of_the_tool_ends_only_that_call(python_tool):
    box = python_tool("""
        async def leave():
            sys.exit(1)
        async def t(exit):
            return await asyncio.create_task(leave()) if exit else "fine"
    """)
    assert "SystemExit" in box.run(exit=True).error.message
    assert box.data(exit=False) == "fine"


def test_arguments_become_their_annotated_types_and_results_become_json(python_tool):
    box = python_tool("""
        import dataclasses, datetime, decimal, enum, uuid, pydantic
        class Size(enum.Enum):
            S = "s"
        class Item(pydantic.BaseModel):
            count: int
        @dataclasses.dataclass
        class Out:
            parts: list
        def t(day: datetime.date, price: decimal.Decimal, size: Size, json: list[Item], n=pydantic.Field(7)):
            return Out([day + datetime.timedelta(1), price * 3, size.name, json[0], uuid.UUID(int=0), n])
    """)
    good = {"day": "2026-02-28", "price": 0.1, "size": "s", "json": [{"count": 2}]}
    zeros = "00000000-0000-0000-0000-000000000000"
    assert box.data(**good) == {"parts": ["2026-03-01", "0.3", "S", {"count": 2}, zeros, 7]}
    refused = box.run(**good | {"day": "2026-02-30"})
    assert (refused.error.type, refused.executed) == ("ValidationError", "no")
    assert refused.error.message.startswith("day: ")


def test_numbers_keep_their_value_and_bytes_are_a_blob(python_tool):
    box = python_tool("def t(n: int, x: float): return repr([n, x]) if n else b'hi'")
    assert box.data(n=5.0, x=2) == "[5, 2.0]"
    assert box.data(n=10**30 + 1, x=0.5) == f"[{10**30 + 1}, 0.5]"
    assert box.data(n=0, x=0)["resource"]["blob"] == "aGk="


def test_secrets_are_masked_on_every_outlet_and_rotate(python_tool):
    source = """
        import base64, urllib.parse
        async def t(ctx, how):
            key = ctx.secrets["KEY"]
            ctx.progress(1, message="x" * 490 + key)
            if how == "raise":
                raise ValueError("x" * 980 + key + "x" * 5000)
            return [len(key), key, urllib.parse.quote(key), base64.b64encode(key.encode()).decode()]
    """
    box = python_tool(source, secrets={"KEY": SECRET})
    box.send(box.job({"how": "raise"}), box.job({"how": "return"}))
    said = repr([box.receive() for _ in range(4)]) + box.output
    assert "ValueError" in said and "hunter2" not in said and "aHVudGVy" not in said
    box.send(protocol.RotateSecrets({"KEY": "rotated-value"}))
    length, masked, *_ = box.data(how="return")
    assert length == len("rotated-value") and "rotated" not in masked


def test_an_undeclared_secret_names_the_line_to_add(python_tool):
    assert 'secrets: ["PAY"]' in python_tool("def t(ctx): ctx.secrets['PAY']").run().error.message


def test_a_late_job_is_not_begun_even_when_another_held_it_up(python_tool):
    box = python_tool("async def t(name): print(name, end=''); time.sleep(0.3)")
    held_up = box.job({"name": "second"}, start_within=0.2)
    box.send(box.job({"name": "first"}), held_up)
    assert isinstance(box.receive(), protocol.Done)
    assert box.receive() == protocol.Declined(held_up.id)
    assert box.output == "first"


def test_cancelling_ends_one_job_once_and_leaves_the_others(python_tool):
    box = python_tool("async def t(wait): print('began'); await asyncio.sleep(wait); return wait")
    unbegun, running, other = box.job({"wait": 60}), box.job({"wait": 60}), box.job({"wait": 0.3})
    box.send(unbegun, Cancel(unbegun.id), running, other)
    assert box.outcome().executed == "no"
    box.send(Cancel(running.id), Cancel(running.id), Cancel(unbegun.id))
    ended = {done.id: done.outcome for done in (box.receive(), box.receive())}
    assert (ended[running.id].error.type, ended[running.id].executed) == ("Cancelled", "unknown")
    assert ended[other.id].data == b"0.3"
    assert box.data(wait=0) == 0


@pytest.mark.parametrize("tool", ["def t(): work()", "async def t(): await asyncio.to_thread(work)"])
def test_a_cancelled_job_is_done_only_when_its_thread_is(python_tool, tool):
    box = python_tool(f"def work(): print('began'); time.sleep(0.4); print('ended')\n{tool}")
    box.send(job := box.job())
    eventually(lambda: "began" in box.output)
    box.send(Cancel(job.id))
    box.outcome()
    assert "ended" in box.output


def test_cancelling_kills_the_program_that_a_job_started(python_tool):
    box = python_tool("""
        async def t(ctx):
            child = await asyncio.create_subprocess_exec("sleep", "60")
            ctx.progress(child.pid)
            await child.wait()
    """)
    box.send(job := box.job())
    pid = int(box.receive().progress.progress)
    box.send(Cancel(job.id))
    assert box.outcome().error.type == "Cancelled"
    eventually(lambda: gone(pid))


@pytest.mark.parametrize(("define", "wait"), [("async def", "await"), ("def", "")])
def test_progress_and_nested_calls_go_through_the_worker(python_tool, define, wait):
    box = python_tool(f"""
        {define} t(ctx):
            ctx.progress(1, 2, "half")
            return ({wait} ctx.call("orders.get", {{"id": 7}})).data
    """)
    box.send(job := box.job())
    said = {type(message): message for message in (box.receive(), box.receive())}
    assert said[protocol.ProgressUpdate].progress == Progress("call-1", 1, 2, "half")
    child = said[protocol.ChildCall]
    assert (child.id, child.tool, json.loads(child.arguments)) == (job.id, "orders.get", {"id": 7})
    result = Result(call_id="child", status="success", data="shipped")
    box.send(protocol.CallReply(child.number, msgspec.json.encode(result)))
    assert box.outcome().data == b'"shipped"'

    box.send(waiting := box.job())
    box.receive()
    box.send(Cancel(waiting.id))
    assert box.outcome().error.type == "Cancelled"


@pytest.mark.parametrize("parameters", ["", "ctx"])
def test_a_plain_tool_has_the_thread_that_imported_it_and_may_run_loops_there(python_tool, parameters):
    box = python_tool(f"""
        import signal, sqlite3, time, uvloop
        database = sqlite3.connect(":memory:")
        asyncio.set_event_loop(own_loop := asyncio.new_event_loop())
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        def t({parameters}):
            seen = [database.execute("select 1").fetchone(), asyncio.get_event_loop() is own_loop]
            runners = own_loop.run_until_complete, asyncio.run, uvloop.run
            seen += (run(asyncio.sleep(0.001, "slept")) for run in runners)
            asyncio.set_event_loop(own_loop)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(10)
            except ZeroDivisionError:
                return seen
    """)
    assert box.data() == box.data() == [[1], True, "slept", "slept", "slept"]


def test_a_summary_function_comes_from_the_registry(python_tool):
    box = python_tool(
        "def t(): return [1, 2]",
        files={"_words.py": "def count(rows): return f'{len(rows)} rows'"},
        shaping=Shaping(summary_function="_words.py:count"),
    )
    assert box.run().summary == "2 rows"


STARTS_A_PROGRAM = "import subprocess\ndef t(): return subprocess.Popen(['sleep', '60']).pid"


@pytest.mark.parametrize("ending", ["hang_up", "kill"])
def test_a_sandbox_takes_its_programs_along(python_tool, ending):
    box = python_tool(STARTS_A_PROGRAM)
    program = box.data()
    box.hang_up() if ending == "hang_up" else box.process.kill()
    eventually(lambda: gone(box.process.pid) and gone(program))


def test_a_sandbox_stuck_in_c_dies_with_its_worker(root):
    worker = f"""
import pathlib, time
from tests.sandbox.harness import *
root = pathlib.Path({str(root)!r})
box = Box(root, python_spec(root, "async def t(): print('stuck'); sum(range(10**10))")).define()
box.send(box.job())
eventually(lambda: box.output)
print(box.process.pid, flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", worker], cwd=REPOSITORY, stdout=subprocess.PIPE) as process:
        sandbox = int(process.stdout.readline())
        process.kill()
    eventually(lambda: gone(sandbox))


def test_a_large_result_holds_up_no_other_job_and_outlives_a_late_cancel(python_tool):
    source = """
        import threading
        small_ended = threading.Event()

        def summary(value):
            if len(value) > 1:
                print("shaping", flush=True)
                small_ended.wait()
            return "done"

        async def t(size, release=False):
            if release:
                small_ended.set()
            return "x" * size
    """
    box = python_tool(source, shaping=Shaping(summary_function="tools.py:summary"))
    box.send(large := box.job({"size": 1_000_000}))
    eventually(lambda: "shaping" in box.output)
    box.send(protocol.Cancel(large.id))
    assert box.data(size=1) == "x"
    box.send(box.job({"size": 1, "release": True}))
    assert sorted(len(box.outcome().data) for _ in range(2)) == [3, 1_000_002]


def test_large_results_that_wait_their_turn_are_kept_only_as_json(python_tool):
    source = """
        import threading, weakref
        values, counted = [], threading.Event()

        class Rows(list):
            pass

        def summary(value):
            if isinstance(value, list):
                counted.wait()

        async def t(count=False):
            if count:
                alive = sum(each() is not None for each in values)
                counted.set()
                return {"made": len(values), "alive": alive}
            values.append(weakref.ref(rows := Rows(range(100_000))))
            return rows
    """
    box = python_tool(source, shaping=Shaping(summary_function="tools.py:summary"))
    box.send(*(box.job({}) for _ in range(3)))
    assert box.data(count=True) == {"made": 3, "alive": 0}


def test_a_large_result_is_shaped_even_with_no_memory_left_for_a_thread(python_tool):
    source = """
        kept = []

        async def t():
            try:
                while True:
                    kept.append(bytearray(1 << 20))
            except MemoryError:
                del kept[-5:]
            return "x" * 300_000
    """
    assert python_tool(source, memory_mb=100).data() == "x" * 300_000


def test_a_job_can_be_cancelled_while_its_result_waits_behind_another(python_tool):
    source = """
        import threading

        def summary(value):
            threading.Event().wait()

        async def t(name):
            print(name, flush=True)
            return "x" * 1_000_000
    """
    box = python_tool(source, shaping=Shaping(summary_function="tools.py:summary"))
    box.send(box.job({"name": "first"}), second := box.job({"name": "second"}))
    eventually(lambda: "second" in box.output)
    box.send(Cancel(second.id))
    assert box.outcome().error.type == "Cancelled"
