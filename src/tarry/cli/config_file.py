"""Reading the small files that a command names: settings in TOML, and JSON schemas."""

import re
import tomllib
from pathlib import Path
from typing import Any

from tarry import limits
from tarry.data.text_file import TextFile
from tarry.errors import TarryError

# tomllib's time grows with the square of the number of parts in a dotted key, so long keys are refused before parsing.
LONG_KEY = re.compile(rf"^[^.=#\n]*+(?:\.[^.=#\n\],]++){{{limits.NESTING},}}+[=\]]", re.MULTILINE)


def read_text(path: Path) -> str:
    """A block of a file is longer than the limit, so one is enough."""
    text = next(TextFile(path, "utf-8", needed=limits.SETTINGS_BYTES).blocks(), "")
    if len(text) > limits.SETTINGS_BYTES:
        raise _too_large(path)
    return text


def read_config(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > limits.SETTINGS_BYTES:
        raise _too_large(path)
    if path.exists() and not path.is_file():
        raise TarryError(f"{path} is not a regular file; save the settings to a file")
    text = read_text(path)
    try:
        values = None if LONG_KEY.search(text) else tomllib.loads(text)
    except RecursionError:
        values = None
    except ValueError as error:
        raise TarryError(f"{path} is not valid TOML: {error}; fix that line") from None
    if values is None or limits.nests_too_deeply(values):
        raise TarryError(f"{path}: {limits.TOO_DEEP}")
    return values


def _too_large(path: Path) -> TarryError:
    return TarryError(
        f"{path} has over {limits.SETTINGS_BYTES:,} bytes, too many for a config or a schema; check the path"
    )
