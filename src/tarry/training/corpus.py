"""A run's text, tokenised once into its folder and split three ways."""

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
    training: Windows
    calibration: Tensor  # rows, held out
    validation: Tensor  # other rows, held out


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
    expected = folder.group.on_rank_zero(partial(_tokenise, folder, source, tokenizer, progress))
    ids = read_token_file(folder.tokens, tokenizer)
    training, held_out = split(ids, length, tokenizer.start_ids, settings.held_out, settings.held_out_stretches)
    folder.note(data=source.name, tokens=len(ids), tokens_checksum=expected)
    calibration, validation = held_out.halves()
    return Corpus(training, calibration.spread(calibration_tokens), validation.spread(validation_tokens))


def _tokenise(folder: RunFolder, source: TextSource, tokenizer: Tokenizer, progress: bool) -> str | None:
    """Unless the token file is there and whole. Returns its checksum."""
    expected = folder.record.get("tokens_checksum")
    if expected is not None and checksum(folder.tokens) == expected:
        return expected
    write_token_file(folder.tokens, source, tokenizer, progress)
    if expected not in (None, found := checksum(folder.tokens)):
        raise TarryError(f"the text gives other ids than when {folder.path} began; choose another folder")
    return found
