"""An expression or template that would fail every call fails the registry instead."""

from collections.abc import Iterator
from functools import lru_cache

from reach_workers.catalog.definitions import Binding, Shaping
from reach_workers.errors import RegistryError
from reach_workers.registry.nodes import Problems
from reach_workers.registry.parts import Part
from reach_workers.results import expressions

_CHECKS = {
    "success_when": expressions.check_path,
    "result_path": expressions.check_path,
    "summary": expressions.check_template,
}


def check_shapings(name: str, part: Part, bindings: list[Binding]) -> None:
    """Raises `RegistryError`."""
    problems = Problems()
    for binding in bindings:
        tool = binding.operation.tool.name
        for key, source in _sources(binding.operation.shaping):
            if fault := _fault(key, source):
                written = part.written.get(tool)
                place = written.nodes[key].place if written else part.places.get(tool, name)
                problems.add(RegistryError([f"{place}: `{key}` does not compile: {fault}"]))
    problems.report()


def _sources(shaping: Shaping) -> Iterator[tuple[str, str]]:
    condition = shaping.success_when or ()
    yield from (("success_when", path) for path in ([condition] if isinstance(condition, str) else condition))
    if shaping.result_path:
        yield "result_path", shaping.result_path
    if shaping.summary_template:
        yield "summary", shaping.summary_template


@lru_cache(maxsize=1024)
def _fault(key: str, source: str) -> str | None:
    try:
        _CHECKS[key](source)
    except Exception as error:  # noqa: BLE001 - Jinja's errors, and Python's own for the code that Jinja writes
        return str(error).partition("\n")[0] or type(error).__name__
    return None
