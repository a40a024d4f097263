"""The `context` that a hook may take, with the methods that the toolkit's server gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


class Headers(dict[str, str]):
    """Under their usual spellings, and found in any letter case."""

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        super().__init__((spell(name), value) for name, value in pairs)

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(spell(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(spell(str(name)))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(spell(name), default)


def spell(name: str) -> str:
    return name.title().replace("Sagemaker", "SageMaker")


@dataclass
class Dimension:
    name: str
    value: object

    def __str__(self) -> str:
        return f"{self.name}:{self.value}"

    def to_dict(self) -> dict[str, object]:
        return {"Name": self.name, "Value": self.value}


class MetricsStore:
    """The toolkit writes these to its log, and so do we."""

    def __init__(self, request_ids: object = None, model_name: object = None) -> None:
        pass

    def add_metric(self, name: str, value: object, *_: object, **__: object) -> None:
        print(f"metric {name}={value}")

    add_counter = add_time = add_size = add_percent = add_error = add_metric


class RequestProcessor:
    """One request's headers, and those of its answer."""

    def __init__(self, request_header: dict[str, str], request_id: str | None = None) -> None:
        self.request_id = request_id
        self._request_headers = Headers(request_header.items())
        self._response_headers: dict[str, str] = {}
        self._status = 200
        self._phrase: str | None = None

    def get_request_property(self, key: str) -> str | None:
        value: str | None = self._request_headers.get(key)
        return value

    def get_request_properties(self) -> Headers:
        return self._request_headers

    def add_response_property(self, key: str, value: object) -> None:
        self._response_headers[str(key)] = str(value)

    def get_response_header(self, key: str) -> str | None:
        return self._response_headers.get(key)

    def get_response_headers(self) -> dict[str, str]:
        return self._response_headers

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        if not 200 <= int(code) <= 599:
            raise ValueError(f"the status {code} is not from 200 to 599")
        self._status = int(code)
        self._phrase = reason_phrase

    def get_response_status_code(self) -> int:
        return self._status

    def get_response_status_phrase(self) -> str | None:
        return self._phrase


class Context:
    """A worker has one, which is always about the request whose turn it is.

    Every index is 0, since a batch here is one request.
    """

    def __init__(
        self, order: dict[str, Any], running: Callable[[], RequestProcessor | None]
    ) -> None:
        self.model_name = order["model_name"]
        self.manifest = None
        self.metrics = MetricsStore()
        self.system_properties = {
            "model_dir": order["model_dir"],
            "gpu_id": order["gpu_id"],
            "batch_size": 1,
            "server_name": "plimsoll",
            "server_version": order["version"],
        }
        self._running = running

    @property
    def _request(self) -> RequestProcessor:
        return self._running() or RequestProcessor({})

    @property
    def request_processor(self) -> list[RequestProcessor]:
        return [self._request]

    @property
    def request_ids(self) -> dict[int, str]:
        request_id = self._request.request_id
        return {} if request_id is None else {0: request_id}

    def get_request_id(self, idx: int = 0) -> str | None:
        return self.request_ids.get(idx)

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self.get_request_property(key)

    def get_request_property(self, key: str) -> str | None:
        return self._request.get_request_property(key)

    def get_all_request_header(self, idx: int = 0) -> Headers:
        return self._request.get_request_properties()

    get_request_properties = get_all_request_header

    def set_response_header(self, idx: int, key: str, value: object) -> None:
        self._request.add_response_property(key, value)

    def get_response_headers(self, idx: int = 0) -> dict[str, str]:
        return self._request.get_response_headers()

    def set_response_content_type(self, idx: int, value: str) -> None:
        """As in the toolkit, the reply's type is still the one that was asked for."""
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int = 0) -> str | None:
        return self._request.get_response_header("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        self._request.report_status(code, phrase)

    set_all_response_status = set_response_status

    def get_response_status(self, idx: int = 0) -> tuple[int, str | None]:
        return self._request.get_response_status_code(), self._request.get_response_status_phrase()
