"""Reading settings from a TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Any

from tarry import limits
from tarry.data.encodings import TextFile
from tarry.errors import TarryError

# Looked for before parsing, whose time grows with the square of a key's parts.
LONG_KEY = re.compile(rf"^[^.=#\n]*+(?:\.[^.=#\n\],]++){{{limits.NESTING},}}+[=\]]", re.MULTILINE)


def read_config(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > limits.SETTINGS_BYTES:
        raise _too_large(path)
    if path.exists() and not path.is_file():
        raise TarryError(f"{path} is not a regular file; save the settings to one")
    text = ""
    for block in TextFile(path).blocks():
        if len(text := text + block) > limits.SETTINGS_BYTES:  # once unpacked
            raise _too_large(path)
    try:
        values = None if LONG_KEY.search(text) else tomllib.loads(text)
    except RecursionError:
        values = None
    except ValueError as error:
        raise TarryError(f"{path} is not valid TOML: {error}; mend that line") from None
    if values is None or limits.nests_too_deeply(values):
        raise TarryError(f"{path}: {limits.TOO_DEEP}")
    return values


def _too_large(path: Path) -> TarryError:
    return TarryError(f"{path} has over {limits.SETTINGS_BYTES:,} bytes, so it is no file of settings; check the path")
