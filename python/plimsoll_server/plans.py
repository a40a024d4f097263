"""`plimsoll plan`, as an object that draws itself in a notebook."""

import html
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import child

DOES_NOT_FIT = 3


@dataclass(frozen=True, repr=False)
class Plan:
    """`data` is what `plan --json` prints, and `page` what `--html` writes."""

    fits: bool
    data: Any
    text: str
    page: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook's.
        style = "width: 100%; height: 36em; border: 0"
        page = html.escape(self.page)
        return f'<iframe title="Plan" sandbox style="{style}" srcdoc="{page}"></iframe>'


def plan(model: str | os.PathLike[str], **settings: object) -> Plan:
    """Whether a model fits, without its weights. Keywords are flags, such as `instance="all"`."""
    # A flag would show the token to every user of the machine.
    token = settings.pop("hf_token", None)
    environment = os.environ | ({"PLIMSOLL_HF_TOKEN": str(token)} if token else {})
    command = [
        str(child.binary()),
        "plan",
        *child.flags({"model": model, **child.QUIET, **settings}),
    ]

    def run(*more: str) -> "subprocess.CompletedProcess[str]":
        done = subprocess.run(
            [*command, *more], capture_output=True, encoding="utf-8", env=environment
        )
        if done.returncode not in (0, DOES_NOT_FIT):
            cause = done.stderr.rpartition("error: ")[2].strip().partition("\n")[0]
            raise child.Error(cause, done.returncode)
        return done

    with TemporaryDirectory() as folder:
        page = Path(folder, "plan.html")
        shown = run(f"--html={page}")
        data = json.loads(run("--json").stdout)
        return Plan(shown.returncode == 0, data, shown.stdout, page.read_text(encoding="utf-8"))
