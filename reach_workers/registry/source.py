"""What a Python file's text says, without running it: what it imports, and which variables it reads."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

_IMPORTERS = ("import_module", "__import__")
# With these, code can run a file that no `import` statement names.
_LOADERS = frozenset(("exec", "spec_from_file_location", "run_path", "run_module", "iter_modules"))


class Import(NamedTuple):
    level: int  # its leading dots
    name: str


class VariableRead(NamedTuple):
    name: str
    line: int
    required: bool  # it raises if the variable is not set


@dataclass
class Scope:
    """A top-level function or class, or all the rest of a file."""

    mentions: set[str] = field(default_factory=set)
    reads: list[VariableRead] = field(default_factory=list)


@dataclass
class SourceFacts:
    imports: set[Import] = field(default_factory=set)
    computed: set[str] = field(default_factory=set)  # for each import by a computed name, its package or ""
    extends_path: bool = False  # it mentions `sys.path`
    scopes: dict[str, Scope] = field(default_factory=dict)  # by name; "" is what runs on import
    sets: set[str] = field(default_factory=set)  # variables that it sets itself
    tools: list[str | None] = field(default_factory=list)  # their names; None for one that is computed
    secrets: set[str] = field(default_factory=set)  # those that a `@tool` spells out
    env: dict[str, str] = field(default_factory=dict)  # likewise


@lru_cache(maxsize=4096)
def facts_of(text: str) -> SourceFacts:
    """A text that is not valid Python has none. Its sandbox reports that."""
    facts = SourceFacts()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return facts
    for statement in tree.body:
        if isinstance(statement, ast.If) and _is_main_guard(statement.test):
            continue
        named = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        scope = facts.scopes.setdefault(getattr(statement, "name", "") if named else "", Scope())
        for node in ast.walk(statement):
            _note_import(node, facts)
            _note_tool(node, facts)
            _note_variable(node, facts, scope)
            if name := _last_name(node):
                scope.mentions.add(name)
    return facts


def _is_main_guard(test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _note_import(node: ast.AST, facts: SourceFacts) -> None:
    match node:
        case ast.Import(names):
            facts.imports.update(Import(0, each.name) for each in names)
        case ast.ImportFrom(module, names, level):
            # Each name may be a module of its own.
            facts.imports.update(Import(level, f"{module or ''}.{each.name}".lstrip(".")) for each in names)
            if names[0].name == "*" and module and not level:
                facts.computed.add(module)  # `__all__` may name its modules
        case ast.Attribute(ast.Name("sys"), "path"):
            facts.extends_path = True
        case ast.Call(function, arguments) if _last_name(function) in _IMPORTERS:
            match arguments:
                case [ast.Constant(str(name))] if not name.startswith("."):
                    facts.imports.add(Import(0, name))
                case [
                    ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start))),
                    *_,
                ]:
                    facts.computed.add("" if start.startswith(".") else start.rpartition(".")[0])
                case _:
                    facts.computed.add("")
        case ast.Call(function) if _last_name(function) in _LOADERS:
            facts.computed.add("")


def _note_variable(node: ast.AST, facts: SourceFacts, scope: Scope) -> None:
    match node:
        case ast.Subscript(holder, ast.Constant(str(name)), use) if _last_name(holder) == "environ":
            if isinstance(use, ast.Load):
                scope.reads.append(VariableRead(name, node.lineno, required=True))
            else:
                facts.sets.add(name)
        case ast.Call(function, [ast.Constant(str(name)), *_]) if _gets_variable(function):
            scope.reads.append(VariableRead(name, node.lineno, required=False))
        case ast.Call(ast.Attribute(holder, "setdefault"), [ast.Constant(str(name)), _]):
            if _last_name(holder) == "environ":
                facts.sets.add(name)


def _note_tool(node: ast.AST, facts: SourceFacts) -> None:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return
    for decorator in node.decorator_list:
        marker, keywords = (
            (decorator.func, decorator.keywords) if isinstance(decorator, ast.Call) else (decorator, [])
        )
        if _last_name(marker) != "tool":
            continue
        options = dict(_literals(keywords))
        is_named = any(each.arg in ("name", None) for each in keywords)
        name = options.get("name") if is_named else node.name
        facts.tools.append(name if isinstance(name, str) else None)
        if isinstance(secrets := options.get("secrets"), str | list | tuple):
            facts.secrets.update(
                str(each).strip() for each in (secrets.split(",") if isinstance(secrets, str) else secrets)
            )
        if isinstance(env := options.get("env"), dict):
            facts.env.update({str(name): str(value) for name, value in env.items()})


def _gets_variable(function: ast.expr) -> bool:
    if isinstance(function, ast.Attribute) and function.attr == "get":
        return _last_name(function.value) == "environ"
    return _last_name(function) == "getenv"


def _literals(keywords: list[ast.keyword]) -> Iterator[tuple[str | None, Any]]:
    for keyword in keywords:
        with suppress(ValueError, TypeError, RecursionError):
            yield keyword.arg, ast.literal_eval(keyword.value)
