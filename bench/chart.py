"""The README's chart: a panel of bars for each workload, as SVG."""

from html import escape

WIDTH, LABELS, BAR, GAP, HEADING = 760, 190, 15, 3, 26
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #424a53 }
.heading { font-weight: 600; font-size: 13px }
.ours { fill: #0a7ea4 }
.peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #c9d1d9 } .ours { fill: #39b3d7 } .peer { fill: #57606a }
}
"""


def draw(title: str, panels: dict[str, dict[str, float]]) -> str:
    """Each panel has a scale of its own."""
    parts, top = [f'<text y="14">{escape(title)}</text>'], 18
    for heading, speeds in panels.items():
        top += HEADING
        parts.append(f'<text class="heading" y="{top - 7}">{escape(heading)}</text>')
        for name, speed in speeds.items():
            length = round((WIDTH - LABELS - 40) * speed / max(speeds.values()))
            kind, line = "ours" if name.startswith("Plimsoll") else "peer", top + BAR - 3
            parts += [
                f'<text x="{LABELS - 8}" y="{line}" text-anchor="end">{escape(name)}</text>',
                f'<rect class="{kind}" x="{LABELS}" y="{top}" width="{length}" height="{BAR}"/>',
                f'<text x="{LABELS + length + 6}" y="{line}">{speed:.0f}</text>',
            ]
            top += BAR + GAP
    size = f'width="{WIDTH}" height="{top}" viewBox="0 0 {WIDTH} {top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    return "\n".join(
        [head, f"<title>{escape(title)}</title><style>{STYLE}</style>", *parts, "</svg>\n"]
    )
