"""The CUDA back end with no GPU: compiled by NVRTC, and run on emulated devices."""

import importlib.util
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ROOT, T5, TEA, TEA_ANSWER, TINY, TINY_T5, events, plimsoll

FIXTURES = ROOT / "tests/fixtures/tiny"
PROMPTS = ["the sea", "a ship is loaded to the line", "tea", "one two three"]
SMALL = ["--dtype", "float32", "--max-total-tokens", 64, "--max-batch-total-tokens", 256]


def test_nvrtc_compiles_every_kernel_for_every_architecture():
    [package] = importlib.util.find_spec("nvidia.cuda_nvrtc").submodule_search_locations
    result = plimsoll("selftest", "--compile", LD_LIBRARY_PATH=Path(package) / "lib")
    assert result.returncode == 0, result.stderr
    compiled = re.findall(r"sm_(\d+): NVRTC 12\.\d+ compiled (\d+) modules", result.stdout)
    # The T4 has no bfloat16.
    assert compiled == [("75", "9"), ("80", "11"), ("86", "11"), ("89", "11"), ("90", "11")]


@pytest.mark.parametrize(
    ("flags", "checks"),
    [
        ("--device cpu", 35),
        ("--device emulated:4 --quick", 31),
        pytest.param("--device emulated:4", 155, marks=pytest.mark.full),
    ],
)
def test_selftest(flags, checks):
    result = plimsoll("selftest", *flags.split())
    assert f"All {checks} checks passed" in result.stdout, result.stdout + result.stderr
    assert result.returncode == 0


def test_selftest_runs_a_model_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_bytes((TINY / "config.json").read_bytes())
    flags = ["--device", "emulated:1", "--max-total-tokens", 8, "--max-batch-size", 2]
    result = plimsoll("selftest", "--model", tmp_path, *flags)
    assert result.returncode == 0, result.stderr
    used, planned = re.search(r"GPU 0: (\d+) MiB used, (\d+) MiB planned", result.stdout).groups()
    # An emulated device has no context, and takes just what was laid out.
    assert int(planned) - int(used) == 768
    assert re.search(r"Decoding 2 requests: [1-9]", result.stdout)


def answers(server, **parameters):
    def answer(prompt):
        reply = server.answer("/generate", prompt, max_new_tokens=6, details=True, **parameters)
        return reply["details"]["tokens"]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(answer, PROMPTS))


@pytest.mark.parametrize(
    ("model", "gpus", "shards", "placement"),
    [
        ("gpt2", 1, 1, [1, 1, "whole"]),
        ("t5-flan", 2, 1, [2, 1, "whole"]),
        ("bart", 4, 2, [2, 2, "tensor_parallel"]),
        ("falcon-7b", 2, 2, [1, 2, "layers"]),
    ],
)
def test_a_server_on_gpus_gives_the_cpus_answers(serve, model, gpus, shards, placement):
    flags = ["--model", FIXTURES / model, *SMALL, "--memory", "8GiB"]
    on_gpus = [*flags, "--device", f"emulated:{gpus}", "--num-shard", shards]
    server = serve(*on_gpus)
    plan = server.get("/info").json()["plan"]
    assert [*plan["placement"].values()] == placement
    assert plan == json.loads(plimsoll("plan", "--json", *on_gpus).stdout)
    expected = answers(serve(*flags, "--device", "cpu"))
    for found, tokens in zip(answers(server), expected, strict=True):
        assert found == [it | {"logprob": pytest.approx(it["logprob"], abs=2e-4)} for it in tokens]
    server.wait_until_idle()


@pytest.mark.parametrize(("model", "gpus", "shards"), [(TINY, 2, 2), (TINY_T5, 2, 1)])
def test_a_device_fault_loses_no_request(serve, tmp_path, model, gpus, shards):
    fault = tmp_path / "fault"
    flags = ["--model", model, *SMALL, "--device", f"emulated:{gpus}", "--num-shard", shards]
    server = serve(*flags, EMULATED_GPU_FAULT_FILE=fault)

    def tokens(prompt, breaks=False):
        parameters = {"max_new_tokens": 30, "min_new_tokens": 30}
        body = {"inputs": prompt, "parameters": parameters}
        found = []
        for event in events(server.post("/generate_stream", body, stream=True)):
            found.append(event["token"])
            if breaks and len(found) == 1:
                fault.touch()
        return found

    expected = [tokens(prompt) for prompt in PROMPTS[:3]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tokens, PROMPTS, [False, False, True])) == expected
    assert not fault.exists() and "its device failed: a fault was injected" in server.log
    assert server.get("/ping").status_code == 200


@pytest.mark.full
def test_a_real_model_in_float16_on_two_gpus_gives_the_reference_answer():
    flags = ["--device", "emulated:2", "--num-shard", 2, *SMALL[2:]]
    result = plimsoll("run", "--model", T5, *flags, TEA)
    assert result.stdout == f"{TEA_ANSWER}\n", result.stderr


def test_cuda_where_there_is_none_says_why():
    result = plimsoll("run", "--model", TINY, "--device", "cuda", "a", CUDA_VISIBLE_DEVICES=-1)
    assert result.returncode in (1, 2)
    assert re.search(r"--device asks for CUDA, but .*(libcuda|no GPU)", result.stderr)
