import json

import pytest

from reach_workers.catalog.credentials import find_credential
from reach_workers.results.audit import MAX_ARGUMENT_CHARS, mask_arguments, mask_personal, mask_text
from reach_workers.results.masking import mask_result, mask_result_json, mask_tokens, mask_tokens_json

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8s9T0u1V"
TOKENS = [
    *(prefix + RANDOM for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "glpat-")),
    *(prefix + RANDOM for prefix in ("xoxb-1234-", "AIza", "hvs.", "reach_", "ya29.")),
    "AKIA" + "A1B2" * 4,
    f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
    "-----BEGIN RSA PRIVATE" + f" KEY-----\n{RANDOM}\n{RANDOM}==\n-----END RSA PRIVATE KEY-----",
]
ORDINARY = [
    "SO-2025-0003",
    "550e8400-e29b-41d4-a716-446655440000",
    "task-550e8400e29b41d4a716446655440000",
    "sk-550e8400-e29b-41d4-a716-446655440000",
    "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "Use a Bearer authentication scheme: Bearer YOUR_ACCESS_TOKEN",
    "sk-learn-is-a-machine-learning-library",
    "reach_workers_results_shaping_has_a_long_name_too",
    "eyJwYWdlIjoyLCJzaXplIjo1MH0",
    "https://shop.example.com:8443/a?mail=dana@example.com ssh://git@example.com:22/x",
    "postgresql://app:${PASSWORD}@db/shop",
    "A key file starts with -----BEGIN PRIVATE KEY----- and is kept safe.",
    "2025-03-01T12:30:45.123456+08:00, 2025-03-01 12:30:45, 20250301123045",
    "1735689600 1735689600000 1735689600.123456 0.13812345678 192.168.100.200",
    "SO-13812345678 4111111111111112 SF1234567890123",
]
PERSONAL = [
    *("13812345678", "138 1234 5678", "+86 138-1234-5678", "010-62345678", "+44 20 7946 0958"),
    *("(415) 555-0132", "415-555-0132", "+14155550132", "078-05-1120", "11010519491231002X"),
    *("4111111111111111", "4111 1111 1111 1111", "5500-0000-0000-0004", "3782 822463 10005"),
]


@pytest.mark.parametrize("token", TOKENS)
@pytest.mark.parametrize("before", ["", "key=", "line\n", "密钥", "key%3D"])
def test_tokens_are_found_and_masked(token, before):
    text = f"{before}{token} next"
    assert find_credential(text)
    assert mask_tokens(text) == f"{before}[masked] next"
    assert json.loads(mask_tokens_json(json.dumps([text]).encode())) == [f"{before}[masked] next"]


def test_only_the_secret_part_of_a_header_or_url_goes():
    text = f"Authorization: Bearer {RANDOM}. redis://:p@ss@cache:6379/0"
    expected = "Authorization: Bearer [masked]. redis://:[masked]@cache:6379/0"
    assert mask_tokens(text) == mask_tokens(expected) == expected
    assert json.loads(mask_tokens_json(json.dumps(text).replace("/", "\\/").encode())) == expected


JWT, KEY_ID = TOKENS[-2], TOKENS[-3]


@pytest.mark.parametrize(
    "value",
    [
        *({name: JWT} for name in ("next_page_token", "NextToken", "endCursor", "after", "upload_id")),
        {"id": "sk-0123456789abcdef01", "orderId": "eu-sk-0123456789abcdef", "sku": "ASIA" + "A1B2" * 4},
        {"url": f"https://b.s3.example.com/a?X-Amz-Credential={KEY_ID}%2F2025&X-Amz-Signature=ab12"},
        {"url": f"https://b.example.com/a?Expires=1&AWSAccessKeyId={KEY_ID}"},
        f"Get it from https://example.com/sign/a.png?token={JWT} or https://example.com/d/{JWT}",
        f"Next cursor: {JWT}",
    ],
)
def test_a_result_keeps_what_the_next_call_needs_and_the_audit_does_not(value):
    for data in (json.dumps(value), json.dumps([json.dumps(value)]), json.dumps(value).replace("/", "\\/")):
        assert mask_result_json(data.encode()) == data.encode()
        assert b"[masked]" in mask_tokens_json(data.encode())


@pytest.mark.parametrize(
    "text",
    [
        *(json.dumps({name: JWT}) for name in ("token", "access_token", "id_token", "session_id", "note")),
        *(json.dumps({"next": each, "id": each}) for each in TOKENS[:6]),
        json.dumps({"AccessKeyId": KEY_ID}),
        f"https://example.com/a?access_token={JWT}",
        f"https://example.com/a?token={TOKENS[3]}",
        f"https://example.com/a key={JWT}",
        f"https://example.com/a?apikey={JWT}",
    ],
)
def test_a_result_does_not_keep_a_login(text):
    assert RANDOM not in mask_result(text)
    assert KEY_ID not in mask_result(text)


@pytest.mark.parametrize("text", ORDINARY)
def test_ids_hashes_dates_and_prose_stay_intact(text):
    assert find_credential(text) is None
    assert mask_personal(mask_tokens(text)) == text


@pytest.mark.parametrize("number", PERSONAL)
def test_personal_numbers_are_masked_for_the_audit_only(number):
    assert mask_personal(f"电话{number}, call {number}.") == "电话[masked], call [masked]."
    assert mask_tokens(number) == number


def test_audited_arguments_lose_sensitive_fields_tokens_and_personal_numbers():
    arguments = {
        "phone": 13812345678,
        "note": TOKENS[0],
        "to": [{"iban": "DE1", "name": "Dana"}],
        "amount": 5,
    }
    before = json.dumps(arguments)
    assert json.loads(mask_arguments(arguments, ("to.iban",))) == {
        "phone": "[masked]",
        "note": "[masked]",
        "to": [{"iban": "[masked]", "name": "Dana"}],
        "amount": 5,
    }
    assert json.dumps(arguments) == before


@pytest.mark.parametrize(
    "arguments", ['{"to": {"iban": "DE1', {"to": '{"iban": "DE1"}'}, {"to": '{"iban":"DE1'}]
)
def test_sensitive_fields_sent_as_text_are_hidden_too(arguments):
    assert "DE1" not in mask_arguments(arguments, ("to.iban",))


def test_long_arguments_are_masked_then_shortened_to_valid_json():
    audited = mask_arguments({"note": f"{TOKENS[0]} " * 5000, "amount": 120}, ())
    assert len(audited) <= MAX_ARGUMENT_CHARS
    assert json.loads(audited)["amount"] == 120
    assert "sk-" not in audited


def test_arguments_that_have_no_json_form_are_still_audited():
    assert json.loads(mask_arguments({"text": "\ud800"}, ())) == "[not valid JSON]"


@pytest.mark.parametrize("private", [*TOKENS, *PERSONAL, f"Bearer {RANDOM}", f"https://app:{RANDOM}@db"])
def test_a_preview_cut_at_any_point_shows_no_part_of_a_token_or_number(private):
    for length in range(1, len(private) + 1):
        shown = mask_text('{"value":"' + json.dumps(private)[1:-1][:length], 300)
        assert RANDOM[:3] not in shown
        assert private not in PERSONAL or not any(map(str.isdigit, shown))


def test_whole_messages_keep_their_last_word_and_long_ones_are_cut():
    for text in ("The API answered 503", "No order SO-2025-0003", "Closed since 2025-03-01", "42"):
        assert mask_text(text, 300) == text
    assert mask_text("call 13812345678 now", 12) == "call [maske…"
