"""Flags, variables and commands."""

import json

import pytest
from conftest import CASES, T5, TEA, TEA_ANSWER, TINY, plimsoll

# Every variable that the toolkit, TGI or Inference Endpoints reads.
INHERITED = """
HF_TASK HF_MODEL_ID HF_MODEL_REVISION HF_API_TOKEN HF_TRUST_REMOTE_CODE HF_OPTIMUM_BATCH_SIZE
HF_OPTIMUM_SEQUENCE_LENGTH SAGEMAKER_MODEL_SERVER_WORKERS SAGEMAKER_MODEL_SERVER_TIMEOUT
SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS SAGEMAKER_STARTUP_TIMEOUT SAGEMAKER_PROGRAM
SAGEMAKER_BASE_DIR SAGEMAKER_BIND_TO_PORT SAGEMAKER_MAX_PAYLOAD_IN_MB SAGEMAKER_MULTI_MODEL
SAGEMAKER_HANDLER SAGEMAKER_MODEL_SERVER_VMARGS SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT
SAGEMAKER_SAFE_PORT_RANGE SAGEMAKER_CONTAINER_LOG_LEVEL SAGEMAKER_SUBMIT_DIRECTORY SAGEMAKER_REGION
SAGEMAKER_BATCH SAGEMAKER_BATCH_STRATEGY SAGEMAKER_MAX_CONCURRENT_TRANSFORMS CA_REPOSITORY_ARN
MMS_MAX_REQUEST_SIZE MMS_MAX_RESPONSE_SIZE MMS_JOB_QUEUE_SIZE MMS_DEFAULT_WORKERS_PER_MODEL
MMS_DEFAULT_RESPONSE_TIMEOUT MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS MMS_NUMBER_OF_GPU
MMS_PRELOAD_MODEL HF_MODEL_DIR HF_REVISION HF_HUB_TOKEN SM_NUM_GPUS HF_MODEL_QUANTIZE
HF_MODEL_TRUST_REMOTE_CODE MODEL_ID REVISION SHARDED NUM_SHARD QUANTIZE DTYPE KV_CACHE_DTYPE
SPECULATE TRUST_REMOTE_CODE VALIDATION_WORKERS MAX_CONCURRENT_REQUESTS MAX_BEST_OF
MAX_STOP_SEQUENCES MAX_TOP_N_TOKENS MAX_INPUT_TOKENS MAX_INPUT_LENGTH MAX_TOTAL_TOKENS
MAX_BATCH_PREFILL_TOKENS MAX_BATCH_TOTAL_TOKENS MAX_BATCH_SIZE WAITING_SERVED_RATIO
MAX_WAITING_TOKENS MAX_CLIENT_BATCH_SIZE CUDA_GRAPHS ENABLE_CUDA_GRAPHS CUDA_MEMORY_FRACTION
ROPE_SCALING ROPE_FACTOR HOSTNAME PORT PROMETHEUS_PORT SHARD_UDS_PATH MASTER_ADDR MASTER_PORT
HUGGINGFACE_HUB_CACHE WEIGHTS_CACHE_OVERRIDE DISABLE_CUSTOM_KERNELS JSON_OUTPUT OTLP_ENDPOINT
OTLP_SERVICE_NAME CORS_ALLOW_ORIGIN API_KEY WATERMARK_GAMMA WATERMARK_DELTA TOKENIZER_CONFIG_PATH
DISABLE_GRAMMAR_SUPPORT LORA_ADAPTERS USAGE_STATS PAYLOAD_LIMIT ENABLE_PREFILL_LOGPROBS
GRACEFUL_TERMINATION_TIMEOUT NGROK NGROK_AUTHTOKEN NGROK_EDGE NGROK_DOMAIN NGROK_USERNAME
NGROK_PASSWORD HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_HOME HF_HUB_OFFLINE HF_HUB_ENABLE_HF_TRANSFER
LOG_LEVEL ATTENTION PREFIX_CACHING PREFILL_CHUNKING USE_FLASH_ATTENTION TGI_WIGGLE_ROOM COMPUTE_TYPE
MAX_IMAGE_FETCH_SIZE MESSAGES_API_ENABLED
"""


