"""Turning files, folders, patterns and streamed data sets into one sequence of documents and conversations."""

import atexit
import hashlib
import logging
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from tarry.data import streamed
from tarry.data.arrow_records import ArrowReader
from tarry.data.conversations import Conversation
from tarry.data.json_records import JsonReader
from tarry.data.locating import files_in_folder, files_matching, is_pattern, saved_dataset_files
from tarry.data.reading import DEFAULT_FIELD, ReadingSettings
from tarry.data.records import ANY_PROMPT, RecordReader
from tarry.data.tables import TableReader
from tarry.data.text_file import BLOCK, EncodingError, NotTextError, TextFile
from tarry.data.treebank import BRACKETED, CONLL, Treebank
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path]
Document = Iterable[str]  # A document comes in blocks, so it need not fit in memory.
# A text file or a treebank is one document. Other readers yield one for each record.
Reader = TextFile | Treebank | Iterable[str | Conversation]

STANDARD_INPUT = "-"
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
ARROW = (".parquet", ".arrow", ".feather")
UNSUPPORTED = (".zip", ".pdf", ".xlsx", ".xls", ".docx")
TABLES_AND_ARCHIVES = (*TABLES, *ARROW, *COMPRESSED)
STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"|\s*\[\s*"')
BYTES_PER_TOKEN = 64  # This is far more than a token takes, with a record's other fields.


class Entry(NamedTuple):
    reader: Reader
    path: Path | None = None


class TextSource:
    """A text file is one document, and so is each record or row of the other formats."""

    def __init__(self, paths: Paths, settings: ReadingSettings | None = None, max_tokens: int | None = None) -> None:
        """If only `max_tokens` will be read, the rest of a file is not checked."""
        self.paths = list(map(str, [paths] if isinstance(paths, str | Path) else paths))
        self.name = ", ".join("standard input" if path == STANDARD_INPUT else path for path in self.paths)
        self.settings = settings or ReadingSettings()
        needed = None if max_tokens is None else BLOCK + BYTES_PER_TOKEN * max_tokens
        self.entries = [entry for path in self.paths for entry in _Opener(self.settings, needed).source(path)]

    @property
    def readers(self) -> list[Reader]:
        return [entry.reader for entry in self.entries]

    @property
    def has_conversations(self) -> bool:
        return any(isinstance(reader, RecordReader) and reader.has_conversations for reader in self.readers)

    @property
    def treebanks(self) -> list[Treebank]:
        return [reader for reader in self.readers if isinstance(reader, Treebank)]

    @property
    def has_constituents(self) -> bool:
        """Whether every file has bracketed trees."""
        return all(isinstance(reader, Treebank) and reader.is_bracketed for reader in self.readers)

    def items(self) -> Iterator[Document | Conversation]:
        return _items(self.readers)

    def documents(self) -> Iterator[Document]:
        """A conversation gives its bare text, which serves to train a tokenizer or to time a model."""
        return ([item.text()] if isinstance(item, Conversation) else item for item in self.items())

    def item(self, number: int) -> str | Conversation:
        """The conversation with this number, counting from 1, or the first block of the document."""
        if number < 1 or (item := next(islice(self.items(), number - 1, None), None)) is None:
            raise TarryError(f"{self.name} has no record {number}; give a number from 1 to its count of records")
        return item if isinstance(item, Conversation) else next(iter(item), "")

    def fingerprint(self) -> str:
        """Hashes the text, so that files may be moved or saved in another encoding."""
        if (digest := hash_text(self.entries)) is None:
            raise TarryError(f"there is no text in {self.name}; give a file that has some")
        return digest


