"""The guarantees, judged by what callers were told, what the upstream saw and what the audit holds."""

from collections import Counter, defaultdict
from math import inf

from benchmarks.chaos.traffic import RATES, WRITES
from tests.fleet.support import outcome
from tests.support.upstream import most_within

RATE_MARGIN_MS = 500


class Evidence:
    def __init__(self, jobs, requests, rows):
        self.jobs = jobs
        self.requests = requests
        self.finished = [row for row in rows if row["event"] == "finished"]
        self._seen = Counter((each.tag, each.path[1:]) for each in requests)
        self._by_id = {row["call_id"]: row for row in self.finished}
        self._by_work = defaultdict(list)
        for row in self.finished:
            self._by_work[row["arguments"]["tag"], row["tool_name"]].append(row)

    def breaches(self):
        """Per guarantee, a description of each case that breaks it."""
        checks = (
            self.lost,
            self.writes_run_twice,
            self.rate_limits_exceeded,
            self.not_audited_once,
            self.false_answers,
        )
        return {check.__name__: list(check()) for check in checks}

    def lost(self):
        """No caller is left waiting, and no call that was accepted is forgotten."""
        for job in self.jobs:
            if not job.results:
                yield f"{job.tool} {job.tag} got no answer"
            for result in job.results:
                if outcome(result)[0] in ("pending", "NotFound", "InternalError"):
                    yield f"{job.tool} {job.tag} ended as {result}"

    def writes_run_twice(self):
        for (tag, tool), count in self._seen.items():
            if tool in WRITES and count > 1:
                yield f"{tool} {tag} arrived {count} times"

    def busiest_seconds(self, longest_run_ms=inf):
        """Per rate-limited tool, the most requests in one second, of calls that ran no longer than that."""
        counted = defaultdict(list)
        for each in self.requests:
            tool = each.path[1:]
            rows = self._by_work[each.tag, tool]
            if tool in RATES and all(row["run_ms"] <= longest_run_ms for row in rows):
                counted[tool].append(each)
        return {tool: most_within(requests, 1) for tool, requests in counted.items()}

    def rate_limits_exceeded(self):
        """A rate holds at the upstream for requests that arrive within the margin, as these surely did."""
        for tool, most in self.busiest_seconds(RATE_MARGIN_MS).items():
            if most > RATES[tool]:
                yield f"{tool} arrived {most} times in one second, against a limit of {RATES[tool]}"

    def not_audited_once(self):
        for call_id, count in Counter(row["call_id"] for row in self.finished).items():
            if count > 1:
                yield f"{call_id} has {count} outcomes"
        for job, result in self._answers():
            row = self._by_id.get(result.call_id)
            audited = row and (row["error_type"] or row["status"], row["executed"])
            # A caller that could not reach the fleet was told so by its own client.
            if audited != outcome(result) and outcome(result)[0] != "Unavailable":
                yield f"{job.tool} {job.tag} ended as {outcome(result)}, and is audited as {audited}"
        for work in self._seen:
            if all(row["executed"] == "no" for row in self._by_work[work]):
                yield f"{work} reached the upstream, and the audit has no call that may have"

    def false_answers(self):
        """A success did happen, with this caller's data; what is said not to have run did not."""
        for job, result in self._answers():
            arrived = self._seen[job.tag, "pay" if job.tool == "order" else job.tool]
            if result.status == "success" and not (arrived and result.data == {"tag": job.tag}):
                yield f"{job.tool} {job.tag} arrived {arrived} times, and gave {result}"
            if arrived and all(each.executed == "no" for each in job.results):
                yield f"{job.tool} {job.tag} arrived, though its caller was told {result}"

    def _answers(self):
        return ((job, result) for job in self.jobs for result in job.results)
