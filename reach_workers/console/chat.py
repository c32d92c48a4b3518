"""Chat with the registry's agents. A message is a call of `agent.<name>`, for the person who is signed in."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from reach_workers.agent.runs import ConversationTurn
from reach_workers.catalog.definitions import Tool
from reach_workers.console.calls import ActingAs, call_for, make_call, new_form_id, rights_of
from reach_workers.console.pages import PageRequest, page
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.ledger.operations import conversation_of

LONGEST_MESSAGE = 3000  # characters: at nine bytes each, a form still holds them
_FIRST_LOOK_SECONDS = 0.2


class ChatQuery(Struct):
    conversation: Annotated[str, Meta(pattern=r"^\w{1,64}\Z")] | None = None


async def choose(request: PageRequest) -> Response:
    agents = await _agents(request)
    if len(agents) == 1:
        return request.redirect(f"/chat/{next(iter(agents))}")
    return request.render("agents.html", agents=agents)


async def talk(request: PageRequest) -> Response:
    agent = request.http.path_params["agent"]
    if not (tool := (await _agents(request)).get(agent)):
        raise HttpProblem(404, "NotFound", "There is no such agent, or none that you may chat with.")
    conversation = request.query(ChatQuery).conversation or new_form_id()
    message = request.form.get("message", "").strip()
    arguments = {"message": message, "conversation_id": f"console-{conversation}"}
    call = call_for(request, tool, ActingAs(agent, request.identity.person), arguments)
    turns = await request.services.session.ledger.turns(conversation_of(call) or "")
    return await request.render_in_thread(
        "chat.html",
        tool=tool,
        conversation=conversation,
        history=[msgspec.json.decode(each, type=ConversationTurn) for each in turns],
        message=message,
        call_view=await make_call(request, call, _FIRST_LOOK_SECONDS) if message else None,
        form_id=new_form_id(),
        longest=LONGEST_MESSAGE,
    )


async def _agents(request: PageRequest) -> dict[str, Tool]:
    tools = (await request.services.session.admission()).catalog.tools.values()
    rights = await rights_of(request)
    return {tool.agent: tool for tool in tools if tool.agent and rights.may_call(tool)}


ROUTES = [page("/chat", get=choose), page("/chat/{agent}", get=talk, post=talk)]
