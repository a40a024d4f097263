"""The wheel's Python API, over the binary under test. `test_install.py` builds the wheel."""

import datetime
import os
import signal
import subprocess
import sys
import threading

import numpy
import pandas
import polars
import psutil
import pyarrow
import pytest
from batching import batch, parse_lines, prompts, write_lines
from conftest import BINARY, ROOT, TINY, wait_for

sys.path.insert(0, str(ROOT / "python"))
import plimsoll_server as plimsoll  # noqa: E402

TASKS = ROOT / "tests/fixtures/tasks"
TEXTS = prompts(5)


@pytest.fixture(autouse=True, scope="module")
def installed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plimsoll.child, "binary", lambda: BINARY)
        patch.delenv("PLIMSOLL_BINARY", raising=False)
        yield


@pytest.fixture(scope="module")
def model(installed):
    with plimsoll.Model(
        TINY, progress=False, parameters={"max_new_tokens": 4, "whole_answers": False}
    ) as model:
        yield model


def outputs(tmp_path, records, *flags):
    source = write_lines(tmp_path / "in.jsonl", records)
    return [line["output"] for line in parse_lines(batch(source, "-", *flags).stdout)]


def test_every_kind_of_data_gets_batchs_answers_in_order(model, tmp_path):
    expected = outputs(tmp_path, TEXTS, "--model", TINY, "--parameters", '{"max_new_tokens": 4}')
    expected = [output[0]["generated_text"] for output in expected]
    for data in [
        TEXTS,
        iter(TEXTS),
        numpy.array(TEXTS),
        pandas.Series(TEXTS),
        polars.Series(TEXTS),
        pyarrow.array(TEXTS),
    ]:
        assert model.generate(data) == expected
    columns = {"body": TEXTS, "day": [datetime.date(2026, 1, 2)] * 5}
    for table in [pandas.DataFrame(columns), polars.DataFrame(columns), pyarrow.table(columns)]:
        assert model.generate(table, column="body") == model.chat(table, column="body") == expected
        dated = model.generate([f"2026-01-02 {text}" for text in TEXTS])
        assert model.generate(table, template="{day} {Body}") == dated
    assert model.chat([[{"role": "user", "content": text}] for text in TEXTS]) == expected
    prices = pandas.DataFrame({"price": [19.99]}, dtype="float32")
    for table in [prices, polars.from_pandas(prices), pyarrow.table(prices)]:
        assert (
            "user: 19.99\n" in model.trial(table, template="{price}").data["samples"][0]["prompt"]
        )
    with pytest.raises(TypeError, match="a row must be one text"):
        model.generate([["a", "b"]])
    assert model.generate([]) == []
    with pytest.raises(TypeError, match="a list or a table"):
        model.generate("one text")


def test_labels_have_scores_and_a_bad_row_fails_alone(model, tmp_path):
    [[expected]] = outputs(tmp_path, ["a"], "--model", TINY, "--choices", '["x, y", "z"]')
    frame = pandas.DataFrame({"text": pandas.array([None, "a"], "string")}, index=[9, 4])
    with pytest.warns(UserWarning, match="1 of 2 rows have `.errors`"):
        labels = model.choose(frame, ["x, y", "z"], max_new_tokens=None)
    assert labels == [None, expected["generated_text"]] and labels.errors == {0: "`text` is null"}
    assert labels.distributions[1] == {it["label"]: it["score"] for it in expected["choices"]}
    assert labels.to_pandas().loc[4, "score"] == labels.scores[1] == expected["choices"][0]["score"]


def test_a_failed_call_names_its_cause_and_leaves_the_model_loaded(model):
    with pytest.raises(plimsoll.Error, match="has no `body`") as failure:
        model.generate([{"text": "a"}], column="body")
    assert failure.value.code == 2 and len(model.generate(["a"])) == 1
    with pytest.raises(plimsoll.Error, match="--quantise"):
        plimsoll.Model(TINY, quantise="int8")


