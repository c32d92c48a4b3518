"""Slips that look right on the screen must not leave a field unmasked or a person unrestricted."""

import pytest

from reach_workers.catalog.definitions import parse_rate, rate_text
from tests.registry.registries import load, problems

TOOL = "- name: t\n  endpoint: https://shop.example/x\n  "
SQL = "{credential_env: DB_URL, tables: [staff]}"


@pytest.mark.parametrize(
    "written", ["[email，phone]", "email、phone", "email; phone", "\n    - email, phone"]
)
def test_fields_are_told_apart_at_any_separator(tmp_path, written):
    assert load(tmp_path, f"{TOOL}mask: {written}")["t"].operation.shaping.mask == ("email", "phone")


def test_a_name_can_hold_a_comma(tmp_path):
    text = f"{TOOL}mask: ['Last, First']\n  approvers:\n    - cn=staff,ou=groups"
    operation = load(tmp_path, text)["t"].operation
    assert (operation.shaping.mask, operation.tool.approvers) == (("Last, First",), ("cn=staff,ou=groups",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TOOL + "mask: [“email”]", "left double quotation mark"),
        (TOOL + "mask: [email\u200b]", "zero width space"),
        (TOOL + "mask: email phone", "',' between fields"),
        (TOOL + "mask: card。number", "a plain '.'"),
        (TOOL + "bind: {author\xa0: user_id}", "no-break space"),
        (TOOL + "max_chars: 4.000", "thousands"),
        (TOOL + "rate_limit: 1.000/h", "thousands"),
        (TOOL + "rate_limit: 0.5/999999d", "a million days"),
        (TOOL + "level：L3\n  cost: 1", "full-width colon"),
        (TOOL + "LEVEL: L3", "did you mean 'level'?"),
        (TOOL + "group: ${REGION:-eu}", "REGION is not set, but region is"),
        ("people:\n  \xa0\xa0dana: {scopes: [a]}", "no-break space"),
        ("upstreams: {db: {sql: {credential_env: A, tables: [staff], mask: [“phone”]}}}", "quotation mark"),
    ],
)
def test_a_slip_that_is_hard_to_see_is_named(tmp_path, text, cause):
    [problem] = problems(tmp_path, text, region="us")
    assert cause in problem


@pytest.mark.parametrize("kind", [f"sql: {SQL}", "openapi: api.json", "files: data", "mcp: {command: [a]}"])
def test_no_upstream_brings_tools_that_pass_for_built_in_ones(tmp_path, kind):
    [problem] = problems(tmp_path, f"upstreams: {{reach: {{{kind}}}}}")
    assert "kept for the built-in tools" in problem


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"openapi": "3.0.0",\n}', "comma"),
        ("// pets\n{}", "no comments"),
        ("```json\n{}\n```", "Markdown fence"),
        ("{“openapi”: 3}", "left double quotation mark"),
        ("", "it is empty"),
    ],
)
def test_a_faulty_json_document_names_the_slip(tmp_path, text, cause):
    files = {"a.yaml": "upstreams: {pets: {openapi: specs/pets.json}}", "specs/pets.json": text}
    [problem] = problems(tmp_path, files)
    assert cause in problem


@pytest.mark.parametrize("written", ["1.5/s", "1.5/199099m", "7.25/999999d"])
def test_a_rate_is_shown_in_words_that_can_be_typed_again(written):
    rate = parse_rate(written)
    again = parse_rate(rate_text(rate))
    assert (again.count, again.seconds) == (rate.count, pytest.approx(rate.seconds))
