"""Writing pages and tables in which a user's text stays text."""

import base64
import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tarry.files import replacing
from tarry.visible import visible

FORMULA_OPENINGS = ("=", "+", "-", "@")


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def page(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("tarry.study"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["visible"] = visible
    environment.filters["embedded"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return environment.get_template(template).render(values).encode()


def table(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """CSV, with the byte-order mark by which spreadsheets know UTF-8."""
    cells = [{_cell(name): _cell(value) for name, value in row.items()} for row in rows]
    writer = csv.DictWriter(text := io.StringIO(), list({name: None for row in cells for name in row}))
    writer.writeheader()
    writer.writerows(cells)
    return text.getvalue().encode("utf-8-sig")


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_OPENINGS) + visible(value)  # or a spreadsheet would run it
