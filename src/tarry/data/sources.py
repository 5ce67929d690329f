"""Where text comes from: files, folders, or the text that ships with Python."""

import hashlib
import json
import logging
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tarry.data.encodings import BLOCK, NotTextError, open_text
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path]
Document = Iterable[str]  # in blocks, so that its size does not matter

JSON_LINES = (".jsonl", ".ndjson", ".json")
OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".gz", ".zst", ".zip", ".pdf")
RUN_MARK = ".tarry-lock"  # in every run folder; its files are never training text


class TextSource:
    """A text file is one document, and so is each record of a JSON Lines file."""

    def __init__(self, paths: Paths, text_field: str = "text") -> None:
        paths = [paths] if isinstance(paths, str | Path) else paths
        self.name = ", ".join(map(str, paths))
        self.text_field = text_field
        self.files = [file for path in paths for file in _files_under(Path(path).expanduser())]

    def documents(self) -> Iterator[Document]:
        for path in self.files:
            if path.suffix.lower() in JSON_LINES:
                yield from ([text] for text in _records(path, self.text_field))
            else:
                yield _blocks(path)

    def fingerprint(self) -> str:
        """Of the text itself, so that files may be moved or saved in another encoding."""
        digest, empty = hashlib.sha256(), True
        for document in self.documents():
            for block in document:
                digest.update(block.encode())
                empty = empty and not block.strip()
            digest.update(b"\0")
        if empty:
            raise TarryError(f"there is no text in {self.name}; give a file that has some")
        return digest.hexdigest()[:16]


class PythonText(TextSource):
    """Python's language reference and the top level of its standard library: real text with no download."""

    def __init__(self) -> None:
        super().__init__(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
        self.name = "Python's reference text and standard library"

    def documents(self) -> Iterator[Document]:
        from pydoc_data.topics import topics

        yield from ([text] for text in topics.values())
        yield from super().documents()


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        _check_readable(path)
        return [path]
    files, passed_over = [], []
    for file in _walk(path):
        try:
            _check_readable(file)
            files.append(file)
        except NotTextError:
            passed_over.append(file)
    if not files:
        raise TarryError(f"there are no text or JSON Lines files in {path}; check the path")
    if passed_over:
        logger.warning("passing over %d files that are not text, such as %s", len(passed_over), passed_over[0])
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path / RUN_MARK).exists():
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link back up would never end
            yield from _walk(path)


def _check_readable(path: Path) -> None:
    if not path.exists():
        raise NotTextError(f"there is no file {path}; check the path")
    if not path.is_file():
        raise NotTextError(f"{path} is not a regular file, and Tarry reads its data twice; save it to one")
    if path.suffix.lower() in OTHER_FORMATS:
        raise NotTextError(f"{path} is a {path.suffix} file; convert it to plain text or JSON Lines")
    open_text(path).close()


def _blocks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while block := file.read(BLOCK):
            yield block


def _records(path: Path, field: str) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            line = line.removeprefix("\ufeff")  # joined files keep their byte-order marks
            if not line.strip():
                continue
            try:
                yield _text_of(json.loads(line), field)
            except json.JSONDecodeError as error:
                raise TarryError(
                    f"{path}, line {number}: not valid JSON ({error.msg}); write one whole object on each line"
                ) from None
            except (TarryError, RecursionError) as error:
                raise TarryError(f"{path}, line {number}: {error}") from None


def _text_of(record: object, field: str) -> str:
    if not isinstance(record, dict):
        raise TarryError(f'not a JSON object; write one such as {{"{field}": "..."}} on each line')
    keys = [field] if field in record else [key for key in record if key.strip().lower() == field.lower()]
    if len(keys) != 1:
        raise TarryError(f"no field {field!r} among {list(record)}; set text_field to the one that holds the text")
    text = record[keys[0]]
    if not isinstance(text, str):
        raise TarryError(f"the field {keys[0]!r} is {json.dumps(text)[:40]}, not a string; mend or remove the line")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise TarryError("the text has half of a surrogate pair; mend or remove the line") from None
    return text
