"""What handlers import from the toolkit's image: its own package, and the two beneath it."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from . import context, fallback, formats, sagemaker
from .errors import Refusal
from .formats import need

TOOLKIT = "sagemaker_huggingface_inference_toolkit"
VISION_TYPES = {
    **{name: f"image/{name.lower()}" for name in ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP")},
    "X_IMAGE": "image/x-image",
}
AUDIO_TYPES = {
    "FLAC": "audio/x-flac",
    "MP3": "audio/mpeg",
    "WAV": "audio/wave",
    "OGG": "audio/ogg",
    "X_AUDIO": "audio/x-audio",
}
# By the ending of an architecture's name. The last that matches decides.
TASKS = {
    "TapasForQuestionAnswering": "table-question-answering",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    **dict.fromkeys(["ForCausalLM", "GPT2LMHeadModel"], "text-generation"),
    **dict.fromkeys(
        ["ForConditionalGeneration", "MTModel", "EncoderDecoderModel", "T5WithLMHeadModel"],
        "text2text-generation",
    ),
}


class PredictionException(Exception):
    """The toolkit answers it as any other, with 400, so its code shows only in its text."""

    def __init__(self, message: object, error_code: int = 500) -> None:
        super().__init__(message)
        self.message = message
        self.error_code = error_code

    def __str__(self) -> str:
        return f"{self.message} : {self.error_code}"


class Encoder(json.JSONEncoder):
    def default(self, value: Any) -> Any:
        return formats.plain(value)


def decode(content: Any, content_type: str | None = formats.JSON) -> Any:
    try:
        return formats.decode(content, content_type)
    except Refusal as refusal:
        if content_type == formats.CSV:
            raise PredictionException(str(refusal), 400) from None
        raise


def encoder(default: str) -> Any:
    """The toolkit's encoders all take the Accept type, which matters only for an image."""
    is_image = default in formats.IMAGE_FORMATS

    def encode(content: Any, accept_type: str = default) -> str | bytes:
        return formats.encode(content, accept_type if is_image else default)

    return encode


def encode(content: Any, accept_type: str | None = formats.JSON) -> str | bytes:
    return formats.encode(content, accept_type)


def strtobool(val: str) -> bool:
    for answer, words in (True, "y yes t true on 1"), (False, "n no f false off 0"):
        if val.lower() in words.split():
            return answer
    raise ValueError(f"invalid truth value {val!r}")


def is_gpu_available() -> bool:
    return bool(need("torch", "torch", "asking for a GPU").cuda.is_available())


def infer_task(model_config_path: str, architecture_index: int = 0) -> str:
    name = json.loads(Path(model_config_path).read_bytes())["architectures"][architecture_index]
    tasks = [task for ending, task in TASKS.items() if name.endswith(ending)]
    if not tasks:
        raise ValueError(f"Task couldn't be inferenced from {name}; set HF_TASK")
    os.environ["HF_TASK"] = tasks[-1]
    return tasks[-1]


