"""The CUDA back end with no GPU: compiled by NVRTC, emulated, and run on a mock driver."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ROOT, T5, TEA, TEA_ANSWER, TINY, TINY_T5, Server, events, plimsoll

FIXTURES = ROOT / "tests/fixtures/tiny"
PROMPTS = ["the sea", "a ship is loaded to the line", "tea", "one two three"]
SMALL = ["--dtype", "float32", "--max-total-tokens", 64, "--max-batch-total-tokens", 256]


@pytest.mark.parametrize(
    ("flags", "checks"),
    [
        ("--device cpu", 55),
        ("--device emulated:4 --quick", 49),
        pytest.param("--device emulated:4", 245, marks=pytest.mark.full),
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
    timed = re.findall(r"^([a-z]+) +\d+ +\d+ +\d+ +\d+\.\d .* \d+%$", result.stdout, re.M)
    rows = {"embed", "angles", "normalize", "stage", "rotate", "store", "pick"}
    assert set(timed) == rows | {"product", "attend"}


def answers(server, **parameters):
    def answer(prompt):
        reply = server.answer("/generate", prompt, max_new_tokens=6, details=True, **parameters)
        return reply["details"]["tokens"]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(answer, PROMPTS))


def assert_near(answers, expected):
    for found, tokens in zip(answers, expected, strict=True):
        assert found == [it | {"logprob": pytest.approx(it["logprob"], abs=2e-4)} for it in tokens]


# The models whose heads divide between two GPUs. Of the others, each GPU takes whole layers.
EVEN_HEADS = "bart bart-headless falcon-11b falcon-40b falcon-40b-old falcon-alibi llama-3 t5-ul2"
FAMILIES = ["bart", "llama-3", "falcon-7b", "gpt2", "t5-flan"]
VARIANTS = """bart-headless bart-uneven falcon-11b falcon-40b falcon-40b-old falcon-7b-old
falcon-alibi falcon-rw gpt2-untied llama-2 llama-linear t5 t5-buckets t5-overflow t5-ul2"""


@pytest.mark.parametrize(
    "model", [*FAMILIES, *(pytest.param(it, marks=pytest.mark.full) for it in VARIANTS.split())]
)
def test_a_server_on_gpus_gives_the_cpus_answers(serve, model):
    flags = ["--model", FIXTURES / model, *SMALL, "--memory", "8GiB"]
    expected = answers(serve(*flags, "--device", "cpu"))
    in_two = "tensor_parallel" if model in EVEN_HEADS.split() else "layers"
    # With three heads and one layer, that one cannot be split.
    for gpus, shards in [(1, 1), (4, 1), (2, 2), (4, 2)][: 2 if model == "t5-buckets" else None]:
        on_gpus = [*flags, "--device", f"emulated:{gpus}", "--num-shard", shards]
        with Server(*on_gpus) as server:
            plan = server.ready().get("/info").json()["plan"]
            replicas, _, split = plan["placement"].values()
            assert replicas == gpus // shards
            assert split == ("whole" if shards == 1 else in_two)
            assert plan == json.loads(plimsoll("plan", "--json", *on_gpus).stdout)
            assert_near(answers(server), expected)
            server.wait_until_idle()


def test_replicas_of_layers_serve_a_queue_of_mixed_requests_as_if_each_were_alone(serve):
    # The cache holds few at once, so most have to wait.
    flags = ["--model", FIXTURES / "falcon-7b", *SMALL[:4], "--max-batch-total-tokens", 96]
    server = serve(*flags, "--device", "emulated:4", "--num-shard", 2, "--speculate", 2)
    kinds = [
        {"max_new_tokens": 30, "min_new_tokens": 30},
        {"max_new_tokens": 5, "num_beams": 3},
        {"max_new_tokens": 9, "do_sample": True, "seed": 4},
        {"max_new_tokens": 6, "grammar": {"type": "regex", "value": "[a-e ]+"}},
    ]
    requests = [(prompt, kind) for prompt in PROMPTS[:3] for kind in kinds]

    def answer(request):
        return server.answer("/generate", request[0], details=True, **request[1])

    alone = list(map(answer, requests))
    leaver = server.begin("/generate_stream", {"inputs": "a", "parameters": kinds[0]})
    with ThreadPoolExecutor(len(requests)) as pool:
        together = pool.map(answer, requests)
        leaver.close()
        assert list(together) == alone
    server.wait_until_idle()
    assert "the engine died" not in server.log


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


@pytest.fixture(scope="session")
def mock_nvidia(tmp_path_factory):
    """The variables with which NVIDIA's three libraries are tests/mock_nvidia.cpp."""
    folder = tmp_path_factory.mktemp("nvidia")
    defined = [f'-DFOLDER="{folder}"', f'-DKERNELS="{ROOT / "crates/cuda/kernels"}"']
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-Wl,-z,nodelete", *defined]
    source, library = ROOT / "tests/mock_nvidia.cpp", folder / "libcuda.so"
    subprocess.run([*command, source, "-o", library], check=True)
    for name in ["libnvrtc.so.12", "libnccl.so.2"]:
        (folder / name).symlink_to(library)
    return {"LD_LIBRARY_PATH": folder, "XDG_CACHE_HOME": folder}


