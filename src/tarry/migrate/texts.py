"""Recognises the text of a stored run, which an earlier release may have read in another way."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tarry.data.reading import DEFAULT_FIELD, ReadingSettings
from tarry.data.records import RecordReader
from tarry.data.sources import TABLES_AND_ARCHIVES, Entry, TextSource, hash_text
from tarry.errors import TarryError
from tarry.migrate.records import Record, began_before
from tarry.outputs import RUN

logger = logging.getLogger(__name__)


def fingerprint_in_run(source: TextSource, record: Record, tokens_path: Path) -> str:
    """The text's fingerprint, or the recorded one if the run began on the same files, read in another way.

    If that way can be repeated, `source` takes it. Otherwise the run goes on with the ids at `tokens_path`.
    """
    if (recorded := record.get("identity", {}).get("text")) is None:
        return source.fingerprint()
    try:
        fingerprint = source.fingerprint()
    except TarryError:
        if _read_as_before(source, recorded):
            return str(recorded)
        raise
    if fingerprint == recorded or _read_as_before(source, recorded) or _was_misread(source, record, tokens_path):
        return str(recorded)
    return fingerprint


def _read_as_before(source: TextSource, recorded: object) -> bool:
    for difference, entries in _earlier_readings(source):
        with suppress(TarryError):
            if hash_text(entries) == recorded:
                logger.warning("this run began %s, so it goes on in that way", difference)
                source.entries = entries
                return True
    return False


def _earlier_readings(source: TextSource) -> Iterator[tuple[str, list[Entry]]]:
    folders = {Path(path).expanduser() for path in source.paths}

    def was_skipped(path: Path | None) -> bool:
        return path is not None and path.suffix.lower() in TABLES_AND_ARCHIVES and not folders.isdisjoint(path.parents)

    if len(kept := [entry for entry in source.entries if not was_skipped(entry.path)]) < len(source.entries):
        yield f"without the tables and archives in {source.name}", kept
    readers = [reader for reader in source.readers if isinstance(reader, RecordReader)]
    if readers and source.settings.text_field == DEFAULT_FIELD:  # One field of a conversation was taken for a text.
        for _, record in islice(readers[0].records(), 1):
            for name in (name for name, value in record.items() if isinstance(value, str) and name != DEFAULT_FIELD):
                with suppress(TarryError):
                    narrowed = TextSource(source.paths, ReadingSettings(text_field=name))
                    yield f"with only the field {name!r}", narrowed.entries


def _was_misread(source: TextSource, record: Record, tokens_path: Path) -> bool:
    """Before version 3, some conversations, encodings and treebanks were misread. The files must not have changed."""
    witness = tokens_path.with_name(RUN) if "result" in record else tokens_path
    if not began_before(record, 3) or record.get("data") != source.name or not witness.exists():
        return False
    if not all(entry.path and entry.path.stat().st_mtime <= witness.stat().st_mtime for entry in source.entries):
        return False
    logger.warning("an earlier release read %s in another way, and this run keeps that reading", source.name)
    return True
