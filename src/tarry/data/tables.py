"""Reading CSV and TSV, as spreadsheets and scripts write them."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tarry import limits
from tarry.data import fields
from tarry.data.compression import format_of
from tarry.data.encodings import NotTextError, TextFile
from tarry.data.headers import NO_DELIMITER, NUMBER, Reading, possible_headers
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

LINES_ABOVE = 20  # the header may be this far down
ESCAPED_QUOTE = re.compile(r'(?:^|\t)"[^"\t]*""')


class Table:
    def __init__(self, file: TextFile, field: str, may_guess: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
        self._file, self._quoting = file, True
        opening = [line[:100_000] for line in islice(file.lines(), LINES_ABOVE + 2)]
        header, name = self._find_header(possible_headers(opening, field), field, may_guess)
        self._header, self._column = header, header.names.index(name)
        if not fields.named([name], field):
            fields.announce(file.path, name.strip())
        if any(line.strip() for line in opening[: header.line - 1]):
            logger.warning("%s has its header at line %d; what is above it is not read", file.path, header.line)
        is_tsv = header.delimiter == "\t" or (header.delimiter, format_of(file.path)) == (NO_DELIMITER, ".tsv")
        if is_tsv and self._has_bare_quotes():
            logger.warning("%s does not quote as spreadsheets do, so its quotation marks are read as text", file.path)
            self._quoting = False

    def __iter__(self) -> Iterator[str]:
        names = [name.strip().lower() for name in self._header.names]
        width = 1 + max(at for at, name in enumerate(names) if name)
        for line, row in self._rows(self._header):
            if len(row) < width or any(cell.strip() for cell in row[width:]):
                remedy = "complete or remove it" if len(row) < width else "put its text in double quotes"
                raise self._file.fault(line, f"the row has {len(row)} cells and the header {width}; {remedy}")
            # Joined files repeat their header.
            cells = [cell.strip().lower() for cell in row] if width > 1 and row[0].strip().lower() in names else []
            if sorted(cells) != sorted(names):
                yield row[self._column]
            elif cells != names:
                raise self._file.fault(line, "the header comes again in another order; give the two tables apart")

    def _rows(self, header: Reading) -> Iterator[tuple[int, list[str]]]:
        """Those that are not blank, each with the line that it starts on."""
        dialect: dict[str, Any] = {
            "delimiter": header.delimiter,
            "quoting": csv.QUOTE_MINIMAL if self._quoting else csv.QUOTE_NONE,
            "skipinitialspace": len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:]),
        }
        line = header.last_line
        reader = csv.reader(islice(self._file.lines(), line, None), strict=True, **dialect)
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield line + 1, row
                line = header.last_line + reader.line_num
        except csv.Error as error:
            quotes = 'its quotation marks do not pair up; quote the whole cell, and write each " within it twice'
            raise self._file.fault(line + 1, limits.TOO_LONG if "limit" in str(error) else quotes) from error

    def _has_bare_quotes(self) -> bool:
        """Scripts write TSV with no quoting. Then each line is a row, even if a cell opens a quotation."""
        tabs = len(self._header.names) - 1
        for line in islice(self._file.lines(), self._header.last_line, None):
            if (line.strip() and line.count("\t") != tabs) or ESCAPED_QUOTE.search(line):
                return False
        try:
            return any(tabs and "\n" in cell for _, row in self._rows(self._header) for cell in row)
        except TarryError:
            return True

    def _find_header(self, possible: list[Reading], field: str, may_guess: bool) -> tuple[Reading, str]:
        path = self._file.path
        if not possible:
            raise NotTextError(f"there is no text in {path}; give a file that has some")
        for header in possible:
            if len(names := header.offers(field)) > 1:
                raise NotTextError(
                    f"{path}, line {header.line}: the columns {names} could each be the text; "
                    "set text_field to one, with a name of its own"
                )
            if names:
                return header, names[0]
        widest = max(possible, key=lambda own: own.filled)
        if may_guess and field == fields.DEFAULT and widest.has_no_number and (name := self._guess(widest)):
            return widest, name
        raise NotTextError(f"{path}, line {widest.line}: {fields.missing(field, widest.names)}, or add a header")

    def _guess(self, header: Reading) -> str | None:
        """Only where a column of numbers shows that the line above it is a header."""
        rows = [row for _, row in islice(self._rows(header), fields.SAMPLE)]
        if not any(all(map(NUMBER.fullmatch, column)) for column in zip(*rows, strict=False)):
            return None
        name = fields.guessed([dict(zip(header.names, row, strict=False)) for row in rows])
        return name if name is not None and header.names.count(name) == 1 else None
