"""Reading JSON Lines."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tarry import limits
from tarry.data import fields
from tarry.data.encodings import TextFile
from tarry.errors import TarryError, first_line


class JsonLines:
    def __init__(self, file: TextFile, field: str, may_guess: bool) -> None:
        self._file, self._field, self._may_guess, self._is_chosen = file, field, may_guess, False

    def __iter__(self) -> Iterator[str]:
        if not self._is_chosen:
            self._field = fields.choose(self._sample(), self._field, self._file.path, self._may_guess)
            self._is_chosen = True
        for number, record in self._records():
            try:
                yield fields.text_of(record, self._field)
            except TarryError as error:
                raise self._file.fault(number, error) from None

    def _sample(self) -> list[dict[str, Any]]:
        sample = []
        for _, record in islice(self._records(), fields.SAMPLE):
            sample.append(record)
            if fields.named(record, self._field):
                break
        return sample

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(self._file.lines(), 1):
            if not line.isspace() and line:
                try:
                    yield number, self._parse(line)
                except TarryError as error:
                    raise self._file.fault(number, error) from None

    def _parse(self, line: str) -> dict[str, Any]:
        keys: list[str] = []

        def remember_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            keys[:] = (key for key, _ in pairs)  # the outermost object closes last
            return dict(pairs)

        try:
            record = json.loads(line, object_pairs_hook=remember_keys)
        except ValueError as error:
            cause = getattr(error, "msg", None) or first_line(error).partition(";")[0]
            raise TarryError(f"not valid JSON ({cause}); write one whole object on each line") from None
        except RecursionError:
            raise TarryError(limits.TOO_DEEP) from None
        if not isinstance(record, dict):
            raise TarryError(f'not a JSON object; write one such as {{"{self._field}": "..."}} on each line')
        if limits.nests_too_deeply(record):
            raise TarryError(limits.TOO_DEEP)
        if len(fields.named(keys, self._field)) > 1:
            raise TarryError(f"it has the field {self._field!r} twice; keep one")
        return record
