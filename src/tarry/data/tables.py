"""Reading CSV and TSV, as spreadsheets and scripts write them."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tarry import limits
from tarry.data import fields
from tarry.data.encodings import NotTextError, TextFile
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
NO_DELIMITER = "\udfff"  # in a table of one column, a comma is text
LINES_ABOVE = 20  # the header may be this far down
NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d\s*")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def is_plausible(self) -> bool:
        return self.filled > 0 and not any(NUMBER.fullmatch(name) or len(name) > 80 for name in self.names)


class Table:
    def __init__(self, file: TextFile, field: str, may_guess: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
        self._file, self._quoting = file, True
        opening = [line[:10_000] for line in islice(file.lines(), LINES_ABOVE + 1)]
        header, name = self._find_header(_readings(opening), field, may_guess)
        self._header, self._column = header, header.names.index(name)
        if not fields.named([name], field):
            fields.announce(file.path, name.strip())
        if any(line.strip() for line in opening[: header.line - 1]):
            logger.warning("%s has its header at line %d; what is above it is not read", file.path, header.line)
        if header.delimiter == "\t" and self._has_bare_quotes():
            logger.warning("%s does not quote as spreadsheets do, so its quotation marks are read as text", file.path)
            self._quoting = False

    def __iter__(self) -> Iterator[str]:
        names = self._header.names
        for line, row in self._rows(self._header):
            if len(row) <= max(at for at, name in enumerate(names) if name.strip()) or any(row[len(names) :]):
                remedy = "complete or remove it" if len(row) < len(names) else "put its text in double quotes"
                raise self._file.fault(line, f"the row has {len(row)} cells and the header {len(names)}; {remedy}")
            if row != names or len(names) == 1:  # joined files repeat their header
                yield row[self._column]

    def _rows(self, header: Header) -> Iterator[tuple[int, list[str]]]:
        """Those that are not blank, each with the line that it starts on."""
        dialect: dict[str, Any] = {
            "delimiter": header.delimiter,
            "quoting": csv.QUOTE_MINIMAL if self._quoting else csv.QUOTE_NONE,
            "skipinitialspace": len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:]),
        }
        reader, line = csv.reader(islice(self._file.lines(), header.line, None), strict=True, **dialect), header.line
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield line + 1, row
                line = header.line + reader.line_num
        except csv.Error as error:
            quotes = 'its quotation marks do not pair up; quote the whole cell, and write each " within it twice'
            raise self._file.fault(line + 1, limits.TOO_LONG if "limit" in str(error) else quotes) from error

    def _has_bare_quotes(self) -> bool:
        """Scripts often write TSV with no quoting, and then a cell may open with a quotation."""
        try:
            for _ in self._rows(self._header):
                pass
        except TarryError as error:
            return "expected after" in str(error.__cause__)
        return False

    def _find_header(self, readings: Sequence[Header], field: str, may_guess: bool) -> tuple[Header, str]:
        headers = readings[_is_title(readings, field) :]
        possible = [own for own in headers if own.is_plausible or own is headers[0]]
        for matches in (lambda names: fields.named(names, field), fields.usual)[: 1 + (field == fields.DEFAULT)]:
            if header := next((own for own in possible if matches(own.names)), None):
                if sum(own.filled >= max(2, header.filled) for own in readings[: readings.index(header)]) > 1:
                    break  # those are rows of data
                if len(names := matches(header.names)) > 1:
                    raise NotTextError(
                        f"{self._file.path}, line {header.line}: the columns {names} could each be the text; "
                        "set text_field to one, with a name of its own"
                    )
                return header, names[0]
        if not readings:
            raise NotTextError(f"there is no text in {self._file.path}; give a file that has some")
        widest = max(possible, key=lambda own: own.filled)
        if may_guess and field == fields.DEFAULT and widest.is_plausible and (name := self._guess(widest)):
            return widest, name
        raise NotTextError(
            f"{self._file.path}, line {widest.line}: {fields.missing(field, widest.names)}, or add a header"
        )

    def _guess(self, header: Header) -> str | None:
        """Only where a column of numbers shows that the line above it is a header."""
        rows = [row for _, row in islice(self._rows(header), fields.SAMPLE)]
        if not any(all(map(NUMBER.fullmatch, column)) for column in zip(*rows, strict=False)):
            return None
        names = fields.guessed([dict(zip(header.names, row, strict=False)) for row in rows])
        return names[0] if len(names) == 1 and header.names.count(names[0]) == 1 else None


def _is_title(readings: Sequence[Header], field: str) -> bool:
    """A first line of one word could head a single column, unless the next is clearly a header."""
    if len(readings) < 3 or readings[0].filled > 1:
        return False
    header, row = readings[1:3]
    is_named = header.filled > 1 and header.is_plausible and all(len(name.split()) < 2 for name in header.names)
    signs = fields.named(header.names, field), fields.usual(header.names), any(map(NUMBER.fullmatch, row.names))
    return is_named and any(signs)


def _readings(lines: Sequence[str]) -> list[Header]:
    """Each line that is not blank, as if it were the header: split by the delimiter that gives the most cells."""
    readings = []
    for number, line in enumerate(lines, 1):
        splits = (Header(number, own, next(csv.reader([line], delimiter=own), [])) for own in NO_DELIMITER + DELIMITERS)
        if (best := max(splits, key=lambda own: len(own.names))).filled:
            readings.append(best._replace(names=[re.sub(r'^( +)"(.*)"$', r"\1\2", name) for name in best.names]))
    return readings
