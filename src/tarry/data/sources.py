"""Where text comes from: files, folders, patterns, streamed data sets, or the text that ships with Python."""

import hashlib
import logging
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tarry.data import fields, streamed
from tarry.data.compression import SUFFIXES, format_of
from tarry.data.encodings import NotTextError, TextFile
from tarry.data.json_lines import JsonLines
from tarry.data.locating import is_pattern, matching, walk
from tarry.data.parquet import Parquet
from tarry.data.tables import Table
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path]
Document = Iterable[str]  # in blocks, so that its size does not matter
Reader = TextFile | Iterable[str]  # one document, or a text for each record

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
UNREAD = (".zip", ".pdf", ".xlsx", ".xls", ".docx")
# A stored run may have begun on a folder without reading its files of these kinds, and must still resume.
OPTIONAL = (*TABLES, ".parquet", *SUFFIXES)


class Entry(NamedTuple):
    reader: Reader
    is_optional: bool = False


class TextSource:
    """A text file is one document, and so is each record or row of the other formats."""

    def __init__(self, paths: Paths, text_field: str = fields.DEFAULT) -> None:
        paths = [paths] if isinstance(paths, str | Path) else paths
        self.name = ", ".join(map(str, paths))
        self._entries = [entry for path in paths for entry in _entries(str(path), text_field)]

    def documents(self) -> Iterator[Document]:
        return _documents(entry.reader for entry in self._entries)

    def fingerprint(self, begun_on: object = None) -> str:
        """Of the text itself, so that files may be moved or saved in another encoding.

        If a run has `begun_on` a folder's plain files alone, this source becomes those.
        """
        found, required = self._digest(self._entries), [own for own in self._entries if not own.is_optional]
        if begun_on not in (None, found) and len(required) < len(self._entries) and self._digest(required) == begun_on:
            logger.warning("this run began without the tables and compressed files of %s, and goes on so", self.name)
            self._entries, found = required, str(begun_on)
        if found is None:
            raise TarryError(f"there is no text in {self.name}; give a file that has some")
        return found

    @staticmethod
    def _digest(entries: Sequence[Entry]) -> str | None:
        digest, empty = hashlib.sha256(), True
        readers = (own.identifying() if isinstance(own, streamed.Streamed) else own for own, _ in entries)
        for document in _documents(readers):
            for block in document:
                digest.update(block.encode())
                empty = empty and not block.strip()
            digest.update(b"\0")
        return None if empty else digest.hexdigest()[:16]


class PythonText(TextSource):
    """Python's language reference and the top level of its standard library: real text with no download."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        super().__init__(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
        self._entries.insert(0, Entry(topics.values()))
        self.name = "Python's reference text and standard library"


def _documents(readers: Iterable[Reader]) -> Iterator[Document]:
    for reader in readers:
        yield from [reader.blocks()] if isinstance(reader, TextFile) else ([text] for text in reader)


def _entries(given: str, field: str) -> list[Entry]:
    if given.startswith(streamed.PREFIX):
        return [Entry(streamed.Streamed(given, field))]
    path = Path(given).expanduser()
    if given.startswith("task:") and not path.exists():
        raise TarryError(f"{given} is a task, and this reads text; give files")
    if not (is_folder := path.is_dir()) and not is_pattern(path):
        return [Entry(_reader(path, field, may_guess=True))]
    files = list(walk(path)) if is_folder else matching(path)
    optional = {file for file in files if is_folder and file.suffix.lower() in OPTIONAL}
    entries, refusals = dict[Path, Entry](), []
    for file in sorted(files, key=optional.__contains__):
        # Beside plain text, a table or an archive may be of anything, so it need not be sound or even text.
        is_aside = file in optional and bool(entries) and not next(iter(entries.values())).is_optional
        try:
            reader = _reader(file, field, may_guess=not is_folder)
            if is_aside and not isinstance(reader, TextFile):
                deque(reader, maxlen=0)
            entries[file] = Entry(reader, file in optional)
        except NotTextError as error:
            refusals.append(error)
        except TarryError as error:
            if not is_aside:
                raise
            logger.warning("passing over a file: %s", error)
    if not entries:
        raise TarryError(f"there is no text in {path}" + (f": {refusals[0]}" if refusals else "; check the path"))
    if refusals:
        logger.warning("passing over %d of the files in %s. The first: %s", len(refusals), path, refusals[0])
    return [entries[file] for file in files if file in entries]


def _reader(path: Path, field: str, may_guess: bool) -> Reader:
    if not path.exists():
        raise NotTextError(f"there is no file {path}; check the path")
    if not path.is_file():
        raise NotTextError(f"{path} is not a regular file, and Tarry reads its data twice; save it to one")
    if (kind := format_of(path)) in UNREAD:
        raise NotTextError(f"{path} is a {kind} file; convert it to plain text, JSON Lines or CSV")
    if kind == ".parquet":
        return Parquet(path, field, may_guess)
    file = TextFile(path)
    if kind in JSON_LINES:
        return JsonLines(file, field, may_guess)
    return Table(file, field, may_guess) if kind in TABLES else file
