"""The figures between the markers of docs/performance.md and of the README.

A section starts with a comment that says where it was measured. The page's one statement of that,
and the README's headline, are made from the sections, so they stay true when only some are rerun.
"""

import re
from collections.abc import Iterable

from common import markdown
from watched import Failure

STAMP = re.compile(r"<!-- Measured (.*) -->")
OVER = "**Plimsoll int8 over the fastest peer**"


def span(page: str, name: str) -> slice:
    found = re.search(rf"^<!-- {name} -->\n(.*?)^<!-- /{name} -->$", page, re.M | re.S)
    if not found:
        raise Failure(f"the markers <!-- {name} --> and <!-- /{name} --> are missing")
    return slice(*found.span(1))


def filled(page: str, name: str, text: str) -> str:
    place = span(page, name)
    return f"{page[: place.start]}{text}\n{page[place.stop :]}"


def stamped(figures: str, where: str) -> str:
    return f"<!-- Measured {where} -->\n\n{figures}"


def provenance(page: str, names: Iterable[str]) -> str:
    places: dict[str, list[str]] = {}
    for name in names:
        if figures := page[span(page, name)].strip():
            stamp = STAMP.match(figures)
            places.setdefault(stamp[1] if stamp else "elsewhere", []).append(f"`{name}`")
    if len(places) == 1:
        return f"Every figure was measured {next(iter(places))}."
    return "\n".join(f"- Measured {where}: {', '.join(its)}." for where, its in places.items())


def rows(page: str, name: str) -> list[list[str]]:
    """Of the section's first table, with its heading and without its rule."""
    table = re.search(r"(^\|.*\n)+", page[span(page, name)], re.M)
    lines = table[0].splitlines() if table else []
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:1] + lines[2:]]


def ratios(page: str, generation: str, encoders: str) -> dict[str, str]:
    """int8's, by workload."""
    found, table = {}, rows(page, generation)
    for row in table:
        if row[0] == OVER:
            found = dict(zip(table[0][1:], row[1:], strict=True))
    for title, *_, ratio in rows(page, encoders):
        if title.endswith(", int8"):
            found[title.removesuffix(", int8").split("-")[-1]] = ratio
    return {name: ratio.strip("*") for name, ratio in found.items()}


def headline(page: str) -> str:
    lines = {
        "All instructions": ratios(page, "speed", "encoders"),
        "Without VNNI": ratios(page, "no-vnni", "no-vnni-encoders"),
    }
    names = list(dict.fromkeys(name for line in lines.values() for name in line))
    small = [[title, *(line.get(name, "") for name in names)] for title, line in lines.items()]
    parts = [markdown([["int8, over the fastest peer", *names], *small])] if names else []
    if large := rows(page, "large")[1:]:
        titles, figures = [row[0] for row in large], [row[3].strip("*") for row in large]
        parts.append(markdown([["Random weights", *titles], ["Over llama.cpp", *figures]]))
    sections = ["speed", "encoders", "no-vnni", "no-vnni-encoders", "large"]
    return "\n\n".join([*parts, provenance(page, sections)])
