"""Turns an OpenAPI document into an upstream: its copy in `specs/`, its address and its credential."""

import posixpath
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unicodedata import normalize
from urllib.parse import quote, unquote, urljoin

from reach_workers.cli.add.drafts import Draft, literal, unused_name
from reach_workers.cli.add.sources import Source, read_source
from reach_workers.connectors.openapi.document import ApiDocument, Json, listed, mapping, prose
from reach_workers.connectors.openapi.operations import operations, server_url, usable
from reach_workers.errors import ReachError, RegistryError

_OTHER_FILE = re.compile(r"""\$ref["']?\s*:\s*["']?([^\s"'#:,}]+)(?=[\s"'#,}]|$)""")
_MOST_FILES = 2000


class Api:
    def __init__(self, source: Source) -> None:
        self._source, self._suffix = source, ".json" if source.is_json else ".yaml"
        with TemporaryDirectory() as folder:
            (path := Path(folder, f"document{self._suffix}")).write_text(source.text, "utf-8")
            try:
                document = ApiDocument(path, path.parent)
            except RegistryError as error:
                raise ReachError(str(error).replace(path.name, source.label)) from None
            self._root = document.root
            self._own_servers = {each.own_server for each in operations(document, [])}

    def default_name(self) -> str:
        """The first word of its title that says whose API it is."""
        title = normalize("NFKD", prose(mapping(self._root.get("info")).get("title")))
        words = re.findall(r"[a-z][a-z0-9]*", title.encode("ascii", "ignore").decode().lower())
        return next(
            (word for word in words if word not in ("the", "swagger", "openapi", "api", "rest")), "api"
        )

    def fill(self, draft: Draft, base_url: str | None) -> None:
        draft.entry["openapi"] = self._copy(draft)
        # A `base_url` would also replace the servers that single operations name.
        home = server_url(self._root)
        if base_url or not (usable(home) and any(self._own_servers)):
            draft.entry["base_url"] = literal(base_url or self._address())
        if auth := self._auth(draft):
            draft.entry["auth"] = auth

    def _copy(self, draft: Draft) -> str:
        """With the files that its `$ref`s name, as far as they lie in its own folder."""
        source, specs = self._source, draft.settings.registry / "specs"
        own = source.path.name if source.path else posixpath.basename(source.label)
        own = own if own.endswith((self._suffix, ".yml")) else f"openapi{self._suffix}"
        files, pending = {own: source.text}, [own] if source.path or source.url else []
        for name in pending:
            for reference in dict.fromkeys(_OTHER_FILE.findall(files[name])):
                other = posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(reference)))
                if other not in files and len(files) < _MOST_FILES and (text := self._neighbour(other)):
                    files[other] = text
                    pending.append(other)
        if len(files) == 1:
            draft.files[name := f"specs/{unused_name(specs, draft.name, self._suffix)}"] = source.text
            return name
        folder = f"specs/{unused_name(specs, draft.name)}"
        draft.files |= {f"{folder}/{name}": text for name, text in files.items()}
        return literal(f"{folder}/{own}")

    def _neighbour(self, name: str) -> str | None:
        """The importer names each operation that needs a file which is left out here."""
        source = self._source
        if name.startswith(("/", ".")) or not name.lower().endswith((".json", ".yaml", ".yml")):
            return None
        if source.path is None:
            return read_source(urljoin(source.url or "", quote(name))).text
        path = source.path.parent / name
        inside = path.is_file() and path.resolve().is_relative_to(source.path.parent.resolve())
        return read_source(str(path)).text if inside else None

    def _address(self) -> str:
        """It is written out, so that a newer document cannot send the credential elsewhere."""
        shared = next(iter(self._own_servers)) if len(self._own_servers) == 1 else None
        named = shared or server_url(self._root) or str(self._root.get("basePath") or "/")
        fetched_from = re.sub(r"(?<=//)[^/]*@|[?#].*", "", self._source.url or "")
        if not (address := usable(urljoin(fetched_from, named))):
            raise ReachError("The document does not say where the API is. Give that with --base-url.")
        return address.rstrip("/")

    def _auth(self, draft: Draft) -> Json | None:
        root = self._root
        schemes = mapping(
            root.get("securityDefinitions") or mapping(root.get("components")).get("securitySchemes")
        )
        asked = [name for each in listed(root.get("security")) for name in mapping(each)]
        ways = [_way(mapping(schemes.get(name))) for name in dict.fromkeys([*asked, *schemes])]
        if not (usable_ways := [way for way in ways if way]):
            return None
        auth, variable, about = usable_ways[0]
        if len(usable_ways) > 1 or "OAuth" in about:
            draft.notes.append(
                "The document has other ways to sign in. See `auth` in docs/reference/registry.md."
            )
        if not asked:
            draft.notes.append("If the operations that you want need no credential, remove `auth`.")
        return auth | {"credential_env": draft.keep(f"{draft.name}_{variable}", "", about)}


def _way(scheme: dict[str, Any]) -> tuple[Json, str, str] | None:
    """A security scheme as `auth`, with the last word of its variable, and what that is to hold."""
    kind, place = str(scheme.get("type")).lower(), scheme.get("in")
    if kind == "apikey" and place in ("header", "query"):
        name = str(scheme.get("name"))
        about = f"the value of its {name} {'header' if place == 'header' else 'parameter'}"
        return {"type": place, "name": literal(name)}, "api_key", about
    if "basic" in (kind, str(scheme.get("scheme")).lower()):
        return {"type": "basic"}, "password", "user:password"
    if str(scheme.get("scheme")).lower() == "bearer":
        return {"type": "bearer"}, "token", "a bearer token"
    if kind in ("oauth2", "openidconnect"):
        return {"type": "bearer"}, "token", "an OAuth access token"
    return None
