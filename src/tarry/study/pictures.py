"""An inspection as a page, a picture or a table."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tarry.errors import TarryError
from tarry.files import json_bytes, make_folder
from tarry.study import plots
from tarry.study.documents import page, table, write
from tarry.visible import visible

SUFFIXES = (".html", ".svg", ".png", ".csv", ".json")


class Shades(NamedTuple):
    """Rows of values, on one scale."""

    low: float
    high: float
    shares: list[list[float]]  # from 0 to 1, or NaN
    colours: list[list[tuple[str, str]]]

    @staticmethod
    def of(rows: Iterable[Sequence[float | None]], from_zero: bool = False) -> "Shades":
        values = np.array(list(rows), float)
        present = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        low, high = 0.0 if from_zero else float(present.min()), float(present.max())
        if high - low <= 1e-6 * abs(high):  # rounding is no pattern
            low = min(0.0, low)
        shares = ((values - low) / ((high - low) or 1)).tolist()
        return Shades(low, high, shares, [plots.heat(row) for row in shares])


def shown(text: str) -> str:
    """Line ends are marked, and kept."""
    return "↵\n".join(map(visible, text.split("\n")))


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise TarryError(f"cannot tell what to write to {path}; end its name with one of {', '.join(SUFFIXES)}")


def save_inspection(inspection: dict[str, Any], path: str | Path) -> None:
    """As the file's suffix says: a page with every map, a picture of the compute, or the numbers."""
    check_suffix(path := Path(path).expanduser())
    tokens, maps, kind = inspection["tokens"], inspection["maps"], path.suffix.lower()[1:]
    labels = [token["label"] for token in tokens]
    if kind == "html":
        shades = {name: Shades.of(own["rows"].values(), name == "compute") for name, own in maps.items()}
        look = {
            "compute": Shades.of([[token["compute"] for token in tokens]]),
            "scale": [ground for ground, _ in plots.heat([0, 0.25, 0.5, 0.75, 1])],
        }
        content = page("inspection.html", **inspection, **look, shades=shades, shown=shown)
    elif kind == "csv":
        columns = {f"{name}: {site}": values for name, own in maps.items() for site, values in own["rows"].items()}
        content = table(token | {name: own[at] for name, own in columns.items()} for at, token in enumerate(tokens))
    elif kind == "json":
        content = json_bytes(inspection)
    else:
        content = plots.heat_map(maps["compute"]["rows"], labels, maps["compute"]["title"], kind)
    make_folder(path.parent)
    write(path, content)
