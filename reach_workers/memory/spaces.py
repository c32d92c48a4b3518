"""A space says whose an entry is. It is written as JSON, so that no name can pass for another's."""

import msgspec


def private(agent: str, user: str | None) -> str:
    return _space("private", agent, user)


def of_agent(agent: str) -> str:
    """Documents that an operator gave to one agent, for all of its users."""
    return _space("agent", agent)


def shared(collection: str) -> str:
    return _space("shared", collection)


def described(space: str) -> dict[str, str]:
    kind, *names = msgspec.json.decode(space)
    keys = ("shared",) if kind == "shared" else ("agent", "user")
    return {key: name for key, name in zip(keys, names, strict=False) if name is not None}


def _space(*parts: str | None) -> str:
    return msgspec.json.encode(parts).decode()
