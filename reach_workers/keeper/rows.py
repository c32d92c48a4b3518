"""Decodes the entries of the event stream, and turns their events into masked audit rows."""

import re
import secrets
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from reach_workers.calls import MAX_NAME_CHARS, Call, Result
from reach_workers.catalog.definitions import AGENT_PREFIX
from reach_workers.events import PREVIEW_CHARS, Event, Noted
from reach_workers.keeper.webhook import approval_message
from reach_workers.ledger.streams import EntryId
from reach_workers.logs import log_bug
from reach_workers.results.audit import mask_arguments, mask_personal, mask_text, safe_reasons, safe_text
from reach_workers.results.masking import MASK, mask_tokens_json
from reach_workers.results.summary import json_text
from reach_workers.store.causes import upstream_detail
from reach_workers.store.outbox import WebhookMessage
from reach_workers.store.tables import LAST_MOMENT, AuditRow, make_storable

MESSAGE_CHARS = 1000
UNKNOWN_TOOL = "(unknown)"  # stands for a made-up name in metrics and spans; no tool can have this one

_entry = msgspec.json.Decoder(list[Event]).decode
_event = msgspec.json.Decoder(Event).decode
# An escaped backslash and a whole surrogate pair are matched only to be stepped over.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_STRUCTURE = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?|[\[\]{},]', re.DOTALL)
_NESTING = {b"[": 1, b"{": 1, b"]": -1, b"}": -1}

_encode = msgspec.json.Encoder().encode
_roles_text = lru_cache(maxsize=1024)(json_text)


class UnreadableEvent(NamedTuple):
    payload: bytes
    reason: str
    call_id: str | None = None


def decode_entry(payload: bytes) -> Sequence[Event | UnreadableEvent]:
    """The events of one stream entry. A bad one is set apart, so that the others are not lost with it."""
    try:
        return _entry(payload)
    except (ValueError, RecursionError):
        return [_decode_one(item) for item in _items(payload)]


def _items(payload: bytes) -> Iterator[bytes]:
    """Splits an array at its own commas, however deep or malformed an item is."""
    inner = payload[1:-1] if payload.startswith(b"[") and payload.endswith(b"]") else payload
    depth = start = 0
    for token in _STRUCTURE.finditer(inner):
        depth += _NESTING.get(token[0], 0)
        if depth == 0 and token[0] == b",":
            yield inner[start : token.start()]
            start = token.end()
    yield inner[start:]


def _decode_one(item: bytes) -> Event | UnreadableEvent:
    try:
        return _event(_repaired(item))
    except (ValueError, RecursionError) as error:
        # Only the place of the fault is kept: the rest of the message may quote a value.
        place = re.search(r"(?<=`)\$[\w.\[\]]*(?=`$)|byte \d+(?=\)$)", str(error))
        call_id = re.search(rb'"call_id": ?"([\w-]{1,64})"', item)
        reason = type(error).__name__ + (f" at {place[0]}" if place else "")
        return UnreadableEvent(item, reason, call_id[1].decode() if call_id else None)


def _repaired(item: bytes) -> bytes:
    """Half a surrogate pair is spelled out as text, and bytes that are not UTF-8 are replaced."""
    text = item.decode(errors="replace").encode()
    return _ESCAPE.sub(lambda found: b"\\" + found[0] if found[1] else found[0], text)


class PreparedEntry(Struct, gc=False):
    id: EntryId
    rows: list[AuditRow]
    webhooks: list[WebhookMessage]
    tools: list[str | None]  # for each row, the real tool that it is about
    logs: tuple[tuple[AuditRow, str], ...] = ()


def prepare(entry_id: EntryId, payload: bytes, with_webhooks: bool) -> PreparedEntry:
    entry = PreparedEntry(entry_id, [], [], [])
    for event in decode_entry(payload):
        if isinstance(event, Event):
            try:
                _add(entry, event, with_webhooks)
                continue
            except Exception as error:  # noqa: BLE001 - whatever is wrong with one event, the stream must move on
                log_bug("An event could not be masked, so it is stored encrypted.", hide_text=True)
                event = UnreadableEvent(
                    payload, type(error).__name__, event.call.call_id if event.call else None
                )
        entry.tools.append(None)
        entry.rows.append(_unreadable_row(entry_id, event))
    if b"\\u0000" in payload:
        for row in entry.rows:
            make_storable(row)
    return entry


def _add(entry: PreparedEntry, event: Event, with_webhooks: bool) -> None:
    row = _call_row(event, event.call) if event.call else _other_row(event)
    row.at = row.at or entry.id[0]
    # One test for all the numbers, since every event passes here.
    if (
        not 0
        <= row.at | event.wait_ms | event.run_ms | event.result_bytes | (row.attempts or 0)
        <= LAST_MOMENT
    ):
        make_storable(row)
    if with_webhooks and event.event == "approval_requested" and event.call:
        entry.webhooks.append(approval_message(row, event))
    if event.log:
        entry.logs += ((row, mask_personal(event.log)),)
    entry.tools.append(row.tool_name if event.call and event.call.digest else None)
    entry.rows.append(row)


