"""Options that several commands share."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tarry.errors import TarryError


def _load_plugins(paths: list[Path] | None) -> None:
    for path in paths or ():
        from tarry.model.registry import load_plugin

        load_plugin(path)


TEXT = "A file, a folder, a quoted pattern or dataset:NAME, repeatable"

Model = Annotated[str, Argument(help="A run folder, a checkpoint folder or a hub name.", metavar="MODEL")]
Data = Annotated[
    list[Path] | None,
    Option(help=f"{TEXT}. [default: text that needs no download]", metavar="PATH"),
]
DataOrTask = Annotated[
    list[Path] | None,
    Option(help=f"{TEXT}; or task:NAME. [default: the text that ships with Python]", metavar="PATH"),
]
Steps = Annotated[int | None, Option(help="Optimiser steps.", metavar="N")]
Seed = Annotated[int | None, Option(help="Of the weights and the order of the data.", metavar="N")]
Budget = Annotated[
    float | None, Option(help="The share of the blocks' work to do. [default: the model's]", metavar="B")
]
Context = Annotated[int | None, Option(help="Tokens in a window. [default: 512, or the model's]")]
Weights = Annotated[str | None, Option(help="float32, bfloat16 or int8. [default: by device]", metavar="W")]
TextField = Annotated[str, Option(help="The field or column that holds the text.")]
Hold = Annotated[bool, Option("--hold", help="Steer the thresholds so that any text realises the budget.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, mps, ...")]
Config = Annotated[Path | None, Option(help="Settings from a TOML file.", metavar="FILE")]
Assignments = Annotated[list[str] | None, Option("--set", help="One setting; repeatable.", metavar="KEY=VALUE")]
Changes = Annotated[
    list[str] | None, Option("--set", help="Change one of the saved model's settings; repeatable.", metavar="KEY=VALUE")
]
Plugins = Annotated[
    list[Path] | None,
    Option(help="A Python file that registers methods; repeatable.", metavar="FILE", callback=_load_plugins),
]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Also log for TensorBoard, in DIR/tensorboard.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]


def settings(config: Path | None, assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """As flat keys, in rising order of precedence: the file, `--set`, and flags that were given."""
    from tarry.cli.config_file import read_config
    from tarry.settings import flatten

    pairs = [
        *flatten(read_config(config) if config else {}),
        *map(_assignment, assignments or ()),
        *((name, value) for name, value in flags.items() if value is not None),
    ]
    merged: dict[str, Any] = {}
    for key, value in pairs:
        merged.pop(key, None)  # to the end, past any other spelling of the same setting
        merged[key] = value
    return merged


def sweeps(given: list[str] | None) -> dict[str, list[Any]]:
    """`capacity=0.25,0.5` as a setting. A comma within brackets belongs to one value."""
    swept = {}
    for text in given or ():
        key, _, values = text.partition("=")
        if not values:
            raise TarryError(f"--sweep {text} is not KEY=A,B; write it as capacity=0.25,0.5")
        swept[f"sweep.{key.strip()}"] = [_assignment(f"{key}={own}")[1] for own in re.split(r",(?![^[]*])", values)]
    return swept


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise TarryError(f"--set {text} has no value; write --set {text}=VALUE")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):  # a bare word
        return key.strip(), value.strip()
