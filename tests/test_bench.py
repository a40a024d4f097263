"""The benchmark's arithmetic and its pages, with engines that only pretend."""

import subprocess
import sys
from pathlib import Path

import common
import fidelity
import pages
import pytest
import report
import rounds
import run
from common import Workload, asking, cached, markdown, remembered
from engines import Engine, Settings, Stopped
from watched import Failure

SETTINGS = Settings(Path("unused"), 1)
ONE_REQUEST = Workload("one", "model", 1, 3, [asking("a b c", 2)])


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)


def test_a_ratio_is_to_the_fastest_peer_of_each_round():
    speeds = {"ours": [12, 20, 60], "a": [6, 2, 10], "b": [3, 5, 20], "once": [1]}
    assert rounds.ratio(speeds, "ours", ["a", "b", "once"]) == 3


def test_turns_reverse_and_only_peers_that_contend_go_on():
    speeds, order = {"ours": 1, "best": 9, "near": 7, "far": 5, "wide": 2}, []

    def speed(name):
        order.append(name)
        return speeds[name]

    rounds.alternate("test", [*speeds], speed, 3, [["best", "near", "far", "wide"], ["wide"]])
    kept = ["ours", "best", "near", "wide"]
    assert order == [*speeds, *reversed(kept), *kept]


def test_quantized_weights_meet_every_peer_and_others_their_like():
    names = ["plimsoll:int8", "openvino:int8", "openvino:float16", "llama.cpp:bfloat16"]
    assert run.rivals("plimsoll:int8", names) == names[1:]
    assert run.rivals("plimsoll:bfloat16:avx2", names) == names[2:]


def test_tokens_after_the_first_difference_are_not_judged():
    assert fidelity.same_share([[1, 2, 3], [1, 9, 3]], [[1, 2, 3], [1, 2, 3]]) == 4 / 5


def test_a_ruined_peer_is_followed_by_its_next_precision(monkeypatch):
    monkeypatch.setattr(fidelity, "agreement", lambda name, *_: 0.5 if "int" in name else 1)
    shares = fidelity.judge(["plimsoll:int4", "openvino:int8"], "a/model", SETTINGS)
    assert list(shares) == ["plimsoll:int4", "openvino:int8", "openvino:float16"]
    table = fidelity.table({"a/model": shares})
    assert "| OpenVINO int8 | 50%, ruined |" in table and "| Plimsoll int4 | 50% |" in table


def test_an_engine_that_generates_too_little_fails():
    with pytest.raises(Failure, match="generated 1 tokens"):
        run.timed(Engine(lambda _: [[7]], 0), ONE_REQUEST, None)


def test_a_hopeless_peer_is_stopped_but_one_that_dies_is_a_failure():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:

        def generate(_):
            child.wait()
            raise Stopped

        assert run.timed(Engine(generate, child.pid), ONE_REQUEST, 0.05) is None
        with pytest.raises(Stopped):
            run.timed(Engine(generate, child.pid), ONE_REQUEST, 60)


def test_what_was_half_written_is_not_cached(tmp_path):
    def write(path):
        path.write_text("graph")
        path.with_suffix(".bin").write_text("weights")

    with pytest.raises(ZeroDivisionError):
        cached(tmp_path / "a.xml", lambda path: (write(path), 1 / 0))
    assert not (tmp_path / "a.xml").exists()
    cached(tmp_path / "a.xml", write)
    assert sorted(it.name for it in tmp_path.iterdir()) == ["a.bin", "a.xml"]


def test_a_choice_is_remembered_for_one_question_on_one_processor(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "CACHE", tmp_path)
    assert [remembered("choice", "a", lambda it=it: it) for it in (1, 2)] == [1, 1]
    assert remembered("choice", "b", lambda: 3) == 3
    monkeypatch.setattr(common, "machine", lambda: "another")
    assert remembered("choice", "a", lambda: 4) == 4


@pytest.fixture
def copies(tmp_path, monkeypatch):
    for name in ("PAGE", "README"):
        copy = tmp_path / name
        copy.write_text(getattr(report, name).read_text())
        monkeypatch.setattr(report, name, copy)


def test_the_pages_state_their_source_once_unless_sections_differ(copies):
    for name in report.SECTIONS:
        report.write(name, "none", "here")
    assert report.PAGE.read_text().count("Every figure was measured here.") == 1
    report.write("edge", "none", "there")
    page = report.PAGE.read_text()
    assert "Every figure was" not in page and "- Measured there: `edge`." in page


def test_the_headline_is_taken_from_the_tables(copies, monkeypatch):
    monkeypatch.setattr(run.Result, "roofline_cell", lambda *_: "")
    speeds = {"plimsoll:int8": [10.0], "openvino:int8": [2.0], "ctranslate2:int8": [4.0]}
    result = run.Result(ONE_REQUEST, speeds, ceilings=[{"bytes": 1e9}])
    for name in report.SECTIONS:
        report.write(name, "none", "here")
    report.write("speed", run.table([result]), "here")
    rows = [["", "Over"], ["a-task, float32", "**9.00**"], ["a-task, int8", "**1.25**"]]
    report.write("no-vnni-encoders", markdown(rows), "here")
    assert pages.rows(report.README.read_text(), "headline") == [
        ["int8, over the fastest peer", "one", "task"],
        ["All instructions", "2.50", ""],
        ["Without VNNI", "", "1.25"],
    ]


def test_a_missing_marker_is_named():
    with pytest.raises(Failure, match="<!-- speed -->"):
        pages.filled("# Performance\n", "speed", "figures")


def test_a_section_that_fails_keeps_its_table_and_spares_the_rest(copies, tmp_path, monkeypatch):
    (tmp_path / "misses.py").write_text("print('A title\\n| a |\\n| --- |\\n| 7 |'); exit(1)")
    sections = {"adapters": report.script("misses.py", report.ROUNDS), "edge": lambda *_: "later"}
    monkeypatch.setattr(report, "HERE", tmp_path)
    monkeypatch.setattr(report, "SECTIONS", sections)
    monkeypatch.setattr(sys, "argv", ["report.py", "--binary=unused"])
    with pytest.raises(Failure, match="failed: adapters$"):
        report.main()
    page = report.PAGE.read_text()
    assert "| 7 |\n\nRounds: 1.\n<!-- /adapters -->" in page and "later\n<!-- /edge -->" in page
