import json
import math

import numpy as np
import pytest
import torch
from helpers import SMALL_RUN

import tarry
from tarry.evaluation import uncertainty
from tarry.evaluation.ensemble import sample_seeds
from tarry.evaluation.windows import text_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("eve")
    tarry.train(
        "eve", data=corpus, out=out, kl_weight=1e-6, initial_sigma=0.3, **SMALL_RUN | {"steps": 60, "layers": 2}
    )
    return out


@pytest.fixture
def eve(folder):
    return tarry.load(folder, device="cpu")


def reference_metrics(p, targets):
    """Computes each metric by its definition, from probabilities [passes, tokens, vocabulary]."""
    mean, positions = p.mean(0), np.arange(len(targets))
    nll, right, confidence = -np.log(mean[positions, targets]), mean.argmax(1) == targets, mean.max(1)
    bins = [(low / 15 < confidence) & (confidence <= (low + 1) / 15) for low in range(15)]
    return {
        "cross_entropy": -np.log(p[:, positions, targets]).mean(),
        "monte_carlo_nll": nll.mean(),
        "accuracy": right.mean(),
        "ece": sum(mask.mean() * abs(right[mask].mean() - confidence[mask].mean()) for mask in bins if mask.any()),
        "cvar_nll": np.sort(nll)[-math.ceil(0.05 * len(nll)) :].mean(),
        "mutual_information": (p * np.log(p / mean)).sum(-1).mean(),
        "conditional_variance": p.var(0).sum(-1).mean(),
        "target_variance": p.var(0)[positions, targets].mean(),
        "flip_rate": (p.argmax(-1) != mean.argmax(-1)).mean(),
    }


@pytest.mark.parametrize("max_hidden_states", [100, 10_000])
def test_the_metrics_equal_their_definitions_however_the_text_is_batched(eve, corpus, monkeypatch, max_hidden_states):
    monkeypatch.setattr(uncertainty, "MAX_HIDDEN_STATES", max_hidden_states)
    rows = torch.stack(list(text_rows(eve, corpus, max_tokens=640)))
    with torch.no_grad():
        logits = torch.stack([eve(rows[:, :-1], seed=seed).logits.flatten(0, 1) for seed in sample_seeds(7, 5)])
    expected = reference_metrics(logits.double().softmax(-1).numpy(), rows[:, 1:].flatten().numpy())
    metrics = tarry.evaluate(eve, corpus, max_tokens=640, samples=5, seed=7).uncertainty
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert min(expected.values()) > 0


def test_two_passes_that_contradict_each_other_have_a_closed_form():
    passes = torch.tensor([[[0.0, -200.0]], [[-200.0, 0.0]]])
    metrics = {name: float(value) for name, value in uncertainty.metrics_from_logits(passes, torch.tensor([0])).items()}
    assert [metrics[name] for name in ("mutual_information", "monte_carlo_nll")] == pytest.approx([math.log(2)] * 2)
    assert (metrics["cross_entropy"], metrics["conditional_variance"], metrics["flip_rate"]) == (100, 0.5, 0.5)


def test_a_deterministic_model_and_a_single_pass_show_no_disagreement(trained, eve, corpus):
    for model, samples in ((trained, 3), (eve, 1)):
        result = tarry.evaluate(model, corpus, max_tokens=300, samples=samples)
        metrics = result.uncertainty
        assert metrics["mutual_information"] == metrics["conditional_variance"] == metrics["flip_rate"] == 0
        assert [metrics["cross_entropy"], metrics["monte_carlo_nll"]] == pytest.approx([result.loss] * 2, rel=1e-5)
        assert (result.latents is None) == (model is trained)


def test_a_block_whose_latents_go_unread_is_not_useful(eve, corpus):
    eve.blocks[1].ffn.output.weight.data.zero_()
    eve.blocks[1].ffn.mean.weight.data.zero_()
    eve.blocks[1].ffn.mean.bias.data.fill_(0.3)
    eve.blocks[1].ffn.log_sigma.requires_grad_(False).weight.zero_()
    eve.blocks[1].ffn.log_sigma.bias.zero_()
    # Attention alone solves this text, so the first block's latents are scaled up and the head is trained on them.
    eve.blocks[0].ffn.output.weight.data.normal_(std=30, generator=torch.Generator().manual_seed(0))
    rows = torch.tensor(list(corpus.read_bytes()[:4096])).view(-1, 32)
    hidden, optimizer = eve(rows[:, :-1]).hidden.detach(), torch.optim.Adam(eve.head.parameters(), 0.05)
    for _ in range(60):
        torch.nn.functional.cross_entropy(eve.head(hidden).mT, rows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    latents = tarry.evaluate(eve, corpus, max_tokens=2000, samples=2).latents
    first, second = latents["layers"]
    expected = {"kl": 0.5 * (0.09 + 0.09 - 1) - math.log(0.3), "mu_squared": 0.09, "mu_variance": 0, "sigma": 0.3}
    assert {name: second[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert (second["ablation_cost"], second["active_fraction"], second["above_band"]) == pytest.approx(
        (0, 1, 0), abs=1e-6
    )
    assert first["ablation_cost"] > 0.01
    assert (latents["useful_depth"], latents["warnings"]) == (1, [])


def test_the_command_warns_of_latents_out_of_control(eve, corpus, cli, tmp_path):
    eve.blocks[1].ffn.mean.bias.data.fill_(24)
    eve.save(tmp_path)
    status, output, error = cli("eval", tmp_path, "--data", corpus, "--max-tokens", 300, "--samples", 2)
    assert status == 0
    assert "the latents of layer 1 are out of control" in error
    assert "layer 0" not in error
    assert all(name in output for name in ("Monte-Carlo NLL", "ECE", "CVaR-NLL", "flip rate", "useful depth"))


@pytest.mark.parametrize(
    ("options", "cause"), [({"samples": 0}, "samples cannot be 0"), ({"samples": 2, "routing": "teacher"}, "causally")]
)
def test_samples_that_make_no_sense_are_refused(eve, corpus, options, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.evaluate(eve, corpus, **options)


def test_generation_reports_what_whole_passes_over_its_text_give(eve):
    prompts = ["The cat sees", "A"]
    generation = tarry.stream(eve, prompts, samples=3, seed=4, temperature=0, max_new_tokens=10, stop="ea")
    list(generation)
    for prompt, new_ids, reported in zip(prompts, generation.token_ids, generation.uncertainty, strict=True):
        ids = torch.tensor([eve.tokenizer.encode(prompt) + new_ids[:-1]])
        with torch.no_grad():
            passes = [eve(ids, seed=seed).logits[0, -len(new_ids) :] for seed in sample_seeds(4, 3)]
        expected = uncertainty.metrics_from_logits(passes, torch.tensor(new_ids))
        assert expected["accuracy"].all()
        for name in ("entropy", "mutual_information", "conditional_variance", "flip_rate"):
            assert [getattr(token, name) for token in reported] == pytest.approx(expected[name].tolist(), abs=1e-4)


def test_the_generate_command_gives_each_tokens_uncertainty(folder, cli):
    command = ["generate", folder, "The", "--max-new-tokens", 5]
    plain, one = (json.loads(cli(*command, *more, "--json")[1])["continuations"][0] for more in ([], ["--samples", 1]))
    assert [token["mutual_information"] for token in one.pop("uncertainty")] == [0] * 5
    assert one == plain
    assert "mutual information" in cli(*command, "--samples", 4)[1]
