"""The built-in handler: a transformers pipeline, for what the engine does not run."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from . import adapter, tensors, versions
from .errors import Refusal
from .formats import need
from .media import Guarded, medium_of
from .seq2seq import Seq2Seq, is_seq2seq


def load(order: dict[str, Any], task: str) -> Any:
    transformers = versions.need_transformers(order)
    with only_tensors_unpickled(order), tensors.none_lost(transformers), ExitStack() as stack:
        if order["adapter"]:
            stack.enter_context(adapter.applied(transformers, order))
            order = stack.enter_context(adapter.linked(order))
        model = build(transformers, order, task)
    ban_custom_generate()
    return model


def build(transformers: Any, order: dict[str, Any], task: str) -> Any:
    gpu, torch = order["gpu_id"], sys.modules["torch"]
    device = f"cuda:{gpu}" if gpu is not None and torch.cuda.is_available() else "cpu"
    trust = {"trust_remote_code": order["trust_remote_code"]}
    if task == "text-to-image":
        return pipeline(order, task, device, order["model_dir"])
    if task.startswith("sentence-"):
        options = precision(transformers, order)
        return Sentences(task, order["model_dir"], device=device, model_kwargs=options, **trust)
    folder = order["transformer_dir"]
    if task == "conversational":
        has_encoder = transformers.AutoConfig.from_pretrained(folder, **trust).is_encoder_decoder
        task = "text2text-generation" if has_encoder else "text-generation"
        return Conversation(pipeline(order, task, device, folder))
    if medium_of(task) == "audio" and not shutil.which("ffmpeg"):
        print("ffmpeg is not on PATH, so the only audio that can be read is 16-bit WAV")
    return Guarded.of(pipeline(order, task, device, folder), order)


def pipeline(order: dict[str, Any], task: str, device: Any, folder: str, **chosen: Any) -> Any:
    """Also what a script gets from the toolkit's `get_pipeline`, whose `device` is a number."""
    transformers = versions.need_transformers(order)
    order = order | {"transformer_dir": folder}
    if isinstance(device, int):
        device = f"cuda:{device}" if device >= 0 else "cpu"
    trust = {"trust_remote_code": order["trust_remote_code"]}
    if task == "text-to-image":
        diffusers = need("diffusers", "diffusers", task)
        options = torch_dtype(order) | (trust if order["trust_remote_code"] else {}) | chosen
        painter = diffusers.AutoPipelineForText2Image.from_pretrained(folder, **options).to(device)
        return lambda prompt, **parameters: painter(prompt, **parameters).images[0]
    is_version_5 = versions.major(transformers) >= 5
    has_precision = chosen.keys() & {"dtype", "torch_dtype"}
    options = trust | ({} if has_precision else precision(transformers, order)) | chosen
    if is_version_5 and is_seq2seq(task):
        made: Any = Seq2Seq(transformers, task, folder, device, **options)
    else:
        made = transformers.pipeline(task=task, model=folder, device=device, **options)
    if is_version_5 and order["saved_by"]["transformers"] == 4:
        stand_in_for_4(transformers, made, config_of(order))
    return made


def torch_dtype(order: dict[str, Any]) -> dict[str, Any]:
    return {"torch_dtype": getattr(sys.modules["torch"], order["dtype"])} if order["dtype"] else {}


def precision(transformers: Any, order: dict[str, Any]) -> dict[str, Any]:
    if versions.major(transformers) < 5:
        return torch_dtype(order)
    # Unlike 4, it would take the checkpoint's precision. A quantizer has a choice of its own.
    usual = "auto" if config_of(order).get("quantization_config") else "float32"
    return {"dtype": order["dtype"] or usual}


def predict(order: dict[str, Any], data: Any, model: Any) -> Any:
    """The default `predict_fn`."""
    if not isinstance(data, dict):
        raise Refusal('the body must be a JSON object. Send {"inputs": …, "parameters": {…}}.')
    parameters = data.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise Refusal("`parameters` must be an object")
    return Guarded.of(model, order)(data.pop("inputs", data), **parameters)


def config_of(order: dict[str, Any]) -> Any:
    file = Path(order["transformer_dir"], "config.json")
    return json.loads(file.read_bytes()) if file.is_file() else {}