def listing(*flags, **variables):
    result = plimsoll("settings", "--json", *flags, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def value(flag, *flags, **variables):
    [setting] = [one for one in listing(*flags, **variables)["settings"] if one["flag"] == flag]
    return setting["value"]


def test_every_inherited_variable_is_accounted_for():
    entries = [entry for entries in listing().values() for entry in entries]
    assert set(INHERITED.split()) - {name for one in entries for name in one["variables"]} == set()


def test_each_variable_without_effect_is_reported_without_its_value(serve):
    idle = [entry for entry in listing()["others"] if entry["fate"].startswith("No effect")]
    names = [name.replace("*", "ANYTHING") for entry in idle for name in entry["variables"]]
    log = serve("--model", TINY, **dict.fromkeys(names, "hush")).log
    assert names and [name for name in names if f"{name} has no effect: " not in log] == []
    assert "hush" not in log


def test_precedence():
    flag = "--max-input-tokens"
    variables = {"MAX_INPUT_LENGTH": 1, "MAX_INPUT_TOKENS": 2, "PLIMSOLL_MAX_INPUT_TOKENS": 3}
    assert value(flag, flag, 4, flag, 5, **variables) == "5"
    assert value(flag, **variables) == "3"
    assert value(flag, **variables | {"PLIMSOLL_MAX_INPUT_TOKENS": ""}) == "2"
    assert "MAX_INPUT_LENGTH has no effect" in plimsoll("settings", **variables).stderr


def test_variables_keep_their_own_units():
    assert value("--deadline", SAGEMAKER_MODEL_SERVER_TIMEOUT=3) == "3m"
    assert value("--payload-limit", SAGEMAKER_MAX_PAYLOAD_IN_MB=6) == "6MiB"
    assert value("--log-level", SAGEMAKER_CONTAINER_LOG_LEVEL=30) == "warn"
    assert value("--host", HOSTNAME="a1b2c3") is None
    assert value("--port", PLIMSOLL_PORT="tcp://10.0.0.1:80") is None


def test_secrets_are_never_shown():
    secrets = {"HF_TOKEN": "hush", "API_KEY": "hush", "OTLP_ENDPOINT": "http://me:hush@127.0.0.1:1"}
    for arguments in [["settings"], ["settings", "--json"], ["serve", "--help"]]:
        result = plimsoll(*arguments, HF_API_TOKEN="hush2", **secrets)
        assert "--api-key" in result.stdout and "hush" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["settings", "--url", "http://127.0.0.1:1/?token=hush"],
        ["settings", "--json", "--otlp-endpoint", "127.0.0.1:1?token=hush"],
        ["settings", "--otlp-endpoint", "ftp://me:hush@127.0.0.1:1"],
        ["settings", "--input", "https://127.0.0.1:1/a.csv?signature=hush"],
        ["check", "--json", "--model", "https://me:hush@127.0.0.1:1/model"],
        ["serve", "http://me:hush@127.0.0.1:1"],
    ],
)
def test_an_address_is_shown_without_its_password_and_query(arguments):
    result = plimsoll(*arguments)
    shown = result.stdout + result.stderr
    assert "127.0.0.1:1" in shown and "***" in shown and "hush" not in shown


def test_a_near_miss_gets_a_suggestion(serve):
    assert "did you mean MAX_TOTAL_TOKENS?" in serve("--model", TINY, MAX_TOTAL_TOKEN=64).log
    result = plimsoll("serve", "--max-total-token", 64)
    assert result.returncode == 2 and "--max-total-tokens" in result.stderr


