"""`plimsoll pack` ships all that changes an answer, and nothing else."""

import json
import stat

import pytest
from conftest import ROOT, TINY_T5
from packing import (
    FILES,
    WEIGHTS,
    answer,
    contents,
    copy_model,
    edit,
    failure,
    files_in,
    hub,
    pack,
    packed,
    pytorch,
    shard,
    write,
)

MODEL = {*FILES, WEIGHTS}
OF_TRAINING = [
    "credentials.json",
    "data/train.csv",
    "data/vocab.txt",
    "train.py",
    "config.local.json",
    "license.key",
    "DRIVER_LICENSE_customers.csv",
    "NOTICE_recipients.xlsx",
    "checkpoint-5/config.json",
    "checkpoint-5/model.safetensors",
    "optimizer.pt",
    "README.md",
]
READ = [
    "chat_template.jinja",
    "additional_chat_templates/tools.jinja",
    "target_vocab.json",
    "source.spm",
    "preprocessor_config.json",
    "qformer_tokenizer/vocab.txt",
    "tokenizer.model.v3",
    "qwen.tiktoken",
    "config_sentence_transformers.json",
    "sentence_distilbert_config.json",
    "LICENSE.txt",
    "NOTICE",
]


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out/model.tar.gz"


def blank(names):
    return dict.fromkeys(names.split() if isinstance(names, str) else names, "{}")


def modules(*paths, package="sentence_transformers.models"):
    return json.dumps([{"path": it, "type": f"{package}.{it.split('_')[-1]}"} for it in paths])


def test_of_a_training_folder_only_what_serving_reads(model, out):
    write(model, blank(OF_TRAINING + READ))
    assert set(contents(packed(model, out))) == {*MODEL, *READ}
    assert set(contents(packed(model, out, "--keep", "."))) == {*MODEL, *READ, *OF_TRAINING}
    with hub(model) as variables:
        assert set(contents(packed("owner/model", out, **variables))) == {*MODEL, *READ}


def test_every_file_that_the_libraries_saved_is_packed(tmp_path):
    saved = {}
    for weights in sorted((ROOT / "tests/fixtures").glob(f"*/*/{WEIGHTS}")):
        names = frozenset(files_in(weights.parent)) - {
            "expected.json",
            "recorded.json",
            "README.md",
        }
        saved.setdefault(names, weights.parent)
    assert len(saved) > 2
    for names, folder in saved.items():
        packed(folder, f"{tmp_path}/out/")
        assert set(files_in(tmp_path / "out")) == names, folder


def test_modules_and_components_have_folders(tmp_path, out):
    old = copy_model(tmp_path / "old/0_Transformer").parent
    routes = {"types": {"query_0_Dense": "sentence_transformers.models.Dense"}}
    write(old, blank("1_Dense/pytorch_model.bin 2_Router/query_0_Dense/model.safetensors"))
    write(old, {"modules.json": modules("0_Transformer", "1_Dense", "2_Router")})
    write(old, {"2_Router/router_config.json": json.dumps(routes)})
    painter = write(tmp_path / "painter", blank("unet/diffusion_pytorch_model.safetensors"))
    write(painter, blank("scheduler/scheduler_config.json tokenizer/merges.txt"))
    index = dict.fromkeys(["unet", "scheduler", "tokenizer"], ("diffusers", "Class"))
    write(painter, {"model_index.json": json.dumps(index)})
    for folder in [old, painter]:
        wanted = set(files_in(folder))
        spare = "0_Transformer/data.csv eval/config.json unet/diffusion_pytorch_model.bin all.ckpt"
        assert set(contents(packed(write(folder, blank(spare)), out))) == wanted


def test_modules_do_not_excuse_a_transformer_without_weights(model, out):
    (write(model, {"modules.json": modules("0_Transformer")}) / WEIGHTS).unlink()
    assert "has no weights" in failure(pack(model, out))


def test_the_old_layout_is_converted_in_its_place(tmp_path, out):
    inner = copy_model(tmp_path / "old/0_Transformer")
    shard(inner, 2, pytorch, "pytorch_model.bin")
    write(inner.parent, {"modules.json": modules("0_Transformer"), "config.json": "{}"})
    found = contents(packed(inner.parent, out, "--dtype", "float16"))
    assert json.loads(found["0_Transformer/config.json"])["torch_dtype"] == "float16"
    assert found["config.json"] == b"{}" and not any(".bin" in name for name in found)
    assert (
        answer(out, HF_HUB_CACHE=tmp_path)[0]["generated_text"]
        == answer(TINY_T5)[0]["generated_text"]
    )


