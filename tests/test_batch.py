"""`plimsoll batch` on local files: what goes in, what comes out, and shards."""

import csv
import gzip
import json
import os
import pty
import subprocess
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
from batching import TINY_JOB, UNMARKED, batch, cause, parse_lines, prompts, write_lines
from conftest import (
    BINARY,
    CASES,
    COWS,
    COWS_ANSWER,
    T5,
    TEA,
    TEA_ANSWER,
    TINY,
    TINY_T5,
    environment,
    plimsoll,
)

TEXTS = prompts(40)


def outputs(result):
    return [line["output"] for line in parse_lines(result.stdout)]


def rows(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", TEXTS)


@pytest.fixture(scope="module")
def expected():
    return outputs(batch("-", "-", *TINY_JOB, stdin="\n".join(TEXTS)))


def test_records_get_the_toolkits_answers_in_order(tmp_path):
    task = "text2text-generation"
    cases = [case for case in CASES.values() if (case["model"], case["task"]) == (T5, task)]
    requests = [case["request"] | {"id": case["id"]} for case in cases]
    source, output = write_lines(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    result = batch(source, output, "--model", T5, "--dtype", "float32", *UNMARKED, code=4)
    lines = parse_lines(output.read_text())
    for index, (case, line) in enumerate(zip(cases, lines, strict=True)):
        assert (line["index"], line["id"]) == (index, case["id"])
        if case["status"] == 200:
            assert line["output"] == case["response"], case["id"]
        else:
            assert line["error"]["message"].startswith(f"line {index + 1}: ")
    errors = sum(case["status"] != 200 for case in cases)
    assert f"{len(cases)} records, {errors} in error; " in cause(result) and not result.stdout


def test_a_line_holds_exactly_what_is_known_of_its_record(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(
        '{"id": 123456789012345678901234567890, "inputs": "a"}\n\n{"inputs": \n'
        '{"id": "b", "inputs": "abcdef", "parameters": {"truncate": 3}, "top_p": 0.5}\n'
    )
    first, bad, last = parse_lines(batch(source, "-", *TINY_JOB, code=4).stdout)
    assert (list(first), first["id"]) == (["index", "id", "output"], 123456789012345678901234567890)
    assert list(bad) == ["index", "error"] and bad["error"]["message"].startswith(
        "line 3: not JSON"
    )
    assert "`top_p` was ignored" in last["notices"][0] and "truncated" in last["notices"][1]


def test_each_record_has_a_seed_from_the_jobs_and_its_index():
    def sample(*flags, own=None):
        record = json.dumps({"inputs": "same", "parameters": {"seed": own}})
        return outputs(batch("-", "-", *TINY_JOB, *flags, stdin=f"{record}\n" * 2))

    first = sample()
    assert first == sample("--seed", 0) and first[0] != first[1]
    assert not any(answer in first for answer in sample("--seed", 1))
    assert sample(own=5) == sample("--seed", 1, own=5)[:1] * 2


def test_a_folder_is_its_files_in_order_of_name(tmp_path, expected):
    folder = tmp_path / "in"
    (folder / "b").mkdir(parents=True)
    (folder / "a.csv").write_text("n;Prompt\n" + "".join(f"1;{text}\n" for text in TEXTS[:10]))
    (folder / "b/1.json.gz").write_bytes(gzip.compress(json.dumps(TEXTS[10:20]).encode()))
    (folder / "b/2").write_text("\n".join(TEXTS[20:]), encoding="utf-16")
    (folder / "c.jsonl").write_text("{")
    for name in ["_SUCCESS", ".hidden", "README.md"]:
        (folder / name).write_text("not a prompt")
    result = batch(folder, "-", *TINY_JOB, code=4)
    *good, bad = parse_lines(result.stdout)
    assert [line["output"] for line in good] == expected
    assert bad["error"]["message"].startswith("line 1 of c.jsonl: ")
    assert "README.md is skipped" in result.stderr
    assert "put it elsewhere" in cause(batch(folder, folder / "new/out", *TINY_JOB, code=2))


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd"])
def test_parquet(tmp_path, expected, compression):
    table = pyarrow.table(
        {"id": range(41), "text": [*TEXTS, None], "tags": [["a"], []] * 20 + [None]}
    )
    source = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(table, source, compression=compression, row_group_size=16)
    *good, bad = parse_lines(batch(source, "-", *TINY_JOB, code=4).stdout)
    assert [(line["id"], line["output"]) for line in good] == [*enumerate(expected)]
    assert bad["error"] == {"message": "row 41: `text` is null"}


def test_a_compression_that_is_lacking_is_named(tmp_path):
    source = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), source, compression="brotli")
    assert "brotli" in cause(batch(source, "-", *TINY_JOB, code=1)).lower()


def test_a_table_comes_back_with_its_columns_beside_the_answer(tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    order, text = TEA.split(": ")
    source.write_text(
        f'order;text;output\n{order};{text};=1+1\n{order};{text};"é, ""b""\nc"\n-1;a;b;c\n',
        encoding="cp1252",
    )
    flags = ["--template", "{Order}: {text}", "--parameters", '{"confidence": true}']
    batch(source, output, "--model", T5, *flags, code=4)
    first, second, bad = rows(output)
    assert list(first) == [
        "order",
        "text",
        "output",
        "output_2",
        "confidence_score",
        "error",
        "notices",
        *["label", "score", "finish_reason", "input_tokens", "generated_tokens"],
    ]
    assert (first["output_2"], first["output"], first["error"]) == (TEA_ANSWER, "'=1+1", "")
    assert second["output"] == 'é, "b"\nc' and 0 < float(second["confidence_score"]) < 1
    assert bad["error"].startswith("line 5: the row has 4 cells") and not bad["output_2"]


def test_an_answer_that_a_spreadsheet_would_run_stays_text(tmp_path):
    parameters = {"grammar": {"type": "regex", "value": "-A1"}, "return_full_text": False}
    output = tmp_path / "out.tsv"
    batch("-", output, "--model", TINY, "--parameters", json.dumps(parameters), stdin="a")
    assert [row["output"] for row in rows(output, delimiter="\t")] == ["'-A1"]


def test_the_task_names_the_answer():
    flags = ["--model", T5, "--task", "summarization", "--parameters", '{"prefix": ""}']
    [[answer]] = outputs(batch("-", "-", *flags, stdin=COWS))
    assert list(answer) == ["summary_text"]
    assert outputs(batch("-", "-", "--model", T5, stdin=COWS)) == [
        [{"generated_text": COWS_ANSWER}]
    ]


@pytest.mark.parametrize(
    ("output", "flags", "variables", "words"),
    [
        ("out", ["--column", "a", "--template", "{a}"], {}, "cannot both"),
        ("out", ["--column", "body"], {}, "`body`"),
        ("out", ["--shard", "2/2"], {}, "counts from 0"),
        ("out", ["--shards", 2], {}, "JOB_COMPLETION_INDEX"),
        ("out", [], {"JOB_COMPLETION_INDEX": 1}, "--shards"),
        ("out", ["--encoding", "klingon"], {}, "klingon"),
        ("out.xlsx", [], {}, ".xlsx"),
        ("in.jsonl", [], {}, "--output"),
    ],
)
def test_wrong_usage_writes_nothing(tmp_path, source, output, flags, variables, words):
    before = source.read_text()
    result = batch(source, tmp_path / output, *TINY_JOB, *flags, code=2, **variables)
    assert words in cause(result)
    assert (list(tmp_path.iterdir()), source.read_text()) == ([source], before)


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", prompts(100_000))
    command = [BINARY, "batch", "--input", source, "--output", tmp_path / "out", *TINY_JOB]
    screen, terminal = pty.openpty()
    env, shown = environment({"TERM": "xterm"}), b""
    with subprocess.Popen(list(map(str, command)), stderr=terminal, env=env) as process:
        os.close(terminal)
        with suppress(OSError):
            while b" left" not in shown:
                shown += os.read(screen, 1 << 16)
        process.kill()
    os.close(screen)
    assert b"/100000 records" in shown and b"/s, " in shown and "░".encode() in shown


class TestShards:
    @staticmethod
    def merge(output, *shards, code=0):
        result = plimsoll("batch", "merge", "--output", output, *shards)
        assert result.returncode == code, result.stderr
        return result

    @pytest.mark.parametrize("ending", ["jsonl", "csv"])
    def test_merged_they_are_the_whole_job(self, tmp_path, ending):
        source = write_lines(tmp_path / "in.jsonl", [*TEXTS, 'two\n"lines"', 7])
        whole, merged, pattern = (tmp_path / f"{n}.{ending}" for n in ["all", "out", "s{shard}"])
        batch(source, whole, *TINY_JOB, code=4)
        batch(source, pattern, *TINY_JOB, "--shard", "0/3")
        batch(source, pattern, *TINY_JOB, "--shards", 3, JOB_COMPLETION_INDEX=1)
        batch(source, pattern, *TINY_JOB, "--shard", "2/3", code=4)
        assert "42 records, 1 in error" in cause(self.merge(merged, pattern, code=4))
        assert merged.read_bytes() == whole.read_bytes()
        merged.unlink()
        self.merge(merged, *sorted(tmp_path.glob("s*"), reverse=True), code=4)
        assert merged.read_bytes() == whole.read_bytes()

    def test_a_shard_may_have_no_record(self, tmp_path):
        for shard in ["0/2", "1/2"]:
            batch("-", tmp_path / "{shard}.csv", *TINY_JOB, "--shard", shard, stdin="only")
        self.merge(tmp_path / "out.csv", tmp_path / "{shard}.csv")
        assert [row["text"] for row in rows(tmp_path / "out.csv")] == ["only"]

    def test_a_record_that_is_missing_or_twice_there_stops_the_merge(self, tmp_path, source):
        def shard(name, number, *flags):
            batch(source, tmp_path / name, *TINY_JOB, "--shard", number, *flags)
            return tmp_path / name

        def refusal(*shards):
            return cause(self.merge(tmp_path / "out", *shards, code=1))

        first, second = shard("a", "0/2"), shard("b", "1/2")
        assert "shard 1/2 is missing" in refusal(first)
        assert "shard 0/2 is missing" in refusal(second)
        assert "twice" in refusal(first, first, second)
        assert "is 1/3" in refusal(first, shard("c", "1/3"))
        assert "--seed" in refusal(first, shard("d", "1/2", "--seed", 9))
        second.write_text("".join(second.read_text().splitlines(keepends=True)[:-1]))
        assert "has changed" in refusal(first, second)
        batch(source, tmp_path / "e", "--model", TINY_T5, "--shard", "1/2")
        (tmp_path / "e.progress").unlink()
        assert "e.progress" in refusal(first, tmp_path / "e")
        assert not (tmp_path / "out").exists()


def test_a_slip_in_a_flag_gets_its_own_fix(tmp_path):
    (table := tmp_path / "in.csv").write_text("id,prompt\n1,hello\n")
    for source, output, flags, fix in [
        (tmp_path / "*.csv", "-", [], "give the folder"),
        (table, f"{tmp_path}/out/", [], "out/answers.jsonl"),
        (table, "-", ["--template", "{promt}"], "names in --template"),
    ]:
        assert fix in cause(batch(source, output, *TINY_JOB, *flags, code=2))
