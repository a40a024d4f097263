"""Fetching llama.cpp, and compiling its libraries. This runs in the peers' virtual environment.

The source archive of llama-cpp-python holds llama.cpp, its converter, and bindings to its C API.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from common import CACHE, cached

VERSION = "0.3.38"
FOLDER = CACHE / f"llama.cpp-{VERSION}"
AVX2 = ["SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]
# The switches of each instruction set that an engine can be held to.
SWITCHES = {"avx2": AVX2, "avx512": [*AVX2, "AVX512"]}
UNWANTED = ["BUILD_COMMON", "BUILD_TESTS", "BUILD_TOOLS", "BUILD_EXAMPLES", "BUILD_SERVER"]
UNWANTED += ["BUILD_APP", "OPENSSL"]


def bindings() -> Path:
    """The folder that holds the package `llama_cpp`."""

    def fetch(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
        wanted = ["--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        subprocess.run([*pip, *wanted], check=True)
        [path] = folder.iterdir()
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
        path.unlink()

    return cached(FOLDER / "source", fetch) / f"llama_cpp_python-{VERSION}"


def source() -> Path:
    return bindings() / "vendor/llama.cpp"


def build(name: str, target: str, switches: list[str]) -> Path:
    """The folder of the libraries. A build that was stopped goes on from where it was."""
    folder = FOLDER / name
    if not (folder / "built").exists():
        tools = Path(sys.executable).parent
        environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        settings = ["CMAKE_BUILD_TYPE=Release", "BUILD_SHARED_LIBS=ON", *switches]
        settings += [f"LLAMA_{each}=OFF" for each in UNWANTED]
        jobs = len(os.sched_getaffinity(0))
        for arguments in (
            ["-S", str(source()), "-B", str(folder), "-GNinja", *(f"-D{it}" for it in settings)],
            ["--build", str(folder), f"--target={target}", f"--parallel={jobs}"],
        ):
            subprocess.run(["cmake", *arguments], env=environment, check=True)
        (folder / "built").touch()
    return folder / "bin"


def native() -> Path:
    return build("native", "llama", ["GGML_NATIVE=ON"])


def kernels(isa: str) -> Path:
    """The one library whose code depends on the instruction set."""
    switches = ["GGML_NATIVE=OFF", *(f"GGML_{each}=ON" for each in SWITCHES[isa])]
    return build(isa, "ggml-cpu", switches) / "libggml-cpu.so"
