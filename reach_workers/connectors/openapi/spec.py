"""The connector settings of OpenAPI tools: what the registry hands to the sandbox."""

import re
from typing import Literal

from msgspec import field

from reach_workers.catalog.definitions import Definition

FORM = "application/x-www-form-urlencoded"
PAGE_QUERY = "page_query"  # the argument for those parameters of a next-page link that the document omits

_JSON = re.compile(r"[^;]*[/+]json\s*(;|$)", re.IGNORECASE)


class ApiInput(Definition, frozen=True, kw_only=True):
    """A parameter, or a field of the body."""

    argument: str
    name: str
    place: str  # path, query, querystring, header, cookie or body
    style: str | None = None  # as in OpenAPI, and `tabDelimited`; None if `media_type` or the value decides
    explode: bool = False
    allow_reserved: bool = False
    media_type: str | None = None
    file: bool = False


class RequestBody(Definition, frozen=True, kw_only=True):
    media_type: str
    encoding: Literal["json", "form", "multipart", "raw"]
    required: bool = False
    argument: str | None = None  # holds the whole body; without it, each field is an argument
    fields: tuple[ApiInput, ...] = ()  # beside `argument`, only those that need saying
    open: bool = False  # arguments that go nowhere else are fields too


class Pagination(Definition, frozen=True, kw_only=True):
    type: Literal["cursor", "page", "offset", "link"]
    parameter: str | None = None  # in an `Endpoint`, the name of its argument
    next: str | None = None  # this and the next two are JMESPath, on the whole response
    items: str | None = None
    more: str | None = None
    start: int | None = None
    keep: tuple[str, ...] = ()  # parameters of a link that are neither declared nor usual for paging


class ApiEndpoint(Definition, frozen=True, kw_only=True):
    """`Operation.config` of the openapi kind. `SandboxSpec.config` is a `http.spec.Server`."""

    method: str
    url: str  # whole, with {placeholders}
    headers: dict[str, str] = field(default_factory=dict)
    parameters: tuple[ApiInput, ...] = ()
    body: RequestBody | None = None
    withheld: tuple[str, ...] = ()  # names in the query that no argument may set, such as the API key's
    pagination: Pagination | None = None
    idempotency_header: str | None = "Idempotency-Key"
    as_file: bool = False


def is_json(media_type: str) -> bool:
    return _JSON.match(media_type) is not None
