"""The console: pages rendered here, with one small script and nothing from other hosts.

A new page is a function in a module's `ROUTES`, made with `page()`, and a template that extends `base.html`.
"""

from pathlib import Path
from typing import Any

from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles

from reach_workers.console import approvals, audit, chat, docs, overview, own_calls, sign_in, tools


def routes(openapi: dict[str, Any]) -> list[BaseRoute]:
    static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    modules = (overview, tools, own_calls, approvals, audit, chat, sign_in)
    return [*(route for module in modules for route in module.ROUTES), *docs.routes(openapi), static]
