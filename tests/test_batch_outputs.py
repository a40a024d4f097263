"""Output to analyse: Parquet, NumPy, a table's columns, and OpenAI's batch files."""

import json
import math

import numpy
import pandas
import pyarrow.parquet
import pytest
from batching import (
    SLOW_JOB,
    TINY_JOB,
    batch,
    cause,
    parse_lines,
    prompts,
    running,
    saved,
    while_crawling,
    write_lines,
)
from conftest import ROOT, TINY, plimsoll
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

BERT = ["--model", ROOT / "tests/fixtures/tasks/bert"]
EMBED = [*BERT, "--task", "sentence-embeddings"]
PLAIN = ["label", "score", "finish_reason", "input_tokens", "generated_tokens"]


def merged(source, output, *flags):
    """The same job in three shards."""
    parts = output.with_name("part-{shard}" + output.suffix)
    for shard in range(3):
        plimsoll("batch", "--input", source, "--output", parts, "--shard", f"{shard}/3", *flags)
    plimsoll("batch", "merge", "--output", output, *sorted(output.parent.glob("part-*")))
    return output.read_bytes()


def test_parquet_has_typed_columns_and_is_the_same_resumed_or_merged(tmp_path):
    records = [
        {"n": n, "text": text, "price": n or 0.5, "tags": ["a"]}
        for n, text in enumerate(prompts(300))
    ]
    records[7]["text"] = None
    source, whole = write_lines(tmp_path / "in.jsonl", records), tmp_path / "whole.parquet"
    batch(source, whole, *TINY_JOB, code=4)
    table = pyarrow.parquet.read_table(whole)
    assert table.column_names == [
        *records[0],
        "output",
        "confidence_score",
        "error",
        "notices",
        *PLAIN,
    ]
    kinds = [str(table[name].type) for name in ["n", "price", "tags", "score", "input_tokens"]]
    assert kinds == ["int64", "double", "string", "double", "int64"]
    lines = parse_lines(batch(source, "-", *TINY_JOB, code=4).stdout)
    texts = [line["output"][0]["generated_text"] if "output" in line else None for line in lines]
    assert table["output"].to_pylist() == texts and "`text` is null" in table["error"][7].as_py()

    stopped = tmp_path / "stopped.parquet"
    with running(source, stopped, *SLOW_JOB) as process:
        while_crawling(process, lambda: saved(stopped))
    assert not stopped.exists()
    batch(source, stopped, *TINY_JOB, code=4)
    assert (
        stopped.read_bytes()
        == whole.read_bytes()
        == merged(source, tmp_path / "all.parquet", *TINY_JOB)
    )


def test_parquet_rounds_no_number_and_loses_none(tmp_path):
    long = 2**53 + 1
    numbers = {"ids": [1, long], "ratio": [math.inf, 0.5], "small": [-math.inf, 2.0]}
    table = pandas.DataFrame({"text": prompts(2), **numbers}).astype({"small": "float32"})
    table.to_parquet(tmp_path / "in.parquet")
    batch(tmp_path / "in.parquet", tmp_path / "same.parquet", *TINY_JOB)
    assert (
        pyarrow.parquet.read_table(tmp_path / "same.parquet", columns=[*numbers]).to_pydict()
        == numbers
    )

    records = [{"text": "a", "mixed": number} for number in [long, 0.5]]
    batch(write_lines(tmp_path / "in.jsonl", records), tmp_path / "mixed.parquet", *TINY_JOB)
    mixed = pyarrow.parquet.read_table(tmp_path / "mixed.parquet")["mixed"]
    assert mixed.to_pylist() == [str(long), "0.5"]


def test_nested_infinities_and_bytes_are_read_from_parquet_as_they_are(tmp_path):
    columns = {
        "text": prompts(2),
        "key": [math.inf, -math.inf],
        "doubles": [[math.inf, 1.5], [-math.inf]],
        "floats": pyarrow.array([[math.inf, 0.1], []], pyarrow.list_(pyarrow.float32())),
        "point": [{"x": math.inf}, {"x": 1.5}],
        "map": pyarrow.array([[("x", -math.inf)], []], pyarrow.map_("string", "double")),
        "hash": pyarrow.array([b"abcd", b"\0\xff\x10\x01"], pyarrow.binary(4)),
    }
    source = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(pyarrow.table(columns), source)
    batch(source, tmp_path / "out.parquet", *TINY_JOB)
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert found["hash"] == [it.hex() for it in columns["hash"].to_pylist()]
    nested = columns | {"floats": [[math.inf, 0.1], []], "map": [{"x": -math.inf}, {}]}
    for name in ["doubles", "floats", "point", "map"]:
        assert [json.loads(cell) for cell in found[name]] == nested[name]

    batch(source, tmp_path / "out.jsonl", *TINY_JOB, "--id-column", "key")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["Infinity", "-Infinity"]


