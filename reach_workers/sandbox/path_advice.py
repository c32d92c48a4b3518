"""When a sandbox has blocked a file: which one it was, and the line of the registry that would allow it."""

import errno
import json
import os
import re
from collections.abc import Iterator, Sequence
from os.path import lexists, realpath
from pathlib import Path

from reach_workers.sandbox.file_rules import Access, is_env_file, private_paths, within
from reach_workers.sandbox.protocol import Setup

_SEARCHED_CHARS = 4000
# As Node and Python, git and coreutils, and Go and shells word it.
_DENIALS = (
    r"""permission denied(?:, \w+|:) (?:'[^'\n]+' -> )?['"]([^'"\n]+)['"]""",
    r"""['"‘]([^'"‘’\n]+)['"’]: permission denied""",
    r"""(?:^|\s)([^\s'"]+)(?:: | \()permission denied""",
)
_INSTALLED = frozenset(("node_modules", "site-packages"))
_DATABASE = (
    "The sandbox may have blocked the database. To allow it, add its folder to the tool: "
    "paths: {read: [FOLDER]} (or `write`, to change it)"
)


class PathAdvice:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._spec = setup, setup.spec
        self._is_server = "command" in setup.spec.config

    def for_errors(self, errors: Sequence[BaseException]) -> str | None:
        """For an exception and its causes."""
        for error in errors:
            if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
                path = os.fsdecode(error.filename2 or error.filename)
                if error.errno == errno.EACCES:
                    return self._for_path(realpath(path))
                if error.errno == errno.ENOENT and (advice := self._for_home(path)):
                    return advice
        if self._spec.kind not in ("python", "installed"):
            return None  # no program ran here, and an upstream's words are about its own files
        return next(filter(None, map(self.for_text, _texts(errors))), None)

    def for_text(self, text: str) -> str | None:
        """For what a program or a C library has said."""
        text = text[-_SEARCHED_CHARS:]
        if "unable to open database file" in text:
            return _DATABASE
        for pattern in _DENIALS if "permission denied" in text.lower() else ():
            for named in re.findall(pattern, text, re.IGNORECASE):
                # A bare word may be no path at all, as in "ssh: Permission denied".
                if lexists(named) or ("/" in named and os.access(Path(named).parent, os.W_OK)):
                    return self._for_path(realpath(named))
        return None

    def _for_home(self, path: str) -> str | None:
        """A file that is missing under the sandbox's HOME, and that the real one has."""
        if not (self._spec.home and Path(path).is_relative_to(self._setup.temp)):
            return None
        real = Path(self._spec.home, Path(path).relative_to(self._setup.temp))
        if not lexists(real):
            return None
        return f"The tool has a home folder of its own. {self._line('read', str(real))}"

    def _for_path(self, path: str) -> str:
        if re.match(r"/proc/\d+/", path):  # no line could name a folder that differs for each process
            return (
                f"Only the tool's first process may read its folder in /proc. {self._line('read', '/proc')}"
            )
        private, shown, folder = private_paths(self._setup), self._shown(path), str(Path(path).parent)
        if not _INSTALLED.isdisjoint(Path(path).parts) and (not lexists(path) or _is_readable(path)):
            advice = (
                f"The tool may not write {shown}, which lies among installed code. Have it keep its data in "
                'another folder, as a variable in `env` often can, and add: paths: {write: ["data"]}'
            )
            return advice if within(path, private) else f"{advice}\n{self._line('write', folder, 'Or else')}"
        if is_env_file(Path(path).name) or within(path, private):
            return f"{shown} is closed to every tool. Name what the tool needs in `secrets` or `env`."
        granted = map(realpath, (*self._spec.read, *self._spec.write))
        if lexists(path) and within(path, granted) and not _is_readable(path):
            return (
                f"{shown} is in `paths`, so either this user may not read it, or it appeared or was replaced "
                "after the sandbox started. For such a file, name a folder of its own in `paths`."
            )
        if within(path, map(realpath, self._spec.write)):
            return (
                f"{self._shown(folder)} is in `paths`, but no file can be added to a folder that holds a "
                ".env file or Reach's state. Write to a sub-folder, and name that in `paths`."
            )
        if not lexists(path):
            # Nothing can be added beside a private file, but a granted path that is missing is created.
            target = path if any(within(each, [folder]) for each in private) else folder
            return f"The tool may not create {shown}. {self._line('write', target)}"
        if _is_readable(path):
            return f"The tool may not change {shown}. {self._line('write', path)}"
        return f"The tool may not open {shown}. {self._line('read', path)} (or `write`, to change it)"

    def _line(self, access: Access, path: str, lead: str = "To allow it") -> str:
        place = "the upstream's `mcp`" if self._is_server else "the tool"
        quoted = json.dumps(self._shown(path), ensure_ascii=False)
        return f"{lead}, add to {place}: paths: {{{access}: [{quoted}]}}"

    def _shown(self, path: str) -> str:
        """As a registry would name it, so that the line also holds on another machine."""
        starts = {realpath(self._spec.home or "/"): "~", realpath(self._spec.base or self._setup.root): ""}
        for folder in sorted(starts.keys() - {"/"}, key=len, reverse=True):
            if within(path, [folder]):
                return str(Path(starts[folder], Path(path).relative_to(folder)))
        return path


def _texts(errors: Sequence[BaseException]) -> Iterator[str]:
    for error in errors:
        # `subprocess` keeps a program's words out of the error's message.
        for said in (*error.args, vars(error).get("stderr"), vars(error).get("output")):
            if isinstance(said, str | bytes):
                yield os.fsdecode(said[-_SEARCHED_CHARS:])


def _is_readable(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
