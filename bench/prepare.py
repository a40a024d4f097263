#!/usr/bin/env python3
"""Fill the cache that report.py uses, so that its own run only measures.

This converts the models, checks the peers' answers, and finds their best settings. Those are
chosen by timing, so the machine should be otherwise idle. It goes on from where it was stopped.
"""

import argparse
import subprocess
import sys
from dataclasses import replace

import encoders
import fidelity
import large
import media
import run
from common import isa_without_vnni, workloads
from engines import Settings, start
from watched import Failure


def generation(settings: Settings) -> None:
    peers = [name for name in run.usual_engines(settings.isa) if not run.is_ours(name)]
    for workload in workloads().values():
        for name in fidelity.judge(run.able(peers, workload.model), workload.model, settings):
            if name.startswith("llama.cpp:"):
                with start(name, workload, settings):
                    pass


def encoding(settings: Settings) -> None:
    for task in encoders.MODELS:
        for precision in encoders.reported_precisions(settings.isa):
            for name in encoders.peers(precision, settings.isa):
                with encoders.peer(name, task, precision, settings) as read:
                    read(encoders.texts())


def real_sizes(settings: Settings) -> None:
    for name in large.NAMES:
        model = large.written(name.split("-")[0])
        with start(f"llama.cpp:{model.precision}", large.workload(name), settings):
            pass


def speech_and_images(settings: Settings) -> None:
    for (model, precision), names in media.PEERS.items():
        for name in names if precision in media.usual_precisions() else []:
            with media.peer(name, model, precision, settings):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = {
        "speed": generation,
        "encoders": encoding,
        "large": real_sizes,
        "media": speech_and_images,
    }
    parser.add_argument("--only", nargs="+", choices=steps, default=[*steps])
    run.add_common_options(parser)
    options = parser.parse_args()
    settings = Settings(options.binary, options.threads)
    for name in options.only:
        print(f"Preparing {name}", file=sys.stderr)
        steps[name](settings)
        if name in ("speed", "encoders") and (isa := isa_without_vnni()):
            steps[name](replace(settings, isa=isa))


if __name__ == "__main__":
    try:
        main()
    except (Failure, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
