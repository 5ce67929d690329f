"""Streaming from the `datasets` library: `dataset:owner/name,config=en,split=train,records=100000`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

from pydantic import PositiveInt

from tarry.data import fields
from tarry.errors import TarryError, first_line, require
from tarry.settings import Settings, distribute, name_and_values

PREFIX = "dataset:"
IDENTIFYING_RECORDS = 1000


class StreamSettings(Settings):
    config: str | None = None
    split: str = "train"
    revision: str | None = None
    records: PositiveInt | None = None


class Streamed:
    def __init__(self, given: str, field: str) -> None:
        self._name, values = name_and_values(given.removeprefix(PREFIX))
        self._settings = own = StreamSettings.parse(distribute(values, {"dataset": StreamSettings})["dataset"])
        datasets = require("datasets", "datasets", f"to read {given}")
        with self._explaining():
            self._records = datasets.load_dataset(
                self._name, own.config, split=own.split, revision=own.revision, streaming=True
            )
            self._field = fields.choose(list(islice(self._records, fields.SAMPLE)), field, self._name)

    def __iter__(self) -> Iterator[str]:
        with self._explaining():
            for number, record in enumerate(islice(self._records, self._settings.records), 1):
                try:
                    yield fields.text_of(record, self._field)
                except TarryError as error:
                    raise TarryError(f"{self._name}, record {number}: {error}") from None

    def identifying(self) -> Iterator[str]:
        """What a run knows it by, since all of it would be a second download."""
        return chain([self._settings.model_dump_json()], islice(self, IDENTIFYING_RECORDS))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except TarryError:
            raise
        except Exception as error:  # each loader and file system has its own
            raise TarryError(
                f"cannot stream {self._name} ({first_line(error)}); check its name, config and split, and the network"
            ) from error
