"""From a call's arguments to the request of one operation."""

from typing import Any
from urllib.parse import parse_qsl

from msgspec.structs import replace

from reach_workers.connectors.http.auth import with_query
from reach_workers.connectors.http.requests import UrlTemplate
from reach_workers.connectors.http.sender import Request
from reach_workers.connectors.openapi import styles
from reach_workers.connectors.openapi.bodies import BodyWriter
from reach_workers.connectors.openapi.spec import FORM, ApiEndpoint, ApiInput


class RequestWriter:
    def __init__(self, endpoint: ApiEndpoint) -> None:
        self._endpoint = endpoint
        self._url = UrlTemplate(endpoint.url)
        self._in_path = [each for each in endpoint.parameters if each.place == "path"]
        self._others = [each for each in endpoint.parameters if each.place != "path"]
        fixed = [name for name, _ in parse_qsl(endpoint.url.partition("?")[2], keep_blank_values=True)]
        named = [each.name for each in self._others if each.place in ("query", "cookie")]
        self.taken = frozenset(name.lower() for name in (*fixed, *named, *endpoint.withheld, "_method"))
        elsewhere = [each.argument for each in endpoint.parameters]
        elsewhere += [endpoint.pagination.parameter or ""] if endpoint.pagination else []
        self._body = endpoint.body and BodyWriter(endpoint.body, elsewhere)

    def request(self, arguments: dict[str, Any]) -> Request:
        path = {each.name: styles.in_path(each, arguments.get(each.argument)) for each in self._in_path}
        request = Request(self._url.with_encoded(path), self._endpoint.headers.copy())
        for spec in self._others:
            if (value := arguments.get(spec.argument)) is not None:
                self._add(request, spec, value)
        if self._body and (body := self._body.write(arguments)):
            request.headers["Content-Type"], request.body = body
        return request

    def _add(self, request: Request, spec: ApiInput, value: Any) -> None:
        if spec.place == "header":
            request.headers[spec.name] = styles.in_header(spec, value)
        elif spec.place == "cookie":
            cookies = styles.joined(styles.check_names(spec, styles.in_cookie(spec, value), self.taken), "; ")
            if cookies := "; ".join(filter(None, (request.headers.get("Cookie"), cookies))):
                request.headers["Cookie"] = cookies
        else:
            request.url = with_query(request.url, self._query(spec, value))

    def _query(self, spec: ApiInput, value: Any) -> str:
        if spec.place == "querystring":
            if not (isinstance(value, dict) and (spec.media_type or FORM).startswith(FORM)):
                return styles.encoded(styles.as_content(spec, value))
            spec = replace(spec, style="form", explode=True)
        return styles.joined(styles.check_names(spec, styles.in_query(spec, value), self.taken))
