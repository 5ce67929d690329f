"""Prints the result of `tarry inspect` as heat maps. Cells are shaded as well as coloured, so a log stays readable."""

import math
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tarry.cli.terminal import Record
from tarry.errors import TarryError
from tarry.study.inspection_report import HeatMap, display_text, displayed_maps

UNICODE_SHADES, ASCII_SHADES = "·░▒▓█", ".:+*#"


def print_inspection(result: Record, map_names: Sequence[str]) -> None:
    """Prints the text, coloured by each token's compute, and then the named maps."""
    tokens, maps = result["tokens"], displayed_maps(result)
    if unknown := [name for name in map_names if name not in (*maps, "all")]:
        raise TarryError(f"this model has no map {unknown[0]!r}; choose from {', '.join(maps)}, or all")
    if "all" in map_names:
        map_names = list(maps)

    console, text = Console(highlight=False, markup=False, emoji=False), Text()
    compute = [token["compute"] for token in tokens]
    for token, (background, foreground) in zip(
        tokens, HeatMap.from_rows([compute], is_share=True).colours[0], strict=True
    ):
        text.append(_encodable(display_text(token["text"]), console), f"{foreground} on {background}")
    console.print(text)
    compute_range = f"from {min(compute):.2f} to {max(compute):.2f}"
    console.print(f"\nRealised budget {result['budget_realised']:.3f}; compute per token ranges {compute_range}.")
    if drafted := maps.get("drafted"):
        called = [value for value in drafted["rows"]["model"] if value is not None]
        console.print(f"The model wrote {len(called)} new tokens in {sum(called):.0f} passes.")
    for name in map_names:
        _print_map(console, tokens, maps[name], is_share=name == "compute")
    if others := [name for name in maps if name not in map_names]:
        console.print(f"\nOther maps, with --show or in --out page.html: {', '.join(others)}")


def _print_map(console: Console, tokens: Sequence[Record], token_map: Record, is_share: bool) -> None:
    heat_map = HeatMap.from_rows(token_map["rows"].values(), is_share)
    shades = UNICODE_SHADES if console.encoding.startswith("utf") else ASCII_SHADES
    title = token_map["title"] + (", under top-k routing" if token_map["sees_future"] else "")
    legend = f"{heat_map.low:.3g} {shades} {heat_map.high:.3g}"
    if is_share:
        legend = "  ".join(f"{shade} {index / (len(shades) - 1):.0%}" for index, shade in enumerate(shades))
    console.print(_encodable(f"\n{title}: {legend}", console))

    labels = [_encodable(token["label"], console) for token in tokens]
    widths = [max(1, cell_len(label)) for label in labels]
    indent = 1 + max(map(len, token_map["rows"]))
    for positions in _wrap(widths, max(8, console.width - indent)):
        console.print(" " * indent + "".join(labels[position] for position in positions), soft_wrap=True)
        for row_label, values, colours in zip(token_map["rows"], heat_map.normalised, heat_map.colours, strict=True):
            line = Text(_encodable(row_label, console).ljust(indent))
            for position in positions:
                value, (colour, _) = values[position], colours[position]
                shade = " " if math.isnan(value) else shades[round(value * (len(shades) - 1))]
                line.append(shade * widths[position], colour)
            console.print(line, soft_wrap=True)


def _wrap(widths: Sequence[int], line_width: int) -> list[list[int]]:
    """Breaks tokens of these widths into lines, and returns the positions of each line's tokens."""
    lines: list[list[int]] = []
    used = 0
    for position, width in enumerate(widths):
        if not lines or used + width > line_width:
            lines.append([])
            used = 0
        lines[-1].append(position)
        used += width
    return lines


def _encodable(text: str, console: Console) -> str:
    """Replaces the characters that the terminal's encoding lacks."""
    return text.encode(console.encoding, "replace").decode(console.encoding)
