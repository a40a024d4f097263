"""`plimsoll pack` never writes to an input, and replaces nothing unless it is told to."""

import os

import pytest
from buckets import Bucket
from packing import WEIGHTS, contents, copy_model, failure, files_in, hub, pack, packed, tar, write


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "work/model")


def test_not_even_force_writes_to_an_input(model, tmp_path):
    work = write(model.parent, {"code/inference.py": "", "model/data/train.csv": "a"})
    archive = tar(model)
    (work / "soft").symlink_to(archive)
    (work / "door").symlink_to(model)
    os.link(archive, work / "hard")
    os.link(model / WEIGHTS, work / "weights.tar.gz")
    before = files_in(work)
    of_folder = (
        f"model/{WEIGHTS} door/{WEIGHTS} absent/../model/{WEIGHTS} weights.tar.gz model/ ./ \
        door/ model/data/ model/data/train.csv model/pytorch_model.bin code/inference.py code/"
    )
    for source, outputs in [(archive, "model.tar.gz soft hard ./"), (model, of_folder)]:
        for output in outputs.split():
            flags = ["--force", *["--code", work / "code"] * output.startswith("code")]
            result = pack(source, f"{work}/{output}", *flags, HF_HUB_CACHE=tmp_path / "cache")
            assert "would write over the input" in failure(result, 2), output
    assert files_in(work) == before


def test_nor_to_the_hubs_cache(model):
    with hub(model) as variables:
        result = pack("owner/model", f"{variables['HF_HUB_CACHE']}/", "--force", **variables)
    assert "would write over the input" in failure(result, 2)


def test_an_output_that_exists_needs_force(model, tmp_path):
    out = write(tmp_path / "out", {"a.tar.gz": "earlier", "files/pytorch_model.bin": "earlier"})
    before = files_in(out)
    for name in ["a.tar.gz", "files/"]:
        assert "--force" in failure(pack(model, f"{out}/{name}"))
    assert "other folders rather than a model" in failure(pack(model, f"{out}/", "--force"))
    assert files_in(out) == before
    packed(model, f"{out}/files/")
    assert contents(packed(model, out / "a.tar.gz")) == files_in(out / "files") == files_in(model)
    assert sorted(os.listdir(out)) == ["a.tar.gz", "files"]


def test_only_our_own_partial_output_is_taken_over(model, tmp_path):
    others = {"files.partial/notes.txt": b"mine", "a.tar.gz.partial": b"mine"}
    left = ["files.2.partial/.plimsoll-pack-1", "files.2.partial/.new/cut.bin"]
    out = write(tmp_path / "out", others | dict.fromkeys(left, ""))
    for name in ["files/", "a.tar.gz"]:
        packed(model, f"{out}/{name}")
    assert files_in(out).items() >= others.items() and files_in(out / "files") == files_in(model)
    assert not (out / "files.2.partial").exists()


def test_the_same_holds_on_s3(model, tmp_path):
    with Bucket() as s3:
        variables = s3.variables | {"HF_HUB_CACHE": tmp_path / "cache"}
        archive = s3.put("a/model.tar.gz", "earlier")
        s3.put("files/pytorch_model.bin", "earlier")
        folder = s3.url("files/")
        for output in [archive, folder]:
            assert "--force" in failure(pack(model, output, **variables))
        assert "other folders" in failure(pack(model, s3.url(""), "--force", **variables))
        assert [s3.text(name) for name in s3.names()] == ["earlier"] * 2
        for output in [archive, folder]:
            packed(model, output, **variables)
        names = s3.names()
        assert set(names) == {"a/model.tar.gz", *[f"files/{it}" for it in files_in(model)]}
        for source, output in [
            (archive, archive),
            (archive, s3.url("a/")),
            (s3.url("files"), folder),
            (folder, folder + WEIGHTS),
        ]:
            result = pack(source, output, "--force", **variables)
            assert "would write over the input s3://" in failure(result, 2)
        assert s3.names() == names