@pytest.mark.parametrize(
    ("model", "gpus", "shards", "placement"),
    [("llama-3", 4, 2, [2, 2, "tensor_parallel"]), ("falcon-7b", 2, 2, [1, 2, "layers"])],
)
def test_a_server_keeps_the_drivers_rules_and_outlives_a_fault(
    serve, mock_nvidia, tmp_path, model, gpus, shards, placement
):
    flags, fault = ["--model", FIXTURES / model, *SMALL, "--memory", "8GiB"], tmp_path / "fault"
    on_cpu = serve(*flags, "--device", "cpu")
    # The device is left to `auto`.
    server = serve(*flags, NUM_SHARD=shards, MOCK_GPUS=gpus, MOCK_FAULT_FILE=fault, **mock_nvidia)
    assert [*server.get("/info").json()["plan"]["placement"].values()] == placement
    found = answers(server)
    assert_near(found, answers(on_cpu))

    fault.touch()
    assert answers(server) == found
    assert server.log.count("the engine died") == 1
    assert "an illegal memory access" in server.log and "mock NVIDIA" not in server.log


def test_selftest_measures_through_the_driver(mock_nvidia):
    flags = ["--dtype", "float32", "--max-total-tokens", 8, "--max-batch-size", 2, "--json"]
    result = plimsoll("selftest", "--model", TINY, "--device", "cuda", *flags, **mock_nvidia)
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)["on_gpus"]
    [memory] = figures["memory"]
    # The mock's context takes 300 MiB.
    assert memory["planned_bytes"] - memory["used_bytes"] == (768 - 300) << 20
    assert {it["rows"] for it in figures["kernels"] if it["kernel"] == "product"} == {1, 2, 7}


@pytest.mark.parametrize(
    ("variables", "status", "message"),
    [
        (
            {"MOCK_DRIVER_VERSION": 11040},
            0,
            "WILL BE IDLE: the driver is for CUDA 11, .*-cu11",
        ),
        ({"MOCK_DRIVER_VERSION": 11020}, 0, "WILL BE IDLE: .* CUDA 11.2; install driver 470"),
        ({"MOCK_GPUS": 2, "NUM_SHARD": 2, "MOCK_SMALL_SHM": 1}, 1, "NCCL failed.*--shm-size"),
    ],
)
def test_an_unfit_machine_is_told_what_to_change(mock_nvidia, variables, status, message):
    result = plimsoll("run", "--model", TINY, *SMALL, "a", **variables, **mock_nvidia)
    assert re.search(message, result.stderr), result.stderr
    assert result.returncode == status


def test_cuda_where_there_is_none_says_why():
    result = plimsoll("run", "--model", TINY, "--device", "cuda", "a", CUDA_VISIBLE_DEVICES=-1)
    assert result.returncode in (1, 2)
    assert re.search(r"--device asks for CUDA, but .*(libcuda|no GPU)", result.stderr)
