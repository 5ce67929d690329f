"""Streaming from the `datasets` library: `dataset:owner/name,config=en,split=train,records=100000`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

from pydantic import PositiveInt

from tarry.data.arrow_records import ROWS_AT_ONCE, records_of
from tarry.data.conversations import Conversation, Record
from tarry.data.records import SAMPLE_RECORDS, Fields, RecordReader
from tarry.errors import TarryError, first_line, require
from tarry.settings import Settings, name_and_values, split_into_sections

PREFIX = "dataset:"
IDENTITY_RECORDS = 1000


class StreamSettings(Settings):
    config: str | None = None
    split: str = "train"
    revision: str | None = None
    records: PositiveInt | None = None


class DatasetReader(RecordReader):
    unit = "record"

    def __init__(self, source: str, fields: Fields) -> None:
        name, values = name_and_values(source.removeprefix(PREFIX))
        super().__init__(name, fields, may_guess=True)
        self._settings = settings = StreamSettings.parse(
            split_into_sections(values, {"dataset": StreamSettings})["dataset"]
        )
        datasets = require("datasets", "datasets", f"to read {source}")
        with self._explain_errors():
            self._dataset = datasets.load_dataset(
                name, settings.config, split=settings.split, revision=settings.revision, streaming=True
            )
            # The sample is fetched whatever the field, so that an unreadable data set is refused at once.
            self.choose_fields(list(islice(self._rows(), SAMPLE_RECORDS)))

    def records(self) -> Iterator[tuple[int, Record]]:
        with self._explain_errors():
            yield from enumerate(islice(self._rows(), self._settings.records), 1)

    def _rows(self) -> Iterator[Record]:
        return chain.from_iterable(map(records_of, self._dataset.with_format("arrow").iter(ROWS_AT_ONCE)))

    def identity(self) -> Iterator[str | Conversation]:
        """Returns the settings and the first texts. A fingerprint of all the text would need a second download."""
        return chain([self._settings.model_dump_json()], islice(self, IDENTITY_RECORDS))

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each loader and file system raises different types
            raise TarryError(
                f"cannot stream {self.source} ({first_line(error)}); check its name, config and split, and the network"
            ) from error
