"""From a list, a column or a table of pandas, Polars or Arrow to `batch`'s records."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# A list of texts, chats or dicts; or a Series, DataFrame, Array or Table.
Data = Any


def items(data: Data, columns: str | None = None) -> list[Any]:
    """Each row as Python's own values. A table keeps only the columns that `columns` mentions."""
    if isinstance(data, str | bytes | Mapping):
        raise TypeError(f"the data must be a list or a table, not one {type(data).__name__}")
    names = getattr(data, "column_names", getattr(data, "columns", None))
    if names is not None and columns is not None:
        kept = [name for name in names if str(name).strip().lower() in columns.lower()] or names
        data = data.select(kept) if hasattr(data, "select") else data[list(kept)]
    for method in ("to_pylist", "to_dicts"):
        if hasattr(data, method):
            return list(getattr(data, method)())
    return list(data.to_dict("records") if names is not None else data)


def pandas_index(data: Data) -> Any:
    return data.index if hasattr(data, "iloc") else None


def _record(item: object) -> object:
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        return {"messages" if item and isinstance(item[0], Mapping) else "inputs": item}
    return {"text": item}


def _plain(value: object) -> object:
    """What JSON has no form for: a missing value of pandas, NumPy's values, a date."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write(rows: Iterable[object], path: Path) -> None:
    encode = json.JSONEncoder(default=_plain).encode
    with path.open("w", encoding="ascii") as file:
        file.writelines(encode(_record(row)) + "\n" for row in rows)
