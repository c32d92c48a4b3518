"""The course of `reach add`: write each upstream, ask it for its tools, and say what is left to do."""

import asyncio
import json
import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from reach_workers.catalog.definitions import Tool
from reach_workers.cli.add.apis import Api
from reach_workers.cli.add.drafts import Draft, ExistingRegistry, upstream_name
from reach_workers.cli.add.mcp_clients import ClientConfig, default_name, fill_draft
from reach_workers.cli.add.sources import Source, read_source
from reach_workers.cli.common import short_path
from reach_workers.cli.output import Styled, counted, print_error, say, warn
from reach_workers.connectors.mcp.config import McpTools
from reach_workers.connectors.packages.lock import LOCK_FILE
from reach_workers.errors import ReachError, RegistryError
from reach_workers.registry.documents import advice
from reach_workers.registry.loading import Registry, read_registry
from reach_workers.settings import Settings
from reach_workers.worker.discovery import Discovery

Fillers = list[tuple[str, Callable[[Draft], None]]]  # each upstream's name, and what writes its entry

_MOST_SHOWN = 12
# Many servers name no upper version of the SDK, and end with one of these under its second.
_IS_FOR_OLDER_SDK = re.compile(
    r"'Server' object has no attribute|(No module named|ImportError: .* from) 'mcp\b"
)


def add_upstreams(
    settings: Settings, where: str, name: str | None, only: list[str], base_url: str | None
) -> bool:
    """Whether all of them were added. One that cannot be is reported, and stops no other."""
    source, existing = read_source(where), ExistingRegistry(settings)
    if source.is_api:
        if only:
            raise ReachError("--only chooses among MCP servers. For an API, write `include` in its new file.")
        api = Api(source)
        fillers: Fillers = [(name or api.default_name(), partial(api.fill, base_url=base_url))]
    else:
        fillers = _mcp_servers(source, settings, name, only, base_url)
    added = []
    for written, fill in fillers:
        try:
            fill(draft := Draft(upstream_name(written), settings, existing))
            added.append((draft, short_path(draft.save(), settings)))
        except ReachError as error:
            print_error(f"{written} is not added. {error}")
    registry = _read_again(settings) if added else None
    tools: list[Tool] = []
    for draft, file in added:
        say(Styled(f"Added {draft.name}", "bold green"), f" in {file}")
        tools += _report(draft, registry)
    if added:
        _show_grants([draft.name for draft, _ in added], tools, existing)
    if source.path and any(value for draft, _ in added for value in draft.variables.values()):
        say(f"\n{source.label} is unchanged, and still holds the secrets. Keep it out of git.")
    return len(added) == len(fillers) and registry is not None


def _mcp_servers(
    source: Source, settings: Settings, name: str | None, only: list[str], base_url: str | None
) -> Fillers:
    if source.url:  # a page could name any program to run
        raise ReachError(
            f"{source.label} is not an OpenAPI document. Give the URL of its JSON or YAML, not of the page "
            "that shows it. An MCP client's JSON is read only from a file or from standard input."
        )
    config = ClientConfig(source, settings.root)
    if base_url:
        raise ReachError("--base-url is for an OpenAPI document.")
    for each in set(only) - config.servers.keys():
        raise ReachError(f"{source.label} has no server {each!r}; {advice(each, config.servers)}")
    chosen = {key: server for key, server in config.servers.items() if key in only or not only}
    for key, server in list(chosen.items()):
        if isinstance(server, dict) and server.get("disabled") is True and not only:
            say(f"{key} is disabled, and is left out. Name it with --only to add it.")
            del chosen[key]
    if name and len(chosen) > 1:
        raise ReachError("--name is for one server. Choose it with --only.")
    return [
        (name or key or default_name(server), partial(fill_draft, server=server, config=config))
        for key, server in chosen.items()
    ]


def _read_again(settings: Settings) -> Registry | None:
    try:
        return read_registry(settings.registry, Settings.load(settings.root).env)
    except RegistryError as error:
        print_error(f"The registry has other problems. Mend them, and then run `reach check`.\n{error}")
        return None


