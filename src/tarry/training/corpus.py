"""A run's text, tokenised once into its folder and split into training, calibration and validation rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.rows import Batch, Form, unpadded_row
from tarry.data.sentences import split_into_sentences
from tarry.data.sources import TextSource
from tarry.data.token_file import checksum, id_dtype, read_token_file, split_examples, write_token_file
from tarry.data.tree_windows import split_with_trees
from tarry.data.windows import Windows, split
from tarry.errors import TarryError
from tarry.training.folder import RunFolder
from tarry.training.settings import DataSettings


class Corpus(NamedTuple):
    """The rows have either of the forms in `data/rows.py`."""

    training: Windows
    calibration: Tensor  # held-out rows that set the routers' thresholds
    validation: Tensor  # held-out rows that score the model

    def calibration_inputs(self) -> tuple[Tensor, Tensor | None]:
        return Batch.of(self.calibration)[:2]

    def timed_rows(self) -> Tensor:
        """Ids [batch, time] without padding."""
        ids, mask = Batch.of(self.validation)[:2]
        return self.validation if mask is None else unpadded_row(ids, mask)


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
    vocab_size: int | None = None,
    form: Form = "windows",
    conversation_length: int | None = None,
) -> Corpus:
    """`vocab_size` is the model's, if that may be less than the tokenizer's. A conversation may exceed `length`."""
    write = partial(
        write_token_file,
        folder.tokens_path,
        source,
        tokenizer,
        length + 1,
        vocab_size or tokenizer.vocab_size,
        progress,
        form,
        conversation_length and conversation_length + 1,
    )
    tokens_checksum = folder.group.on_rank_zero(partial(_ensure_token_file, folder, write))
    # Rank 0 wrote the file, so its reading of the source counts.
    dtype, has_conversations = folder.group.on_rank_zero(
        lambda: (id_dtype(source, tokenizer, form), source.has_conversations)
    )
    ids = read_token_file(folder.tokens_path, dtype)
    shares = settings.held_out, settings.held_out_stretches
    training: Windows
    held_out: Windows
    if has_conversations:
        training, held_out = split_examples(ids, *shares)
    elif form == "sentences":
        training, held_out = split_into_sentences(ids, tokenizer, length, *shares)
    elif form == "trees":
        training, held_out = split_with_trees(ids, length, tokenizer.start_ids, *shares)
    else:
        training, held_out = split(ids, length, tokenizer.start_ids, *shares)
    folder.update_record(data=source.name, tokens=len(ids), tokens_checksum=tokens_checksum)
    calibration, validation = held_out.halves()
    return Corpus(training, calibration.spread(calibration_tokens), validation.spread(validation_tokens))


def _ensure_token_file(folder: RunFolder, write: Callable[[], None]) -> str | None:
    """Write the token file, unless an intact one is there already, and return its checksum."""
    recorded_checksum = folder.record.get("tokens_checksum")
    if recorded_checksum is not None and checksum(folder.tokens_path) == recorded_checksum:
        return recorded_checksum
    write()
    new_checksum = checksum(folder.tokens_path)
    # A finished run needs only held-out text, and a chat template may have written another day's date.
    if recorded_checksum not in (None, new_checksum) and "result" not in folder.record:
        raise TarryError(
            f"the text gives different token ids than when the run in {folder.path} began; choose another folder"
        )
    return new_checksum
