"""Reading Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from tarry.data import fields
from tarry.data.compression import check_unpacked
from tarry.data.encodings import BLOCK, NotTextError
from tarry.errors import TarryError, first_line

ROWS_AT_ONCE = 64


class Parquet:
    def __init__(self, path: Path, field: str, may_guess: bool) -> None:
        self._path, self._size = path, path.stat().st_size
        with self._open() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(path, self._size, sum(group.total_byte_size for group in groups))
            names = file.schema_arrow.names
            if not fields.named(names, field) and (sample := next(file.iter_batches(fields.SAMPLE), None)):
                field = fields.choose(sample.to_pylist(), field, path, may_guess)
        if len(found := fields.named(names, field)) != 1:
            raise NotTextError(f"{path}: {fields.missing(field, names)}")
        self._column = found[0]

    def __iter__(self) -> Iterator[str]:
        with self._open() as file:
            batches, characters = file.iter_batches(ROWS_AT_ONCE, columns=[self._column], use_threads=False), 0
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                try:
                    text = fields.text_of(record, self._column)
                except TarryError as error:
                    raise TarryError(f"{self._path}, row {number}: {error}") from None
                # Repeats of a value are stored once, so the sizes in the file do not count them.
                check_unpacked(self._path, self._size, characters := characters + len(text))
                yield text

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow import ArrowException, parquet

        try:
            with self._path.open("rb") as file:
                yield parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
        except (ArrowException, OSError, UnicodeDecodeError) as error:
            cause = first_line(error).split(". ")[0]
            raise TarryError(f"{self._path} is not whole Parquet ({cause}); restore it or download it again") from error
