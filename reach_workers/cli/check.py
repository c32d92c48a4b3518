"""`reach check`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from reach_workers.cli.common import read_globs
from reach_workers.cli.output import AsJson, Styled, counted, print_json, say
from reach_workers.errors import ReachError, RegistryError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.catalog.definitions import Catalog
    from reach_workers.worker.discovery import CheckReport

Strict = Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Leave a rule out. Repeatable.")]
Tools = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Check only these tools. Repeatable.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave these tools out. Repeatable.")]


def check(
    strict: Strict = False,
    ignore: Ignore = None,
    tools: Tools = None,
    exclude: Exclude = None,
    as_json: AsJson = False,
) -> None:
    """Validate and lint the registry."""
    linted = partial(_linted, Settings.load(), ignore or [], read_globs(tools), read_globs(exclude))
    if as_json:
        return _report_as_json(linted, strict)
    catalog, warnings = linted()
    _print(warnings)
    if strict and warnings:
        raise ReachError(f"The registry has {counted(len(warnings), 'warning')}, and --strict allows none.")
    remark = f", with {counted(len(warnings), 'warning')}" if warnings else ""
    return say(Styled("The registry is valid: ", "green"), contents(catalog), remark, ".")


def checked_registry(settings: Settings) -> "CheckReport":
    """Prints what could not be loaded, and raises the problems. It does not lint."""
    from reach_workers.worker.discovery import check_registry

    report = check_registry(settings)
    _print(report.warnings)
    return report


def contents(catalog: "Catalog", built_in: int = 0) -> str:
    tools = counted(len(catalog.tools) + built_in, "tool") + (f" ({built_in} built in)" if built_in else "")
    return f"{tools} and {counted(len(catalog.agents), 'agent')}"


def _linted(
    settings: Settings, ignored: list[str], tools: list[str], exclude: list[str]
) -> tuple["Catalog", list[str]]:
    from reach_workers.registry.documents import advice
    from reach_workers.registry.lint import RULES, lint
    from reach_workers.worker.discovery import check_registry

    for rule in set(ignored) - RULES.keys():
        raise typer.BadParameter(f"there is no rule {rule!r}; {advice(rule, RULES)}", param_hint="--ignore")
    report = check_registry(settings, tools, exclude)
    found = lint(
        report.loaded.registry,
        report.loaded.parts,
        report.catalog,
        with_tokens=bool(settings.get("OIDC_ISSUER")),
        ignored=ignored,
        unchecked=report.unchecked,
    )
    for name in report.unchecked:
        del report.catalog.tools[name]
    return report.catalog, report.warnings + found


def _print(warnings: list[str]) -> None:
    for warning in warnings:
        say(Styled("Warning: ", "yellow"), warning, stderr=True)


def _report_as_json(linted: Callable[[], tuple["Catalog", list[str]]], strict: bool) -> None:
    try:
        catalog, warnings = linted()
    except RegistryError as error:
        print_json({"ok": False, "problems": error.problems, "warnings": [], "tools": [], "agents": []})
        raise typer.Exit(1) from None
    ok, names = not (strict and warnings), {"tools": sorted(catalog.tools), "agents": sorted(catalog.agents)}
    print_json({"ok": ok, "problems": [], "warnings": warnings} | names)
    raise typer.Exit(0 if ok else 1)
