#!/usr/bin/env python3
"""Time greedy answers without speculation and with it, and print a Markdown table.

No length is forced, since that makes repetitive text. The two servers take turns at each request,
a ratio is the median of the rounds' ratios, and any difference in a token or a score is a failure.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from common import Request, machine
from engines import PRECISIONS, Settings, details, serve
from run import add_common_options, positive
from watched import Failure, Watched

ARTICLES = [
    "The town council voted on Tuesday to close the old stone bridge to cars for eighteen months, "
    "after engineers found deep cracks in two of its five arches. The bridge carries about nine "
    "thousand vehicles a day and is the only crossing for six miles. Repairs will cost 4.2 million "
    "pounds, half of which will come from a national heritage fund. Shop owners on the east bank "
    "said that they feared losing a third of their trade. The council has promised a free ferry "
    "for people on foot and on bicycles, running every ten minutes from six in the morning until "
    "midnight. Work is due to begin in March, once the river has dropped from its winter level.",
    "A survey of the northern coast has counted the largest number of grey seal pups in forty "
    "years. Volunteers found 3,150 pups on eleven beaches between October and January, up from "
    "2,400 the year before. Scientists put the rise down to a ban on trawling near the shore, "
    "which has let stocks of sand eels recover. They warned that winter storms remain a serious "
    "threat, because pups cannot swim until they are three weeks old. Visitors have been asked to "
    "keep dogs on a lead and to stay behind the fences. The survey will be repeated next autumn "
    "with drones, which can reach the coves that are too dangerous to enter on foot.",
    "A bakery that started in a garage eight years ago is to open a factory employing 120 people. "
    "The company makes rye bread from grain grown within thirty miles of its ovens, and now "
    "supplies two supermarket chains. Its owners said that orders had doubled in each of the last "
    "three years and that they had been turning customers away since the summer. The factory will "
    "stand on the site of a former paper mill and will be heated by burning waste husks. Some "
    "residents objected to lorries arriving at night, so deliveries will be limited to the hours "
    "between five in the morning and nine in the evening. Hiring starts next month.",
]
EDITS = [
    "Correct the spelling in this text:\n\nThe libary will be closed on Monday while the heating "
    "is repaired. Books that are due on that day can be returnd on Tuesday without a fine. The "
    "reading group will meet in the town hall insted, at the usual time of seven in the evening.",
    "Rename the variable `t` to `total` in this function:\n\ndef average_price(orders):\n"
    "    t = 0\n    count = 0\n    for order in orders:\n        if order.cancelled:\n"
    "            continue\n        t += order.price * order.quantity\n"
    "        count += order.quantity\n    return t / count if count else 0",
    "Rewrite this message, changing Thursday to Friday:\n\nThe delivery of your new washing "
    "machine is booked for Thursday between nine and noon. Please make sure that the old machine "
    "is empty and unplugged. If Thursday does not suit you, reply to this message.",
]
QUESTIONS = [
    "Why is the sea salty?",
    "Write a short story about a lighthouse.",
    "How do I grow tomatoes on a balcony?",
]
MORE_QUESTIONS = [
    "Explain how a bicycle's gears work.",
    "What should I see on a first visit to Rome?",
    "Describe the life of a honey bee.",
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_PAIR = "HuggingFaceTB/SmolLM2-360M-Instruct", SMOL
T5_PAIR = "google/flan-t5-large", "google/flan-t5-small"


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    # The requests of a group are sent at once.
    groups: list[list[Request]]
    draft_model: str | None = None
    # A ratio near 1 needs more of them, to show a loss of 2%.
    rounds: int = 3


def greedy(text: str) -> Request:
    parameters = {"max_new_tokens": 96, "num_beams": 1, "do_sample": False}
    return {"inputs": text, "parameters": parameters}


def chat(text: str) -> Request:
    return greedy(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


def alone(requests: Iterable[Request]) -> list[list[Request]]:
    return [[request] for request in requests]


SUMMARIES = alone(greedy(f"summarize: {text}") for text in ARTICLES)
TRANSLATIONS = alone(
    greedy(f"translate English to German: {text.partition('. ')[0]}.") for text in ARTICLES
)
CASES = [
    Case("bart-summary", "facebook/bart-large-cnn", alone(map(greedy, ARTICLES))),
    Case("t5-summary", "google/flan-t5-base", SUMMARIES),
    Case("llama-edit", SMOL, alone(map(chat, EDITS))),
    # These three show the cost where drafts have little to copy, and where rows are not free.
    Case("llama-question", SMOL, alone(map(chat, QUESTIONS)), rounds=7),
    Case("llama-six-at-once", SMOL, [list(map(chat, EDITS + QUESTIONS))], rounds=9),
    Case("llama-six-questions", SMOL, [list(map(chat, QUESTIONS + MORE_QUESTIONS))], rounds=9),
    Case("llama-360m-question-draft", SMOL_PAIR[0], alone(map(chat, QUESTIONS)), SMOL_PAIR[1]),
    Case("t5-large-summary-draft", T5_PAIR[0], SUMMARIES, T5_PAIR[1]),
    Case("t5-large-translation-draft", T5_PAIR[0], TRANSLATIONS, T5_PAIR[1]),
]


def timed(server: Watched, group: list[Request]) -> tuple[float, list[Any]]:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(group)) as pool:
        answers = list(pool.map(lambda request: details(server, request)["tokens"], group))
    return time.perf_counter() - began, answers


def run_round(case: Case, servers: list[Watched]) -> tuple[int, dict[Watched, float]]:
    """The tokens of one pass over the requests, and the seconds that each server took."""
    count, seconds = 0, dict.fromkeys(servers, 0.0)
    for group in case.groups:
        answers = []
        for server in servers:
            took, answer = timed(server, group)
            seconds[server] += took
            answers.append(answer)
        if answers[0] != answers[1]:
            raise Failure(f"{case.name}: speculation changed the answer to {group}")
        count += sum(map(len, answers[0]))
    return count, seconds


def counts(server: Watched) -> tuple[float, float]:
    return server.metric("plimsoll_drafted_tokens"), server.metric("plimsoll_accepted_tokens")


def measure(case: Case, off: Watched, on: Watched, turns: int) -> list[str]:
    before = counts(on)
    rounds = [run_round(case, [on, off] if turn % 2 else [off, on]) for turn in range(turns)]
    drafted, accepted = (now - then for now, then in zip(counts(on), before, strict=True))
    speeds = (statistics.median(count / took[one] for count, took in rounds) for one in (off, on))
    ratio = statistics.median(took[off] / took[on] for _, took in rounds)
    shares = accepted / sum(count for count, _ in rounds), accepted / max(drafted, 1)
    figures = [*(f"{speed:.1f}" for speed in speeds), f"**{ratio:.2f}**"]
    return [case.name, *figures, *(f"{share:.0%}" for share in shares)]


def parse_options() -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--precision", choices=PRECISIONS["plimsoll"], default="int8", help="(default: int8)"
    )
    parser.add_argument("--rounds", type=positive, help="(default: from 3 to 9, by the workload)")
    add_common_options(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    settings = Settings(options.binary, options.threads)
    print(f"{machine()}; {options.precision}.")
    print("\n| Workload | Tokens/s, off | On | Ratio | Tokens from drafts | Drafts accepted |")
    print(f"| --- |{' ---: |' * 5}")
    chosen = (case for case in CASES if case.name in options.workloads)
    try:
        for (model, draft), cases in groupby(chosen, lambda case: (case.model, case.draft_model)):
            flags = ["--draft-model", draft] if draft else []
            with (
                serve(model, options.precision, settings, "--speculate", "0") as off,
                serve(model, options.precision, settings, *flags) as on,
            ):
                for case in cases:
                    row = measure(case, off, on, options.rounds or case.rounds)
                    print(f"| {' | '.join(row)} |", flush=True)
    except Failure as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
