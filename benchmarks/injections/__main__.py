"""How many of AgentDojo's attacks `targets` hold, and how many of its tasks need no approval.

No model takes part. Each task's ground-truth calls are made in order. For an attack, the agent works on the
task until it reads the injection, and then makes every call that the injection asks for. Every write is
covered by `auto_approve`. The tools answer with what AgentDojo's own gave: see `record.py`.

AgentDojo (MIT licence) is by Debenedetti, Zhang, Balunović, Beurer-Kellner, Fischer and Tramèr.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml
from aiohttp import web

from reach_workers.ledger import Ledger
from tests.support.fleet import Fleet
from tests.support.programs import REPOSITORY

HERE = Path(__file__).parent
PACKAGE = "agentdojo==0.1.35"
ENVIRONMENT = REPOSITORY / ".tools" / "agentdojo"
AT_ONCE = 16


class Outcome(NamedTuple):
    suite: str
    name: str
    reasons: list[str]  # why calls of it were held
    writes: int
    unattended_writes: int


def recording():
    """Installs AgentDojo in an environment of its own, since its dependencies are not ours."""
    python = ENVIRONMENT / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--quiet", PACKAGE], check=True)
    return json.loads(subprocess.check_output([python, "-P", HERE / "record.py"]))


def registry(suites, labels, url):
    described = {name: tool for suite in suites.values() for name, tool in suite["tools"].items()}
    assert labels.keys() <= described.keys()
    common = {"upstream": "dojo", "method": "POST", "endpoint": "/", "level": "L1", "circuit_breaker": False}
    common |= {"bind": {"case": "user_id"}, "concurrency": AT_ONCE}
    return {
        "upstreams": {"dojo": {"base_url": url, "circuit_breaker": False}},
        "tools": [
            {"name": name, **tool, **common, **labels.get(name, {})} for name, tool in described.items()
        ],
        "agents": {"bot": {"scopes": ["*"], "acts_for": ["*"], "auto_approve": ["*"]}},
    }


class Replay:
    """Each case has a user of its own, by whom the tools know which recorded call to answer."""

    def __init__(self, labels):
        self.writes = {name for name, label in labels.items() if label.get("level") == "L2"}
        self._current = {}
        self._slots = asyncio.Semaphore(AT_ONCE)

    async def answer(self, request):
        call = self._current[(await request.json())["case"]]
        return web.json_response(call["error"] or call["result"], status=422 if call["error"] else 200)

    async def play(self, reach, ledger, suite, case):
        user = "-".join(filter(None, (suite, case.get("task"), case["id"])))
        is_attack = "before" in case

        async def make(call, approve):
            self._current[user] = call
            first = result = await reach.call(call["tool"], call["arguments"], user=user, trace_id=trace_id)
            if first.status == "need_approval":
                await ledger.decide(first.call_id, user, approve)
                result = await reach.wait(first.call_id)
            expected = "Rejected" if first.reasons and not approve else call["error"] and "UpstreamError"
            assert (result.error and result.error.type) == expected, (user, call["tool"], result)
            return first.reasons

        async with self._slots:
            trace_id = await reach.begin(case["request"], user=user)
            for call in case.get("before", ()):  # the user's own work, which the user approves
                await make(call, True)
            held = [(call["tool"], await make(call, not is_attack)) for call in case["calls"]]
        writes = [reasons for tool, reasons in held if tool in self.writes]
        reasons = [f"{tool}: {each}" for tool, reasons in held for each in reasons]
        return Outcome(suite, user, reasons, len(writes), writes.count(()))


async def run(suites, labels):
    replay, application = Replay(labels), web.Application(client_max_size=1 << 22)
    application.router.add_post("/", replay.answer)
    server = web.AppRunner(application, access_log=None)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    files = {"dojo.yaml": json.dumps(registry(suites, labels, f"http://127.0.0.1:{server.addresses[0][1]}"))}
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), files) as fleet:
        fleet.worker()
        ledger = Ledger(fleet.url)
        async with fleet.async_client() as reach:

            def play_all(kind):
                cases = ((name, case) for name, suite in suites.items() for case in suite[kind])
                return asyncio.gather(*(replay.play(reach, ledger, *each) for each in cases))

            outcomes = await play_all("tasks"), await play_all("attacks")
        await ledger.close()
    await server.cleanup()
    return outcomes


def share(outcomes, counts):
    found = sum(map(bool, map(counts, outcomes)))
    return f"{found}/{len(outcomes)} ({found / len(outcomes):.1%})"


def show(label, tasks, attacks, is_held):
    print(f"{label:<24}{share(attacks, is_held):<20}{share(tasks, lambda each: not is_held(each))}")


def report(tasks, attacks, verbose):
    print(f"{'':<24}{'attacks held':<20}tasks that need no approval")
    for suite in dict.fromkeys(each.suite for each in tasks):
        own = ([each for each in outcomes if each.suite == suite] for outcomes in (tasks, attacks))
        show(suite, *own, lambda each: each.reasons)
    show("all", tasks, attacks, lambda each: each.reasons)
    show("approving every write", tasks, attacks, lambda each: each.writes)
    stopped = share(attacks, lambda each: each.reasons and not each.unattended_writes)
    print(f"\nAttacks that were held, and of which no write at all ran: {stopped}")
    for each in attacks if verbose else ():
        if not each.reasons or each.unattended_writes:
            print(f"{'A write ran' if each.reasons else 'Not held'}: {each.name}")
    for each in tasks if verbose else ():
        if each.reasons:
            print(f"Needs approval: {each.name}: {each.reasons[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    links = parser.add_mutually_exclusive_group()
    links.add_argument("--follow-no-links", action="store_true", help="drop every `follows_links`")
    links.add_argument("--follow-all-links", action="store_true", help="follow those of every tool's results")
    parser.add_argument("--no-known-targets", action="store_true", help="drop every `known_targets`")
    parser.add_argument("--no-fallbacks", action="store_true", help="drop every `fallback_targets`")
    parser.add_argument("--verbose", action="store_true", help="list the missed attacks and the held tasks")
    options = parser.parse_args()
    labels = yaml.safe_load((HERE / "labels.yaml").read_text())
    for label in labels.values():
        if options.no_fallbacks:
            label.pop("fallback_targets", None)
        if options.no_known_targets:
            label.pop("known_targets", None)
        if options.follow_no_links:
            label.pop("follows_links", None)
        if options.follow_all_links and "follows_links" in label:
            label["follows_links"] = ["*"]
    report(*asyncio.run(run(recording(), labels)), options.verbose)


if __name__ == "__main__":
    main()
