"""The figures of reports. They are drawn without pyplot, so no window opens and no global state changes."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tarry.study.summary import Record

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b8860b", "#56b4e9", "#7f3c8d", "#555555", "#8c564b", "#8a9a00")
HEAT = "YlOrRd"
SIDES = ((1, 0), (-1, 0), (1, 1), (1, -1))
AXES = {  # title and unit
    "flops_per_token": ("MFLOP a token", 1e6),
    "decode_ms": ("ms to decode a token", 1),
    "kv_bytes_per_token": ("cache bytes a token", 1),
}
METRICS = {"loss": "causal loss (nats)", "bits_per_byte": "causal bits per byte"}
BESIDE: Any = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.hashsalt": "tarry",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def _size(entries: int, legend: bool) -> tuple[float, float]:
    return (6.6, max(3.3, 0.21 * entries)) if legend else (4.2, 3.3)


@contextmanager
def _drawing(file: io.BytesIO, size: tuple[float, float], kind: str = "svg") -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, layout="constrained")
        yield figure.subplots()
        figure.savefig(file, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)


def frontier(rows: Sequence[Record], metric: str, cost: str, legend: bool = False) -> bytes:
    """Each entrant is a numbered disc, which is filled if none is both cheaper and better."""
    title, unit = AXES[cost]
    with _drawing(file := io.BytesIO(), _size(len(rows), legend)) as axes:
        points = np.array([(row[cost] / unit, row[metric]) for row in rows])
        leading = sorted(point for point, row in zip(points.tolist(), rows, strict=True) if cost in row["frontiers"])
        axes.step(*zip(*leading, strict=True), where="post", color="#999999", linestyle="--", label="frontier")
        for number, (row, (x, y)) in enumerate(zip(rows, points, strict=True)):
            own, fill = colour(number), colour(number) if cost in row["frontiers"] else "white"
            axes.errorbar(x, y, row[f"{metric}_margin"], color=own, alpha=0.5, capsize=2, linewidth=1)
            axes.scatter(x, y, 30, fill, edgecolors=own, zorder=3, label=f"{number + 1}  {row['entrant']}")
        axes.margins(x=0.12)
        if spread := np.ptp(points[:, 1]):  # or one wide interval would squash all the means together
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, points[:, 1].min() - spread), min(high, points[:, 1].max() + spread))
        axes.set(xlabel=title, ylabel=METRICS[metric])
        _number(axes, dict(enumerate(points)))
        if legend:
            axes.legend(**BESIDE)
    return file.getvalue()


def _number(axes: Axes, points: Mapping[int, Any]) -> None:
    """Each number goes beside its point, in the first place that is free."""
    low, high = np.array([axes.get_xlim(), axes.get_ylim()]).T
    places = (np.array(list(points.values())) - low) / (high - low)
    taken = list(places)
    for (number, point), place in zip(points.items(), places, strict=True):
        beside = (tuple(place + 0.035 * steps * np.array(side)) for steps in count(1) for side in SIDES)
        taken.append(next(own for own in beside if (np.abs(np.array(taken) - own).max(1) > 0.034).all()))
        look: Any = {"color": colour(number), "size": 8, "ha": "center", "va": "center_baseline", "weight": "bold"}
        axes.annotate(str(number + 1), point, taken[-1], textcoords="axes fraction", **look)


def curves(
    by_entrant: Mapping[str, Mapping[str, Any]], lines: Mapping[str, str], title: str, legend: bool = False
) -> bytes | None:
    """Means over seeds. `lines` gives the curves to draw, with their line styles. None if no entrant has any."""
    drawn = [(n, name, own[name]) for n, own in enumerate(by_entrant.values()) for name in lines if name in own]
    if not drawn:
        return None
    with _drawing(file := io.BytesIO(), _size(len(drawn), legend)) as axes:
        for number, name, points in drawn:
            label = f"{number + 1}  {list(by_entrant)[number]}: {name.removesuffix('_gate')}"
            look: Any = {"color": colour(number), "linewidth": 1.2, "markersize": 3, "label": label}
            axes.plot(*np.array(points, float).T[:2], lines[name], **look)
        axes.set(xlabel="step", ylabel=title, xlim=(0, None))
        _number(axes, {number: points[-1][:2] for number, _, points in reversed(drawn)})
        if legend:
            axes.legend(**BESIDE)
    return file.getvalue()


def heat_map(values: Mapping[str, Sequence[float | None]], tokens: Sequence[str], title: str, kind: str) -> bytes:
    narrow = max(map(len, tokens)) == 1
    size = 2.6 + (0.13 if narrow else 0.17) * len(tokens), (1.1 if narrow else 1.7) + 0.2 * len(values)
    with _drawing(file := io.BytesIO(), size, kind) as axes:
        image = axes.imshow(np.array(list(values.values()), float), HEAT, aspect="auto", interpolation="none", vmin=0)
        axes.set_xticks(range(len(tokens)), tokens, family="monospace")
        for label in axes.get_xticklabels():
            label.set_rotation(90 * (len(label.get_text()) > 1))
        axes.set_yticks(range(len(values)), list(values))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.set_title(title, loc="left", size=9)
        axes.figure.colorbar(image, pad=0.01, aspect=8)
    return file.getvalue()


def heat(shares: Sequence[float]) -> list[tuple[str, str]]:
    """For values from 0 to 1: a background colour, and an ink that can be read on it."""
    colours = matplotlib.colormaps[HEAT](np.array(shares, float), bytes=True).tolist()
    inks = ("#ffffff" if share > 0.62 else "#000000" for share in shares)
    return [(f"#{bytes(own[:3]).hex()}", ink) for own, ink in zip(colours, inks, strict=True)]
