"""A model that stays loaded, and answers lists and tables as `plimsoll batch` does."""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from . import records
from .child import Child, Error, flags
from .records import Data
from .results import Column, Trial

if TYPE_CHECKING:
    from .vectors import Vectors

T = TypeVar("T")
# The keywords of a call that are flags of `batch`. All others are parameters.
JOB_FLAGS = ("column", "template", "system", "raw", "seed")


class Model:
    """Loads a model in a child process. Keywords are flags, such as `quantize="int8"`.

    Each method takes a list, a column, or a pandas, Polars or Arrow table with `column=` or
    `template=`. Its other keywords are `system`, `raw`, `seed` and the task's parameters.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, progress: bool = True, **settings: object
    ) -> None:
        for name in settings.keys() & {
            "input",
            "output",
            "limit",
            "compare",
            "shard",
            *JOB_FLAGS[:2],
        }:
            raise TypeError(f"`{name}` is about a call, and cannot be given to Model")
        self._settings: dict[str, Any] = {"model": model, **settings}
        self._shows_progress = progress
        self._child: Child | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        try:
            self.task: str | None = self._call({})["task"]
        except Error:
            self.close()
            raise

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        if self._child:
            self._child.close()

    @property
    def log(self) -> str:
        """The binary's warnings, or as much as `log_level` asks for."""
        return self._child.log if self._child and self._child.close.alive else ""

    def generate(self, data: Data, **options: Any) -> Column[str]:
        """The new text for each row. With a chat template, a text is the user's turn."""
        return self._column(data, {"return_full_text": False, **options}, _text)

    def chat(self, data: Data, **options: Any) -> Column[str]:
        """The reply to each conversation: a list of messages, or one text of the user's."""
        rows = records.items(data, _wording(options))
        return self._with_index(self.generate(map(_as_chat, rows), **options), data)

    def choose(self, data: Data, choices: Sequence[str], **options: Any) -> Column[str]:
        """The likeliest of these whole texts. `scores` has its probability among them."""
        options["choices"] = _texts("choices", choices)
        return _best(self._column(data, options, lambda output: _scores(output[0]["choices"])))

    def classify(
        self, data: Data, labels: Sequence[str] | None = None, **options: Any
    ) -> Column[Any]:
        """A classifier's best label, with `scores`. With `labels`, it is zero-shot."""
        if labels is None:
            return _best(
                self._column(data, {"top_k": None, **options}, _scores, "text-classification")
            )
        options["candidate_labels"] = _texts("labels", labels)

        def read(output: Any) -> dict[Any, float]:
            return dict(zip(output["labels"], output["scores"], strict=True))

        return _best(self._column(data, options, read, "zero-shot-classification"))

    def rank(self, query: str | Data, texts: Data, **options: Any) -> Column[float]:
        """A cross-encoder's score for each text, against one query or a column of them."""
        documents = records.texts(texts, options.pop("column", None))
        queries = [query] * len(documents) if isinstance(query, str) else records.items(query)
        pairs = [{"inputs": pair} for pair in zip(queries, documents, strict=True)]
        scores = self._column(pairs, options, lambda it: float(it["scores"]), "sentence-ranking")
        return self._with_index(scores, texts)

    def embed(self, data: Data, **options: Any) -> "Vectors":
        """A NumPy array with a row for each text, and `errors`."""
        from . import vectors

        with self._job(data, options, "sentence-embeddings", "out.npy") as output:
            array = vectors.read(output)
            lines = _lines(Path(f"{output}.progress.rows")) if output else []
            # Parsing the vectors a second time would cost more than the rest of this call.
            marked = (line for line in lines if not line.endswith("]}}\n"))
            array.errors, array.notices = _remarks(list(map(json.loads, marked)), len(array))
        return array

    def trial(
        self, data: Data, limit: int = 20, compare: str | None = None, **options: Any
    ) -> Trial:
        """Tries a spread of the rows: their prompts and answers, and how long all would take.

        `compare="--quantize int8"` tries them again under those flags, and says what changed.
        """
        with TemporaryDirectory() as folder:
            settings = self._input(data, options, Path(folder))
            if settings is None:
                raise ValueError("a trial needs at least one row")
            result = self._call(settings | {"limit": limit, "compare": compare})
        return Trial(result["text"], result["report"])

    def _column(
        self,
        data: Data,
        options: Mapping[str, Any],
        read: Callable[[Any], T],
        task: str | None = None,
    ) -> Column[T]:
        with self._job(data, options, task, "out.jsonl") as output:
            lines = list(map(json.loads, _lines(output))) if output else []
        try:
            column = Column(read(line["output"]) if "output" in line else None for line in lines)
        except (KeyError, IndexError, TypeError) as error:
            problem = f"the answers of this model, whose task is {self.task}, are not of that kind"
            raise Error(
                f"{problem}; call another method, or open it with another `task`", 2
            ) from error
        column.errors, column.notices = _remarks(lines, len(lines))
        return self._with_index(column, data)

    @staticmethod
    def _with_index(column: Column[T], data: Data) -> Column[T]:
        column._index = records.pandas_index(data)
        return column

    @contextmanager
    def _job(
        self, data: Data, options: Mapping[str, Any], task: str | None, name: str
    ) -> Iterator[Path | None]:
        """The output, for as long as it is needed. There is none for no rows."""
        with TemporaryDirectory() as folder:
            settings = self._input(data, options, Path(folder))
            output = Path(folder, name)
            if settings is not None:
                self._call(
                    settings | {"output": output, "task": task or self._settings.get("task")}
                )
            yield output if settings is not None else None

    def _input(self, data: Data, options: Mapping[str, Any], folder: Path) -> dict[str, Any] | None:
        """Writes the records, and gives the flags that are about them."""
        rows = records.items(data, _wording(options))
        records.write(rows, folder / "in.jsonl")
        settings = {name: options[name] for name in JOB_FLAGS if name in options}
        own = {name: value for name, value in options.items() if name not in JOB_FLAGS}
        settings["parameters"] = (self._settings.get("parameters") or {}) | own
        return settings | {"input": folder / "in.jsonl", "input_format": "jsonl"} if rows else None

    def _call(self, settings: Mapping[str, object]) -> Any:
        with self._lock, _bar(self._shows_progress and "input" in settings) as progress:
            if self._is_closed:
                raise ValueError("the model has been closed")
            # After an interrupt, the model is loaded again.
            if not (self._child and self._child.close.alive):
                self._child = Child(self._settings)
            return self._child.call(flags({**self._settings, **settings}), progress)


