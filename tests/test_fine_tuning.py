"""Adapters with the real PEFT: the page on fine-tuning as it is written, and the fallback."""

import json
import os
import re
import shlex
import subprocess

import pytest
from adapting import ADAPTERS, answers, matches, run
from conftest import BINARY, ROOT, environment
from handlers import python_with_transformers

pytestmark = pytest.mark.full


def test_the_page_on_fine_tuning_runs(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = (
        f'python() {{ "{python_with_transformers(4)}" "$@"; }}; plimsoll() {{ "{BINARY}" "$@"; }}'
    )
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.S)
    certificates = {name: it for name, it in os.environ.items() if name.endswith("CA_BUNDLE")}
    variables = environment({"OMP_NUM_THREADS": 1} | certificates)
    printed, address, compared = "", None, 0
    for language, text in blocks:
        if language == "python":
            (tmp_path / "train.py").write_text(text)
        elif language == "text":
            assert printed.splitlines()[-1] == text.strip()
            compared += 1
        elif text.startswith("plimsoll serve"):
            address = serve(*shlex.split(text)[2:]).url
        else:
            script = f"{programs}\n{text.replace('localhost:8080', str(address))}"
            printed = subprocess.check_output(["bash", "-ec", script], env=variables, text=True)
    assert compared == 3
    rows = map(json.loads, (tmp_path / "sorted.jsonl").read_text().splitlines())
    assert [re.search("shipping|account", json.dumps(row))[0] for row in rows] == [
        "shipping",
        "account",
    ]


@pytest.mark.parametrize(
    ("major", "name"), [(4, "llama-resized-saved"), (4, "bert-labels"), (5, "llama-tied-5")]
)
def test_the_fallback_applies_an_adapter(major, name):
    flags = ["--fallback", "always", "--python", python_with_transformers(major)]
    case = answers(name)[0]
    assert matches(run(ADAPTERS / name, name, case["inputs"], *flags), case["answer"])
