"""One written value: `${VARIABLE}` expansion, the search for credentials, and its type."""

import re
from collections.abc import Mapping
from math import isfinite
from typing import Any

from reach_workers.catalog.credentials import find_credential
from reach_workers.registry.nodes import Node, Problems

KEEP_IT_SECRET = "put it in a secret, and name the alias in `credential_env` or `secrets`"

_VARIABLE = re.compile(r"\$(\$)(?=\{)|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
# YAML 1.2, not PyYAML's 1.1, in which `no` is false, `010` is 8, `12:30` is 750 and a date is not JSON.
_WORDS = {
    spelling: value
    for word, value in (("true", True), ("false", False), ("null", None), ("~", None), ("", None))
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Scalars:
    def __init__(self, env: Mapping[str, str], problems: Problems, variables: dict[str, Node]) -> None:
        self._env = env
        self._problems = problems
        self._variables = variables  # each that is expanded is noted here

    def read(self, text: str, file: str, line: int, *, typed: bool = False, expand: bool = True) -> Node:
        node = Node(text, file, line, text, quoted=not typed)
        if len(text) > 8:
            self._refuse_credentials(node)
        if expand and "${" in text:
            text = node.value = node.text = _VARIABLE.sub(lambda match: self._expand(match, node), text)
        if typed and not node.blamed and (text or not node.expanded):
            node.value = typed_value(text)
        return node

    def wrap(self, value: Any, file: str, line: int, *, expand: bool = True) -> Node:
        """A node for JSON that did not come from a YAML file."""
        if isinstance(value, str):
            return self.read(value, file, line, expand=expand)
        if isinstance(value, dict):
            return Node(
                {key: self.wrap(each, file, line, expand=expand) for key, each in value.items()}, file, line
            )
        if isinstance(value, list):
            return Node([self.wrap(each, file, line, expand=expand) for each in value], file, line)
        return Node(value, file, line, None if value is None else str(value))

    def _refuse_credentials(self, node: Node) -> None:
        if kind := find_credential(node.value):
            self._blame(node, f"this looks like a credential ({kind}); {KEEP_IT_SECRET}")

    def _expand(self, match: re.Match[str], node: Node) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return "$"
        node.expanded = True
        self._variables.setdefault(name, node)
        if name not in self._env:
            # With a default, a slip in letter case would go unnoticed.
            if other := next((each for each in (name.upper(), name.lower()) if each in self._env), None):
                self._blame(node, f"the variable {name} is not set, but {other} is; spell both alike")
            elif default is None:
                self._blame(node, f"the variable {name} is not set; set it, or write ${{{name}:-default}}")
        return self._env.get(name) or default or ""

    def _blame(self, node: Node, message: str) -> None:
        node.blamed = False
        self._problems.add(node.problem(message))
        node.blamed = True


def typed_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and isfinite(float(text)):
        return float(text)
    return text
