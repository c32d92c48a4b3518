"""What the tests of connections share."""

import html
import re

from tests.support.fleet import eventually


def onward(page):
    """Where the page that answers "Connect" sends the browser."""
    found = re.search(r'id="onward" href="([^"]+)"', page.text)
    assert found, page.text
    return html.unescape(found[1])


def wait_until_set_up(visitor, path):
    """A worker stores an upstream's settings a moment after it has published its catalog."""
    eventually(lambda: visitor.get(path).status_code == 200, 60)


def places_that_hold(fleet, secrets):
    """The logs, database files and Redis keys in which any of these can be read."""
    files = [*fleet.root.glob("*.log"), *fleet.root.glob(".reach/reach.db*")]
    # Redis's append-only file has every value that it has ever held.
    files += [each for each in fleet.root.glob(".reach/redis/**/*") if each.is_file()]
    assert any(".aof" in each.name for each in files)
    return [each.name for each in files if any(secret.encode() in each.read_bytes() for secret in secrets)]
