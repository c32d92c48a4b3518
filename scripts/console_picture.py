"""Takes the picture of the console that the README shows: `.venv/bin/python -m scripts.console_picture`.

It sends five minutes of calls through a real fleet to a loopback API, which later slows down and fails.
"""

import json
import random
import tempfile
import time
from pathlib import Path

from tests.support.browser import chromium, sign_in, tab
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.upstream import Upstream

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "console.png"
SECONDS = 300
# Each tool's upstream, its share of the calls, and the seconds that it usually takes.
TOOLS = {
    "orders.get": ("shop", 8, 0.06),
    "catalog.search": ("shop", 4, 0.14),
    "shipping.track": ("carrier", 4, 0.17),
    "shipping.quote": ("carrier", 2, 0.11),
    "invoices.render": ("shop", 2, 0.5),
    "customers.get": ("shop", 1, 0.04),
}


def registry(api: Upstream) -> str:
    usual = {"description": "Read.", "method": "GET", "retry_policy": {"max_retries": 0}}
    schema = {"type": "object", "properties": {"tag": {"type": "string"}, "sleep": {"type": "number"}}}
    tools = [
        {"name": name, "endpoint": "/", "upstream": upstream, "input_schema": schema, **usual}
        | ({"concurrency": 2} if name == "invoices.render" else {})
        for name, (upstream, _, _) in TOOLS.items()
    ]
    address = {"base_url": f"http://{api.address}"}
    return json.dumps(
        {
            "upstreams": {"shop": address, "carrier": address | {"circuit_breaker": {"reset_seconds": 120}}},
            "tools": tools,
            "agents": {"bot": {"scopes": ["*"], "budgets": [{"of": "calls", "max": 5000, "per": "day"}]}},
            "people": {"dana": {"admin": True}},
        }
    )


def send_calls(fleet: Fleet, api: Upstream) -> None:
    bot, chance, began = fleet.client(), random.Random(1), time.monotonic()
    while (progress := (time.monotonic() - began) / SECONDS) < 1:
        [name] = chance.choices(list(TOOLS), [share for _, share, _ in TOOLS.values()])
        seconds = TOOLS[name][2] * chance.uniform(0.6, 1.4)
        if name == "invoices.render" and progress > 0.8:
            seconds *= 4
        if name == "shipping.track" and progress > 0.75 and chance.random() < (progress - 0.7) * 4:
            api.script[name].append((503, {}))
        bot.submit(name, {"tag": name, "sleep": seconds})
        time.sleep(chance.expovariate(12))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Upstream() as api,
        Fleet(Path(folder), {"shop.yaml": registry(api)}) as fleet,
    ):
        fleet.keeper()
        gateway = Gateway(fleet)
        fleet.workers(2)
        with chromium() as browser, tab(browser, viewport={"width": 1200, "height": 800}) as page:
            page.goto(f"{gateway.url}/sign-in?next=/tools")
            sign_in(page, gateway.key(person="dana"))
            send_calls(fleet, api)
            page.goto(gateway.url)
            budgets = page.locator("#budgets").bounding_box()
            shown = {"x": 0, "y": 0, "width": 1200, "height": budgets["y"] + budgets["height"] + 16}
            page.screenshot(path=PICTURE, clip=shown, full_page=True)


if __name__ == "__main__":
    main()