@contextmanager
def _bar(is_shown: bool) -> Iterator[Callable[[int, int], None]]:
    if not is_shown:
        yield lambda done, rows: None
        return
    with warnings.catch_warnings():
        # Without ipywidgets a notebook gets a bar of text, which is as good.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    with tqdm(unit=" rows") as bar:

        def show(done: int, rows: int) -> None:
            if bar.total != rows or done < bar.n:
                bar.reset(rows)
            bar.update(done - bar.n)

        yield show


def _wording(options: Mapping[str, Any]) -> str | None:
    wording = options.get("column", options.get("template"))
    return None if wording is None else str(wording)


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from file


def _remarks(lines: list[Any], rows: int) -> tuple[dict[int, str], dict[int, list[str]]]:
    """Errors and notices by row. Nobody is left to find them by chance."""
    errors = {
        it["index"]: it["error"]["message"].partition(": ")[2] for it in lines if "error" in it
    }
    if len(errors) == rows and len(set(errors.values())) == 1:
        # Then the fault is the call's, such as a parameter.
        raise Error(errors[0], 2)
    notices = {it["index"]: it["notices"] for it in lines if "notices" in it}
    for name, found in {"errors": errors, "notices": notices}.items():
        for row, first in list(found.items())[:1]:
            warnings.warn(
                f"{len(found)} of {rows} rows have `.{name}`. Row {row}: {first}", stacklevel=4
            )
    return errors, notices


def _texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"`{name}` must be a list of texts, not one text")
    return records.items(texts)


def _as_chat(item: Any) -> Any:
    return [{"role": "user", "content": item}] if isinstance(item, str) and item.strip() else item


def _text(output: Any) -> Any:
    keys = ("generated_text", "summary_text", "translation_text")
    texts = [[it[key] for key in keys if key in it][0] for it in output]
    return texts[0] if len(texts) == 1 else texts


def _scores(labels: Any) -> dict[Any, float]:
    labels = labels[0] if isinstance(labels[0], list) else labels
    return {it["label"]: it["score"] for it in labels}


def _best(column: Column[Any]) -> Column[Any]:
    """Puts each row's best label in the place of its scores."""
    column.distributions = list(column)
    column.scores = [max(scores.values()) if scores else None for scores in column]
    column[:] = [max(scores, key=scores.get) if scores else None for scores in column]
    return column
