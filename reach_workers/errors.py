"""Exceptions, arranged by who has to act. A call that fails is a `Result`, not an exception."""

from collections.abc import Iterable


class ReachError(Exception):
    """The root of the tree. The message says what to do."""


class ToolError(ReachError):
    """Raised by a tool, for a failure that the model should read."""


class ConfigError(ReachError):
    """A setting is missing or wrong: the operator fixes it."""


class RegistryError(ConfigError):
    """The registry fails its checks. Each problem starts with its file and line."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(self.problems))


class NamesTaken(RegistryError):
    """The registry has names that belong to another team."""


class Unavailable(ReachError):
    """Redis, the database or the gateway did not answer: try again later."""


class Denied(ReachError):
    """The key or token does not allow this."""


def spelt(character: str) -> str:
    """For a message about a character that cannot be seen, or that looks like another."""
    from unicodedata import name

    return f"U+{ord(character):04X} {name(character, '').lower()}".rstrip()


def install_command(extra: str) -> str:
    """The command that installs one of our extras, for a message about a missing package.

    It names the extra's own packages. This project is on no index, so asking pip for it by name
    would find nothing, or a stranger's package.
    """
    from importlib.metadata import requires
    from shlex import join

    declared = (each.replace('"', "'").partition(";") for each in requires("reach-workers") or ())
    packages = [package.strip() for package, _, marker in declared if f"extra == '{extra}'" in marker]
    return join(["pip", "install", *packages])
