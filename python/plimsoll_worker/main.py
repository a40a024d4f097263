"""The worker's life: import the script, load the model, and answer until the parent goes."""

from __future__ import annotations

import glob
import logging
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import errors, fallback, forking, formats, versions
from .context import Context
from .engine import Engine
from .probe import probe
from .script import Script
from .turns import ABANDONED, Job, Turns
from .wire import Wire


def main(order: dict[str, Any]) -> None:
    wire = Wire()
    turns = Turns(wire)
    try:
        if "requirements" in order:
            from .requirements import install

            install(Path(order["requirements"]), Path(order["environment"]))
            return wire.send("ready")
        if not order["has_own_model"]:
            choose_libraries(order)
        if order["script"]:
            # As the toolkit's server does, so a script's `logger.info` is seen.
            logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
        files = forking.open_files()
        script = Script(order | {"gpu_id": choose_gpu(order["worker"])})
        wire.send("imported", hooks=script.defined())
        model = await_model(wire, script, files)
        context = Context(script.order, turns.request)
        load(script, model, turns, context)
        leaves_room = model["by"] == "engine" or gpus_have_room(script.order)
    except BaseException as error:
        errors.log(error)
        cause, is_short = errors.explain(error), errors.is_out_of_memory(error)
        return wire.send("failed", cause=cause, out_of_memory=is_short)
    wire.send("loaded", leaves_room=leaves_room)

    threading.excepthook = lambda failure: errors.log_without_text(failure.exc_value)
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(turns, jobs), daemon=True).start()
    threads = ThreadPoolExecutor(model["width"])
    while True:
        # A model may have set things up for the thread that loaded it.
        if model["width"] == 1:
            answer(script, turns, context, jobs.get())
        else:
            threads.submit(answer, script, turns, context, jobs.get())


def await_model(wire: Wire, script: Script, files_before: set[str]) -> dict[str, Any]:
    """Does as the parent says until it orders a load. Only a template's copies ever get one."""
    while (head := wire.receive()[0])["type"] != "load":
        if head["type"] == "probe":
            probe(script.order | head, head["task"])
            wire.send("ready")
        elif head["type"] == "try_fork":
            wire.send("forkable", is_safe=forking.is_safe(files_before))
        elif head["type"] == "reap":
            forking.reap(wire, head["process"])
        elif forking.fork(wire, head["address"]):
            script.order["gpu_id"] = choose_gpu(head["worker"])
    return head


def choose_libraries(order: dict[str, Any]) -> None:
    """Before a script imports them."""
    versions.prefer(order["saved_by"]["transformers"])
    if not order["trust_remote_code"]:
        # Or transformers would fetch kernels from the Hub for some architectures.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")


def choose_gpu(worker: int) -> int | None:
    count = len(glob.glob("/dev/nvidia[0-9]*"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(name.strip() not in ("", "-1") for name in visible.split(",")))
    return worker % count if count else None


def gpus_have_room(order: dict[str, Any]) -> bool:
    """For another copy of what they hold, and for both to work. Only PyTorch can be asked."""
    if order["gpu_id"] is None:
        return True
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    used = [gpu for gpu in range(cuda.device_count()) if cuda.memory_reserved(gpu)]
    return all(3 * free > 2 * total for free, total in map(cuda.mem_get_info, used))


def load(script: Script, model: dict[str, Any], turns: Turns, context: Context) -> None:
    if model["by"] == "script":
        script.load(context)
        if not script.hooks.keys() & {"predict_fn", "transform_fn"} and not script.endpoint:
            fallback.ban_custom_generate()
    elif model["by"] == "engine":
        script.model = Engine(turns, model["task"], script.order)
    else:
        script.model = fallback.load(script.order, model["task"])


def listen(turns: Turns, jobs: queue.SimpleQueue[Job]) -> None:
    try:
        while True:
            head, body = turns.wire.receive()
            if head["type"] == "request":
                jobs.put(turns.admit(head, body))
            elif head["type"] == "answer":
                turns.deliver(head, body)
            else:
                turns.abandon(head["id"])
    finally:
        os._exit(1)


def answer(script: Script, turns: Turns, context: Context, job: Job) -> None:
    number = job.head["id"]
    with turns.run(job):
        try:
            if job.is_abandoned:
                raise errors.Refusal(ABANDONED)
            if job.head["seed"] is not None and not isinstance(script.model, Engine):
                fallback.seed(job.head["seed"])
            accept = formats.choose(context.get_request_property("accept"))
            body = script.answer(job.body, accept, context)
            headers = [*context.get_response_headers().items(), ("content-type", accept)]
            outcome = {"answered": {"status": context.get_response_status()[0], "headers": headers}}
            is_broken = errors.device_is_broken(None)
            turns.wire.send("done", body, id=number, outcome=outcome, broken=is_broken)
        except BaseException as error:
            errors.log_without_text(error)
            kind = "out_of_memory" if errors.is_out_of_memory(error) else "raised"
            failure = {kind: errors.describe(error)}
            is_broken = errors.device_is_broken(error)
            turns.wire.send("done", id=number, outcome=failure, broken=is_broken)
        if is_broken:
            # No other request may start on this device. The parent ends the process.
            sys.stderr.flush()
            threading.Event().wait()