def infer_task_from_hub(
    model_id: str, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    hub = need("huggingface_hub", "huggingface_hub", "asking the Hub")
    task: str | None = hub.model_info(
        model_id, revision=revision, token=use_auth_token
    ).pipeline_tag
    if task is None:
        raise ValueError(f"Task couldn't be inferenced from {model_id}; set HF_TASK")
    os.environ["HF_TASK"] = task
    return task


def load_model_from_hub(
    model_id: str, model_dir: str, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    hub = need("huggingface_hub", "huggingface_hub", "a download")
    name = model_id.replace("/", "__") + (f".{revision}" if revision else "")
    folder = os.path.join(model_dir, name)
    others = ["tf*", "flax*", "rust*", "*onnx*", "*openvino*", "*mlmodel", "*tflite"]
    hub.snapshot_download(
        model_id, revision=revision, token=use_auth_token, local_dir=folder, ignore_patterns=others
    )
    return folder


def get_pipeline(
    order: dict[str, Any], task: str | None, device: Any, model_dir: str, **options: Any
) -> Any:
    if task is None:
        raise OSError("The task for this model is not set; set HF_TASK")
    return fallback.pipeline(order, task, device, str(model_dir), **options)


def handler_service(order: dict[str, Any]) -> type:
    class HuggingFaceHandlerService:
        """The default steps, for a script that builds on them."""

        def __init__(self) -> None:
            self.model = self.model_dir = self.context = self.manifest = None
            self.device = -1
            self.batch_size = 1
            self.initialized = False
            self.environment = sagemaker.Environment()

        def initialize(self, context: Any) -> None:
            self.context = context
            self.model_dir = context.system_properties["model_dir"]
            self.device = self.get_device()
            self.model = self.load(self.model_dir)
            self.initialized = True

        def get_device(self) -> int:
            return int(order["gpu_id"] or 0) if is_gpu_available() else -1

        def load(self, model_dir: Any, context: Any = None) -> Any:
            task = os.environ.get("HF_TASK")
            if not task and Path(model_dir, "model_index.json").is_file():
                task = "text-to-image"
            task = task or infer_task(os.path.join(model_dir, "config.json"))
            return get_pipeline(order, task, self.device, model_dir)

        def preprocess(self, input_data: Any, content_type: str, context: Any = None) -> Any:
            return decode(input_data, content_type)

        def predict(self, data: Any, model: Any, context: Any = None) -> Any:
            return fallback.predict(order, data, model)

        def postprocess(self, prediction: Any, accept: str, context: Any = None) -> Any:
            return encode(prediction, accept)

        def transform_fn(
            self, model: Any, input_data: Any, content_type: str, accept: str, context: Any = None
        ) -> Any:
            prediction = self.predict(self.preprocess(input_data, content_type), model)
            return self.postprocess(prediction, accept)

    return HuggingFaceHandlerService


def toolkit_modules(order: dict[str, Any]) -> dict[str, dict[str, object]]:
    content_types = {
        **sagemaker.CONTENT_TYPES,
        **VISION_TYPES,
        **AUDIO_TYPES,
        "VISION_TYPES": list(VISION_TYPES.values()),
        "AUDIO_TYPES": list(AUDIO_TYPES.values()),
    }
    return {
        "content_types": content_types,
        "decoder_encoder": {
            "decode": decode,
            "decode_json": decode,
            "decode_csv": partial(decode, content_type=formats.CSV),
            "decode_image": partial(decode, content_type=VISION_TYPES["X_IMAGE"]),
            "decode_audio": partial(decode, content_type=AUDIO_TYPES["X_AUDIO"]),
            "encode": encode,
            "encode_json": encoder(formats.JSON),
            "encode_csv": encoder(formats.CSV),
            "encode_image": encoder(VISION_TYPES["PNG"]),
            "_array_to_npy": encoder(formats.NPY),
            "_JSONEncoder": Encoder,
            "PredictionException": PredictionException,
        },
        "transformers_utils": {
            "get_pipeline": partial(get_pipeline, order),
            "infer_task_from_model_architecture": infer_task,
            "infer_task_from_hub": infer_task_from_hub,
            "_load_model_from_hub": load_model_from_hub,
            "_is_gpu_available": is_gpu_available,
            "_get_framework": lambda: "pytorch",
            "is_aws_neuron_available": lambda: False,
            "strtobool": strtobool,
            "ARCHITECTURES_2_TASK": TASKS,
            "TRUST_REMOTE_CODE": order["trust_remote_code"],
            **{name: os.environ.get(name) for name in ("HF_API_TOKEN", "HF_MODEL_REVISION")},
        },
        "diffusers_utils": {
            "is_diffusers_available": lambda: importlib.util.find_spec("diffusers") is not None,
            "get_diffusers_pipeline": lambda task=None, model_dir=None, device=-1, **_: (
                get_pipeline(order, task, device, model_dir)
            ),
        },
        "optimum_utils": {"is_optimum_neuron_available": lambda: False},
        "handler_service": {
            "HuggingFaceHandlerService": handler_service(order),
            "PredictionException": PredictionException,
        },
    }


MMS_MODULES: dict[str, dict[str, object]] = {
    "service": {"PredictionException": PredictionException},
    "context": {"Context": context.Context, "RequestProcessor": context.RequestProcessor},
    "metrics": {},
    "metrics.dimension": {"Dimension": context.Dimension},
    "metrics.metrics_store": {"MetricsStore": context.MetricsStore},
}


def offer(order: dict[str, Any]) -> None:
    """Makes each of the packages importable, unless it is installed or the model has it."""
    packages = {
        TOOLKIT: toolkit_modules(order),
        "sagemaker_inference": sagemaker.modules(order),
        "mms": MMS_MODULES,
    }
    for package, modules in packages.items():
        if importlib.util.find_spec(package) is None:
            add_module(package, {})
            for name, members in modules.items():
                add_module(f"{package}.{name}", members)


def add_module(name: str, members: dict[str, object]) -> None:
    module: ModuleType = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
