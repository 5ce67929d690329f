import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from helpers import sentencepiece_like
from hypothesis import given
from hypothesis import strategies as st

import tarry
from tarry.data.tokenizing import byte_tokenizer
from tarry.engine import sampling
from tarry.engine.options import Sampling, model_defaults
from tarry.engine.sampling import Penalties, Sampler
from tarry.generation.answer import AnswerFormat, AnswerReader

PROMPTS = ["The cat sees the moon. A dog", "Z", "", "The café likes "]


@torch.no_grad()
def test_greedy_text_equals_rerunning_the_whole_sequence(trained):
    ids = list(b"A dog ")
    for _ in range(30):
        ids.append(int(trained(torch.tensor([ids]), budget=0.7).logits[0, -1].argmax()))
    expected = bytes(ids[6:]).decode(errors="ignore")
    assert tarry.generate(trained, ["A dog "], max_new_tokens=30, temperature=0, budget=0.7) == [expected]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1.2, "top_k": 20, "top_p": 0.95, "stop": "."}])
def test_a_row_of_an_unequal_batch_equals_its_solo_run(trained, options):
    options = options | {"max_new_tokens": 24, "budget": 0.8}
    together = tarry.generate(trained, PROMPTS, **options)
    assert together == [tarry.generate(trained, prompt, **options) for prompt in PROMPTS]
    assert len(set(together)) > 1


def test_a_seed_repeats_but_repeated_prompts_differ(trained):
    first, again, other = (tarry.generate(trained, ["The"] * 2, seed=s, max_new_tokens=50) for s in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


def test_pieces_come_before_the_generation_ends(trained):
    generation = tarry.stream(trained, "The", max_new_tokens=20, temperature=0)
    first = next(iter(generation))
    assert (len(generation.token_ids[0]), generation.endings) == (1, [None])
    assert first.text + "".join(piece.text for piece in generation) == generation.texts[0]
    assert (generation.endings, generation.cost.tokens) == (["length"], 3 + 19)


def test_the_context_ends_a_generation_and_refuses_a_longer_prompt(trained, caplog):
    generation = tarry.stream(trained, "tea " * 15, max_new_tokens=50)
    list(generation)
    assert (len(generation.token_ids[0]), generation.endings) == (5, ["context"])
    assert "context of 64" in caplog.text
    with pytest.raises(tarry.TarryError, match="65 tokens, beyond the model's context of 64"):
        tarry.stream(trained, "x" * 65)


BYTES = byte_tokenizer()


def test_the_end_token_stops_a_row_and_a_leading_space_is_kept(monkeypatch):
    model = tarry.build(tokenizer=sentencepiece_like())
    script = iter([*model.tokenizer.encode("the é", start=False), model.tokenizer.end_id])
    monkeypatch.setattr(sampling, "sample", lambda *arguments: next(script))
    assert tarry.generate(model, "a") == " the é"
    script = iter(model.tokenizer.encode("the<s>the", start=False))
    assert tarry.generate(model, "a", stop="<s>") == " the"


def read(data, stops):
    """The text after each byte, and at the end."""
    reader, texts = AnswerReader(AnswerFormat(BYTES, None, Sampling(stop=stops)), ""), []
    for byte in data:
        reader.add(byte)
        texts.append(reader.answer.text)
        if reader.has_stopped:
            break
    reader.finish()
    return texts, reader.answer.text


@given(st.text("ab日é", max_size=12), st.lists(st.text("ab日é", min_size=1, max_size=3), max_size=2))
def test_whole_characters_are_released_up_to_the_first_stop(text, stops):
    released, whole = read(text.encode(), stops)
    seen = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), text)
    assert whole == seen[: min([seen.index(s) for s in stops if s in seen], default=None)]
    assert all(map(whole.startswith, released))


def test_bytes_that_form_no_character_are_never_shown():
    assert read(b"a\xe6\x97\xa5\xffb\xe6", ()) == (["a", "a", "a", "a日", "a日", "a日b", "a日b"], "a日b")


@pytest.mark.parametrize(
    ("written", "text"), [([*b"a", 257, *b"user"], "a"), ([*b"a<|im_start|>user"], "a"), ([257, *b"us!", 258], "us!")]
)
def test_a_stop_string_may_hold_a_special_token(instruct, script, written, text):
    script += written
    assert tarry.generate(tarry.load(instruct), "a", stop="<|im_start|>user") == text


