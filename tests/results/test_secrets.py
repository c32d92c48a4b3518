import base64
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_workers.results.masking import MAX_REMEMBERED, Scrubber, is_weak

SECRETS = ["hunter2-Plain", 'p@ss/w+rd "x" \\ <&>~?', "密码是芝麻开门🔑", "~~~???>>>~~~???", "Zq9" * 40]


def lower_hex(text):
    return "%".join(
        part[:2].lower() + part[2:] if index else part for index, part in enumerate(text.split("%"))
    )


def escaped(text):
    return json.dumps(text)[1:-1]


ENCODINGS = {
    "plain": str,
    "json": escaped,
    "json with slashes": lambda text: escaped(text).replace("/", "\\/"),
    "json as Go writes it": lambda text: escaped(text).replace("<", "\\u003c").replace("&", "\\u0026"),
    "json in json in json": lambda text: escaped(escaped(escaped(text))),
    "all escaped": lambda text: "\\u" + text.encode("utf-16-be").hex(" ", 2).upper().replace(" ", "\\u"),
    "url": quote,
    "url, nothing safe": lambda text: quote(text, safe=""),
    "url, lower case": lambda text: lower_hex(quote(text, safe="")),
    "url twice": lambda text: quote(quote(text, safe="")),
    "form": quote_plus,
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_masked_however_it_is_written(secret, encoding):
    scrubber, text = Scrubber([secret]), f"before {ENCODINGS[encoding](secret)} after"
    assert scrubber.text(text) == "before [masked] after"
    for ascii_only in (True, False):
        masked = scrubber.json(json.dumps({text: [text, 1]}, ensure_ascii=ascii_only).encode())
        assert json.loads(masked) == {"before [masked] after": ["before [masked] after", 1]}


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_masked_in_base64_wherever_it_starts(secret, encode):
    scrubber = Scrubber([secret])
    for before in range(60):
        text = encode(b"u" * before + secret.encode() + b"!").decode()
        for masked in (scrubber.text(text), json.loads(scrubber.json(json.dumps(text).encode()))):
            start, end = masked.split("[masked]")
            assert len(start.replace("\n", "")) <= before * 4 // 3 + 1
            assert len(end.replace("\n", "")) <= 5


def test_a_secret_that_is_a_json_number_becomes_a_string():
    masked = Scrubber(["48151623"]).json(b'{"pin":48151623,"all":[7,-48151623.5, 8]}')
    assert json.loads(masked) == {"pin": "[masked]", "all": [7, "-[masked].5", 8]}


def test_the_parts_of_a_secret_are_masked_alone():
    scrubber = Scrubber(
        ["first-line\r\nsecond-line\n", "postgresql://app:s3%40cret@db/shop", "Bearer opaque"]
    )
    assert scrubber.text("second-line, s3@cret, s3%40cret, opaque") == ", ".join(["[masked]"] * 4)
    assert scrubber.text("app on db") == "app on db"


def test_the_secret_fields_of_a_document_or_connection_string_are_masked_alone():
    scrubber = Scrubber(['{"project": "my-shop", "client_secret": "abc123xyz"}', "host=db password=tulip-99"])
    assert scrubber.text("my-shop abc123xyz tulip-99") == "my-shop [masked] [masked]"


def test_a_secret_that_contains_another_leaves_no_remainder():
    assert Scrubber(["abcde1", "abcde1-ghijk2", "ijk2mnop"]).text("abcde1-ghijk2mnop.") == "[masked]."


def test_masked_keys_stay_distinct():
    masked = Scrubber(["key-one", "key-two"]).json(b'{"key-one":1,"key-two":2}')
    assert json.loads(masked) == {"[masked]": 1, "[masked]#2": 2}


def test_clean_json_is_returned_as_it_came():
    data = b'{"text": "hunter, but no more"}'
    assert Scrubber(["hunter2", "", "  "]).json(data) is data


def test_a_very_short_secret_is_masked_only_where_it_stands_alone():
    assert Scrubber(["at"]).text("data key=at") == "data key=[masked]"


@pytest.mark.parametrize("password", ["postgres", "shop", "123456", "Admin", "shop_app"])
def test_a_weak_password_is_masked_only_where_it_is_given_as_a_password(password):
    url = f"postgresql://shop_app:{password}@db/main"
    scrubber, ordinary = Scrubber([url]), f"{password} tuning, work{password}, {password}_version"
    assert is_weak(url)
    assert scrubber.text(ordinary) == ordinary
    assert (
        scrubber.text(f"{url} u:{password}@h PASSWORD={password}")
        == "[masked] u:[masked]@h PASSWORD=[masked]"
    )
    fields = json.dumps({"password": password, "key": password}).encode()
    assert json.loads(scrubber.json(fields)) == {"password": "[masked]", "key": password}
    assert "[masked]" in scrubber.text(base64.b64encode(f"shop_app:{password}".encode()).decode())


def test_a_secret_that_is_a_word_is_masked_wherever_it_stands_alone():
    assert Scrubber(["shop"]).text("shop, workshop, shop_id") == "[masked], workshop, shop_id"
    assert not any(map(is_weak, [*SECRETS, "postgresql://u:xKqZjVbw@db/main", "sqlite:///a.db"]))


def test_a_secret_across_two_search_windows_is_found():
    for padding in range(65_520, 65_540):
        assert Scrubber(["hunter2hunter2"]).text(" " * padding + "hunter2hunter2").strip() == "[masked]"


def test_endless_rotation_forgets_old_tokens_but_no_lasting_secret():
    scrubber = Scrubber(["from-the-start"])
    scrubber.add("added-later")
    for number in range(MAX_REMEMBERED + 10):
        scrubber.add(f"t{number:05}")
    assert scrubber.text("from-the-start added-later t00500 t00000") == "[masked] [masked] [masked] t00000"


tricky = st.text('ab1"\\/,:{}[]ntrue \n', max_size=6)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    secret=tricky.filter(str.strip),
    value=st.recursive(
        st.none() | st.booleans() | st.integers(0, 200) | tricky,
        lambda inner: st.lists(inner) | st.dictionaries(tricky, inner),
        max_leaves=10,
    ),
)
def test_no_secret_can_break_the_json_or_survive_in_it(secret, value):
    masked = json.loads(Scrubber([secret]).json(json.dumps([value, f" {secret} "]).encode()))
    assert type(masked[0]) is type(value) or isinstance(value, int)
    assert "[masked]" in masked[1]


def test_a_secret_is_found_once_wherever_a_long_text_is_divided():
    scrubber = Scrubber(["hunter2", "at"])
    for padding in range((1 << 18) - 20, (1 << 18) + 2):
        assert scrubber.text(" " * padding + "%68unter2 data at").strip() == "[masked] data [masked]"


def test_a_match_that_begins_inside_an_escape_breaks_no_string():
    masked = Scrubber(["name-1", "0001-abc"]).json(json.dumps(["\name-1 name-1", "\x01-abc"]).encode())
    assert json.loads(masked) == ["\name-1 [masked]", "\x01-abc"]
