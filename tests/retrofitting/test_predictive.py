import pytest
import torch
import torch.nn.functional as F

import tarry
from tarry.model.core.cache import Site
from tarry.retrofitting import predictive
from tarry.retrofitting.distillation import mean_kl
from tarry.retrofitting.regression import Ridge
from tarry.retrofitting.sensitivity import Sensitivity, measure_sensitivities
from tarry.testing import Subject


@pytest.fixture
def ids(prose):
    return torch.tensor(list(prose.read_bytes())).unfold(0, 64, 640)


@torch.no_grad()
def kl_from_base(base, model, ids, budget):
    """KL(base || model)."""
    base = tarry.load(base, device="cpu")
    states = [m(ids, budget=b).hidden.flatten(0, 1) for m, b in ((base, 1), (model, budget))]
    return float(mean_kl(base.head, states[0], model.head, states[1]))


@pytest.mark.parametrize("keys", ["write", "drop"])
@torch.no_grad()
def test_one_checkpoint_serves_every_budget_and_is_the_base_at_one(retrofit, base, ids, keys):
    model, result = retrofit(keys=keys)
    dense = tarry.load(base, device="cpu")(ids)
    for budget in (1, None):
        assert model(ids, budget=budget).logits.equal(dense.logits)
        assert model(ids, budget=budget).cost == dense.cost
    for budget in (0.9, 0.7, 0.5):
        cost = model(ids, budget=budget).cost
        assert cost.budget == pytest.approx(budget, abs=0.03)
        assert cost.kv_bytes == dense.cost.kv_bytes if keys == "write" else cost.kv_bytes < budget * dense.cost.kv_bytes
    assert [row["budget_requested"] for row in result["budgets"]] == [None, 1, 0.9, 0.8, 0.7, 0.6, 0.5]
    assert 0 < kl_from_base(base, model, ids, 0.8) < kl_from_base(base, model, ids, 0.5)


@pytest.mark.slow
def test_the_probe_beats_random_routing_which_beats_removing_a_layer(retrofit, base, ids):
    probe_kl, random_kl = (
        kl_from_base(base, retrofit(method, method)[0], ids, 0.75) for method in ("predictive", "random")
    )
    assert 1.5 * probe_kl < random_kl < kl_from_base(base, retrofit("prune", budget=0.75)[0], ids, 1)


@pytest.mark.slow
def test_distillation_brings_the_model_nearer_and_leaves_the_base_alone(retrofit, base, ids):
    fitted, distilled = (retrofit(name=str(steps), steps=steps, keys="drop")[0] for steps in (0, 100))
    assert kl_from_base(base, distilled, ids, 0.6) < 0.9 * kl_from_base(base, fitted, ids, 0.6)
    assert distilled(ids).logits.equal(tarry.load(base, device="cpu")(ids).logits)
    assert distilled(ids, budget=0.7).cost.budget == pytest.approx(0.7, abs=0.02)


def test_the_first_token_of_a_row_always_runs():
    subject = Subject("predictive")
    mask = torch.arange(32) >= torch.tensor([[0], [5], [9]])
    output = subject.model(subject.ids, mask, budget=subject.model.budget_range[0])
    for selected in output.trace.signal("selected").values():
        assert selected.nan_to_num().nonzero().tolist() == [[0, 0], [1, 5], [2, 9]]


@torch.no_grad()
def test_a_skipped_token_takes_the_prediction():
    subject = Subject("predictive", layers=1, keys="drop")
    model, x = subject.model, subject.model.embedding(subject.ids)
    output = subject.run(subject.ids)
    skipped = output.trace.signal("selected")[Site(0, step="block")] == 0
    torch.testing.assert_close(
        output.hidden[skipped], model.norm(x + model.depth.skippable_steps()[0].stand_in(x))[skipped]
    )


def test_sensitivity_predicts_the_divergence_that_a_small_error_causes():
    subject = Subject("predictive")
    model, rows = subject.model.requires_grad_(False), subject.random_ids(200, 32)
    measured = measure_sensitivities(model, model.depth.skippable_steps(), rows, 0, lambda *_: None)
    clean = model(rows).hidden.flatten(0, 1)
    for layer in (0, 3):
        errors = 0.02 * torch.randn(rows.numel(), 40, generator=subject.random)
        with model.blocks[layer].ffn.register_forward_hook(lambda module, inputs, update, e=errors: update + e):
            actual = mean_kl(model.head, clean, model.head, model(rows).hidden.flatten(0, 1))
        sensitivity = Sensitivity.of_step(measured, 2 * layer + 1, model.device)
        predicted = sensitivity.kl_increase(errors, torch.ones(len(errors), dtype=torch.bool)).mean()
        assert float(predicted) == pytest.approx(float(actual), rel=0.15)


def test_ridge_solves_its_weighted_problem():
    random = torch.Generator().manual_seed(0)
    x, y, weights = (torch.rand(shape, generator=random) for shape in ((50, 3), (50, 2), (50,)))
    weight, bias = (part.requires_grad_() for part in Ridge(x, weights).solve(y))
    shares = weights / weights.sum()
    variances = shares @ (x - shares @ x).square()
    (shares @ (F.linear(x, weight, bias) - y).square().sum(1) + 0.05 * (variances * weight.square()).sum()).backward()
    assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 1e-5


def test_the_probe_predicts_the_mean_and_not_the_geometric_mean():
    group = (torch.arange(4000) % 2).float()[:, None]
    uneven = torch.where(torch.arange(4000) % 4 == 1, 1.9, 0.1)  # in the odd group: mean 1, geometric mean 0.44
    _, _, predicted = predictive._fit_log_mean(Ridge(group), group, torch.where(group[:, 0] > 0, uneven, 0.7))
    assert predicted[:2].exp().tolist() == pytest.approx([0.7, 1.0], rel=0.05)


@pytest.mark.parametrize("other", ["eve", "moe"])
def test_the_probes_pass_adds_none_of_a_blocks_own_losses(other):
    subject = Subject(f"predictive+{other}")
    trace = subject.model(subject.ids, routing="teacher").trace
    terms = [loss.values for loss in trace.aux_losses] + [loss.sums for loss in trace.pooled_losses]
    assert len(terms) > 2 * 8  # Each of the eight steps has two of its own.
    assert all(term.requires_grad for term in terms)
    assert all(measure.tokens < subject.ids.numel() for measure in trace.measures)


def test_further_training_needs_a_new_calibration_and_keeps_the_default_budget():
    subject = Subject("predictive")
    model = subject.model
    model.default_budget = 0.8
    model.after_step(1, 2)
    assert (model.is_calibrated, model.default_budget) == (False, 1)
    tarry.calibrate(model, subject.ids)
    assert model.default_budget == 0.8