class PythonText(TextSource):
    """Python's language reference and the top level of its standard library are real text that needs no download."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        super().__init__(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
        self.entries.insert(0, Entry(topics.values()))
        self.name = "Python's reference text and standard library"


def _items(readers: Iterable[Reader]) -> Iterator[Document | Conversation]:
    for reader in readers:
        if isinstance(reader, TextFile | Treebank):
            yield reader.blocks()
        else:
            yield from ([item] if isinstance(item, str) else item for item in reader)


def hash_text(entries: Sequence[Entry]) -> str | None:
    """Returns None if all of the text is blank."""
    digest, is_blank = hashlib.sha256(), True
    readers = (x.identity() if isinstance(x, streamed.DatasetReader | Treebank) else x for x, *_ in entries)
    for item in _items(readers):
        for block in [item.identity()] if isinstance(item, Conversation) else item:
            digest.update(block.encode())
            is_blank = is_blank and not block.strip()
        digest.update(b"\0")
    return None if is_blank else digest.hexdigest()[:16]


class _Opener(NamedTuple):
    settings: ReadingSettings
    needed: int | None  # the bytes of each file that will be read

    @property
    def fields(self) -> tuple[str, ...]:
        field = self.settings.text_field
        return (field,) if isinstance(field, str) else field

    def source(self, source: str) -> list[Entry]:
        if source.startswith(streamed.PREFIX):
            return [Entry(streamed.DatasetReader(Path(source).as_posix() if os.name == "nt" else source, self.fields))]
        if source == STANDARD_INPUT:
            return [Entry(self.standard_input())]
        path = Path(source).expanduser()
        if source.startswith("task:") and not path.exists():
            raise TarryError(f"{source} is a task, but text is needed here; give files")
        if shards := saved_dataset_files(path):
            return [Entry(self.file(shard, may_guess=True), shard) for shard in shards]
        if path.is_dir() or is_pattern(path):
            return self.files(path)
        return [Entry(self.file(path, may_guess=True), path)]

    def standard_input(self) -> Reader:
        """It has no suffix, so it is JSON if it starts so, a table if a field is named, and otherwise plain text."""
        file = TextFile(_saved_input(sys.stdin), self.settings.encoding, self.needed, "standard input")
        if STARTS_AS_JSON.match(next(file.blocks(), "")):
            return JsonReader(file, self.fields, may_guess=True)
        is_plain = self.fields in ((DEFAULT_FIELD,), (ANY_PROMPT,))
        return file if is_plain else TableReader(file, self.fields, may_guess=True, is_tsv=False)

    def files(self, path: Path) -> list[Entry]:
        """Opens the files of a folder or a pattern, and skips those that hold no text."""
        is_folder = path.is_dir()
        files = list(files_in_folder(path)) if is_folder else files_matching(path)
        optional = {file for file in files if is_folder and file.suffix.lower() in TABLES_AND_ARCHIVES}
        entries, skipped, has_required = {}, [], False
        for file in sorted(files, key=lambda file: file in optional):
            # A table or an archive beside plain text may hold anything, so a broken one is skipped too.
            may_be_broken = file in optional and has_required
            try:
                reader = self.file(file, may_guess=not is_folder)
                if may_be_broken and not isinstance(reader, TextFile | Treebank):
                    deque(islice(reader, self.needed), maxlen=0)  # reads the records now, to find any error
                entries[file] = Entry(reader, file)
                has_required |= file not in optional
            except NotTextError as error:
                skipped.append(error)
            except TarryError as error:
                if not may_be_broken or (isinstance(error, EncodingError) and file.suffix.lower() in TABLES):
                    raise
                logger.warning("skipping a file: %s", error)
        if not entries:
            raise TarryError(f"there is no text in {path}" + (f": {skipped[0]}" if skipped else "; check the path"))
        if skipped:
            logger.warning("skipping %d of the files in %s. The first: %s", len(skipped), path, skipped[0])
        return [entries[file] for file in files if file in entries]

    def file(self, path: Path, may_guess: bool) -> Reader:
        if not path.exists():
            raise NotTextError(f"there is no file {path}; check the path")
        if not path.is_file():
            raise NotTextError(
                f"{path} is not a regular file, and Tarry reads its data twice; save the data, or pipe it to --data -"
            )
        suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()
        if suffix in UNSUPPORTED:
            raise NotTextError(f"{path} is a {suffix} file; convert it to plain text, JSON Lines or CSV")
        if suffix in ARROW:
            return ArrowReader(path, self.fields, may_guess)
        file = TextFile(path, self.settings.encoding, self.needed)
        if self.settings.read_trees and suffix in (*BRACKETED, *CONLL):
            return Treebank(file, is_bracketed=suffix in BRACKETED)
        if suffix in JSON:
            return JsonReader(file, self.fields, may_guess)
        return TableReader(file, self.fields, may_guess, is_tsv=suffix == ".tsv") if suffix in TABLES else file


@cache
def _saved_input(stream: TextIO | None) -> Path:
    """Copies standard input to a temporary file, since it can be read only once."""
    if stream is None or stream.isatty():
        raise TarryError("nothing is piped to standard input; pipe the data in, or give a file")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise TarryError("several processes would each get a part of standard input; save the data to a file")
    with tempfile.NamedTemporaryFile(prefix="tarry-", delete=False) as file:
        atexit.register(Path(file.name).unlink, missing_ok=True)
        shutil.copyfileobj(stream.buffer, file)
    return Path(file.name)
