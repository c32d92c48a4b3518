"""Chat with the registry's agents. A message is a call of `agent.<name>`, for the person who is signed in."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from reach_workers.agent.runs import ConversationTurn
from reach_workers.catalog.definitions import Tool
from reach_workers.console import own_calls
from reach_workers.console.layout import Visit, page
from reach_workers.console.rights import Guise
from reach_workers.gateway.problems import Problem
from reach_workers.ledger.operations import conversation_of

LONGEST_MESSAGE = 3000  # characters: at nine bytes each, a form still holds them
_FIRST_LOOK_SECONDS = 0.2


class ChatQuery(Struct):
    conversation: Annotated[str, Meta(pattern=r"^\w{1,64}\Z")] | None = None


async def choose(visit: Visit) -> Response:
    agents = await _agents(visit)
    if len(agents) == 1:
        return visit.redirect(f"/chat/{next(iter(agents))}")
    return visit.render("agents.html", agents=agents)


async def talk(visit: Visit) -> Response:
    agent = visit.request.path_params["agent"]
    if not (tool := (await _agents(visit)).get(agent)):
        raise Problem(404, "NotFound", "There is no such agent, or none that you may chat with.")
    conversation = visit.query(ChatQuery).conversation or own_calls.new_form_id()
    message = visit.form.get("message", "").strip()
    arguments = {"message": message, "conversation_id": f"console-{conversation}"}
    call = own_calls.call_for(visit, tool, Guise(agent, visit.identity.person), arguments)
    turns = await visit.services.session.ledger.turns(conversation_of(call) or "")
    return await visit.render_aside(
        "chat.html",
        tool=tool,
        conversation=conversation,
        history=[msgspec.json.decode(each, type=ConversationTurn) for each in turns],
        message=message,
        standing=await own_calls.make(visit, call, _FIRST_LOOK_SECONDS) if message else None,
        form_id=own_calls.new_form_id(),
        longest=LONGEST_MESSAGE,
    )


async def _agents(visit: Visit) -> dict[str, Tool]:
    tools = (await visit.services.session.admission()).catalog.tools.values()
    rights = await own_calls.rights_of(visit)
    return {tool.agent: tool for tool in tools if tool.agent and rights.may_call(tool)}


ROUTES = [page("/chat", get=choose), page("/chat/{agent}", get=talk, post=talk)]
