"""All SQL storage: the audit, API keys, connections, long-term memory, and webhooks that wait to be sent."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reach_workers.store.audit import AuditStore, Filters
    from reach_workers.store.keys import Keys

__all__ = ["AuditStore", "Filters", "Keys"]
_MODULES = {"AuditStore": "audit", "Filters": "audit", "Keys": "keys"}


def __getattr__(name: str) -> Any:
    # Python locks a module before its package. If the package imported its modules, two threads that each
    # import one would wait for each other, and Python would hand one of them a half-loaded module.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
