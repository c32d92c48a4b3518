import pytest

from reach_workers.admission import Admission
from reach_workers.calls import Call, CallError
from reach_workers.catalog.definitions import AgentPolicy, Catalog, Source, Tool


@pytest.fixture(scope="session")
def checker():
    """Makes a function that admits arguments against one schema, and gives the call and its error."""

    def make(schema, **fields):
        tool = Tool(name="t", level="L1", scope="t", idempotent=True, input_schema=schema, **fields)
        agents = {"bot": AgentPolicy(scopes=("*",), acts_for=("*",))}
        admission = Admission(Catalog([Source(tools=(tool,), agents=agents)]))

        def admit(arguments, **more):
            call = Call(call_id="c", **{"tool_name": "t", "agent_id": "bot", "arguments": arguments} | more)
            answer = admission.admit(call)
            return call, answer if isinstance(answer, CallError) else None

        return admit

    return make
