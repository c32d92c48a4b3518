"""Limits as an operator types and reads them."""

from reach_workers.catalog.definitions import Limits, Rate
from reach_workers.errors import ReachError, RegistryError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def read_rate(text: str) -> tuple[Rate, ...]:
    """By the registry's own reader, so that an operator can type whatever a file may say."""
    from reach_workers.registry.limits import LIMIT_FIELDS
    from reach_workers.registry.nodes import Node

    try:
        return tuple(LIMIT_FIELDS["rate_limit"](Node(text, "", 0, text)))
    except RegistryError:
        raise ReachError(f"{text!r} is not a rate above zero, such as 10/s, 60/m, 1000/h or 5/10s.") from None


def limits_text(limits: Limits, override: Limits | None) -> str:
    parts = {
        "concurrency": limits.concurrency and f"{limits.concurrency:,} at once",
        "rate_limit": " ".join(map(rate_text, limits.rate_limit)),
        "user_rate_limit": " ".join(f"{rate_text(rate)} per user" for rate in limits.user_rate_limit),
    }
    return ", ".join(
        f"{text} (override)" if override and getattr(override, field) else text
        for field, text in parts.items()
        if text
    )


def rate_text(rate: Rate) -> str:
    unit = next((unit for unit, seconds in _UNITS.items() if rate.seconds % seconds == 0), "s")
    span = rate.seconds / _UNITS[unit]
    return f"{rate.count}/{'' if span == 1 else f'{span:g}'}{unit}"
