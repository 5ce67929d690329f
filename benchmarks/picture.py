"""Draws docs/pictures/speed.svg from the tables that channels.py printed into docs/speed.md.

python benchmarks/picture.py
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tarry.study.plots import PALETTE, RC_PARAMS

DOCS = Path(__file__).parent.parent / "docs"
TARRY, LLAMA = PALETTE[:2]
LABEL_OFFSETS = {"Q4_K_M": (0, 6), "Q4_0": (0, 6)}  # in points; other labels go below


def tables():
    """Returns, for each model, each budget's or format's rise in perplexity and its speed."""
    sections = re.findall(r"^### (SmolLM2\S+)\n(.*?)(?=^#)", (DOCS / "speed.md").read_text("utf-8"), re.M | re.S)
    points = {}
    for model, text in sections:
        header, _, *rows = (line.strip("|").split("|") for line in text.splitlines() if line.startswith("|"))
        quality, speed = header.index("perplexity ÷ float32's"), header.index("÷ Q8_0")
        points[model] = {row[0]: (float(row[quality]) - 1, float(row[speed])) for row in rows}
    return points


def draw(axes, points):
    budgets = {name: point for name, point in points.items() if name[0].isdigit()}
    formats = {name: point for name, point in points.items() if name not in budgets}
    axes.plot(*zip(*budgets.values(), strict=True), "o-", color=TARRY, label="Tarry, by budget")
    axes.plot(*zip(*formats.values(), strict=True), "s", color=LLAMA, label="llama.cpp, by format")
    for name, point in budgets.items():
        axes.annotate(name, point, (-5, 5), textcoords="offset points", color=TARRY, ha="right", size=8)
    for name, point in formats.items():
        offset = LABEL_OFFSETS.get(name, (0, -13))
        axes.annotate(name, point, offset, textcoords="offset points", color=LLAMA, ha="center", size=8)
    axes.set_xscale("symlog", linthresh=0.05, linscale=0.7)
    axes.set_xticks([0, 0.02, 0.05, 0.1, 0.2, 0.4])
    axes.minorticks_off()
    axes.set(xlim=(-0.012, 0.55), ylim=(0.65, 2.95), xlabel="perplexity above float32's")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


if __name__ == "__main__":
    with matplotlib.rc_context(RC_PARAMS | {"svg.fonttype": "none"}):
        figure, models = Figure((9, 3), layout="constrained"), tables()
        for axes, (model, points) in zip(figure.subplots(1, len(models), sharey=True), models.items(), strict=True):
            draw(axes, points)
            axes.set_title(model)
        figure.axes[0].set_ylabel("decoding speed ÷ Q8_0's")
        figure.axes[0].legend(frameon=False, loc="upper left")
        figure.savefig(DOCS / "pictures" / "speed.svg", metadata={"Date": None, "Creator": None})
