import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.programs import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = (found[at + 1] for at, each in enumerate(found) if each.type == "heading_open")
    texts = ("".join(piece.content for piece in each.children) for each in headings)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def links(page):
    pieces = (piece for each in tokens(page) for piece in each.children or ())
    addresses = (urlsplit(piece.attrs.get("href") or piece.attrs.get("src") or "") for piece in pieces)
    return [each for each in addresses if not each.scheme and (each.path or each.fragment)]


def target(page, link):
    return (page.parent / unquote(link.path)).resolve() if link.path else page


def resolves(page, link):
    path = target(page, link)
    return path.exists() and (not link.fragment or unquote(link.fragment) in anchors(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link.geturl() for link in links(page) if not resolves(page, link)] == []


def test_every_page_of_the_manual_is_linked_from_another():
    linked = {target(page, link) for page in PAGES for link in links(page) if link.path}
    assert {page for page in PAGES if page.parent != REPOSITORY} - linked == set()
