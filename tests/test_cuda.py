"""The CUDA back end with no GPU: emulated, and run on a mock driver."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import (
    BINARY,
    ROOT,
    T5,
    TEA,
    TEA_ANSWER,
    TINY,
    TINY_T5,
    Server,
    environment,
    events,
    plimsoll,
)
from enlarged import deepened
from recorded import RECORDED, check_model, recordings_of
from test_choices import CASES as CHOICES
from test_choices import check as check_choices

FIXTURES = ROOT / "tests/fixtures/tiny"
PROMPTS = ["the sea", "a ship is loaded to the line", "tea", "one two three"]
SMALL = ["--dtype", "float32", "--max-total-tokens", 64, "--max-batch-total-tokens", 256]


@pytest.mark.parametrize(
    ("device", "checks"), [("cpu", 75), pytest.param("emulated:4", 325, marks=pytest.mark.full)]
)
def test_selftest(device, checks):
    result = plimsoll("selftest", "--device", device)
    assert f"All {checks} checks passed" in result.stdout, result.stdout + result.stderr
    assert result.returncode == 0


def gpu_check(folder, *arguments, **variables):
    """Runs `tools/gpu-check.sh all`. It gives the exit status, the table's rows and the log."""
    sanitizer = folder / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "under $2" >&2\nshift 6\nexec "$@"\n')
    sanitizer.chmod(0o755)
    env = environment({"PLIMSOLL_BINARY": BINARY, "PYTHON": sys.executable} | variables)
    env["PATH"] = f"{folder}:{env['PATH']}"
    command = [ROOT / "tools/gpu-check.sh", "all", "--output", folder, *map(str, arguments)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)
    assert result.stdout == (folder / "table.md").read_text(), result.stderr
    rows = [line[2:-2].split(" | ") for line in result.stdout.splitlines()[4:]]
    return result.returncode, rows, (folder / "check.log").read_text()


@pytest.mark.full
def test_the_checks_for_a_card_run_on_emulated_devices(tmp_path):
    # Two stages need PyTorch, so they fail here, and the others must go on.
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch here')")
    status, rows, log = gpu_check(tmp_path, "--device", "emulated:4", PYTHONPATH=tmp_path)
    assert [(part, verdict) for part, *_, verdict in rows] == [
        *[("1", "ok")] * 2,
        *[("2", "ok")] * 4,
        *[("3", "rehearsed")] * 4,
        *[("3", "FAILED")] * 2,
        *[("4", "ok")] * 3,
    ], log
    assert status == 1
    results = [result for _, _, result, _, _ in rows]
    assert results[:2] == ["All 65 checks passed.", "4 of 4 servers passed, with 12 answers."]
    for _, _, used, planned, _ in rows[2:6]:
        # An emulated device has no context, and takes just what was laid out.
        assert int(planned.split()[3]) - int(used.split()[0]) == 768
    assert [target for *_, target, _ in rows[6:10]] == ["80%", "80%", "70%", "70%"]
    assert results[10:12] == ["ImportError: no PyTorch here"] * 2
    assert re.findall(r"under (\w+)", log) == ["memcheck", "synccheck", "racecheck"]


def test_the_serve_stage_can_judge_every_tiny_checkpoint():
    # The rehearsal serves only two of them.
    command = [ROOT / "tools/gpu-check.sh", "serve", "--device", "cpu", "--answers", "1"]
    env = environment({"PLIMSOLL_BINARY": BINARY, "PYTHON": sys.executable})
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    served = re.findall(r"^(\S+) +float32 +ok", result.stdout, re.M)
    kinds = [FIXTURES.with_name(kind) for kind in ["tiny", "tiny-5", "quantized"]]
    # All of that one's recorded answers have several sequences.
    assert served == sorted({it.name for kind in kinds for it in kind.iterdir()} - {"t5-merged"})


def test_a_part_keeps_to_its_time_and_adds_to_the_table(tmp_path):
    hung = tmp_path / "hung"
    hung.write_text("#!/bin/sh\nsleep 600\n")
    hung.chmod(0o755)
    gpu_check(tmp_path, 4, "--part-seconds", 0.3, PLIMSOLL_BINARY=hung)
    status, rows, log = gpu_check(tmp_path, 2, "--part-seconds", 0.4, PLIMSOLL_BINARY=hung)
    assert [(part, result) for part, _, result, _, _ in rows] == [
        (part, "it ran out of time") for part in "2222444"
    ]
    assert status == 1 and log.count("status None") == 7


