"""Reads small files, and writes files atomically, so that a crash leaves either the old content or the new."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tarry import limits
from tarry.errors import TarryError, first_line

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in the error if the system fails a write in the block."""
    try:
        yield
    except OSError as error:
        raise TarryError(f"cannot write {path}: {error.strerror or first_line(error)}") from error


def sync(path: Path) -> None:
    with path.open("r+b") as written:
        os.fsync(written.fileno())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which atomically replaces `path` if the block succeeds."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(path):
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TarryError(f"cannot make the folder {folder}: {error.strerror}; choose another place") from error


def json_bytes(value: Any) -> bytes:
    """A path that is not valid Unicode has lone surrogates, which become JSON escapes."""
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def read_small_file(path: Path) -> bytes:
    """Reads a config or tokenizer file, and refuses one that is too large to be genuine."""
    try:
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limits.JSON_BYTES:
                raise TarryError(f"{path} has over {limits.JSON_BYTES:,} bytes, too many for such a file; restore it")
            return file.read(size)
    except OSError as error:
        raise TarryError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    content = read_small_file(path)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TarryError(f"{path} is damaged ({first_line(error)}); restore it from a copy") from error
    if not isinstance(value, dict):
        raise TarryError(f"{path} is damaged (it holds no JSON object); restore it from a copy")
    if limits.nests_too_deeply(value):
        raise TarryError(f"{path} is damaged (it nests over {limits.NESTING} levels deep); restore it from a copy")
    return value


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or Infinity, so those become null."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None), indent=indent)
