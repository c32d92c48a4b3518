"""`reach init`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from reach_workers.cli.common import keep_out_of_git, short_path
from reach_workers.cli.demo import SHOP_CALL, shop_registry
from reach_workers.cli.output import Styled, say
from reach_workers.settings import Settings

STARTER = Path(__file__).parent / "starter"
STARTER_CALL = """reach call hello.greet '{"name": "Ada"}' --agent assistant"""


def init(
    shop: Annotated[bool, typer.Option("--shop", help="Start from the demo's shop registry.")] = False,
) -> None:
    """Write a starter registry in this folder."""
    settings = Settings.load()
    if ignored := keep_out_of_git(settings):
        say(f"Added {' and '.join(ignored)} to .gitignore")
    # Even a new file beside the user's own would change who may call what.
    if any(settings.registry.glob("[!.]*")):
        say(f"{short_path(settings.registry, settings)}/ already has files, and is left as it is.")
        return
    _copy(shop_registry() if shop else STARTER, settings)
    say("\nNext, each in its own terminal:")
    for command in ["reach demo --serve", "reach up", SHOP_CALL] if shop else ["reach up", STARTER_CALL]:
        say("  ", Styled(command, "bold"))


def _copy(source: Path, settings: Settings) -> None:
    settings.registry.mkdir(parents=True, exist_ok=True)
    for file in sorted(filter(Path.is_file, source.iterdir())):
        target = settings.registry / file.name
        shutil.copyfile(file, target)
        say(f"Wrote {short_path(target, settings)}")
