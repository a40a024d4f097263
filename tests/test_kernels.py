"""What NVIDIA's compiler makes of the kernels. docs/kernels.md lists these checks and limits."""

import ctypes
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import sass
from conftest import ROOT, environment, plimsoll

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is only for Linux")

PACKAGES = Path(sysconfig.get_path("platlib"))
# Each NVRTC's folder in its wheel, and its library.
NVRTC = {
    "11.8": ("nvidia/cuda_nvrtc/lib", "libnvrtc.so.11.2"),
    "12.8": ("nvidia/cuda_nvrtc/lib", "libnvrtc.so.12"),
    "13.0": ("nvidia/cu13/lib", "libnvrtc.so.13"),
}
# Every kernel with the oldest compiler for the oldest GPU, and with the newest for the newest.
QUICK = {
    "11.8": (
        "sm_75",
        """rows pick exchange matrix-int4 matrix-float16 attention-float16-128 lora-float16
        recurrent experts-mxfp4""",
    ),
    "13.0": (
        "sm_90",
        """rows pick exchange matrix-int8 matrix-bfloat16 attention-bfloat16-128
        recurrent experts-bfloat16 attention-fp8_e4m3-128""",
    ),
}
# The most registers and bytes of local memory for a thread, with weights of up to 16 bits and heads
# of up to 128. With 168 registers a multiprocessor holds three blocks of 128 threads.
LIMITS = {
    "product_of_8": (168, 0),
    "product_of_32": (128, 0),
    "product_of_64": (255, 320),
    "product_of_128": (255, 896),
    "attend": (255, 128),
    "attend_disentangled": (128, 0),
    "merge_chunks": (128, 0),
    "pick": (64, 128),
    "shrink": (168, 0),
    "routed_of_8": (168, 0),
    "routed_of_64": (255, 320),
    "delta_rule": (128, 0),
}
# With 8 bits and a scale for each group, a multiprocessor holds only two blocks of `product_of_8`.
GROUPED_LIMITS = LIMITS | {"product_of_8": (184, 0), "routed_of_8": (184, 0)}
OTHERS = (64, 0)
# The fewest loads that a thread must have in flight together.
BURSTS = {"stage": 16, "normalize": 16, "add_parts": 16, "merge_chunks": 16, "pick": 8}


def compile_kernels(packages, version, folder, *flags):
    """Runs `selftest --compile` where this version is the only NVRTC. Gives the cubins."""
    libraries, name = NVRTC[version]
    for library in [name, f"libnvrtc-builtins.so.{version}"]:
        (folder / library).symlink_to(packages / libraries / library)
    result = plimsoll("selftest", "--compile", "--keep", folder, *flags, LD_LIBRARY_PATH=folder)
    assert result.returncode == 0, result.stderr
    assert f"NVRTC {version} compiled" in result.stdout
    return sorted(folder.glob("*.cubin"))


def faults_of(cubin):
    """Where a module's machine code falls short."""
    has_async_copy = not cubin.stem.startswith("sm_75")
    is_tuned = not re.search(r"float32|-256", cubin.stem)
    limits = GROUPED_LIMITS if re.search(r"(fp8|int8-groups)$", cubin.stem) else LIMITS
    least_in_flight = 4096 if re.search(r"int4|nf4|fp4", cubin.stem) else 8192
    for name, kernel in sass.disassemble(PACKAGES / "nvidia/cu13/bin/nvdisasm", cubin).items():
        # The driver sets 1 KiB aside for each thread. More would be memory that no plan has.
        registers, stack_bytes = limits.get(name, OTHERS) if is_tuned else (255, 1024)
        if kernel.registers > registers or kernel.stack_bytes > stack_bytes:
            yield f"{name} takes {kernel.registers} registers and {kernel.stack_bytes} bytes"
        if name == "stage" and any(it.is_a("FCHK") for it in kernel.code):
            yield f"{name} divides"
        if not is_tuned:
            continue
        if name in BURSTS and (longest := max(map(len, kernel.bursts()))) < BURSTS[name]:
            yield f"{name} has {longest} loads in flight"
        if name == "product_of_8":
            # Weights are what is loaded past the L1 cache.
            bursts = {
                32 * sum(it.bytes for it in run if ".NA" in it.text) for run in kernel.bursts()
            }
            if not bursts - {0} or min(bursts - {0}) < least_in_flight:
                yield f"{name} has {bursts} bytes of weights in flight"
        elif name.startswith("product_of") or name == "attend":
            loop = kernel.main_loop()
            if name != "attend" and any(it.is_a("LDL", "STL") for it in loop):
                yield f"{name} spills in its main loop"
            # A wait for none would leave no copy in flight.
            waits = [it for it in loop if re.match(r"DEPBAR.LE SB0, 0x[1-9]", it.text)]
            if has_async_copy and not (waits and any(it.is_a("LDGSTS") for it in loop)):
                yield f"{name} has no copies in flight while it multiplies"


