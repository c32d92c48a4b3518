"""Reads a registry folder: finds its files, validates each entry, and runs the checks that span them."""

import json
import os
import re
import tokenize
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace
from pydantic import create_model

from reach_workers.admission import Admission
from reach_workers.calls import CallError
from reach_workers.catalog import schemas
from reach_workers.catalog.connections import LISTING_AGENT, AccountProvider
from reach_workers.catalog.definitions import (
    AGENT_PREFIX,
    MAX_TOOLS,
    AgentPolicy,
    Binding,
    Catalog,
    Code,
    Person,
    SecretSource,
    Source,
    Start,
    Trigger,
    Upstream,
)
from reach_workers.catalog.json_text import InvalidJson, read_json
from reach_workers.catalog.memory import MEMORY_TOOLS
from reach_workers.catalog.names import HASHED_ALIAS
from reach_workers.client.requests import start_call
from reach_workers.connectors.base import Connector, connector_named, connector_names, usable_connectors
from reach_workers.errors import ConfigError, RegistryError
from reach_workers.registry import models
from reach_workers.registry.budgets import budget_problems
from reach_workers.registry.documents import (
    Place,
    Problems,
    ScalarReader,
    YamlMap,
    advice,
    json_as_yaml,
    near_miss,
    too_many_tools,
)
from reach_workers.registry.fields import (
    Entry,
    Text,
    field,
    keys_of,
    locate,
    read_entry,
    usual_spelling,
)
from reach_workers.registry.guards import guard_problems
from reach_workers.registry.sections import MCP_CLIENT_FILE, SECTIONS, Sections, mcp_client_key
from reach_workers.registry.tools import Part, Project, is_helper, without_arguments
from reach_workers.secret_stores import secret_files, secret_source, secret_variables, store_names
from reach_workers.settings import Settings

T = TypeVar("T")

_MAX_FILE_BYTES = 64 << 20
_SKIPPED_FOLDERS = ("specs", "__pycache__")
_REGISTRY_KEY = re.compile(r"""["“'](tools|upstreams|agents|endpoint|handler|mcpServers)["”']\s*[:：]""")
# VS Code allows comments in its list of servers, so that file is often not valid JSON.
_CLIENT_SERVERS = re.compile(r'"(servers|mcpServers)"\s*:\s*\{')
_SERVER_KEY = re.compile(r'"command"\s*:|"type"\s*:\s*"(http|sse)"')
_FLEET_CREDENTIALS = {
    "REACH_REDIS_URL",
    "REACH_DATABASE_URL",
    "REACH_SECRET_KEY",
    "REACH_OLD_SECRET_KEYS",
    "REACH_FILES_URL",
}
_IF_IT_IS_DATA = "this file is read as part of the registry; if it is data, start its name with '_'"


def read_registry(folder: Path, env: Mapping[str, str], root: Path | None = None) -> "Registry":
    """Raises `RegistryError`, with every problem that can be seen without running tool code.

    `root` is the project folder, if that is not the one that holds the registry.
    """
    problems = Problems()
    documents, code = _read_files(Path(os.path.abspath(folder)), problems)  # noqa: PTH100
    project, sections = Project(dict(env), code), Sections(problems)
    reader = ScalarReader(project.env, problems, project.variables)
    try:
        # Whatever an unreadable file defines would be reported as missing, so stop at that.
        readable = [sections.add_file(content, file, reader) for file, content in documents.items()]
        if not all(readable):
            problems.raise_any()
        registry = Registry(project, sections, problems, root or Path(code.folder).parent)
        problems.raise_any()
    except RegistryError as error:
        blamed = {each.partition(":")[0] for each in error.problems} & documents.keys()
        hints = [f"{file}:1: {_IF_IT_IS_DATA}" for file in sorted(blamed) if file.lower().endswith(".json")]
        raise RegistryError(error.problems + hints) from None
    return registry


