"""Reach tools for the OpenAI Agents SDK: `Agent(name=..., tools=reach_tools(reach, user="dana"))`."""

from agents import FunctionTool

from reach_workers.integrations import Adapter, Function, Toolkit


def _function_tool(toolkit: Toolkit, function: Function) -> FunctionTool:
    async def invoke(_context: object, arguments: str) -> str:
        return (await toolkit.call(function["name"], arguments or {})).for_model()

    return FunctionTool(
        name=function["name"],
        description=function["description"],
        params_json_schema=function["input_schema"],
        on_invoke_tool=invoke,
        strict_json_schema=False,  # a strict schema makes the model fill every optional argument
    )


reach_tools = Adapter(_function_tool)