def assert_sound(cubins):
    assert [f"{cubin.stem}: {fault}" for cubin in cubins for fault in faults_of(cubin)] == []


@pytest.mark.parametrize("version", QUICK)
def test_every_kernel_compiles_within_its_limits_and_loads_before_it_waits(tmp_path, version):
    architecture, modules = QUICK[version]
    targets = [f"{architecture}-{module}" for module in modules.split()]
    cubins = compile_kernels(PACKAGES, version, tmp_path, "--only", ",".join(targets))
    assert [cubin.stem for cubin in cubins] == sorted(targets)
    assert_sound(cubins)


def test_an_unknown_target_is_refused_with_the_known_ones():
    result = plimsoll("selftest", "--compile", "--only", "sm_75-matrix-bfloat16")
    assert result.returncode == 2
    assert "`sm_75-matrix-bfloat16`, which is not one of sm_75-rows, " in result.stderr


@pytest.fixture(scope="module")
def tools():
    folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "kernel-tools"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"]
    subprocess.run([*pip, folder, "--requirement", ROOT / "tests/kernel-tools.txt"], check=True)
    return folder


@pytest.mark.full
@pytest.mark.parametrize("version", NVRTC)
def test_the_same_for_every_compiler_architecture_and_format(tools, tmp_path, version):
    cubins = compile_kernels(tools if version == "12.8" else PACKAGES, version, tmp_path)
    assert {cubin.stem[:5] for cubin in cubins} == {"sm_75", "sm_80", "sm_86", "sm_89", "sm_90"}
    assert_sound(cubins)


def to_ptx(source, architecture):
    """As `Nvrtc::compile` does with NVRTC 13, but stopping at PTX."""
    libraries, name = NVRTC["13.0"]
    ctypes.CDLL(PACKAGES / libraries / "libnvrtc-builtins.so.13.0")
    nvrtc = ctypes.CDLL(PACKAGES / libraries / name)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    options = f"-arch={architecture} --std=c++17 --fmad=false -default-device".encode().split()
    assert nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*options)) == 0
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    ptx = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.value.decode()


def fields(source, record, prefix=""):
    """The name and type of each number and pointer in a record. None aligns to 8 bytes."""
    yield None
    for kind, name in re.findall(
        r"(\S+) (\w+);", re.search(rf"struct {record} {{(.*?)}}", source)[1]
    ):
        if kind.startswith("Ptr"):
            yield from [None, (prefix + name, "pointer"), ("", "u64")]
        elif kind[0].isupper():
            inner = list(fields(source, kind, f"{prefix}{name}."))
            # A record of 32-bit numbers alone needs no padding.
            is_narrow = all(it[1].endswith("32") for it in inner if it)
            yield from filter(None, inner) if is_narrow else inner
        else:
            yield prefix + name, kind
    yield None


def describe(source, record, given):
    """A record for SentryWard. A pointer is `...` for a buffer, a table's words, or null."""
    declarations, arguments, tables, offset = [], [], [], 0
    for field in fields(source, record):
        if field is None:
            offset += -offset % 8
            continue
        name, kind = field
        place, value = {"parameter": 0, "offset": offset}, given.get(name)
        offset += 4 if kind.endswith("32") else 8
        if kind != "pointer":
            arguments.append(place | {"type": kind, "value": value or 0})
        elif value is None:
            arguments.append(place | {"type": kind, "value": None})
        else:
            declarations.append(place | {"type": kind, "space": "global", "object": name})
            if value is not ...:
                tables.append(place | {"element_type": "u32", "shapes": value})
    return {"declarations": declarations, "arguments": arguments, "shape_arrays": tables}