class Registry:
    """The validated entries of a folder. Its `parts` still have to be resolved, and then `check`ed."""

    def __init__(self, project: Project, sections: Sections, problems: Problems, root: Path) -> None:
        self._project, self._sections, self._problems = project, sections, problems
        self.parts: dict[str, Part] = defaultdict(Part)  # by a name that is the same on every machine
        self.team, self._settings = sections.team, Settings(root, project.env)
        self.providers: dict[str, AccountProvider] = {}  # by upstream, for those whose `auth` is per user
        self.secrets = self._read("secrets", self._secret)
        project.follow_imports(root, secret_files(self.secrets.values()))
        self.imports = project.imports
        project.upstream_names = tuple(sections.named["upstreams"])
        self.access = Source(  # all but the tools
            upstreams=self._read("upstreams", self._upstream),
            agents=self._read("agents", self._agent),
            roles=self._read_as("roles", models.RoleEntry, lambda entry: entry.scopes),
            people=self._read_as("people", models.PersonEntry, lambda entry: entry.build(Person)),
            schedules=self._read_as("schedules", models.ScheduleEntry, models.ScheduleEntry.schedule),
            triggers=self._read_as("triggers", models.TriggerEntry, models.TriggerEntry.trigger),
        )
        if sections.tools or project.code.files:  # reading them imports every connector
            self._read_tools()
        self.parts = dict(self.parts)

    def place(self, section: str, name: str) -> Place:
        return self._sections.named[section].places[name]

    def _read(self, section: str, read: Callable[[str, Any, Place], T]) -> dict[str, T]:
        values = {}
        for name, value in self._sections.named[section].items():
            with self._problems:
                values[name] = read(name, value, self.place(section, name))
        return values

    def _read_as(self, section: str, model: type[Entry], convert: Callable[[Any], T]) -> dict[str, T]:
        return self._read(section, lambda _, value, place: convert(self._project.read(model, value, place)))

    def _upstream(self, name: str, value: Any, place: Place) -> Upstream:
        if not re.fullmatch(models.NAME, name):
            raise place.problem(f"an upstream's name must be {models.NAME_RULE}")
        key, connector = _upstream_connector(value) if isinstance(value, YamlMap) else ("", None)
        if connector is None:
            entry = self._project.upstreams[name] = self._project.read(models.UpstreamEntry, value, place)
        else:
            try:
                models.unreserved(f"{name}.")
            except ValueError as error:
                raise place.problem(str(error)) from None
            if value[key] is None:  # it still names the connector, which may need no settings
                value[key] = YamlMap(value.places[key])
            entry = self._project.upstreams[name] = self._project.read(
                connector.entry_model(key), value, place
            )
            self.parts[f"upstream:{name}"] = connector.load_entry(name, entry, self._project)
        upstream = entry.build(Upstream, limits=entry.limits())
        if not (entry.auth and entry.auth.user_kind):
            return upstream
        provider = self.providers[name] = replace(entry.account_provider(name, entry.auth), team=self.team)
        return replace(upstream, per_user=provider.kind, provider=provider.id)

    def _agent(self, name: str, value: Any, place: Place) -> AgentPolicy:
        # The limits of an agent "bot|dana" would be those of another team's "bot" for the user dana.
        if self.team and not re.fullmatch(models.NAME, name):
            raise place.problem(f"the name of a team's agent must be {models.NAME_RULE}")
        if name == LISTING_AGENT:  # it would act with the account that an admin connected for that
            raise place.problem(f"the name {name!r} is kept for listing the tools of MCP servers")
        connector = connector_named("agent")
        entry: models.AgentEntry = self._project.read(connector.entry_model("agent"), value, place)
        if (part := connector.load_entry(name, entry, self._project)).bindings:
            self.parts[f"agent:{name}"] = part
        return entry.build(AgentPolicy, limits=entry.limits())

    def _secret(self, name: str, value: Any, place: Place) -> SecretSource:
        if isinstance(value, str):
            forms = "{env: NAME}, {file: PATH} or {vault: ...}"
            raise place.problem(f"a secret's value may not stand here; write {forms}")
        entry = read_entry(secret_model(), value, place)
        if len(written := entry.model_dump(by_alias=True, exclude_unset=True)) != 1:
            *others, last = (f"`{store}`" for store in store_names())
            raise place.problem(f"a secret needs exactly one of {', '.join(others)} and {last}")
        [(store, reference)] = written.items()
        try:
            source = secret_source(store, reference, Path(self._project.code.folder).parent)
        except ValueError as error:
            raise entry.problem(store, str(error)) from None
        if self.team and any(map(self._holds_settings, secret_files([source]))):
            raise entry.problem(store, "this file opens every team's data, so a team may not use it")
        return source

    def _holds_settings(self, file: str) -> bool:
        places = (self._settings.env_file, self._settings.home, "/proc")
        return any(Path(os.path.realpath(file)).is_relative_to(os.path.realpath(each)) for each in places)

    def _read_tools(self) -> None:
        connectors = _tool_connectors()
        entries: dict[str, list[Any]] = {key: [] for key in connectors}
        for value in self._sections.tools:
            with self._problems:
                if not (key := next((key for key in value if key in connectors), None)):
                    _refuse_near_misses(list(value), list(connectors), value)
                    raise value.place.problem(
                        f"{value.get('name') or 'this tool'} needs an `endpoint` to call, or a `handler` "
                        "such as file.py:function"
                    )
                entries[key].append(self._project.read(connectors[key].tool_model, value, value.place))
        for key, connector in connectors.items():
            connector.load_tools(entries[key], self._project, self.parts, self._problems)

    def check(self, bindings: Mapping[str, Sequence[Binding]]) -> None:
        """Checks across the parts that are resolved, by their names. Raises `RegistryError`."""
        every = [binding for each in bindings.values() for binding in each]
        if len(every) > MAX_TOOLS:
            raise too_many_tools(Place(max(bindings, key=lambda name: len(bindings[name])), 1))
        found = [*self._repeated_names(bindings), *self._expanded_secrets(every)]
        found += self._fleet_credentials(every) if self.team else ()
        found += self._misspelt_roles(every) if (complete := bindings.keys() >= self.parts.keys()) else ()
        tools = {each.operation.tool.name: each.operation.tool for each in every}
        found += guard_problems(self, tools, complete)
        problems = Problems()
        problems.add(RegistryError(found))
        problems.raise_any()

    def _repeated_names(self, bindings: Mapping[str, Sequence[Binding]]) -> Iterator[str]:
        seen: dict[str, Place | str] = {}
        for source, each in bindings.items():
            places = self.parts[source].places if source in self.parts else {}
            for name in (binding.operation.tool.name for binding in each):
                if name in seen:
                    yield f"{places.get(name, source)}: the tool {name!r} is also defined at {seen[name]}"
                elif self.team and _passes_for_another(name):
                    yield f"{places.get(name, source)}: {name!r} could pass for a tool that other teams call"
                seen.setdefault(name, places.get(name, source))

    def aliases(self, bindings: Iterable[Binding]) -> set[str]:
        """The secrets that these tools need, and those with which the worker gets users' tokens."""
        clients = {each.credential_env for each in self.providers.values() if each.credential_env}
        return clients.union(*(binding.sandbox.secrets for binding in bindings))

    def _secret_variables(self, bindings: list[Binding]) -> set[str]:
        return (self.aliases(bindings) - self.secrets.keys()) | secret_variables(self.secrets.values())

    def _expanded_secrets(self, bindings: list[Binding]) -> Iterator[str]:
        """Expanded text is published, logged and shared between sandboxes like any other."""
        for name in self._project.variables.keys() & self._secret_variables(bindings):
            place = self._project.variables[name]
            yield f"{place}: {name} is a secret, and ${{{name}}} would expose it; use `auth`"

    def _fleet_credentials(self, bindings: list[Binding]) -> Iterator[str]:
        named = self._project.variables.keys() | self._secret_variables(bindings)
        for name in sorted(named & _FLEET_CREDENTIALS):
            place = self._project.variables.get(name, self._project.code.folder)
            yield f"{place}: {name} opens every team's data, so a team's registry may not use it"

    def _misspelt_roles(self, bindings: list[Binding]) -> Iterator[str]:
        """A role that grants no scope needs no definition, so only near misses are refused."""
        tools = (binding.operation.tool for binding in bindings)
        known = {role for tool in tools for role in tool.approvers + tool.allowed_roles}.union(
            self.access.roles
        )
        for section, holders in (("agents", self.access.agents), ("people", self.access.people)):
            for name, holder in holders.items():
                for role in set(holder.roles) - known:
                    if near := near_miss(role, sorted(known)):
                        place = self._sections.named[section][name].places["roles"]
                        yield f"{place}: unknown role {role!r}; did you mean {near!r}?"

    def check_budgets(self, sources: list[Source], complete: bool) -> None:
        """Refuses a budget that would count nothing, or could not count a call."""
        written = self._sections.named["agents"]
        if problems := [
            f"{locate(written[name], ['budgets', *steps], written.places[name])[1]}: {name}: {problem}"
            for name, agent in self.access.agents.items()
            if agent.budgets
            for steps, problem in budget_problems(replace(agent, team=self.team), Catalog(sources), complete)
        ]:
            raise RegistryError(problems)

    def check_starts(self, sources: list[Source], complete: bool) -> None:
        """Refuses a schedule or trigger whose every call would be refused, before it is ever due.

        Unless `complete`, an unknown tool may belong to a part that is not loaded.
        """
        sections: dict[str, Mapping[str, Start]] = {
            "schedules": self.access.schedules,
            "triggers": self.access.triggers,
        }
        if problems := [
            f"{self.place(section, name)}: {name}: {problem}"
            for section, starts in sections.items()
            for name, start in starts.items()
            if (problem := _why_refused(start, Catalog(sources), complete))
        ]:
            raise RegistryError(problems)


