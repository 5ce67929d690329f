"""GreedTok's encoder (arXiv 2501.06246). The trainer is in data/greedtok.py.

A word of m bytes has the flags boundaries[0..m], all set at first, and its pieces run between set flags. Tokens are
applied in order of rank. A match word[i:j] is valid if boundaries[i] and boundaries[j] are set, and applying it clears
the flags between them. A token may therefore absorb whole earlier tokens, but never splits one.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

import tokenizers

GREEDTOK_KEY, GREEDTOK_VALUE = "tarry_encoding", "greedtok"  # In tokenizer_config.json, these select this encoder.
MAX_TOKEN_LENGTH = 16
MAX_CACHED_WORD_LENGTH = 64


def initial_boundaries(length: int) -> bytearray:
    return bytearray(b"\1" * (length + 1))


def merge_if_valid(boundaries: bytearray, start: int, end: int) -> None:
    if boundaries[start] and boundaries[end]:
        boundaries[start + 1 : end] = bytes(end - start - 1)


def encode_word(word: str, vocab: Mapping[str, int]) -> tuple[int, ...]:
    """Each character of `word` stands for one byte. A lower id means an earlier rank."""
    matches = []
    for start in range(len(word)):
        for end in range(start + 2, min(len(word), start + MAX_TOKEN_LENGTH) + 1):
            if (rank := vocab.get(word[start:end])) is not None:
                matches.append((rank, start, end))
    boundaries = initial_boundaries(len(word))
    for _, start, end in sorted(matches):
        merge_if_valid(boundaries, start, end)
    positions = (position for position, is_set in enumerate(boundaries) if is_set)
    return tuple(vocab[word[start:end]] for start, end in pairwise(positions))


class GreedTokEncoder:
    """The tokenizers library has no GreedTok model, so `backend` supplies only the vocabulary and the word split."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._vocab = backend, backend.get_vocab()
        self._special_tokens = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, self._special_tokens)) or '(?!)'})")
        self._encode_cached = lru_cache(1 << 16)(lambda word: encode_word(word, self._vocab))

    def __reduce__(self) -> tuple[type, tuple[tokenizers.Tokenizer]]:
        return type(self), (self._backend,)

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._special_pattern.split(text):
            if part in self._special_tokens:
                ids.append(self._vocab[part])
                continue
            for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(part):
                is_short = len(word) <= MAX_CACHED_WORD_LENGTH
                ids += self._encode_cached(word) if is_short else encode_word(word, self._vocab)
        return ids
