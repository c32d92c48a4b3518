import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_workers.catalog.definitions import (
    AgentPolicy,
    AutoApproval,
    Breaker,
    Limits,
    Person,
    Rate,
    SecretSource,
)
from reach_workers.errors import RegistryError
from reach_workers.registry.loading import read_registry
from tests.registry.registries import SHOP, load, one_tool, problems, write
from tests.support.programs import REPOSITORY

CLEAN = """\
tools:
  - name: lights.set
    description: 开关灯
    endpoint: https://home.example/lights
    method: GET
    level: L1
    hidden: false
    keywords: ["on", "404"]
    timeout_seconds: 5
    input_schema:
      state: {type: string, enum: ["on", "no", "1.10", "true", "007"]}
      since: {type: string, default: "2025-01-02"}
      at: {enum: ["12:30", "off"]}
      force: {type: boolean, default: true}
"""
AS_SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "lower case": CLEAN.replace("GET", "get").replace("L1", "l1"),
    "no quotes": CLEAN.replace('"', ""),
    "yes and no": CLEAN.replace("hidden: false", "hidden: no").replace("default: true", "default: yes"),
    "quoted number": CLEAN.replace(": 5", ': "5"'),
    "commas": CLEAN.replace('["on", "404"]', "on, 404"),
    "document markers": f"---\n{CLEAN}---\n",
    "a bare list": CLEAN.removeprefix("tools:\n"),
    "empty values": CLEAN + "    scope:\nagents:\n",
}


@pytest.mark.parametrize("case", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, case):
    assert load(tmp_path / "a", AS_SAVED[case]) == load(tmp_path / "b", CLEAN)


def test_an_empty_output_format_is_refused_as_ambiguous(tmp_path):
    (problem,) = problems(tmp_path, CLEAN + "    output_format: []\n")
    assert "at least one field" in problem


def test_only_registry_files_are_read(tmp_path):
    skipped = dict.fromkeys(
        ["specs/a.yaml", "_a.yaml", ".a.yaml", "_old/a.yaml", ".git/a.yaml", "a.txt"], "{"
    )
    folder = write(
        tmp_path, {"empty.yaml": "", "note.yaml": "# later", "deep/er/a.yml": one_tool(), **skipped}
    )
    (folder / "deep" / "loop").symlink_to(folder)
    assert list(read_registry(folder, {}).parts) == ["deep/er/a.yml"]


def test_a_missing_folder_says_how_to_make_one(tmp_path):
    with pytest.raises(RegistryError, match="reach init"):
        read_registry(tmp_path / "nowhere", {})


def test_all_problems_come_at_once_with_line_and_nearest_key(tmp_path):
    files = {
        "a.yaml": one_tool("timeout: 5", "level: L4", "upstream: shpo", "retry_policy:", "  max_retry: 1"),
        "b.yaml": SHOP + "agent:\n  bot: {}\npeople:\n  dana: {admin: maybe}\n",
    }
    assert problems(tmp_path, files) == [
        "a.yaml:3: unknown key 'timeout'; did you mean 'timeout_seconds'?",
        "a.yaml:4: `level` must be one of L1, L2, L3, not 'L4'",
        "a.yaml:5: unknown upstream 'shpo'; did you mean 'shop'?",
        "a.yaml:7: unknown key 'max_retry'; did you mean 'max_retries'?",
        "b.yaml:3: unknown key 'agent'; did you mean 'agents'?",
        "b.yaml:6: `admin` must be true or false",
    ]


def test_a_faulty_upstream_is_not_blamed_on_its_tools(tmp_path):
    files = {
        "a.yaml": one_tool("upstream: shop", endpoint="/a"),
        "b.yaml": "upstreams:\n  shop:\n    base_url: ${URL}",
    }
    assert problems(tmp_path, files) == [
        "b.yaml:3: the variable URL is not set; set it, or write ${URL:-default}"
    ]