def _report(draft: Draft, registry: Registry | None) -> list[Tool]:
    """What was written, what the upstream may reach, and its tools if it can tell them yet."""
    for file in list(draft.files)[:1]:
        say(f"  Copied its document to {short_path(draft.settings.registry / file, draft.settings)}")
    if moved := [name for name, value in draft.variables.items() if value]:
        say(f"  Put {', '.join(moved)} in .env")
    if "command" in (mcp := draft.entry.get("mcp", {})):
        _show_reach(mcp)
    for note in dict.fromkeys(draft.notes):
        say(f"  {note}")
    for name, about in draft.wanted.items():
        say("  ", Styled(f"Set {name} in .env", "yellow"), f": {about}" if about else "")
    return _tools(draft, registry) if registry else []


def _show_reach(mcp: dict[str, Any]) -> None:
    paths, hosts = mcp.get("paths", {}), mcp.get("network")
    for access, each in paths.items():
        say(f"  It may {access} {', '.join(each)}")
    if not paths:
        say("  It may use no file of yours. If it needs a folder, add under `mcp`: paths: {write: [FOLDER]}")
    if hosts:
        say(f"  It may connect to {', '.join(hosts)}")
    else:
        say('  It may connect to no host. If it needs one, add under `mcp`: network: ["HOST:PORT"]')


def _tools(draft: Draft, registry: Registry) -> list[Tool]:
    part, described = registry.parts[key := f"upstream:{draft.name}"], None
    if isinstance(part, McpTools):
        with _ServerOutput() as printed:
            answer = asyncio.run(Discovery(Settings.load(draft.settings.root)).ask(registry, key))
        if "package" in part.probe.config:
            say(f"  Its version is recorded in {draft.settings.registry.name}/{LOCK_FILE}. Commit that file.")
        if answer.failure and draft.wanted and "is not set" in answer.failure:
            say("  Then run `reach check`, which asks it for its tools.")
            return []
        if answer.failure:
            warn("\n    ".join([f"  It has not listed its tools: {answer.failure}", *printed[-_MOST_SHOWN:]]))
            if "HTTP 401" in answer.failure and "auth" not in draft.entry:
                say("  If each user signs in to it, add beside `mcp`: auth: {type: user_oauth}")
            if part.package and part.package.launcher == "uvx" and _IS_FOR_OLDER_SDK.search("".join(printed)):
                say("  It may be written for version 1 of the MCP SDK. After `uvx`, add: --with, 'mcp<2'")
            say("  Mend its file, and run `reach check`.")
            return []
        described = answer.described
    tools = [each.operation.tool for each in part.resolve(described)]
    shown = ", ".join(each.name for each in tools[:_MOST_SHOWN])
    more = f" and {len(tools) - _MOST_SHOWN:,} more" if len(tools) > _MOST_SHOWN else ""
    say(f"  It has {counted(len(tools), 'tool')}: {shown}{more}")
    if part.warnings:
        warn(f"  It has {counted(len(part.warnings), 'warning')}, such as: {part.warnings[0]}")
    return tools


class _ServerOutput(logging.Handler):
    """Collects what a server prints, already masked. There is no worker's log to look it up in."""

    def __enter__(self) -> list[str]:
        self._lines: list[str] = []
        self._logger = logging.getLogger("reach")
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        return self._lines

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "action", "") == "package_installing":
            say(f"  {record.getMessage()}")
        else:
            self._lines.append(record.getMessage())


def _show_grants(names: list[str], tools: list[Tool], existing: ExistingRegistry) -> None:
    agent = next(iter(existing.agents), "assistant")
    scopes = json.dumps([f"{name}.*" for name in names], ensure_ascii=False)
    where = "add to its `scopes`" if existing.agents else "write in a file of the registry"
    say(f"\nNothing is granted yet. To let an agent such as {agent} call these tools, {where}:\n")
    say(Styled(f"  agents:\n    {agent}:\n      scopes: {scopes}", "bold"))
    levels = {tool.level for tool in tools}
    if "L2" in levels or not tools:
        say("\nA tool that may change something (L2) needs a person's approval, unless the agent has it in")
        say("`auto_approve`. If one only reads, add to its upstream: overrides: {TOOL: {level: L1}}")
    if "L3" in levels:
        say("A dangerous one (L3), such as a DELETE, must also be in the agent's `dangerous_tools`.")
