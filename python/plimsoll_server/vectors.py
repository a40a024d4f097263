"""The array that `embed` gives. NumPy is imported only for this."""

from pathlib import Path
from typing import Any

import numpy


class Vectors(numpy.ndarray):  # type: ignore[misc]
    """A float32 row for each input. That of an input in error is NaN."""

    # By a row's position, from 0. An array that is computed from this one is a plain one.
    errors: dict[int, str]
    notices: dict[int, list[str]]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(numpy.ndarray)


def read(path: Path | None) -> Vectors:
    array = numpy.load(path) if path else numpy.empty((0, 0), numpy.float32)
    vectors: Vectors = array.view(Vectors)
    return vectors
