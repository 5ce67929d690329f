"""Taking the text from records, and reading the records of JSON Lines and Parquet."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tarry import limits
from tarry.data.text_file import BLOCK, NotTextError, TextFile, check_unpacked_size
from tarry.errors import TarryError, first_line

logger = logging.getLogger(__name__)

Record = Mapping[str, Any]

DEFAULT_FIELD = "text"
SAMPLE_RECORDS = 20
COMMON_NAME = re.compile(r"contents?|body|document|article|passage|sentence|story|text[eo]|\w+_text|selftext", re.I)
LETTER = re.compile(r"[^\W\d]")
TWO_WORDS = re.compile(r"[^\W\d][.,;:!?]? [^\W\d]")


class RecordReader:
    """Iterates over the texts of a source's records. A subclass supplies the records of one format."""

    unit = "line"  # what the number of a record counts

    def __init__(self, source: str | Path, field: str, may_guess: bool) -> None:
        self.source, self.field, self.may_guess = source, field, may_guess

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yields each record with its number."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[str]:
        for number, record in self.records():
            if len(names := matching_names(record, self.field)) != 1:
                raise self.error(number, self.missing_field(record))
            if not isinstance(text := record[names[0]], str):
                value = "null" if text is None else repr(text)[:40]
                raise self.error(number, f"the field {names[0]!r} is {value}, not a string; fix or remove the record")
            if len(text) > limits.RECORD_CHARACTERS:
                raise self.error(number, limits.TOO_LONG)
            try:
                text.encode()
            except UnicodeEncodeError:
                raise self.error(number, "the text has half of a surrogate pair; fix or remove the record") from None
            yield text

    def choose_field(self, records: Iterable[Record]) -> None:
        """If the first records lack the default field, switches to the only other one that could be the text."""
        sample = []
        for record in islice(records, SAMPLE_RECORDS if self.field == DEFAULT_FIELD else 0):
            if matching_names(record, self.field):
                return
            sample.append(record)
        candidates = common_names(sample[0]) if sample else []
        if not candidates and self.may_guess:
            candidates = _prose_fields(sample)
        if len(candidates) == 1:
            self.field = candidates[0]
            notice = "%s has no %r, so %r is read; set text_field to choose another"
            logger.warning(notice, self.source, DEFAULT_FIELD, self.field.strip())

    def error(self, number: int, message: str) -> TarryError:
        return TarryError(f"{self.source}, {self.unit} {number}: {message}")

    def missing_field(self, names: Iterable[str]) -> str:
        return f"no field {self.field!r} among {str(list(names))[:200]}; set text_field to the one that holds the text"


def matching_names(names: Sequence[str] | Record, field: str) -> list[str]:
    """Returns the names that equal `field` or, if none does, those that differ only in case and spaces around them."""
    exact = [name for name in names if name == field]
    return exact or [name for name in names if name.strip().lower() == field.lower()]


def common_names(names: Iterable[str]) -> list[str]:
    """Returns the names that data sets commonly give to their text."""
    return [name for name in names if COMMON_NAME.fullmatch(name.strip())]


def _prose_fields(records: Sequence[Record]) -> list[str]:
    """Returns the field that has most of the characters, if it has letters and no other field has several words."""
    sizes, with_letters, with_words = Counter[str](), set(), set()
    for name, value in chain.from_iterable(record.items() for record in records):
        if value and not isinstance(value, int | float):
            sizes[name] += len(str(value))
        if isinstance(value, str) and LETTER.search(value):
            with_letters.add(name)
            if TWO_WORDS.search(value):
                with_words.add(name)
    return [name for name in with_letters if 2 * sizes[name] > sizes.total() and with_words <= {name}]


class JsonLinesReader(RecordReader):
    def __init__(self, file: TextFile, field: str, may_guess: bool) -> None:
        super().__init__(file.path, field, may_guess)
        self._file = file

    def __iter__(self) -> Iterator[str]:
        self.choose_field(record for _, record in self.records())
        return super().__iter__()

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, line in enumerate(self._file.lines(), 1):
            if line.strip():
                yield number, self._parse(number, line)

    def _parse(self, number: int, line: str) -> Record:
        keys: list[str] = []

        def remember_keys(pairs: list[tuple[str, Any]]) -> Record:
            keys[:] = (key for key, _ in pairs)  # the outermost object is completed last
            return dict(pairs)

        try:
            record = json.loads(line, object_pairs_hook=remember_keys)
        except ValueError as error:
            cause = getattr(error, "msg", None) or first_line(error).partition(";")[0]
            raise self.error(number, f"not valid JSON ({cause}); write one whole object on each line") from None
        except RecursionError:
            raise self.error(number, limits.TOO_DEEP) from None
        if not isinstance(record, dict):
            raise self.error(number, f'not a JSON object; write one such as {{"{self.field}": "..."}} on each line')
        if limits.nests_too_deeply(record):
            raise self.error(number, limits.TOO_DEEP)
        if len(matching_names(keys, self.field)) > 1:
            raise self.error(number, f"it has the field {self.field!r} twice; keep one")
        return record


class ParquetReader(RecordReader):
    unit = "row"

    def __init__(self, path: Path, field: str, may_guess: bool) -> None:
        super().__init__(path, field, may_guess)
        self._path, self._size = path, path.stat().st_size
        with self._open() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked_size(path, self._size, sum(group.total_byte_size for group in groups))
            names = file.schema_arrow.names
            if not matching_names(names, field) and (sample := next(file.iter_batches(SAMPLE_RECORDS), None)):
                self.choose_field(sample.to_pylist())
        self._columns = matching_names(names, self.field)
        if len(self._columns) != 1:
            raise NotTextError(f"{path}: {self.missing_field(names)}")

    def records(self) -> Iterator[tuple[int, Record]]:
        with self._open() as file:
            batches = file.iter_batches(batch_size=64, columns=self._columns, use_threads=False)
            characters = 0
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                # Parquet stores a repeated value once, so the sizes in its metadata can be far too small.
                characters += sum(len(str(value)) for value in record.values())
                check_unpacked_size(self._path, self._size, characters)
                yield number, record

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow import ArrowException, parquet

        try:
            with self._path.open("rb") as file:
                yield parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
        except (ArrowException, OSError, UnicodeDecodeError) as error:
            cause = first_line(error).split(". ")[0]
            raise TarryError(f"{self._path} is not whole Parquet ({cause}); restore it or download it again") from error
