"""Grammars and chat templates run under caps, and whatever passes one fails alone."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import heaviest
import pyarrow.parquet
import pytest
from conftest import BINARY, ROOT, SMOL, TINY, environment, plimsoll
from heaviest import body
from watched import MIB, Watched, children, peak, status_bytes, until

BOMB = {"type": "regex", "value": r"\w" * 32_000}
CHAT = "/v1/chat/completions"
# The length of the last message says how often a string doubles.
DOUBLING = (
    "{% set all = namespace(text='a') %}"
    "{% for _ in messages[-1].content %}{% set all.text = all.text ~ all.text %}{% endfor %}"
    "{{ all.text }}"
)


def regex(pattern):
    return {"type": "regex", "value": pattern}


def optional(count):
    names = [f"{number:x}" for number in range(count)]
    return {"type": "json", "value": {"properties": {name: {} for name in names}}}


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def helpers(server):
    def is_helper(child):
        return Path(f"/proc/{child}/comm").read_text() == "plimsoll-helper\n"

    return [child for child in children(server.process.pid) if is_helper(child)]


def text_of(server, request):
    status, text = server.ask("/generate", request)
    assert status == 200, text
    return json.loads(text)["generated_text"]


def with_template(folder, template):
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def serve(*flags):
    return Watched(BINARY, flags, environment({}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve("--model", with_template(tmp_path_factory.mktemp("model"), DOUBLING)) as server:
        assert helpers(server) == []
        yield server
        assert peak(server.process.pid) <= server.planned
        assert server.metric("plimsoll_engine_deaths") == 0


def test_a_grammar_past_the_cap_is_refused_and_its_neighbours_answers_stay(server):
    # Every token depends on the place in the grammar, and there are enough for shortcuts too.
    pattern = regex("(a[b-d][e-h][i-m]){30}")
    requests = [body("a", grammar=pattern, max_new_tokens=90, seed=n, top_k=50) for n in range(4)]
    alone = [text_of(server, request) for request in requests]
    with ThreadPoolExecutor(1) as pool:
        bomb = pool.submit(server.ask, "/generate", body("a", grammar=BOMB))
        while not bomb.done():
            assert [text_of(server, request) for request in requests] == alone
    status, text = bomb.result()
    assert status == 422 and b"20 MiB" in text and b"--helper-memory" in text


def test_a_sequence_goes_on_in_a_new_helper(server):
    request = body("a", grammar=regex("(a[b-d][e-h][i-m]){30}"), max_new_tokens=90)
    expected = text_of(server, request)
    with server.begin("/generate_stream", request) as connection:
        lines = (line for line in connection.makefile("rb") if line.startswith(b"data:"))
        next(lines)
        for helper in helpers(server):
            os.kill(helper, signal.SIGKILL)
        texts = (json.loads(line[5:])["generated_text"] for line in lines)
        assert next(filter(None, texts)) == expected


def test_a_quick_grammar_and_a_chat_pass_a_slow_grammar(server):
    assert text_of(server, body("a", grammar=regex("a?" * 2000 + r"\w" * 2000))) is not None
    assert text_of(server, body("a", grammar=regex("y|n"))) in ("y", "n")
    slow = max(helpers(server), key=lambda helper: status_bytes(helper, "VmData"))
    os.kill(slow, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            quick = set(helpers(server)) - {slow}
            bomb = pool.submit(server.ask, "/generate", body("a", grammar=BOMB))
            until(lambda: not quick & set(children(server.process.pid)), "the bomb to move on")
            assert text_of(server, body("a", grammar=regex("y|n"))) in ("y", "n")
            assert server.ask(CHAT, chat("hi"))[0] == 200
            assert not bomb.done()
        finally:
            os.kill(slow, signal.SIGCONT)
        assert bomb.result()[0] == 422


def test_a_template_that_builds_a_huge_string_fails_alone(server):
    status, text = server.ask(CHAT, chat("x" * 40))
    assert status == 422 and b"chat template" in text and b"--helper-memory" in text
    # This one is within the cap, and far longer than its chat.
    status, text = server.ask(CHAT, chat("x" * 15))
    assert status == 422 and b"tokens" in text and b"--helper-memory" not in text
    assert server.ask(CHAT, chat("xx"))[0] == 200
    server.wait_until_idle()


def test_a_chat_that_is_itself_past_the_cap_is_refused_in_the_same_way(tmp_path):
    flags = ["--helper-memory", "2MiB", "--disable-grammar-support"]
    with serve("--model", with_template(tmp_path, "a"), *flags) as server:
        status, text = server.ask(CHAT, chat("x" * 3 * MIB))
        assert status == 422 and b"--helper-memory" in text
        assert server.ask(CHAT, chat("x"))[0] == 200


def test_optional_properties_by_the_hundred_are_answered(server):
    assert text_of(server, body("a", grammar=optional(500), max_new_tokens=12)).startswith("{")


def test_the_flags_set_the_caps_and_helpers_end_with_a_killed_server():
    with serve("--model", TINY, "--helper-memory", "1GiB", "--helper-timeout", "50ms") as server:
        assert server.info["plan"]["host"]["parts"]["helpers"] > 1536 * MIB
        status, text = server.ask("/generate", body("a", grammar=optional(5000)))
        assert status == 422 and b"50ms" in text and b"--helper-timeout" in text
        assert text_of(server, body("a", grammar=regex("y|n"))) in ("y", "n")
        [helper] = helpers(server)
        os.kill(helper, signal.SIGSTOP)
    until(lambda: not status_bytes(helper, "VmRSS"), "the helper to end")


def test_run_is_capped_too():
    result = plimsoll("run", "--model", TINY, "--parameters", json.dumps({"grammar": BOMB}), "a")
    assert result.returncode != 0 and "--helper-memory" in result.stderr


def test_the_plan_holds_only_the_helpers_that_a_model_can_use(tmp_path):
    def planned(model, *flags):
        result = plimsoll("plan", "--model", model, "--json", *flags)
        return json.loads(result.stdout)["host"]["parts"]["helpers"]

    off = "--disable-grammar-support"
    plain = shutil.copytree(
        TINY, tmp_path / "plain", ignore=shutil.ignore_patterns("*token*", "chat*")
    )
    assert planned(ROOT / "tests/fixtures/tasks/bert") == planned(plain, off) == 0
    assert 0 < planned(with_template(tmp_path / "chat", DOUBLING), off) < planned(plain)


@contextmanager
def cgroup(limit):
    """The file that moves a process into a new child of our own cgroup, if one can be made."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = dict(line.split(":", 2)[1:] for line in lines)
    kind, name = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path("/sys/fs/cgroup", kind, groups[kind].lstrip("/"), f"plimsoll-{os.getpid()}")
    try:
        try:
            folder.mkdir()
            (folder / name).write_text(str(limit))
        except OSError:
            yield None
        else:
            yield folder / "cgroup.procs"
            until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to be empty")
    finally:
        if folder.exists():
            folder.rmdir()


