"""`reach demo`: a fixed series of real calls through the shop registry."""

from pathlib import Path
from typing import Annotated

import typer

SHOP_CALL = """reach call orders.get '{"order_id": "SO-2025-0003"}' --agent support-bot"""


def demo(
    serve: Annotated[
        bool, typer.Option("--serve", help="Only run the shop's example API, for your own `reach up`.")
    ] = False,
) -> None:
    """Watch a small shop's calls go through a real fleet."""
    if serve:
        from reach_workers.cli.demo.shop_api import serve_shop

        serve_shop()
    else:
        from reach_workers.cli.demo.scenario import run_demo

        run_demo()


def shop_registry() -> Path:
    """In a wheel the registry is beside this file; in a checkout, at the top."""
    here = Path(__file__).parent
    return here / "registry" if (here / "registry").is_dir() else here.parents[2] / "registry"


def is_shop(registry: Path) -> bool:
    own = registry / "shop.yaml"
    return own.is_file() and b"reach demo --serve" in own.read_bytes()
