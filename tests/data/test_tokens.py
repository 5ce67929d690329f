from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
from helpers import sentencepiece_like
from hypothesis import given
from hypothesis import strategies as st

import tarry
from tarry.data import text_file, tokenizer_training, tokenizing
from tarry.data.sources import TextSource
from tarry.data.token_file import id_dtype, read_token_file, write_token_file
from tarry.data.tokenizer_training import TRAINERS
from tarry.data.tokenizing import byte_tokenizer, token_blocks
from tarry.data.windows import consecutive_rows, split

TEXT = topics["specialnames"][:20_000]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, "utf-8")
    return TextSource(path)


@pytest.fixture(scope="module", params=["bytes", "bpe", "greedtok", "sentencepiece"])
def tokenizer(request, source):
    ready = {"bytes": byte_tokenizer, "sentencepiece": sentencepiece_like}
    return ready[request.param]() if request.param in ready else TRAINERS[request.param](source, 500)


def test_streaming_gives_the_ids_of_the_whole_text(tokenizer, source, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK", 777)
    monkeypatch.setattr(tokenizing, "PIECE", 300)
    monkeypatch.setattr(tokenizing, "BATCH", 2000)
    blocks = list(token_blocks(source, tokenizer))
    assert len(blocks) > 5
    assert np.concatenate(blocks).tolist() == tokenizer.encode(TEXT, start=False)


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_token_bytes_spell_any_text(tokenizer, text):
    spelt = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)))
    assert spelt == (" " * len(tokenizer.start_ids) + text).encode()  # SentencePiece opens with a space


def test_a_token_outside_the_byte_alphabet_is_spelt_as_its_decoder_spells_it():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "a b": 1, "語": 2}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = tarry.Tokenizer({"tokenizer.json": backend.to_str().encode()})
    assert [tokenizer.token_bytes(token).decode() for token in range(3)] == [backend.decode([x]) for x in range(3)]


def test_documents_are_separated_by_the_tokenizers_own_marks(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": ""}\n{"text": "a"}\n')
    source, pieces = TextSource(tmp_path), sentencepiece_like()
    assert next(token_blocks(source, byte_tokenizer())).tolist() == [97, 256, 97]
    word = pieces.encode("a", start=False)
    assert next(token_blocks(source, pieces)).tolist() == [*word, pieces.end_id, *pieces.start_ids, *word]


def test_ids_above_65535_do_not_wrap(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = tarry.Tokenizer({"tokenizer.json": backend.to_str().encode()})
    (tmp_path / "a.txt").write_text("w69999 w65536 w3")
    write_token_file(tmp_path / "ids", source := TextSource(tmp_path / "a.txt"), tokenizer, 8, 70_000)
    ids = read_token_file(tmp_path / "ids", id_dtype(source, tokenizer))
    assert isinstance(ids, np.memmap)
    assert ids.tolist() == [69_999, 65_536, 3]


@given(st.integers(17, 3000), st.floats(0.01, 0.99), st.integers(1, 20), st.sampled_from([[], [-1]]))
def test_no_target_is_both_trained_on_and_held_out(size, share, stretches, start):
    training, held_out = split(np.arange(size), 8, start, share, stretches)
    trained, held = (part.rows(np.arange(len(part))) for part in (training, held_out))
    assert not set(trained[:, 1 + len(start) :].flatten().tolist()) & set(held[:, 1 + len(start) :].flatten().tolist())
    # Beyond a half, a stretch may be a row shorter than its quota.
    assert abs(len(held) - share * (len(held) + len(trained))) <= (1 if share <= 0.5 else stretches)
    assert trained[0, : len(start)].tolist() == start
    assert trained.shape[1] == 9
    even, odd = (part.rows(np.arange(len(part))) for part in held_out.halves())
    assert (even.tolist(), odd.tolist()) == (held[::2].tolist(), (held[1::2] if len(held) > 1 else held).tolist())


def test_an_epoch_visits_every_row_once_in_an_order_of_its_own():
    training, _ = split(np.arange(105), 8, [], 0.05, 1)
    first, second = (
        np.concatenate([training.batch(s, 4, seed=0)[:, 0] for s in steps]) for steps in ([0, 1, 2], [3, 4, 5])
    )
    assert sorted(first) == sorted(second) == list(range(0, 96, 8))
    assert first.tolist() != second.tolist()


def test_consecutive_rows_cross_blocks_and_keep_the_tail():
    rows = consecutive_rows([np.arange(3), np.arange(3, 20)], 5, [99], limit=9)
    assert [row.tolist() for row in rows] == [[99, 0, 1, 2, 3], [99, 4, 5, 6, 7], [99, 8]]


@given(st.lists(st.sampled_from(["<|endoftext|>", "<|end", "ÿ", " a", "日", "\n"]), min_size=1).map("".join))
def test_the_short_cut_for_bytes_gives_the_tokenizers_ids(text):
    assert next(tokenizing._encode_as_bytes([text])).tolist() == byte_tokenizer().encode(text)


def test_a_tokenizer_is_trained_on_an_even_sample_of_a_large_text(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_training, "SAMPLE", 500)
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{number:04}"}}\n' for number in range(1000)))
    assert tokenizer_training._sample(TextSource(tmp_path)) == [f"{number:04}" for number in range(0, 1000, 8)]
