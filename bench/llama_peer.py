"""llama.cpp with continuous batching, through its C API, in the benchmark's virtual environment."""

import ctypes
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import llama_build
import numpy as np
from common import Generate, Request, cached, converse, new_tokens, remembered
from peers import Options
from tokenizers import Tokenizer

OUT_TYPES = {"int8": "q8_0", "bfloat16": "bf16", "float32": "f32"}
# The most tokens in a call, as its server has it.
CALL_TOKENS = 2048


def library(isa: str) -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_build.native())
    sys.path.insert(0, str(llama_build.bindings()))
    if isa:
        # It has the name of the native build's, so the loader does not look for that one.
        ctypes.CDLL(str(llama_build.kernels(isa)), ctypes.RTLD_GLOBAL)
    import llama_cpp

    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode()
    if isa and ("VNNI" in features or "BF16" in features):
        sys.exit(f"llama.cpp is not held to {isa}: {features}")
    return llama_cpp


def weights(options: Options) -> Path:
    def convert(path: Path) -> None:
        from huggingface_hub import snapshot_download

        if options.precision not in OUT_TYPES:
            sys.exit(f"llama.cpp's converter does not write {options.precision}")
        folder = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "model.*"])
        command = [sys.executable, str(llama_build.source() / "convert_hf_to_gguf.py"), folder]
        wanted = [f"--outtype={OUT_TYPES[options.precision]}", f"--outfile={path}"]
        subprocess.run([*command, *wanted], check=True)

    # A random model comes with its own.
    own = Path(options.model, f"{options.precision}.gguf")
    return own if own.is_absolute() else cached(options.place() / "model.gguf", convert)


@dataclass
class Sequence:
    slot: int
    # The tokens that the model has yet to read, and the position of the first.
    unread: list[int]
    wanted: int
    position: int = 0
    generated: list[int] = field(default_factory=list)


class Server:
    """A context, with a slot for each request that may run at once."""

    def __init__(self, api: Any, model: Any, options: Options, flash: bool, unified: bool) -> None:
        self.api, self.slots, self.unified = api, options.concurrency, unified
        self.tokenizer = Tokenizer.from_file(str(options.file("tokenizer.json")))
        config = json.loads(options.file("config.json").read_text())
        self.vocabulary, self.end = config["vocab_size"], config["eos_token_id"]
        longest = max(len(self.encode(each)) + new_tokens(each) for each in options.requests)
        wanted = api.llama_context_default_params()
        wanted.n_ctx, wanted.n_seq_max = longest * self.slots, self.slots
        wanted.n_batch, wanted.kv_unified, wanted.flash_attn_type = CALL_TOKENS, unified, flash
        wanted.n_threads = wanted.n_threads_batch = options.threads
        self.context = api.llama_init_from_model(model, wanted)
        self.call_tokens = api.llama_n_batch(self.context)
        self.batch = api.llama_batch_init(self.call_tokens, 0, 1)

    def encode(self, request: Request) -> list[int]:
        return list(self.tokenizer.encode(request["inputs"]).ids)

    def call(self, sequences: list[Sequence]) -> None:
        """Read as many of their tokens as fit, and choose the next for those that are all read."""
        batch, count, picking = self.batch, 0, []
        for each in sequences:
            room = self.call_tokens - count
            read, each.unread = each.unread[:room], each.unread[room:]
            for token in read:
                batch.token[count], batch.pos[count] = token, each.position
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, each.slot
                batch.logits[count] = False
                each.position, count = each.position + 1, count + 1
            if not each.unread:
                batch.logits[count - 1] = True
                picking.append((each, count - 1))
        batch.n_tokens = count
        if status := self.api.llama_decode(self.context, batch):
            sys.exit(f"llama_decode gave {status}")
        for each, row in picking:
            address = self.api.llama_get_logits_ith(self.context, row)
            logits = np.ctypeslib.as_array(address, (self.vocabulary,))
            logits[self.end] = -np.inf
            each.unread = [int(logits.argmax())]
            each.generated += each.unread

    def step(self, running: list[Sequence]) -> None:
        if self.unified:
            self.call(sorted(running, key=lambda each: not each.generated))
        # With a cache for each slot, it cuts a call into pieces that have as many tokens for each
        # of a run of slots. Calls that are of that form already keep their matrices large.
        elif prompts := [each for each in running if not each.generated]:
            for _, alike in groupby(prompts, key=lambda each: len(each.unread)):
                self.call(list(alike))
        else:
            self.call(running)

    def generate(self, requests: list[Request]) -> list[list[int]]:
        waiting, rows = iter(requests), []
        running: dict[int, Sequence] = {}
        while True:
            free = [slot for slot in range(self.slots) if slot not in running]
            for slot, request in zip(free, waiting, strict=False):
                running[slot] = Sequence(slot, self.encode(request), new_tokens(request))
                rows.append(running[slot].generated)
            if not running:
                return rows
            self.step([running[slot] for slot in sorted(running)])
            for each in [it for it in running.values() if len(it.generated) == it.wanted]:
                self.tokenizer.decode(running.pop(each.slot).generated)
                memory = self.api.llama_get_memory(self.context)
                self.api.llama_memory_seq_rm(memory, each.slot, -1, -1)


def load_model(api: Any, path: Path) -> Any:
    wanted = api.llama_model_default_params()
    # Mapped weights can be dropped from memory while it waits for its turn.
    wanted.load_mode = api.LLAMA_LOAD_MODE_NONE
    model = api.llama_model_load_from_file(bytes(path), wanted)
    return model or sys.exit(f"llama.cpp could not load {path}")


def best_settings(api: Any, options: Options) -> dict[str, bool]:
    shallow = weights(options).with_name("trial.gguf")
    model = load_model(api, shallow if shallow.exists() else weights(options))

    def seconds(choice: dict[str, bool]) -> float:
        server = Server(api, model, options, **choice)
        began = time.perf_counter()
        server.generate(options.requests[: options.concurrency])
        took = time.perf_counter() - began
        api.llama_free(server.context)
        return took

    caches = [False, True] if options.concurrency > 1 else [False]
    choices = [{"flash": it, "unified": one} for it in (True, False) for one in caches]
    best = min(choices, key=seconds)
    api.llama_model_free(model)
    return best


def load(options: Options) -> Generate:
    api, question = library(options.isa), [llama_build.VERSION, vars(options)]
    settings = remembered("llama.cpp", question, lambda: best_settings(api, options))
    return Server(api, load_model(api, weights(options)), options, **settings).generate


if __name__ == "__main__":
    converse(lambda options: load(Options(**options)))
