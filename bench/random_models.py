"""Llamas of real sizes with random weights, as a checkpoint and as GGUF.

Both are written already quantized, from one tile of random levels, so making them costs little more
than the disk does. The checkpoints are compressed-tensors, which Plimsoll holds as its int8 or
int4. Writing them needs the benchmark's virtual environment.
"""

import json
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from common import CACHE, cached

HEAD_WIDTH, POSITIONS, THETA, EPSILON = 128, 8192, 500_000.0, 1e-5
SPREAD, TILE = 0.02, 1 << 22
# The inputs that share a scale in Plimsoll's int4.
GROUP = 64
# llama.cpp tries its settings on a model of this depth, where a long prompt takes only seconds.
TRIAL_LAYERS = 2


@dataclass(frozen=True)
class Llama:
    name: str
    bits: int
    layers: int
    width: int
    feed_forward: int
    cached_heads: int
    vocabulary: int
    is_tied: bool

    @property
    def folder(self) -> Path:
        return CACHE / "random" / self.name

    @property
    def precision(self) -> str:
        return f"int{self.bits}"

    def linears(self) -> Iterator[tuple[str, str, int, int]]:
        """Of one layer: the name in a checkpoint and in GGUF, the outputs and the inputs."""
        for part in "qkv":
            outputs = self.width if part == "q" else self.cached_heads * HEAD_WIDTH
            yield f"self_attn.{part}_proj", f"attn_{part}", outputs, self.width
        yield "self_attn.o_proj", "attn_output", self.width, self.width
        for part in ("gate", "up"):
            yield f"mlp.{part}_proj", f"ffn_{part}", self.feed_forward, self.width
        yield "mlp.down_proj", "ffn_down", self.width, self.feed_forward


# The shapes of Llama-3.2-3B and of Mistral-7B.
MODELS = {
    "3b": Llama("3b", 8, 28, 3072, 8192, 8, 128256, is_tied=True),
    "7b": Llama("7b", 4, 32, 4096, 14336, 8, 32768, is_tied=False),
}


def word(token: int) -> str:
    return f"t{token}"


def normal() -> Any:
    import numpy as np

    return np.random.default_rng(0).standard_normal(TILE, np.float32)


def write_tiled(file: BinaryIO, tile: bytes, size: int) -> None:
    tile *= max(1, TILE // len(tile))
    for first in range(0, size, len(tile)):
        file.write(tile[: size - first])


def write_settings(model: Llama, folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    weights = {"num_bits": model.bits, "type": "int", "symmetric": True, "strategy": "channel"}
    if model.bits == 4:
        weights |= {"strategy": "group", "group_size": GROUP}
    quantization = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized" if model.bits == 4 else "int-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": model.width,
        "intermediate_size": model.feed_forward,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.width // HEAD_WIDTH,
        "num_key_value_heads": model.cached_heads,
        "vocab_size": model.vocabulary,
        "tie_word_embeddings": model.is_tied,
        "max_position_embeddings": POSITIONS,
        "rope_theta": THETA,
        "rms_norm_eps": EPSILON,
        "eos_token_id": 0,
        "torch_dtype": "float16",
        "quantization_config": quantization,
    }
    (folder / "config.json").write_text(json.dumps(config))
    # Llama's own class would add special tokens that these models lack.
    plain = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(plain))
    words = {word(token): token for token in range(model.vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(words, word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_checkpoint(model: Llama, path: Path) -> None:
    import numpy as np

    middle = 1 << (model.bits - 1)
    levels = (normal() * middle / 3).round().clip(1 - middle, middle - 1).astype(np.int8)
    if model.bits == 4:
        nibbles = (levels + middle).astype(np.uint8)
        levels = nibbles[::2] | nibbles[1::2] << 4
    levels = levels.tobytes()
    scale, one = np.float16(3 * SPREAD / middle).tobytes(), np.float16(1).tobytes()
    table = "F16", (model.vocabulary, model.width), (SPREAD * normal()).astype(np.float16).tobytes()
    norm = "F16", (model.width,), one
    tensors: dict[str, tuple[str, tuple[int, ...], bytes]] = {"model.norm.weight": norm}
    for name in ["model.embed_tokens", *([] if model.is_tied else ["lm_head"])]:
        tensors[f"{name}.weight"] = table
    for layer in (f"model.layers.{index}" for index in range(model.layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{name}.weight"] = norm
        for name, _, outputs, inputs in model.linears():
            if model.bits == 4:
                tensors[f"{layer}.{name}.weight_packed"] = "I32", (outputs, inputs // 8), levels
            else:
                tensors[f"{layer}.{name}.weight"] = "I8", (outputs, inputs), levels
            groups = inputs // GROUP if model.bits == 4 else 1
            tensors[f"{layer}.{name}.weight_scale"] = "F16", (outputs, groups), scale
    header, sizes, end = {}, {}, 0
    for name, (dtype, shape, _) in tensors.items():
        sizes[name] = prod(shape) * int(dtype[1:]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + sizes[name]]}
        end += sizes[name]
    with path.open("wb") as file:
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        for name, (_, _, tile) in tensors.items():
            write_tiled(file, tile, sizes[name])


def write_gguf(model: Llama, path: Path) -> None:
    """With the types that llama.cpp's quantizer gives: under Q4_0, the head is Q6_K."""
    import llama_build
    import numpy as np

    sys.path.insert(0, str(llama_build.source() / "gguf-py"))
    import gguf

    types = gguf.GGMLQuantizationType
    body = types.Q8_0 if model.bits == 8 else types.Q4_0
    tiles = {body: gguf.quants.quantize(SPREAD * normal(), body), types.F32: np.ones(1, np.float32)}
    # The package cannot quantize to Q6_K, whose blocks are any bytes followed by a scale.
    blocks = np.random.default_rng(0).integers(0, 256, (TILE // 256, 210), np.uint8)
    blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    tiles[types.Q6_K] = blocks

    table, norm = (model.vocabulary, model.width), (types.F32, (model.width,))
    tensors: dict[str, tuple[Any, tuple[int, ...]]] = {"token_embd": (body, table)}
    tensors["output_norm"] = norm
    if not model.is_tied:
        tensors["output"] = types.Q6_K if model.bits == 4 else body, table
    for index in range(model.layers):
        tensors |= {f"blk.{index}.{name}_norm": norm for name in ("attn", "ffn")}
        for _, name, outputs, inputs in model.linears():
            tensors[f"blk.{index}.{name}"] = body, (outputs, inputs)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.width // HEAD_WIDTH)
    writer.add_head_count_kv(model.cached_heads)
    writer.add_context_length(POSITIONS)
    writer.add_rope_freq_base(THETA)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("none")
    shapes = {name: gguf.quant_shape_to_byte_shape(it[1], it[0]) for name, it in tensors.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(f"{name}.weight", shape, np.uint8, prod(shape), tensors[name][0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        writer.write_tensor_data(np.resize(tiles[tensors[name][0]].view(np.uint8), shape))
    writer.close()


def write(model: Llama, folder: Path) -> None:
    folder.mkdir()
    write_settings(model, folder)
    write_checkpoint(model, folder / "model.safetensors")
    write_gguf(model, folder / f"{model.precision}.gguf")
    write_gguf(replace(model, layers=TRIAL_LAYERS), folder / "trial.gguf")


if __name__ == "__main__":
    chosen = MODELS[sys.argv[1]]
    cached(chosen.folder, lambda folder: write(chosen, folder))
