"""Draws docs/pictures/speed.svg from the tables that lowbit.py and speculation.py printed into docs/speed.md.

python benchmarks/picture.py
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tarry.study.plots import PALETTE, RC_PARAMS

DOCS = Path(__file__).parent.parent / "docs"
TARRY, LLAMA = PALETTE[:2]
MODEL, OURS = "SmolLM2-1.7B-Instruct", "4.4 bits"
LABELS = {  # These would overlap their neighbours.
    "Tarry, 4.7 bits": ((-8, -3), "right"),
    "Tarry with the drafter, on prose": ((8, -9), "left"),
    "Tarry with the drafter, on code": ((8, 2), "left"),
    "Q4_K_M": ((-8, -3), "right"),
    "IQ4_NL": ((8, -3), "left"),
    "Q8_0": ((8, -3), "left"),
}


def table(heading):
    """The first table after a heading, by its first column and then by its header."""
    text = (DOCS / "speed.md").read_text("utf-8").partition(f"# {heading}\n")[2]
    header, _, *rows = (line.strip("|").split("|") for line in re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines())
    return {row[0]: dict(zip(header, row, strict=False)) for row in rows}


def points():
    """Each label and colour, with its KL divergence on conversations, and its speed relative to llama.cpp."""
    formats = table(MODEL)
    for name, row in formats.items():
        speed = float(re.search(r"\((.*)\)", row["decoding"])[1])
        yield (f"Tarry, {name}", TARRY) if "bits" in name else (name, LLAMA), float(row["conversations"]), speed
    for kind in ("prose", "code"):
        speed = float(table("Speculation")[f"{kind}, greedy"]["÷ llama.cpp"])
        yield (f"Tarry with the drafter, on {kind}", TARRY), float(formats[OURS]["conversations"]), speed


if __name__ == "__main__":
    with matplotlib.rc_context(RC_PARAMS | {"svg.fonttype": "none"}):
        figure = Figure((7, 3.2), layout="constrained")
        axes = figure.subplots()
        for (label, colour), *point in points():
            axes.plot(*point, "o" if colour == TARRY else "s", color=colour)
            offset, side = LABELS.get(label, ((8, -3), "left") if colour == TARRY else ((0, -14), "center"))
            axes.annotate(label, point, offset, textcoords="offset points", color=colour, ha=side, size=9)
        axes.set(xlim=(0, 0.13), ylim=(0, 3.1), title=f"{MODEL} on two cores, in Tarry and in other engines' formats")
        axes.set(xlabel="KL divergence from float32, on conversations", ylabel="decoding speed ÷ llama.cpp's fastest")
        figure.savefig(DOCS / "pictures" / "speed.svg", metadata={"Date": None, "Creator": None})
