"""What the tests of handlers, the fallback and multi-model servers share."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

from conftest import ROOT, TINY_T5

FEW = {"max_new_tokens": 4}
# The fallback, on modules that stand in for torch and transformers. With no PATH, no ffmpeg.
STAND_IN = {
    "PLIMSOLL_PYTHON": sys.executable,
    "PYTHONPATH": ROOT / "tests/fixtures/fallback/stand-in",
    "PATH": "/nowhere",
}
RESNET = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}

# Loads its own model, notes each load, and misbehaves when told to.
OWN_MODEL = """
    import os, time
    from pathlib import Path

    def model_fn(model_dir):
        loads = Path(model_dir, "loads")
        with loads.open("a") as file:
            file.write(f"{os.getpid()}\\n")
        while Path(model_dir, "wait").exists():
            time.sleep(0.01)
        if Path(model_dir, "fail").exists():
            raise OSError("the weights are gone")

        def model(text, sleep=0):
            print("working on", text)
            time.sleep(sleep)
            if text == "crash":
                os.abort()
            if text == "cuda":
                raise RuntimeError("CUDA error: device-side assert triggered")
            if text == "greedy":
                raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
            if text.startswith("raise"):
                raise ValueError(text)
            return {"upper": text.upper(), "pid": os.getpid()}

        return model
"""


def model_with(folder, script=None, base=TINY_T5, name="code/inference.py"):
    """A copy of `base`, or an empty folder, with a script."""
    shutil.copytree(base, folder) if base else folder.mkdir()
    if script is not None:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(script))
    return folder


def configured(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def last_line(result):
    return result.stderr.splitlines()[-1]


def python_with_transformers(major):
    """The one that PLIMSOLL_TEST_PYTHON_4 or _5 names, or else one that is set up here."""
    if given := os.environ.get(f"PLIMSOLL_TEST_PYTHON_{major}"):
        return given
    folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / f"fallback-venv-{major}"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--requirement"]
    subprocess.run([*pip, ROOT / f"tests/fallback/requirements-{major}.txt"], check=True)
    return folder / "bin/python"
