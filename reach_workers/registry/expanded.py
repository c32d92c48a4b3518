"""Credentials that `${VARIABLE}` has put into a header or a URL. An upstream may echo them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.registry.parts import Project

SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|API_?KEY)$", re.IGNORECASE)

_SECRET_PLACE = re.compile(r"auth(?!or$)|token|secret|passw|cookie|session|sig(nature)?$|key$", re.IGNORECASE)
# Masking a shorter value, such as a project's key, would damage every result that holds the word.
_SHORTEST = 6


def with_masks(sandbox: SandboxSpec, project: Project, *configs: dict[str, Any]) -> SandboxSpec:
    """The name of the variable, header or parameter tells a credential from a setting such as a region."""
    # A copy of the names, since other threads add to them as they read Python files.
    values = {name: project.env.get(name, "").strip() for name in list(project.variables)}
    found = {
        value
        for name, value in values.items()
        if len(value) >= _SHORTEST
        for place, sent in _sent([sandbox.config, *configs])
        if value in sent and (SECRET_VARIABLE.search(name) or _SECRET_PLACE.search(place))
    }
    return replace(sandbox, masked=tuple(sorted(found.union(sandbox.masked)))) if found else sandbox


def _sent(configs: Iterable[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each header, URL and parameter of a query, with its name."""
    for config in configs:
        yield from _sent([config["server"]] if "server" in config else [])
        yield from config.get("headers", {}).items()
        for url in filter(None, map(config.get, ("url", "base_url"))):
            yield "", url
            yield from (pair.partition("=")[::2] for pair in url.partition("?")[2].split("&"))