@pytest.mark.parametrize(
    ("files", "places"),
    [
        (one_tool("level: L3", "level: L1"), ["tools.yaml:4", "tools.yaml:3"]),
        (one_tool("input_schema: {}", "parameters: {}"), ["tools.yaml:4", "tools.yaml:3"]),
        (f"{one_tool()}\n{one_tool()}", ["tools.yaml:3", "tools.yaml:1"]),
        ({"a.yaml": one_tool(), "b.yaml": one_tool()}, ["b.yaml:1", "a.yaml:1"]),
        ({"a.yaml": "agents: {bot: {}}", "b.yaml": "agents:\n  bot:"}, ["b.yaml:2", "a.yaml:1"]),
    ],
)
def test_a_duplicate_names_both_places(tmp_path, files, places):
    (problem,) = problems(tmp_path, files)
    assert re.findall(r"\w+\.yaml:\d+", problem) == places


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
UNREADABLE = {
    "aliases that explode": (BOMB, "expand to too much"),
    "aliases that nest": (CHAIN, "levels deep"),
    "an alias of itself": ("tools: &a [*a]", "no finished anchor"),
    "deep nesting": ("[" * 101 + "]" * 101, "levels deep"),
    "endless nesting": ("[" * 100_000, "nest"),
    "too many tools": ("".join(f"- name: t{n}\n" for n in range(10_001)), "at most 10,000 tools"),
    "too many in all": ({f"{n}.yaml": "- {}\n" * 6000 for n in range(2)}, "at most 10,000 tools"),
    "a Python tag": ("tools: !!python/name:os.getcwd", "not supported"),
    "a tab": ("tools:\n\t- name: a", "tools.yaml:2: not valid YAML"),
    "a pasted space": ("people:\xa0\n  dana: {}", "no-break space"),
    "a pasted fence": ("```yaml\npeople: {}\n```", "Markdown fence"),
    "an unquoted star": ("agents:\n  bot: {acts_for: [*]}", "starts with '*'"),
    "another encoding": ("# a\n# 物流".encode("gbk"), "tools.yaml:2: "),
    "prose": ("just words", "a list of tools"),
    "tools as a mapping": ("tools: {a: {}}", "- name:"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_gets_one_clear_problem(tmp_path, case):
    content, words = UNREADABLE[case]
    (problem,) = problems(tmp_path, content)
    assert words in problem


def test_tools_can_share_fields_through_anchors(tmp_path):
    content = (
        "- &base {name: a, endpoint: 'https://a.example', cost: 2, group: g}\n- {<<: *base, name: b, cost: 3}"
    )
    tool = load(tmp_path, content)["b"].operation.tool
    assert (tool.group, tool.cost) == ("g", 3)


def test_variables_expand_once_and_stay_text(tmp_path):
    lines = ["concurrency: ${SLOTS:-3}", "group: ${EMPTY:-main}", "description: ${NOTE} costs $5, $${KEPT}"]
    tool = load(tmp_path, one_tool(*lines), NOTE="a: [${SLOTS}", EMPTY="")["t"].operation.tool
    assert (tool.limits.concurrency, tool.group, tool.description) == (
        3,
        "main",
        "a: [${SLOTS} costs $5, ${KEPT}",
    )


def test_defaults_that_are_never_closed_stay_text_however_many_there_are(tmp_path):
    unclosed = "${A:-" * 200_000  # hours of work, if each is searched for its end
    tool = load(tmp_path, one_tool("description: ${B:-b} $${" + unclosed))["t"].operation.tool
    assert tool.description == "b ${" + unclosed


def test_a_rate_with_a_long_gap_and_no_unit_is_refused(tmp_path):
    gap = " " * 1_000_000  # hours of work, if each way to split it is tried
    (problem,) = problems(tmp_path, one_tool(f"rate_limit: 1/{gap}!"))
    assert "must be a rate" in problem


KEY = "ghp_" + "a1B2" * 9


@pytest.mark.parametrize(
    "content",
    [
        one_tool(f"description: Use {KEY} here"),
        one_tool(f"examples: [{KEY}]"),
        one_tool(f"input_schema: {{a: {{examples: [{KEY}]}}}}"),
        one_tool(f"headers: {{X-Team: {KEY}}}"),
        one_tool("headers: {Authorization: Basic hunter2}"),
        one_tool(f"group: ${{GROUP:-{KEY}}}"),
        one_tool(endpoint=f"https://api.example/{KEY}"),
        one_tool(endpoint="https://api.example/a?api_key=hunter2"),
        one_tool(endpoint="https://me:hunter2@api.example/a"),
        one_tool(endpoint="https://me:${PASSWORD}@api.example/a"),
        one_tool("auth: {type: bearer, credential_env: PASSWORD}", "description: ${PASSWORD}"),
        "secrets: {TOKEN: hunter2}",
    ],
)
def test_a_written_credential_is_refused_and_not_repeated(tmp_path, content):
    (problem,) = problems(tmp_path, content, PASSWORD="hunter2")
    assert re.search("credential|password|secret", problem)
    assert KEY not in problem
    assert "hunter2" not in problem


def test_access_rules_and_secrets_are_read(tmp_path):
    content = """
    upstreams:
      shop: {concurrency: 5, rate_limit: 600, user_rate_limit: [1/s], circuit_breaker: {failures: 2}}
    roles: {support: {scopes: [order.read, "crm.*"]}}
    agents:
      idle:
      bot:
        roles: support
        acts_for: ["*"]
        concurrency: 50
        auto_approve: [crm.note, {tool: refund, when: {why: {max_length: 9}}}]
        dangerous_tools: [purge]
    people: {1001: {roles: [support, finance]}, no: {admin: yes}}
    secrets: {A: {file: keys/a}, B: {vault: "kv/shop#token"}, C: {env: OTHER}}
    """
    registry = read_registry(write(tmp_path, content), {})
    registry.check({})
    access, waivers = registry.access, (AutoApproval(tool="refund", when={"why": {"maxLength": 9}}),)
    assert access.upstreams["shop"].circuit_breaker == Breaker(failures=2)
    assert access.upstreams["shop"].limits == Limits(
        concurrency=5, rate_limit=(Rate(count=600, seconds=60),), user_rate_limit=(Rate(count=1, seconds=1),)
    )
    assert access.roles == {"support": ("order.read", "crm.*")}
    assert access.agents == {
        "idle": AgentPolicy(),
        "bot": AgentPolicy(
            roles=("support",),
            acts_for=("*",),
            limits=Limits(concurrency=50),
            auto_approve=(AutoApproval(tool="crm.note"), *waivers),
            dangerous_tools=("purge",),
        ),
    }
    assert access.people == {"1001": Person(roles=("support", "finance")), "no": Person(admin=True)}
    assert registry.secrets == {
        "A": SecretSource(store="file", reference=str(tmp_path / "keys" / "a")),
        "B": SecretSource(store="vault", reference="kv/shop#token"),
        "C": SecretSource(store="env", reference="OTHER"),
    }


@pytest.mark.parametrize(
    "when", ["", "{}", "{a: 20}", "{a: {}}", "{a: {maximun: 20}}", "{a: {maximum: }}", "{a: {format: email}}"]
)
def test_a_condition_that_would_check_nothing_is_refused(tmp_path, when):
    (problem,) = problems(
        tmp_path, f"agents:\n  bot:\n    auto_approve:\n    - tool: refund\n      when: {when}"
    )
    assert problem.startswith("tools.yaml:5: ")


def test_a_misspelt_role_is_refused(tmp_path):
    content = "roles: {support: {scopes: [a]}}\nagents:\n  bot:\n    roles: [suport]"
    assert problems(tmp_path, content) == ["tools.yaml:4: unknown role 'suport'; did you mean 'support'?"]


@pytest.mark.parametrize("page", ["reference/registry.md", "reference/policy.md"])
def test_the_manuals_examples_make_a_registry(tmp_path, page):
    manual = (REPOSITORY / "docs" / page).read_text()
    files = {
        f"{n}.yaml": block for n, block in enumerate(re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL))
    }
    files |= {name: code for code, name in re.findall(r"```python\n(# (\S+\.py)\n.*?)```", manual, re.DOTALL)}
    parts = read_registry(write(tmp_path, files), {}).parts.values()
    assert [binding for part in parts if not part.probe for binding in part.resolve()]


def manual_documents():
    manuals = "".join(
        (REPOSITORY / "docs" / page).read_text() for page in ("reference/registry.md", "reference/policy.md")
    )
    return [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", manuals, re.DOTALL)]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


WORDS = st.sampled_from(
    [
        "",
        "*",
        "{",
        "a",
        "a.py:b",
        "http://[",
        "object",
        "type",
        "properties",
        "required",
        "enum",
        "$ref",
        "anyOf",
    ]
)
JUNK = st.recursive(
    WORDS | st.sampled_from([None, True, -1, 1.5, 10**30]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data())
def test_any_wrong_value_gives_a_problem_with_its_place_and_never_a_crash(tmp_path_factory, data):
    documents = manual_documents()
    holder, key = data.draw(st.sampled_from(list(slots(documents))))
    holder[key] = data.draw(JUNK)
    files = {"a.yaml": yaml.safe_dump_all(documents), "hr.py": ""}
    try:
        read_registry(write(tmp_path_factory.mktemp("junk"), files), {})
    except RegistryError as error:
        assert error.problems
        assert all(re.match(r"a\.yaml:\d+: ", problem) for problem in error.problems)
