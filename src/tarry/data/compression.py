"""Reading a file's bytes, unpacked if it is compressed."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tarry import limits
from tarry.errors import TarryError, first_line

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
GZIP = b"\x1f\x8b"
ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # the second opens what pzstd writes


def format_of(path: Path) -> str:
    """The suffix of what a file holds: .jsonl for a.JSONL.gz."""
    return (path.with_suffix("") if path.suffix.lower() in SUFFIXES else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Goes by the content and not the name, since a browser may unpack what it downloads."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise TarryError(f"cannot read {path}: {error.strerror}; check the path") from error
    with file:
        if file.peek(4).startswith(GZIP):
            yield io.BufferedReader(_Unpacking(path, file, gzip.GzipFile(fileobj=file)))
        elif file.peek(4).startswith(ZSTD):
            import pyarrow  # unlike the zstandard package, it notices a stream that is cut off

            yield io.BufferedReader(_Unpacking(path, file, pyarrow.CompressedInputStream(file, "zstd")))
        else:
            yield file


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * packed:
        raise TarryError(
            f"{path} unpacks to more than {limits.UNPACKED_RATIO} times its size, which real text does not; "
            "if it is sound, unpack it first"
        )


class _Unpacking(io.RawIOBase):
    def __init__(self, path: Path, packed: BinaryIO, unpacked: Any) -> None:
        self._path, self._packed, self._unpacked, self._size = path, packed, unpacked, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._unpacked.readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise TarryError(
                f"{self._path} is cut off or damaged ({first_line(error)}); restore it or download it again"
            ) from error
        self._size += count
        check_unpacked(self._path, self._packed.tell(), self._size)
        return count