def draws(logits, count, **options):
    sampler = Sampler(Sampling(**options), [0], [0], len(logits))
    return [sampler.next_token(logits[None], lambda row, draw: draw(row)) for _ in range(count)]


@pytest.mark.parametrize("ids", [[0, 1, 2, 3], [5, 517, 700, 1029]], ids=["apart", "three in one column"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 0.5, "min_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(options, expected, ids):
    logits = np.full(ids[-1] + 1, -np.inf, np.float32)
    logits[ids] = np.log([0.1, 0.4, 0.2, 0.3])
    counts = np.bincount(draws(logits, 4000, **options), minlength=len(logits))[ids]
    assert counts / 4000 == pytest.approx(expected, abs=0.025)
    assert (counts > 0).tolist() == [share > 0 for share in expected]


def test_the_highest_temperature_draws_every_token_but_a_banned_one():
    assert set(draws(np.array([0, -np.inf, -50, 7], np.float32), 100, temperature=1e300)) == {0, 2, 3}


def test_the_repetition_penalty_is_that_of_transformers():
    logits, prompt, generated = torch.randn(1, 9, generator=torch.Generator().manual_seed(0)), [1, 2, 2], [5, 5, 0]
    penalties = Penalties(Sampling(repetition_penalty=1.7), prompt)
    for token in generated:
        penalties.add(token)
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([prompt + generated]), logits)
    assert penalties(logits[0].numpy()) == pytest.approx(expected[0].numpy())


def test_frequency_and_presence_count_only_new_tokens():
    penalties = Penalties(Sampling(frequency_penalty=0.5, presence_penalty=2, logit_bias={3: 4, 4: -100}), [0])
    for token in (1, 1, 2):
        penalties.add(token)
    assert penalties(np.zeros(5, np.float32)).tolist() == [0, -3, -2.5, 4, -np.inf]


@torch.no_grad()
def test_log_probabilities_are_the_models_own(trained):
    with tarry.stream(trained, "A dog", max_new_tokens=5, logprobs=3, temperature=2, presence_penalty=2) as generation:
        list(generation)
    expected = trained(torch.tensor([[*b"A dog", *generation.token_ids[0]]])).logits[0, 4:-1].log_softmax(1)
    for row, (token, logprob, top) in zip(expected, generation.logprobs[0], strict=True):
        assert logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert [other for other, _ in top] == row.topk(3).indices.tolist()


def test_choices_equal_repeats_of_a_prompt_but_read_it_once(trained):
    choices, repeats = (
        tarry.stream(trained, "A dog", n=3, max_new_tokens=9),
        tarry.stream(trained, ["A dog"] * 3, max_new_tokens=9),
    )
    list(choices), list(repeats)
    assert (choices.texts, len(set(choices.texts))) == (repeats.texts, 3)
    assert choices.cost.tokens == repeats.cost.tokens - 2 * len("A dog")


@pytest.mark.parametrize("closes", [True, False])
def test_a_closed_or_abandoned_stream_frees_its_cache(trained, closes):
    generation = tarry.stream(trained, "The", temperature=0)
    next(generation), next(generation)
    row = weakref.ref(generation.sequences[0].cache.row_list[0])
    gc.disable()
    try:
        if closes:
            generation.close()
            assert (list(generation), generation.endings, generation.cost.tokens) == ([], ["cancelled"], 4)
        else:
            del generation
        assert row() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "top_k": 0, "top_p": None}, {"temperature": 1, "top_k": None}),
        ({"do_sample": False, "temperature": 0.7, "eos_token_id": 2}, {"temperature": 0}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {"temperature": 0.6, "repetition_penalty": 1.1}),
    ],
)
def test_a_models_defaults_are_read_from_its_generation_config(config, expected):
    assert model_defaults(config) == {"max_new_tokens": 4096} | expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": {9999: 1}}, "beyond the vocabulary"),
        ({"logit_bias": dict.fromkeys(range(257), -100)}, "bans every token"),
        ({"n": 10**9}, "n cannot be"),
        ({"strict_schema": False}, "without json_schema"),
        ({"repetition_penality": 2}, "the nearest is 'repetition_penalty'"),
        ({"prefix_cache": True}, "give a tarry.PrefixCache"),
    ],
)
def test_options_that_cannot_work_are_refused(trained, options, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.generate(trained, "The", **options)
