"""Completions, and both ways to install.

The installs compile the release build, in CARGO_TARGET_DIR if that is set. INSTALL_PROFILE=dev
makes them compile less.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, T5, TEA, TEA_ANSWER, environment, plimsoll

PROFILE = os.environ.get("INSTALL_PROFILE", "release")
BUILDING = os.environ | {
    "CARGO_TARGET_DIR": str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target"))
}


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def completed(line):
    words = line.split(" ")
    script = plimsoll("completions", "bash").stdout
    script += f"COMP_WORDS=({line}); COMP_CWORD={len(words) - 1}; "
    script += f'_plimsoll plimsoll "{words[-1]}" "{words[-2]}"; echo "${{COMPREPLY[@]}}"'
    return output("bash", input=script).split()


def test_bash_completes_what_help_lists():
    assert completed("plimsoll dep") == ["deploy"]
    assert completed("plimsoll serve --max-total") == ["--max-total-tokens"]
    assert completed("plimsoll batch merge --out") == ["--output"]
    assert completed("plimsoll eng") == completed("plimsoll serve --ngrok") == []


@pytest.mark.parametrize("shell", ["zsh", "fish", "elvish", "powershell"])
def test_other_shells_get_a_script(shell):
    assert "max-total-tokens" in plimsoll("completions", shell).stdout


def check_main_job(command, folder):
    answer = output(*command, "run", "--model", T5, TEA, cwd=folder, env=environment({}))
    assert answer == TEA_ANSWER + "\n"


@pytest.mark.full
def test_cargo_installs_the_last_commit(tmp_path):
    source = ["--git", ROOT.as_uri(), "--rev", output("git", "rev-parse", "HEAD", cwd=ROOT).strip()]
    options = ["--locked", "--profile", PROFILE, "--root", tmp_path]
    output("cargo", "install", *source, *options, "plimsoll", cwd=tmp_path, env=BUILDING)
    check_main_job([tmp_path / "bin/plimsoll"], tmp_path)


@pytest.mark.full
def test_pip_installs_the_binary_and_the_modules(tmp_path):
    output(sys.executable, "-m", "venv", tmp_path)
    python = tmp_path / "bin/python"
    profile = f"--config-settings=maturin.build-args=--profile={PROFILE}"
    output(python, "-m", "pip", "install", profile, ".", cwd=ROOT, env=BUILDING)
    assert "Name: plimsoll-server" in output(python, "-m", "pip", "show", "plimsoll-server")
    check_main_job([tmp_path / "bin/plimsoll"], tmp_path)
    check_main_job([python, "-m", "plimsoll_server"], tmp_path)
    find = "import importlib.util; print(importlib.util.find_spec('plimsoll_ray').origin)"
    assert output(python, "-c", find, cwd=tmp_path).startswith(str(tmp_path))


@pytest.mark.full
def test_the_notebook_runs_from_the_built_wheel(tmp_path):
    output(sys.executable, "-m", "venv", tmp_path)
    pip = [tmp_path / "bin/python", "-m", "pip"]
    profile = f"--config-settings=maturin.build-args=--profile={PROFILE}"
    output(
        *pip, "wheel", profile, "--no-deps", "--wheel-dir", tmp_path, ".", cwd=ROOT, env=BUILDING
    )
    output(
        *pip, "install", *tmp_path.glob("*.whl"), "pandas", "matplotlib", "nbclient", "ipykernel"
    )
    notebook = shutil.copy(ROOT / "examples/labels.ipynb", tmp_path)
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    output(
        tmp_path / "bin/jupyter-execute",
        "--inplace",
        notebook,
        cwd=tmp_path,
        env=environment({"PATH": path}),
    )
    cells = json.loads((tmp_path / "labels.ipynb").read_text())["cells"]
    plan, trial, comparison, labels, joined = (
        json.dumps(it["outputs"]) for it in cells if "outputs" in it
    )
    assert "<iframe" in plan and "A trial of 4 of the 8 records" in trial
    assert "answers changed" in comparison and "image/png" in labels and "8/8" in labels
    assert "positive" in joined and "negative" in joined
