"""What a sandbox's network refused, as part of the errors of the calls that were running in it."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from reach_workers.calls import Outcome
from reach_workers.results.masking import Scrubber
from reach_workers.sandbox.network.rules import GENERAL_ADVICE
from reach_workers.worker.attempts import Attempt

_MOST_SHOWN = 3


class Refusals:
    """A program that is refused may say nothing useful, or keep trying until its call times out."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._by_attempt: WeakKeyDictionary[Attempt, list[str]] = WeakKeyDictionary()

    def add(self, text: str, running: list[Attempt]) -> None:
        """Called in the supervisor's thread."""
        # It may come from any of the calls, and one caller must not learn the hosts that another asked for.
        if len({(each.call.agent_id, each.call.user_id) for each in running}) == 1:
            for each in running:
                self._by_attempt[each] = with_latest(self._by_attempt.get(each, []), text)

    def explain(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        if not (outcome.error and (texts := self._by_attempt.get(attempt))):
            return outcome
        token = Scrubber([attempt.token] if attempt.token else [])
        message = explained(outcome.error.message, (token.text(self._scrubber.text(each)) for each in texts))
        return replace(outcome, error=replace(outcome.error, message=message))


def with_latest(texts: list[str], text: str) -> list[str]:
    return [*(each for each in texts if each != text), text][-_MOST_SHOWN:]


def explained(message: str, refusals: Iterable[str]) -> str:
    """A Python tool's own exception may have named the host already, and its port too."""
    lines = [each for each in refusals if each not in message]
    if not lines or "add to the tool: network:" in message:
        return message
    return "\n".join([message.removesuffix(f"\n{GENERAL_ADVICE}"), *lines])
