"""Reading a file as text, whatever its compression, encoding and line ends."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import bytesense

from tarry import limits
from tarry.errors import TarryError, first_line

logger = logging.getLogger(__name__)

BLOCK = 1 << 20
SAMPLE_BLOCK = 1 << 12
ENCODINGS = ["utf_8", "cp1252", "utf_8_sig", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]  # in order of preference
MAY_BE_GARBLED = "if it is damaged or in another encoding, that garbles its text: save the file as UTF-8"
GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd writes the second
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as errors="surrogateescape" gives it


class NotTextError(TarryError):
    """A file holds no text. In a folder or a pattern, such a file is skipped."""


class TextFile:
    """The constructor checks the whole file, so reading cannot fail half-way. Every line end is read as "\\n"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        detected = bytesense.detect_stream(self._sample(), cp_isolation=ENCODINGS, encoding_hint="utf_8")
        # Almost any bytes are valid UTF-16, so a weak guess at it is ignored. What is not recognised must be UTF-8.
        is_recognised = detected.encoding == "cp1252" or detected.confidence >= 0.8
        self._encoding = str(detected.encoding) if is_recognised else "utf_8"
        self._require_text()
        if self._encoding != "utf_8" and not detected.bom_detected:
            name = "Windows-1252" if self._encoding == "cp1252" else "UTF-16"
            logger.warning("%s is not UTF-8, so it is read as %s; %s", path, name, MAY_BE_GARBLED)

    def blocks(self) -> Iterator[str]:
        with self._open() as (file, stream), io.TextIOWrapper(stream, self._encoding, "surrogateescape") as text:
            yield from self._read(file, text, BLOCK)

    def lines(self) -> Iterator[str]:
        with self._open() as (_, stream), io.TextIOWrapper(stream, self._encoding) as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.RECORD_CHARACTERS + 1), ""), 1):
                if len(line) > limits.RECORD_CHARACTERS:
                    raise TarryError(f"{self.path}, line {number}: {limits.TOO_LONG}")
                yield line.removeprefix("\ufeff")  # concatenated files keep their byte-order marks

    def _require_text(self) -> None:
        block_start_line = 1
        for block in self.blocks():
            if "\0" in block:
                line = block_start_line + block.count("\n", 0, block.index("\0"))
                raise NotTextError(f"{self.path} is not a text file: line {line} has a NUL byte; save it as UTF-8 text")
            if undecoded := UNDECODED_BYTE.search(block):
                line = block_start_line + block.count("\n", 0, undecoded.start())
                raise TarryError(
                    f"{self.path}, line {line}: not valid {self._encoding.replace('_', '-')}; save the file as UTF-8"
                )
            block_start_line += block.count("\n")

    def _sample(self) -> Iterator[bytes]:
        """Yields the first block and a few that are not ASCII, since bytesense copies a long stream to disk."""
        with self._open() as (file, stream):
            blocks = self._read(file, stream, SAMPLE_BLOCK)
            yield next(blocks, b"")
            for count, block in enumerate(block for block in blocks if not block.isascii()):
                yield block
                if count >= 3 and block[-2:].isascii():  # The sample must not end inside a character.
                    return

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
                    yield file, gzip.GzipFile(fileobj=file) if file.peek(4).startswith(GZIP_MAGIC) else file
        except UnicodeError as error:
            raise TarryError(f"{self.path} is damaged ({first_line(error)}); save the file as UTF-8") from error
        except (OSError, EOFError, zlib.error) as error:
            raise TarryError(
                f"{self.path} is cut off or damaged ({first_line(error)}); restore it or download it again"
            ) from error


def check_unpacked_size(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * packed:
        raise TarryError(
            f"{path} unpacks to more than {limits.UNPACKED_RATIO} times its size, which real text does not; "
            "if you trust it, unpack it first"
        )