@pytest.mark.full
def test_the_comparisons_with_pytorch_run_on_emulated_devices(tmp_path):
    python = os.environ.get("PLIMSOLL_TORCH_PYTHON")
    if not python:
        pytest.skip("set PLIMSOLL_TORCH_PYTHON to a Python that has torch and transformers")
    status, rows, log = gpu_check(tmp_path, 3, "--device", "emulated:1", PYTHON=python)
    assert [target for *_, target, _ in rows[4:]] == ["0.8", "", "0.7", "3", "5"], log
    assert status == 0


def test_every_kernel_that_is_broken_stops_the_start_and_is_named(tmp_path):
    # Its MLP is wide enough for the products that split their inputs.
    config = json.loads((FIXTURES / "qwen3/config.json").read_text())
    config |= {"intermediate_size": 1030, "hidden_size": 8, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
    hybrid = json.loads((FIXTURES.with_name("tiny-5") / "qwen3-next/config.json").read_text())
    hybrid |= {"num_hidden_layers": 2, "layer_types": hybrid["layer_types"][:2], "hidden_size": 8}
    names = ["whisper-4", "clip-classifier-4", "deberta-v3-4"]
    others = [json.loads((RECORDED / name / "config.json").read_text()) for name in names]
    broken = tmp_path / "broken"

    def start(model, gpus, kernel):
        broken.write_text(kernel)
        flags = ["--device", f"emulated:{gpus}", "--num-shard", gpus, "--dtype", "float16"]
        flags += ["--max-batch-size", 2, "--log-level", "debug"]
        # An image or a recording has a length of its own.
        flags += [] if model in others[:2] else ["--max-total-tokens", 8]
        flags += ["--enable-lora"] if gpus == 2 else []
        return plimsoll("selftest", "--model", tmp_path, *flags, EMULATED_GPU_BROKEN_FILE=broken)

    tried = set()
    for model, gpus in [(config, 1), (hybrid, 1), *((it, 1) for it in others), (config, 2)]:
        (tmp_path / "config.json").write_text(json.dumps(model))
        sound = start(model, gpus, "")
        assert sound.returncode == 0, sound.stderr
        [checked] = re.findall(r"known answers are off by .*", sound.stderr)
        for kernel in sorted(set(re.findall(r"/(\w+)", checked)) - tried):
            result = start(model, gpus, kernel)
            tried.add(kernel)
            if kernel == "sort_routes":
                # Every route then has the same place, a race at which the emulator itself stops.
                faulted = re.search(r"/sort_routes .*failed the known-answer check", result.stderr)
                assert result.returncode == 1 and faulted, result.stderr
                continue
            blamed = re.search(r"failed its known-answer check: (.*) is off by", result.stderr)
            assert result.returncode == 1 and blamed, f"{kernel}: {result.stderr}"
            suspects = re.findall(r"/(\w+)", blamed[1])
            # The operation for experts alone has five kernels.
            most = 5 if "route" in suspects else 4
            assert kernel in suspects and len(suspects) <= most, f"{kernel}: {blamed[1]}"
    sources = "".join(file.read_text() for file in (ROOT / "crates/cuda/kernels").glob("*.cu"))
    # These two only measure the ceilings.
    assert set(re.findall(r"^\w*KERNEL\((\w+)", sources, re.M)) - tried == {"sweep", "spin"}

    assert re.search(r"Decoding 2 requests: [1-9]", sound.stdout)
    assert re.search(r"Each GPU receives [1-9]\d* bytes", sound.stdout)
    timed = re.findall(r"^([a-z]+) +\d+ +\d+ +\d+ +\d+\.\d .* \d+%$", sound.stdout, re.M)
    rows = {"embed", "angles", "normalize", "stage", "rotate", "store", "pick"}
    assert set(timed) == rows | {"product", "attend"}


def test_a_gpu_that_answers_wrongly_is_never_ready_and_is_not_tried_again(serve, tmp_path):
    broken, fault = tmp_path / "broken", tmp_path / "fault"
    flags = ["--model", TINY, *SMALL, "--device", "emulated:1"]
    variables = {"EMULATED_GPU_BROKEN_FILE": broken, "EMULATED_GPU_FAULT_FILE": fault}
    server = serve(*flags, **variables)
    broken.write_text("embed")
    fault.touch()
    assert server.post("/generate", {"inputs": "a"}).status_code >= 500
    assert server.process.wait(30) == 1
    assert "failed its known-answer check" in server.log and "in a row" not in server.log

    with Server(*flags, **variables) as server:
        assert server.process.wait(30) == 1
        assert re.search(r"failed its known-answer check: on GPU 0, .*/embed", server.log)
    result = plimsoll("run", *flags, "a", **variables)
    assert (result.returncode, result.stdout) == (1, "") and "/embed" in result.stderr


# Between them these have every operation that images, speech and the newer encoders brought.
USUAL_RECORDED = ["whisper-4", "siglip-5", "dinov2-4", "deberta-v2-4", "qwen3-ranker-5"]


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        pytest.param(it.name, gpus, marks=() if is_usual else pytest.mark.full)
        for it in sorted(RECORDED.iterdir())
        for gpus in [1, 2]
        for is_usual in [it.name in USUAL_RECORDED and gpus == 1]
    ],
)
def test_a_recorded_model_answers_on_gpus_as_the_reference_does(name, gpus):
    flags = ["--device", f"emulated:{gpus}", "--max-batch-size", 8]
    check_model(RECORDED / name, recordings_of(RECORDED / name), *flags, most=3)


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
EVEN_HEADS = """bart bart-headless falcon-11b falcon-40b falcon-40b-old falcon-alibi llama-3 t5-ul2
gemma-3 mixtral"""
# As GPUs and shards.
PLACEMENTS = [(1, 1), (4, 1), (2, 2), (4, 2)]
# Each family has one placement by default, since every replica begins with a known-answer check.
USUAL = {"bart": (2, 2), "llama-3": (4, 2), "falcon-7b": (1, 1), "gpt2": (4, 1), "t5-flan": (4, 2)}
USUAL |= {"gemma-3": (2, 2), "mixtral": (2, 2)}
VARIANTS = """bart-headless bart-uneven falcon-11b falcon-40b falcon-40b-old falcon-7b-old
falcon-alibi falcon-rw gpt2-untied llama-2 llama-linear t5 t5-buckets t5-overflow t5-ul2"""


