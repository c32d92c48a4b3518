"""A result's rows, bounded while they are read."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reach_workers.connectors.sql.errors import too_large
from reach_workers.results.encoding import encode

MAX_BYTES = 4 << 20


@dataclass
class Rows:
    most: int
    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)  # not objects: two columns may have one name
    has_more: bool = False
    affected: int | None = None
    _size: int = 0

    def take(self, source: Iterable[Sequence[Any]]) -> bool:
        """Whether it read to the end, as it does for a statement that is limited to one row more."""
        for row in source:
            if self.has_more:
                return False
            self.has_more = len(self.rows) == self.most or not self._add(row)
        return True

    def _add(self, row: Sequence[Any]) -> bool:
        values = [_plain(value) for value in row]
        self._size += len(encode(values))
        if self._size > MAX_BYTES and not self.rows:
            raise too_large()
        if self._size <= MAX_BYTES:
            self.rows.append(values)
        return self._size <= MAX_BYTES

    def data(self) -> dict[str, Any]:
        counted = {} if self.affected is None else {"rows_affected": self.affected}
        return {"columns": self.columns, "rows": self.rows, "has_more": self.has_more, **counted}


def _plain(value: Any) -> Any:
    return {"base64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value
