from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.console.shop import Visitor, open_shop
from tests.support.browser import chromium, tab

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with open_shop(tmp_path_factory.mktemp("shop")) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page_of(shop, browser):
    """Opens a browser with a person signed in. No script may fail, and nothing come from another host."""
    pages, failures = [], []

    def open_for(person, **options):
        page = tabs.enter_context(tab(browser, **options))
        pages.append(page)
        page.on("pageerror", lambda error: failures.append(error))
        if person:
            Visitor(shop, person).share_session(page)
        return page

    with ExitStack() as tabs:
        yield open_for
    assert not failures and not any(page.violations for page in pages)
    assert all(url.startswith(shop.url) for page in pages for url in page.requested)


@pytest.fixture
def page(page_of):
    """An admin's."""
    return page_of("root")
