"""From a request to an answer: route, decide, save, act, and again."""

import asyncio
import time
from typing import Any

from reach_workers.agent import guards, recall
from reach_workers.agent.condensing import excerpt
from reach_workers.agent.context import Context, Prompt, tokens_in
from reach_workers.agent.host import Host
from reach_workers.agent.models import Decision, Model, ModelFailed, OnText
from reach_workers.agent.offers import Offer, Offers
from reach_workers.agent.runs import Action, Limit, Run
from reach_workers.calls import Progress, ProgressKind
from reach_workers.catalog.definitions import AgentConfig
from reach_workers.events import Note, NoteKind, RunFacts

_NOTED_BYTES = 3000
_QUOTED_BYTES = 300


class _Stop(Exception):
    def __init__(self, limit: Limit) -> None:
        self.limit = limit


class Loop:
    def __init__(self, brief: AgentConfig, model: Model, host: Host, run: Run) -> None:
        self._brief = brief
        self._model = model
        self._host = host
        self._run = run
        self._context = Context(brief, run)
        self._offers = Offers(host)
        self._notes: list[Note] = []
        self._started = time.monotonic() - run.seconds

    async def advance(self) -> Run:
        """Takes the run from wherever it stands to its end, or to a pause. Raises what the host raises."""
        run = self._run
        if run.status in ("done", "stopped"):
            return run
        run.status, run.approval_url, run.error = "running", None, None
        try:
            async with asyncio.timeout(self._seconds_left):
                await self._work()
        except TimeoutError:
            self._stop("max_seconds")
        except _Stop as stop:
            self._stop(stop.limit)
        except ModelFailed as error:
            run.status, run.error = "error", str(error)
        if not run.approval_url:
            self._note_the_end()
        await self._save()
        return run

    @property
    def _seconds_left(self) -> float:
        return self._brief.max_seconds - (time.monotonic() - self._started)

    async def _work(self) -> None:
        if not self._run.begun:
            await self._begin()
        while self._run.status == "running":
            await (self._act() if self._run.open_calls else self._decide())

    async def _begin(self) -> None:
        """Once for each run, before the model is first asked."""
        self._note("run_started", request=excerpt(self._run.request, _NOTED_BYTES), model=self._brief.model)
        self._report("started", self._run.trace_id)
        if self._brief.recall:
            await self._recall()
        self._run.begun = True
        await self._save()

    async def _recall(self) -> None:
        """A run goes on without memory, if it must."""
        run, brief = self._run, self._brief
        result = await recall.search(self._host, run.request, brief.recall_threshold, self._seconds_left)
        if result is None:
            return
        found = result.data["results"] if result.data else []
        kept = recall.fitting(found, self._context.room)
        if kept and brief.recall_filter:
            kept = await self._filtered(kept, brief.recall_filter)
        run.background = [*run.background, *map(recall.as_background, kept)]
        admitted = [{key: each[key] for key in ("id", "source", "relevance") if key in each} for each in kept]
        self._note("recalled", status=result.status, found=len(found), admitted=admitted)

    async def _filtered(self, entries: list[recall.Entry], model: str) -> list[recall.Entry]:
        prompt = recall.filter_prompt(self._run.request, entries)
        decision = await self._ask(self._model.sibling(model), prompt, lambda _: None, "filter")
        return recall.kept_by_filter(decision.step.text, entries)

    async def _decide(self) -> None:
        self._check_budgets()
        offer = await self._offers.for_step(self._run, self._context.stage)
        scores = [{"tool": tool.name, "score": round(tool.score or 0, 3)} for tool in offer.candidates]
        names = [tool.name for tool in offer.tools]
        self._note("routed", candidates=scores, offered=names, ambiguous=bool(offer.ambiguous))
        decision = await self._ask(self._model, self._fitted(offer), lambda text: self._report("text", text))
        if decision.cut_off:  # a call's arguments may be cut short too, so none is made
            self._run.answer = decision.step.text
            raise _Stop("max_output_tokens")
        self._adopt(decision, offer)
        if self._run.status == "running":
            # Before acting: after a crash the model might decide otherwise, and a write would run twice.
            await self._save()

    async def _ask(self, model: Model, prompt: Prompt, on_text: OnText, purpose: str = "") -> Decision:
        self._check_budgets(prompt.tokens)
        decision = await model.decide(prompt, on_text)
        self._account(prompt, decision, purpose)
        if decision.failed:  # only now, since a refused reply is paid for too
            said = excerpt(decision.step.text, _QUOTED_BYTES)
            raise ModelFailed(
                f"The reply of {model.brief.model} ended early ({decision.ending}). {said}".strip()
            )
        return decision

    def _check_budgets(self, next_tokens: int = 0) -> None:
        run, brief = self._run, self._brief
        next_cost = next_tokens * brief.input_price / 1e6
        reached: dict[Limit, bool] = {
            "repetition": guards.is_stuck(run),
            "max_steps": len(run.steps) - run.stage_start >= brief.max_steps,
            "max_tokens": run.tokens + next_tokens >= brief.max_tokens,
            "max_cost": brief.max_cost is not None and run.cost + next_cost >= brief.max_cost,
            "context_tokens": next_tokens > self._context.room,
        }
        for limit in filter(reached.__getitem__, reached):
            raise _Stop(limit)

    def _fitted(self, offer: Offer) -> Prompt:
        before = self._context.prompt(offer).tokens
        self._context.compress(offer)
        prompt = self._context.prompt(offer)
        if prompt.tokens != before:
            self._note("compressed", tokens_before=before, tokens_after=prompt.tokens)
        return prompt

    def _account(self, prompt: Prompt, decision: Decision, purpose: str) -> None:
        run, brief, step = self._run, self._brief, decision.step
        # A server that reports no usage must not lift the budgets.
        read, written = decision.usage or (prompt.tokens, tokens_in(step))
        cost = (read * brief.input_price + written * brief.output_price) / 1e6
        run.input_tokens += read
        run.output_tokens += written
        run.cost += cost
        # Arguments are left to each call's own event, which knows the sensitive ones.
        names = {tool.alias: tool.name for tool in prompt.tools}
        calls = [names.get(each.name, each.name[:200]) for each in step.actions[: guards.MAX_CALLS_PER_STEP]]
        unusable = decision.cut_off or decision.failed or step.correction
        kind = "unusable" if unusable else "call" if calls else "answer"
        self._note(
            "model_decided",
            cost,
            decision=purpose or kind,
            calls=calls,
            input_tokens=read,
            output_tokens=written,
        )

    def _adopt(self, decision: Decision, offer: Offer) -> None:
        run, step = self._run, decision.step
        offered = {name: tool for tool in offer.tools for name in (tool.name, tool.alias)}
        for position, action in enumerate(step.actions):
            tool = offered.get(action.name)
            action.key, action.tool = f"{len(run.steps) + 1}-{position}", tool.name if tool else ""
            action.reads = bool(tool and tool.level == "L1" and tool.idempotent)
            action.id = action.id or f"call_{action.key}"
            if refusal := guards.refusal(
                run, action, step.actions[:position], bool(tool and tool.idempotent)
            ):
                action.settle(refusal)
        step.at = time.time()
        run.steps.append(step)
        if not (step.actions or step.correction):
            self._end_stage(step.text)

    def _end_stage(self, text: str) -> None:
        run = self._run
        if len(run.handovers) + 1 >= len(self._brief.stages):
            run.status, run.answer = "done", text
            return
        actions = (action for step in run.steps[run.stage_start :] for action in step.actions)
        calls = [
            self._context.record(each)
            if each.may_have_written
            else {"tool": each.tool, "status": each.status}
            for each in actions
        ]
        run.handovers.append({"stage": self._context.stage, "summary": text, "calls": calls})
        run.stage_start = run.verbatim_from = len(run.steps)

    async def _act(self) -> None:
        run, slots = self._run, asyncio.Semaphore(self._brief.max_parallel)

        async def make(action: Action) -> None:
            async with slots:
                if not action.call_id:
                    self._report("call", action.tool or action.name)
                action.settle(await self._host.call(action, len(run.steps), self._seconds_left))
            if action.done:
                self._report("result", f"{action.tool}: {action.error or action.status}")

        # Every call is seen to its end before a failure of one is raised.
        for ending in await asyncio.gather(*map(make, run.open_calls), return_exceptions=True):
            if ending:
                raise ending
        if url := next((each.approval_url for each in run.open_calls if each.approval_url), None):
            run.status, run.approval_url = "need_approval", url
        elif not run.open_calls:
            await self._save()

    def _stop(self, limit: Limit) -> None:
        run = self._run
        value = getattr(self._brief, limit, None)
        cause = (
            "the model kept repeating its calls" if value is None else f"it reached {limit} ({value:,.10g})"
        )
        # First, so that no preview or excerpt shows only the words of a reply that was cut off.
        note = f"The run stopped before it was finished: {cause}. {run.progress}"
        run.status, run.stopped_by, run.answer = "stopped", limit, f"{note}\n\n{run.answer}".rstrip()

    def _note_the_end(self) -> None:
        run = self._run
        facts = {
            "stopped_by": run.stopped_by,
            "error": run.error,
            "answer": excerpt(run.answer, _NOTED_BYTES),
        }
        totals = {"steps": len(run.steps), "tokens": run.tokens, "total_cost": run.cost}
        self._note("run_ended", 0, status=run.status, **{k: v for k, v in facts.items() if v}, **totals)
        elapsed, usage = (
            max(0, round(1000 * (time.time() - run.began))),
            (run.input_tokens, run.output_tokens),
        )
        self._notes[-1].run = RunFacts(run.id, self._brief.model, elapsed, *usage, run.traceparent)

    def _note(self, event: NoteKind, cost: float = 0, **detail: Any) -> None:
        run = self._run
        step = None if event.startswith("run_") else len(run.steps) + 1
        self._notes.append(Note(event, run.trace_id, detail, run.user, step, cost))

    async def _save(self) -> None:
        self._run.seconds = time.monotonic() - self._started
        notes, self._notes = self._notes, []
        await self._host.save(self._run, notes)

    def _report(self, kind: ProgressKind, message: str) -> None:
        step = len(self._run.steps) + (kind == "text")
        self._host.report(Progress(self._run.id, step, None, message, kind))
