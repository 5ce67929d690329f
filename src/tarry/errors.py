"""The exception that stands for a mistake the user can mend, and help with its messages."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class TarryError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name that `name` most resembles."""
    return difflib.get_close_matches(name, list(valid), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require(module: str, extra: str, purpose: str) -> Any:
    """A module that comes with one of the package's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise TarryError(
            f"the {extra} extra is needed {purpose} ({first_line(error)}); in a clone, run: pip install '.[{extra}]'"
        ) from error
