"""The byte tokenizer, and turning any amount of text into ids in bounded memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tarry.checkpoint.tokenizer import BYTE_ALPHABET, Tokenizer
from tarry.data.sources import Document, TextSource
from tarry.files import json_bytes

END_OF_TEXT = "<|endoftext|>"
PIECE = 1 << 15  # characters that are encoded as one string
BATCH = 1 << 19  # characters that are handed to the tokenizer's threads together

# No common tokenizer merges across a single space between two words, across the start of an unindented line, or from a
# Chinese or Japanese word into a full stop or comma.
_LAST_CUT = [re.compile(f".*{cut}", re.DOTALL) for cut in (r"\S(?= \S)", r"\S\n(?=\S)", "\\w(?=[\u3001\u3002\uff0c])")]


def byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    backend = byte_level_backend(tokenizers.models.BPE({char: byte for byte, char in enumerate(BYTE_ALPHABET)}, []))
    backend.add_special_tokens([END_OF_TEXT])
    return wrap_backend(backend)


def byte_level_backend(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def wrap_backend(backend: tokenizers.Tokenizer, **extra_config: str) -> Tokenizer:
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
        for piece in pieces_of(document):
            batch.append((piece, before))
            before = piece[-1]
            size += len(piece)
            if size >= BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def pieces_of(document: Document) -> Iterator[str]:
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
