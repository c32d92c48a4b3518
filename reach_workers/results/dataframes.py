"""The plain values of numpy's and pandas' objects. Neither library is imported unless a tool has done so."""

import sys
from typing import Any


def plain_value(value: Any) -> Any:
    """A value that is one step nearer to JSON, or `NotImplemented` if neither library made this one."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _from_numpy(value, numpy)
    return _from_pandas(value, pandas) if pandas else NotImplemented


def _from_numpy(value: Any, numpy: Any) -> Any:
    """`tolist()` alone would drop the names of fields, and give a time in nanoseconds as a bare integer."""
    kind, fields = value.dtype.kind, value.dtype.names
    if not (fields or kind in "Mm" or value.dtype.type is numpy.longdouble):
        return value.tolist()
    if value.ndim:
        return list(numpy.asarray(value) if isinstance(value, numpy.matrix) else value)
    if fields:
        return {name: value[name] for name in fields}
    if kind == "f":
        return float(value)
    if numpy.isnat(value):
        return None
    if kind == "M":
        time = value.item()
        return str(value) if isinstance(time, int) else time
    if (unit := numpy.datetime_data(value.dtype)[0]) in ("Y", "M"):  # these have no fixed length
        return f"P{value.astype(f'timedelta64[{unit}]').item()}{unit}"
    return value.astype("timedelta64[us]").item()


def _from_pandas(value: Any, pandas: Any) -> Any:
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.DataFrame):
        return _rows(value)
    if isinstance(value, pandas.Series) and not _only_counts(value.index):
        if len(set(labels := _labels(value.index))) < len(labels):
            return _rows(value.to_frame("value" if value.name is None else value.name))
        return dict(zip(labels, _cells(value), strict=True))
    if isinstance(value, pandas.MultiIndex):
        return value.tolist()
    if isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        return _cells(value)
    if isinstance(value, pandas.Timestamp):
        return value.isoformat() if value.nanosecond else value.to_pydatetime()
    if isinstance(value, pandas.Timedelta):
        return value.to_pytimedelta()
    return str(value) if isinstance(value, pandas.Period | pandas.Interval) else NotImplemented


def _rows(frame: Any) -> list[dict[Any, Any]]:
    # The index holds the keys of a `groupby`, so it becomes columns.
    if not _only_counts(frame.index):
        repeated = [name for name in frame.index.names if name is not None and name in frame.columns]
        frame = frame.rename_axis(index={name: f"{name} (index)" for name in repeated}).reset_index()
    names = _labels(frame.columns)
    if len(set(names)) < len(names):
        raise TypeError("two columns of a DataFrame have the same name; rename one")
    columns = [_cells(column) for _, column in frame.items()]  # by row, integers would become floats
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _only_counts(index: Any) -> bool:
    """Whether the index is just 0, 1, 2 and so on, which a list says by itself."""
    may_count = index.names == [None] and (index.empty or index.dtype.kind == "i")
    return bool(may_count and index.tolist() == list(range(len(index))))


def _labels(index: Any) -> list[Any]:
    """Keys for a JSON object. A label of several levels, such as ("total", "sum"), becomes "total.sum"."""
    return [
        ".".join(str(part) for part in label if part != "") if isinstance(label, tuple) else label
        for label in _cells(index.to_flat_index())
    ]


def _cells(column: Any) -> list[Any]:
    """In pandas NaN marks a missing value, so it becomes null."""
    missing = column.isna().tolist()
    return [None if is_missing else cell for cell, is_missing in zip(column.tolist(), missing, strict=True)]
