import json
import shutil
from itertools import count

import numpy as np
import pytest
import torch
from helpers import sentencepiece_like

import tarry
from tarry.devices import with_autograd
from tarry.engine import draft_head as running
from tarry.engine.drafting import Draft
from tarry.model.draft_head import LONGEST_MATCH, match_lengths
from tarry.retrofitting import draft_head, hidden_states
from tarry.retrofitting.draft_head import Trainer, train_draft_head
from tarry.retrofitting.hidden_states import collect
from tarry.training.folder import RunFolder

SMALL = {"fit_tokens": 256, "validation_tokens": 64}


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """Only 12 tokens count as frequent, so that the others must be copied."""
    model, folder = tarry.load(base, device="cpu"), tmp_path_factory.mktemp("head")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tarry.model.draft_head.FREQUENT_TOKENS", 12)
        patch.setattr(draft_head, "TRAINED_TOKENS", 12)
        model.drafter, training = train_draft_head(model, None, RunFolder(folder), 100, 0, False)
    model.save(folder / "model")
    return folder / "model", training


def test_match_lengths_are_those_of_a_plain_search():
    ids = np.random.default_rng(0).integers(2, size=40)

    def length(place, token):
        longest = min(LONGEST_MATCH, token, place + 1)
        return next((n for n in range(longest) if ids[place - n] != ids[token - 1 - n]), longest)

    expected = [[length(place, token) for token in range(place + 1)] for place in range(3, 40)]
    assert [
        list(row[: len(x)]) for row, x in zip(match_lengths(ids, slice(3, None)), expected, strict=True)
    ] == expected


def test_the_states_kept_while_writing_are_those_of_reading_the_text(base, tmp_path):
    model = tarry.load(base, device="cpu")
    texts, _ = collect(model, torch.tensor([[5, 6, 7, -1], [8, 9, 10, 11]]), RunFolder(tmp_path), 1e6, 200, 0, False)
    assert [text.ids.tolist() for text in texts[:2]] == [[5, 6, 7], [8, 9, 10, 11]]
    assert 200 <= sum(len(text.hidden) for text in texts) < 200 + model.context_limit
    for text in texts:
        expected = model(text.ids[None, :-1]).hidden[0, -len(text.hidden) :]
        torch.testing.assert_close(text.hidden.float(), expected, atol=0.05, rtol=0.01)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.7, "frequency_penalty": 0.3, "n": 3}])
def test_a_trained_head_guesses_well_and_changes_no_text(trained, cheap_drafts, kernels, options):
    model, options = tarry.load(trained[0], device="cpu"), options | {"max_new_tokens": 50}
    with tarry.use_kernels(kernels):
        drafting, plain = (tarry.stream(model, "The", speculate=x, **options) for x in (True, False))
        list(drafting), list(plain)
    assert drafting.token_ids == plain.token_ids
    assert sum(x.count("drafter") for x in drafting.drafted_by) > 0.2 * sum(map(len, plain.token_ids))
    assert trained[1].agreement > 0.4


@pytest.mark.parametrize("kernels", [True, False])
def test_the_engine_gives_the_head_what_training_did(trained, base, tmp_path, monkeypatch, kernels):
    """The saved head has int8 weights, its own head for frequent tokens, and rare rows that come and go."""
    monkeypatch.setattr(running, "RARE_ROWS", running.WINDOW)
    model = tarry.load(base, device="cpu")
    texts, _ = collect(model, None, RunFolder(trained[0].parent), 0, 0, 0, False)
    monkeypatch.setattr("tarry.model.draft_head.FREQUENT_TOKENS", 12)
    trainer = Trainer(model, texts, 0)
    trainer.dtype = torch.float32
    trainer.restore(RunFolder(trained[0].parent).stored_stage(draft_head.STAGE))
    text = max(texts, key=lambda text: len(text.hidden))
    batch = trainer._batch([text], len(model.embedding.weight))
    expected = trainer._predict(batch)[1].detach()
    head, first = trainer.finished(), len(text.ids) - len(text.hidden)
    with tarry.use_kernels(kernels):
        prepared = running.PreparedHead(model, head)
        for place in range(len(expected)):
            ids = text.ids[: first + place + 1].numpy()
            logits = prepared.logits(ids, *prepared.step([ids[-1]], [text.hidden[place].float().numpy()])[0])
            guessable = sorted({*ids.tolist(), *head.frequent_ids.tolist()})
            assert np.flatnonzero(np.isfinite(logits)).tolist() == guessable
            np.testing.assert_allclose(logits[guessable], expected[place, guessable], atol=0.15)
    assert (
        isinstance(prepared.step, running.NativeFunction)
        == isinstance(prepared._look_up, running.NativeFunction)
        == kernels
    )