def product(rows, **others):
    """Two parts of four blocks, so that the stages are used again."""
    matrix = {"weights": ..., "scales": ..., "outputs": 32, "tiles": 2, "blocks": 8, "parts": 2}
    record = {f"matrix.{name}": value for name, value in matrix.items()}
    return record | {"staged.rows": ..., "staged.blocks": 8, "output": ..., "rows": rows} | others


def attention(chunks):
    """A row at position 299, with a block for each of its two chunks or one for both."""
    return {
        "paging.rows": [[0, 299, 0, 0, 0, 300, len(chunks) - 1, *[0] * 8]],
        "paging.pages": [list(range(19))],
        "paging.layer": ...,
        "paging.page_bytes": 8192,
        "list": [[0, len(chunks)]],
        "tiles": [[0, 1, chunk] for chunk in chunks],
        **dict.fromkeys(["queries", "partials", "output"], ...),
        **{"width": 256, "heads": 2, "size": 128, "group": 2, "window": 100, "scale": 1.0},
    }


STAGE = dict.fromkeys(["input", "staged.rows", "staged.scales"], ...)
STAGE |= {"width": 1000, "staged.blocks": 16}
# The module, the kernel, its record, its grid and its threads.
LAUNCHES = [
    ("sm_86-matrix-int4", "product_of_8", product(3), [1, 1, 1], 128),
    ("sm_86-matrix-float16", "product_of_32", product(9, partials=...), [1, 2, 1], 128),
    ("sm_86-matrix-int4", "product_of_64", product(33), [1, 1, 1], 128),
    ("sm_86-matrix-float16", "product_of_128", product(65, add=1), [1, 1, 1], 128),
    ("sm_75-matrix-float16", "product_of_64", product(33), [1, 1, 1], 128),
    ("sm_86-matrix-float16", "add_parts", product(17, partials=...), [2, 1, 1], 128),
    ("sm_86-matrix-float16", "stage", STAGE, [2, 1, 1], 64),
    ("sm_86-attention-float16-128", "attend", attention([0xFFFFFFFF]), [1, 1, 1], 128),
    ("sm_75-attention-float16-128", "attend", attention([0, 1]), [2, 1, 1], 128),
    ("sm_86-attention-float16-128", "merge_chunks", attention([0, 1]), [1, 1, 1], 128),
]


def verdict(tools, folder, launch, edit=lambda ptx: ptx):
    """What SentryWard finds in a kernel's PTX, over every schedule of one launch."""
    target, kernel, given, grid, threads = launch
    [cubin] = compile_kernels(PACKAGES, "13.0", folder, "--only", target)
    source = cubin.with_suffix(".cu").read_text()
    (folder / "kernel.ptx").write_text(edit(to_ptx(source, target[:5])))
    record = re.search(rf"KERNEL\({kernel}, (\w+)", source)[1]
    described = describe(source, record, given) | {
        "schema": "spverify.kernel-input/v1",
        "entry": kernel,
        "launch": {"grid_dim": grid, "block_dim": [threads, 1, 1]},
    }
    (folder / "input.json").write_text(json.dumps(described))
    command = [sys.executable, "-m", "sentryward", "kernel.ptx", "--input", "input.json"]
    env = environment({"PYTHONPATH": tools})
    # It exits with 0 whatever it finds.
    return json.loads(subprocess.run(command, cwd=folder, env=env, capture_output=True).stdout)


@pytest.mark.full
@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: f"{launch[0]}-{launch[1]}")
def test_the_real_ptx_has_no_race(tools, tmp_path, launch):
    found = verdict(tools, tmp_path, launch)
    assert found["result"] == "race_free", found["diagnostics"]


@pytest.mark.full
@pytest.mark.parametrize("removed", ["bar.sync", "cp.async.wait_group"])
def test_without_its_barriers_or_waits_it_has(tools, tmp_path, removed):
    found = verdict(tools, tmp_path, LAUNCHES[1], lambda ptx: re.sub(rf"{removed}\s+\d+;", "", ptx))
    assert found["result"] == "potential_race", found["diagnostics"]
