"""What counts as one whole value in a request, a result or an argument, and when two values are the same.

A trace keeps only digests of values, so Redis holds no password or address on its account.
"""

import html
import re
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise
from string import ascii_lowercase, ascii_uppercase
from typing import Any

_CJK = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"  # written without spaces, so each character is a word
_IN_WORD = rf"[^\s\"'`<>()\[\]{{}},;*|“”‘’«»…{_CJK}]"
# An apostrophe within a word joins it, or o'brien@x.com would hold brien@x.com.
_WORD = re.compile(rf"(?![#@]){_IN_WORD}++(?:['’](?=\w)(?!s(?!{_IN_WORD}*\w)){_IN_WORD}++)*+|\S")
_SENTENCE_END = ".:!?"
_is_plain_word = re.compile(r"\w[\w@./+-]*+(?<=\w)", re.ASCII).fullmatch
_has_letter_or_digit = re.compile(r"[^\W_]").search
_is_identifier = re.compile(r"[\d@]|\w[./_]\w").search
_is_short_number = re.compile(r"[0-9]{1,4}").fullmatch
_ASCII_LOWER = str.maketrans(ascii_uppercase, ascii_lowercase)  # `lower` would make the Kelvin sign a k
_WEB_ADDRESS = re.compile(r"(?:https?://)?+([\w-]++(?:\.[\w-]++)++(?::\d++)?+)([/?#].*)?", re.I | re.S)
is_web_address = _WEB_ADDRESS.fullmatch
_WEB_SCHEME = re.compile(r"\Ahttps?://")
_PATH_STEP = re.compile("[/#]")
_is_tag = re.compile(r"[#@][\w-]+").fullmatch
_ADDRESS = r"[\w.+'-]++@[\w.-]++"
_MAILBOX = re.compile(
    rf"""\s*+(?:(?:"[\w ,'-]*+"\s*+|[\w '-]*+)<({_ADDRESS})>|({_ADDRESS}))\s*+(?:[,;]|\Z)"""
)
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_ID = "id"
_ID_WORDS = frozenset(("id", "number", "no", "nr", "key", "#", '"', "'", "`", "“", "‘"))
_LIST_WORDS = frozenset((",", "and", "or", "&", ":"))
# Parts of a tool's or an argument's name that do not say what a number stands for.
_NOT_NOUNS = frozenset(
    "add append at by cancel close create delete edit for from get in list move of on open post read remove "  # noqa: SIM905
    "reply run send set share to update with write".split()
)

_HOST = rf"(?:[^\W{_CJK}]|-)"
_LINK_START = re.compile(
    r"(?<![a-z])[a-z]{2,20}://|(?<=[(=\"'])//(?=\w)|\b(?:mailto|tel|sms|javascript):(?=\S)|\bdata:(?=\w+/)"
    rf"|(?<!{_HOST})(?<!{_HOST}\.)(?P<host>{_HOST}++(?:\.{_HOST}++)++)(?![\w.+%-]{{0,64}}@)",
    re.I,
)
_LINK_REST = re.compile(r"(?:(?!\]\()[^\s<>\"`\u3000-\u303f\uff01-\uff20])*+")
_USER_INFO = re.compile(r"(?<=//)[^\s/?#]*@")  # the real host follows it, whatever marks it holds
_STEP_UP = re.compile(r"[/\\.](?:\.|%2e){2}[/\\]\S*", re.I)
_opens_path = re.compile(r"\.?(?:[/\\]|[?#]\w|:\d)").match
may_hold_link = re.compile(r"[.:。．｡]\S|//|&#?\w+;").search  # much faster than looking for one
_ESCAPE = re.compile(r"&#?\w{1,30};|\\(?=[.:])")  # Markdown and HTML undo these within a link
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff]")
_WIDE_DOT = re.compile("(?<=[A-Za-z0-9])[。．｡](?=[A-Za-z0-9])")  # a browser reads it as a dot
_is_host = re.compile(r"(?:.*\.(?:[^\W\d_]{2,}|xn--.*)|\d{1,3}(?:\.\d{1,3}){3})", re.I).fullmatch
# Endings of files that are no top-level domain. Those that are one, such as zip, md and py, are left out.
_FILE_ENDINGS = frozenset(
    "bmp cfg conf cpp css csv doc docx eml exe gif gz htm html ics ini jpeg jpg js json jsx lock log odt pdf "  # noqa: SIM905
    "png ppt pptx rtf sql svg tar tiff toml ts tsv tsx txt wav webp xls xlsx xml yaml yml".split()
)