def _passes_for_another(name: str) -> bool:
    """Whether a model could mean a built-in tool or an agent by it. The ledger finds all other clashes."""
    is_alias = name.startswith(("reach__", "agent__")) or HASHED_ALIAS.fullmatch(name) is not None
    return is_alias or name.replace("__", ".") in MEMORY_TOOLS


def _why_refused(start: Start, catalog: Catalog, complete: bool) -> str | None:
    if start.agent not in catalog.agents:
        return f"unknown agent {start.agent!r}; {advice(start.agent, catalog.agents)}"
    if (tool := catalog.tools.get(start.tool)) is None:
        if start.tool == AGENT_PREFIX + start.agent:
            return f"the agent {start.agent!r} has no `model` to prompt"
        return f"unknown tool {start.tool!r}; {advice(start.tool, catalog.tools)}" if complete else None
    if isinstance(start, Trigger) and start.from_event:
        known = schemas.properties(tool.input_schema)
        for name in start.from_event.keys() - known.keys():
            if schemas.is_closed(tool.input_schema) or name in tool.bind:
                return f"`from_event` names {name!r}, which is no argument; {advice(name, known)}"
        # What the event will bring cannot be checked yet.
        rest = without_arguments(tool.input_schema, start.from_event)
        catalog.tools[tool.name] = replace(tool, input_schema=rest)
    decision = Admission(catalog).admit(start_call(start))
    return f"its call would be refused. {decision.message}" if isinstance(decision, CallError) else None


