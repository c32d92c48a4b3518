"""Writes registries to disk and reads them back."""

from textwrap import dedent

import pytest

from reach_workers.errors import RegistryError
from reach_workers.registry.loading import read_registry

SHOP = """
upstreams:
  shop: {base_url: "https://shop.example/api/", auth: {type: bearer, credential_env: SHOP_TOKEN}}
"""


def write(root, files):
    folder = root / "registry"
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ({"tools.yaml": files} if isinstance(files, str | bytes) else files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            dedent(content).lstrip("\n").encode() if isinstance(content, str) else content
        )
    return folder


def load(root, files, described=None, **env):
    """The bindings by tool name. `described` is what each Python file's probe reports."""
    registry = read_registry(write(root, files), env)
    resolved = {name: part.resolve((described or {}).get(name, [])) for name, part in registry.parts.items()}
    registry.check(resolved)
    return {binding.operation.tool.name: binding for each in resolved.values() for binding in each}


def problems(root, files, described=None, **env):
    with pytest.raises(RegistryError) as raised:
        load(root, files, described, **env)
    return raised.value.problems


def one_tool(*lines, endpoint="https://api.example/a"):
    """YAML for a tool `t`, with these lines from line 3 on."""
    return "\n  ".join(["- name: t", f"endpoint: {endpoint}", *lines])
