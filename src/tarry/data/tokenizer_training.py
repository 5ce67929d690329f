"""Trains a tokenizer on a sample of the data."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain, islice

import tokenizers

from tarry.checkpoint.greedtok import GREEDTOK_KEY, GREEDTOK_VALUE
from tarry.checkpoint.tokenizer import BYTE_ALPHABET, Tokenizer
from tarry.data.greedtok import count_words, ranked_tokens
from tarry.data.sources import TextSource
from tarry.data.tokenizing import END_OF_TEXT, byte_level_backend, pieces_of, wrap_backend
from tarry.data.words import NUMBER, SENTENCE_END, UNKNOWN, WORD

SAMPLE = 1 << 26  # characters that a tokenizer is trained on, at most


def train_bpe(source: TextSource, vocab_size: int) -> Tokenizer:
    """Trains byte-level BPE, so that any text round-trips. A small corpus may give fewer than `vocab_size` tokens."""
    backend = byte_level_backend(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=BYTE_ALPHABET, special_tokens=[END_OF_TEXT], show_progress=False
    )
    backend.train_from_iterator(_sample(source), trainer)
    return wrap_backend(backend)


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
    backend = byte_level_backend(
        tokenizers.models.Unigram([(name, -1 - 1e-8 * rank) for rank, name in enumerate(names)])
    )
    backend.add_special_tokens([END_OF_TEXT])
    return wrap_backend(backend, **{} if shortest else {GREEDTOK_KEY: GREEDTOK_VALUE})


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
    return wrap_backend(backend)


TRAINERS: dict[str, Callable[[TextSource, int], Tokenizer]] = {
    "bpe": train_bpe,
    "greedtok": train_greedtok,
    "greedtok-shortest": partial(train_greedtok, shortest=True),
    "words": train_words,
}


def _sample(source: TextSource) -> list[str]:
    """Returns evenly spaced pieces of the text, since a trainer's memory grows with its input."""
    sample, size, interval = list[str](), 0, 1
    for number, piece in enumerate(chain.from_iterable(map(pieces_of, source.documents()))):
        if number % interval == 0:
            sample.append(piece)
            size += len(piece)
            if size > SAMPLE:
                sample, interval = sample[::2], 2 * interval
                size = sum(map(len, sample))
    return sample