@cache
def secret_model() -> type[Entry]:
    """One key for each store that is installed."""
    stores: dict[str, Any] = {
        f"store_{number}": (Text | None, field(None, f"Where the {name} store has the value.", alias=name))
        for number, name in enumerate(store_names())
    }
    return create_model("SecretEntry", __base__=Entry, **stores)


def _tool_connectors() -> dict[str, type[Connector]]:
    return {each.tool_key: each for each in usable_connectors().values() if each.tool_key}


def _upstream_connector(upstream: YamlMap) -> tuple[str, type[Connector] | None]:
    """The connector that one of its keys names, if any does."""
    unknown = [key for key in upstream if key not in keys_of(models.UpstreamEntry)]
    for key in filter(connector_names().__contains__, unknown):
        try:
            if (connector := connector_named(key)).section == "upstreams":
                return key, connector
        except ConfigError as error:
            raise upstream.places[key].problem(str(error)) from None
    choices = [name for name, each in usable_connectors().items() if each.section == "upstreams"]
    _refuse_near_misses(unknown, choices, upstream)
    return "", None


def _refuse_near_misses(keys: list[str], choices: Sequence[str], entry: Any) -> None:
    """Without the key that names its connector, an entry's other keys would all be reported as unknown."""
    for key in keys:
        if (near := near_miss(key, choices, 0.75)) and near != key:
            raise entry.places[key].problem(f"unknown key {key!r}; did you mean {near!r}?")


