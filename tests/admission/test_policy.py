import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_workers.admission import Admission
from reach_workers.calls import MAX_CALL_DEPTH, Call, CallError
from reach_workers.catalog.definitions import AgentPolicy, AutoApproval, Catalog, Person, Source, Tool


def tool(name, level="L1", **fields):
    return Tool(name=name, level=level, **{"scope": name, "input_schema": {}, "digest": f"#{name}"} | fields)


AMOUNT = {"properties": {"amount": {"type": ["number", "null"]}}}
TOOLS = (
    tool("orders.get", cost=0.5, sensitive=("pin",)),
    tool("orders.refund", "L2", input_schema=AMOUNT),
    tool("orders.credit", "L2"),
    tool("orders.delete", "L3", calls=("orders.*", "vault.*")),
    tool("orders.purge", "L3"),
    tool("orders.note", "L2"),
    tool("orders.payout", "L2", approvers=("finance",), calls=("orders.*",)),
    tool("orders.audit", allowed_roles=("finance",)),
    tool("orders.mine", input_schema={"properties": {}}, bind={"owner": "user_id", "by": "agent_id"}),
    tool("orders.close", "L2", calls=("orders.*", "vault.read", "hr.salary")),
    tool("vault.read", hidden=True, scope="orders.vault"),
    tool("vault.write", hidden=True),
    tool("hr.salary", input_schema={"properties": {"employee": {}}, "required": ["employee"]}),
    tool("reach.wait_result"),
)
RULES = Source(
    tools=TOOLS,
    roles={"support": ("orders.*",), "reader": ("orders.get",)},
    agents={
        "bot": AgentPolicy(
            roles=("support",),
            acts_for=("dana", "rita", "root", "fay", "guest-*"),
            auto_approve=(
                AutoApproval(tool="orders.note"),
                AutoApproval(tool="orders.delete"),
                AutoApproval(tool="orders.refund", when={"amount": {"maximum": 20}}),
                AutoApproval(tool="orders.credit", when={"to": {"properties": {"amount": {"maximum": 20}}}}),
            ),
            dangerous_tools=("orders.delete",),
        ),
        "bare": AgentPolicy(),
        "ledger-bot": AgentPolicy(roles=("finance",), scopes=("orders.audit",), acts_for=("*",)),
    },
    people={
        "dana": Person(roles=("support",)),
        "rita": Person(roles=("reader",)),
        "fay": Person(roles=("finance",), scopes=("orders.*",)),
        "root": Person(admin=True, scopes=("*",)),
        "ruth": Person(admin=True),
    },
)
ADMISSION = Admission(Catalog([RULES]))


def admit(name, arguments=None, agent="bot", user=None, **more):
    call = Call(call_id="c", tool_name=name, arguments=arguments, agent_id=agent, user_id=user, **more)
    return call, ADMISSION.admit(call)


def decision(*args, **more):
    call, answer = admit(*args, **more)
    assert call.rule
    return answer.type if isinstance(answer, CallError) else call.approval or "runs"


