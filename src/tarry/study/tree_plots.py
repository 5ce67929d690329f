"""Draws parsed sentences, one below another."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tarry.escaping import escape_unprintable
from tarry.study.plots import PALETTE, figure_axes
from tarry.study.summary import Record

CHARACTER_INCHES, LEVEL_INCHES, MAX_INCHES = 0.078, 0.2, 100
LINE: Any = {"color": PALETTE[0], "linewidth": 1}


def plot_trees(parses: Sequence[Record], file_format: str, title: str) -> bytes:
    """Positions are in characters across, and in levels of a tree upwards."""
    with figure_axes(file := io.BytesIO(), (1, 1), file_format, title) as axes:
        baseline, width = 0.0, 0.0
        for parse in reversed(parses):
            words = [escape_unprintable(word) for word in parse["words"]]
            sizes = np.array([len(word) + 2 for word in words])
            centres = sizes.cumsum() - sizes / 2
            for word, x in zip(words, centres, strict=True):
                axes.text(x, baseline - 0.2, word, ha="center", va="top", family="monospace")
            draw, tree = (_draw_spans, parse["spans"]) if "spans" in parse else (_draw_arcs, parse["heads"])
            baseline, width = baseline + draw(axes, centres, baseline, tree) + 2, max(width, sizes.sum())
        axes.set(xlim=(0, width), ylim=(-1.2, baseline - 1.5))
        axes.set_axis_off()
        size = np.minimum([CHARACTER_INCHES * width + 0.2, LEVEL_INCHES * baseline + 0.2], MAX_INCHES)
        axes.figure.figure.set_size_inches(*size)
    return file.getvalue()


def _draw_spans(axes: Axes, centres: Any, baseline: float, spans: Sequence[Sequence[int]]) -> int:
    """Returns the tree's height."""
    tops = {index: (x, 0) for index, x in enumerate(centres)}  # of the subtrees so far, by their first word
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        children = [tops.pop(index) for index in range(start, end) if index in tops]
        tops[start] = top = (children[0][0] + children[-1][0]) / 2, 1 + max(height for _, height in children)
        for x, height in children:
            axes.plot([x, x, top[0]], baseline + np.array([height, top[1], top[1]]), **LINE)
    return tops[0][1]


def _draw_arcs(axes: Axes, centres: Any, baseline: float, heads: Sequence[int]) -> int:
    """An arrow runs from a head to its dependent, above the arrows between them. Returns the greatest height."""
    heights = np.zeros(len(heads), int)  # above the gap after each word

    def arrow(word: int, height: int) -> None:
        style = {"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0, "mutation_scale": 7, **LINE}
        axes.annotate("", (centres[word], baseline), (centres[word], baseline + height), arrowprops=style)

    arcs = [(word, head - 1) for word, head in enumerate(heads) if head]
    for word, head in sorted(arcs, key=lambda arc: abs(arc[0] - arc[1])):
        gaps = slice(min(word, head), max(word, head))
        heights[gaps] = height = heights[gaps].max() + 1
        x = centres[head] + 0.7 * np.sign(word - head)  # It leaves beside the arrow that arrives.
        axes.plot([x, x, centres[word]], baseline + np.array([0, height, height]), **LINE)
        arrow(word, height)
    for root in (word for word, head in enumerate(heads) if not head):
        arrow(root, heights.max() + 1)
    return int(heights.max()) + 1
