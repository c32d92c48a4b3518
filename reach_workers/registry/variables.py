"""A tool's environment variables: the `env` field, and which ones its code reads but does not get."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.registry.documents import Place, Problems, ScalarReader, as_written
from reach_workers.registry.fields import Key, Text, invalid
from reach_workers.registry.imports import ImportGraph
from reach_workers.registry.tools import SECRET_VARIABLE, Project
from reach_workers.tls import CERTIFICATE_VARIABLES

# It shows in the error of code that needs the real value.
_STAND_IN = "(a stand-in: use the secret inside the function)"
# Those that the worker passes on by itself, where they are set.
_PASSED_ON = frozenset(
    ("PATH", "HOME", "TMPDIR", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", *CERTIFICATE_VARIABLES)
)


def _checked(env: Any) -> Any:
    for name in env if isinstance(env, dict) else ():
        if not re.fullmatch(r"[^=\0]+", name):
            raise invalid(f"{name!r} is not the name of a variable", name)
        # A value in `env` would be masked nowhere.
        if SECRET_VARIABLE.search(name):
            raise invalid(f"{name} looks like a credential; list it under `secrets`, not `env`", name)
    return env


Variables = Annotated[dict[Key, Text], BeforeValidator(_checked)]


def for_first_import(
    file: str, project: Project, handlers: Iterable[tuple[Sequence[str], Mapping[str, str]]]
) -> dict[str, str]:
    """What `os.environ[NAME]` at the top of a file needs, as the file is imported to learn its tools.

    It gets the `env` that its decorators and `handlers` spell out, and a stand-in for each of their secrets.
    """
    graph, place = project.imports, Place(file, 1)
    scopes = (graph.facts(path).scopes.get("") for path in graph.imported_by(file))
    required = {read.name for scope in scopes if scope for read in scope.reads if read.required}
    facts = graph.facts(f"{project.code.folder}/{file}")
    # A mistake in a value is reported later, with its line.
    reader = ScalarReader(project.env, Problems(), project.variables)
    spelt_out = as_written(
        {name: facts.env[name] for name in required & facts.env.keys()}, place, reader.read
    )
    known: dict[str, str] = {}
    for secrets, env in [(tuple(facts.secrets), spelt_out), *handlers]:
        known |= {name: str(value or "") for name, value in env.items()} | dict.fromkeys(secrets, _STAND_IN)
    return {name: known[name] for name in required & known.keys()}


def unset_variables(spec: SandboxSpec, graph: ImportGraph) -> Iterator[tuple[str, Place]]:
    """Those that a Python tool reads as it is imported, or in a function that it may call, and where."""
    paths = sorted(graph.imported_by(spec.config["file"]))
    given = {*spec.secrets, *spec.env, *_PASSED_ON}.union(*(graph.facts(path).sets for path in paths))
    scopes = defaultdict(list)
    for path in paths:
        for name, scope in graph.facts(path).scopes.items():
            scopes[name].append((path, scope))
    reached = ["", spec.config["function"]]
    for name in reached:
        for path, scope in scopes.pop(name, ()):
            reached += sorted(scope.mentions & scopes.keys())
            for read in scope.reads:
                if read.name not in given and not read.name.lower().endswith("_proxy"):
                    given.add(read.name)
                    yield read.name, Place(graph.name(path), read.line)
