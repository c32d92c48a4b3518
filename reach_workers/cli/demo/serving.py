"""`reach demo --serve`: the example API alone."""

import asyncio
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from reach_workers.cli.common import append_lines, keep_out_of_git
from reach_workers.cli.demo import SHOP_CALL
from reach_workers.cli.demo.shop_api import Seen, ShopApi
from reach_workers.cli.output import Styled, json_text, log_line, say
from reach_workers.errors import ConfigError
from reach_workers.settings import Settings

DEFAULT_PORT = 8100


def serve_shop() -> None:
    settings = Settings.load()
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(_port(settings), _token(settings)))


async def _serve(port: int, token: str) -> None:
    api = ShopApi(token, on_request=_show_request)
    async with api.serving(port):
        say(Styled("The shop's API is ready", "bold green"), f" at {api.url}. Ctrl-C stops it.")
        say("With `reach up` running in this folder, try:\n  ", Styled(SHOP_CALL, "bold"))
        await asyncio.Event().wait()


def _port(settings: Settings) -> int:
    try:
        return urlsplit(settings.env.get("SHOP_URL", "")).port or DEFAULT_PORT
    except ValueError:
        raise ConfigError(f"SHOP_URL must look like http://127.0.0.1:{DEFAULT_PORT}.") from None


def _token(settings: Settings) -> str:
    """Workers read the same `.env`, and notice a new secret without a restart."""
    if token := settings.env.get("SHOP_TOKEN"):
        return token
    token = secrets.token_urlsafe(24)
    keep_out_of_git(settings)
    append_lines(settings.env_file, [f"SHOP_TOKEN={token}"], mode=0o600)
    say("Saved a new SHOP_TOKEN in .env")
    return token


def _show_request(seen: Seen) -> None:
    body = f" {json_text(seen.body)}" if seen.body else ""
    log_line("shop", f"{seen.method} {seen.path}{body}{'' if seen.authorized else ' (refused: wrong token)'}")
