"""`reach init`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from reach_workers.cli.common import keep_out_of_git, short_path
from reach_workers.cli.demo import SHOP_CALL, shop_registry
from reach_workers.cli.output import Styled, say
from reach_workers.settings import Settings

STARTER = Path(__file__).parent / "starter"
STARTER_CALL = """reach call hello.greet '{"name": "Ada"}' --agent assistant"""
SCHEMA_FILE = "registry.schema.json"


def init(
    shop: Annotated[bool, typer.Option("--shop", help="Start from the demo's shop registry.")] = False,
) -> None:
    """Write a starter registry in this folder, and its JSON Schema for editors."""
    settings = Settings.load()
    if ignored := keep_out_of_git(settings):
        say(f"Added {' and '.join(ignored)} to .gitignore")
    modeline = _write_schema(settings)
    # Even a new file beside the user's own would change who may call what.
    if any(settings.registry.glob("[!.]*")):
        say(f"{short_path(settings.registry, settings)}/ already has files, and is left as it is.")
        say(f"For an editor to check a file there, start it with:\n  {modeline}")
        return
    _copy(shop_registry() if shop else STARTER, settings, modeline)
    say("\nNext, each in its own terminal:")
    for command in ["reach demo --serve", "reach up", SHOP_CALL] if shop else ["reach up", STARTER_CALL]:
        say("  ", Styled(command, "bold"))


def _write_schema(settings: Settings) -> str:
    """Returns the comment by which a YAML file names its schema to an editor."""
    from reach_workers.registry.json_schema import registry_schema

    target = settings.root / SCHEMA_FILE
    target.write_text(json.dumps(registry_schema(), indent=1) + "\n")
    say(f"Wrote {SCHEMA_FILE}")
    return f"# yaml-language-server: $schema={os.path.relpath(target, settings.registry)}"


def _copy(source: Path, settings: Settings, modeline: str) -> None:
    settings.registry.mkdir(parents=True, exist_ok=True)
    for file in sorted(filter(Path.is_file, source.iterdir())):
        target = settings.registry / file.name
        first_line = f"{modeline}\n" if file.suffix == ".yaml" else ""
        target.write_bytes(first_line.encode() + file.read_bytes())
        say(f"Wrote {short_path(target, settings)}")
