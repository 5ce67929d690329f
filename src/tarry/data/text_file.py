"""Reading a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import bytesense

from tarry import limits
from tarry.errors import TarryError, first_line

logger = logging.getLogger(__name__)

BLOCK = 1 << 20
SAMPLE_BLOCK = 1 << 12
SHORT_LINE = 32  # bytes
ENCODINGS = ["utf_8", "cp1252", "utf_8_sig", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]  # in order of preference
MAY_BE_GARBLED = "if it is damaged or in another encoding, its text is garbled: set encoding, or save the file as UTF-8"
DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd writes the second
UTF8_CONTINUATIONS = range(0x80, 0xC0)
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as errors="surrogateescape" gives it


class NotTextError(TarryError):
    """A file holds no text. In a folder or a pattern, such a file is skipped."""


class TextFile:
    """Every line end is read as "\\n"."""

    def __init__(self, path: Path, encoding: str | None = None, needed: int | None = None, name: str = "") -> None:
        """It checks the whole file now, so that reading cannot fail half-way, or only the bytes that are `needed`."""
        self.path, self.name = path, name or str(path)
        self._needed, self._guess = needed, ""
        self._encoding = encoding or self._detect_encoding()
        for _ in islice(self.blocks(), self._count_needed(BLOCK)):
            pass
        if self._guess:
            logger.warning("%s is not UTF-8, so it is read as %s; %s", self.name, self._guess, MAY_BE_GARBLED)

    @property
    def checked_lines(self) -> int | None:
        """How far a check of the file's lines should read. None is to the end."""
        return self._count_needed(SHORT_LINE)

    def blocks(self) -> Iterator[str]:
        with self._open() as (file, stream), io.TextIOWrapper(stream, self._encoding, "surrogateescape") as text:
            line = 1
            for index, block in enumerate(self._read(file, text, BLOCK)):
                yield self._checked(block if index else block.removeprefix("\ufeff"), line)
                line += block.count("\n")

    def lines(self) -> Iterator[str]:
        with self._open() as (file, stream), io.TextIOWrapper(stream, self._encoding, "surrogateescape") as text:
            total = 0
            for number, line in enumerate(iter(lambda: text.readline(limits.RECORD_CHARACTERS + 1), ""), 1):
                if len(line) > limits.RECORD_CHARACTERS:
                    raise TarryError(f"{self.name}, line {number}: {limits.TOO_LONG}")
                if self._needed is not None:  # The constructor has not checked this far.
                    check_unpacked_size(self.path, file.tell(), total := total + len(self._checked(line, number)))
                yield line.removeprefix("\ufeff")  # concatenated files keep their byte-order marks

    def _count_needed(self, size: int) -> int | None:
        return None if self._needed is None else 1 + self._needed // size

    def _detect_encoding(self) -> str:
        detected = bytesense.detect_stream(self._sample(), cp_isolation=ENCODINGS, encoding_hint="utf_8")
        # Almost any bytes are valid UTF-16, so a weak guess at it is ignored. What is not recognised must be UTF-8.
        encoding = str(detected.encoding) if detected.encoding == "cp1252" or detected.confidence >= 0.8 else "utf_8"
        if encoding != "utf_8" and not detected.bom_detected:
            self._guess = "Windows-1252" if encoding == "cp1252" else "UTF-16"
        return encoding

    def _checked(self, text: str, first_line: int) -> str:
        if "\0" in text:
            line = first_line + text.count("\n", 0, text.index("\0"))
            raise NotTextError(f"{self.name} is not a text file: line {line} has a NUL byte; save it as UTF-8 text")
        if not text.isascii() and (undecoded := UNDECODED_BYTE.search(text)):
            line, encoding = first_line + text.count("\n", 0, undecoded.start()), self._encoding.replace("_", "-")
            raise TarryError(f"{self.name}, line {line}: not valid {encoding}; save the file as UTF-8, or set encoding")
        return text

    def _sample(self) -> Iterator[bytes]:
        """Yields the first block and a few that are not ASCII, since bytesense copies a long stream to disk."""
        with self._open() as (file, stream):
            blocks = islice(self._read(file, stream, SAMPLE_BLOCK), self._count_needed(SAMPLE_BLOCK))
            yield (first := next(blocks, b""))
            for count, block in enumerate(block for block in blocks if not block.isascii()):
                yield block
                if count >= 3 and block[-2:].isascii():  # The sample must not end inside a character.
                    return
            if b"\0" not in first and not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                yield bytes(takewhile(UTF8_CONTINUATIONS.__contains__, stream.read(3)))

    def _read(self, file: io.BufferedReader, stream: Any, size: int) -> Iterator[Any]:
        total = 0
        while block := stream.read(size):
            total += len(block)
            check_unpacked_size(self.path, file.tell(), total)
            yield block

    @contextmanager
    def _open(self) -> Iterator[tuple[io.BufferedReader, Any]]:
        """Yields the file and its decompressed stream. Content decides, as a browser may unpack a .gz download."""
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise TarryError(f"cannot read {self.path}: {error.strerror}; check the path") from error
        try:
            with file:
                if file.peek(4).startswith(ZSTD_MAGIC):
                    import pyarrow  # unlike the zstandard package, it notices a stream that is cut off

                    yield file, pyarrow.CompressedInputStream(file, "zstd")
                else:
                    opened = (unpack(file) for magic, unpack in DECOMPRESSORS.items() if re.match(magic, file.peek(10)))
                    yield file, next(opened, file)
        except UnicodeError as error:
            raise TarryError(f"{self.name} is damaged ({first_line(error)}); save the file as UTF-8") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise TarryError(
                f"{self.name} is cut off or damaged ({first_line(error)}); restore it or download it again"
            ) from error


def check_unpacked_size(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * packed:
        raise TarryError(
            f"{path} unpacks to more than {limits.UNPACKED_RATIO} times its size, which real text does not; "
            "if you trust it, unpack it first"
        )