def test_whole_numbers_of_over_64_bits_keep_their_digits(tmp_path):
    keys = [10**30, 10**30 + 1, -(2**63) - 1]
    source = write_lines(tmp_path / "in.jsonl", [{"text": "a", "key": key} for key in keys])
    batch(source, tmp_path / "out.jsonl", *TINY_JOB, "--id-column", "key")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == keys
    batch(source, tmp_path / "out.parquet", *TINY_JOB)
    batch(source, tmp_path / "out.csv", *TINY_JOB)
    for table in [
        pandas.read_parquet(tmp_path / "out.parquet"),
        pandas.read_csv(tmp_path / "out.csv", dtype=str),
    ]:
        assert [*table["key"]] == [str(key) for key in keys]


def test_vectors_are_an_array_or_a_column_and_an_error_is_nan_until_it_is_retried(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ["a " * 200, "a b", "c"])
    vectors = [
        line["output"]["embeddings"] for line in parse_lines(batch(source, "-", *EMBED).stdout)
    ]
    output, strict = tmp_path / "e.npy", [*EMBED, "--long-input", "refuse"]
    batch(source, output, *strict, code=4)
    array = numpy.load(output)
    assert (
        array.dtype == "float32"
        and numpy.isnan(array[0]).all()
        and array[1:].tolist() == vectors[1:]
    )
    assert merged(source, tmp_path / "all.npy", *strict) == output.read_bytes()
    batch(source, output, *EMBED, "--retry-errors")
    assert numpy.load(output).tolist() == vectors
    batch(source, tmp_path / "e.parquet", *strict, code=4)
    assert pyarrow.parquet.read_table(tmp_path / "e.parquet")["output"].to_pylist() == [
        None,
        *vectors[1:],
    ]
    assert "holds a vector for each record" in cause(
        batch(source, tmp_path / "t.npy", *TINY_JOB, code=2)
    )


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_only_overwrite_replaces_what_is_not_the_jobs(tmp_path, name):
    source, output = write_lines(tmp_path / "in.jsonl", prompts(2)), tmp_path / name
    output.write_text("mine")
    assert (
        "--overwrite" in cause(batch(source, output, *TINY_JOB, code=1))
        and output.read_text() == "mine"
    )
    batch(source, output, *TINY_JOB, "--overwrite")
    first = output.read_bytes()
    assert "--overwrite" in cause(batch(source, output, *TINY_JOB, "--seed", 1, code=1))
    batch(source, output, *TINY_JOB, "--seed", 1, "--overwrite")
    assert output.read_bytes() != first
    output.write_text("edited")
    for flags in [[], ["--retry-errors"]]:
        batch(source, output, *TINY_JOB, "--seed", 1, *flags, code=1)
    assert output.read_text() == "edited"


@pytest.mark.parametrize(
    "flags",
    [[*BERT, "--task", "text-classification"], ["--model", TINY, "--choices", "yes,no"]],
    ids=["classifier", "choices"],
)
def test_a_label_and_its_score_are_plain_columns(tmp_path, flags):
    source = write_lines(tmp_path / "in.jsonl", [{"Key": "k", "text": "a b", "label": "gold"}])
    [line] = parse_lines(batch(source, "-", *flags, "--id-column", "key").stdout)
    [best, *_] = line["output"][0].get("choices", line["output"])
    batch(source, tmp_path / "out.csv", *flags)
    [row] = pandas.read_csv(tmp_path / "out.csv").to_dict("records")
    assert (line["id"], row["label"], row["label_2"]) == ("k", "gold", best["label"])
    assert math.isclose(row["score"], best["score"]) and row["input_tokens"] > 0
    assert "`Key`, `text`" in cause(batch(source, "-", *flags, "--id-column", "code", code=2))


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}}


def test_openais_batch_files_go_in_and_come_out_in_its_shapes(serve, tmp_path):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
    requests = [
        request("one", "/v1/chat/completions", **chat, seed=3),
        request("two", "/v1/chat/completions", **chat),
        request("bad", "/v1/chat/completions", **chat, top_p=7),
        request("text", "/v1/completions", prompt="a", max_tokens=2),
        request("response", "/v1/responses", input="a", max_output_tokens=2),
    ]
    source, output = write_lines(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    batch(source, output, "--model", TINY, code=4)
    lines = parse_lines(output.read_text())
    assert [list(line) for line in lines] == [["id", "custom_id", "response", "error"]] * 5
    assert [line["custom_id"] for line in lines] == [it["custom_id"] for it in requests]
    assert [line["response"]["status_code"] for line in lines] == [200, 200, 400, 200, 200]
    assert "top_p" in lines[2]["error"]["message"]
    server = serve("--model", TINY)
    expected = server.post("/v1/chat/completions", requests[0]["body"]).json()
    body = lines[0]["response"]["body"]
    assert ChatCompletion.model_validate(body) and body["choices"] == expected["choices"]
    assert merged(source, tmp_path / "all.jsonl", "--model", TINY) == output.read_bytes()
    remote = parse_lines(batch(source, "-", "--url", server.url, code=4).stdout)
    assert remote[1]["response"]["body"]["choices"] == lines[1]["response"]["body"]["choices"]

    stdin = json.dumps(request("vector", "/v1/embeddings", input=["a", "b"]))
    [line] = parse_lines(batch("-", "-", *EMBED, stdin=stdin).stdout)
    assert len(CreateEmbeddingResponse.model_validate(line["response"]["body"]).data) == 2
