"""Models that transformers serves. Most tests run on a stand-in for it."""

import base64
import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy
import pytest
from conftest import ROOT, TINY_T5, Server, plimsoll, refusal
from handlers import RESNET, STAND_IN, configured, last_line, model_with, python_with_transformers
from PIL import Image

SPEECH = (ROOT / "tests/fixtures/fallback/speech.wav").read_bytes()
XGLM = {"model_type": "xglm", "architectures": ["XGLMForCausalLM"]}


def picture(name="PNG", size=(3, 2)):
    file = io.BytesIO()
    Image.new("L", size, 128).save(file, name)
    return file.getvalue()


def label(response):
    assert response.status_code == 200, response.text
    return response.json()[0]["label"]


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return configured(tmp_path_factory.mktemp("resnet") / "model", RESNET)


@pytest.fixture(scope="module")
def images(resnet):
    with Server("--model", resnet, "--dtype", "bfloat16", **STAND_IN) as server:
        yield server.ready()


@pytest.fixture
def site():
    """A server on the loopback interface, and the paths that were asked of it."""
    asked = []

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"the page")

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/cat.png", asked
        server.shutdown()


def test_the_log_and_info_say_what_it_is_outside(images):
    info = images.get("/info").json()
    assert (info["task"], info["plan"]) == ("image-classification", None)
    assert (info["serving"]["mode"], info["serving"]["memory_guarantee"]) == ("fallback", False)
    for text in images.log, info["serving"]["summary"]:
        assert "outside the memory guarantee and the speed promise" in text and '"resnet"' in text


def test_images_come_as_bodies_or_in_base64(images):
    for name in "JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP":
        assert label(images.send(picture(name), f"image/{name.lower()}")) == "RGB (3, 2)"
    reply = images.send(picture(), "image/x-image")
    assert reply.text.startswith('[{"label":"RGB (3, 2)","score":0.10000000149011612,')
    text = base64.b64encode(picture()).decode()
    [result] = images.answer("/invocations", [text, "data:image/png;base64," + text], top_k=2)
    assert (result["label"], result["top_k"]) == (["RGB (3, 2)"] * 2, 2)
    assert (result["torch_dtype"], result["trust_remote_code"]) == ("bfloat16", False)
    assert "not a whole image" in refusal(images.send(picture()[:45], "image/png"), 400)
    assert "pixels" in refusal(images.send(picture(size=(10_000, 10_000)), "image/png"), 400)


def test_a_request_for_an_adapter_does_not_get_the_bases_answer(images):
    body = {"inputs": base64.b64encode(picture()).decode()}
    for choice in [{"adapter_id": "a"}, {"adapters": ["a"]}, {"parameters": {"adapter_id": "a"}}]:
        assert "slots" in refusal(images.post("/invocations", body | choice), 400)
    assert images.post("/invocations", body | {"adapter_id": "__base__"}).status_code == 200


def test_replies_take_the_type_that_is_asked_for(images):
    def ask(inputs, accept):
        body = json.dumps({"inputs": inputs, "parameters": {"echo": True}})
        return images.send(body, "application/json; charset=utf-8", accept)

    text = base64.b64encode(picture()).decode()
    for data in ask(text, "image/png").content, base64.b64decode(ask(text, None).json()):
        assert Image.open(io.BytesIO(data)).size == (3, 2)
    assert numpy.load(io.BytesIO(ask([1, 2], "application/x-npy").content)).tolist() == [1, 2]
    table = ask([{"text": "=1+1", "n": -1}], "text/csv")
    assert (table.text, table.headers["content-type"]) == ("text,n\r\n'=1+1,-1\r\n", "text/csv")
    assert "Accept type image/png" in refusal(ask([1], "image/png"), 400)


def test_urls_and_paths_are_not_opened_unless_allowed(images, serve, resnet, site, tmp_path):
    (url, asked), path = site, tmp_path / "secret"
    path.write_text("the file")
    for value, flag in (url, "--allow-input-urls"), (str(path), "--allow-input-paths"):
        for body in [
            {"inputs": value},
            {"inputs": [[value]]},
            {"image": value, "question": "what?"},
            {"inputs": [{"role": "user", "content": [{"type": "image", "url": value}]}]},
            {"inputs": [1], "parameters": {"images": value}},
        ]:
            assert flag in refusal(images.post("/invocations", body), 400)
        assert flag in refusal(images.send(value, "text/plain"), 400)
        assert flag in refusal(images.send(f"inputs\n{value}", "text/csv"), 400)
    assert asked == []

    def ask(server, value):
        return server.post("/invocations", {"inputs": value})

    fetches = serve("--model", resnet, "--allow-input-urls", **STAND_IN)
    assert (label(ask(fetches, url)), asked) == ("read the page", ["/cat.png"])
    assert ask(fetches, str(path)).status_code == ask(fetches, path.as_uri()).status_code == 400
    reads = serve("--model", resnet, "--allow-input-paths", **STAND_IN)
    assert label(ask(reads, str(path))) == "read the file"
    assert (ask(reads, url).status_code, len(asked)) == (400, 1)


