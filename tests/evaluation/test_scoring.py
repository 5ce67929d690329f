import math

import pytest
import torch
import torch.nn.functional as F
from helpers import sentencepiece_like

import tarry
from tarry.evaluation.routing_stats import RoutingStats
from tarry.model.core.cache import Site
from tarry.model.core.trace import Signal, Trace


@torch.no_grad()
def test_the_figures_follow_their_definitions(trained, corpus):
    windows = torch.tensor(list(corpus.read_bytes()[:150])).split(64)
    outputs = [trained(window[None, :-1], budget=0.8) for window in windows]
    nats = sum(F.cross_entropy(out.logits[0], w[1:], reduction="sum") for out, w in zip(outputs, windows, strict=True))
    cost = sum((output.cost for output in outputs[1:]), outputs[0].cost)

    result = tarry.evaluate(trained, corpus, budget=0.8, max_tokens=150)
    assert (result.tokens, result.budget_requested, result.routing, result.bos) == (147, 0.8, "causal", False)
    assert result.loss == pytest.approx(nats.item() / 147, rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(result.loss))
    assert result.bits_per_byte == pytest.approx(result.loss / math.log(2))
    assert (result.budget_realised, result.kv_bytes_per_token) == (cost.budget, cost.kv_bytes / 147)
    assert result.flops_per_token == cost.flops / 147


@torch.no_grad()
def test_the_divergence_from_a_base_follows_its_definition(trained, corpus, monkeypatch):
    monkeypatch.setattr("tarry.model.core.losses.LOGITS_AT_ONCE", 20_000)  # The worst come from several chunks.
    rows = torch.tensor(list(corpus.read_bytes()[:192])).view(3, 64)
    ours, base = (trained(rows[:, :-1], budget=budget).logits.log_softmax(-1) for budget in (0.7, 1))
    divergences = (base.exp() * (base - ours)).sum(-1)

    result = tarry.evaluate(trained, corpus, budget=0.7, max_tokens=192, against=trained).against
    assert result["kl_divergence"] == pytest.approx(divergences.mean().item(), rel=1e-4)
    assert result["same_top_token"] == pytest.approx((ours.argmax(-1) == base.argmax(-1)).float().mean().item())
    assert result["base_perplexity"] == pytest.approx(
        tarry.evaluate(trained, corpus, budget=1, max_tokens=192).perplexity
    )
    worst = divergences.flatten().topk(10)
    assert [token["kl_divergence"] for token in result["worst_tokens"]] == pytest.approx(
        worst.values.tolist(), rel=1e-3
    )
    for token, index in zip(result["worst_tokens"], worst.indices.tolist(), strict=True):
        row, column = divmod(index, 63)
        ids = (
            rows[row, : column + 1][-8:],
            rows[row, column + 1],
            base[row, column].argmax(),
            ours[row, column].argmax(),
        )
        texts = [bytes(each.flatten().tolist()).decode(errors="backslashreplace") for each in ids]
        assert [token[key] for key in ("before", "token", "base_top_token", "top_token")] == texts


def test_a_base_that_cannot_be_compared_is_refused(trained, run, corpus):
    other_vocabulary, shorter = tarry.build(vocab_size=300), tarry.build(vocab_size=257, context=16)
    other_vocabulary.tokenizer = shorter.tokenizer = trained.tokenizer
    for base, options, message in [
        (other_vocabulary, {}, "different vocabularies"),
        (shorter, {}, "the base takes only 16 tokens"),
        (run, {}, "must be a model"),
        (trained, {"routing": "teacher"}, "leave out --teacher"),
    ]:
        with pytest.raises(tarry.TarryError, match=message):
            tarry.evaluate(trained, corpus, against=base, **options)


def test_a_tokenizer_that_wants_bos_gets_it_in_every_window(tmp_path):
    model = tarry.build(tokenizer=sentencepiece_like())
    torch.nn.init.zeros_(model.head.weight)
    (tmp_path / "a.txt").write_text("the the the é", "utf-8")  # ▁the three times, ▁, and two bytes
    result = tarry.evaluate(model, tmp_path / "a.txt", context=3)
    assert (result.tokens, result.bos) == (6, True)
    assert result.bits_per_byte == pytest.approx(6 * math.log2(268) / len(" the the the é".encode()))


def test_scoring_is_causal_even_in_training_mode_and_top_k_routing_is_labelled(trained, corpus):
    causal = tarry.evaluate(trained, corpus, max_tokens=640)
    assert tarry.evaluate(trained.train(), corpus, max_tokens=640) == causal
    top_k = tarry.evaluate(trained, corpus, max_tokens=640, routing="teacher")
    assert (top_k.routing, top_k.budget_requested) == ("teacher", None)
    assert top_k.layers[0]["rate"] == pytest.approx(31 / 63)


@pytest.mark.parametrize(("foreseen", "precision", "recall"), [([0, 0, 0, 0], None, 0), ([1, 1, 0, 0], 0.5, 1)])
def test_a_router_that_always_skips_does_not_look_good(foreseen, precision, recall):
    trace, stats = Trace((1, 4)), RoutingStats()
    for name, values in (("selected", [1, 0, 0, 0]), ("foreseen", foreseen)):
        trace.signals.append(Signal(Site(1), name, torch.arange(4), torch.tensor(values)))
    stats.add(trace)
    expected = {"layer": 1, "rate": 0.25, "precision": precision, "recall": recall, "causal_rate": sum(foreseen) / 4}
    assert stats.by_layer() == [expected]