def stand_in_for_4(transformers: Any, pipeline: Any, config: dict[str, Any]) -> None:
    """Version 5 reads what 4 saved. Where it is known to answer otherwise, it must not."""
    print(f"the model was saved by transformers 4, and {transformers.__version__} serves it")
    # Its pipelines sample, and choose a length, where the model's own settings are silent.
    defaults = getattr(pipeline, "_generation_defaults", {})
    for name in defaults.keys() - {"pad_token_id"}:
        del defaults[name]
    model: Any = getattr(pipeline, "model", None)
    head = model and model.get_output_embeddings()
    is_tied = head and getattr(model.config, "tie_word_embeddings", False)
    if is_tied and config.get("tie_word_embeddings", True):
        embeddings = model.get_input_embeddings().weight
        if head.weight.shape == embeddings.shape and not head.weight.equal(embeddings):
            problem = "uses the stored head where 4 ties it to the embeddings"
            raise versions.mismatch(transformers, 4, "transformers", problem)


@contextmanager
def only_tensors_unpickled(order: dict[str, Any]) -> Iterator[None]:
    """Makes every `torch.load` refuse a pickle's code, whatever a library or a config asks."""
    name = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
    is_chosen = name in os.environ or "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" in os.environ
    if order["trust_remote_code"] or is_chosen:
        yield
        return
    os.environ[name] = "1"
    try:
        yield
    finally:
        del os.environ[name]


def ban_custom_generate() -> None:
    """A request's parameters reach `generate`, which would fetch and run any code that they name.

    A trusted model's own function is in place once the model is loaded.
    """

    def refuse(*_: object, **__: object) -> NoReturn:
        raise Refusal("`custom_generate` and the decoding modes built on it would run remote code")

    if generation := sys.modules.get("transformers.generation.utils"):
        generation.GenerationMixin.load_custom_generate = refuse


def seed(number: int) -> None:
    """Makes a record's samples depend on nothing but its seed."""
    set_seed = getattr(sys.modules.get("transformers"), "set_seed", None)
    if set_seed:
        set_seed(number % 2**32)


class Conversation:
    """The toolkit's `conversational`, for which transformers no longer has a pipeline."""

    task = "conversational"

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline

    def __call__(self, inputs: Any, **parameters: Any) -> dict[str, Any]:
        if not isinstance(inputs, dict) or not isinstance(inputs.get("text"), str):
            raise Refusal("`inputs` must be {text, past_user_inputs, generated_responses}")
        asked = [*(inputs.get("past_user_inputs") or ()), inputs["text"]]
        answered = list(inputs.get("generated_responses") or ())
        if len(asked) != len(answered) + 1:
            raise Refusal("`past_user_inputs` and `generated_responses` must be equally long")
        texts = [text for index, one in enumerate(asked) for text in (one, *answered[index:][:1])]
        tokenizer = self.pipeline.tokenizer
        if tokenizer.chat_template:
            roles = ("user", "assistant")
            chat = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        else:
            prompt = "".join(text + (tokenizer.eos_token or "\n") for text in texts)
        for name in ("min_length_for_response", "minimum_tokens"):
            parameters.pop(name, None)
        if self.pipeline.task == "text-generation":
            parameters["return_full_text"] = False
        reply = self.pipeline(prompt, **parameters)[0]["generated_text"]
        history = {"past_user_inputs": asked, "generated_responses": [*answered, reply]}
        return {"generated_text": reply, "conversation": history}


class Sentences:
    """Embeddings, similarity and ranking, in the shapes of Inference Endpoints."""

    def __init__(self, task: str, folder: str, **options: Any) -> None:
        library = need("sentence_transformers", "sentence-transformers", task)
        kind = library.CrossEncoder if task == "sentence-ranking" else library.SentenceTransformer
        self.task, self.cosine = task, library.util.cos_sim
        self.model = kind(folder, **options)

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        if self.task == "sentence-embeddings":
            return {"embeddings": self.model.encode(inputs, **parameters)}
        if self.task == "sentence-similarity":
            source, others = (
                self.model.encode(inputs[k], **parameters) for k in ("source_sentence", "sentences")
            )
            return {"similarities": self.cosine(source, others)[0]}
        predict = partial(self.model.predict, **parameters)
        if not isinstance(inputs, dict):
            return {"scores": predict(inputs)}
        if "sentences" in inputs:
            return {"scores": predict(inputs["sentences"])}
        scores = predict([(inputs["query"], text) for text in inputs["texts"]])
        ranks = [{"index": index, "score": score} for index, score in enumerate(scores)]
        for rank in ranks if inputs.get("return_documents") else ():
            rank["text"] = inputs["texts"][rank["index"]]
        return sorted(ranks, key=lambda rank: -rank["score"])