@pytest.mark.parametrize(
    ("model", "load"),
    [
        (TINY, heaviest.fill_the_helpers),
        pytest.param(SMOL, heaviest.apply, marks=pytest.mark.full),
    ],
    ids=["tiny", "smol"],
)
def test_under_a_real_limit_equal_to_the_plan(model, load):
    flags = ["--model", model, "--payload-limit", "2MiB"]
    planned = json.loads(plimsoll("plan", *flags, "--json").stdout)["host"]["planned_bytes"]
    with cgroup(planned) as processes:

        def limit():
            if processes:
                processes.write_text("0")
            else:
                resource.setrlimit(resource.RLIMIT_DATA, (planned, planned))

        with Watched(BINARY, [*flags, "--memory", planned], environment({}), limit) as server:
            with ThreadPoolExecutor(2) as pool:
                bombs = pool.map(server.ask, ["/generate"] * 2, [body("a", grammar=BOMB)] * 2)
                load(server)
                assert {status for status, _ in bombs} <= {422, 429}
            assert text_of(server, body("a", grammar=regex("y|n"))) in ("y", "n")
            assert peak(server.process.pid) <= server.planned == planned


def batch(source, *flags):
    """The exit code, the lines, the log, and the highest sum of resident memory that was seen."""
    output, log = source.with_name("out.jsonl"), source.with_name("log")
    command = [BINARY, "batch", "--model", TINY, "--input", source, "--output", output, *flags]
    command += ["--parameters", '{"max_new_tokens": 1}', "--disable-grammar-support"]
    with log.open("w") as errors:
        job = subprocess.Popen(command, stderr=errors, env=environment({}))
    most = 0
    while job.poll() is None:
        most = max(most, peak(job.pid))
        time.sleep(0.01)
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    return job.returncode, lines, log.read_text(), most


