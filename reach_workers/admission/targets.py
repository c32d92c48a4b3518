"""Targets: the values that say where a call's effect goes, and which values a result vouches for.

This works out what a call or a result means for its trace. `ledger/lua/traces.lua` then decides.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Any

import msgspec
from msgspec import Struct

from reach_workers.admission.errors import clip, quoted
from reach_workers.admission.known_targets import KnownTargets
from reach_workers.admission.lookalikes import is_lookalike
from reach_workers.admission.values import (
    addresses_in,
    digest_of_link,
    digest_of_pair,
    digest_of_request,
    digests_of_target,
    digests_of_value,
    identifiers_in,
    leaves,
    links_in,
    may_hold_link,
    normalized,
    text_of,
    web_links_in,
)
from reach_workers.calls import Call
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import MAX_MESSAGE_CHARS, Catalog, Tool
from reach_workers.catalog.json_text import texts_in
from reach_workers.catalog.names import matches
from reach_workers.traces import is_unnamed_trace

MOST_TARGETS = 1000  # of one call
MOST_VALUES = 5000  # of each kind in one trace, as in `traces.lua`
MOST_FOLLOWED_LINKS = 200  # of one result, so that a page of links leaves room for trusted values
LARGEST_TRUSTED_RESULT = 256 << 10
LARGEST_TRUSTED_ARGUMENTS = 32 << 10
_LONGEST_VALUE = 2000
_SHOWN_CHARS = 200
_SEARCH_TOOLS = "reach.search_tools"  # it answers from the registry

_PIECES = re.compile(r"[\n,;|]|: ")
_NOT_ALPHANUMERIC = re.compile(r"%[0-9a-f]{2}|[\W_]")
_json = msgspec.json.Encoder().encode


class Target(Struct, array_like=True, frozen=True):
    digests: list[str]  # it is known if the trace has one of them
    text: str  # as in JSON, to find where it first appeared
    label: str  # opens the sentence that tells a person of it


class Opening(Struct):
    """What a trace begins with."""

    request: str  # its digest
    untrusted: bool = False  # the model is also given text that is not the user's
    assumed: bool = False  # a program has called an agent, and may only be passing on a model's call


class Provenance(Struct, omit_defaults=True):
    """What the ledger needs to place a new call in its trace, and to judge its targets."""

    trace: str | None = None  # the id that the caller gave
    opening: Opening | None = None
    targets: list[Target] | None = None
    fallbacks: list[Target] | None = None  # for a write that names no target: one of these must be known
    too_many: bool = False
    request_only: bool = False
    sent: list[str] | None = None  # digests of what a write stores, which no later result may vouch for

    @property
    def may_hold(self) -> bool:
        return bool(self.targets) or self.fallbacks is not None or self.too_many


def opening(request: str, untrusted: bool = False) -> Opening:
    return Opening(digest_of_request(bounded_request(request)), untrusted)


def bounded_request(request: str) -> str:
    """The start of a very long request. It is cut between words, since half an address is another one."""
    if len(request) <= MAX_MESSAGE_CHARS:
        return request
    return re.sub(r"\A\S*", "", request[:MAX_MESSAGE_CHARS][::-1])[::-1]


def as_request(arguments: dict[str, Any]) -> str:
    """The arguments that an operator has written for a schedule or a trigger."""
    return "\n".join(f"{name} {text_of(value)}" for name, value in leaves(arguments))


class Targets:
    """For a catalog in which some tool has `targets`."""

    def __init__(self, catalog: Catalog) -> None:
        self._any_trusted = any(tool.trusted for tool in catalog.tools.values())
        self._readers: dict[str, _TargetReader] = {}
        self._followers = [tool for tool in catalog.tools.values() if tool.follows_links]

    def provenance(self, call: Call, tool: Tool) -> Provenance | None:
        """Of an admitted call. None for a guard, whose result no model sees."""
        if call.under_guard:
            return None
        found = Provenance()
        if call.trace_id != call.call_id and not is_unnamed_trace(call.trace_id):
            found.trace = call.trace_id
        if tool.agent:
            found.opening = _opening_of_run(call)
            return found
        others = call.arguments.items()
        if tool.targets is not None:
            reader = self._readers.get(tool.name) or self._readers.setdefault(tool.name, _TargetReader(tool))
            others, call.targets_checked = reader.read(call.arguments, found), True
        if (self._any_trusted or self._followers) and _is_write(tool):
            sent = _stored_digests([{key: each} for key, each in others])
            if self._followers:
                sent = chain(sent, self._sent_links(call.arguments))
            # Even if the trace already trusts half of these, the rest fill it, and it trusts no more.
            found.sent = _distinct(sent, 2 * MOST_VALUES) or None
        return found

    def _sent_links(self, arguments: dict[str, Any]) -> Iterator[str]:
        """Also as a service may store them, with the host in lower case."""
        for link in _links_of(arguments):
            for each in (link, normalized(link)):
                yield from (digest_of_link(each, tool.name) for tool in self._followers)

    def vouched_by(self, call: Call, tool: Tool, data: bytes) -> tuple[bool, list[str] | None]:
        """Whether all of a successful result is trusted, and the digests of what it vouches for."""
        if tool.name == _SEARCH_TOOLS:
            return True, None
        followers = self._followers and self._followers_of(tool)
        # A team does not decide what another team's agents believe.
        if not (tool.trusted or followers) or tool.team not in ("", call.caller_team):
            return False, None
        # Each value is searched for in the arguments, and the worker's other calls wait meanwhile.
        if len(data) > LARGEST_TRUSTED_RESULT or len(_json(call.arguments)) > LARGEST_TRUSTED_ARGUMENTS:
            return tool.trusted is True, None
        try:
            result = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            return False, None
        echo = _Echo(call.arguments)
        digests = _trusted_digests(result, tool.trusted, echo) if tool.trusted else []
        # A link that nobody has checked may come back in any shape: quoted, escaped or with more after it.
        if followers and (tool.targets is not None or not any(_links_of(call.arguments))):
            links = _distinct(_links_of(result), MOST_FOLLOWED_LINKS)
            own = [link for link in links if len(link) <= _LONGEST_VALUE and not echo.holds(link)]
            digests += (digest_of_link(link, each.name) for link in own for each in followers)
        return tool.trusted is True, digests or None

    def _followers_of(self, tool: Tool) -> list[Tool]:
        if tool.agent or tool.built_in:  # a model may have written what they give
            return []
        return [each for each in self._followers if matches(each.follows_links, tool.name)]


def _links_of(value: Any) -> Iterator[str]:
    return web_links_in("\n".join(texts_in(value)))


def _distinct(texts: Iterable[str], most: int) -> list[str]:
    found: dict[str, None] = {}
    for text in texts:
        found[text] = None
        if len(found) == most:
            break
    return list(found)


def _opening_of_run(call: Call) -> Opening | None:
    """A message that a model has written is a hand-off, and the run goes on in that model's trace."""
    if call.author == "user":
        return opening(call.arguments["message"])
    if call.author == "model" or call.parent_id or call.trace_id != call.call_id:
        return None
    return Opening(digest_of_request(call.arguments["message"]), assumed=True)


