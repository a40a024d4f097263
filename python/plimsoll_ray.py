"""Spread a `plimsoll batch` job over a Ray cluster.

    python plimsoll_ray.py --shards 8 --output s3://bucket/out.jsonl -- --input s3://bucket/in/ ...

Each shard is one Ray task that runs `plimsoll batch --shard I/N`. When a node is lost, Ray runs its
tasks elsewhere, and they resume from their saved progress. So every node needs the binary, and must
see the same input and output: on S3, or on a shared file system.
"""

import argparse
import ctypes
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import PurePosixPath

import ray

DONE, FAILED, RECORDS_FAILED = 0, 1, 4
PR_SET_PDEATHSIG = 1
# Long enough for a lost node's lock on its output to lapse.
RETRY_PAUSE_SECONDS = 5


class ShardFailed(RuntimeError):
    """A command failed in a way that another attempt may not."""


class JobRefused(RuntimeError):
    """A command was wrong, or its model does not fit."""


def shard_pattern(output: str) -> str:
    """`out.shard-{shard}.csv` for `out.csv`, so that the ending still names the format."""
    ending = PurePosixPath(output).suffix
    return f"{output.removesuffix(ending)}.shard-{{shard}}{ending}"


def die_with_parent() -> None:
    """A worker that is killed must not leave its shard running, and locked."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def execute(command: Sequence[str]) -> int:
    """Runs on a worker. The log goes on to Ray, and its last line into any exception."""
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=die_with_parent
    ) as process:
        last: deque[str] = deque([""], maxlen=1)
        for line in process.stderr or []:
            sys.stderr.write(line)
            last.append(line.strip())
    if process.returncode in (DONE, RECORDS_FAILED):
        return process.returncode
    if process.returncode > FAILED:
        raise JobRefused(last[0])
    time.sleep(RETRY_PAUSE_SECONDS)
    raise ShardFailed(last[0])


def run(
    arguments: Sequence[str],
    output: str,
    shards: int,
    cpus: int = 1,
    retries: int = 5,
    binary: str = "plimsoll",
) -> int:
    """Runs the shards and merges them into `output`, on the cluster that `ray.init` joined.

    `arguments` are those of `plimsoll batch`, without `--output` and `--shard`. Each shard has
    `cpus` threads. Returns 0, or 4 if some records are in error. Calling it again resumes.
    """
    # The workers need not have this module.
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    task = ray.remote(num_cpus=cpus, max_retries=retries, retry_exceptions=[ShardFailed])(execute)
    pattern = shard_pattern(output)
    command = [binary, "batch", "--threads", str(cpus), *arguments, "--output", pattern]
    running = [task.remote([*command, "--shard", f"{i}/{shards}"]) for i in range(shards)]
    try:
        ray.get(running)
    except BaseException:
        # Ray can abort the driver if a task is cancelled as it ends, so spare those that have.
        _, unfinished = ray.wait(running, num_returns=len(running), timeout=1)
        for shard in unfinished:
            ray.cancel(shard, force=True)
        raise
    return int(ray.get(task.remote([binary, "batch", "merge", "--output", output, pattern])))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", required=True, help="the merged output")
    parser.add_argument("--shards", type=int, required=True)
    parser.add_argument("--cpus", type=int, default=1, help="for each shard (default: 1)")
    parser.add_argument("--retries", type=int, default=5, help="for each shard (default: 5)")
    parser.add_argument("--binary", default="plimsoll", help="its path on every node")
    parser.add_argument("--address", default="auto", help="the cluster's (default: auto)")
    parser.add_argument("arguments", nargs="+", help="after --, those of `plimsoll batch`")
    options = parser.parse_args()
    if min(options.shards, options.cpus) < 1:
        parser.error("--shards and --cpus must be at least 1")
    ray.init(address=options.address)
    try:
        return run(
            options.arguments,
            options.output,
            options.shards,
            options.cpus,
            options.retries,
            options.binary,
        )
    except ray.exceptions.RayError as error:
        print(f"error: {getattr(error, 'cause', error)}", file=sys.stderr)
        return FAILED


if __name__ == "__main__":
    sys.exit(main())
