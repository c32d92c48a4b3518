"""The guarantees, judged by what callers were told, what the upstream saw and what the audit holds."""

from collections import Counter, defaultdict
from math import inf

from benchmarks.chaos.planted import owner_of
from benchmarks.chaos.registries import BUDGET, OWNERS, PER_USER, RATES, WRITES
from tests.fleet.support import outcome
from tests.support.upstream import most_within

RATE_MARGIN_MS = 500
# How long after a fault its victim's calls may still be ending.
AFTERMATH_SECONDS = 10


class Evidence:
    def __init__(self, jobs, api, rows, logs, faults):
        self.jobs, self._api, self._faults = jobs, api, faults
        self.requests = requests = api.log
        self._jobs = {job.tag: job for job in jobs}
        self._spilled = sum("spilled" in text for text in logs)
        self._months = len({row["time"][:7] for row in rows})
        self.finished = [row for row in rows if row["event"] == "finished"]
        self._seen = Counter((each.tag, each.path[1:]) for each in requests)
        self._by_id = {row["call_id"]: row for row in self.finished}
        self._by_work = defaultdict(list)
        for row in self.finished:
            # A guard's arguments are not audited.
            self._by_work[(row["arguments"] or {}).get("tag"), row["tool_name"]].append(row)

    def breaches(self):
        """Per guarantee, a description of each case that breaks it."""
        checks = (
            self.lost,
            self.writes_run_twice,
            self.rate_limits_exceeded,
            self.not_audited_once,
            self.false_answers,
            self.budgets_passed,
            self.wrong_credentials,
            self.barred_calls_let_through,
            self.results_left_unguarded,
            self.files_changed_or_read_by_others,
            self.writes_cut_short_by_a_deploy,
        )
        return {check.__name__: list(check()) for check in checks}

    def lost(self):
        """No caller is left waiting, and no call that was accepted is forgotten."""
        for job in self.jobs:
            if not (job.results or job.may_be_lost or job.barred):
                yield f"{job.tool} {job.tag} got no answer"
            for result in job.results:
                ending = outcome(result)[0]
                if not result.done or ending == "InternalError" or (ending == "NotFound" and not job.barred):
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
            if result.status == "success" and not (arrived and result.data["tag"] == job.tag):
                yield f"{job.tool} {job.tag} arrived {arrived} times, and gave {result}"
            if arrived and all(each.executed == "no" for each in job.results):
                yield f"{job.tool} {job.tag} arrived, though its caller was told {result}"

    def budgets_passed(self):
        spent = Counter()
        for job, _ in self._arrivals():
            spent[job.user] += job.amount
        for user, amount in spent.items():
            if amount > BUDGET * self._months:
                yield f"{user} was charged {amount}, against a budget of {BUDGET}"

    def wrong_credentials(self):
        """A request has its own user's token or its own team's key, and otherwise none."""
        for job, request in self._arrivals():
            due = job.user if job.tool in PER_USER else OWNERS.get(job.tool)
            if (found := owner_of(request.headers)) != due:
                yield f"{job.tool} {job.tag} came with the credential of {found}, and not of {due}"

    def barred_calls_let_through(self):
        """By a guard, by a team that does not share the tool, by a file's owner or by a failed chain."""
        for job in self.jobs:
            if job.barred and (self._seen[job.tag, job.tool] or any(each.data for each in job.results)):
                yield f"{job.tool} {job.tag} ran, and gave {job.results}"

    def results_left_unguarded(self):
        for job, result in self._answers():
            if job.tool == "guarded_pay" and self._api.address in str(result.data):
                yield f"{job.tool} {job.tag} gave {result.data}"

    def files_changed_or_read_by_others(self):
        for job in self.jobs:
            read = [(True, each.data["sha256"]) for each in job.results if job.sha256 and each.data]
            for by_owner, sha256 in read + job.downloads:
                if not by_owner:
                    yield f"the file of {job.tag} was downloaded by another"
                elif sha256 != job.sha256:
                    yield f"the file of {job.tag} arrived changed"

    def writes_cut_short_by_a_deploy(self):
        """A write that has begun is finished, unless a fault other than a deploy was near."""
        others = [(began, ended) for name, began, ended in self._faults if name != "rolling_deploy"]
        for job, request in self._arrivals():
            if job.tool == "long_pay" and any(outcome(each)[0] == "WorkerLost" for each in job.results):
                near = (request.began - AFTERMATH_SECONDS, request.ended + AFTERMATH_SECONDS)
                if not any(began < near[1] and near[0] < ended for began, ended in others):
                    yield f"{job.tool} {job.tag} ended as {job.results}"

    def coverage(self):
        """How often each thing that is checked did happen. A check of what never happened shows nothing."""
        endings = Counter((job.tool, outcome(result)[0]) for job, result in self._answers())
        chained = (each for job, each in self._answers() if job.tag.endswith("second"))
        return {
            "charges": endings["charge", "success"],
            "charges over budget": endings["charge", "OverBudget"],
            "calls with a user's token": sum(endings[tool, "success"] for tool in PER_USER),
            "tokens refreshed": self._api.refreshes,
            "guarded results": endings["guarded_pay", "success"],
            "refusals by a guard": endings["guarded_pay", "Forbidden"],
            "calls of an unshared tool": endings["margin", "NotFound"],
            "files read": endings["digest", "success"],
            "files downloaded": sum(len(job.downloads) for job in self.jobs),
            "secrets in a result": endings["spill", "success"],
            "secrets in a call's log": self._spilled,
            "long writes": endings["long_pay", "success"],
            "whole chains": sum(each.status == "success" for each in chained),
        }

    def _arrivals(self):
        """Without the steps of a chain that was not followed."""
        return ((self._jobs[each.tag], each) for each in self.requests if each.tag in self._jobs)

    def _answers(self):
        return ((job, result) for job in self.jobs for result in job.results)