def _is_write(tool: Tool) -> bool:
    return tool.writes or tool.level != "L1" or not tool.idempotent


class _TargetReader:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._paths = _tree(tool.targets or ())
        self._neighbours = list(pairwise(tool.targets or ()))
        self._fallbacks = _tree(tool.fallback_targets)
        self._defaults = schemas.defaults(tool.input_schema)
        self._needs_target = bool(tool.targets) and _is_write(tool)
        self._known = KnownTargets(tool.known_targets) if tool.known_targets else None
        self._properties = schemas.properties(tool.input_schema) if tool.follows_links else {}

    def read(self, arguments: dict[str, Any], found: Provenance) -> "Named":
        """Fills in the call's targets, and returns its other arguments."""
        tool = self._tool
        targets: list[Target | None] = []  # None for a known one: it counts towards the limit, and passes
        alike: Named = []
        chosen, others = _split(arguments, self._paths, alike)
        pairs = self._pairs(arguments) if self._neighbours else {}
        # Text beside a link, such as a query or a header, would carry data to whoever planted the link.
        with_text = self._with_text(chosen + alike + others) if tool.follows_links else None
        named = False
        for name, value in chosen:
            named |= self._add_values(targets, name, value, pairs.get(name), with_text)
        for name, value in alike:  # the API may as well ignore one, so it does not count as naming a target
            self._add_values(targets, name, value, None, with_text)
        for name, value in others:
            if type(value) in (list, dict) or (type(value) is str and may_hold_link(value)):
                self._add_links(targets, name, value)
        if self._needs_target and not named:
            values = list(leaves(dict(_split(arguments, self._fallbacks, [])[0])))[:MOST_TARGETS]
            found.fallbacks = [_value_target(tool.name, key, text_of(each)) for key, each in values]
        found.too_many, found.request_only = len(targets) > MOST_TARGETS, tool.targets_from == "request"
        if len(targets) == 1 and targets[0]:
            found.targets = [targets[0]]
        elif not found.too_many:
            found.targets = list({(each.label, each.text): each for each in targets if each}.values()) or None
        return others

    def _add_values(
        self,
        targets: list[Target | None],
        name: str,
        value: Any,
        pair_digests: list[str] | None,
        with_text: set[str] | None,
    ) -> bool:
        """Adds the targets within one argument, and says whether it has any."""
        values = [(name, value)] if value and type(value) is str else list(leaves(value, name))
        if type(value) in (list, dict):  # as in {"bob@x.com": "editor"}
            values += [(name, key) for key in _keys(value) if "@" in key or any(links_in(key))]
        follows = with_text and with_text == {name} and not any(_keys(value))
        for key, leaf in values[: MOST_TARGETS + 1] if self._is_chosen(name, value) else ():
            text = text_of(leaf)
            for part in ("@" in text and addresses_in(text)) or [text]:
                if self._known and part in self._known:
                    targets.append(None)
                    continue
                each = _value_target(self._tool.name, key, part)
                if follows:  # as it was given, since white space around it could spell out data
                    link = digest_of_link(str(leaf), self._tool.name)
                    each = Target([*each.digests, link], each.text, each.label)
                if pair_digests:
                    each = Target(each.digests + pair_digests, each.text, each.label)
                targets.append(each)
        return bool(values)

    def _add_links(self, targets: list[Target | None], name: str, value: Any) -> None:
        if not self._is_chosen(name, value):
            return
        text = value if type(value) is str else "\n".join(texts_in(value))
        for link in islice(links_in(text), MOST_TARGETS + 1):
            is_known = self._known and link in self._known
            targets.append(
                None if is_known else _target(link, "", f"The link {_shown(link)} in {quoted(name)}")
            )

    def _pairs(self, arguments: dict[str, Any]) -> dict[str, list[str]]:
        """For neighbours in `targets`, such as `owner` and `repo`: the digests of the two written as one."""
        found: dict[str, list[str]] = {}
        for first, second in self._neighbours:
            if type(arguments.get(first)) is str and type(arguments.get(second)) is str:
                digest = digest_of_pair(arguments[first], arguments[second])
                found.setdefault(first, []).append(digest)
                found[second] = [digest]
        return found

    def _with_text(self, arguments: "Named") -> set[str]:
        """The names of those in which the model has written text. A name that it has made up is text too."""
        found = set()
        for name, value in arguments:
            schema = self._properties.get(name)
            is_enum = type(schema) is dict and "enum" in schema
            has_text = value and type(value) in (str, list, dict) and not is_enum
            if (has_text and self._is_chosen(name, value)) or (
                schema is None and name not in self._tool.bind
            ):
                found.add(name)
        return found

    def _is_chosen(self, name: str, value: Any) -> bool:
        """The model chooses neither a bound argument nor a default."""
        return name not in self._tool.bind and value != self._defaults.get(name)


