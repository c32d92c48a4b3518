"""Reads `.env` with python-dotenv's parser, and refuses lines whose meaning is in doubt.

Shells, Compose and dotenv libraries disagree about a few forms, such as `secret #1`. Picking one reading
could change a secret silently, so such a line is an error. No message repeats a value.
"""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from reach_workers.errors import ConfigError, spelt

_MAX_CHARS = 100_000  # of a value, which references to references could otherwise double without end
_AMBIGUOUS_UNQUOTED = {
    r"\s(?:[#＃]|//)": "may end in a comment. Start a comment with ` # `",
    r"^\s*[“”‘’„«「＂＇`]": "starts with an unusual quote. Use straight ones",
    r"^\s*\$\(": "looks like a command, and none is run. Write its output",
}


class _AmbiguousValue(Exception):
    """What is unclear about a value, and the usual fix."""


def read_env_file(path: Path, outside: Mapping[str, str], *, as_guest: bool = False) -> dict[str, str]:
    """The file's variables, overridden by those `outside`.

    `as_guest` is for a client inside another program, which shares the file. Only a faulty `REACH_` line is
    then an error; other faulty lines are left out.
    """
    # dotenv would unescape `\\` and `\'` even in single quotes, and so change a password. It is given NUL,
    # which the text cannot hold, in place of each backslash that does not escape a double quote.
    text = re.sub(r'\\\\|\\(?!")', lambda found: "\0" * len(found[0]), _read_text(path))
    env, defined_on = dict(outside), dict[str, int]()
    for line in parse_stream(io.StringIO(text)):
        typed = line.original.string
        number = line.original.line + typed.removesuffix(typed.lstrip()).count("\n")
        try:
            if (name := _name(line)) and name not in outside:
                value = _value(line, env)
                if env.get(name) and env[name] != value:  # a blank one is only a template's placeholder
                    raise ConfigError(f"{name} has another value on line {defined_on[name]}. Keep one.")
                env[name], defined_on[name] = value, number
        except ConfigError as fault:
            if not as_guest or re.search(r"(?im)^[^=\n]*REACH_", typed):
                raise ConfigError(f"{path}:{number}: {fault}") from None
            if line.key and line.key not in outside:
                env.pop(line.key, None)
    return env


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        text = "\0"
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    if "\0" in text:  # as after `>>` in PowerShell, which appends UTF-16
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _name(line: Binding) -> str | None:
    """None for a comment or a blank line."""
    if line.key is None and not line.error:
        return None
    before, _, after = line.original.string.partition("=")
    name = line.key or ""
    # To a shell, the `#1` of `'secret'#1` is part of the value. To dotenv it is a comment.
    glued_comment = re.match(r"""\s*(?:'[^']*'|"(?:\\"|[^"])*+")#""", after)
    if line.value is None or glued_comment or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        odd = next((f" It holds {spelt(each)}." for each in before if not each.isascii()), "")
        raise ConfigError(f"write this line as NAME=value, with any quotes closed.{odd}")
    # A setting in lower case would otherwise be ignored, and its default used.
    return name.upper() if name.upper().startswith(("REACH_", "OTEL_")) else name


def _value(line: Binding, env: Mapping[str, str]) -> str:
    typed, value = line.original.string.partition("=")[2], line.value or ""
    quote = typed.lstrip()[:1]
    if quote == "'":
        return value.replace("\0", "\\")
    try:
        if quote == '"':
            value = _unescaped(value)
        else:
            _check_unquoted(typed)
            value = value.replace("\0", "\\")
        for each in value:
            if not (each.isprintable() or each in "\n\t"):
                raise _AmbiguousValue(f"holds {spelt(each)}, which cannot be seen. Remove it")
        return _expanded(value, line.key, env) if "$" in value else value
    except _AmbiguousValue as doubt:
        fix = "or put the value in single quotes to have it taken as typed"
        raise ConfigError(f"the value of {line.key} {doubt}, {fix}.") from None


def _check_unquoted(typed: str) -> None:
    before_comment = re.split(r"\s#+(?:\s|$)", typed, maxsplit=1)[0]
    for pattern, doubt in _AMBIGUOUS_UNQUOTED.items():
        if re.search(pattern, before_comment):
            raise _AmbiguousValue(doubt)


def _unescaped(value: str) -> str:
    value = value.replace("\0\0", "\\")
    if "-----BEGIN " in value:  # elsewhere, \n may be part of a password or of C:\new
        value = value.replace("\0n", "\n")
    if "\0" in value:
        raise _AmbiguousValue("has a backslash that may be an escape. Double it")
    return value


def _expanded(value: str, own_name: str | None, env: Mapping[str, str]) -> str:
    if any(name in env for name in re.findall(r"\$([A-Z][A-Z0-9_]{2,})", value)):
        raise _AmbiguousValue("may name a variable after its `$`. Write ${NAME}")
    parts = list(parse_variables(value))
    # A line may name itself while unset, as in `PYTHONPATH=${PYTHONPATH}:src`.
    known = [
        each
        for each in parts
        if isinstance(each, Variable)
        and (each.name in env or each.name == own_name or each.default is not None)
    ]
    if len(known) != value.count("${"):
        raise _AmbiguousValue(
            "has a `${` that names no variable set before it. Set that first, write ${NAME:-default}"
        )
    used = {
        each.name: env[each.name] for each in known if env.get(each.name)
    }  # a blank one takes its default
    if sum(len(used.get(each.name, "")) for each in known) > _MAX_CHARS:
        raise _AmbiguousValue(f"expands to over {_MAX_CHARS:,} characters. Shorten it")
    return "".join(each.resolve(used) for each in parts)
