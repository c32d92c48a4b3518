"""Limits, retries and circuit breakers, as tools, upstreams and agents write them."""

import re
from typing import Any

from reach_workers.catalog.definitions import Breaker, Limits, Rate, RetryPolicy
from reach_workers.registry.fields import (
    Fields,
    Readers,
    Unfit,
    flag,
    integer,
    number,
    record,
    refuse_grouped_digits,
    several,
)
from reach_workers.registry.nodes import Node

DAY = 86400

_RATE = re.compile(r"(\d{1,12}(?:\.\d{1,6})?)(?:\s*(?:/|per)\s*([1-9]\d{0,5})?\s*([a-z]+))?")
_UNITS = {
    spelling: seconds
    for seconds, spellings in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hour hours"),
        (DAY, "d day days"),
    )
    for spelling in spellings.split()
}


def _rate(node: Node) -> Rate:
    refuse_grouped_digits(node)
    match = _RATE.fullmatch((node.text or "").strip().lower())
    if not match or not float(match[1]) or (match[3] or "m") not in _UNITS:
        raise Unfit(node, "a rate above zero, such as 10/s, 60/m, 1000/h or 5/10s, or a list of rates")
    count, seconds = float(match[1]), int(match[2] or 1) * _UNITS[match[3] or "m"]
    whole = max(int(count), 1)
    return Rate(count=whole, seconds=seconds * whole / count)


LIMIT_FIELDS: Readers = {
    "concurrency": integer(1),
    # Never split at commas: `1,000/h` is not two rates.
    "rate_limit": several(_rate, commas=False),
    "user_rate_limit": several(_rate, commas=False),
}
_RETRY_FIELDS: Readers = {
    "max_retries": integer(0, 100),
    "retryable_codes": several(integer(100, 599)),
    "retry_on_timeout": flag,
    "backoff_seconds": number(0, DAY),
}
_BREAKER_FIELDS: Readers = {"failures": integer(0), "reset_seconds": number(0.001, DAY)}


def limits(fields: Fields, **defaults: Any) -> Limits:
    return Limits(**defaults | fields.pick(*LIMIT_FIELDS))


def retry_policy(node: Node) -> RetryPolicy:
    return RetryPolicy(**record(node, _RETRY_FIELDS).values)


def circuit_breaker(node: Node) -> Breaker:
    if node.text is not None:
        return Breaker() if flag(node) else Breaker(failures=0)
    return Breaker(**record(node, _BREAKER_FIELDS).values)