@pytest.mark.parametrize(
    ("name", "caller", "expected"),
    [
        ("orders.get", {}, "runs"),
        ("orders.get", {"agent": None}, "Unauthorized"),
        ("orders.get", {"agent": "stranger"}, "Unauthorized"),
        ("no.such", {"agent": "stranger"}, "Unauthorized"),
        ("orders.get", {"agent": "bare"}, "Forbidden"),
        ("reach.wait_result", {"agent": "bare"}, "runs"),
        ("reach.wait_result", {"user": "rita"}, "runs"),
        ("reach.wait_result", {"agent": "bare", "user": "dana"}, "Forbidden"),
        ("reach.invented", {}, "NotFound"),
        ("orders.get", {"user": "mallory"}, "Forbidden"),
        ("orders.get", {"user": "dana\n"}, "Forbidden"),
        ("orders.get", {"user": "guest-7"}, "runs"),
        ("orders.get", {"user": "rita"}, "runs"),
        ("orders.note", {"user": "rita"}, "Forbidden"),
        ("orders.note", {"user": "rita", "token_roles": ("support",)}, "runs"),
        ("orders.note", {"user": "guest-7", "token_roles": ("reader",)}, "Forbidden"),
        ("hr.salary", {"user": "root"}, "Forbidden"),
        ("orders.audit", {"user": "fay"}, "runs"),
        ("orders.audit", {"user": "dana"}, "Forbidden"),
        ("orders.audit", {"user": "dana", "token_roles": ("finance",)}, "runs"),
        ("orders.audit", {"token_roles": ("finance",)}, "Forbidden"),
        ("orders.audit", {"agent": "ledger-bot"}, "runs"),
        ("orders.audit", {"agent": "ledger-bot", "user": "guest-7"}, "Forbidden"),
        ("orders.mine", {}, "Forbidden"),
        ("vault.read", {}, "NotFound"),
        ("orders.close", {}, "user"),
        ("orders.note", {}, "runs"),
        ("orders.note", {"require_confirmation": True}, "user"),
        ("orders.get", {"require_confirmation": True}, "user"),
        ("orders.payout", {}, "approvers"),
        ("orders.delete", {}, "admin"),
        ("orders.delete", {"require_confirmation": True}, "admin"),
        ("orders.delete", {"parent_approved": True}, "admin"),
        ("orders.purge", {}, "Forbidden"),
    ],
)
def test_the_decision_follows_the_rules(name, caller, expected):
    assert decision(name, **caller) == expected


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("orders.refund", {"amount": 20}, "runs"),
        ("orders.refund", {"amount": "15"}, "runs"),
        ("orders.refund", {"amount": 20.01}, "user"),
        ("orders.refund", {"amount": "5000"}, "user"),
        ("orders.refund", {"amount": None}, "user"),
        ("orders.refund", {}, "user"),
        ("orders.credit", {"to": {"amount": 5}}, "runs"),
        ("orders.credit", {"to": {"amount": "5000"}}, "user"),
        ("orders.credit", {"to": {}}, "user"),
        ("orders.credit", {"to": {"amount": 5, "Amount": 5000}}, "user"),
        ("orders.credit", {"to": {"amount": 5}, "TO": {"amount": 5000}}, "user"),
        ("orders.credit", {"to": {"amount": 5}, "note": {"Amount": 5000}}, "runs"),
        ("orders.credit", {"to": '{"amount": 5000}'}, "user"),
    ],
)
def test_a_condition_holds_only_for_a_value_that_it_can_measure(name, arguments, expected):
    assert decision(name, arguments) == expected


@pytest.mark.parametrize(
    ("name", "via", "approved", "expected"),
    [
        ("vault.read", ("orders.close",), False, "runs"),
        ("vault__read", ("orders.close",), False, "runs"),
        ("vault.write", ("orders.close",), False, "NotFound"),
        ("orders.audit", ("orders.close",), False, "runs"),
        ("orders.note", ("orders.close",), False, "runs"),
        ("orders.get", ("orders.note",), True, "Forbidden"),
        ("orders.get", ("orders.close", "orders.note"), True, "Forbidden"),
        ("orders.get", ("gone",), True, "Forbidden"),
        ("orders.refund", ("orders.close",), False, "Forbidden"),
        ("orders.refund", ("orders.close",), True, "runs"),
        ("orders.payout", ("orders.close",), True, "Forbidden"),
        ("orders.payout", ("orders.payout",), True, "runs"),
        ("orders.purge", ("orders.close",), True, "Forbidden"),
        ("orders.delete", ("orders.payout",), True, "Forbidden"),
        ("orders.purge", ("orders.close", "orders.delete"), True, "Forbidden"),
        ("orders.purge", ("orders.delete", "orders.close"), True, "runs"),
        ("orders.purge", ("orders.delete",), False, "Forbidden"),
        ("orders.get", ("orders.close",) * MAX_CALL_DEPTH, False, "runs"),
        ("orders.get", ("orders.close",) * (MAX_CALL_DEPTH + 1), False, "Forbidden"),
    ],
)
def test_a_child_runs_on_its_parents_grant_and_never_parks(name, via, approved, expected):
    assert decision(name, via=via, parent_approved=approved) == expected


def test_a_child_needs_no_scope_but_its_arguments_are_checked():
    assert decision("hr.salary", {"employee": 1}, via=("orders.close",)) == "runs"
    assert decision("hr.salary", {}, via=("orders.close",)) == "ValidationError"


def test_admission_overwrites_what_the_caller_claimed():
    claims = {
        "roles": ("finance",),
        "rule": "x",
        "approval": "user",
        "digest": "x",
        "cost": 9,
        "sensitive": ("x",),
    }
    call, answer = admit("orders__get", user="rita", **claims)
    assert answer is TOOLS[0]
    assert (call.tool_name, call.roles, call.rule) == ("orders.get", ("reader",), "scope orders.get")
    assert (call.approval, call.digest, call.cost, call.sensitive) == (None, "#orders.get", 0.5, ("pin",))
    call, _ = admit("zzz", agent="stranger", **claims)
    assert (call.roles, call.approval, call.digest, call.cost, call.sensitive) == ((), None, "", 0, ())


