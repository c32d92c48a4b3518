"""Reach tools for LangChain and LangGraph: `create_agent(model, reach_tools(reach, user="dana"))`."""

from typing import Any

from langchain_core.tools import BaseTool, ToolException
from pydantic import PrivateAttr

from reach_workers.calls import Result
from reach_workers.integrations import Adapter, Function, Toolkit


class ReachTool(BaseTool):
    """The model reads the bounded text; the message's `artifact` is the envelope."""

    # Private, so that the client and its key stay out of traces and checkpoints.
    _toolkit: Toolkit = PrivateAttr()

    def __init__(self, toolkit: Toolkit, function: Function) -> None:
        super().__init__(
            name=function["name"],
            description=function["description"],
            args_schema=function["input_schema"],
            response_format="content_and_artifact",
            handle_tool_error=True,
        )
        self._toolkit = toolkit

    def _run(self, /, **arguments: Any) -> tuple[str, dict[str, Any]]:
        return _output(self._toolkit.call_blocking(self.name, arguments))

    async def _arun(self, /, **arguments: Any) -> tuple[str, dict[str, Any]]:
        return _output(await self._toolkit.call(self.name, arguments))


def _output(result: Result) -> tuple[str, dict[str, Any]]:
    if result.error:
        raise ToolException(result.for_model())
    return result.for_model(), result.to_dict()


reach_tools = Adapter(ReachTool)
