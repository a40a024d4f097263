"""The fallback loads a model only with libraries that read it as its author's did."""

import json
import shutil
import subprocess

import pytest
from conftest import TINY, TINY_T5, plimsoll
from handlers import STAND_IN, configured, last_line, model_with, python_with_transformers
from packing import hub, safetensors, take_tensors, write

XGLM = {"model_type": "xglm", "architectures": ["XGLMForCausalLM"]}
BY_5 = XGLM | {"transformers_version": "5.27.1"}
SENTENCES = ["--task", "sentence-embeddings"]


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({"config.json": BY_5}, [], ["transformers 5", "transformers 4.51.3"]),
        ({"tokenizer_config.json": {"backend": "tokenizers"}}, [], ["transformers 5", "4.51.3"]),
        (
            {
                "config_sentence_transformers.json": {
                    "__version__": {"sentence_transformers": "6.3"}
                }
            },
            SENTENCES,
            ["sentence-transformers 6", "sentence-transformers 4.1.0"],
        ),
        ({"config.json": XGLM | {"model_type": "olmo3"}}, [], ["'olmo3'", "4.51.3"]),
        (
            {"config.json": XGLM | {"model_type": "unheard-of", "auto_map": {"AutoModel": "a.B"}}},
            [],
            ["--trust-remote-code"],
        ),
    ],
)
def test_a_refusal_comes_before_the_weights_are_fetched(tmp_path, files, flags, words):
    model, fetched = configured(tmp_path / "model", XGLM), []
    write(model, {name: json.dumps(it) for name, it in files.items()} | {"model.safetensors": "a"})
    with hub(model, on_get=lambda name, body: fetched.append(name) or body) as variables:
        result = plimsoll("run", "--model", "some/model", *flags, "a", **STAND_IN, **variables)
    assert result.returncode == 1 and all(word in last_line(result) for word in words)
    assert "config.json" in fetched and "model.safetensors" not in fetched


def test_the_version_that_saved_a_model_is_taken_from_its_own_folder(tmp_path):
    packages = shutil.copytree(STAND_IN["PYTHONPATH"], tmp_path / "packages")
    newer = (packages / "transformers.py").read_text() + "\n__version__ = '5.27.1'\n"
    write(packages, {"transformers-5/transformers.py": newer})
    script = "import transformers as t\ndef output_fn(p, accept): return f'{t.__version__} {p}'"

    def run(name, config):
        model = model_with(tmp_path / name, script, configured(tmp_path / f"{name}-base", config))
        result = plimsoll("run", "--model", model, "a", **STAND_IN | {"PYTHONPATH": packages})
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "4.51.3" in run("old", XGLM)
    new = run("new", BY_5)
    assert "5.27.1" in new and "'dtype': 'float32'" in new


def test_version_5_serves_what_4_saved_and_says_so(tmp_path):
    model = configured(tmp_path / "model", XGLM)
    result = plimsoll("run", "--model", model, "a", **STAND_IN, STAND_IN_TRANSFORMERS="5.27.1")
    assert json.loads(result.stdout)[0]["label"] == "a"
    assert "saved by transformers 4, and 5.27.1 serves it" in result.stderr


# Saves a model that the engine lacks, in bfloat16, and prints what it answers in float32.
SAVE_UMT5 = """
import json, sys, torch, transformers
source, folder = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
torch.manual_seed(0)
sizes = dict(d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, initializer_factor=2.0)
tasks = {"summarization": {"prefix": "summarize: ", "max_new_tokens": 6}}
config = transformers.UMT5Config(vocab_size=len(tokenizer), task_specific_params=tasks, **sizes)
transformers.UMT5ForConditionalGeneration(config).bfloat16().save_pretrained(folder)
tokenizer.save_pretrained(folder)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype="float32")
[ids] = model.generate(**tokenizer("summarize: the ship", return_tensors="pt"), max_new_tokens=6)
print(json.dumps(tokenizer.decode(ids, skip_special_tokens=True)))
"""


@pytest.mark.full
def test_an_encoder_decoder_saved_by_5_needs_5_and_no_pipeline(tmp_path):
    old, new = map(python_with_transformers, (4, 5))
    expected = json.loads(subprocess.check_output([new, "-c", SAVE_UMT5, TINY_T5, tmp_path]))
    flags = ["run", "--model", tmp_path, "--task", "summarization", "the ship", "--python"]
    assert expected and json.loads(plimsoll(*flags, new).stdout) == [{"summary_text": expected}]
    assert "saved by transformers 5" in last_line(plimsoll(*flags, old))
    removed = plimsoll(*flags, new, "--task", "question-answering")
    assert "5.27.1 has no question-answering pipeline" in last_line(removed)


@pytest.mark.full
def test_5_answers_as_4_for_what_4_saved_and_runs_no_callers_code(serve):
    flags = ["--model", TINY, "--fallback", "always", "--python"]
    old, new = (serve(*flags, python_with_transformers(major)) for major in (4, 5))
    assert new.answer("/invocations", "the ship") == old.answer("/invocations", "the ship")
    parameters = {"custom_generate": "/nowhere", "trust_remote_code": True}
    reply = new.post("/invocations", {"inputs": "a", "parameters": parameters})
    assert reply.status_code == 400 and "would run remote code" in reply.text


@pytest.mark.full
@pytest.mark.parametrize(
    ("major", "method"), [(4, "mxfp4"), (4, "gptq"), (5, "gptq"), (5, "unheard-of")]
)
def test_a_quantization_that_cannot_be_read_is_refused(tmp_path, major, method):
    model = shutil.copytree(TINY, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4}
    (model / "config.json").write_text(json.dumps(config))
    result = plimsoll("run", "--model", model, "a", "--python", python_with_transformers(major))
    assert result.returncode == 1 and f"quantized with {method}" in last_line(result)


@pytest.mark.full
@pytest.mark.parametrize(("major", "part"), [(4, "_orig_mod."), (5, "_orig_mod."), (4, ".lora_A.")])
def test_tensors_that_would_be_passed_over_are_refused(tmp_path, major, part):
    model = shutil.copytree(TINY, tmp_path / "model")
    tensors = take_tensors(model)
    if part.startswith("_"):
        tensors = {part + name: tensor for name, tensor in tensors.items()}
    else:
        tensors[f"lm_head{part}weight"] = tensors["model.norm.weight"]
    write(model, {"model.safetensors": safetensors(tensors)})
    flags = ["--fallback", "always", "--python", python_with_transformers(major)]
    result = plimsoll("run", "--model", model, "a", *flags)
    assert result.returncode == 1 and part in last_line(result)
