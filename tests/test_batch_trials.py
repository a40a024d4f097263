"""`batch --limit` and `--compare`."""

import json

import pytest
from batching import TINY_JOB, batch, cause, parse_lines, prompts, write_lines
from conftest import TINY, plimsoll

LABELS = ["--model", TINY, "--dtype", "float32", "--choices", "a,b,c"]


@pytest.fixture
def source(tmp_path):
    return write_lines(
        tmp_path / "in.jsonl", [{"id": f"r{n}", "text": text} for n, text in enumerate(prompts(30))]
    )


def trial(source, *flags, code=0):
    result = plimsoll("batch", "--input", source, *flags)
    assert result.returncode == code, result.stderr
    return result


def test_a_trial_is_a_spread_of_the_job_and_never_stands_in_its_way(source, tmp_path):
    output = tmp_path / "out.jsonl"
    report = json.loads(batch(source, output, *TINY_JOB, "--limit", 4, "--json").stdout)
    tried = parse_lines(output.read_text())
    assert [line["index"] for line in tried] == [3, 11, 18, 26]
    assert (report["records"], report["of_records"]) == (4, 30)
    [run] = report["runs"]
    assert 4 < run["estimated_seconds"] / run["seconds"] < 12
    batch(source, output, *TINY_JOB)
    whole = parse_lines(output.read_text())
    assert len(whole) == 30 and tried == [whole[line["index"]] for line in tried]
    assert "--overwrite" in cause(batch(source, output, *TINY_JOB, "--limit", 4, code=1))
    for limit in [1, 29, 30, 31]:
        assert len(parse_lines(batch(source, "-", *TINY_JOB, "--limit", limit).stdout)) == min(
            limit, 30
        )


def test_the_report_shows_rendered_prompts_as_text(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["red \x1b[31m"])
    report = trial(source, *LABELS, "--system", "RULES", "--limit", 5).stdout
    assert "RULES" in report and "red \\u{1b}[31m" in report and "\x1b" not in report
    assert "the whole job is estimated at" in report


def test_a_comparison_reports_what_two_jobs_would_show(source):
    other = ["--quantize", "int4", "--template", "Q: {text}"]
    first, second = (
        [
            line["output"][0]["choices"]
            for line in parse_lines(batch(source, "-", *LABELS, *flags).stdout)
        ]
        for flags in ([], other)
    )
    changed = [n for n in range(30) if first[n][0]["label"] != second[n][0]["label"]]
    moved = [
        abs(a[0]["score"] - next(it["score"] for it in b if it["label"] == a[0]["label"]))
        for a, b in zip(first, second, strict=True)
    ]
    flags = [*LABELS, "--compare", "--quantize int4 --template 'Q: {text}'"]
    report = json.loads(trial(source, *flags, "--json").stdout)
    comparison = report["comparison"]
    assert comparison["changed"] == len(changed) > 0
    assert [(row["index"], row["id"]) for row in comparison["rows"]] == [
        (n, f"r{n}") for n in changed
    ]
    spread = {"records": 30, "mean": sum(moved) / 30, "largest": max(moved)}
    assert comparison["distances"] == {"difference in a score": pytest.approx(spread)}
    exact, small = report["runs"]
    assert exact["weights_bytes"] > small["weights_bytes"] and "int4" in small["precision"]
    assert (
        "0 of 9 answers changed"
        in trial(source, *LABELS, "--limit", 9, "--compare", "--threads 1").stdout
    )


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--compare", "int8"], "takes flags as a shell would"),
        (["--compare", "--quantize int9"], "--quantize cannot be `int9`"),
        (["--compare", "--limit 3"], "is for both runs"),
        (["--limit", 3, "--shard", "0/2"], "cannot both be given"),
        (["--output", "-", "--json"], "--json is for the report"),
    ],
)
def test_a_mistake_is_refused_before_any_record_runs(source, flags, problem):
    result = trial(source, *LABELS, *flags, code=2)
    assert problem in cause(result) and "this run did" not in result.stderr


def test_the_second_run_keeps_the_firsts_parameters_and_ids_are_no_change(source, tmp_path):
    flags = ["--column", "text", "--compare", """--template {text} --parameters '{"top_k": 0}'"""]
    assert (
        "0 of 30 answers changed"
        in trial(source, *TINY_JOB[:4], "--parameters", '{"max_new_tokens": 2}', *flags).stdout
    )
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
    write_lines(source, [{"custom_id": "a", "url": "/v1/chat/completions", "body": body}])
    report = trial(source, "--model", TINY, "--compare", "--seed 0").stdout
    assert "0 of 1 answers changed" in report and "user: a" in report and "length limit" in report
