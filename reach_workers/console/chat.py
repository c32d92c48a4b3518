"""Chat with the registry's agents. A message is a call of `agent.<name>`, for the person who is signed in.

A message is stored before its call is made, and a chat takes one message at a time. So no run goes on unseen.
"""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from reach_workers.calls import Call, CallError, Result
from reach_workers.catalog.definitions import MAX_MESSAGE_CHARS, Tool
from reach_workers.console.calls import ActingAs, call_for, make_call, new_form_id, rights_of
from reach_workers.console.cards import Card, cards_of
from reach_workers.console.files import own_files_in
from reach_workers.console.pages import PageRequest, page
from reach_workers.file import Handle
from reach_workers.gateway.http_io import CALL_BYTES, HttpProblem
from reach_workers.ledger.chats import KEPT_SECONDS, chat_key
from reach_workers.ledger.encoding import Owner
from reach_workers.ledger.operations import conversation_of
from reach_workers.store.tables import now_ms

MOST_CHATS = 50  # for each person
MOST_MESSAGES = 100  # in one chat
_TITLE_CHARS = 80
_SUBMITTING_MS = 15_000  # for which a stored message may lack its call
_NO_RECORD = CallError("NotFound", "Nothing is known of this message any more.", False)


class ChatQuery(Struct):
    conversation: Annotated[str, Meta(pattern=r"^\w{1,64}\Z")] | None = None
    latest: bool = False  # only the last message, for the script that follows it


class Message(Struct):
    """A person's message. It is stored again with its result and cards once its run has ended."""

    text: str
    form_id: str
    at: int
    result: Result
    cards: list[Card] = []
    files: list[Handle] = []  # that the answer names


class ChatSummary(Struct):
    agent: str
    conversation: str
    title: str
    at: int  # of the last message
    call_id: str  # likewise


class _Turn(Struct):
    """What the agent remembers of one message."""

    request: str
    answer: str
    call_id: str | None = None  # the first release stored none


class _Chat(NamedTuple):
    tool: Tool
    conversation: str
    key: str
    messages: list[Message]
    turns: list[_Turn]


async def choose(request: PageRequest) -> Response:
    agents = await _agents(request)
    if len(agents) == 1:
        return request.redirect(f"/chat/{next(iter(agents))}")
    return request.render("agents.html", agents=agents, chats=await _listing(request, *agents))


async def show(request: PageRequest) -> Response:
    return await _render(request, await _open(request))


async def send(request: PageRequest) -> Response:
    chat, text = await _open(request), request.form.get("message", "").strip()
    form_id = request.form.get("form_id", "")[:64] or new_form_id()
    if text and not any((each.form_id, each.text) == (form_id, text) for each in chat.messages):
        if problem := _objection(chat, text):
            return await _render(request, chat, 409, problem)
        call = _call(request, chat.tool, chat.conversation, text)
        if not await _store(request, chat, Message(text, form_id, now_ms(), _pending(call))):
            return await send(request)  # another request was faster, and may have been this same form
        await make_call(request, call, 0)
    return request.redirect(f"{address_of(chat.tool.agent or '', chat.conversation)}#latest")


def address_of(agent: str, conversation: str) -> str:
    return f"/chat/{agent}?conversation={conversation}"


async def chats_of(request: PageRequest) -> list[ChatSummary]:
    """The person's chats, the latest first. Those that are too old or too many are dropped here."""
    person, chats = request.identity.person or "", request.services.chats
    found = [msgspec.json.decode(each, type=ChatSummary) for each in await chats.summaries(person)]
    found.sort(key=lambda each: -each.at)
    kept = [each for each in found[:MOST_CHATS] if each.at > now_ms() - KEPT_SECONDS * 1000]
    for each in found[len(kept) :]:
        await chats.forget(person, chat_key(person, each.agent, each.conversation))
    return kept


async def _listing(request: PageRequest, *agents: str) -> list[tuple[ChatSummary, Result | None]]:
    chats = [each for each in await chats_of(request) if each.agent in agents]
    runs = await request.services.session.ledger.look([each.call_id for each in chats])
    return list(zip(chats, runs, strict=True))


async def _agents(request: PageRequest) -> dict[str, Tool]:
    tools = (await request.services.session.admission()).catalog.tools.values()
    rights = await rights_of(request)
    return {tool.agent: tool for tool in tools if tool.agent and rights.may_call(tool)}


