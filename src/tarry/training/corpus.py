"""A run's text, tokenised once into its folder and split into training, calibration and validation rows."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.sources import TextSource
from tarry.data.token_file import checksum, read_token_file, write_token_file
from tarry.data.windows import Windows, split
from tarry.errors import TarryError
from tarry.training.folder import RunFolder
from tarry.training.settings import DataSettings


class Corpus(NamedTuple):
    """A row holds one more id than the model reads, because the targets are the inputs shifted by one."""

    training: Windows
    calibration: Tensor  # held-out rows [batch, time + 1] that set the routers' thresholds
    validation: Tensor  # held-out rows [batch, time + 1] that score the model


def prepare_corpus(
    folder: RunFolder,
    source: TextSource,
    tokenizer: Tokenizer,
    settings: DataSettings,
    *,
    length: int,
    calibration_tokens: int,
    validation_tokens: int,
    progress: bool,
) -> Corpus:
    tokens_checksum = folder.group.on_rank_zero(partial(_ensure_token_file, folder, source, tokenizer, progress))
    ids = read_token_file(folder.tokens_path, tokenizer)
    training, held_out = split(ids, length, tokenizer.start_ids, settings.held_out, settings.held_out_stretches)
    folder.update_record(data=source.name, tokens=len(ids), tokens_checksum=tokens_checksum)
    calibration, validation = held_out.halves()
    return Corpus(training, calibration.spread(calibration_tokens), validation.spread(validation_tokens))


def _ensure_token_file(folder: RunFolder, source: TextSource, tokenizer: Tokenizer, progress: bool) -> str | None:
    """Write the token file, unless an intact one is there already, and return its checksum."""
    recorded_checksum = folder.record.get("tokens_checksum")
    if recorded_checksum is not None and checksum(folder.tokens_path) == recorded_checksum:
        return recorded_checksum
    write_token_file(folder.tokens_path, source, tokenizer, progress)
    new_checksum = checksum(folder.tokens_path)
    if recorded_checksum not in (None, new_checksum):
        raise TarryError(
            f"the text gives different token ids than when the run in {folder.path} began; choose another folder"
        )
    return new_checksum