def _call_row(event: Event, call: Call) -> AuditRow:
    call_id = call.call_id[:MAX_NAME_CHARS]  # PostgreSQL refuses to index a long value
    row = AuditRow(
        at=event.at,
        event=event.event[:MAX_NAME_CHARS],
        call_id=call_id,
        trace_id=call.trace_id or call_id,
        parent_id=call.parent_id,
        req_id=call.req_id,
        step=call.step,
        agent_id=call.agent_id,
        user_id=call.user_id,
        roles=_roles_text(call.roles) if call.roles else None,
        tool_name=call.tool_name if call.digest else mask_text(call.tool_name, MAX_NAME_CHARS),
        decision="approval" if call.approval else "allow" if call.rule else None,
        rule=call.rule or None,
        arguments=mask_arguments(call.arguments, call.sensitive),
        preview=event.preview and _preview(event.preview, call),
        result_bytes=event.result_bytes,
        wait_ms=event.wait_ms,
        run_ms=event.run_ms,
        worker=event.worker,
        actor=event.actor,
        detail=_call_detail(event.detail, call) if event.detail else None,
        sealed=None if call.guard else _encode(call.arguments),  # a guard is given what must not be kept
        team=call.team or None,
        caller_team=call.caller_team or None,
        tool_version=call.digest[:MAX_NAME_CHARS] or None,
    )
    if call.reasons and event.event == "approval_requested":
        row.detail = json_text({"reasons": safe_reasons(call)})
    if event.result:
        _add_result(row, event.result, call)
    return row


def _preview(text: str, call: Call) -> str:
    # An agent's answer may repeat a sensitive argument of its own calls. `run_ended` has it without those.
    withheld = call.sensitive and call.tool_name.startswith(AGENT_PREFIX)
    return MASK if withheld else safe_text(text, call, PREVIEW_CHARS)


def _add_result(row: AuditRow, result: Result, call: Call) -> None:
    row.status, row.executed, row.attempts = result.status, result.executed, result.attempts
    if call.cost > 0 and row.event == "finished" and result.executed != "no":
        row.cost = float(call.cost)
    if error := result.error:
        row.error_type = error.type
        row.error_message = safe_text(error.message, call, MESSAGE_CHARS)
        if error.upstream_status and not row.detail:
            row.detail = upstream_detail(error.upstream_status)
        if error.type in ("Forbidden", "Unauthorized", "OverBudget") and result.executed == "no":
            row.decision = "deny"
        elif error.type in ("NotFound", "ValidationError", "TooLarge") and not result.attempts:
            row.decision = None  # it was turned away before policy had the last word


def _call_detail(detail: dict[str, Any], call: Call) -> str:
    """A rejection's reason, for one, may quote the arguments."""
    texts = {name: safe_text(each, call, MESSAGE_CHARS) for name, each in detail.items() if type(each) is str}
    return mask_arguments(detail | texts, ())


def _note_row(event: Event, noted: Noted) -> AuditRow:
    note = noted.note
    texts = {name: mask_text(each, MESSAGE_CHARS) for name, each in note.detail.items() if type(each) is str}
    return AuditRow(
        at=event.at,
        event=note.event,
        trace_id=note.trace_id,
        parent_id=noted.parent_id,
        step=note.step,
        agent_id=noted.agent_id,
        user_id=note.user_id,
        cost=float(note.cost) or None,
        team=event.team or None,
        caller_team=event.team or None,
        detail=mask_arguments(note.detail | texts, ()),
    )


def _other_row(event: Event) -> AuditRow:
    if event.noted:
        return _note_row(event, event.noted)
    detail = mask_tokens_json(_encode(event.detail)).decode() if event.detail else None
    row = AuditRow(at=event.at, event=event.event[:MAX_NAME_CHARS], actor=event.actor, detail=detail)
    row.team = event.team or None
    if event.event == "limits_changed" and event.detail:
        row.tool_name = event.detail.get("tool")
    if event.event in ("file_uploaded", "file_downloaded") and event.detail:
        file = dict(event.detail, name=mask_text(event.detail["name"], MESSAGE_CHARS))
        row.agent_id, row.user_id, row.caller_team = file.pop("agent_id"), file.pop("user_id"), row.team
        row.detail = json_text(file)
    return row


def _unreadable_row(entry_id: EntryId, event: UnreadableEvent) -> AuditRow:
    """Nothing in it could be masked, so it is all encrypted, under an id that `reveal` can find."""
    call_id = (event.call_id or f"unreadable-{secrets.token_hex(8)}")[:MAX_NAME_CHARS]
    detail = json_text({"reason": event.reason, "bytes": len(event.payload)})
    row = AuditRow(at=entry_id[0], event="unreadable", call_id=call_id, trace_id=call_id, detail=detail)
    row.sealed = event.payload
    make_storable(row)
    return row
