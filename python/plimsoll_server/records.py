"""From a list, a column or a table of pandas, Polars or Arrow to `batch`'s records."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# A list of texts, chats or dicts; or a Series, DataFrame, Array or Table.
Data = Any
# Columns that count though no prompt names them.
OF_REQUESTS = ("parameters", "response_format", "tools", "adapter_id")
# As pandas, Polars and Arrow call it.
FLOAT32 = ("float32", "float", "float[pyarrow]")


def items(data: Data, wording: str | None = None) -> list[Any]:
    """Each row as Python's own values. `wording` is a column's name, or a template."""
    if isinstance(data, str | bytes | Mapping):
        raise TypeError(f"the data must be a list or a table, not one {type(data).__name__}")
    names = getattr(data, "column_names", getattr(data, "columns", None))
    if names is None:
        values = data.to_pylist() if hasattr(data, "to_pylist") else list(data)
        name = getattr(data, "name", None)
        is_named = wording is not None and name and _is_in(name, wording)
        return [{name: value} for value in values] if is_named else values
    if wording is not None and any(_is_in(name, wording) for name in names):
        names = [name for name in names if _is_in(name, wording) or name in OF_REQUESTS]
    columns = {str(name): _column(data[name]) for name in names}
    if wording is None and len(columns) == 1:
        return columns.popitem()[1]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_in(name: object, wording: str) -> bool:
    return str(name).strip().lower() in wording.lower()


def _column(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    if str(getattr(column, "dtype", getattr(column, "type", ""))).lower() not in FLOAT32:
        return values
    from numpy import float32

    # 19.99, and not the digits of the double that it widens to.
    return [float(str(float32(it))) if isinstance(it, float) else it for it in values]


def texts(data: Data, column: object = None) -> list[Any]:
    """The values of one column."""
    rows = items(data, None if column is None else str(column))
    wanted = str("text" if column is None else column).lower()

    def value(row: Mapping[str, Any]) -> Any:
        for name, value in row.items():
            if name.lower() == wanted:
                return value
        raise KeyError(f"there is no column `{wanted}` among {list(row)}; name one with `column`")

    return [value(row) if isinstance(row, Mapping) else row for row in rows]


def pandas_index(data: Data) -> Any:
    return data.index if hasattr(data, "iloc") else None


def _record(item: object) -> object:
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        if not all(isinstance(message, Mapping) for message in item):
            pair = '{"text": ..., "text_pair": ...}'
            raise TypeError(f"a row must be one text, a list of messages, or a dict such as {pair}")
        return {"messages": item}
    return {"text": item}


def plain(value: object) -> object:
    """What JSON has no form for: a missing value of pandas, NumPy's values, a date."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write(rows: Iterable[object], path: Path) -> None:
    encode = json.JSONEncoder(default=plain).encode
    with path.open("w", encoding="ascii") as file:
        file.writelines(encode(_record(row)) + "\n" for row in rows)
