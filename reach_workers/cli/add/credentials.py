"""Tells a credential from a setting, in a configuration that keeps both as plain text."""

import os
import re
from urllib.parse import unquote

from reach_workers.catalog.credentials import find_credential
from reach_workers.registry.tools import SECRET_VARIABLE

_SECRET_NAME = re.compile(
    r"token|secret|passw|passphrase|credential|cookie|bearer|authorization|connection.?string|private.?key"
    r"|(api|access|auth|app|license|subscription).?key|(^|[^a-z])(key|pass|pwd|pat|auth|dsn|sig|signature|jwt)$",
    re.IGNORECASE,
)
# Such a name is about a credential, as in TOKEN_URL or MAX_TOKENS, and does not hold one.
_ABOUT_A_SECRET = re.compile(
    r"(file|path|dir|url|uri|endpoint|type|mode|method|name|tokens|limit|ttl|izer)$", re.IGNORECASE
)
_PLAIN_VALUE = re.compile(r"(?i)true|false|yes|no|on|off|none|\d{1,3}")
_PAIR = re.compile(
    r"""([\w-]{1,80})["']?\s*[=:]\s*["']?(?i:bearer |basic |token )?+([^\s"'&;,/][^\s"'&;,]*)"""
)
_PLACEHOLDER = re.compile(
    r"(?i)<[^<>]*>|\[your[^\]]*\]|(\w{2,4}[-_])?(your[-_ ][a-z_ -]+|x{3,}|\*{3,}|\.{3})|[a-z_ -]+[-_ ]here"
)


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def is_secret(name: str, value: str) -> bool:
    """`name` is that of the variable, option, header or parameter, or "" if the value has none."""
    if SECRET_VARIABLE.search(name) and not name.startswith("-"):
        return True
    is_path = value.startswith(("/", "./", "../", "~/", "{project}"))
    if is_path and (re.search(r"\.\w{1,5}$", value) or os.path.exists(value)):  # noqa: PTH110 - it may be long
        return False
    if names_a_secret(name) and value and not _PLAIN_VALUE.fullmatch(value):
        return True
    inside = any(
        names_a_secret(key) and not _PLAIN_VALUE.fullmatch(each) for key, each in _PAIR.findall(value)
    )
    in_url = "://" in value and any(map(looks_random, re.split(r"[/?&=@]", unquote(value))))
    return inside or in_url or bool(find_credential(value)) or looks_random(value)


def password_option(option: str, value: str) -> str:
    """`-p` is a password, unless its value is a port, a version, a path or a scoped package."""
    is_setting = re.fullmatch(r"\d{1,5}([.:]\d+)*|\.{1,2}|(\.{0,2}/|~/|@[\w-]+/|\{project\}).*", value)
    return "--password" if option == "-p" and not is_setting else option


def looks_random(text: str) -> bool:
    """As generated keys do: a UUID, or a long run in which letters and digits alternate."""
    if re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", text):
        return True
    runs = re.findall(r"[A-Za-z0-9]{16,}", text) if re.fullmatch(r"[\w.+/=:~-]+", text) else ()
    return any(len(re.findall(r"\d[A-Za-z]|[a-z][A-Z]{2}", run)) >= 3 for run in runs)


def is_placeholder(value: str) -> bool:
    """What a README has where the credential belongs, such as `<YOUR_TOKEN>`."""
    return not value.strip() or bool(_PLACEHOLDER.fullmatch(value.strip()))
