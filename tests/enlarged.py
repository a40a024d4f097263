"""Checkpoints that compute what a tiny one does at many times the cost, by adding zero weights.

The tiny one is then a cheap draft model that is always right.
"""

import json
import re
import shutil


def enlarged(model, folder, settings, change):
    """`change` gives the names, shapes and bytes that take the place of each tensor."""
    shutil.copytree(model, folder)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    stored = (model / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    tensors = json.loads(stored[8:start])
    tensors.pop("__metadata__", None)
    header, body = {}, bytearray()
    for old, tensor in tensors.items():
        first, last = (start + offset for offset in tensor["data_offsets"])
        for name, shape, data in change(old, tensor["shape"], stored[first:last]):
            offsets = [len(body), len(body) + len(data)]
            header[name] = tensor | {"shape": shape, "data_offsets": offsets}
            body += data
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
    return folder


def widened(model, folder, width=1 << 15):
    """With wider feed-forward layers, which a CPU takes long to read."""

    def change(name, shape, data):
        if re.search(r"\.(wi|gate_proj|up_proj)\.weight", name):
            return [(name, [width, shape[1]], data.ljust(len(data) // shape[0] * width, b"\0"))]
        if re.search(r"\.(wo|down_proj)\.weight", name):
            size = len(data) // shape[0]
            rows = (data[at : at + size] for at in range(0, len(data), size))
            padded = b"".join(row.ljust(size // shape[1] * width, b"\0") for row in rows)
            return [(name, [shape[0], width], padded)]
        return [(name, shape, data)]

    return enlarged(model, folder, {"d_ff" if is_t5(model) else "intermediate_size": width}, change)


def deepened(model, folder, layers):
    """With more than its two layers in the decoder, which a GPU takes long to launch."""

    def change(name, shape, data):
        found = re.fullmatch(r"(model\.layers|decoder\.block)\.1\.(.*)", name)
        names = [f"{found[1]}.{layer}.{found[2]}" for layer in range(2, layers)] if found else []
        return [(name, shape, data), *((new, shape, bytes(len(data))) for new in names)]

    key = "num_decoder_layers" if is_t5(model) else "num_hidden_layers"
    return enlarged(model, folder, {key: layers}, change)


def is_t5(model):
    return json.loads((model / "config.json").read_text())["model_type"] == "t5"
