"""Opening a text file however it was saved."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tarry import limits
from tarry.data.compression import open_bytes
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

BLOCK = 1 << 20
LATIN = re.compile("[\x80-\u024f\u2000-\u20ff]")  # accented letters, and punctuation
MARKS = (  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class NotTextError(TarryError):
    """A file in which Tarry finds no text."""


class TextFile:
    """The whole file is checked first, so decoding it cannot fail half-way. Line ends are read as "\\n"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._encoding = _encoding(path)

    def blocks(self) -> Iterator[str]:
        return _blocks(self.path, self._encoding, "strict")

    def lines(self) -> Iterator[str]:
        with _open(self.path, self._encoding, "strict") as file:
            for number, line in enumerate(iter(lambda: file.readline(limits.RECORD_CHARACTERS + 1), ""), 1):
                if len(line) > limits.RECORD_CHARACTERS:
                    raise self.fault(number, limits.TOO_LONG)
                yield line.removeprefix("\ufeff")  # joined files keep their byte-order marks

    def fault(self, line: int, message: object) -> TarryError:
        return TarryError(f"{self.path}, line {line}: {message}")


@contextmanager
def _open(path: Path, encoding: str, errors: str) -> Iterator[TextIO]:
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors) as text:
        yield text


def _blocks(path: Path, encoding: str, errors: str = "tarry.mark") -> Iterator[str]:
    with _open(path, encoding, errors) as file:
        while block := file.read(BLOCK):
            yield block


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        opening = file.read(4096)
    declared = next((name for mark, name in MARKS if opening.startswith(mark)), None)
    encoding = declared or _unmarked_utf16(opening) or "utf-8"
    bad_line, is_mixed = _scan(path, encoding)
    if bad_line is None:
        return encoding
    # A file that is partly UTF-8 is damaged, and Windows-1252 would garble it.
    if encoding == "utf-8" and not is_mixed and _scan(path, "cp1252")[0] is None and _looks_western(path):
        logger.warning("%s is not UTF-8 at line %d, so it is read as Windows-1252", path, bad_line)
        return "cp1252"
    raise TarryError(f"{path}, line {bad_line}: not valid {encoding.removesuffix('-sig')}; save the file as UTF-8")


def _unmarked_utf16(opening: bytes) -> str | None:
    """Mostly ASCII text in UTF-16 has a zero in every other byte."""
    for name, high, low in (("utf-16-le", opening[1::2], opening[::2]), ("utf-16-be", opening[::2], opening[1::2])):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 50:
            return name
    return None


def _looks_western(path: Path) -> bool:
    """Accents come in ones and twos. Another script in a legacy encoding comes out as whole words of them."""
    block = next(block for block in _blocks(path, "cp1252") if not block.isascii())
    runs = re.findall(r"[^\x00-\x7f]+", block)
    return 2 * sum(len(run) for run in runs if len(set(run)) > 3) <= sum(map(len, runs))


def _scan(path: Path, encoding: str) -> tuple[int | None, bool]:
    """The first line that does not decode, and whether more decodes beyond ASCII than chance explains.

    A few pairs in Windows-1252, such as ß“, happen to be UTF-8 for characters of far-off scripts.
    """
    lines, bad_line, bad, beyond_ascii, is_latin = 1, None, 0, 0, False
    for block in _blocks(path, encoding):
        if "\0" in block:
            line = lines + block.count("\n", 0, block.index("\0"))
            raise NotTextError(f"{path} is not a text file: line {line} has a NUL byte; save it as UTF-8 text")
        if bad_line is None and _BAD in block:
            bad_line = lines + block.count("\n", 0, block.index(_BAD))
        if not block.isascii():
            bad, is_latin = bad + block.count(_BAD), is_latin or bool(LATIN.search(block))
            beyond_ascii += len(block) - len(block.encode("ascii", "ignore"))
        lines += block.count("\n")
    return bad_line, is_latin or 3 * (beyond_ascii - bad) > bad


_BAD = "\udfff"  # a lone surrogate, which no valid text decodes to
codecs.register_error("tarry.mark", lambda error: (_BAD, error.end))