def text_of(value: Any) -> str:
    return value.strip() if type(value) is str else str(value).removesuffix(".0")


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each text and number within a value, with the key that it stands under."""
    pending = [(name, value)]
    for key, each in pending:
        if type(each) is dict:
            pending += each.items()
        elif type(each) is list:
            pending += ((key, item) for item in each)
        elif each is not None and each != "":
            yield key, each


def links_in(text: str) -> Iterator[str]:
    """Whatever a mail or chat program might make a link of, with or without a scheme."""
    if not may_hold_link(text):
        return
    text = _ESCAPE.sub(lambda found: html.unescape(found[0].removeprefix("\\")), text)
    if not text.isascii():
        text = _WIDE_DOT.sub(".", _INVISIBLE.sub("", text))
    at = first_end = 0
    while found := _LINK_START.search(text, at):
        start, at = found.span()
        host = (found["host"] or "").strip("_")
        if host and not _is_host(host):
            continue
        if not host or _opens_path(text, at):
            if user_info := _USER_INFO.match(text, at):
                at = user_info.end()
            at += len(_LINK_REST.match(text, at)[0])  # type: ignore[index]  # it matches nothing too
            first_end = first_end or at
            yield text[start:at].rstrip(".,;:!?')]}*’”")
        elif text[start - 1 : start] != "@" and host.rpartition(".")[2].lower() not in _FILE_ENDINGS:
            yield host  # neither the end of an email address nor the name of a file
    # In Markdown or HTML a link can go on past a quote or a space, and climb out of the checked path.
    if first_end and (step_up := _STEP_UP.search(text, first_end)):
        yield step_up[0]


def web_links_in(text: str) -> Iterator[str]:
    """The links that a tool may follow. Slack writes one as `<link|label>`."""
    return filter(is_web_address, links_in(text.replace("|", " ")))


def addresses_in(text: str) -> list[str]:
    """Of a text such as `Bob <bob@x.com>, ann@x.com`. Empty if it holds anything else."""
    addresses, at = [], 0
    while found := _MAILBOX.match(text, at):
        addresses.append(found[1] or found[2])
        at = found.end()
    return addresses if at == len(text) else []


def identifiers_in(text: str) -> Iterator[str]:
    """The addresses, links and ids among the words of a text."""
    return (word for word in _words(text) if _is_identifier(word) and not _is_short_number(word))


def digests_of_value(text: str, name: str) -> list[str]:
    """How a trace notes a value that stood under this key."""
    if _is_short_number(text):
        return [_digest(f"{noun} {text}") for noun in _nouns(name) or (_ID,)]
    return [_digest(normalized(text))]


def digests_of_target(text: str, names: str) -> list[str]:
    """A target is known if its trace has one of these. `names` are those of its tool and argument."""
    if _is_short_number(number := text.lstrip("#")):
        return [_digest(f"{noun} {number}") for noun in {_ID, *_nouns(names)}]
    whole = _digest(normalized(text))
    if _is_plain_word(text):
        return [whole]
    if not _has_letter_or_digit(text):
        return []  # the full stop of a request does not name the folder "."
    return [whole, _phrase(_words(text[1:] if _is_tag(text) else text))]


def digest_of_pair(first: str, second: str) -> str:
    """Of two targets that a user writes as one, such as an owner and a repository. Neither counts alone."""
    return _digest(f"pair {first}/{second}")


def digest_of_link(link: str, follower: str) -> str:
    """Of a link that only this tool may follow. Case counts in its host too, or it could spell out data."""
    written = _WEB_SCHEME.sub("", link).removesuffix("/")
    return blake2b(
        f"{follower} {written}".encode(errors="replace"), digest_size=8, person=b"link"
    ).hexdigest()


def digest_of_request(request: str) -> str:
    """Its words in order, so that the digest of any phrase in it is a part of this one."""
    words = _words(request)
    others = dict.fromkeys(map(_digest, _named_numbers(words))) | dict.fromkeys(_within_paths(words))
    return " ".join([_phrase(words), *others])


def _within_paths(words: list[str]) -> Iterator[str]:
    """What `dana/shop#7` or a link to `dana/shop/issues/7` names: each pair of steps, and the number."""
    for word in words:
        for first, second in pairwise(_PATH_STEP.split(word)):
            yield digest_of_pair(first, second)
            if _is_short_number(second):
                nouns = (_ID,) if word.endswith(f"#{second}") else _nouns(first)
                yield from (_digest(f"{noun} {second}") for noun in nouns)


def _named_numbers(words: list[str]) -> Iterator[str]:
    """A short number is named by the word before it: "file 13", "files 12 and 13", "#13", "June 13"."""
    nouns: tuple[str, ...] = ()
    for word in words:
        if _is_short_number(word):
            yield from (f"{noun} {word}" for noun in nouns)
        elif word.lower() in _ID_WORDS:
            nouns = (_ID,)
        elif word.lower() not in _LIST_WORDS and not (word == "." and nouns == (_ID,)):
            nouns = _nouns(word)


@lru_cache(maxsize=1024)
def _nouns(name: str) -> tuple[str, ...]:
    parts = (part.lower() for part in _NAME_PART.findall(name[:200]))
    singular = (part.removesuffix("s") for part in parts if part not in _NOT_NOUNS)
    return tuple(dict.fromkeys(_ID if part in _ID_WORDS else part for part in singular))


def _words(text: str) -> list[str]:
    """Nothing but white space is dropped: each other mark is a word of its own."""
    words: list[str] = []
    for word in _WORD.findall(text):
        stem = word.rstrip(_SENTENCE_END)
        words += (stem, *word[len(stem) :]) if stem else word
    return words


def _phrase(words: list[str]) -> str:
    return "".join(_digest(normalized(word)) for word in words)


def normalized(text: str) -> str:
    """Case counts only in a path. A link's scheme and closing slash do not count."""
    if "/" not in text:
        return text.removeprefix("#").translate(_ASCII_LOWER)
    if address := is_web_address(text):
        return address[1].translate(_ASCII_LOWER) + (address[2] or "").removesuffix("/")
    return text


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