@pytest.mark.parametrize(
    ("variables", "code", "words"),
    [
        ({"LORA_ADAPTERS": "a=b,a=c"}, 2, "LORA_ADAPTERS"),
        ({"ROPE_SCALING": "dynamic"}, 1, "ROPE_SCALING"),
        ({"SAGEMAKER_HANDLER": "mine.py"}, 1, "SAGEMAKER_HANDLER"),
        ({"HF_MODEL_QUANTIZE": "gptq"}, 2, "HF_MODEL_QUANTIZE) names a format"),
        ({"PLIMSOLL_DEVICE": "cuda:0,1", "CUDA_VISIBLE_DEVICES": -1}, 1, "asks for CUDA"),
        ({"HF_MODEL_ID": "model.tar.gz"}, 1, "no such archive"),
        ({"MAX_TOTAL_TOKENS": "lots"}, 2, "MAX_TOTAL_TOKENS cannot be `lots`"),
        ({"MAX_TOTAL_TOKENS": 100_000}, 2, "512"),
        ({"LOG_LEVEL": "verbose"}, 2, "LOG_LEVEL"),
        ({"HF_TASK": "summarisation"}, 2, "summarisation"),
        ({"PLIMSOLL_PARAMETERS": '{"max_tokens": 1}'}, 2, "Did you mean `max_new_tokens`?"),
        ({"PLIMSOLL_PARAMETERS": '{"temperature": -1}'}, 2, "`temperature` must be"),
        ({"PLIMSOLL_MAX_CONNECTIONS": 100}, 2, "health check"),
        ({"PLIMSOLL_EDGE_MEMORY": "1MB"}, 2, "--edge-memory"),
    ],
)
def test_what_cannot_be_done_stops_the_start_by_name(variables, code, words):
    result = plimsoll("serve", **{"HF_MODEL_ID": TINY, "PORT": 0} | variables)
    assert (result.returncode, result.stdout) == (code, "")
    assert words in result.stderr.splitlines()[-1]


def test_tgis_variables_take_effect(serve):
    limits = {"MAX_INPUT_LENGTH": 40, "MAX_TOTAL_TOKENS": 50, "MAX_BEST_OF": 3}
    limits |= {"MAX_STOP_SEQUENCES": 7, "MAX_CONCURRENT_REQUESTS": 9, "VALIDATION_WORKERS": 1}
    switches = {"HF_MODEL_QUANTIZE": "bitsandbytes", "DISABLE_GRAMMAR_SUPPORT": "true"}
    server = serve(MODEL_ID=TINY, SM_NUM_GPUS=4, COMPUTE_TYPE="big", **limits, **switches)
    info = server.get("/info").json()
    assert [info[name.lower().replace("length", "tokens")] for name in limits] == [*limits.values()]
    assert (info["dialect"], info["plan"]["precision"]["quantization"]) == ("tgi", "int8")
    assert server.post("/", {"inputs": "a"}).headers["x-compute-type"] == "big"
    grammar = {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "a"}}}
    assert "grammar is not supported" in server.post("/", grammar).text
    assert "SM_NUM_GPUS has no effect" in server.log


def test_tgis_command_line_means_serve():
    result = plimsoll("--model-id", TINY, "--sharded", "--rope-factor", "2", "-p", 0)
    assert "SHARDED has no effect" in result.stderr
    assert result.returncode == 1 and "ROPE_FACTOR" in result.stderr.splitlines()[-1]


class TestRun:
    def test_only_the_answer_goes_to_standard_output(self):
        result = plimsoll("run", "--model", T5, TEA)
        assert (result.returncode, result.stdout) == (0, TEA_ANSWER + "\n")

    def test_standard_input_parameters_and_json(self):
        case = CASES["forum-parameters-flan"]
        inputs, parameters = case["request"]["inputs"], json.dumps(case["request"]["parameters"])
        flags = ["--json", "--parameters", parameters]
        result = plimsoll("run", *flags, stdin=inputs + "\n", HF_MODEL_ID=T5)
        assert json.loads(result.stdout) == case["response"]

    def test_exit_codes(self):
        assert plimsoll("run", "--model", TINY).returncode == 2
        assert plimsoll("run", "--model", TINY, "--port", 1, "a").returncode == 2
        assert plimsoll("run", "--model", TINY, "--memory", "1MB", "a").returncode == 3
        too_long = plimsoll("run", "--model", TINY, "a " * 1000)
        assert too_long.returncode == 1 and "511" in too_long.stderr.splitlines()[-1]
