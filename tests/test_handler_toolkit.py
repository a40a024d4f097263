"""What the toolkit's image gave a handler. The expected values are from the toolkit's source."""

import json
import os
import shutil
import subprocess

import pytest
from conftest import BINARY, Server, environment, refusal
from handlers import STAND_IN, model_with

SCRIPT = """
    import datetime, os
    import mms.context
    from at_root import WORD
    from mms.metrics.dimension import Dimension
    from mms.service import PredictionException
    from sagemaker_huggingface_inference_toolkit import content_types, decoder_encoder
    from sagemaker_huggingface_inference_toolkit.decoder_encoder import *
    from sagemaker_huggingface_inference_toolkit.handler_service import HuggingFaceHandlerService
    from sagemaker_huggingface_inference_toolkit.transformers_utils import (
        get_pipeline, infer_task_from_model_architecture,
    )
    from sagemaker_inference import decoder, encoder, environment, errors, utils
    from sagemaker_inference.content_types import UTF8_TYPES

    def model_fn(model_dir, context):
        global kept
        kept = context
        return open("labels.txt").read()

    def throw(error):
        raise error

    def predict_fn(data, model, context):
        return eval(data["inputs"])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = model_with(tmp_path_factory.mktemp("toolkit") / "model", SCRIPT)
    (model / "labels.txt").write_text("yes no")
    (model / "at_root.py").write_text("WORD = 'root'")
    with Server("--model", os.path.relpath(model), **STAND_IN) as server:
        yield server.ready()


def run(server, code, **options):
    return server.post("/invocations", {"inputs": code}, **options)


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("[model, WORD]", ["yes no", "root"]),
        ("os.path.samefile('.', context.system_properties['model_dir'])", True),
        ("datetime.datetime(2024, 1, 2, 3, 4)", "2024-01-02 03:04:00"),
        ("[UTF8_TYPES, content_types.UTF8_TYPES]", [["application/json", "text/csv"]] * 2),
        ("[content_types.WAV, content_types.VISION_TYPES[0]]", ["audio/wave", "image/jpeg"]),
        ("encode_json({'é': [1, 2]}, 'text/csv')", '{"é":[1,2]}'),
        ("encode_csv([{'a': 1}])", "a\r\n1\r\n"),
        ("decode_csv('inputs,b\\nx,y')", {"inputs": ["x"]}),
        ("decoder.decode('1,2\\n3,4', 'text/csv')", [[1, 2], [3, 4]]),
        ("[encoder.encode([[1, 2]], kind) for kind in UTF8_TYPES]", ["[[1, 2]]", "1,2\n"]),
        ("utils.retrieve_content_type_header(kept.get_all_request_header(0))", "application/json"),
        ("environment.Environment().module_name", "inference"),
        ("infer_task_from_model_architecture('config.json')", "text2text-generation"),
        ("callable(get_pipeline(task='text-classification', device=-1, model_dir='.'))", True),
        ("HuggingFaceHandlerService().predict({'inputs': 'a'}, str.upper)", "A"),
        ("isinstance(context, mms.context.Context) and context is kept", True),
    ],
)
def test_a_handler_finds(server, code, value):
    assert run(server, code).json() == value


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("throw(PredictionException('no', 422))", "no : 422"),
        ("decode_csv('a,b\\n1,2')", " : 400"),
        ("throw(errors.UnsupportedFormatError('a/b'))", "Content type a/b is not supported"),
    ],
)
def test_the_toolkits_exceptions_are_400(server, code, message):
    assert message in refusal(run(server, code), 400)


def test_a_context_kept_from_the_load_is_each_requests(server):
    given = "kept.get_request_header(0, 'X-In')"
    echo = f"kept.request_processor[0].add_response_property('X-Out', {given})"
    for value in "ab":
        assert run(server, echo, headers={"X-In": value}).headers["X-Out"] == value
    assert "X-Out" not in run(server, "1").headers


def test_a_worker_has_as_many_threads_as_it_may_use_processors(tmp_path):
    script = "import os\ndef model_fn(_): return lambda _: os.environ['OMP_NUM_THREADS']"
    model = model_with(tmp_path / "model", script, None)
    one = [shutil.which("taskset"), "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = [*one, BINARY, "batch", "--model", model, "--input", "-", "--output", "-"]
    for chosen, threads in ("", "1"), ("3", "3"):
        variables = environment({"OMP_NUM_THREADS": chosen})
        result = subprocess.run(command, input=b"a", env=variables, capture_output=True, check=True)
        assert json.loads(result.stdout)["output"] == threads