def _keys(value: Any) -> Iterator[str]:
    pending = [value]
    for each in pending:
        if type(each) is dict:
            yield from each
            pending += each.values()
        elif type(each) is list:
            pending += each


Tree = dict[str, "Tree | None"]  # None: a path ends here


@lru_cache(maxsize=1024)
def _tree(paths: tuple[str, ...]) -> Tree:
    rests: dict[str, list[str]] = {}
    for path in (re.sub(r"\[\*?\]", "", each).strip(".") for each in paths):
        head, _, rest = path.partition(".")
        rests.setdefault(head, []).append(rest)
        rests.setdefault(path, []).append("")  # a key may itself hold dots
    return {key: None if "" in each else _tree(tuple(each)) for key, each in rests.items()}


Named = list[tuple[str, Any]]


def _split(value: dict[str, Any], tree: Tree, alike: Named, at: str = "") -> tuple[Named, Named]:
    """The parts of the arguments that the paths name, and the rest. Lookalikes go into `alike`."""
    chosen: Named = []
    others: Named = []
    for name, each in value.items():
        if name not in tree:
            (alike if is_lookalike(name, tree) else others).append((at + name, each))
        elif (below := tree[name]) is None:
            chosen.append((at + name, each))
        else:
            for item in each if type(each) is list else [each]:
                # What has no fields where the path expects some is a target as a whole.
                if type(item) is not dict:
                    chosen.append((at + name, item))
                    continue
                inner, rest = _split(item, below, alike, f"{at}{name}.")
                chosen += inner
                others += rest
    return chosen, others


