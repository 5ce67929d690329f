"""Making tokenizers, and turning any amount of text into ids in bounded memory."""

import re
from collections import Counter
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
from tarry.data.words import NUMBER, SENTENCE_END, UNKNOWN, WORD
from tarry.files import json_bytes

END_OF_TEXT = "<|endoftext|>"
PIECE = 1 << 15  # characters that are encoded as one string
BATCH = 1 << 19  # characters that are handed to the tokenizer's threads together
SAMPLE = 1 << 26  # characters that a tokenizer is trained on, at most

# No common tokenizer merges across a single space between two words, across the start of an unindented line, or from a
# Chinese or Japanese word into a full stop or comma.
_LAST_CUT = [re.compile(f".*{cut}", re.DOTALL) for cut in (r"\S(?= \S)", r"\S\n(?=\S)", "\\w(?=[\u3001\u3002\uff0c])")]


def byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    backend = _byte_level_backend(tokenizers.models.BPE({char: byte for byte, char in enumerate(BYTE_ALPHABET)}, []))
    backend.add_special_tokens([END_OF_TEXT])
    return _wrap_backend(backend)


def train_bpe(source: TextSource, vocab_size: int) -> Tokenizer:
    """Trains byte-level BPE, so that any text round-trips. A small corpus may give fewer than `vocab_size` tokens."""
    backend = _byte_level_backend(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=BYTE_ALPHABET, special_tokens=[END_OF_TEXT], show_progress=False
    )
    backend.train_from_iterator(_sample(source), trainer)
    return _wrap_backend(backend)


def train_greedtok(source: TextSource, vocab_size: int, shortest: bool = False) -> Tokenizer:
    """The ids are the bytes, then the tokens by rank, then the end token. Words are split as for BPE.

    tokenizer.json holds a Unigram model that gives each word its shortest encoding, and other libraries follow that.
    Unless `shortest` is set, tokenizer_config.json tells Tarry to use GreedTok's encoder instead.
    """
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    pieces = (part for piece in _sample(source) for part in piece.split(END_OF_TEXT))
    byte_of = {char: byte for byte, char in enumerate(BYTE_ALPHABET)}
    counts = count_words((word for word, _ in split(piece)) for piece in pieces)
    ranked = ranked_tokens({bytes(map(byte_of.__getitem__, word)): count for word, count in counts.items()})
    learned = ("".join(BYTE_ALPHABET[byte] for byte in token) for token, _ in ranked)
    names = [*BYTE_ALPHABET, *islice(learned, vocab_size - len(BYTE_ALPHABET) - 1)]
    # Each token costs about 1, so the shortest encoding wins. Earlier ranks break ties.
    backend = _byte_level_backend(
        tokenizers.models.Unigram([(name, -1 - 1e-8 * rank) for rank, name in enumerate(names)])
    )
    backend.add_special_tokens([END_OF_TEXT])
    return _wrap_backend(backend, **{} if shortest else {MARK: RULE})


