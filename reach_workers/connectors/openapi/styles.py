"""Values as OpenAPI's parameter styles write them. Delimiters stay bare, and data is encoded."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from reach_workers.connectors.http.requests import as_text, header_value, refusal, segment
from reach_workers.connectors.openapi.spec import ApiInput, is_json

Escape = Callable[[str], str]
Pairs = list[tuple[str, str]]  # plain names, encoded values

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}

encoded = partial(quote, safe="")
# Never & # + = ; or %, with which a value could add a parameter or change its own meaning.
_with_reserved = partial(quote, safe=":/?@!$'()*,[]")
_for_cookie = partial(quote, safe="!#$%&'()*+/:<=>?@[]^`{|}")


def in_path(spec: ApiInput, value: Any) -> str:
    if spec.media_type:
        value = as_content(spec, value)
    if value in (None, [], {}):
        raise refusal(f"{spec.argument} is part of the address, so it cannot be empty.")
    escape, name = partial(segment, spec.argument), encoded(spec.name)
    if spec.style == "matrix":
        return (
            "".join(f";{encoded(key)}={text}" for key, text in _form(spec, value, escape, ",")) or f";{name}"
        )
    if spec.style == "label":
        return "." + _listed(spec, value, escape, "." if spec.explode else ",")
    return _listed(spec, value, escape, quote(_delimiter(spec), safe=","))


def in_header(spec: ApiInput, value: Any) -> str:
    text = as_content(spec, value) if spec.media_type else _listed(spec, value, str, _delimiter(spec))
    return header_value(spec.argument, text)


def in_query(spec: ApiInput, value: Any) -> Pairs:
    """Also for a form."""
    return _pairs(
        spec, value, _with_reserved if spec.allow_reserved else encoded, quote(_delimiter(spec), safe=",")
    )


def in_cookie(spec: ApiInput, value: Any) -> Pairs:
    return _pairs(spec, value, _for_cookie if spec.style == "cookie" else encoded, ",")


def in_part(spec: ApiInput, value: Any) -> Pairs:
    return _pairs(spec, value, str, _delimiter(spec))


def joined(pairs: Pairs, separator: str = "&") -> str:
    return separator.join([f"{encoded(name)}={text}" for name, text in pairs])


def as_content(spec: ApiInput, value: Any) -> str:
    return msgspec.json.encode(value).decode() if is_json(spec.media_type or "") else as_text(value)


def check_names(spec: ApiInput, pairs: Pairs, taken: frozenset[str]) -> Pairs:
    """An exploded object's keys become names, and must not pose as other inputs, such as a bound one."""
    for name, _ in pairs:
        if name != spec.name and name.lower() in taken:
            raise refusal(f"{spec.argument or spec.name} cannot hold {name!r}, which is set in another way.")
    return pairs


def _pairs(spec: ApiInput, value: Any, escape: Escape, delimiter: str) -> Pairs:
    if spec.style == "deepObject":
        return [(name, escape(as_text(each))) for name, each in _nested(spec.name, value)]
    if spec.style:
        return _form(spec, value, escape, delimiter)
    repeats = isinstance(value, list) and spec.place == "body" and not is_json(spec.media_type or "")
    values = value if repeats else [value]
    return [(spec.name, escape(as_content(spec, each))) for each in values if each is not None]


def _form(spec: ApiInput, value: Any, escape: Escape, delimiter: str) -> Pairs:
    if not isinstance(value, list | dict):
        return [(spec.name, escape(as_text(value)))]
    if not spec.explode:
        return [(spec.name, _listed(spec, value, escape, delimiter))] if value else []
    members = value.items() if isinstance(value, dict) else [(spec.name, value)]
    return [
        (name, escape(as_text(each)))
        for name, member in members
        for each in (member if isinstance(member, list) else [member])
        if each is not None
    ]


def _listed(spec: ApiInput, value: Any, escape: Escape, delimiter: str) -> str:
    if isinstance(value, dict):
        between = "=" if spec.explode else delimiter
        members = ((key, each) for key, each in value.items() if each is not None)
        return delimiter.join(f"{escape(key)}{between}{escape(as_text(each))}" for key, each in members)
    if isinstance(value, list):
        return delimiter.join(escape(as_text(each)) for each in value if each is not None)
    return escape(as_text(value))


def _nested(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested(f"{name}[{key}]", each)
    elif value is not None:
        yield name, value


def _delimiter(spec: ApiInput) -> str:
    return _DELIMITERS.get(spec.style or "", ",")
