"""The toolkit's content types: what the default `input_fn` reads and `output_fn` writes."""

from __future__ import annotations

import base64
import csv
import datetime
import importlib
import io
import json
from typing import Any

from .errors import Refusal, UnsupportedFormatError

JSON = "application/json"
CSV = "text/csv"
NPY = "application/x-npy"
TEXT = "text/plain"
LINES = ("application/jsonlines", "application/jsonl", "application/x-ndjson")
# What clients send when they are told nothing.
VAGUE = ("", "application/octet-stream", "application/x-www-form-urlencoded")
IMAGE_FORMATS = {
    "image/jpeg": "JPEG",
    "image/jpg": "JPEG",
    "image/png": "PNG",
    "image/x-image": "PNG",
    "image/tiff": "TIFF",
    "image/bmp": "BMP",
    "image/gif": "GIF",
    "image/webp": "WEBP",
}


def need(module: str, package: str, purpose: str) -> Any:
    """A module that is not in the standard library."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise Refusal(f"{purpose} needs {package}; run `pip install {package}`") from None


def essence(media_type: str | None) -> str:
    return (media_type or "").partition(";")[0].strip().lower()


def choose(accept: str | None) -> str:
    """The one type that an Accept header comes to."""
    offers = [offer.strip() for offer in (accept or "").split(",") if offer.strip()]
    if len(offers) == 1 and "*" not in offers[0]:
        return offers[0]
    if not offers or any(essence(offer) == JSON or "*" in offer for offer in offers):
        return JSON
    return essence(offers[0])


def is_json(content_type: str | None) -> bool:
    kind = essence(content_type)
    return kind == JSON or kind in VAGUE or kind in LINES or kind.endswith("+json")


def decode(content: str | bytes | bytearray, content_type: str | None = JSON) -> Any:
    kind = essence(content_type)
    if is_json(kind):
        try:
            return json.loads(text(content, content_type))
        except (json.JSONDecodeError, RecursionError) as error:
            raise Refusal(f"Failed to parse the request body as JSON: {error}") from None
    if kind == CSV:
        return {"inputs": read_table(text(content, content_type))}
    if kind == TEXT:
        return {"inputs": text(content, content_type).rstrip("\r\n")}
    data = content.encode() if isinstance(content, str) else bytes(content)
    if kind in IMAGE_FORMATS:
        return {"inputs": read_image(data)}
    if kind.startswith(("audio/", "video/")):
        return {"inputs": data}
    if kind == NPY:
        return need("numpy", "numpy", NPY).load(io.BytesIO(data), allow_pickle=False)
    raise UnsupportedFormatError(
        kind,
        f"Content type {kind[:80]} is not supported by this framework. Send {JSON}, {CSV}, {TEXT}, "
        f"{NPY}, an image, audio or video; or define input_fn.",
    )


def text(content: str | bytes | bytearray, content_type: str | None) -> str:
    if not isinstance(content, str):
        charset = (content_type or "").lower().partition("charset=")[2].partition(";")[0]
        charset = charset.strip('" ') or "utf-8"
        try:
            content = content.decode(charset)
        except (LookupError, UnicodeError):
            problem = f"the body is not valid {charset[:40]}"
            raise Refusal(f"{problem}. Name its type or its charset in Content-Type.") from None
    return content.removeprefix("\ufeff")


def read_table(content: str) -> list[Any]:
    csv.field_size_limit(max(len(content), csv.field_size_limit()))
    rows = csv.DictReader(io.StringIO(content, newline=""))
    names = set(rows.fieldnames or ())
    if not names & {"inputs", "question", "context"}:
        raise Refusal("CSV needs a header row with a column `inputs`, or `question` and `context`")
    return [row["inputs"] if "inputs" in names else row for row in rows]


def read_image(data: bytes) -> Any:
    images = need("PIL.Image", "pillow", "an image")
    # Some of Pillow's other readers start programs.
    formats = sorted(set(IMAGE_FORMATS.values()))
    try:
        image = images.open(io.BytesIO(data), formats=formats)
        width, height = image.size
        # Pillow only warns until twice its limit.
        if width * height > (most := images.MAX_IMAGE_PIXELS or width * height):
            raise Refusal(f"the image has {width} x {height} pixels, but the limit is {most}")
        return image.convert("RGB")
    except OSError:
        raise Refusal(f"the input is not a whole image in any of {', '.join(formats)}") from None


def encode(prediction: Any, accept: str | None = JSON) -> str | bytes:
    kind = essence(choose(accept))
    if kind == JSON:
        return to_json(prediction)
    if kind in LINES:
        return to_json(prediction) + "\n"
    if kind == CSV:
        return write_table(prediction)
    if kind == NPY:
        file = io.BytesIO()
        need("numpy", "numpy", NPY).save(file, prediction)
        return file.getvalue()
    if kind in IMAGE_FORMATS and is_image(prediction):
        return write_image(prediction, IMAGE_FORMATS[kind])
    if kind == TEXT and isinstance(prediction, str):
        return prediction
    raise UnsupportedFormatError(
        kind,
        f"Accept type {kind[:80]} is not supported for this result. Ask for {JSON}, {CSV} or "
        f"{NPY}; or define output_fn.",
    )


def to_body(result: Any) -> bytes:
    """What a hook returned, as the toolkit's server sends it."""
    if isinstance(result, (bytes, bytearray, memoryview)):
        return bytes(result)
    return (result if isinstance(result, str) else json.dumps(result, indent=2)).encode()


def to_json(value: Any) -> str:
    compact = (",", ":")
    return json.dumps(value, default=plain, ensure_ascii=False, allow_nan=False, separators=compact)


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.datetime):
        return str(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if is_image(value):
        value = write_image(value, "PNG")
    if isinstance(value, (bytes, bytearray)):
        return base64.b64encode(value).decode()
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


def is_image(value: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def write_image(image: Any, name: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format=name)
    return file.getvalue()


def write_table(prediction: Any) -> str:
    rows = [prediction] if isinstance(prediction, dict) else prediction
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise Refusal(f"only a flat list of objects can be written as {CSV}. Ask for {JSON}.")
    file = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([row.get(name) for name in names] for row in rows)] if rows else []
    csv.writer(file).writerows([inert(cell) for cell in line] for line in lines)
    return file.getvalue()


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    try:
        float(cell)
    except ValueError:
        return "'" + cell
    return cell
