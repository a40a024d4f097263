"""Without --trust-remote-code, no code that a Hub model holds or names is fetched or run."""

import json

import pytest
from conftest import plimsoll
from handlers import STAND_IN, configured, last_line
from packing import hub, write

XGLM = {"model_type": "xglm", "architectures": ["XGLMForCausalLM"]}
EMBED = "sentence-embeddings"
DENSE = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
ROUTER = [{"type": "sentence_transformers.models.Router", "path": "1"}]


def saved(tmp_path, files):
    texts = {name: json.dumps(content) for name, content in files.items()}
    return write(configured(tmp_path / "model", XGLM), texts | {"own.py": "print('ran')"})


def run(model, task, *flags):
    """The result of running `model` from a Hub, and the files that were fetched."""
    fetched = []
    with hub(model, on_get=lambda name, body: fetched.append(name) or body) as variables:
        command = ["run", "--model", "some/model", "--task", task, *flags, "a"]
        return plimsoll(*command, **STAND_IN, **variables), fetched


@pytest.mark.parametrize(
    ("task", "files", "name"),
    [
        (EMBED, {"modules.json": [{"type": "own.Module", "path": ""}]}, "own.Module"),
        (EMBED, {"modules.json": [{"type": "sentence_transformers.util.torch"}]}, "util.torch"),
        (
            EMBED,
            {"modules.json": DENSE, "2_Dense/config.json": {"activation_function": "os.abort"}},
            "os.abort",
        ),
        (
            EMBED,
            {"modules.json": ROUTER, "1/router_config.json": {"types": {"query": "own.Query"}}},
            "own.Query",
        ),
        (
            "sentence-ranking",
            {
                "config_sentence_transformers.json": {
                    "activation_fn": "torch.utils.collect_env.main"
                }
            },
            "collect_env",
        ),
        (
            "sentence-ranking",
            {"config.json": XGLM | {"sentence_transformers": {"activation_fn": "own.Score"}}},
            "own.Score",
        ),
        (
            "mine",
            {"config.json": XGLM | {"custom_pipelines": {"mine": {"impl": "own.Pipeline"}}}},
            "own.Pipeline",
        ),
        ("text-generation", {"config.json": XGLM | {"attn_implementation": "a/b"}}, "a/b"),
        ("text-to-image", {"model_index.json": {"_class_name": ["own", "Paint"]}}, "own.Paint"),
        ("text-to-image", {"model_index.json": {"unet": ["own", "Net"]}}, "own.Net"),
    ],
)
def test_code_that_a_file_names_is_refused(tmp_path, task, files, name):
    result, fetched = run(saved(tmp_path, files), task)
    assert result.returncode == 1 and "own.py" not in fetched
    assert name in last_line(result) and "--trust-remote-code" in last_line(result)


def test_code_is_fetched_only_with_trust(tmp_path):
    activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
    model = saved(tmp_path, {"modules.json": DENSE, "2_Dense/config.json": activation})
    code = {"custom_generate/generate.py", "handler.py", "own.py", "code/requirements.txt"}
    write(model, dict.fromkeys(code, "# nothing"))
    result, fetched = run(model, EMBED)
    assert json.loads(result.stdout)["embeddings"]["trust_remote_code"] is False
    assert not code & set(fetched)
    result, fetched = run(model, EMBED, "--trust-remote-code")
    assert json.loads(result.stdout)["embeddings"]["trust_remote_code"] is True
    assert code <= set(fetched)


def test_a_script_is_not_given_a_folder_that_names_code(tmp_path):
    model = saved(tmp_path, {"modules.json": [{"type": "own.Module", "path": ""}]})
    script = write(tmp_path, {"mine.py": "def model_fn(folder): return str.upper"}) / "mine.py"
    result, fetched = run(model, EMBED, "--handler", script)
    assert "own.Module" in last_line(result) and "own.py" not in fetched
    assert run(model, EMBED, "--handler", script, "--trust-remote-code")[0].stdout == '"A"\n'


@pytest.mark.parametrize(
    ("module", "version", "code"),
    [("own.Module", "4.1.0", 0), ("own.Module", "6.3.0", 1), ("a/b--own.Module", "4.1.0", 1)],
)
def test_a_local_folder_is_trusted_with_its_own_modules_only(tmp_path, module, version, code):
    model = saved(tmp_path, {"modules.json": [{"type": module, "path": ""}]})
    flags = ["run", "--model", model, "--task", EMBED, "a"]
    result = plimsoll(*flags, **STAND_IN, STAND_IN_SENTENCES=version)
    assert (result.returncode, "--trust-remote-code" in result.stderr) == (code, code == 1)
