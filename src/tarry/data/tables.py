"""Reading CSV and TSV. The name of the text's column decides the header and the delimiter.

Dialect sniffers do not know that name, so they split a single column of prose at its commas.
"""

import importlib.util
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tarry import limits
from tarry.data.conversations import PROMPT_FIELDS, Record, conversation_fields
from tarry.data.reading import DEFAULT_FIELD
from tarry.data.records import (
    ANY_PROMPT,
    CONVERSATION_FIELD,
    SAMPLE_RECORDS,
    Fields,
    RecordReader,
    common_names,
    matching_names,
)
from tarry.data.text_file import NotTextError, TextFile
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 20
NO_DELIMITER = "\udfff"  # No text has this character. It serves tables of one column, where a comma is text.
DELIMITERS = NO_DELIMITER + ",;\t|"
FENCE = "```"  # around a table that was copied from Markdown
NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d\s*")
ESCAPED_QUOTE = re.compile(r'(?:^|\t)"[^"\t]*""')


def _own_csv_parser() -> Any:
    """A new instance of the module behind `csv`, whose limit on a cell's size is not that of the whole process."""
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(limits.RECORD_CHARACTERS)
    return parser


csv = _own_csv_parser()


class TableRow(NamedTuple):
    """One of the first rows of a file, which may be its header."""

    line: int
    last_line: int
    delimiter: str
    cells: list[str]
    text_columns: list[str]  # the cells that would name the text's column

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_number(self) -> bool:
        return any(map(NUMBER.fullmatch, self.cells))

    @property
    def is_single_words(self) -> bool:
        return not self.has_number and all(len(cell.split()) < 2 for cell in self.cells)


