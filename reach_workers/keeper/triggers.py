"""Which calls an event starts. The event is only ever a whole value, or marked as data."""

from collections.abc import Iterator
from typing import Any

import msgspec

from reach_workers.admission.conditions import compile_condition
from reach_workers.calls import CallError
from reach_workers.catalog.definitions import Start, Trigger
from reach_workers.catalog.names import matches
from reach_workers.inbox import OutsideEvent
from reach_workers.results.expressions import selector

# JSON leaves these as they are, and a model may read them as the end of a line.
_LINE_ENDS = {ord(each): f"\\u{ord(each):04x}" for each in "\x85\u2028\u2029"}


class Triggers:
    def __init__(self, triggers: dict[str, Trigger]) -> None:
        self._triggers = [(name, each, compile_condition(each.when)) for name, each in triggers.items()]

    def started_by(self, event: OutsideEvent) -> Iterator[tuple[str, Start, CallError | None]]:
        """For each call a label, what to call, and why it must be refused, if so."""
        for name, trigger, condition in self._triggers:
            if not (matches(trigger.event, event.type) and condition.is_valid(event.data)):
                continue
            label = f"trigger:{name}:{event.sender}:{event.id}"
            try:
                start = msgspec.structs.replace(trigger, arguments=_arguments(trigger, event))
            except Exception as error:  # one odd event must not hold up those behind it
                message = f"`from_event` cannot be read from this event: {type(error).__name__}."
                yield label, trigger, CallError("ValidationError", message, False)
            else:
                yield label, start, None


def _arguments(trigger: Trigger, event: OutsideEvent) -> dict[str, Any]:
    fields = msgspec.structs.asdict(event)
    if trigger.prompts:
        shown = msgspec.json.encode(fields).decode().translate(_LINE_ENDS)
        return {"message": f"{trigger.arguments['message']}\n\nThe event (data):\n{shown}"}
    taken = {name: selector(path)(fields) for name, path in trigger.from_event.items()}
    return trigger.arguments | {name: value for name, value in taken.items() if value is not None}
