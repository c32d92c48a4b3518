"""`reach install`."""

from typing import Annotated

import typer

from reach_workers.cli.output import Styled, print_error, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="HOST", help="A host that installing may reach, beside the indexes. Repeatable."),
]


def install(
    upgrade: Annotated[
        list[str] | None,
        typer.Option(metavar="UPSTREAM", help="Record its newest version. A glob; repeatable."),
    ] = None,
    locked: Annotated[
        bool, typer.Option("--locked", help="Read only the lock file, as when an image is built.")
    ] = False,
    allow: Allow = None,
) -> None:
    """Install the packages of `npx` and `uvx` servers, at their recorded versions."""
    import asyncio

    from reach_workers.registry.servers import network_address

    if locked and upgrade:
        raise typer.BadParameter("cannot be used with --locked", param_hint="--upgrade")
    try:
        hosts = list(map(network_address, allow or ()))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--allow") from None
    settings = Settings.load()
    asyncio.run(
        _from_lock(settings, hosts) if locked else _from_registry(settings, hosts, tuple(upgrade or ()))
    )


async def _from_lock(settings: Settings, hosts: list[str]) -> None:
    """The registry is not read, since its variables are not set while an image is built."""
    from reach_workers.connectors.packages.lock import LOCK_FILE, read_lock
    from reach_workers.worker.packages import PackageInstaller

    if not (packages := read_lock(settings.registry).values()):
        say(f"There is nothing to install: the registry has no package in {LOCK_FILE}.")
    for each in packages:
        await PackageInstaller(settings, hosts=hosts).install(each)
        say(Styled(f"{each.name} {each.version}", "bold"), f" is in {each.folder}")


async def _from_registry(settings: Settings, hosts: list[str], upgrade: tuple[str, ...]) -> None:
    from reach_workers.catalog.names import matches
    from reach_workers.connectors.mcp.config import McpTools
    from reach_workers.registry.loading import read_registry
    from reach_workers.secret_stores import secret_files
    from reach_workers.worker.packages import PackageInstaller

    registry = read_registry(settings.registry, settings.env)
    parts = (part for part in registry.parts.values() if isinstance(part, McpTools))
    commands = {part.probe.name: part.package for part in parts if part.package}
    for glob in upgrade:
        if not any(matches((glob,), name) for name in commands):
            raise ReachError(f"No upstream with an npx or uvx command matches {glob!r}.")
    installer, failed = PackageInstaller(settings, secret_files(registry.secrets.values()), hosts), False
    for name, command in commands.items():
        try:
            each = await installer.provide(command, upgrade=matches(upgrade, name))
            say(f"{name}: ", Styled(f"{each.name} {each.version}", "bold"), f" is in {each.folder}")
        except ReachError as error:
            print_error(f"{name}: {error}")
            failed = True
    await installer.forget_all_but({command.key for command in commands.values()})
    if not commands:
        say("There is nothing to install: no upstream has an npx or uvx command.")
    if failed:
        raise typer.Exit(1)
