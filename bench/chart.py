"""Draws the ratios as bars on a logarithmic axis: wins to the right, and losses to the left."""

import math
from collections.abc import Mapping
from xml.sax.saxutils import escape

from bench.results import Entry
from bench.workload import library_of

TITLE_HEIGHT, ROW_HEIGHT = 54, 20
# The space for the workloads' names, for each doubling of the ratio, and for the bars' labels.
NAMES_WIDTH, OCTAVE_WIDTH, LABELS_WIDTH = 160, 100, 210
AHEAD, BEHIND = "#2b6cb0", "#c05621"


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(fastest_peers: Mapping[str, Mapping[str, Entry]]) -> str:
    """Draws a panel for each machine, given its workloads' fastest peers."""
    peers = [peer for by_workload in fastest_peers.values() for peer in by_workload.values()]
    octaves = [0, *(math.log2(peer.ratio.median) for peer in peers)]
    first, last = math.floor(min(octaves)), math.ceil(max(octaves))
    level = NAMES_WIDTH - OCTAVE_WIDTH * first
    parts, top = [], 0
    for machine, by_workload in fastest_peers.items():
        bars = top + TITLE_HEIGHT
        bottom = bars + ROW_HEIGHT * len(by_workload)
        parts.append(
            _text(12, top + 22, f"Our speed as a multiple of the fastest peer's: {machine}")
        )
        for octave in range(first, last + 1):
            x, shade = level + OCTAVE_WIDTH * octave, "#ddd" if octave else "#333"
            parts.append(f'<path d="M{x} {bars - 6}V{bottom}" stroke="{shade}"/>')
            parts.append(_text(x, bars - 12, f"{2.0**octave:g}", "middle"))
        for index, (workload, peer) in enumerate(by_workload.items()):
            y, ratio = bars + ROW_HEIGHT * index, peer.ratio.median
            reach, colour = OCTAVE_WIDTH * math.log2(ratio), AHEAD if ratio >= 1 else BEHIND
            parts += [
                f'<path d="M{level} {y + 8}h{reach:.1f}" stroke="{colour}" stroke-width="14"/>',
                _text(12, y + 12, workload),
                _text(level + max(reach, 0) + 6, y + 12, f"{ratio:.2f}, {library_of(peer.name)}"),
            ]
        top = bottom + 10
    size = f'width="{level + OCTAVE_WIDTH * last + LABELS_WIDTH}" height="{top}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
