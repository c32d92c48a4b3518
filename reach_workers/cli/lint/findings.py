"""What a rule looks at, and what it says."""

from typing import NamedTuple

from reach_workers.catalog.definitions import Binding, Tool
from reach_workers.registry.fields import Fields

# Each rule's name, and what it says of many tools at once.
RULES = {
    "vague-description": "have vague descriptions",
    "overlapping-descriptions": "are described like another tool",
    "undescribed-parameter": "have undescribed parameters",
    "too-many-parameters": "have too many parameters",
    "no-output-format": "have no `output_format`",
    "invalid-mcp-header": "have an invalid `x-mcp-header`",
    "useless-retry": "have a retry policy that cannot apply",
    "uncallable": "may be called by nobody",
    "unstated-level": "state no `level`",
    "schedule-needs-approval": "would wait for approval",
}


class Finding(NamedTuple):
    rule: str
    source: str  # the file or upstream that it is counted under
    place: str
    subject: str
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.place}: {self.subject} {self.problem}. {self.fix}. [{self.rule}]"

    def position(self) -> tuple[str, int]:
        file, _, line = self.place.rpartition(":")
        return (file, int(line)) if line.isdigit() else (self.place, 0)


class Entry(NamedTuple):
    """A tool, and where it comes from."""

    binding: Binding
    source: str
    place: str
    written: Fields | None  # what its author stated

    @property
    def tool(self) -> Tool:
        return self.binding.operation.tool

    @property
    def kind(self) -> str:
        return self.binding.sandbox.kind

    @property
    def imported(self) -> bool:
        return self.source.startswith("upstream:")

    def states(self, key: str) -> bool:
        return self.written is not None and key in self.written

    def finding(self, rule: str, key: str, problem: str, fix: str) -> Finding:
        """About the field `key`: at its line, if it is written."""
        node = self.written.nodes.get(key) if self.written else None
        if self.imported and rule != "uncallable":
            fix += ", under the upstream's `overrides`"
        return Finding(rule, self.source, node.place if node else self.place, self.tool.name, problem, fix)
