"""What a call gives back."""

import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


class Column(list[T | None]):
    """An answer for each row, in order. That of a row in error is None.

    It is a list, so `table["answer"] = column` works whatever the table's index is.
    """

    def __init__(self, values: Iterable[T | None] = ()) -> None:
        super().__init__(values)
        # These two are by a row's position, from 0.
        self.errors: dict[int, str] = {}
        self.notices: dict[int, list[str]] = {}
        # For labels: each row's confidence, and the score of every label.
        self.scores: list[float | None] = []
        self.distributions: list[dict[Any, float] | None] = []
        self._index: Any = None

    def to_pandas(self) -> Any:
        """`answer`, any `score`, `error` and `notices`, under the index of a pandas input."""
        import pandas

        columns: dict[str, list[Any]] = {"answer": list(self)}
        if self.scores:
            columns["score"] = self.scores
        columns["error"] = [self.errors.get(row) for row in range(len(self))]
        columns["notices"] = [self.notices.get(row, []) for row in range(len(self))]
        return pandas.DataFrame(columns, index=self._index)


@dataclass(frozen=True, repr=False)
class Trial:
    """The report of `batch --limit` or `--compare`. `data` is what `--json` prints."""

    text: str
    data: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self.text)}</pre>'
