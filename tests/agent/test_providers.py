"""Each provider's path, through its real SDK, against a stand-in that keeps to its rules."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from reach_workers import Agent, ReachError
from reach_workers.catalog.definitions import PROVIDERS
from reach_workers.errors import install_command
from reach_workers.registry.loading import read_registry
from reach_workers.testing.model import Failure, ScriptedReply, use
from tests.agent import providers
from tests.agent.world import MODEL_KEY
from tests.sandbox.upstream import closed_address
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.manual import examples

# `ScriptedModel` itself keeps the rules of the providers without a stand-in.
MODELS = {
    "openai": ("openai:gpt-6-sol", providers.OpenAI),
    "compatible": ("openai:local", None),
    "anthropic": ("anthropic:claude-opus-5-5", None),
    "gemini": ("gemini:gemini-3-pro-preview", None),
    "bedrock": ("bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0", None),
    "mistral": ("mistral:magistral-medium-latest", providers.Mistral),
    "openrouter": ("openrouter:google/gemini-3-pro-preview", providers.OpenRouter),
    "deepseek": ("deepseek:deepseek-reasoner", providers.DeepSeek),
    "ollama": ("ollama:qwen3", providers.Ollama),
}
each_provider = pytest.mark.parametrize("provider", MODELS)

KEY_VARIABLES = [each.key_variable for each in PROVIDERS.values() if each.key_variable]
SEND = use("messages.send", tag="a")
JOB = (
    ScriptedReply("Looking.", [use("orders.get", tag="a")], thinking="First the order."),
    ScriptedReply("", [use("orders.refund", tag="a", amount=50)], thinking="Now the refund."),
    ScriptedReply("It is refunded.", thinking="All done."),
)
TOOLS = '''
from reach_workers import tool

@tool(name="orders.get", level="L1")
async def get(tag: str) -> str:
    """Look up an order."""
    return "broken"

@tool(name="orders.refund", level="L2")
async def refund(tag: str, amount: float) -> str:
    """Refund an order."""
    return f"paid {amount:g}"
'''


@pytest.fixture
def serve(model):
    """Gives the server for a provider: its stand-in, or the scripted model itself."""
    with ExitStack() as stack:

        def start(provider):
            if not (stand_in := MODELS[provider][1]):
                return model
            stack.callback((server := stand_in(model)).close)
            return server

        yield start


def agent_at(world, server, provider, **options):
    return Agent(world.fleet.client(), MODELS[provider][0], base_url=server.url, api_key=MODEL_KEY, **options)


def test_every_provider_runs_a_job_with_an_approval_in_its_sandbox(tmp_path, model, serve, subtests):
    servers = {name: serve(name) for name in MODELS}
    common = {"credential_env": "MODEL_KEY", "scopes": ["orders.*"], "acts_for": ["dana"]}
    agents = {
        name: {"model": MODELS[name][0], "base_url": each.url, **common} for name, each in servers.items()
    }
    access = json.dumps({"agents": agents, "people": {"dana": {"scopes": ["*"]}}})
    env = {"MODEL_KEY": MODEL_KEY, "REACH_EMBEDDINGS": "off"}
    with Fleet(tmp_path, {"tools.py": TOOLS, "access.yaml": access}, env) as fleet:
        fleet.worker()
        dana = Gateway(fleet).client(person="dana")
        for name, server in servers.items():
            with subtests.test(name):
                model.play(*JOB)
                paused = fleet.client(name).call(f"agent.{name}", {"message": "Refund it."}, user="dana")
                assert paused.status == "need_approval", paused
                dana.approve(paused.approval_url.rpartition("/")[2])
                result = fleet.client(name).wait(paused.call_id, 60)
                assert result.data == {"answer": "It is refunded.", "steps": 3, "tokens": 360, "cost": 0}, (
                    result
                )
                assert model.asked[-1].results == ["broken", "paid 50"]
                assert {each.key for each in model.asked} == {MODEL_KEY}
                assert not getattr(server, "refusals", None)


@each_provider
def test_a_long_run_keeps_to_the_providers_rules(world, model, serve, provider):
    """The tools on offer change, a call fails, and a reminder follows the results."""
    calls = [use("reach.search_tools", query="rain"), use("no.such tool"), use("orders.get", tag="a"), SEND]
    model.play(*(ScriptedReply("Next.", [each], thinking="Hm.") for each in calls), "Done.")
    run = agent_at(world, serve(provider), provider).run("Refund my order")
    assert (run.error, run.answer, world.paths()) == (None, "Done.", ["/order", "/message"])
    assert "Use the tools" in model.asked[-1].system and "orders__refund" in model.asked[-1].tools


@each_provider
def test_no_call_is_made_from_a_reply_that_is_cut_off_or_breaks(world, model, serve, provider):
    model.play(ScriptedReply(calls=[SEND], cut_off=True), ScriptedReply("So far", [SEND], broken=True))
    agent = agent_at(world, serve(provider), provider)
    assert agent.run("Send it.").stopped_by == "max_output_tokens"
    assert "failed" in agent.run("Send it.").error
    assert (len(model.asked), world.paths()) == (2, [])


@each_provider
def test_no_call_is_made_from_a_reply_that_is_filtered_or_ends_oddly(world, model, serve, provider):
    own = {
        "anthropic": ["refusal", "pause_turn"],
        "gemini": ["SAFETY", "MALFORMED_FUNCTION_CALL"],
        "bedrock": ["guardrail_intervened", "malformed_tool_use"],
    }
    agent = agent_at(world, serve(provider), provider)
    for ending in [*own.get(provider, ["content_filter", "error"]), "newly_invented"]:
        model.play(*[ScriptedReply("So far", [SEND], ending=ending)] * 3)
        assert (agent.run("Send it.").status, world.paths()) == ("error", []), ending


@each_provider
def test_cached_tokens_are_counted_once(world, model, serve, provider):
    server = serve(provider)
    for prices, cost in (({}, 0.0022), ({"cache_read_price": 0.5}, 0.001)):
        model.play(ScriptedReply("Hello.", tokens=(1000, 20), cached=800))
        run = agent_at(world, server, provider, input_price=2, output_price=10, **prices).run("Hello")
        assert (run.input_tokens, run.output_tokens, run.cost) == (1000, 20, pytest.approx(cost))


@pytest.mark.parametrize(
    ("options", "price"),
    [
        ({}, 2.5),
        ({"model_settings": {"cache": "1h"}}, 4),
        ({"model_settings": {"anthropic_cache": "1h"}}, 4),
        ({"model_settings": {"cache": {"retention": "12h"}}}, 5),
        ({"cache_write_price": 2}, 2),
    ],
)
def test_writing_to_the_cache_costs_a_premium(world, model, serve, options, price):
    model.play(ScriptedReply("Hello.", tokens=(1000, 20), into_cache=800))
    run = agent_at(world, serve("anthropic"), "anthropic", input_price=2, **options).run("Hello")
    assert run.cost == pytest.approx((200 * 2 + 800 * price) / 1e6)


@each_provider
def test_a_conversation_goes_on_with_every_provider(world, model, serve, provider):
    model.play(ScriptedReply("Which order?", thinking="No id."), "It has shipped.")
    agent = agent_at(world, serve(provider), provider)
    run = agent.run("Order a.", after=agent.run("Where is my order?"))
    assert (run.error, run.answer) == (None, "It has shipped.")


@each_provider
def test_no_key_from_the_environment_goes_to_a_base_url(world, model, serve, provider, monkeypatch):
    for name in ("GOOGLE_API_KEY", "OLLAMA_API_KEY", "ANTHROPIC_AUTH_TOKEN", *KEY_VARIABLES):
        monkeypatch.setenv(name, MODEL_KEY)
    model.play("Hello.")
    run = Agent(world.fleet.client(), MODELS[provider][0], base_url=serve(provider).url).run("Hello")
    assert (run.answer, model.asked[0].key) == ("Hello.", "none")


@each_provider
def test_a_refusal_is_the_models_error_without_its_key(world, model, serve, provider):
    model.play(Failure(401, f"Wrong key {MODEL_KEY}."))
    run = agent_at(world, serve(provider), provider).run("Hello")
    assert "Wrong key" in run.error and MODEL_KEY not in run.checkpoint


async def test_a_server_that_is_away_is_the_models_error_with_every_sdk(world):
    reserved, address = closed_address()
    with reserved:
        async with world.fleet.async_client() as reach:
            agents = [Agent(reach, name, base_url=f"http://{address}") for name, _ in MODELS.values()]
            runs = await asyncio.gather(*(each.run("Hello") for each in agents))
    assert [run.error.partition(". ")[0] for run in runs] == [
        f"The model {name} failed" for name, _ in MODELS.values()
    ]


@each_provider
def test_json_mode_works_with_every_provider(world, model, serve, provider):
    call = {"calls": [{"tool": "orders__get", "arguments": {"tag": "a"}}], "answer": ""}
    model.play(json.dumps(call), '{"calls": [], "answer": "Shipped."}')
    server = serve(provider)
    run = agent_at(world, server, provider, json_mode=True).run("Where is order a?")
    assert (run.error, run.answer, world.paths()) == (None, "Shipped.", ["/order"])
    # Nothing but its refusal shows that OpenAI is behind this address.
    assert len(getattr(server, "refusals", ())) == (provider == "openai")


def test_json_mode_asks_a_proxy_for_chat_completions_whatever_the_model(world, model):
    model.play('{"calls": [], "answer": "Hello."}')
    assert agent_at(world, model, "openai", json_mode=True).run("Hello").answer == "Hello."
    assert model.asked[0].provider == "openai"


def test_a_server_named_in_the_environment_is_asked_for_chat_completions(world, model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    model.play("Hello.")
    assert Agent(world.fleet.client(), "openai:gpt-4o", api_key=MODEL_KEY).run("Hello").answer == "Hello."
    assert model.asked[0].provider == "openai"


def test_openrouter_does_not_hide_that_a_reply_was_cut_off(world, model, serve):
    model.play(ScriptedReply(calls=[SEND], ending="max_tokens"))
    run = agent_at(world, serve("openrouter"), "openrouter").run("Send it.")
    assert (run.stopped_by, world.paths()) == ("max_output_tokens", [])


def test_a_compatible_server_without_schemas_is_asked_for_plain_json(world, model, serve):
    model.play('{"calls": [], "answer": "Hello."}')
    server = serve("deepseek")
    assert agent_at(world, server, "compatible", json_mode=True).run("Hello").answer == "Hello."
    assert [each["response_format"]["type"] for each in server.bodies] == ["json_schema", "json_object"]


def test_a_compatible_server_may_send_its_content_as_a_list(world, model, serve):
    model.play(ScriptedReply("Hello, there.", thinking="A greeting."))
    assert agent_at(world, serve("mistral"), "compatible").run("Hello").answer == "Hello, there."


def test_a_compatible_server_may_refuse_a_reminder_right_after_a_result(world, model, serve):
    model.play(*(use("orders.get", tag=each) for each in "abcd"), "Done.")
    server = serve("mistral")
    run = agent_at(world, server, "compatible").run("Look up four orders.")
    assert (run.error, run.answer, len(server.refusals)) == (None, "Done.", 1)


@pytest.mark.parametrize(("provider", "mark"), [("anthropic", "cache_control"), ("bedrock", "cachePoint")])
def test_prompts_are_cached_unless_that_is_turned_off(world, model, provider, mark):
    model.play("Hello.", "Hello.")
    for settings in ({}, {"cache": False}):
        agent_at(world, model, provider, model_settings=settings).run("Hello")
    assert [mark in json.dumps(each.body) for each in model.asked] == [True, False]


@pytest.mark.parametrize(
    ("provider", "sent"),
    [
        ("openai", '"effort": "high"'),
        ("compatible", '"reasoning_effort": "high"'),
        ("anthropic", '"effort": "high"'),
        ("gemini", '"HIGH"'),
    ],
)
def test_reasoning_effort_reaches_the_provider(world, model, provider, sent):
    model.play("Hello.")
    agent_at(world, model, provider, model_settings={"thinking": "high"}).run("Hello")
    assert sent in json.dumps(model.asked[0].body)


def test_openai_is_told_not_to_keep_the_conversation(world, model):
    model.play("Hello.")
    agent_at(world, model, "openai").run("Hello")
    assert model.asked[0].body["store"] is False


def test_ollama_never_cuts_a_prompt_unnoticed(world, model, serve):
    model.play(SEND, "Read.")
    server, long = serve("ollama"), "Send it. " * 2000
    assert agent_at(world, server, "ollama").run(long).stopped_by == "context_tokens"
    larger = agent_at(world, server, "ollama", context_tokens=32_000)
    assert "OLLAMA_CONTEXT_LENGTH=32000" in larger.run(long).error and world.paths() == []
    server.context_length = 32_000
    assert larger.run(long).answer == "Read."


def test_a_fault_outside_the_model_is_not_reported_as_the_models(world, model):
    model.play("Hello.")
    with pytest.raises(TypeError):
        agent_at(world, model, "compatible", model_settings={"extra_body": {"odd": object()}}).run("Hello")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model_settings": {"temprature": 0}}, "Did you mean `temperature`"),
        ({"model_settings": {"reasoning_effort": "high"}}, "Did you mean `thinking`"),
        ({"model_settings": {"thinking": "hard"}}, "'low', 'medium'"),
        ({"model_settings": {"max_tokens": 9}}, "max_output_tokens"),
        ({"model": "bedrock:any"}, "AWS_REGION"),
        ({"model": "gemini:any"}, "GEMINI_API_KEY"),
    ],
)
def test_a_wrong_model_or_setting_is_named(world, model, monkeypatch, options, complaint):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION", "GEMINI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ReachError, match=complaint):
        Agent(
            world.fleet.client(),
            **options if "model" in options else {"model": "openai:any", "base_url": model.url, **options},
        )


@pytest.mark.parametrize(
    ("prefix", "secrets", "host"),
    [
        ("gemini", ("GEMINI_API_KEY",), "generativelanguage.googleapis.com:443"),
        ("bedrock", ("AWS_BEARER_TOKEN_BEDROCK",), "bedrock-runtime.eu-west-1.amazonaws.com:443"),
        ("mistral", ("MISTRAL_API_KEY",), "api.mistral.ai:443"),
        ("openrouter", ("OPENROUTER_API_KEY",), "openrouter.ai:443"),
        ("deepseek", ("DEEPSEEK_API_KEY",), "api.deepseek.com:443"),
        ("ollama", (), "localhost:11434"),
    ],
)
def test_a_sandbox_has_only_its_providers_key_and_host(tmp_path, prefix, secrets, host):
    (tmp_path / "agents.yaml").write_text(f"agents: {{helper: {{model: '{prefix}:any'}}}}")
    (binding,) = read_registry(tmp_path, {"AWS_REGION": "eu-west-1"}).parts["agent:helper"].resolve()
    assert (binding.sandbox.secrets, binding.sandbox.network) == (secrets, (host,))


@pytest.mark.parametrize(
    ("options", "reply"),
    [("", 1024), ("context_tokens: 8000", 2000), ("context_tokens: 8000, max_output_tokens: 99", 99)],
)
def test_a_reply_from_ollama_fits_its_context(tmp_path, options, reply):
    (tmp_path / "agents.yaml").write_text(f"agents: {{helper: {{model: 'ollama:any', {options}}}}}")
    (binding,) = read_registry(tmp_path, {}).parts["agent:helper"].resolve()
    assert binding.sandbox.config["brief"]["max_output_tokens"] == reply


def test_the_manuals_example_passes_its_settings_on(tmp_path):
    (tmp_path / "agents.yaml").write_text(examples("how-to/models.md", "yaml")[0])
    (binding,) = read_registry(tmp_path, {}).parts["agent:support"].resolve()
    assert binding.sandbox.config["brief"]["model_settings"] == {"thinking": "high"}


def test_pydantic_ai_is_loaded_only_where_an_agent_runs():
    modules = "reach_workers.agent.local, reach_workers.worker.runs, reach_workers.connectors.agent.config"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'pydantic_ai' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    ("prefix", "package"),
    [
        ("openai", "pydantic_ai"),
        ("anthropic", "anthropic"),
        ("gemini", "google.genai"),
        ("bedrock", "botocore"),
        ("mistral", "mistralai"),
    ],
)
def test_a_missing_package_is_named_with_its_extra(prefix, package):
    program = f"import sys; sys.modules[{package!r}] = None; from reach_workers import Agent"
    program += f"; Agent(None, '{prefix}:any', base_url='http://127.0.0.1')"
    complaint = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert f"needs a package ({package}" in complaint.stderr
    assert complaint.stderr.strip().endswith(install_command(prefix))
