"""OpenVINO, CTranslate2 or transformers generating, in the benchmark's virtual environment.

Tokenizing and decoding are part of the work, as they are for a server.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from common import CACHE, Generate, Request, cached, converse, has_bfloat16, new_tokens


@dataclass(frozen=True)
class Options:
    engine: str
    precision: str
    model: str
    concurrency: int
    threads: int
    batch_size: int
    openvino_config: str
    isa: str
    requests: list[Request] = field(default_factory=list)

    def file(self, name: str) -> Path:
        """Kept beside the converted models, so that a later start needs no client of the Hub."""

        def fetch(path: Path) -> None:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(self.model, name), path)

        own = Path(self.model, name)
        return own if own.is_absolute() else cached(CACHE / "files" / own, fetch)

    def has_encoder(self) -> bool:
        return bool(json.loads(self.file("config.json").read_text()).get("is_encoder_decoder"))

    def place(self) -> Path:
        """Where the model is kept in this engine's format."""
        return CACHE / "models" / f"{self.engine}-{self.precision}" / self.model.replace("/", "--")

    def converted(self, command: list[str]) -> str:
        """The folder that `python -m COMMAND FOLDER` fills, the first time that it is needed."""
        whole = [sys.executable, "-m", *command]
        return str(cached(self.place(), lambda path: subprocess.run([*whole, path], check=True)))


def in_batches(options: Options, answer: Generate) -> Generate:
    """Give an engine with static batches its requests in order of length, to spare it padding."""
    size = min(options.batch_size, options.concurrency)

    def run(requests: list[Request]) -> list[list[int]]:
        order = sorted(range(len(requests)), key=lambda index: len(requests[index]["inputs"]))
        rows: dict[int, list[int]] = {}
        for first in range(0, len(order), size):
            batch = order[first : first + size]
            rows.update(zip(batch, answer([requests[index] for index in batch]), strict=True))
        return [rows[index] for index in range(len(requests))]

    return run


def through_generate(options: Options, model: Any) -> Generate:
    """A batch runs as long as its longest request. The excess tokens are not counted."""
    from transformers import AutoTokenizer

    has_encoder = options.has_encoder()
    side = "right" if has_encoder else "left"
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side=side)

    def answer(batch: list[Request]) -> list[list[int]]:
        inputs = tokenizer([each["inputs"] for each in batch], padding=True, return_tensors="pt")
        output = model.generate(**inputs, **max(batch, key=new_tokens)["parameters"])
        generated = output[:, 1 if has_encoder else inputs["input_ids"].shape[1] :].tolist()
        rows = [row[: new_tokens(each)] for row, each in zip(generated, batch, strict=True)]
        tokenizer.batch_decode(rows)
        return rows

    return in_batches(options, answer)


def load_transformers(options: Options) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    loader = AutoModelForSeq2SeqLM if options.has_encoder() else AutoModelForCausalLM
    model = loader.from_pretrained(options.model, dtype=getattr(torch, options.precision))
    return through_generate(options, model)


def load_ctranslate2(options: Options) -> Generate:
    # Its converters import these if they can, which would be charged to its start and its memory.
    sys.modules.update(dict.fromkeys(["torch", "transformers"], cast(Any, None)))
    import ctranslate2
    from tokenizers import Tokenizer

    command = ["ctranslate2.converters.transformers", "--model", options.model]
    folder = options.converted([*command, "--quantization", options.precision, "--output_dir"])
    tokenizer = Tokenizer.from_file(str(options.file("tokenizer.json")))
    has_encoder = options.has_encoder()
    loader = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    model = loader(folder, compute_type=options.precision, intra_threads=options.threads)
    # Its converter drops the token that BART's answers must begin with.
    forced = json.loads(options.file("config.json").read_text()).get("forced_bos_token_id")
    prefix = [] if forced is None else [tokenizer.id_to_token(forced)]

    def answer(batch: list[Request]) -> list[list[int]]:
        tokens = [tokenizer.encode(request["inputs"]).tokens for request in batch]
        left = [new_tokens(request) for request in batch]
        longest, parameters = max(left), batch[0]["parameters"]

        def is_finished(step: Any) -> bool:
            left[step.batch_id] -= 1
            return bool(left[step.batch_id] <= 0)

        search = {
            "beam_size": parameters.get("num_beams", 1),
            "no_repeat_ngram_size": parameters.get("no_repeat_ngram_size", 0),
            "callback": is_finished if len(batch) > 1 else None,
        }
        if has_encoder:
            search |= {"min_decoding_length": longest, "max_decoding_length": longest}
            results = model.translate_batch(tokens, [prefix] * len(batch), **search)
            rows = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]
        else:
            search |= {"min_length": longest, "max_length": longest}
            search |= {"include_prompt_in_result": False}
            rows = [result.sequences_ids[0] for result in model.generate_batch(tokens, **search)]
        tokenizer.decode_batch(rows)
        return rows

    return in_batches(options, answer)


def load_openvino(options: Options) -> Generate:
    has_encoder = options.has_encoder()
    task = "text2text-generation-with-past" if has_encoder else "text-generation-with-past"
    weights = options.precision.replace("float", "fp")
    command = ["optimum.commands.optimum_cli", "export", "openvino", "--model", options.model]
    folder = options.converted([*command, "--task", task, "--weight-format", weights])
    in_bfloat16 = options.precision != "float32" and has_bfloat16(options.isa)
    config = {
        "INFERENCE_NUM_THREADS": options.threads,
        "INFERENCE_PRECISION_HINT": "bf16" if in_bfloat16 else "f32",
    } | json.loads(options.openvino_config)
    if not has_encoder:
        return openvino_continuous(options, folder, config)

    import torch
    from optimum.intel import OVModelForSeq2SeqLM

    # Here torch only runs the search, and its spinning threads would take cores from OpenVINO.
    torch.set_num_threads(1)
    return through_generate(options, OVModelForSeq2SeqLM.from_pretrained(folder, ov_config=config))


def openvino_continuous(options: Options, folder: str, config: dict[str, Any]) -> Generate:
    """OpenVINO's continuous batching, which takes only decoders."""
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs = options.concurrency
    scheduler.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", config)
    tokenizer = pipeline.get_tokenizer()

    def run(requests: list[Request]) -> list[list[int]]:
        waiting = list(enumerate(requests))
        running: dict[int, Any] = {}
        rows: list[list[int]] = [[] for _ in requests]
        while waiting or running:
            while waiting and len(running) < options.concurrency:
                index, request = waiting.pop(0)
                count = new_tokens(request)
                search = genai.GenerationConfig(min_new_tokens=count, max_new_tokens=count)
                ids = tokenizer.encode(request["inputs"]).input_ids
                running[index] = pipeline.add_request(index, ids, search)
            pipeline.step()
            for index, handle in list(running.items()):
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    rows[index] = running.pop(index).read_all()[0].generated_ids
                    tokenizer.decode(rows[index])
        return rows

    return run


LOADERS = {
    "ctranslate2": load_ctranslate2,
    "openvino": load_openvino,
    "transformers": load_transformers,
}


if __name__ == "__main__":
    converse(lambda options: LOADERS[options["engine"]](Options(**options)))
