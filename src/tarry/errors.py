"""The exception for mistakes that a user can fix, and helpers for writing its messages."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class TarryError(ValueError):
    """Raised for bad input. The message is one line that names the cause and the remedy."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """Returns the valid name that `name` most resembles."""
    return difflib.get_close_matches(name, list(valid), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional dependency, or raises an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise TarryError(
            f"the {extra} extra is needed {purpose} ({first_line(error)}); in a clone, run: pip install '.[{extra}]'"
        ) from error