def test_the_head_passes_through_tokens_that_others_drafted(trained):
    model = tarry.load(trained[0], device="cpu")
    generation = tarry.stream(model, "The", speculate=False)
    next(generation)
    drafter = running.HeadDrafter(model, model.drafter, [])
    stepwise, at_once = Draft(generation.sequences[0]), Draft(generation.sequences[0])
    drafter.catch_up(stepwise), drafter.catch_up(at_once)
    for token in b" a":
        drafter.logits([stepwise])
        stepwise.ids.append(token), at_once.ids.append(token)
    (first, second), fed = drafter.logits([stepwise, at_once])
    assert (fed, first.tolist()) == (4, second.tolist())


def test_the_head_follows_a_change_of_the_weights_that_it_borrows(trained, cheap_drafts, caplog):
    model = tarry.load(trained[0], device="cpu")
    text, before = tarry.generate(model, "The", max_new_tokens=30), model.embedding.weight.data
    model.embedding.weight.data = before.clone()
    before.fill_(torch.nan)
    generation = tarry.stream(model, "The", max_new_tokens=30)
    list(generation)
    assert (generation.texts, "drafter" in generation.drafted_by[0], caplog.text) == ([text], True, "")


def test_a_head_is_refused_where_it_does_not_fit(trained, tmp_path):
    head, model = trained[0] / "drafter", tarry.load(trained[0])
    tarry.build(tokenizer=sentencepiece_like()).save(tmp_path / "words")
    tarry.build(tokenizer=model.tokenizer, width=96, heads=2, kv_heads=2).save(tmp_path / "wide")
    for source, draft, cause in (
        (tmp_path / "words", head, "drafter has another vocabulary"),
        (tmp_path / "wide", head, "this one's is 96"),
        (head, None, "cannot run alone"),
    ):
        with pytest.raises(tarry.TarryError, match=cause):
            tarry.load(source, draft=draft)
    with pytest.raises(tarry.TarryError, match="this one's is 96"):
        tarry.load(tmp_path / "wide").drafter = model.drafter


@pytest.mark.parametrize(("name", "value"), [("width", 10**9), ("frequent_tokens", 13), ("layers", "two")])
def test_a_damaged_head_is_named_and_can_be_left_out(trained, tmp_path, name, value):
    path = shutil.copytree(trained[0], tmp_path / "copy") / "drafter/config.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"settings": stored["settings"] | {name: value}}))
    with pytest.raises(tarry.TarryError, match="leave the drafter out with --draft none"):
        tarry.load(tmp_path / "copy")
    assert tarry.load(tmp_path / "copy", draft=False).drafter is None


