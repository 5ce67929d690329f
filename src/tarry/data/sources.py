"""Turning files, folders, patterns and streamed data sets into one sequence of documents."""

import hashlib
import logging
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tarry.data import streamed
from tarry.data.locating import files_in_folder, files_matching, is_pattern
from tarry.data.records import DEFAULT_FIELD, JsonLinesReader, ParquetReader
from tarry.data.tables import TableReader
from tarry.data.text_file import NotTextError, TextFile
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path]
Document = Iterable[str]  # A document comes in blocks, so it need not fit in memory.
Reader = TextFile | Iterable[str]  # A text file is one document. Other readers yield one for each record.

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
UNSUPPORTED = (".zip", ".pdf", ".xlsx", ".xls", ".docx")
# Some runs of format 1 skipped these files in a folder, and those runs must still resume.
OPTIONAL = (*TABLES, ".parquet", *COMPRESSED)


class Entry(NamedTuple):
    reader: Reader
    is_optional: bool = False


class TextSource:
    """A text file is one document, and so is each record or row of the other formats."""

    def __init__(self, paths: Paths, text_field: str = DEFAULT_FIELD) -> None:
        paths = [paths] if isinstance(paths, str | Path) else paths
        self.name = ", ".join(map(str, paths))
        self._entries = [entry for path in paths for entry in _open_source(str(path), text_field)]

    def documents(self) -> Iterator[Document]:
        return _documents(entry.reader for entry in self._entries)

    def fingerprint(self, begun_on: object = None) -> str:
        """Hashes the text, so that files may be moved or saved in another encoding.

        `begun_on` is a stored run's fingerprint. If it matches the source without its optional files, they are dropped.
        """
        digest = _hash_text(self._entries)
        required = [entry for entry in self._entries if not entry.is_optional]
        if begun_on not in (None, digest) and len(required) < len(self._entries) and _hash_text(required) == begun_on:
            logger.warning("this run began without the tables and archives in %s, so they are skipped", self.name)
            self._entries, digest = required, str(begun_on)
        if digest is None:
            raise TarryError(f"there is no text in {self.name}; give a file that has some")
        return digest


class PythonText(TextSource):
    """Python's language reference and the top level of its standard library are real text that needs no download."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        super().__init__(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
        self._entries.insert(0, Entry(topics.values()))
        self.name = "Python's reference text and standard library"


def _documents(readers: Iterable[Reader]) -> Iterator[Document]:
    for reader in readers:
        yield from [reader.blocks()] if isinstance(reader, TextFile) else ([text] for text in reader)


def _hash_text(entries: Sequence[Entry]) -> str | None:
    """Returns None if all of the text is blank."""
    digest, is_blank = hashlib.sha256(), True
    readers = (reader.identity() if isinstance(reader, streamed.DatasetReader) else reader for reader, _ in entries)
    for document in _documents(readers):
        for block in document:
            digest.update(block.encode())
            is_blank = is_blank and not block.strip()
        digest.update(b"\0")
    return None if is_blank else digest.hexdigest()[:16]


def _open_source(source: str, field: str) -> list[Entry]:
    if source.startswith(streamed.PREFIX):
        return [Entry(streamed.DatasetReader(source, field))]
    path = Path(source).expanduser()
    if source.startswith("task:") and not path.exists():
        raise TarryError(f"{source} is a task, but text is needed here; give files")
    if path.is_dir() or is_pattern(path):
        return _open_files(path, field)
    return [Entry(_open_file(path, field, may_guess=True))]


def _open_files(path: Path, field: str) -> list[Entry]:
    """Opens the files of a folder or a pattern, and skips those that hold no text."""
    is_folder = path.is_dir()
    files = list(files_in_folder(path)) if is_folder else files_matching(path)
    optional = {file for file in files if is_folder and file.suffix.lower() in OPTIONAL}
    entries, skipped, has_required = {}, [], False
    for file in sorted(files, key=lambda file: file in optional):
        # A table or an archive beside plain text may hold anything, so a broken one is skipped too.
        may_be_broken = file in optional and has_required
        try:
            reader = _open_file(file, field, may_guess=not is_folder)
            if may_be_broken and not isinstance(reader, TextFile):
                deque(reader, maxlen=0)  # reads every record now, to find any error
            entries[file] = Entry(reader, file in optional)
            has_required |= file not in optional
        except NotTextError as error:
            skipped.append(error)
        except TarryError as error:
            if not may_be_broken:
                raise
            logger.warning("skipping a file: %s", error)
    if not entries:
        raise TarryError(f"there is no text in {path}" + (f": {skipped[0]}" if skipped else "; check the path"))
    if skipped:
        logger.warning("skipping %d of the files in %s. The first: %s", len(skipped), path, skipped[0])
    return [entries[file] for file in files if file in entries]


def _open_file(path: Path, field: str, may_guess: bool) -> Reader:
    if not path.exists():
        raise NotTextError(f"there is no file {path}; check the path")
    if not path.is_file():
        raise NotTextError(f"{path} is not a regular file, and Tarry reads its data twice; save the data to a file")
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    if suffix in UNSUPPORTED:
        raise NotTextError(f"{path} is a {suffix} file; convert it to plain text, JSON Lines or CSV")
    if suffix == ".parquet":
        return ParquetReader(path, field, may_guess)
    file = TextFile(path)
    if suffix in JSON_LINES:
        return JsonLinesReader(file, field, may_guess)
    return TableReader(file, field, may_guess, is_tsv=suffix == ".tsv") if suffix in TABLES else file
