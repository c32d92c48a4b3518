"""Sandboxes are forks of a template, which has nothing private to hand down and can be lost at any time."""

import signal
from contextlib import suppress
from pathlib import Path

from tests.fleet.support import PATIENCE, is_alive, registry
from tests.support.fleet import eventually
from tests.support.processes import sandboxes_of, templates_of, wardens_of

ENV = {"SHOP_KEY": "key-7f3a9c1e55d2b8", "HTTPS_PROXY": "http://bot:word-4be19d07a3@127.0.0.1:9"}
RANDOM = """
    @tool(level="L1")
    def {}() -> list[str]:
        "Draws from each source of randomness."
        draws = random.random(), ssl.RAND_bytes(8), uuid.uuid4(), os.path.basename(tempfile.mktemp())
        return [*map(str, draws), tempfile.gettempdir()]
"""
REGISTRY = registry(
    python="""
    import random, signal, ssl, tempfile, uuid

    @tool(level="L1", secrets=["SHOP_KEY"], network=["shop.example:443"])
    def private(ctx: Context, note: str) -> bool:
        "Says whether it has its secret and the proxy."
        return ctx.secrets["SHOP_KEY"].startswith("key-") and os.environ["HTTPS_PROXY"].endswith(":9")

    @tool(level="L1", timeout_seconds=90)
    def wait() -> int:
        "Waits for a signal."
        woken = []
        signal.signal(signal.SIGUSR1, lambda *_: woken.append(True))
        os.nice(1)  # tells the test which process it is, and that it is ready
        while not woken:
            time.sleep(0.01)
        return os.getpid()
    """
    + "".join(map(RANDOM.format, ["draw", "draw_too", "draw_later"]))
)


def writable_memory(process):
    """It includes the stack, where the environment is."""
    with Path(f"/proc/{process.pid}/mem").open("rb", buffering=0) as memory:
        for region in process.memory_maps(grouped=False):
            start, end = (int(each, 16) for each in region.addr.split("-"))
            if region.perms.startswith("rw"):
                memory.seek(start)
                with suppress(OSError):
                    yield memory.read(end - start)


def test_no_secret_or_argument_enters_a_template_or_a_warden(fleet, bot):
    assert bot.call("private", {"note": "note-91c4e07b"}).data is True
    worker = fleet.processes[0]
    for process in (*templates_of(worker), *wardens_of(worker)):
        memory = b"".join(writable_memory(process))
        assert b"PATH=" in memory
        assert not [each for each in (b"7f3a9c1e55d2b8", b"4be19d07a3", b"91c4e07b") if each in memory]


def test_sandboxes_share_no_random_state_and_no_folder(bot):
    one, other = bot.call("draw").data, bot.call("draw_too").data
    assert not set(one) & set(other)


def test_a_killed_template_fails_no_call(fleet, bot):
    running, worker = bot.submit("wait"), fleet.processes[0]
    [template] = templates_of(worker)
    [waiting] = eventually(lambda: [each for each in sandboxes_of(worker) if each.nice() > template.nice()])
    template.kill()
    result = bot.call("draw_later")
    assert (result.status, result.attempts) == ("success", 1)
    waiting.send_signal(signal.SIGUSR1)
    result = bot.wait(running, PATIENCE)
    assert (result.status, result.attempts) == ("success", 1)
    eventually(lambda: not is_alive(result.data))