async def _open(request: PageRequest) -> _Chat:
    """The chat that the address names, with every message brought up to date."""
    services, agent = request.services, request.http.path_params["agent"]
    if not (tool := (await _agents(request)).get(agent)):
        raise HttpProblem(404, "NotFound", "There is no such agent, or none that you may chat with.")
    conversation = request.query(ChatQuery).conversation or new_form_id()
    key = chat_key(request.identity.person or "", agent, conversation)
    messages = [msgspec.json.decode(each, type=Message) for each in await services.chats.messages(key)]
    stored = await services.session.ledger.turns(conversation_of(_call(request, tool, conversation)) or "")
    turns = [msgspec.json.decode(each, type=_Turn) for each in stored]
    for number, message in enumerate(messages):
        if not message.result.done:
            message.result = await _result(request, message)
            message.cards = await cards_of(request, message.result)
            message.files = await own_files_in(request, str(message.result.data))
            if message.result.done and message.result.error != _NO_RECORD:
                await services.chats.replace(
                    key, number, message.result.call_id, msgspec.json.encode(message)
                )
    return _Chat(tool, conversation, key, messages, turns)


async def _result(request: PageRequest, message: Message) -> Result:
    """Results are kept for minutes. Someone who comes back later gets the chat's own copy."""
    call_id = message.result.call_id
    result = await request.services.session.wait(call_id, Owner(), 0)
    if result.tool_name and not result.data_expired:
        return result
    if answer := await request.services.chats.answer(call_id):
        turn = msgspec.json.decode(answer, type=_Turn)
        return msgspec.structs.replace(message.result, status="success", data={"answer": turn.answer})
    if now_ms() - message.at < _SUBMITTING_MS:
        return message.result
    return msgspec.structs.replace(message.result, status="error", error=_NO_RECORD, executed="unknown")


def _objection(chat: _Chat, text: str) -> str | None:
    last = chat.messages[-1] if chat.messages else None
    if len(text) > MAX_MESSAGE_CHARS:
        return f"This has {len(text):,} characters, and a message may have {MAX_MESSAGE_CHARS:,}."
    if len(chat.messages) >= MOST_MESSAGES:
        return "This chat is full. Start a new one."
    if last and any(card.pending for card in last.cards):
        return "A message cannot decide a call. Press Approve or Reject on the card first."
    if last and not last.result.done:
        return "Wait for the answer to your last message, or start a new chat."
    return None


def _call(request: PageRequest, tool: Tool, conversation: str, text: str = "") -> Call:
    arguments = {"message": text, "conversation_id": f"console-{conversation}"}
    call = call_for(tool, ActingAs(tool.agent or "", request.identity.person), arguments, new_form_id())
    call.author = "user"
    return call


def _pending(call: Call) -> Result:
    return Result(call_id=call.call_id, tool_name=call.tool_name, status="pending")


async def _store(request: PageRequest, chat: _Chat, message: Message) -> bool:
    title = [*chat.messages, message][0].text[:_TITLE_CHARS]
    summary = ChatSummary(chat.tool.agent or "", chat.conversation, title, message.at, message.result.call_id)
    encoded = map(msgspec.json.encode, (message, summary))
    return await request.services.chats.add(
        request.identity.person or "", chat.key, len(chat.messages), summary.call_id, *encoded
    )


async def _render(
    request: PageRequest, chat: _Chat, status: int = 200, problem: str | None = None
) -> Response:
    agent, latest = chat.tool.agent or "", request.query(ChatQuery).latest
    earlier = [] if latest else [each for each in chat.turns if not each.call_id]
    return await request.render_in_thread(
        "chat.html",
        status,
        tool=chat.tool,
        address=address_of(agent, chat.conversation),
        earlier=earlier,
        messages=list(enumerate(chat.messages))[-1 if latest else 0 :],
        forgotten=not chat.turns and any(each.result.status == "success" for each in chat.messages[:-1]),
        chats=[] if chat.messages or earlier else await _listing(request, agent),
        problem=problem,
        draft=request.form.get("message", ""),
        form_id=new_form_id(),
    )


ROUTES = [page("/chat", get=choose), page("/chat/{agent}", form_bytes=CALL_BYTES, get=show, post=send)]
