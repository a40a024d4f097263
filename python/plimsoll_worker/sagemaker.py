"""What handlers import from `sagemaker_inference`, whose formats are arrays."""

from __future__ import annotations

import io
import json
import logging
import os
from functools import partial
from typing import Any, NoReturn

from . import formats
from .errors import UnsupportedFormatError
from .formats import CSV, JSON, NPY, need

NPZ = "application/x-npz"
CONTENT_TYPES: dict[str, object] = {
    "JSON": JSON,
    "CSV": CSV,
    "NPY": NPY,
    "NPZ": NPZ,
    "OCTET_STREAM": "application/octet-stream",
    "ANY": "*/*",
    "UTF8_TYPES": [JSON, CSV],
}
VARIABLES = {
    "BASE_PATH_ENV": "SAGEMAKER_BASE_DIR",
    "USER_PROGRAM_ENV": "SAGEMAKER_PROGRAM",
    "LOG_LEVEL_ENV": "SAGEMAKER_CONTAINER_LOG_LEVEL",
    "MAX_REQUEST_SIZE": "SAGEMAKER_MAX_PAYLOAD_IN_MB",
    "MODEL_SERVER_VMARGS": "SAGEMAKER_MODEL_SERVER_VMARGS",
    **{
        f"{name}_ENV": f"SAGEMAKER_{name}"
        for name in (
            "BIND_TO_PORT",
            "DEFAULT_INVOCATIONS_ACCEPT",
            "MODEL_SERVER_TIMEOUT",
            "MODEL_SERVER_TIMEOUT_SECONDS",
            "MODEL_SERVER_WORKERS",
            "MULTI_MODEL",
            "SAFE_PORT_RANGE",
            "STARTUP_TIMEOUT",
        )
    },
}


class BaseInferenceToolkitError(Exception):
    """Hugging Face's toolkit answers it as any other, with 400."""

    def __init__(self, status_code: int, message: str, phrase: str) -> None:
        super().__init__(status_code, message, phrase)
        self.status_code = status_code
        self.message = message
        self.phrase = phrase


class GenericInferenceToolkitError(BaseInferenceToolkitError):
    def __init__(
        self, status_code: int, message: str | None = None, phrase: str | None = None
    ) -> None:
        message = message or "Invalid Request"
        super().__init__(status_code, message, phrase or message)


def to_array(obj: Any, dtype: Any = None, *, content_type: str) -> Any:
    if content_type == NPZ:
        return need("scipy.sparse", "scipy", NPZ).load_npz(io.BytesIO(obj))
    if content_type == NPY:
        return formats.decode(obj, NPY)
    if content_type not in (JSON, CSV):
        raise UnsupportedFormatError(content_type)
    numpy = need("numpy", "numpy", "sagemaker_inference.decoder")
    if content_type == JSON:
        return numpy.array(json.loads(obj), dtype=dtype)
    return numpy.genfromtxt(io.StringIO(obj), dtype=dtype, delimiter=",")


def decode(obj: Any, content_type: str) -> Any:
    return to_array(obj, content_type=content_type)


def encode(array_like: Any, content_type: str) -> str | bytes:
    if content_type == JSON:
        return json.dumps(array_like, default=formats.plain)
    if content_type == NPY:
        return formats.encode(array_like, NPY)
    if content_type != CSV:
        raise UnsupportedFormatError(content_type)
    file = io.StringIO()
    numpy = need("numpy", "numpy", "sagemaker_inference.encoder")
    numpy.savetxt(file, array_like, delimiter=",", fmt="%s")
    return file.getvalue()


def parse_accept(accept: str) -> list[str]:
    return accept.replace(" ", "").split(",")


def content_type_of(request_property: dict[str, str]) -> str | None:
    names = (name for name in request_property if name.replace("-", "").lower() == "contenttype")
    return next((request_property[name] for name in names), None)


def read_file(path: str, mode: str = "r") -> Any:
    with open(path, mode) as file:
        return file.read()


def write_file(path: str, data: Any, mode: str = "w") -> None:
    with open(path, mode) as file:
        file.write(data)


class DefaultInferenceHandler:
    def default_model_fn(self, model_dir: str, context: Any = None) -> NoReturn:
        raise NotImplementedError("the script must define model_fn")

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        return decode(input_data, content_type)

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> NoReturn:
        raise NotImplementedError("the script must define predict_fn")

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> Any:
        for wanted in parse_accept(accept):
            if wanted in (JSON, CSV, NPY):
                return encode(prediction, wanted), wanted
        raise UnsupportedFormatError(accept)


class Environment:
    """SageMaker's variables, with the toolkit's defaults."""

    def __init__(self) -> None:
        def text(name: str, default: Any = None) -> Any:
            return os.environ.get(f"SAGEMAKER_{name}", default)

        def number(name: str, default: Any = None, unit: int = 1) -> Any:
            return int(text(name)) * unit if text(name) else default

        self.module_name = text("PROGRAM", "inference").removesuffix(".py")
        self.model_server_timeout = number("MODEL_SERVER_TIMEOUT", 60)
        self.model_server_timeout_seconds = number("MODEL_SERVER_TIMEOUT_SECONDS")
        self.model_server_workers = text("MODEL_SERVER_WORKERS")
        self.startup_timeout = number("STARTUP_TIMEOUT", 600)
        self.default_accept = text("DEFAULT_INVOCATIONS_ACCEPT", JSON)
        self.inference_http_port = self.management_http_port = text("BIND_TO_PORT", "8080")
        self.safe_port_range = text("SAFE_PORT_RANGE")
        self.vmargs = text("MODEL_SERVER_VMARGS", "-XX:-UseContainerSupport")
        self.max_request_size = number("MAX_PAYLOAD_IN_MB", unit=1 << 20)


def modules(order: dict[str, Any]) -> dict[str, dict[str, object]]:
    errors = (UnsupportedFormatError, BaseInferenceToolkitError, GenericInferenceToolkitError)
    return {
        "content_types": CONTENT_TYPES,
        "decoder": {
            "decode": decode,
            "_json_to_numpy": partial(to_array, content_type=JSON),
            "_csv_to_numpy": partial(to_array, content_type=CSV),
            "_npy_to_numpy": partial(to_array, content_type=NPY),
            "_npz_to_sparse": partial(to_array, content_type=NPZ),
        },
        "encoder": {
            "encode": encode,
            "_array_to_json": partial(encode, content_type=JSON),
            "_array_to_csv": partial(encode, content_type=CSV),
            "_array_to_npy": partial(encode, content_type=NPY),
            "SUPPORTED_CONTENT_TYPES": {JSON, CSV, NPY},
        },
        "errors": {error.__name__: error for error in errors},
        "default_inference_handler": {"DefaultInferenceHandler": DefaultInferenceHandler},
        "environment": {
            "Environment": Environment,
            "base_dir": os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"),
            "model_dir": order["model_dir"],
            "code_dir": os.path.join(order["model_dir"], "code"),
        },
        "logging": {
            "get_logger": partial(logging.getLogger, "sagemaker-inference"),
            # A worker's log has been set up already.
            "configure_logger": lambda: None,
        },
        "parameters": dict(VARIABLES),
        "utils": {
            "parse_accept": parse_accept,
            "retrieve_content_type_header": content_type_of,
            "read_file": read_file,
            "write_file": write_file,
            "remove_crlf": lambda text: text.replace("\r", " ").replace("\n", " "),
        },
    }
