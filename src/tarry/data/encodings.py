"""Opening a text file however it was saved."""

import codecs
from pathlib import Path
from typing import TextIO

from tarry.errors import TarryError

BLOCK = 1 << 20
MARKS = (  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class NotTextError(TarryError):
    """A file of a kind that Tarry does not read as text."""


def open_text(path: Path) -> TextIO:
    """Line ends are read as "\\n". The whole file is checked first, so reading it cannot fail half-way."""
    try:
        return path.open(encoding=_encoding(path))
    except OSError as error:
        raise TarryError(f"cannot read {path}: {error.strerror}; check the path") from error


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        opening = file.read(4096)
    declared = next((name for mark, name in MARKS if opening.startswith(mark)), None)
    encoding = declared or _unmarked_utf16(opening) or "utf-8"
    bad_line, beyond_ascii = _scan(path, encoding)
    if bad_line is None:
        return encoding
    # Windows-1252 only if nothing in the file is UTF-8: otherwise it is damaged, and would be garbled.
    if encoding == "utf-8" and not beyond_ascii and _scan(path, "cp1252")[0] is None:
        return "cp1252"
    raise TarryError(f"{path}, line {bad_line}: not valid {encoding.removesuffix('-sig')}; save the file as UTF-8")


def _unmarked_utf16(opening: bytes) -> str | None:
    """Mostly ASCII text in UTF-16 has a zero in every other byte."""
    for name, high, low in (("utf-16-le", opening[1::2], opening[::2]), ("utf-16-be", opening[::2], opening[1::2])):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 50:
            return name
    return None


def _scan(path: Path, encoding: str) -> tuple[int | None, bool]:
    """The first line that does not decode, and whether any character beyond ASCII does."""
    lines, bad_line, beyond_ascii = 1, None, False
    with path.open(encoding=encoding, errors="tarry.mark") as file:
        while block := file.read(BLOCK):
            if "\0" in block:
                line = lines + block.count("\n", 0, block.index("\0"))
                raise NotTextError(f"{path} is not a text file: line {line} has a NUL byte; give text or JSON Lines")
            if bad_line is None and _BAD in block:
                bad_line = lines + block.count("\n", 0, block.index(_BAD))
            beyond_ascii = beyond_ascii or not block.replace(_BAD, "").isascii()
            lines += block.count("\n")
    return bad_line, beyond_ascii


_BAD = "\udfff"  # a lone surrogate, which no valid text decodes to
codecs.register_error("tarry.mark", lambda error: (_BAD, error.end))