@pytest.fixture
def swollen(tmp_path):
    """A few kilobytes, whose second row group has a page of 64 MiB in a column that is not used."""
    images = [b""] * 4 + [b"\xff" * 64 * MIB] + [b""] * 4
    table = pyarrow.table({"text": list("abcdefghi"), "image": images})
    path = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(
        table, path, compression="zstd", row_group_size=3, write_statistics=False
    )
    return path


def test_parquet_past_its_cap_fails_its_row_group_alone(swollen):
    code, lines, _, _ = batch(swollen, "--parquet-memory", "16MiB")
    assert (code, ["error" in line for line in lines]) == (
        4,
        [False] * 3 + [True] * 3 + [False] * 3,
    )
    assert "16 MiB" in lines[3]["error"]["message"]
    assert "--parquet-memory" in lines[3]["error"]["message"]


def test_a_large_last_row_of_parquet_fits_the_cap_that_the_first_pass_set(tmp_path):
    source = tmp_path / "in.parquet"
    table = pyarrow.table({"text": ["a", "b"], "notes": ["", '"' * 2_000_000]})
    pyarrow.parquet.write_table(table, source, compression="none", write_statistics=False)
    code, lines, _, _ = batch(source)
    assert (code, len(lines)) == (0, 2)


def test_parquet_whose_codecs_pass_the_cap_is_not_called_damaged(tmp_path):
    source = tmp_path / "in.parquet"
    table = pyarrow.table({"text": ["a"]} | {f"c{n}": [n] for n in range(1500)})
    pyarrow.parquet.write_table(table, source, compression="zstd")
    flags = ["--input", source, "--output", "-", "--parquet-memory", "16MiB"]
    assert "Raise --parquet-memory" in plimsoll("batch", "--model", TINY, *flags).stderr


def test_the_plan_holds_what_parquet_takes(tmp_path):
    source = tmp_path / "in.parquet"
    table = pyarrow.table({"text": ["a"] * 80, "notes": [f"{n}" + " " * MIB for n in range(80)]})
    pyarrow.parquet.write_table(table, source, compression="zstd")
    code, lines, log, most = batch(source)
    assert (code, len(lines)) == (0, 80)
    assert 80 * MIB < most <= int(re.search(r"host: (\d+) MiB", log)[1]) * MIB


@pytest.mark.parametrize(
    ("name", "padding", "limit"),
    [
        ("config.json", "a" * 9 * MIB, "8 MiB"),
        ("config.json", [0] * 250_000, "250000"),
        ("generation_config.json", [[]] * 250_000, "250000"),
        ("tokenizer_config.json", [0] * 1_000_000, "1000000"),
        ("tokenizer.json", [0] * 1_000_000, "1000000"),
        ("chat_template.jinja", "a" * 2 * MIB, "1 MiB"),
    ],
    ids=range(6),
)
def test_a_file_that_is_read_whole_has_a_limit(tmp_path, name, padding, limit):
    path = shutil.copytree(TINY, tmp_path / "model") / name
    saved = json.loads(path.read_text()) if path.exists() and path.suffix == ".json" else {}
    path.write_text(json.dumps(saved | {"padding": padding}))
    result = plimsoll("run", "--model", path.parent, "a")
    assert result.returncode == 1 and f"{name}: " in result.stderr
    assert f"the limit is {limit}" in result.stderr


def test_twenty_thousand_labels_are_within_the_limits(tmp_path):
    config = json.loads((ROOT / "tests/fixtures/tasks/bert/config.json").read_text())
    labels = {str(n): f"a label with a fairly long name, number {n}" for n in range(20_000)}
    config |= {"id2label": labels, "label2id": {name: int(n) for n, name in labels.items()}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    assert plimsoll("plan", "--model", tmp_path).returncode == 0
