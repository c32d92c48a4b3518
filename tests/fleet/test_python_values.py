"""A Python tool gets exactly the values that were sent, and its caller the ones that were returned."""

import base64
import json

import pytest

from tests.fleet.support import outcome, registry

FILE = b"a,b\r\n\xff\xfe\xfb\x00?>"  # not UTF-8, and its base64 holds + and /
ENCODED = base64.b64encode(FILE).decode()

TOOLS = f"""
    import collections, dataclasses, datetime, math
    from typing import Annotated, Literal
    from pydantic import Base64Bytes, BaseModel, Field, SecretStr

    class Attachment(BaseModel):
        kind: Literal["file"] = "file"
        body: bytes

    class Note(BaseModel):
        kind: Literal["note"]
        body: str

    @dataclasses.dataclass
    class Parcel:
        parts: list[bytes]

    @tool(level="L1", timeout_seconds=90)
    def give() -> dict:
        file = {FILE!r}
        return dict(
            file=file, maybe=bytearray(file), many=collections.deque([file]), named=dict(a=file),
            pair=("YSxi", file), item=Attachment(body=file), parcel=Parcel([file]), wrapped=file,
        )

    @tool(level="L1", timeout_seconds=90)
    async def take(
        file: Annotated[bytes, Field(max_length={len(FILE)})],
        maybe: bytes | None = None,
        many: list[bytes] = [],
        named: dict[str, bytes] = {{}},
        pair: tuple[str, bytes] | None = None,
        item: Attachment | Note | None = None,
        parcel: Parcel | None = None,
        wrapped: Base64Bytes | None = None,
        either: bytes | str = "",
    ) -> dict:
        return {{name: repr(value) for name, value in locals().items()}}

    @tool(level="L1", timeout_seconds=90, calls=["take"])
    def relay(ctx: Context) -> str:
        return ctx.call("take", dict(file={FILE!r})).data["file"]

    @tool(level="L1", timeout_seconds=90)
    async def defaults(
        mark: bytes = b"test", most: float | None = math.inf, key: SecretStr = SecretStr("own"),
        day=datetime.date(2020, 1, 2), page: int = 1, since: datetime.date = datetime.date(2020, 1, 2),
    ) -> str:
        return repr([mark, most, key.get_secret_value(), day, page, since])

    @tool(level="L1", timeout_seconds=90)
    async def book(times: list[datetime.datetime | None]):
        return times

    @tool(level="L1", timeout_seconds=90)
    async def compute(code: str):
        import numpy as np, pandas as pd
        sales = pd.DataFrame(dict(shop=["a", "b", "a"], units=[1, 2, 3], price=[1.5, None, 2.5]))
        return eval(code, locals())
"""
REGISTRY = registry(python=TOOLS)


def test_bytes_that_one_tool_returns_reach_another_unchanged(bot):
    taken = bot.call("take", bot.call("give").data).data
    assert taken == {
        "file": repr(FILE),
        "maybe": repr(FILE),
        "many": repr([FILE]),
        "named": repr({"a": FILE}),
        "pair": repr(("YSxi", FILE)),
        "item": f"Attachment(kind='file', body={FILE!r})",
        "parcel": f"Parcel(parts={[FILE]!r})",
        "wrapped": repr(FILE),
        "either": "''",
    }


def test_bytes_from_a_client_or_a_nested_call_arrive_unchanged(bot):
    assert bot.call("relay").data == repr(FILE)
    for file in (ENCODED, base64.urlsafe_b64encode(FILE).decode(), base64.encodebytes(FILE).decode()):
        assert bot.call("take", {"file": file}).data["file"] == repr(FILE)


def test_text_beside_bytes_stays_text(bot):
    taken = bot.call("take", {"file": "", "item": {"kind": "note", "body": "YSxi"}, "either": "YSxi"}).data
    assert (taken["item"], taken["either"]) == ("Note(kind='note', body='YSxi')", "'YSxi'")