def test_a_refusal_for_scope_labels_the_call_and_hides_the_schema():
    call, error = admit("hr__salary", {"wrong": 1})
    assert (error.type, error.support_fields) == ("Forbidden", None)
    assert "employee" not in error.message
    assert (call.tool_name, call.digest) == ("hr.salary", "#hr.salary")


def test_bound_arguments_come_from_the_caller():
    call, _ = admit("orders.mine", user="dana")
    assert call.arguments == {"owner": "dana", "by": "bot"}
    assert decision("orders.mine", call.arguments, user="dana") == "runs"
    assert decision("orders.mine", {"owner": "rita"}, user="dana") == "Forbidden"
    assert decision("orders.mine", {"Owner": "rita"}, user="dana") == "Forbidden"
    assert admit("orders.mine", {"x": 1}, user="dana")[1].support_fields == []


@pytest.mark.parametrize("near", ["orders.gte", "order.get", "Orders.Get", "orders_get", "get_order"])
def test_a_near_miss_suggests_the_tool_and_keeps_its_secrets(near):
    call, error = admit(near, {"pin": "1234"})
    assert (error.type, error.suggestions[0]) == ("NotFound", "orders.get")
    assert (call.digest, call.sensitive) == ("", ("pin",))


def test_only_visible_tools_are_suggested():
    assert admit("hr.salry")[1].suggestions == []
    assert admit("vault.reed")[1].suggestions == []
    assert admit("orders.refnd", user="rita")[1].suggestions == ["orders.get"]


@pytest.mark.parametrize("name", ["vault.read", "vault__read"])
def test_a_hidden_tool_looks_like_a_missing_one(name):
    call, error = admit(name)
    without = Admission(Catalog([Source(agents=RULES.agents, tools=())]))
    assert error == without.admit(Call(call_id="c", tool_name=name, agent_id="bot"))
    assert call.tool_name == name


def test_a_near_miss_is_found_among_ten_thousand_tools():
    tools = (*(tool(f"service{n % 100}.operation_{n}") for n in range(9999)), tool("billing.list_invoices"))
    admission = Admission(Catalog([Source(tools=tools, agents={"bot": AgentPolicy(scopes=("*",))})]))
    for near, meant in (("billing.list_invoice", tools[-1]), ("service42.operaton_4242", tools[4242])):
        assert admission.admit(Call(call_id="c", tool_name=near, agent_id="bot")).suggestions[0] == meant.name


@pytest.mark.parametrize("agent", [None, *RULES.agents])
@pytest.mark.parametrize("user", [None, "mallory", "guest-1", *RULES.people])
def test_the_visible_tools_are_those_that_policy_lets_through(agent, user):
    refusals = ("Unauthorized", "Forbidden", "NotFound")
    expected = [each for each in TOOLS if decision(each.name, agent=agent, user=user) not in refusals]
    assert ADMISSION.visible(agent, user) == expected


@pytest.mark.parametrize(
    ("name", "user", "deciders"),
    [
        ("orders.get", "dana", set()),
        ("orders.close", "dana", {"dana", "root", "ruth"}),
        ("orders.close", None, {"root", "ruth"}),
        ("orders.payout", "dana", {"fay", "root", "ruth"}),
        ("orders.payout", "fay", {"root", "ruth"}),
        ("orders.delete", "dana", {"root", "ruth"}),
        ("orders.delete", "root", {"ruth"}),
    ],
)
def test_who_may_decide(name, user, deciders):
    call, _ = admit(name, user=user)
    assert {person for person in (*RULES.people, "bot") if ADMISSION.may_decide(call, person)} == deciders


def test_a_token_can_carry_an_approvers_role_but_makes_nobody_an_admin():
    assert ADMISSION.may_decide(admit("orders.payout")[0], "visitor", ("finance",))
    assert not ADMISSION.may_decide(admit("orders.delete")[0], "visitor", ("finance", "admin"))


NAMES = st.text("a._-1物", min_size=1, max_size=5) | st.text("a.", max_size=3).map(lambda end: "x" * 63 + end)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sets(NAMES, max_size=40))
def test_every_name_has_a_portable_alias_that_leads_back_to_it(names):
    names |= {"a.b", "a_b", "a__b", "a._b", "a_.b", "a..b"}
    admission = Admission(Catalog([Source(tools=tuple(map(tool, names)))]))
    for name in names:
        assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", admission.alias(name))
        assert admission.find(admission.alias(name)).name == name
