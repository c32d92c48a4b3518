"""Runs OpenAPI tools in a sandbox, and tells a model which arguments give the next page of a result.

A next-page URL is never requested. Only its query is read, into arguments of the same tool, and those pass
admission like any others. So neither an upstream nor a model can steer a call to another host or operation.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jmespath
import msgspec
from msgspec.structs import replace

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.http.requests import as_text, invalid, with_query
from reach_workers.connectors.http.responses import HttpResponse
from reach_workers.connectors.http.runtime import HttpTool, Sender
from reach_workers.connectors.openapi.requests import ApiRequestBuilder
from reach_workers.connectors.openapi.spec import ApiEndpoint, Pagination
from reach_workers.results import summary
from reach_workers.results.encoding import Document, decode_json
from reach_workers.results.masking import Scrubber
from reach_workers.results.shaping import Shaper, offload_if_large
from reach_workers.sandbox.files import JobFiles
from reach_workers.sandbox.protocol import Job
from reach_workers.sandbox.runtime import Runtime

# What a link may add that the document does not declare. Anything else could change what the call does.
_PAGING_NAME = re.compile(
    r"[$_]?((next|per|start|starting|ending)[_.-]?)?"
    r"(page|pagination|cursor|offset|skip|after|before|start|since|marker|continue|continuation|next|limit|top)"
    r"([_.\[-]?(token|size|number|num|id|key|index|at|cursor|offset|limit|after|before|info)]?)?|(max|min)_id",
    re.IGNORECASE,
)
_LINK = re.compile(r"<([^<>]*)>([^<]*)")
_REL_NEXT = re.compile(r""";\s*rel\s*=\s*(?:["'](?:[^"']*\s)?)?next(?![^\s"';,])""", re.IGNORECASE)
_MAY_BE_MORE = (
    "There may be more, but the response does not say how to ask for it with this tool's arguments."
)


class ApiTool(HttpTool):
    stores_binary = True

    def __init__(self, operation: Operation) -> None:
        endpoint = msgspec.convert(operation.config, ApiEndpoint)
        super().__init__(operation, endpoint.method, endpoint.idempotency_header)
        self.builder = ApiRequestBuilder(endpoint)
        self.pager = endpoint.pagination and Pager(
            endpoint.pagination, endpoint, operation, self.builder.taken
        )


class OpenApiRuntime(Runtime[ApiTool]):
    async def start(self) -> None:
        self._sender = Sender(self.sandbox)
        await self._sender.credentials.warm()

    def prepare(self, operation: Operation) -> ApiTool:
        return ApiTool(operation)

    async def run(self, job: Job, plan: ApiTool, shaper: Shaper) -> Outcome:
        arguments = msgspec.json.decode(job.arguments)
        request = await plan.builder.build(arguments, JobFiles(self.sandbox, job))
        if plan.pager:
            request.url = with_query(request.url, plan.pager.extra_query(arguments))
        response = await self._sender.send(plan, request, job)
        outcome = await plan.reader.outcome(response, shaper, job.call_id)
        if outcome.error or not plan.pager:
            return outcome
        about = outcome, response, arguments, job.call_id, self.sandbox.scrubber
        return await offload_if_large(len(response.body), plan.pager.with_next_page, *about)


class _NextPageUnknown(Exception):
    """Saying that this was the last page could be false."""


class Pager:
    """The pagination rule of one tool."""

    def __init__(
        self, rule: Pagination, endpoint: ApiEndpoint, operation: Operation, taken: frozenset[str]
    ) -> None:
        self._rule, self._tool, self._taken = rule, operation.tool, taken
        self._has_own_summary = operation.shaping.summary_template or operation.shaping.summary_function
        self._argument = rule.parameter or ""
        self._schemas = self._tool.input_schema.get("properties", {})
        in_query = (each for each in endpoint.parameters if each.place == "query")
        self._in_query = {each.name: each.argument for each in in_query if each.argument in self._schemas}
        self._next, self._items, self._more = (
            jmespath.compile(each) if each else None for each in (rule.next, rule.items, rule.more)
        )

    def extra_query(self, arguments: dict[str, Any]) -> str:
        if self._rule.type != "link":
            return ""
        pairs = parse_qsl(as_text(arguments.get(self._argument)), keep_blank_values=True)
        if not all(self._may_add(name) for name, _ in pairs):
            raise invalid(f"{self._argument} must be exactly as `next_page` gave it.")
        return urlencode(pairs)

    def with_next_page(
        self,
        outcome: Outcome,
        response: HttpResponse,
        arguments: dict[str, Any],
        call_id: str,
        scrubber: Scrubber,
    ) -> Outcome:
        try:
            head: dict[str, Any] = {"next_page": self._next_page(response, arguments)}
        except (_NextPageUnknown, ValueError, TypeError):
            head = {"next_page": None, "warning": _MAY_BE_MORE}
        start = scrubber.json(msgspec.json.encode(head))
        data, most = b'%b,"result":%b}' % (start[:-1], outcome.data), self._tool.max_chars
        oversize = outcome.oversize or (len(data) > most and len(data.decode()) > most)
        if not oversize and outcome.summary is None:
            return replace(outcome, data=data)
        # `next_page` follows the summary in full, since a summary may cut a long cursor.
        ending = f"\n{start.decode()}"
        room = max(most - len(ending), most // 2)
        if outcome.summary is not None and (self._has_own_summary or not oversize):
            text = summary.cut(outcome.summary, room)
        else:
            text = summary.summarise(Document(data).skimmed(room), room, call_id)
        return replace(outcome, data=data, summary=summary.cut(text + ending, most), oversize=oversize)

    def _next_page(self, response: HttpResponse, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments that change, or None after the last page."""
        # Only a Link header can lead on from a page that is not JSON. For any other rule, this raises.
        reads_body = response.body and (self._rule.type != "link" or self._next or self._more)
        value = decode_json(response.text() or "") if reads_body else None
        more = self._more.search(value) if self._more else None
        if self._more and not more:
            return None
        if self._rule.type in ("page", "offset"):
            found: Any = self._next_number(value, arguments)
        else:
            found = self._next.search(value) if self._next else _next_link(response)
        if found in (None, "") or found is False:
            if more:
                raise _NextPageUnknown
            return None
        changes = (
            self._arguments_in_link(str(found)) if self._rule.type == "link" else {self._argument: found}
        )
        changes = {name: self._typed(name, each) for name, each in changes.items()}
        if not (changes := {name: each for name, each in changes.items() if arguments.get(name) != each}):
            raise _NextPageUnknown
        return changes

    def _next_number(self, value: Any, arguments: dict[str, Any]) -> int | None:
        items = self._items.search(value) if self._items else _only_list(value)
        counts_pages = self._rule.type == "page"
        if not (counts_pages and self._more):
            if value is not None and not isinstance(items, list):
                raise _NextPageUnknown
            if not items:
                return None
        current = arguments.get(self._argument)
        return int((self._rule.start or 0) if current is None else current) + (
            1 if counts_pages else len(items)
        )

    def _arguments_in_link(self, url: str) -> dict[str, Any]:
        pairs = parse_qsl(url.partition("#")[0].partition("?")[2])
        # A link only repeats a list or an object, such as a filter, and the caller still has those.
        changes = {
            argument: text
            for name, text in pairs
            if (argument := self._in_query.get(name)) and not self._is(argument, "array", "object")
        }
        undeclared = urlencode([(name, text) for name, text in pairs if self._may_add(name)])
        return changes | {self._argument: undeclared or None}

    def _may_add(self, name: str) -> bool:
        return name.lower() not in self._taken and bool(
            name in self._rule.keep or _PAGING_NAME.fullmatch(name)
        )

    def _typed(self, argument: str, value: Any) -> Any:
        if value is not None and self._is(argument, "string"):
            return as_text(value)
        if isinstance(value, str) and self._is(argument, "integer", "number", "boolean"):
            with suppress(ValueError):
                return msgspec.json.decode(value)
        return value

    def _is(self, argument: str, *kinds: str) -> bool:
        return any(kind in self._schemas.get(argument, {}).get("type", ()) for kind in kinds)


def _only_list(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    lists = [each for each in value.values() if isinstance(each, list)]
    return lists[0] if len(lists) == 1 else None


def _next_link(response: HttpResponse) -> str | None:
    headers = ",".join(value for name, value in response.headers.items() if name.lower() == "link")
    return next((url for url, parameters in _LINK.findall(headers) if _REL_NEXT.search(parameters)), None)


RUNTIME = OpenApiRuntime