@pytest.mark.parametrize("text", ["a,b", "hello", "two word", "é"])
def test_text_that_is_not_base64_is_refused_by_name(fleet, bot, text):
    result = bot.call("take", {"file": ENCODED, "many": [text]})
    assert outcome(result) == ("ValidationError", "no")
    assert result.error.message.startswith("many.0: Bytes are given as base64")
    assert (
        "in base64" in fleet.ledger("catalog").tools["take"].input_schema["properties"]["file"]["description"]
    )


def test_a_date_without_dashes_is_not_taken_for_a_unix_time(bot):
    result = bot.call("book", {"times": ["2024-05-31T10:00", "20240531"]})
    assert outcome(result) == ("ValidationError", "no")
    assert result.error.message.startswith("times.1: Write the date with dashes")


def test_an_omitted_argument_gets_the_default_that_the_function_names(fleet, bot):
    day = "datetime.date(2020, 1, 2)"
    assert bot.call("defaults").data == f"[b'test', inf, 'own', {day}, 1, {day}]"
    assert bot.call("defaults", {"most": None}).data.startswith("[b'test', None,")
    fields = fleet.ledger("catalog").tools["defaults"].input_schema["properties"]
    assert {name for name, field in fields.items() if "default" in field} == {"page", "since"}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("dict(score=np.float32(1.5))", {"score": 1.5}),
        (
            "[np.int64(2**62), np.bool_(1), np.float64(0.1), np.str_('é'), np.longdouble(2)]",
            [2**62, True, 0.1, "é", 2.0],
        ),
        ("{np.int64(1): np.bytes_(b'a,b')}", {"1": "YSxi"}),
        ("np.array([[1, np.nan], [np.inf, 4]], 'float32')", [[1.0, "NaN"], ["Infinity", 4.0]]),
        ("[np.array(3), np.ma.array([1, 2], mask=[0, 1])]", [3, [1, None]]),
        ("np.array([(1, 'a')], [('id', 'i4'), ('name', 'U1')])", [{"id": 1, "name": "a"}]),
        ("np.array(['2020-01-02', 'NaT'], 'datetime64[ns]')", ["2020-01-02T00:00:00.000000000", None]),
        (
            "[np.datetime64('2020-01-02'), np.timedelta64(10**9, 'ns'), np.timedelta64(2, 'M')]",
            ["2020-01-02", "PT1S", "P2M"],
        ),
        ("[sales.units.sum(), sales.price.mean()]", [6, 2.0]),
        (
            "sales.head(2)",
            [{"shop": "a", "units": 1, "price": 1.5}, {"shop": "b", "units": 2, "price": None}],
        ),
        ("sales[['units', 'price']].tail(1)", [{"index": 2, "units": 3, "price": 2.5}]),
        ("sales.head(0)", []),
        (
            "[sales.price, sales.columns, sales.shop.unique()]",
            [[1.5, None, 2.5], ["shop", "units", "price"], ["a", "b"]],
        ),
        ("sales.groupby('shop').units.sum()", {"a": 4, "b": 2}),
        ("sales.groupby(['shop', 'units']).size()", {"a.1": 1, "a.3": 1, "b.2": 1}),
        (
            "sales.groupby('shop').agg(dict(units=['max']))",
            [{"shop": "a", "units.max": 3}, {"shop": "b", "units.max": 2}],
        ),
        ("sales.set_index('shop', drop=False)[['shop']].head(1)", [{"shop (index)": "a", "shop": "a"}]),
        ("pd.Series([1, 2], ['a', 'a'])", [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
        ("pd.Series([5], pd.to_datetime(['2020-01-02']))", {"2020-01-02T00:00:00": 5}),
        ("[pd.Timestamp('2020-01-02 03:04', tz='UTC'), pd.NaT]", ["2020-01-02T03:04:00Z", None]),
        ("[pd.NA, pd.Timedelta('1s'), pd.Period('2020-01')]", [None, "PT1S", "2020-01"]),
    ],
)
def test_numpy_and_pandas_objects_become_their_plain_values(bot, code, expected):
    result = bot.call("compute", {"code": code})
    assert json.dumps(result.data) == json.dumps(expected), result.error  # which tells 1 from 1.0


def test_a_frame_that_would_lose_a_column_is_an_error(bot):
    assert "same name" in bot.call("compute", {"code": "sales[['units', 'units']]"}).error.message
