"""Making tokenizers, and turning any amount of text into ids in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tarry.checkpoint.tokenizer import BYTE_ALPHABET, Tokenizer
from tarry.data.sources import Document, TextSource
from tarry.files import json_bytes

END_OF_TEXT = "<|endoftext|>"
PIECE = 1 << 15  # characters that are encoded in one go
BATCH = 1 << 19  # characters that are handed to the tokenizer's threads together

# No common tokenizer joins across a lone space between two words, or across the start of an unindented line.
_LAST_CUT = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


def byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    backend = _byte_level(tokenizers.models.BPE({char: byte for byte, char in enumerate(BYTE_ALPHABET)}, []))
    backend.add_special_tokens([END_OF_TEXT])
    return _packaged(backend)


def train_bpe(source: TextSource, vocab_size: int) -> Tokenizer:
    """Byte-level, so that any text round-trips. A small corpus may give fewer tokens than asked."""
    backend = _byte_level(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=BYTE_ALPHABET, special_tokens=[END_OF_TEXT], show_progress=False
    )
    backend.train_from_iterator(chain.from_iterable(map(_pieces, source.documents())), trainer)
    return _packaged(backend)


def _byte_level(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _packaged(backend: tokenizers.Tokenizer) -> Tokenizer:
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    return Tokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json_bytes(config)})


def token_blocks(source: TextSource, tokenizer: Tokenizer) -> Iterator[NDArray[np.int64]]:
    """The ids of all documents, with the tokenizer's end and start tokens between one and the next."""
    separator = ([] if tokenizer.end_id is None else [tokenizer.end_id]) + tokenizer.start_ids
    # Some tokenizers treat the start of a text specially. A piece from the middle is encoded behind a word.
    word = tokenizer.encode("a", start=False)
    started = False
    for batch in _batches(source.documents()):
        texts = ["a" + piece if continues and piece[0] == " " else piece for piece, continues in batch]
        ids: list[int] = []
        encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        for (piece, continues), text, encoding in zip(batch, texts, encodings, strict=True):
            ids += separator if started and not continues else []
            ids += encoding.ids if text is piece else encoding.ids[len(word) :]
            started = True
        yield np.array(ids, np.int64)


def _batches(documents: Iterable[Document]) -> Iterator[list[tuple[str, bool]]]:
    """Lists of pieces, each with whether it continues the one before."""
    batch, size = [], 0
    for document in documents:
        for index, piece in enumerate(_pieces(document)):
            batch.append((piece, index > 0))
            size += len(piece)
            if size >= BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _pieces(document: Document) -> Iterator[str]:
    """Cut where the ids come out as they would for the whole, if the text has such places."""
    rest = ""
    for block in document:
        text, start = rest + block, 0
        while len(text) - start > PIECE:
            cuts = (pattern.match(text, start, start + PIECE) for pattern in _LAST_CUT)
            end = next((cut.end() for cut in cuts if cut), start + PIECE)
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest
