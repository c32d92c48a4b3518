"""Turns a server of an MCP client's configuration into an upstream, with its credentials in `.env`."""

import os
import re
import shlex
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote, unquote_plus, urlsplit

from reach_workers.cli.add.credentials import (
    is_placeholder,
    is_secret,
    looks_random,
    names_a_secret,
    password_option,
)
from reach_workers.cli.add.drafts import Draft, literal
from reach_workers.cli.add.grants import grant_what_is_named
from reach_workers.cli.add.sources import Source
from reach_workers.connectors.packages.commands import PackageCommand, read_command
from reach_workers.env_file import read_env_file
from reach_workers.errors import ReachError
from reach_workers.registry.tools import SECRET_VARIABLE

Json = dict[str, Any]

_URL_KEYS = ("url", "serverUrl", "httpUrl")
_USED = {
    "command",
    "args",
    "env",
    "envFile",
    "cwd",
    "headers",
    "type",
    "transport",
    "disabled",
    "description",
}
_REFERENCE = re.compile(r"\$\{([^{}]+)\}")
_CONTAINERS = ("docker", "podman", "nerdctl")


class ClientConfig:
    """The servers in the JSON of Claude Desktop, Claude Code, Cursor or VS Code, or in a piece of it."""

    def __init__(self, source: Source, project: Path) -> None:
        top = _mapping(source.settings())
        holder = top["mcp"] if "servers" in _mapping(top.get("mcp")) else top  # as in VS Code's settings.json
        sections = [_mapping(holder[key]) for key in ("mcpServers", "servers") if key in holder]
        if not sections:
            sections = [
                {"": top} if _is_server(top) else {key: top[key] for key in top if _is_server(top[key])}
            ]
        self.servers = {name: server for section in sections for name, server in section.items()}
        if not self.servers:
            raise ReachError(f"{source.label} has no server under `mcpServers` or `servers`.")
        inputs = holder.get("inputs")
        self.inputs = {
            str(each.get("id")): each for each in map(_mapping, inputs if type(inputs) is list else ())
        }
        in_workspace = source.path and source.path.parent.name in (".vscode", ".cursor")
        self.workspace = source.path.parents[1].resolve() if source.path and in_workspace else project


def fill_draft(draft: Draft, server: Any, config: ClientConfig) -> None:
    """Raises `ReachError` for a server that cannot be added."""
    if not _is_server(server):
        raise ReachError("It needs a `command` or a `url`.")
    if description := server.get("description"):
        draft.entry["description"] = literal(str(description))
    (_LocalServer if server.get("command") else _RemoteServer)(draft, server, config).fill()
    if ignored := sorted(server.keys() - _USED - {*_URL_KEYS}):
        draft.notes.append(f"These settings of the client were left out: {', '.join(ignored)}.")


