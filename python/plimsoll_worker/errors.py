"""What an exception means for the request and for this process."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator

MOST_CHARACTERS = 4000
# After any of these, every later call on the device fails too.
DEVICE_FAULT = re.compile(
    r"CUDA (driver |runtime )?error|device-side assert|illegal memory access"
    r"|CU(BLAS|DNN)_STATUS_|cuDNN error|NCCL error",
    re.IGNORECASE,
)
NO_MEMORY = re.compile(r"out of memory|can't allocate memory")


class Refusal(ValueError):
    """Its message says it all, so no traceback is logged."""


class UnsupportedFormatError(Refusal):
    """Under the name by which handlers catch and raise it."""

    def __init__(self, content_type: object, message: str | None = None) -> None:
        super().__init__(
            message or f"Content type {content_type} is not supported by this framework."
        )


def describe(error: BaseException) -> str:
    """For the caller of a request: the exception's text, as in the toolkit."""
    try:
        text = str(error)
    except Exception:
        text = ""
    name = type(error).__name__
    if isinstance(error, (KeyError, SystemExit)) and text:
        text = f"{name}: {text}"
    return text[:MOST_CHARACTERS] or name


def explain(error: BaseException) -> str:
    """For the last line of the log: also the exception's type and place."""
    if isinstance(error, Refusal):
        return describe(error)
    name = type(error).__name__
    if isinstance(error, SyntaxError):
        return f"{name}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" ({one.filename}, line {one.lineno})" for one in frames if one.filename[0] != "<"]
    text = f"{name}: {describe(error).removeprefix(name + ': ')}{''.join(places[-1:])}"
    if isinstance(error, ModuleNotFoundError):
        text += f"; install it for {sys.executable}, or list it in the model's requirements.txt"
    return text


def log(error: BaseException) -> None:
    if not isinstance(error, Refusal):
        traceback.print_exception(type(error), error, error.__traceback__)


def log_without_text(error: BaseException | None) -> None:
    """Where a request's exception arose, and its type. Its text may quote the request."""
    if error is None or isinstance(error, Refusal):
        return
    lines = []
    for cause in reversed(list(causes(error))):
        lines += ["Traceback (most recent call last):\n", *traceback.format_tb(cause.__traceback__)]
        lines.append(f"{type(cause).__name__} (its text is not logged)\n")
    sys.stderr.write("".join(lines))


def is_out_of_memory(error: BaseException) -> bool:
    is_plain = any(isinstance(cause, MemoryError) for cause in causes(error))
    return is_plain or is_reported(NO_MEMORY, error)


def is_reported(sign: re.Pattern[str], error: BaseException | None) -> bool:
    """By PyTorch, which raises RuntimeError. Other exceptions are likely to quote the request."""
    raised = (cause for cause in causes(error) if isinstance(cause, RuntimeError))
    return any(sign.search(describe(cause)) for cause in raised)


def device_is_broken(error: BaseException | None) -> bool:
    """Asks the device too, since a handler may have caught the error."""
    if is_reported(DEVICE_FAULT, error):
        return True
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    try:
        if cuda is not None and cuda.is_initialized():
            cuda.synchronize()
    except RuntimeError:
        return True
    return False


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
