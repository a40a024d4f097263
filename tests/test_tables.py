"""A table gives the same prompts to `batch` and to the server, or the same message."""

import datetime
import json
import shutil
import uuid
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from batching import batch, cause, parse_lines
from conftest import NOTICES, ROOT, TINY, TINY_T5, plimsoll, refusal, shared

# The answer is the prompt and then `!`, so it shows what was read.
ECHO = {"grammar": {"type": "regex", "value": "!"}, "return_full_text": True}
FLAGS = ["--model", TINY, "--compat", "toolkit", "--parameters", json.dumps(ECHO)]
OWN = '"{""return_full_text"": false}"'

READ = [
    ('inputs\n"Hi" she said\n', ['"Hi" she said']),
    ("question\na, b\n", ["a, b"]),
    ("Report\n\nprompt\na\n", ["a"]),
    ("Report;;\r\nn;Text;\r\n1; a ;\r\n;;\r\n2;b;note\r\n", ["a", "b"]),
    ("text\na\ninputs\nb\n", ["a", "inputs", "b"]),
    ('id\treview\r1\t"two\rlines"\r', ["two\nlines"]),
    (f"inputs,parameters\na,\nb,{OWN}\n", ["a", ""]),
    ("0,inputs\n1,a\n2,b\n", ["a", "b"]),
    ('id\ttext\tn\n1\t"two\nlines"\t2\n', ["two\nlines"]),
    ("," * 2000 + "text\n" + "1," * 2000 + "a\n", ["a"]),
]


@pytest.fixture(scope="module")
def server():
    yield from shared(*FLAGS)


def texts(results):
    return [result["generated_text"].removesuffix("!") for [result] in results]


def answers(result):
    return texts(line["output"] for line in parse_lines(result.stdout))


def test_the_same_prompts_both_ways(server, tmp_path):
    for number, (table, prompts) in enumerate(READ):
        assert texts(server.send(table, "text/csv").json()) == prompts, table
        (tmp_path / f"{number}.csv").write_bytes(table.encode())
    assert answers(batch(tmp_path, "-", "--raw", *FLAGS)) == [
        one for _, some in READ for one in some
    ]


@pytest.mark.parametrize(
    ("table", "words", "code"),
    [
        (",body,type\n0,Where is it,question\n1,It broke,no\n", "line 2 looks like the header", 2),
        ("review;stars\ngood;5\n", "no column is obviously the prompt", 2),
        ('id\ttext\n1\t"Great\n2\tb\n3\t27"\n', "line 2: a quote is closed only on line 4", 4),
        ('id\ttext\n\t"Great\n\tb\n\t27"\n', "line 2: a quote is closed only on line 4", 4),
        ('text\tn\tnote\n"Great\t1\nb\t0\n27"\t0\n', "line 2: a quote is closed only on line 4", 4),
        ("good\nbad\n\nquestion\nfine\n", "line 4 looks like the header", 2),
        ("text,parameters\na,\nb,cold\n", "line 3: `parameters` must be a JSON object", 4),
    ],
)
def test_the_same_message_both_ways(server, table, words, code):
    assert words in refusal(server.send(table, "text/csv"), 400)
    assert (
        words
        in batch("-", "-", "--raw", *FLAGS, "--input-format", "csv", stdin=table, code=code).stderr
    )


def test_of_two_candidates_batch_asks_and_the_server_names_its_choice(server):
    table = "prompt,text\na,b\n"
    assert "--column" in cause(batch("-", "-", "--raw", *FLAGS, stdin=table, code=2))
    response = server.send(table, "text/csv")
    assert texts(response.json()) == ["b"] and "`text` is taken" in response.headers[NOTICES]


def test_a_jobs_lone_record_is_not_taken_for_a_header(serve):
    response = serve(*FLAGS, SAGEMAKER_BATCH="true").send("Question", "text/csv")
    assert texts(parse_lines(response.text)) == ["Question"]


def test_a_column_of_parameters_does_not_change_the_answers_shape(serve):
    server = serve("--model", ROOT / "tests/fixtures/tasks/bert", "--task", "sentence-embeddings")
    expected = server.send("inputs\na\nb\n", "text/csv").json()
    assert server.send("inputs,parameters\na,\nb,\n", "text/csv").json() == expected
    own = '"{""long_input"": ""refuse""}"'
    assert server.send(f"inputs,parameters\na,\nb,{own}\n", "text/csv").json() == expected


def test_parquets_values_are_spelt_as_usual_and_a_folders_notes_are_left_out(tmp_path):
    nanos, key = pyarrow.timestamp("ns"), uuid.UUID(int=0xABC << 100)
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5)
    columns = {
        "at": pyarrow.array([-1], nanos),
        "n": pyarrow.array([Decimal(123)], pyarrow.decimal128(38, 0)),
        "key": pyarrow.array([key.bytes], pyarrow.uuid()),
        "log": pyarrow.array([[{"at": moment}]], pyarrow.list_(pyarrow.struct({"at": nanos}))),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    for name in ["LICENSE", "README.txt"]:
        (tmp_path / name).write_text("not a prompt")
    result = batch(tmp_path, "-", "--raw", *FLAGS, "--template", "{at}|{n}|{key}|{log}")
    [[at, number, spelt, log]] = [text.split("|") for text in answers(result)]
    assert (at, number, spelt) == ("1969-12-31 23:59:59.999999999 +00:00", "123", str(key))
    assert json.loads(log) == [{"at": "2024-01-02 03:04:05.000000 +00:00"}]
    assert "LICENSE is skipped" in result.stderr


def test_a_job_of_the_first_edition_goes_on_reading_as_it_began(tmp_path):
    """That edition's program wrote both outputs; the shorter was then cut to its first record.
    The second edition would skip, refuse or read otherwise each file of the input."""
    folder = shutil.copytree(ROOT / "tests/fixtures/progress", tmp_path / "job")
    flags = ["--model", TINY_T5, "--parameters", '{"max_new_tokens": 1}']
    result = batch(folder / "sheets", folder / "sheets.csv", *flags, code=4)
    assert "has 1 of its 8 records" in result.stderr
    assert (folder / "sheets.csv").read_bytes() == (folder / "sheets-whole.csv").read_bytes()
    assert "--encoding" in cause(batch(folder / "sheets", folder / "new.csv", *flags, code=2))


def test_shards_that_two_editions_read_otherwise_are_not_merged(tmp_path):
    (source := tmp_path / "in.txt").write_text('"a"\n"b"\n')
    job = [source, tmp_path / "{shard}.jsonl", *FLAGS, "--shard"]
    batch(*job, "0/2")
    batch(*job, "1/2")
    # As the first edition, which took these lines for JSON, would have saved it.
    saved = json.loads((tmp_path / "0.jsonl.progress").read_text())
    del saved["edition"], saved["job"]["the edition of the rules that read the input"]
    (tmp_path / "0.jsonl.progress").write_text(json.dumps(saved))
    merged = plimsoll("batch", "merge", "--output", "-", tmp_path / "{shard}.jsonl")
    assert merged.returncode == 1 and "the rules that read the input" in cause(merged)
