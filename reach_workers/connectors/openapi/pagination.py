"""The `pagination` key of an OpenAPI upstream or override, and which operations it suits."""

from msgspec.structs import replace

from reach_workers.connectors.openapi.arguments import ArgumentCollector
from reach_workers.connectors.openapi.schemas import SchemaNode
from reach_workers.connectors.openapi.spec import PAGE_QUERY, ApiEndpoint, Pagination
from reach_workers.registry.fields import Readers, choice, integer, record, text, words
from reach_workers.registry.nodes import Node
from reach_workers.registry.tools import expression

HOW_TO_PAGE = "For more, call again with the same arguments plus those in the result's `next_page`."

_FIELDS: Readers = {
    "type": choice("cursor", "page", "offset", "link"),
    "parameter": text,
    "next": expression,
    "items": expression,
    "more": expression,
    "start": integer(0),
    "keep": words,
}
_TAKES = {
    "cursor": {"parameter", "next", "more"},
    "page": {"parameter", "items", "more", "start"},
    "offset": {"parameter", "items", "more", "start"},
    "link": {"next", "more", "keep"},
}


def pagination(node: Node) -> Pagination | None:
    """`false` turns it off, and a type alone stands for `{type: ...}`."""
    if node.value is False:
        return None
    if not isinstance(node.value, dict):
        node = Node({"type": node}, node.file, node.line)
    fields = record(node, _FIELDS, required=("type",))
    kind = fields["type"]
    for key in sorted(fields.values.keys() - {"type", *_TAKES[kind]}):
        raise fields.problem(key, f"`{key}` has no meaning for pagination of type {kind}")
    if kind == "cursor" and "next" not in fields:
        raise node.problem("pagination of type cursor needs `next`: where the response has the next cursor")
    return Pagination(**({} if kind == "link" else {"parameter": kind}) | fields.values)


def paging_of(
    wish: Pagination, endpoint: ApiEndpoint, arguments: ArgumentCollector, *, chosen: bool
) -> Pagination | None:
    """None if the operation has no pages. `chosen` means that an override names it, so less is assumed."""
    if wish.type == "link":
        if not chosen and (endpoint.method != "GET" or endpoint.url.partition("?")[0].endswith("}")):
            return None
        outline = SchemaNode({"type": "string"}, "Only as `next_page` gives it.")
        return replace(wish, parameter=arguments.add(PAGE_QUERY, "link", outline, required=False))
    inputs = [each for each in endpoint.parameters if chosen or each.place == "query"]
    inputs += endpoint.body.fields if chosen and endpoint.body else ()
    argument = next((each.argument for each in inputs if wish.parameter in (each.name, each.argument)), None)
    if not argument:
        return None
    return replace(wish, parameter=argument, start=_start(wish, arguments.defaults.get(argument)))


def _start(wish: Pagination, default: object) -> int | None:
    if wish.start is not None or wish.type == "cursor":
        return wish.start
    return int(str(default)) if str(default).isdecimal() else int(wish.type == "page")