def test_the_default_retrofit_trains_a_head_and_keeps_it_if_it_pays(cli, base, prose, tmp_path, speed_up, cheap_drafts):
    flags = [word for name, value in SMALL.items() for word in ("--set", f"{name}={value}")]
    status, printed, _ = cli("retrofit", base, "--out", tmp_path / "run", *flags)
    assert (status, "with a draft head as its drafter" in printed, "The draft head trained" in printed) == (0, 1, 1)
    assert not list((tmp_path / "run").glob("unfinished-*"))
    model = tarry.load((tmp_path / "run").rename(run := tmp_path / "handed over"))
    generation = tarry.stream(model, "The", max_new_tokens=40)
    list(generation)
    assert (model.weights, model.drafter.weights, "drafter" in generation.drafted_by[0]) == ("low-bit", "int8", True)

    again = tarry.retrofit(run, out=tmp_path / "again")
    assert (again["has_drafter"], again["draft_training"]) == (True, None)
    speed_up[0] = 1.3
    status, printed, _ = cli("retrofit", run, "--draft-minutes", "9,5", "--data", prose, "--out", tmp_path / "new")
    assert (status, "trained for" in printed, "saved without it" in printed) == (0, True, True)
    assert tarry.load(tmp_path / "new").drafter is None
    assert tarry.load(tmp_path / "new", draft=tmp_path / "new/unused-drafter").drafter.weights == "int8"
    with pytest.raises(tarry.TarryError, match="has finished, under another draft_minutes"):
        tarry.retrofit(run, draft_minutes=20, data=prose, out=tmp_path / "new")
    with pytest.raises(tarry.TarryError, match="draft_minutes has no effect unless a drafter is trained"):
        tarry.retrofit(base, draft=base, draft_minutes=5, out=tmp_path / "other")


@pytest.fixture
def clock(monkeypatch):
    """Each reading takes a second."""
    ticks = count()
    for module in (draft_head, hidden_states):
        monkeypatch.setattr(module, "monotonic", lambda: next(ticks))
    monkeypatch.setattr(draft_head, "FEWEST_TOKENS", 10**6)
    monkeypatch.setattr(draft_head, "MOST_EPOCHS", 10**6)
    monkeypatch.setattr(hidden_states, "TOKENS_PER_FILE", 100)
    monkeypatch.setattr(draft_head, "SECONDS_BETWEEN_CHECKPOINTS", 4)


@pytest.mark.parametrize("stage", ["hidden-3", draft_head.STAGE])
def test_the_limit_on_time_holds_across_a_stop(base, tmp_path, clock, monkeypatch, stage):
    model, folder, store = tarry.load(base, device="cpu"), RunFolder(tmp_path), RunFolder.store_stage

    def stop(self, name, tensors):
        store(self, name, tensors)
        if name == stage:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(RunFolder, "store_stage", stop)
        train_draft_head(model, None, folder, 1, 0, False)
    written = {path: path.read_bytes() for path in tmp_path.glob("*hidden-*")}
    _, training = train_draft_head(model, None, folder, 1, 0, False)
    assert 1 <= training.minutes < 1.06
    assert {path: path.read_bytes() for path in written} == written
    assert (len(list(tmp_path.glob("*hidden-*"))) > len(written)) == (stage != draft_head.STAGE)


def test_resumed_training_goes_on_exactly(trained, base):
    model = tarry.load(base, device="cpu")
    texts, _ = collect(model, None, RunFolder(trained[0].parent), 0, 0, 0, False)
    whole, resumed = Trainer(model, texts, 0), Trainer(model, texts, 0)
    for _ in range(3):
        whole._step(texts[:4])
    resumed.restore({name: tensor.clone() for name, tensor in whole.state().items()})
    for trainer in (whole, resumed):
        trainer._step(texts[4:8])
    torch.testing.assert_close(resumed.state(), whole.state(), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_layer_learns_within_a_retrofits_own_modes(trained, base, dtype):
    model = tarry.load(base, device="cpu")
    texts, _ = collect(model, None, RunFolder(trained[0].parent), 0, 0, 0, False)
    trainer = Trainer(model, texts, 0)
    trainer.dtype = dtype
    first, *_, last = with_autograd(lambda: [trainer._step(texts[:8]) for _ in range(30)])()
    assert last < 0.75 * first
