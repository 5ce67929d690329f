"""Making tokenizers, and turning any amount of text into ids in bounded memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tarry.checkpoint.greedtok import MARK, RULE
from tarry.checkpoint.tokenizer import BYTE_ALPHABET, Tokenizer
from tarry.data.greedtok import count_words, ranked_tokens
from tarry.data.sources import Document, TextSource
from tarry.files import json_bytes

END_OF_TEXT = "<|endoftext|>"
PIECE = 1 << 15  # characters that are encoded in one go
BATCH = 1 << 19  # characters that are handed to the tokenizer's threads together
SAMPLE = 1 << 26  # characters that a tokenizer is trained on, at most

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
    backend.train_from_iterator(_sample(source), trainer)
    return _packaged(backend)


def train_greedtok(source: TextSource, vocab_size: int, shortest: bool = False) -> Tokenizer:
    """Ids are the bytes, the tokens by rank, and the end of a text. Words are split as for BPE.

    tokenizer.json alone describes the `shortest` encoding of a word, which is all that other libraries can follow.
    """
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    pieces = (part for piece in _sample(source) for part in piece.split(END_OF_TEXT))
    byte_of = {char: byte for byte, char in enumerate(BYTE_ALPHABET)}
    counts = count_words((word for word, _ in split(piece)) for piece in pieces)
    ranked = ranked_tokens({bytes(map(byte_of.__getitem__, word)): count for word, count in counts.items()})
    learned = ("".join(BYTE_ALPHABET[byte] for byte in token) for token, _ in ranked)
    names = [*BYTE_ALPHABET, *islice(learned, vocab_size - len(BYTE_ALPHABET) - 1)]
    # Each piece costs about 1. Among encodings of one length, that with the earlier ranks wins.
    backend = _byte_level(tokenizers.models.Unigram([(name, -1 - 1e-8 * rank) for rank, name in enumerate(names)]))
    backend.add_special_tokens([END_OF_TEXT])
    return _packaged(backend, **{} if shortest else {MARK: RULE})


TRAINERS: dict[str, Callable[[TextSource, int], Tokenizer]] = {
    "bpe": train_bpe,
    "greedtok": train_greedtok,
    "greedtok-shortest": partial(train_greedtok, shortest=True),
}


def _sample(source: TextSource) -> list[str]:
    """Pieces at even intervals through the text: a trainer's memory grows with what it is given."""
    kept, size, interval = list[str](), 0, 1
    for number, piece in enumerate(chain.from_iterable(map(_pieces, source.documents()))):
        if number % interval == 0:
            kept.append(piece)
            if (size := size + len(piece)) > SAMPLE:
                kept, interval = kept[::2], 2 * interval
                size = sum(map(len, kept))
    return kept


def _byte_level(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _packaged(backend: tokenizers.Tokenizer, **more: str) -> Tokenizer:
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, **more}
    return Tokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json_bytes(config)})


def token_blocks(source: TextSource, tokenizer: Tokenizer) -> Iterator[NDArray[np.int64]]:
    """The ids of all documents, with the tokenizer's end and start tokens between one and the next."""
    separator = ([] if tokenizer.end_id is None else [tokenizer.end_id]) + tokenizer.start_ids
    # Some tokenizers treat the start of a text specially. A piece from the middle is encoded behind a word.
    word = tokenizer.encode("a", start=False)
    encode: Any = _encode_as_bytes if tokenizer.files == byte_tokenizer().files else tokenizer.encode_batch
    started = False
    for batch in _batches(source.documents()):
        texts = ["a" + piece if continues and piece[0] == " " else piece for piece, continues in batch]
        ids: list[Any] = []
        for (piece, continues), text, own in zip(batch, texts, encode(texts), strict=True):
            ids += [separator] if started and not continues else []
            ids.append(own if text is piece else own[len(word) :])
            started = True
        yield np.concatenate(ids, dtype=np.int64, casting="unsafe")  # an empty list counts as floats


def _encode_as_bytes(texts: Sequence[str]) -> Iterator[NDArray[np.int64]]:
    """The byte tokenizer's ids, without its detour through merges."""
    for text in texts:
        ids = np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8).astype(np.int64)
        yield ids + (ids == 0xFF)  # which UTF-8 never uses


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