def test_a_handler_gets_what_it_names_and_the_rest_is_listed(model, out):
    script = "from tools import labels\nclass EndpointHandler: ...\nload(f'{path}/ranker')"
    script += "  # Never ship 'credentials.json'."
    needed = {"handler.py": script, "tools/labels.py": 'open(join("assets", "labels.json"))'}
    needed |= blank("tools/__init__.py assets/labels.json requirements.txt ranker/config.json")
    spare = [*OF_TRAINING, "assets/key.pem", "ranker/data.csv"]
    write(model, needed | blank(spare) | {"train.py": "open('credentials.json')"})
    log = pack(model, out).stderr
    assert set(contents(out)) == {*MODEL, *needed}
    [warning] = [line for line in log.splitlines() if "left out" in line]
    assert "WARN" in warning and all(name in warning for name in spare)


def test_a_models_own_classes_come_with_what_they_import(model, out):
    edit(model / "config.json", auto_map={"AutoModel": "owner/base--modeling.Model"})
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Words", None]})
    own = {"modeling.py": "from .layers import Block", "layers.py": "", "words.py": "'words.tsv'"}
    write(model, own | blank("words.tsv train.py"))
    assert set(contents(packed(model, out))) == {*MODEL, *own, "words.tsv"}
    with hub(model) as variables:
        assert "--trust-remote-code" in pack("owner/model", out, "--force", **variables).stderr
        assert set(contents(out)) == MODEL
        assert "--trust-remote-code" in failure(
            pack("owner/model", out, "--keep", "layers.py", **variables)
        )


@pytest.mark.parametrize(
    ("name", "lists"),
    [("code/inference.py", False), ("code/inference.py", True), ("handler.py", True)],
)
def test_a_handler_from_the_hub_is_neither_dropped_nor_passed_off(model, out, name, lists):
    with hub(write(model, {name: "class EndpointHandler: ..."}), lists) as variables:
        line = failure(pack("owner/model", out, **variables))
        assert name in line and "--trust-remote-code" in line and not out.exists()
        assert not list(variables["HF_HUB_CACHE"].rglob("*.py"))
        for flags, code in [(["--trust-remote-code"], {name}), (["--handler", "none"], set())]:
            assert set(contents(packed("owner/model", out, *flags, **variables))) == MODEL | code


def test_nor_is_a_module_of_its_own(model, out):
    write(model, {"modules.json": modules("1_Pool", package="own"), "own.py": ""})
    with hub(model) as variables:
        assert "names `own.Pool`" in failure(pack("owner/model", out, **variables))
        assert "own.py" in contents(packed("owner/model", out, "--trust-remote-code", **variables))


def test_no_link_leads_out(model, out, tmp_path):
    outside = write(tmp_path / "outside", {"key": "hush", "inference.py": ""})
    (model / "key").symlink_to(outside / "key")
    (model / "data").symlink_to(outside)
    assert set(contents(packed(model, out))) == MODEL
    code = write(tmp_path / "code", {"inference.py": ""})
    (code / "key").symlink_to(outside / "key")
    for flags in [["--keep", "key"], ["--keep", "data"], ["--code", code]]:
        assert "leads out" in failure(pack(model, out, "--force", *flags))
    (model / "vocab.txt").symlink_to("key")
    assert "vocab.txt is a link that leads out" in failure(pack(model, out, "--force"))


def test_but_into_the_hubs_cache(model, out, tmp_path):
    expected = files_in(model)
    shared = write(tmp_path / "hub/blobs", {".huggingface-shared-blobs": "1"})
    (own := tmp_path / "hub/models--a--b/blobs").mkdir(parents=True)
    for blobs, name in [(own, "config.json"), (shared, WEIGHTS)]:
        (model / name).symlink_to((model / name).rename(blobs / "0123"))
    assert contents(packed(model, out)) == expected


def test_what_was_private_stays_so(model, out, tmp_path):
    def others_can_read(path):
        return bool(path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))

    usual = others_can_read(write(tmp_path, {"usual": ""}) / "usual")
    assert others_can_read(packed(model, out)) == usual
    (model / WEIGHTS).chmod(0o600)
    assert not others_can_read(packed(model, out))
    packed(model, f"{tmp_path}/files/", "--dtype", "float16")
    assert not others_can_read(tmp_path / "files" / WEIGHTS)
    assert others_can_read(tmp_path / "files/config.json") == usual