def test_encoders_embed_classify_and_rank(tmp_path, capfd):
    bert, ranker = TASKS / "bert", TASKS / "bert-ranker"
    vectors = outputs(tmp_path, TEXTS, "--model", bert, "--task", "sentence-embeddings")
    labels = outputs(tmp_path, TEXTS, "--model", bert, "--task", "text-classification")
    with plimsoll.Model(bert) as model:
        with pytest.warns(UserWarning):
            array = model.embed([*TEXTS, ""])
        assert array[:5].tolist() == [it["embeddings"] for it in vectors]
        assert numpy.isnan(array[5]).all() and list(array.errors) == [5]
        best = model.classify(TEXTS)
        assert list(zip(best, best.scores, strict=True)) == [
            (it[0]["label"], it[0]["score"]) for it in labels
        ]
        assert set(model.classify(TEXTS, ["a", "b"])) <= {"a", "b"}
    assert "6/6" in capfd.readouterr().err
    scores = outputs(
        tmp_path,
        [{"inputs": ["q", text]} for text in TEXTS],
        "--model",
        ranker,
        "--task",
        "sentence-ranking",
    )
    with plimsoll.Model(ranker, progress=False) as model:
        assert model.rank("q", TEXTS) == [it["scores"] for it in scores]


def test_trials_and_plans_draw_themselves_and_text_stays_text(model):
    trial = model.trial(["<b>bold</b>"] * 9, limit=2, compare="--quantize int8")
    assert len(trial.data["runs"]) == 2 and "&lt;b&gt;bold" in trial._repr_html_()
    plan = plimsoll.plan(TINY)
    assert plan.fits and plan.data["host"]["planned_bytes"] > 0 and "fits" in repr(plan)
    assert plan._repr_html_().count("<") == 2
    assert not plimsoll.plan(TINY, memory="10MB").fits


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_interrupt_leaves_no_process_and_the_model_comes_back():
    with plimsoll.Model(TINY, progress=False, max_batch_size=1) as model:
        child = psutil.Process(model._child._process.pid)
        processes = [child, *child.children(recursive=True)]
        main = threading.main_thread().ident
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Timer(0.5, signal.pthread_kill, [main, signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate(["a"] * 20_000, min_new_tokens=100, max_new_tokens=100)
        signal.signal(signal.SIGUSR1, previous)
        wait_for(lambda: all(map(is_gone, processes)))
        assert len(processes) > 1 and len(model.choose(["a"], ["b", "c"])) == 1
    with pytest.raises(ValueError, match="closed"):
        model.generate(["a"])


KERNEL = """
import os, sys, time, plimsoll_server as plimsoll
plimsoll.child.binary = lambda: sys.argv[1]
model = plimsoll.Model(sys.argv[2], max_batch_size=1)
# A worker of a pool outlives its parent, with a copy of every pipe.
if (worker := os.fork()) == 0:
    while not os.path.exists(sys.argv[3]):
        time.sleep(0.05)
    os._exit(0)
model.generate(["a"] * 20_000, min_new_tokens=100, max_new_tokens=100)
"""


def test_a_dead_kernel_leaves_no_process(tmp_path):
    variables = os.environ | {"PYTHONPATH": str(ROOT / "python"), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", KERNEL, BINARY, TINY, tmp_path / "stop"],
        env=variables,
        stderr=subprocess.DEVNULL,
    ) as kernel:
        try:
            wait_for(lambda: list(tmp_path.glob("*/out.jsonl.progress")), 60)
            children = psutil.Process(kernel.pid).children(recursive=True)
            processes = [child for child in children if KERNEL not in child.cmdline()]
        finally:
            kernel.kill()
    try:
        assert len(processes) > 1
        wait_for(lambda: all(map(is_gone, processes)))
    finally:
        (tmp_path / "stop").touch()
