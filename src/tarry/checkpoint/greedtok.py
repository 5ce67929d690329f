"""How GreedTok (arXiv 2501.06246) cuts a word: tokens are laid on it in order of rank.

A word keeps a flag for each gap, which is set while the word is still cut there. A token fits where both its ends are
cuts, and clears the flags inside it. So it may swallow whole earlier tokens, but never splits one.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

import tokenizers

MARK, RULE = "tarry_encoding", "greedtok"  # an entry of tokenizer_config.json
LONGEST_TOKEN = 16
LONGEST_REMEMBERED = 64


def all_cut(length: int) -> bytearray:
    return bytearray(b"\1" * (length + 1))


def lay(cut: bytearray, start: int, end: int) -> None:
    if cut[start] and cut[end]:
        cut[start + 1 : end] = bytes(end - start - 1)


def cut_word(word: str, ids: Mapping[str, int]) -> tuple[int, ...]:
    """One character is one byte, and a lower id is an earlier rank."""
    cut, length = all_cut(len(word)), len(word)
    spans = ((i, j) for i in range(length) for j in range(i + 2, min(length, i + LONGEST_TOKEN) + 1))
    for _, start, end in sorted((rank, i, j) for i, j in spans if (rank := ids.get(word[i:j])) is not None):
        lay(cut, start, end)
    return tuple(ids[word[i:j]] for i, j in pairwise(at for at, flag in enumerate(cut) if flag))


class GreedTokEncoder:
    """The tokenizers library has no such model. It holds the vocabulary, splits words and decodes."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._ids = backend, backend.get_vocab()
        self._special = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._around_special = re.compile(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})")
        self._remembered = lru_cache(1 << 16)(lambda word: cut_word(word, self._ids))

    def __reduce__(self) -> tuple[type, tuple[tokenizers.Tokenizer]]:
        return type(self), (self._backend,)

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._around_special.split(text):
            if part in self._special:
                ids.append(self._ids[part])
                continue
            for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(part):
                ids += self._remembered(word) if len(word) <= LONGEST_REMEMBERED else cut_word(word, self._ids)
        return ids
