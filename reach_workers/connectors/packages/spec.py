"""What the worker hands to the sandbox that installs a package."""

from msgspec import field

from reach_workers.catalog.definitions import Definition


class InstallStep(Definition, frozen=True, kw_only=True):
    """`SandboxSpec.config` of the packages kind. Names of files start in `folder`."""

    folder: str
    commands: tuple[tuple[str, ...], ...]
    env: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # files to write first, with their texts
    output: str | None = None  # the file whose text is the answer
    npmrc: str = ""  # it may hold a registry's token, so it is kept out of `folder`