@pytest.mark.parametrize(
    ("model", "gpus", "shards"),
    [
        pytest.param(model, *it, marks=() if USUAL.get(model) == it else pytest.mark.full)
        for model in [*USUAL, *VARIANTS.split()]
        # With three heads and one layer, that one cannot be split.
        for it in PLACEMENTS[: 2 if model == "t5-buckets" else None]
    ],
)
def test_a_server_on_gpus_gives_the_cpus_answers(serve, model, gpus, shards):
    flags = ["--model", FIXTURES / model, *SMALL, "--memory", "8GiB"]
    on_gpus = [*flags, "--device", f"emulated:{gpus}", "--num-shard", shards]
    server = serve(*on_gpus)
    plan = server.get("/info").json()["plan"]
    replicas, _, split = plan["placement"].values()
    assert replicas == gpus // shards
    in_two = "tensor_parallel" if model in EVEN_HEADS.split() else "layers"
    assert split == ("whole" if shards == 1 else in_two)
    assert plan == json.loads(plimsoll("plan", "--json", *on_gpus).stdout)
    assert_near(answers(server), answers(serve(*flags, "--device", "cpu")))
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("models", "gpus"),
    [
        (["gpt-oss", "qwen3-next", "awq", "gptq-act-order"], 1),
        pytest.param(
            sorted(it.name for it in FIXTURES.with_name("quantized").iterdir()),
            1,
            marks=pytest.mark.full,
        ),
        pytest.param(["gpt-oss", "qwen3-next", "phi-4-long"], 2, marks=pytest.mark.full),
        pytest.param(
            ["qwen3.5-moe"],
            2,
            marks=[
                pytest.mark.full,
                pytest.mark.xfail(reason="exact in float32, but just past the 0.1 of float16"),
            ],
        ),
    ],
)
def test_experts_hybrids_and_quantized_checkpoints_give_the_recorded_answers(models, gpus):
    command = [ROOT / "tools/gpu-check.sh", "serve", "--device", f"emulated:{gpus}"]
    command += ["--answers", "2", "--models", *models, "--num-shard", str(gpus)]
    env = environment({"PLIMSOLL_BINARY": BINARY, "PYTHON": sys.executable})
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(\S+) +float16 +ok", result.stdout, re.M) == models