def train_words(source: TextSource, vocab_size: int) -> Tokenizer:
    """The most frequent words, in lower case and without punctuation. A number is N, and a sentence ends in "\\n".

    A word that occurs once is left out, so that the model learns how often to expect an unknown one.
    """
    backend, normalizers = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token=UNKNOWN)), tokenizers.normalizers
    backend.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(tokenizers.Regex(rf"{SENTENCE_END}|\n\s*"), "\n"),
            normalizers.NFKC(),
            normalizers.Lowercase(),
            normalizers.Replace("’", "'"),
            normalizers.Replace(tokenizers.Regex(NUMBER), "N"),
        ]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(rf"\n|{WORD}"), "removed", invert=True)
    counts = Counter[str]()
    for piece in _sample(source):
        text = backend.normalizer.normalize_str(piece.replace(END_OF_TEXT, " "))
        counts.update(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    words = dict.fromkeys([UNKNOWN, "\n", *(word for word, count in counts.most_common() if count > 1)])
    vocabulary = {word: number for number, word in enumerate(islice(words, vocab_size - 1))}
    backend.model = tokenizers.models.WordLevel(vocabulary, unk_token=UNKNOWN)
    backend.add_special_tokens([END_OF_TEXT])
    return _wrap_backend(backend)


TRAINERS: dict[str, Callable[[TextSource, int], Tokenizer]] = {
    "bpe": train_bpe,
    "greedtok": train_greedtok,
    "greedtok-shortest": partial(train_greedtok, shortest=True),
    "words": train_words,
}


def _sample(source: TextSource) -> list[str]:
    """Returns evenly spaced pieces of the text, since a trainer's memory grows with its input."""
    sample, size, interval = list[str](), 0, 1
    for number, piece in enumerate(chain.from_iterable(map(_pieces, source.documents()))):
        if number % interval == 0:
            sample.append(piece)
            size += len(piece)
            if size > SAMPLE:
                sample, interval = sample[::2], 2 * interval
                size = sum(map(len, sample))
    return sample


def _byte_level_backend(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _wrap_backend(backend: tokenizers.Tokenizer, **extra_config: str) -> Tokenizer:
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, **extra_config}
    return Tokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json_bytes(config)})


def token_blocks(source: TextSource, tokenizer: Tokenizer) -> Iterator[NDArray[np.int64]]:
    return document_blocks(source.documents(), tokenizer)


def document_blocks(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[NDArray[np.int64]]:
    """Yields the ids of all documents, with the end-of-text and start tokens, once each, between one and the next."""
    end_ids = [] if tokenizer.end_of_text_id is None else [tokenizer.end_of_text_id]
    start_text = tokenizer.backend.id_to_token(tokenizer.start_ids[0]) or "" if tokenizer.start_ids else ""
    end_texts = tuple(
        filter(None, (tokenizer.special_token("eos_token"), *map(tokenizer.backend.id_to_token, end_ids)))
    )
    encode: Any = _encode_as_bytes if tokenizer.files == byte_tokenizer().files else tokenizer.encode_batch
    # Some tokenizers treat the start of a text specially, so a later piece gets a prefix, whose ids are then dropped.
    prefix_ids = {prefix: tokenizer.encode(prefix, start=False) for prefix in ("", "a", "a\n")}
    previous = None
    for batch in _batches(documents):
        pieces = [piece if before else piece.removeprefix(start_text) for piece, before in batch]
        prefixes = [before and ("a\n" if before == "\n" else "a") for _, before in batch]
        encoded = encode(list(map(str.__add__, prefixes, pieces)))
        ids: list[Any] = []
        for piece, prefix, piece_ids in zip(pieces, prefixes, encoded, strict=True):
            if previous is not None and not prefix:
                ids += [[] if previous.rstrip().endswith(end_texts) else end_ids, tokenizer.start_ids]
            dropped = prefix_ids[prefix]
            is_intact = list(piece_ids[: len(dropped)]) == dropped
            ids.append(piece_ids[len(dropped) :] if is_intact else tokenizer.encode(piece, start=False))
            previous = piece
        yield np.concatenate(ids, dtype=np.int64, casting="unsafe")  # NumPy types an empty list as float


def _encode_as_bytes(texts: Sequence[str]) -> Iterator[NDArray[np.int64]]:
    """Yields the byte tokenizer's ids directly, which is faster than running its BPE model."""
    for text in texts:
        ids = np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8).astype(np.int64)
        yield ids + (ids == 0xFF)  # UTF-8 never uses 0xFF, so it can stand for the end token, 256


def _batches(documents: Iterable[Document]) -> Iterator[list[tuple[str, str]]]:
    """Yields lists of pieces. Each comes with the character before it in its document, if there is one."""
    batch, size = [], 0
    for document in documents:
        before = ""
        for piece in _pieces(document):
            batch.append((piece, before))
            before = piece[-1]
            size += len(piece)
            if size >= BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _pieces(document: Document) -> Iterator[str]:
    """Splits a document, where possible at places that leave its token ids unchanged."""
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
