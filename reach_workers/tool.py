"""`@tool`, and the `Context` that a tool receives."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = "__reach_tool__"


class Context(Protocol):
    """What a tool knows about its call, and its ways out.

    Await `http`'s methods, `call` and `file` in an `async def` tool; in a plain `def` tool they block.
    """

    agent_id: str
    user_id: str | None
    call_id: str
    trace_id: str
    idempotency_key: str  # the same on every attempt of this call
    secrets: Mapping[str, str]  # by alias; only those that the tool declares
    user_token: str | None  # the user's own, if the `auth` of the tool's upstream is per user

    @property
    def http(self) -> Any:
        """An `httpx.AsyncClient` or `httpx.Client` for the tool's `network` and `upstream`."""

    def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        """Tell whoever waits for this call how far it is."""

    def call(self, tool_name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call one of the tools named in `calls`, and get its `Result`."""

    def file(self, handle: Any) -> Any:
        """The `File` for a handle in the result of `call`."""


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(**options: Any) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Mark a function as a tool. The keywords are the fields of a YAML tool; `reach check` validates them."""

    def mark(marked: Function) -> Function:
        if not callable(marked):
            raise TypeError(f"@tool takes keywords only, such as @tool(name={marked!r})")
        setattr(marked, _OPTIONS, options)
        return marked

    return mark if function is None else mark(function)


def options_of(function: object) -> dict[str, Any] | None:
    """The keywords that `@tool` was given, or None for anything that it did not mark."""
    # Not getattr: a module may hold lazy proxies, which act on any attribute that is asked for.
    from inspect import getattr_static

    options: dict[str, Any] | None = getattr_static(function, _OPTIONS, None)
    return options