class TableReader(RecordReader):
    def __init__(self, file: TextFile, fields: Fields, may_guess: bool, is_tsv: bool) -> None:
        super().__init__(file.name, fields, may_guess)
        self._file, self._has_quoting = file, True
        first_lines = [line[:100_000] for line in islice(file.lines(), MAX_TITLE_LINES + 2)]
        if not (candidates := _header_candidates(first_lines, fields[0])):
            raise NotTextError(f"there is no text in {file.name}; give a file that has some")
        self._header = next((row for row in candidates if row.text_columns), max(candidates, key=lambda row: row.width))
        titles = first_lines[: self._header.line - 1]
        self._is_fenced = any(line.startswith(FENCE) for line in titles)
        if any(line.strip() for line in titles):
            logger.warning("%s has its header at line %d; the lines above are skipped", file.name, self._header.line)
        delimiter = self._header.delimiter
        if (delimiter == "\t" or (delimiter == NO_DELIMITER and is_tsv)) and self._is_unquoted():
            logger.warning("%s does not quote as spreadsheets do, so its quotation marks are read as text", file.name)
            self._has_quoting = False
        self._choose_column()

    def records(self) -> Iterator[tuple[int, Record]]:
        names = [name.strip().lower() for name in self._header.cells]
        width = 1 + max(index for index, name in enumerate(names) if name)
        for line, row in self._rows():
            if len(row) < width or any(cell.strip() for cell in row[width:]):
                remedy = "complete or remove it" if len(row) < width else "put its text in double quotes"
                raise self.error(line, f"the row has {len(row)} cells and the header {width}; {remedy}")
            # Concatenated files repeat their header.
            cells = [cell.strip().lower() for cell in row] if width > 1 and row[0].strip().lower() in names else []
            if sorted(cells) != sorted(names):
                yield line, dict(zip(self._header.cells, row, strict=False))
            elif cells != names:
                raise self.error(line, "the header comes again in another order; save each table in its own file")

    def _choose_column(self) -> None:
        header, location = self._header, f"{self.source}, line {self._header.line}"
        if len(header.text_columns) > 1:
            remedy = "set text_field to one of them, and make its name unique"
            raise NotTextError(f"{location}: the columns {header.text_columns} could each be the text; {remedy}")
        if not any(self._rows()):
            raise NotTextError(f"{self.source} has no rows: there is no text below the header; give a file with some")
        is_default = self.fields == (DEFAULT_FIELD,)
        if is_default and header.width == 1 and (names := _prompt_names(header.cells)):
            self.fields = (names[0],)
        elif header.text_columns:
            self.choose_fields()
        elif self.may_guess and is_default and not header.has_number:
            # Without a known name, only a column of numbers shows that the row above it is a header.
            rows = [row for _, row in islice(self._rows(), SAMPLE_RECORDS)]
            has_numbers = any(all(map(NUMBER.fullmatch, column)) for column in zip(*rows, strict=False))
            if has_numbers or _prompt_names(header.cells):
                self.choose_fields(dict(zip(header.cells, row, strict=False)) for row in rows)
        self.choose_fields([])
        if not self.has_conversations and (missing := self.missing_fields(header.cells)):
            raise NotTextError(f"{location}: {missing}, or add a header")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row below the header that is not blank, with the line that it starts on."""
        header, line = self._header, self._header.last_line
        reader = csv.reader(
            islice(self._file.lines(), line, None),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE,
            skipinitialspace=len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:]),
            strict=True,
        )
        try:
            for row in reader:
                if any(cell.strip() for cell in row) and not (self._is_fenced and row == [FENCE]):
                    yield line + 1, row
                line = header.last_line + reader.line_num
        except csv.Error as error:
            unpaired = 'its quotation marks do not pair up; quote the whole cell, and write each " within it twice'
            raise self.error(line + 1, limits.TOO_LONG if "limit" in str(error) else unpaired) from error

    def _is_unquoted(self) -> bool:
        """Scripts often write TSV without quoting. Every line is then a whole row, even if it opens a quotation."""
        tabs = len(self._header.cells) - 1
        for line in islice(self._file.lines(), self._header.last_line, self._file.checked_lines):
            if (line.strip() and line.count("\t") != tabs) or ESCAPED_QUOTE.search(line):
                return False
        try:
            return any(
                tabs and "\n" in cell for _, row in islice(self._rows(), self._file.checked_lines) for cell in row
            )
        except TarryError:
            return True


def _header_candidates(lines: Sequence[str], field: str) -> list[TableRow]:
    """Returns the first row and the later ones that stand out, so that data with the cell "text" is no header."""
    rows, start = [], 0
    while start < len(lines):
        splits = (_split_row(lines, start, delimiter, field) for delimiter in DELIMITERS)
        row = max(splits, key=lambda split: (bool(split.text_columns), len(split.cells)))
        if row.width:
            rows.append(row)
        start = row.last_line

    # A first row of one cell is a title if a clear header follows it.
    has_wide_second_row = len(rows) > 2 and rows[0].width == 1 < rows[1].width
    if has_wide_second_row and rows[1].is_single_words and (rows[1].text_columns or rows[2].has_number):
        del rows[0]

    candidates = rows[:1]
    for index, row in enumerate(rows[1:], 1):
        is_wider = row.width > max(above.width for above in rows[:index])
        follows_blank_line = row.line > rows[index - 1].last_line + 1
        is_above_numbers = not row.has_number and index + 1 < len(rows) and rows[index + 1].has_number
        if is_wider or (follows_blank_line and row.is_single_words) or (is_above_numbers and index < 3):
            candidates.append(row)
    # In a table of one column, only its name tells the header from a title. Data may have that name too, but often.
    named = [row for row in rows if row.text_columns and row.width == 1]
    return candidates + named if len(named) == 1 else candidates


def _split_row(lines: Sequence[str], start: int, delimiter: str, field: str) -> TableRow:
    reader = csv.reader(lines[start:], delimiter=delimiter)
    cells = [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in next(reader, [])]  # csv keeps quotes after a space
    return TableRow(start + 1, start + reader.line_num, delimiter, cells, _text_columns(cells, field))


def _text_columns(cells: Sequence[str], field: str) -> list[str]:
    if field == ANY_PROMPT:
        return _prompt_names(cells)[:1] or _text_columns(cells, DEFAULT_FIELD)
    if (names := matching_names(cells, field)) or field not in (DEFAULT_FIELD, CONVERSATION_FIELD):
        return names
    conversation = list(conversation_fields(dict.fromkeys(cells, "[]"))[:1])
    if field == CONVERSATION_FIELD:
        return conversation
    return common_names(cells) or conversation or (_prompt_names(cells) if len(cells) == 1 else [])


def _prompt_names(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip().lower() in PROMPT_FIELDS]
