import numpy as np
import pytest
import torch
from helpers import sentencepiece_like
from hypothesis import given
from hypothesis import strategies as st

import tarry
from tarry.generation import text as generation_module
from tarry.generation.detokenizer import Detokenizer
from tarry.generation.sampling import Sampling, sample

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


def test_the_end_token_stops_a_row_and_a_leading_space_is_kept(monkeypatch):
    model = tarry.build(tokenizer=sentencepiece_like())
    script = iter([*model.tokenizer.encode("the é", start=False), model.tokenizer.end_id])
    monkeypatch.setattr(generation_module, "sample", lambda *arguments: next(script))
    assert tarry.generate(model, "a") == " the é"
    script = iter(model.tokenizer.encode("the<s>the", start=False))
    assert tarry.generate(model, "a", stop="<s>") == " the"


@given(st.text("ab日é", max_size=12), st.lists(st.text("ab日é", min_size=1, max_size=3), max_size=2))
def test_a_detokenizer_releases_whole_characters_up_to_the_first_stop(text, stops):
    detokenizer, released = Detokenizer(stops), ""
    for byte in text.encode():
        released += detokenizer.add(bytes([byte]))
        if detokenizer.stopped:
            break
    seen = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), text)
    assert released + detokenizer.flush() == seen[: min([seen.index(s) for s in stops if s in seen], default=None)]


def test_bytes_that_form_no_character_are_never_shown():
    detokenizer = Detokenizer(())
    assert [detokenizer.add(part) for part in (b"a\xe6", b"\x97", b"\xa5\xffb", b"\xe6")] == ["a", "", "日b", ""]
    assert detokenizer.flush() == ""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(options, expected):
    logits, random = np.log([0.1, 0.4, 0.2, 0.3]).astype(np.float32), np.random.default_rng(0)
    counts = np.bincount([sample(logits, Sampling(**options), random) for _ in range(4000)], minlength=4)
    assert counts / 4000 == pytest.approx(expected, abs=0.025)
    assert (counts > 0).tolist() == [share > 0 for share in expected]