class _Server:
    def __init__(self, draft: Draft, server: Json, config: ClientConfig) -> None:
        self._draft, self._server, self._config = draft, server, config
        self._inputs: dict[str, str] = {}  # the variable of each that is in use

    def _texts(self, key: str) -> dict[str, str]:
        if not isinstance(values := self._server.get(key) or {}, dict):
            raise ReachError(f"`{key}` must be an object.")
        return {name: _text(value, key) for name, value in values.items() if value is not None}

    def _without_folders(self, text: str) -> str:
        """With the client's own variables replaced, which leaves those that the user is to supply."""
        workspace, project = self._config.workspace, self._draft.settings.root
        folder = "{project}" if workspace == project else str(workspace)
        known = {
            "workspaceFolder": folder,
            "workspaceRoot": folder,
            "cwd": folder,
            "userHome": str(Path.home()),
        }
        known |= {"workspaceFolderBasename": workspace.name, "pathSeparator": "/", "/": "/"}
        known |= dict.fromkeys(("HOME", "env:HOME"), known["userHome"])
        return _REFERENCE.sub(lambda found: known.get(found[1], found[0]), text)

    def _variable(self, reference: str) -> str:
        """The variable in `.env` that `${reference}` stands for."""
        if (key := reference.removeprefix("input:")) != reference:
            if key not in self._inputs:
                asked = self._config.inputs.get(key, {})
                default, about = (
                    _text(asked.get(each) or "", "inputs") for each in ("default", "description")
                )
                keep = self._keep if asked.get("password") else self._draft.keep
                self._inputs[key] = keep(key, default, about)
            return self._inputs[key]
        if not (found := re.fullmatch(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", reference, re.ASCII)):
            raise ReachError(f"Only the editor knows ${{{reference}}}. Write its value in its place.")
        is_unset = found[2] and not self._draft.settings.env.get(found[1])
        return self._draft.keep(found[1], found[2]) if is_unset else self._draft.refer(found[1])

    def _keep(self, name: str, value: str, about: str = "") -> str:
        """For a secret that stands inside a longer text."""
        return self._draft.keep(name, value, about)

    def _alias(self, name: str, value: str) -> str:
        """For a value that is secret as a whole."""
        if found := _REFERENCE.fullmatch(value):
            return self._variable(found[1])
        return self._draft.keep(name, *(("", value) if is_placeholder(value) else (value,)))

    def _spelt(
        self, text: str, name: str, spell_reference: Callable[[str], str], spell_secret: Callable[[str], str]
    ) -> str:
        """A text with references in it. What stands between them may hold a credential as well."""
        parts = _REFERENCE.split(text)
        for index, part in enumerate(parts):
            if index % 2:
                parts[index] = spell_reference(part)
            elif is_secret("", secret := part.strip()):
                parts[index] = part.replace(secret, spell_secret(self._keep(name, secret)))
            else:
                parts[index] = literal(part)
        return "".join(parts)


class _LocalServer(_Server):
    def fill(self) -> None:
        self._secrets: dict[str, str] = {}
        self._env = self._env_file() | {
            name: self._without_folders(v) for name, v in self._texts("env").items()
        }
        words = self._words()
        try:
            package = read_command(words, self._draft.settings.root)
        except ValueError as error:
            raise ReachError(f"In its command, {error}.") from None
        settings = self._variables()
        own = len(words) - len(package.arguments) if package else 1
        if any(is_secret("", word) and "://" in word for word in words[:own]):
            raise ReachError("Its command has an index's password. Move that to your npm or pip settings.")
        arguments = [
            self._argument(word, before) for before, word in zip(words[own - 1 :], words[own:], strict=False)
        ]
        mcp: Json = {"command": [*map(literal, words[:own]), *arguments], "env": settings}
        same = all(name == alias for name, alias in self._secrets.items())
        mcp["secrets"] = list(self._secrets) if same else self._secrets
        self._grant(mcp, package, [*words[own:], *self._env.values()])
        self._draft.entry["mcp"] = {key: value for key, value in mcp.items() if value}

    def _grant(self, mcp: Json, package: PackageCommand | None, values: list[str]) -> None:
        # By default it keeps its data among its code, which no server may write to.
        if package and package.name == "@modelcontextprotocol/server-memory":
            file = mcp["env"].get("MEMORY_FILE_PATH", "")
            if not file.startswith(("/", "{project}", "$")):
                values = [each for each in values if each != file]
                folder = f"data/{self._draft.name}"
                mcp["env"]["MEMORY_FILE_PATH"] = f"{{project}}/{folder}/{Path(file).name or 'memory.jsonl'}"
                mcp["paths"] = {"write": [folder]}
        grant_what_is_named(mcp, values, self._draft)

    def _words(self) -> list[str]:
        command, arguments = self._server["command"], self._server.get("args") or []
        if not isinstance(arguments, list):
            raise ReachError("`args` must be a list.")
        if isinstance(command, str) and " " in command and not re.match(r"/|[A-Za-z]:\\", command):
            with suppress(ValueError):  # Cursor takes a whole command line here
                command = shlex.split(command)
        given = [*(command if isinstance(command, list) else [command]), *arguments]
        words = [self._without_folders(_text(each, "args")) for each in given]
        if len(words) > 2 and PureWindowsPath(words[0]).stem.lower() == "cmd" and words[1].lower() == "/c":
            words = words[2:] if len(words) > 3 else words[2].split()
        if words[:1] in (["env"], ["/usr/bin/env"]):  # for clients that once had no `env`
            settings = list(takewhile(re.compile(r"\w+=").match, words[1:]))
            self._env |= dict(each.partition("=")[::2] for each in settings)
            words = words[1 + len(settings) :]
        program = PureWindowsPath(words[0] if words else "").stem
        if program in _CONTAINERS:
            raise ReachError(
                f"A sandbox may not run {program}, as a container would escape it. Use the server's npx or "
                "uvx command, or run the container yourself and give its `url`."
            )
        if self._without_folders(str(self._server.get("cwd") or ".")) not in (".", "{project}"):
            raise ReachError(
                "A server runs in the project folder. Remove `cwd`, and give whole paths in `args`."
            )
        first = program if program in ("npx", "uvx") else "".join(words[:1]).replace("{project}", ".")
        return [os.path.expanduser(word) for word in (first, *words[1:])]  # noqa: PTH111

    def _env_file(self) -> dict[str, str]:
        if not (name := self._server.get("envFile")):
            return {}
        root = self._draft.settings.root
        path = self._config.workspace / self._without_folders(str(name)).replace("{project}", str(root))
        if path.resolve() == self._draft.settings.env_file.resolve():
            self._draft.notes.append("It is not given all of .env. List what it needs under `secrets`.")
            return {}
        return read_env_file(path, {})

    def _variables(self) -> dict[str, str]:
        """Those that are no secret. The others are noted in `_secrets`."""
        settings = {}
        for name, value in self._env.items():
            whole = _REFERENCE.fullmatch(value)
            if whole and self._hides(whole[1], name):
                self._secrets[name] = self._variable(whole[1])
            elif _REFERENCE.search(value):
                settings[name] = self._with_references(value, name)
            elif not value and names_a_secret(name):
                self._draft.notes.append(
                    f"{name} was blank, and is left out. To set it, list it under `secrets`."
                )
            elif is_secret(name, value):
                self._secrets[name] = self._alias(name, value)
            else:
                settings[name] = literal(value)
        return settings

    def _argument(self, word: str, before: str) -> str:
        option, equals, value = word.partition("=")
        if not (equals and re.fullmatch(r"-*[\w.-]+", option)):
            is_value = re.fullmatch(r"-[\w-]+", before) and not word.startswith("-")
            option, equals, value = before if is_value else "", "", word
        start, option = option + equals if equals else "", password_option(option, value)
        if _REFERENCE.search(value):
            return start + self._with_references(value, option or "argument")
        if not is_secret(option, value):
            return literal(word)
        return start + self._placeholder(self._alias(option or ("url" if "://" in value else "key"), value))

    def _with_references(self, text: str, name: str) -> str:
        def spell(reference: str) -> str:
            if reference in self._env and reference != name:  # for the program itself to expand
                return f"$${{{reference}}}"
            variable = self._variable(reference)
            return self._placeholder(variable) if self._hides(reference, name, text) else f"${{{variable}:-}}"

        return self._spelt(text, name, spell, self._placeholder)

    def _hides(self, reference: str, name: str, text: str = "") -> bool:
        """A value that is not known yet is a secret, unless a name says that it is a place or a mode."""
        asked = self._config.inputs.get(reference.removeprefix("input:"), {})
        if asked.get("password") or names_a_secret(name) or names_a_secret(reference) or is_secret("", text):
            return True
        plain = (
            r"(?i)(dir|directory|folder|path|root|host|port|region|zone|mode|level|env|lang|user(name)?|id)$"
        )
        return not (asked.get("options") or re.search(plain, reference) or re.search(plain, name))

    def _placeholder(self, alias: str) -> str:
        self._secrets[alias] = alias
        return f"{{{alias}}}"


class _RemoteServer(_Server):
    """Its first credential becomes its `auth`. Any other is a `${VARIABLE}`, which is masked as well."""

    def fill(self) -> None:
        self._auth: Json = {}
        written = sorted(self._texts("headers").items(), key=lambda each: each[0].lower() != "authorization")
        headers = {name: kept for name, value in written if (kept := self._header(name, value)) is not None}
        url = _text(next(self._server[key] for key in _URL_KEYS if self._server.get(key)), "url")
        is_old = "sse" in (self._server.get("type"), self._server.get("transport"))
        entry = {"mcp": {"url": self._url(url.strip()), **({"transport": "sse"} if is_old else {})}}
        entry |= {"auth": self._auth, "headers": headers}
        self._draft.entry |= {key: value for key, value in entry.items() if value}

    def _keep(self, name: str, value: str, about: str = "") -> str:
        return self._draft.keep(_masked_name(name), value, about)

    def _header(self, name: str, value: str) -> str | None:
        """None if `auth` sends it."""
        scheme, credential = re.findall(r"(?is)^((?:bearer|basic|token) +)?(.*)", value.strip())[0]
        if not (names_a_secret(name) or is_secret(name, value)) or _is_composed(credential):
            return self._expanded(value, name)
        kind = scheme.strip().lower() if name.lower() == "authorization" else ""
        if self._auth or not (kind == "bearer" or (kind == "basic" and _login(credential)) or not scheme):
            return f"{scheme}${{{self._alias(_masked_name(_own_name(self._draft, name)), credential)}}}"
        if kind == "bearer":
            self._authenticate("token", credential, type="bearer")
        elif kind == "basic":
            self._authenticate("password", _login(credential), type="basic")
        else:
            self._authenticate(_own_name(self._draft, name), credential, type="header", name=name)
        return None

    def _url(self, url: str) -> str:
        parts = re.fullmatch(r"(?s)(\w+://)(?:([^/?#]*)@)?([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?", url)
        if not parts:
            return self._expanded(url, "url")
        scheme, login, host, path, query = (each or "" for each in parts.groups())
        if login:
            if self._auth or _REFERENCE.search(login):
                raise ReachError("Its URL has a login that cannot be moved to `auth`. Give it as a header.")
            self._authenticate("password", unquote(login if ":" in login else f"{login}:"), type="basic")
        steps = [
            f"${{{self._alias('token', step)}}}" if looks_random(step) else self._expanded(step, "token")
            for step in path.split("/")
        ]
        kept = "&".join(filter(None, map(self._parameter, query.split("&"))))
        host = self._expanded(host, "host") if "${" in host else host
        return f"{scheme}{host}{'/'.join(steps)}{'?' if kept else ''}{kept}"

    def _parameter(self, pair: str) -> str | None:
        """None if `auth` sends it."""
        name, equals, value = pair.partition("=")
        if not (value and is_secret(name, unquote(value))) or _is_composed(value):
            return literal(name) + equals + self._expanded(value, name)
        if self._auth:
            return f"{literal(name)}=${{{self._alias(_masked_name(_own_name(self._draft, name)), value)}}}"
        self._authenticate(_own_name(self._draft, name), unquote_plus(value), type="query", name=name)
        return None

    def _authenticate(self, variable: str, credential: str, /, **auth: str) -> None:
        self._auth = {key: literal(each) for key, each in auth.items()}
        self._auth["credential_env"] = self._alias(variable, credential)

    def _expanded(self, text: str, name: str) -> str:
        return self._spelt(text, name, lambda each: f"${{{self._variable(each)}:-}}", "${{{}}}".format)


def _is_composed(text: str) -> bool:
    return bool(_REFERENCE.search(text)) and not _REFERENCE.fullmatch(text)


def _login(encoded: str) -> str:
    """The `user:password` of a Basic header, or "" if it has none."""
    with suppress(ValueError):
        return pair if ":" in (pair := b64decode(encoded, validate=True).decode()) else ""
    return ""


def _own_name(draft: Draft, name: str) -> str:
    return f"{draft.name}_{re.sub('(?i)^x-', '', name)}"


def _masked_name(name: str) -> str:
    """The value of a `${VARIABLE}` is masked if its name says that it is a credential."""
    return name if SECRET_VARIABLE.search(name.replace("-", "_")) else f"{name}_secret"


def default_name(server: Json) -> str:
    """For a server that was pasted without its name."""
    url = next((str(server[key]) for key in _URL_KEYS if server.get(key)), "")
    with suppress(ValueError):
        if len(labels := (urlsplit(url).hostname or "").split(".")) > 1 and not labels[-1].isdigit():
            return labels[-2]
    raise ReachError("This server has no name. Give it one with --name.")


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _is_server(value: Any) -> bool:
    given = (_mapping(value).get(key) for key in ("command", *_URL_KEYS))
    return any(each and isinstance(each, str | list) for each in given)


def _text(value: Any, key: str) -> str:
    if isinstance(value, dict | list) or value is None or re.search("[\0\ud800-\udfff]", str(value)):
        raise ReachError(f"Each value in `{key}` must be text.")
    return str(value).lower() if isinstance(value, bool) else str(value)
