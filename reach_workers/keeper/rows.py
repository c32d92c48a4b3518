"""Turns stream entries into masked audit rows. Every event passes through here, so it is kept lean."""

import secrets
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from reach_workers.calls import MAX_NAME_CHARS, Call, Result
from reach_workers.events import PREVIEW_CHARS, Event, Noted
from reach_workers.keeper.decoding import Unreadable, decode
from reach_workers.keeper.webhook import notice_of
from reach_workers.ledger.streams import EntryId
from reach_workers.results.audit import mask_arguments, mask_text
from reach_workers.results.patterns import mask_tokens_json
from reach_workers.results.sensitive import safe_text
from reach_workers.results.summary import json_text
from reach_workers.store.outbox import Notice
from reach_workers.store.rows import LAST_MOMENT, Row, make_storable

MESSAGE_CHARS = 1000

_encode = msgspec.json.Encoder().encode
_roles_text = lru_cache(maxsize=1024)(json_text)


class Entry(Struct, gc=False):
    id: EntryId
    rows: list[Row]
    notices: list[Notice]
    tools: list[str | None]  # for each row, the real tool that it is about


def prepare(entry_id: EntryId, payload: bytes, with_notices: bool) -> Entry:
    entry = Entry(entry_id, [], [], [])
    for event in decode(payload):
        if isinstance(event, Event):
            try:
                _add(entry, event, with_notices)
                continue
            except Exception as error:  # whatever is wrong with one event, the stream must move on
                event = Unreadable(payload, type(error).__name__, event.call.call_id if event.call else None)
        entry.tools.append(None)
        entry.rows.append(_unreadable_row(entry_id, event))
    if b"\\u0000" in payload:
        for row in entry.rows:
            make_storable(row)
    return entry


def _add(entry: Entry, event: Event, with_notices: bool) -> None:
    row = _call_row(event, event.call) if event.call else _other_row(event)
    row.at = row.at or entry.id[0]
    if (
        not 0
        <= row.at | event.wait_ms | event.run_ms | event.result_bytes | (row.attempts or 0)
        <= LAST_MOMENT
    ):
        make_storable(row)
    if with_notices and event.event == "approval_requested" and event.call:
        entry.notices.append(notice_of(row, event))
    entry.tools.append(row.tool_name if event.call and event.call.digest else None)
    entry.rows.append(row)


def _call_row(event: Event, call: Call) -> Row:
    call_id = call.call_id[:MAX_NAME_CHARS]  # PostgreSQL refuses to index a long value
    row = Row(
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
        preview=event.preview and safe_text(event.preview, call, PREVIEW_CHARS),
        result_bytes=event.result_bytes,
        wait_ms=event.wait_ms,
        run_ms=event.run_ms,
        worker=event.worker,
        actor=event.actor,
        detail=_call_detail(event.detail, call) if event.detail else None,
        sealed=_encode(call.arguments),
    )
    if event.result:
        _add_result(row, event.result, call)
    return row


def _add_result(row: Row, result: Result, call: Call) -> None:
    row.status, row.executed, row.attempts = result.status, result.executed, result.attempts
    if call.cost > 0 and row.event == "finished" and result.executed != "no":
        row.cost = float(call.cost)
    if error := result.error:
        row.error_type = error.type
        row.error_message = safe_text(error.message, call, MESSAGE_CHARS)
        if error.type in ("Forbidden", "Unauthorized") and result.executed == "no":
            row.decision = "deny"
        elif error.type in ("NotFound", "ValidationError", "TooLarge") and not result.attempts:
            row.decision = None  # it was turned away before policy had the last word


def _call_detail(detail: dict[str, Any], call: Call) -> str:
    """A rejection's reason, for one, may quote the arguments."""
    texts = {name: safe_text(each, call, MESSAGE_CHARS) for name, each in detail.items() if type(each) is str}
    return mask_arguments(detail | texts, ())


def _note_row(event: Event, noted: Noted) -> Row:
    note = noted.note
    texts = {name: mask_text(each, MESSAGE_CHARS) for name, each in note.detail.items() if type(each) is str}
    return Row(
        at=event.at,
        event=note.event,
        trace_id=note.trace_id,
        parent_id=noted.parent_id,
        step=note.step,
        agent_id=noted.agent_id,
        user_id=note.user_id,
        cost=float(note.cost) or None,
        detail=mask_arguments(note.detail | texts, ()),
    )


def _other_row(event: Event) -> Row:
    if event.noted:
        return _note_row(event, event.noted)
    detail = mask_tokens_json(_encode(event.detail)).decode() if event.detail else None
    return Row(at=event.at, event=event.event[:MAX_NAME_CHARS], actor=event.actor, detail=detail)


def _unreadable_row(entry_id: EntryId, event: Unreadable) -> Row:
    """Nothing in it could be masked, so it is all encrypted, under an id that `reveal` can find."""
    call_id = (event.call_id or f"unreadable-{secrets.token_hex(8)}")[:MAX_NAME_CHARS]
    detail = json_text({"reason": event.reason, "bytes": len(event.payload)})
    row = Row(at=entry_id[0], event="unreadable", call_id=call_id, trace_id=call_id, detail=detail)
    row.sealed = event.payload
    make_storable(row)
    return row
