"""An inspection in the terminal. The maps are shaded as well as coloured, so they can be read in a log."""

import math
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tarry.cli.printing import Record
from tarry.errors import TarryError
from tarry.study.pictures import Shades, shown

BLOCKS, PLAIN = "·░▒▓█", ".:+*#"


def inspection(result: Record, names: Sequence[str]) -> None:
    tokens, maps, console = result["tokens"], result["maps"], Console(highlight=False, markup=False, emoji=False)
    if unknown := [name for name in names if name not in (*maps, "all")]:
        raise TarryError(f"this model has no map {unknown[0]!r}; choose from {', '.join(maps)}, or all")
    compute, text = Shades.of([[token["compute"] for token in tokens]]), Text()
    for token, (ground, ink) in zip(tokens, compute.colours[0], strict=True):
        text.append(_encodable(shown(token["text"]), console), f"{ink} on {ground}")
    console.print(text)
    least = min(token["compute"] for token in tokens)
    console.print(f"\nBudget {result['budget_realised']:.3f}; tokens got from {least:.2f} to {compute.high:.2f}.")
    for name in maps if "all" in names else names:
        _map(console, tokens, maps[name], from_zero=name == "compute")
    if others := [name for name in maps if name not in names and "all" not in names]:
        console.print(f"\nAlso, with --show or in --out page.html: {', '.join(others)}")


def _map(console: Console, tokens: Sequence[Record], own: Record, from_zero: bool) -> None:
    shades, marks = Shades.of(own["rows"].values(), from_zero), BLOCKS if console.encoding.startswith("utf") else PLAIN
    caveat = ", choosing tokens as in training" * own["sees_future"]
    console.print(_encodable(f"\n{own['title']}{caveat}: {shades.low:.3g} {marks} {shades.high:.3g}", console))
    labels, indent = [_encodable(token["label"], console) for token in tokens], 1 + max(map(len, own["rows"]))
    for line in _lines([max(1, cell_len(label)) for label in labels], max(8, console.width - indent)):
        console.print(" " * indent + "".join(labels[at] for at in line), soft_wrap=True)
        for site, shares, colours in zip(own["rows"], shades.shares, shades.colours, strict=True):
            text = Text(_encodable(site, console).ljust(indent))
            for at, width in line.items():
                mark = " " if math.isnan(shares[at]) else marks[round(shares[at] * (len(marks) - 1))]
                text.append(mark * width, colours[at][0])
            console.print(text, soft_wrap=True)


def _lines(widths: Sequence[int], room: int) -> list[dict[int, int]]:
    """The tokens of each line, with their widths."""
    lines: list[dict[int, int]] = []
    for at, width in enumerate(widths):
        if not lines or sum(lines[-1].values()) + width > room:
            lines.append({})
        lines[-1][at] = width
    return lines


def _encodable(text: str, console: Console) -> str:
    return text.encode(console.encoding, "replace").decode(console.encoding)