def test_audio_without_ffmpeg(serve, tmp_path):
    model = configured(tmp_path / "model", {"model_type": "wav2vec2"})
    server = serve(HF_MODEL_ID=model, HF_TASK="automatic-speech-recognition", **STAND_IN)
    # The recording has 31,680 samples at twice the stand-in's rate.
    for content_type in "audio/wave", "audio/wav", "audio/x-audio":
        assert label(server.send(SPEECH, content_type)) == "15840 samples"
    assert "install ffmpeg" in refusal(server.send(b"fLaC" * 100, "audio/x-flac"), 400)
    assert "playlist" in refusal(server.send(b"#EXTM3U\n/a.mp3", "audio/mpeg"), 400)


def test_text_is_only_text_and_hooks_get_the_pipeline(serve, tmp_path, site):
    base = configured(tmp_path / "base", XGLM)
    script = "def predict_fn(data, model): return model(data['inputs'], task_seen=model.task)"
    server = serve("--model", model_with(tmp_path / "model", script, base), **STAND_IN)
    [result] = server.answer("/invocations", site[0])
    assert (result["label"], result["task_seen"], site[1]) == (site[0], "text-generation", [])


def test_it_recovers(images):
    dying = {"inputs": [], "parameters": {"exit": True}}
    assert "Worker died" in refusal(images.post("/invocations", dying), 500)
    assert label(images.send(picture(), "image/png")) == "RGB (3, 2)"


def test_the_error_says_what_to_install(resnet):
    without_python = plimsoll("serve", "--model", resnet, PORT=0, PATH="/nowhere")
    assert without_python.returncode == 1
    assert "install Python" in last_line(without_python)
    assert "torch and transformers" in last_line(without_python)
    bare = plimsoll("serve", "--model", resnet, "--python", sys.executable, PORT=0)
    assert bare.returncode == 1 and "pip install torch transformers" in last_line(bare)


@pytest.mark.parametrize(
    ("changes", "flags", "code", "words"),
    [
        ({"model_type": "umt5"}, [], 1, "text2text-generation pipeline"),
        ({"quantization_config": {"bits": 4}}, [], 1, "text2text-generation pipeline"),
        ({}, ["--fallback", "always"], 1, "because --fallback is always"),
        ({}, ["--task", "table-question-answering"], 1, "table-question-answering pipeline"),
        ({"model_type": "umt5"}, ["--fallback", "never"], 1, "--fallback is never"),
        ({"model_type": "novel", "architectures": ["Novel"]}, [], 1, "set --task"),
        ({"model_type": "umt5"}, ["--task", "paint"], 2, "`paint`"),
        ({"d_model": "wide"}, [], 1, "error: `d_model` in config.json"),
        ({"model_type": None}, [], 1, "error: `model_type` in config.json"),
        ({}, ["--memory", "1MB"], 3, "error: the model does not fit"),
    ],
)
def test_only_what_the_engine_lacks_falls_back(tmp_path, changes, flags, code, words):
    config = json.loads((TINY_T5 / "config.json").read_text()) | changes
    result = plimsoll("plan", "--json", "--model", configured(tmp_path / "model", config), *flags)
    assert result.returncode == code and words in last_line(result)
    if words.endswith("pipeline"):
        assert json.loads(result.stdout)["fits"] is None


@pytest.fixture(scope="session")
def real_python():
    return python_with_transformers(4)


@pytest.mark.full
def test_vit_classifies_an_image_as_the_pipeline_does(serve, real_python, tmp_path):
    model, path = "google/vit-base-patch16-224", tmp_path / "fractal.png"
    Image.effect_mandelbrot((320, 240), (-2, -1.2, 1, 1.2), 50).save(path)
    server = serve(
        HF_MODEL_ID=model,
        HF_TASK="image-classification",
        PLIMSOLL_FALLBACK="always",
        PLIMSOLL_PYTHON=real_python,
    )
    direct = (
        "import json, transformers;"
        f"print(json.dumps(transformers.pipeline('image-classification', '{model}')('{path}')))"
    )
    expected = json.loads(subprocess.check_output([real_python, "-c", direct]))
    expected = [it | {"score": pytest.approx(it["score"], abs=1e-5)} for it in expected]
    assert len(expected) == 5
    assert server.send(path.read_bytes(), "image/png").json() == expected
    text = base64.b64encode(path.read_bytes()).decode()
    assert server.answer("/invocations", text, top_k=2) == expected[:2]
    assert "--allow-input-paths" in refusal(server.post("/invocations", {"inputs": str(path)}), 400)


@pytest.mark.full
def test_whisper_transcribes_speech(serve, real_python):
    server = serve(
        "--fallback", "always", HF_MODEL_ID="openai/whisper-tiny", PLIMSOLL_PYTHON=real_python
    )
    # What the flite synthesizer was given to say.
    assert server.send(SPEECH, "audio/wave").json() == {"text": " The ship is loaded to the line."}
    text = base64.b64encode(SPEECH).decode()
    assert server.answer("/invocations", text, return_timestamps=True)["chunks"][0]["timestamp"]


def test_sentence_models_get_the_settings_and_the_parameters(resnet):
    flags = ["--model", resnet, "--task", "sentence-embeddings", "--dtype", "bfloat16"]
    result = plimsoll("run", *flags, "--parameters", '{"prompt": "q"}', "a", **STAND_IN)
    expected = {"device": "cpu", "model_kwargs": {"torch_dtype": "bfloat16"}, "prompt": "q"}
    assert json.loads(result.stdout)["embeddings"].items() >= expected.items()