@pytest.mark.parametrize(
    ("draft", "gpus", "shards"),
    [(TINY_T5, 1, 1), (TINY, 4, 2), pytest.param(TINY, 4, 4, marks=pytest.mark.full)],
    ids=["one", "replicas-of-tensor-parallel", "layers"],
)
def test_a_draft_model_changes_no_answer(serve, tmp_path, draft, gpus, shards):
    flags = ["--model", deepened(draft, tmp_path / "deep", 16), *SMALL]
    flags += ["--device", f"emulated:{gpus}", "--num-shard", shards]
    plain, drafting = serve(*flags, "--speculate", 0), serve(*flags, "--draft-model", draft)
    parameters = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": True, "seed": 4}
    answers = [s.answer("/generate", "tea", details=True, **parameters) for s in (plain, drafting)]
    assert answers[0] == answers[1]
    drafting.wait_until_idle()
    assert drafting.metric("plimsoll_accepted_tokens") >= 4


@pytest.mark.parametrize(("model", "gpus"), [("t5", 1), ("gemma-3", 2)])
def test_choices_have_the_references_scores(model, gpus):
    case = next(it for it in CHOICES if it["model"].endswith(f"tiny/{model}"))
    flags = ["--model", FIXTURES / model, "--dtype", "float32", "--max-total-tokens", 64]
    flags += ["--device", f"emulated:{gpus}", "--num-shard", gpus, "--raw", "--json"]
    result = plimsoll("run", *flags, "--choices", ",".join(case["choices"]), case["inputs"])
    assert result.returncode == 0, result.stderr
    check_choices(json.loads(result.stdout)[0]["choices"], case)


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
    ("model", "gpus", "shards", "placement", "kind", "cause"),
    [
        ("llama-3", 4, 2, [2, 2, "tensor_parallel"], "address", "an illegal memory access"),
        # Three GPUs send each other slices.
        ("qwen3", 3, 3, [1, 3, "tensor_parallel"], "nccl", "a proxy thread failed"),
        ("falcon-7b", 2, 2, [1, 2, "layers"], "hang", "a GPU hung: its work was not done in 10s"),
    ],
)
def test_a_server_keeps_the_drivers_rules_and_outlives_a_fault(
    serve, mock_nvidia, tmp_path, model, gpus, shards, placement, kind, cause
):
    flags, fault = ["--model", FIXTURES / model, *SMALL, "--memory", "8GiB"], tmp_path / "fault"
    on_cpu = serve(*flags, "--device", "cpu")
    machine = {"MOCK_GPUS": gpus, "MOCK_FAULT_FILE": fault, "MOCK_FAULT": kind}
    # The device is left to `auto`.
    server = serve(*flags, NUM_SHARD=shards, **machine, **mock_nvidia)
    assert [*server.get("/info").json()["plan"]["placement"].values()] == placement
    found = answers(server)
    assert_near(found, answers(on_cpu))

    fault.touch()
    assert answers(server) == found
    assert server.log.count("the engine died") == 1
    assert cause in server.log and "mock NVIDIA" not in server.log


def test_an_exchange_that_hangs_fails_the_start(mock_nvidia, tmp_path):
    (tmp_path / "fault").touch()
    machine = {"MOCK_GPUS": 2, "MOCK_FAULT_FILE": tmp_path / "fault", "MOCK_FAULT": "hang"}
    flags = ["--model", TINY, *SMALL, "--num-shard", 2, "--step-timeout", 1]
    with Server(*flags, **machine, **mock_nvidia) as server:
        assert server.process.wait(120) == 1
        assert "a GPU hung: its work was not done in 1s" in server.log


def test_selftest_measures_through_the_driver(mock_nvidia):
    flags = ["--dtype", "float32", "--max-total-tokens", 8, "--max-batch-size", 2, "--json"]
    flags += ["--model", TINY, "--device", "cuda", "--num-shard", 2]
    result = plimsoll("selftest", *flags, MOCK_GPUS=2, **mock_nvidia)
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)["on_gpus"]
    # The mock's context takes 300 MiB, and its NCCL nothing.
    spare = [memory["planned_bytes"] - memory["used_bytes"] for memory in figures["memory"]]
    assert spare == [(768 + 256 - 300) << 20] * 2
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