def _value_target(tool: str, name: str, text: str) -> Target:
    build = (
        _cached_value_target if len(text) + len(name) <= _SHOWN_CHARS else _cached_value_target.__wrapped__
    )
    return build(tool, name, text)


@lru_cache(maxsize=4096)
def _cached_value_target(tool: str, name: str, text: str) -> Target:
    return _target(text, f"{name} {tool}", f"The value {_shown(text)} of {quoted(name)}")


def _target(text: str, names: str, label: str) -> Target:
    digests = digests_of_target(text, names) if len(text) <= _LONGEST_VALUE else []
    return Target(digests, _json(text[:_LONGEST_VALUE]).decode()[1:-1], label)


def _shown(text: str) -> str:
    return repr(clip(text, _SHOWN_CHARS))


def _stored_digests(arguments: Any) -> Iterator[str]:
    for name, leaf in leaves(arguments):
        if type(leaf) is not bool:
            text = text_of(leaf)
            yield from digests_of_value(text, name)
            if type(leaf) is str:
                for each in {*identifiers_in(text), *links_in(text)} - {text}:
                    yield from digests_of_value(each, name)


# Results


def _trusted_digests(result: Any, trusted: bool | tuple[str, ...], echo: "_Echo") -> list[str]:
    values = _all_values(result) if isinstance(trusted, bool) else _field_values(result, trusted)
    own = ((name, text) for name, text in values if len(text) <= _LONGEST_VALUE and not echo.holds(text))
    return list(
        {each: None for name, text in islice(own, MOST_VALUES) for each in digests_of_value(text, name)}
    )


def _all_values(result: Any) -> Iterator[tuple[str, str]]:
    """Each value; and within a text, each item of a list and each address, link or id."""
    for name, leaf in leaves(result):
        if type(leaf) is bool:
            continue
        yield name, (text := text_of(leaf))
        if type(leaf) is str and not text.isalnum():
            pieces = (each.strip() for each in _PIECES.split(text))
            parts = {*(each for each in pieces if not each.isdigit()), *identifiers_in(text)} - {text, ""}
            yield from ((name, part) for part in parts)


def _field_values(result: Any, paths: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Only whole values, since the tool has said that outsiders write some of its result."""
    tree = _tree(paths)
    for item in result if type(result) is list else [result]:
        if type(item) is dict:
            yield from _under(item, tree)
        elif "" in tree and type(result) is list:  # the path `[]`
            yield from ((name, text_of(leaf)) for name, leaf in leaves(item))


def _under(value: Any, tree: Tree) -> Iterator[tuple[str, str]]:
    if type(value) is list:
        for item in value:
            yield from _under(item, tree)
    for name in tree.keys() & value.keys() if type(value) is dict else ():
        if (below := tree[name]) is not None:
            yield from _under(value[name], below)
        else:
            yield from (
                (key, text_of(leaf)) for key, leaf in leaves(value[name], name) if type(leaf) is not bool
            )


class _Echo:
    """Tells the values that a call was given, also where its tool has changed their case or punctuation."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        texts = chain(texts_in(arguments), (text_of(leaf) for _, leaf in leaves(arguments)))
        given = {text.casefold() for text in texts}
        self._words = {word for text in given for word in re.findall(r"[^\W_]+", text)}
        self._letters = " ".join(_NOT_ALPHANUMERIC.sub("", text) for text in given)

    def holds(self, text: str) -> bool:
        letters = _NOT_ALPHANUMERIC.sub("", re.sub(r"\Ahttps?://", "", text.casefold()))
        # A few letters or digits are found within many an unrelated word.
        return letters in self._words or (len(letters) > 4 and letters in self._letters)
