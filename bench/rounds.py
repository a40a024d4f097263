"""Engines that take turns, since a shared machine drifts. Only ratios within a round count."""

import sys
import time
from collections.abc import Callable, Sequence
from statistics import median

# For each engine, in each round that it ran.
Speeds = dict[str, list[float]]
# A shared machine drifts by up to a third, so a peer that is further behind is not the fastest.
CONTENDING = 2 / 3
# A peer's threads spin for a while after its turn.
PAUSE_SECONDS = 0.2


def contenders(speeds: Speeds, peers: Sequence[str]) -> list[str]:
    """Those that may be the fastest of `peers`, to judge by the first round."""
    best = max((speeds[peer][0] for peer in peers), default=0)
    return [peer for peer in peers if speeds[peer][0] >= CONTENDING * best]


def alternate(
    title: str,
    names: Sequence[str],
    speed: Callable[[str], float],
    rounds: int,
    groups: Sequence[Sequence[str]] = (),
    before_each: Callable[[], object] = lambda: None,
) -> Speeds:
    """The order reverses every round. A peer in `groups` goes on only if it contends in one."""
    speeds: Speeds = {name: [] for name in names}
    for turn in range(rounds):
        before_each()
        for name in names[::-1] if turn % 2 else names:
            time.sleep(PAUSE_SECONDS)
            speeds[name].append(speed(name))
            print(f"{title}: {name} {speeds[name][-1]:.2f} a second", file=sys.stderr)
        grouped = {peer for group in groups for peer in group}
        kept = {peer for group in groups for peer in contenders(speeds, group)}
        names = [name for name in names if name in kept or name not in grouped]
    return speeds


def ratio(speeds: Speeds, name: str, peers: Sequence[str]) -> float:
    """The median of the rounds' ratios, each to the fastest of `peers` in that round."""
    return median(
        own / max(speeds[peer][turn] for peer in peers if turn < len(speeds[peer]))
        for turn, own in enumerate(speeds[name])
    )


def ratio_cell(speeds: Speeds, name: str, peers: Sequence[str]) -> str:
    return f"**{ratio(speeds, name, peers):.2f}**" if peers else ""
