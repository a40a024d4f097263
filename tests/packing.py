"""What the tests of loading, `pack` and `check` share: small models, and ways to damage them."""

import hashlib
import io
import json
import shutil
import struct
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from conftest import TINY_T5, plimsoll

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1\n"
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}


def copy_model(folder, model=TINY_T5):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("expected.json"))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensors(data):
    """Arrays by name. bfloat16 is given as its bits."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(data[start:][slice(*it["data_offsets"])], TYPES[it["dtype"]]).reshape(
            it["shape"]
        )
        for name, it in header.items()
    }


def take_tensors(folder):
    tensors = read_tensors((folder / WEIGHTS).read_bytes())
    (folder / WEIGHTS).unlink()
    return tensors


def safetensors(tensors):
    header, end = {}, 0
    for name, array in tensors.items():
        dtype = next(key for key, value in TYPES.items() if np.dtype(value) == array.dtype)
        header[name] = {
            "dtype": dtype,
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(it.tobytes() for it in tensors.values())


def pytorch(tensors):
    """Float32 arrays as `torch.save` writes them. One array under two names is stored once."""

    def text(value):
        return b"X" + struct.pack("<I", len(value)) + value.encode()

    def numbers(*values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    pickle, storages = b"\x80\x02}(", {}
    for name, array in tensors.items():
        key, _ = storages.setdefault(id(array), (str(len(storages)), array))
        storage = text("storage") + b"ctorch\nFloatStorage\n" + text(key) + text("cpu")
        pickle += text(name) + b"ctorch._utils\n_rebuild_tensor_v2\n(("
        pickle += storage + numbers(array.size) + b"tQ" + numbers(0)
        pickle += b"(%st(%st\x89}tR" % (
            numbers(*array.shape),
            numbers(*(n // 4 for n in array.strides)),
        )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle + b"u.")
        for key, array in storages.values():
            archive.writestr(f"model/data/{key}", array.tobytes())
        archive.writestr("model/version", "3")
    return file.getvalue()


def shard(folder, count=3, form=safetensors, name=WEIGHTS):
    """Splits a model's weights, and gives the shards' names."""
    tensors, (stem, ending) = list(take_tensors(folder).items()), name.split(".")
    shards = {
        f"{stem}-{n + 1:05}-of-{count:05}.{ending}": dict(tensors[n::count]) for n in range(count)
    }
    index = {"weight_map": {tensor: file for file, part in shards.items() for tensor in part}}
    write(folder, {file: form(part) for file, part in shards.items()})
    write(folder, {f"{name}.index.json": json.dumps(index)})
    return list(shards)


def noise(megabytes):
    """A tensor that no model asks for, to make a file large."""
    return {"spare": np.random.default_rng(0).standard_normal(megabytes << 18, dtype=np.float32)}


def tar(folder, below=".", mode="w:gz", extra=()):
    """An archive made by hand, beside `folder`. `extra` has the fields of further entries."""
    path = folder.parent / "model.tar.gz"
    with tarfile.open(path, mode, **({"compresslevel": 1} if mode == "w:gz" else {})) as archive:
        archive.add(folder, below)
        for fields in extra:
            entry = tarfile.TarInfo()
            for field, value in fields.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(bytes(entry.size)))
    return path


def contents(archive):
    with tarfile.open(archive, "r|gz") as entries:
        return {entry.name: entries.extractfile(entry).read() for entry in entries}


def answer(model, *flags, **variables):
    """A text and its probability, which any wrong weight would change."""
    parameters = json.dumps({"max_new_tokens": 8, "confidence": True})
    flags = ["--json", "--threads", 1, "--parameters", parameters, *flags]
    result = plimsoll("run", "abc def", "--model", model, *flags, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def failure(result, code=1):
    assert result.returncode == code, result.stdout + result.stderr
    return result.stderr.splitlines()[-1]


def pack(model, output, *flags, **variables):
    return plimsoll("pack", "--model", model, "--output", output, *flags, **variables)


def packed(model, output, *flags, **variables):
    result = pack(model, output, "--force", *flags, **variables)
    assert (result.returncode, result.stdout) == (0, f"{output}\n"), result.stderr
    return output


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@contextmanager
def hub(folder, lists=True, on_get=lambda name, body: body):
    """A Hub that holds `folder` as any model. `on_get` may shorten what is sent."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            name = self.path.split("/", 5)[-1]
            if self.path.startswith("/api/") and lists:
                files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
                body = json.dumps({"siblings": [{"rfilename": str(it)} for it in files]}).encode()
            elif "/resolve/" in self.path and (folder / name).is_file():
                body = (folder / name).read_bytes()
            else:
                return self.send_error(404)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.send_response(206 if start else 200)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
            self.send_header("Content-Length", len(body) - start)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(on_get(name, body[start:]))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # A reader of headers hangs up early.
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            cache = folder.parent / "hub"
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": cache}
        finally:
            server.shutdown()