def _read_files(folder: Path, problems: Problems) -> tuple[dict[str, bytes], Code]:
    """The registry's documents, as YAML, and its Python files, by their paths within the folder."""
    if not folder.is_dir():
        raise RegistryError([f"{folder}: there is no registry folder here; `reach init` writes one"])
    documents, sources = {}, {}
    for path in _walk(folder, (), problems):
        file = path.relative_to(folder).as_posix()
        suffix = "" if is_helper(file) else path.suffix.lower()
        try:
            if path.suffix == ".py":
                with tokenize.open(regular_file(path)) as source:
                    sources[file] = source.read()
            elif suffix in (".yaml", ".yml"):
                documents[file] = regular_file(path).read_bytes()
            elif suffix == ".json" and path.stat().st_size <= _MAX_FILE_BYTES:
                documents[file] = json_as_yaml(_registry_json(regular_file(path).read_bytes(), file))
        except RegistryError as error:
            documents[file] = b""
            problems.add(error)
        except InvalidJson as error:
            documents[file] = b""
            problems.add(Place(file, error.line or 1).problem(f"not valid JSON: {error.reason}"))
        except (OSError, SyntaxError, UnicodeError) as error:
            problems.add(_unreadable(file, error))
    return documents, Code(folder=str(folder), files=sources)


def _registry_json(content: bytes, file: str) -> str:
    """The text of a JSON file that holds registry entries. Data gives none."""
    try:
        value = read_json(content, dict)
    except InvalidJson:
        text = content.decode(json.detect_encoding(content), "replace")
        if (found := _CLIENT_SERVERS.search(text)) and _SERVER_KEY.search(text):
            raise Place(file, 1).problem(MCP_CLIENT_FILE.format(found[1])) from None
        if _REGISTRY_KEY.search(text):
            raise
        return ""
    return content.decode(json.detect_encoding(content)) if _holds_entries(value) else ""


def _holds_entries(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_tool, value))
    if not isinstance(value, dict):
        return False
    shapes: dict[str, type[Entry]] = {
        "roles": models.RoleEntry,
        "agents": connector_named("agent").entry_model("agent"),
        "people": models.PersonEntry,
        "secrets": secret_model(),
        "schedules": models.ScheduleEntry,
        "triggers": models.TriggerEntry,
    }
    sections = {key: list(each.values()) for key, each in value.items() if isinstance(each, dict)}
    upstream_keys = [*keys_of(models.ImportingUpstream), *connector_names()]
    return (
        _is_tool(value)
        or mcp_client_key(value) is not None
        or (value.keys() <= {"$schema", "team", "tools", *SECTIONS} and isinstance(value.get("team"), str))
        or (isinstance(value.get("tools"), list) and _holds_entries(value["tools"]))
        or any(_mostly(each, upstream_keys) for each in sections.get("upstreams", ()))
        or any(_mostly(each, keys_of(shapes[key])) for key in shapes for each in sections.get(key, ()))
        or (
            value.keys() <= {"$schema", *SECTIONS}
            and any(type(each) is list for each in sections.get("roles", ()))
        )
    )


def _is_tool(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys().isdisjoint(("name", "function")):
        return False
    if isinstance(value.get("function"), dict):
        return value.get("type") == "function" or _is_tool(value["function"])
    keys, connectors = set(map(usual_spelling, value)), _tool_connectors()
    if any(_mostly(value, keys_of(each.tool_model)) for key, each in connectors.items() if key in keys):
        return True
    return keys >= {"description", "input_schema"} and _mostly(value, keys_of(models.ToolEntry))


def _mostly(value: Any, known: Sequence[str] | Mapping[str, None]) -> bool:
    """Whether most keys are the registry's own. One that is misspelt should get its error."""
    return isinstance(value, dict) and 2 * sum(usual_spelling(key) in known for key in value) > len(value)


def _walk(folder: Path, above: tuple[str, ...], problems: Problems) -> Iterator[Path]:
    # Links are followed, as a mounted ConfigMap consists of them; `above` stops a loop.
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        problems.add(_unreadable(str(folder), error))
        return
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.name not in _SKIPPED_FOLDERS:
            yield from _walk(path, (*above, real), problems)


def regular_file(path: Path) -> Path:
    if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
        raise OSError("it is not a regular file of at most 64 MiB")
    return path


def _unreadable(file: str, error: Exception) -> RegistryError:
    return Place(file, 1).problem(f"cannot be read: {getattr(error, 'strerror', None) or error}")
