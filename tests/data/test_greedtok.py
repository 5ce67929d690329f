import copy
from itertools import islice
from pydoc_data.topics import topics

import pytest
import transformers
from helpers import SMALL_RUN, sentencepiece_like
from hypothesis import example, given
from hypothesis import strategies as st

import tarry
from tarry.checkpoint.greedtok import encode_word
from tarry.data import greedtok
from tarry.data.greedtok import count_words, ranked_tokens
from tarry.data.sources import TextSource
from tarry.data.tokenizer_training import TRAINERS

TEXT = topics["specialnames"][:20_000]
COUNTS = st.dictionaries(st.text("abc", min_size=1, max_size=9).map(str.encode), st.integers(1, 5), max_size=6)
LOSSLESS = [name for name in TRAINERS if name != "words"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, "utf-8")
    return {name: TRAINERS[name](TextSource(path), 600) for name in LOSSLESS}


def merged(pieces, token):
    """An independent reference, which joins each run of whole pieces that spells the token, from the left."""
    for start in range(len(pieces)):
        for end in range(start + 2, len(pieces) + 1):
            if b"".join(pieces[start:end]) == token:
                return [*pieces[:start], token, *merged(pieces[end:], token)]
    return pieces


def trained_eagerly(counts):
    words, chosen = {word: [bytes([byte]) for byte in word] for word in counts}, []
    candidates = sorted({word[i:j] for word in counts for i in range(len(word)) for j in range(i + 2, len(word) + 1)})

    def score(token):
        return sum(counts[word] * (len(pieces) - len(merged(pieces, token))) for word, pieces in words.items())

    while candidates and score(best := max(candidates, key=score)):
        chosen.append((best, score(best)))
        words = {word: merged(pieces, best) for word, pieces in words.items()}
        yield list(chosen), words


def test_worked_examples():
    counts = {b"lower": 2, b"lowest": 1, b"slow": 3, b"newest": 2}
    assert list(islice(ranked_tokens(counts), 3)) == [(b"low", 12), (b"newest", 10), (b"lower", 4)]
    assert list(ranked_tokens({b"aaaaa": 1, b"aa": 5})) == [(b"aa", 7), (b"aaaaa", 2)]


@given(COUNTS)
def test_lazy_training_equals_scoring_everything_and_encoding_equals_training(counts):
    lazy, chosen = list(ranked_tokens(counts)), []
    for chosen, words in trained_eagerly(counts):
        names = ["a", "b", "c", *(token.decode() for token, _ in chosen)]
        ids = {name: rank for rank, name in enumerate(names)}
        for word, pieces in words.items():
            assert [names[token].encode() for token in encode_word(word.decode(), ids)] == pieces
    assert lazy == chosen


@pytest.mark.parametrize("name", LOSSLESS)
@given(data=st.binary() | st.text().map(str.encode))
@example(data=b"")
@example(data=b"caf\xc3 \xed\xa0\x80 <|endoftext|>\n\x00" + b"object" * 50)
def test_any_bytes_round_trip(tokenizers, name, data):
    tokenizer = tokenizers[name]
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_bytes(data))) == data


def test_bytes_that_are_text_get_the_texts_ids(tokenizers):
    assert tokenizers["greedtok"].encode_bytes(TEXT.encode()) == tokenizers["greedtok"].encode(TEXT)
    with pytest.raises(tarry.TarryError, match="cannot encode bytes"):
        sentencepiece_like().encode_bytes(b"a")


def test_it_packs_its_text_tighter_than_bpe_and_the_shortest_encoding_tighter_still(tokenizers):
    lengths = [len(tokenizers[name].encode(TEXT)) for name in ("greedtok-shortest", "greedtok", "bpe")]
    assert lengths[0] < lengths[1] < lengths[2]
    assert {tokenizer.vocab_size for tokenizer in tokenizers.values()} == {600}


def test_a_long_word_is_counted_in_parts():
    assert count_words([["ab" * 80]]) == {"ab" * 32: 2, "ab" * 16: 1}


def test_memory_is_bounded_by_leaving_out_the_rarest_words(monkeypatch):
    monkeypatch.setattr(greedtok, "MAX_CHARACTERS", 100)
    monkeypatch.setattr(greedtok, "MAX_MATCHES", 5)
    counts = count_words(["the", "the", f"rare{number}"] for number in range(1000))
    assert (counts["the"], len(counts) < 20) == (2000, True)
    assert list(ranked_tokens({b"the": 9, b"rare": 8})) == [(b"the", 18)]


@pytest.mark.parametrize("name", ["greedtok", "greedtok-shortest"])
def test_it_is_saved_with_the_model(tokenizers, tmp_path, name):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    tarry.train("dense", data=tmp_path / "text.txt", out=tmp_path / "run", tokenizer=name, vocab_size=600, **SMALL_RUN)
    tarry.load(tmp_path / "run").save(tmp_path / "copy")
    model, text = copy.deepcopy(tarry.load(tmp_path / "copy")), f"{TEXT}<|endoftext|> 日本"
    ids = model.tokenizer.encode(text)
    assert (ids, ids.count(599), model.tokenizer.end_id) == (tokenizers[name].encode(text), 1, 599)
    assert tarry.generate(model, ["The object"], max_new_tokens=4, temperature=0)[0]
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "copy")
    assert (reference.decode(ids), reference.encode(text)) == (text, tokenizers["greedtok-shortest"].encode(text))


def test_an_encoding_of_a_later_release_is_refused(tokenizers, tmp_path):
    for name, content in tokenizers["greedtok"].files.items():
        (tmp_path / name).write_bytes(content.replace(b'"greedtok"', b'"newer"'))
    with pytest.raises(tarry.TarryError, match="'newer', which this release does not know"):
        tarry.Tokenizer.load(tmp_path)
