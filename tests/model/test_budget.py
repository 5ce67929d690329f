import math

import pytest
import torch

import tarry
from tarry.testing import Subject

ROUTED = [method for method in tarry.methods() if tarry.build(method, vocab_size=9).budget_range[0] < 1]


@pytest.mark.parametrize("method", ROUTED)
@torch.no_grad()
@pytest.mark.slow
def test_the_realised_budget_follows_the_request_on_unseen_text(method):
    subject = Subject(method)
    model, unseen = subject.model, subject.random_ids(96, 64)
    tarry.calibrate(model, subject.random_ids(96, 64))
    for budget in torch.linspace(model.budget_range[0], 0.999, 9, dtype=torch.float64).tolist():
        assert model(unseen, budget=budget).cost.budget == pytest.approx(budget, abs=0.02)
    full = model(unseen, budget=1).cost
    assert full.block_macs == full.full_macs


@pytest.mark.parametrize("budget", [0.3, 1.01, 0, -1, math.nan, math.inf, "0.8"])
def test_an_impossible_budget_is_refused_naming_the_range(budget):
    subject = Subject("sdt")
    with pytest.raises(tarry.TarryError, match=r"reaches 0\.527 to 1"):
        subject.model(subject.ids, budget=budget)
    assert subject.model(subject.ids, budget=0.527).cost.budget < 0.54


def test_a_fixed_depth_reaches_only_one():
    subject = Subject("dense")
    with pytest.raises(tarry.TarryError, match="reaches only 1"):
        subject.model(subject.ids, budget=0.9)


def test_a_budget_needs_calibration_and_training_outdates_it():
    model, ids = tarry.build("mod", vocab_size=9, capacity=0.25).eval(), torch.arange(64).view(2, 32) % 9
    assert model.default_budget is None
    tarry.calibrate(model, ids)
    assert model.default_budget == pytest.approx(model.budget_range[0] + 0.25 / 2)
    model.after_step(1, 2)
    with pytest.raises(tarry.TarryError, match="calibrate"):
        model(ids, budget=0.8)


@torch.no_grad()
def test_one_recording_serves_the_own_rule_and_every_budget():
    subject = Subject("stt-dynamic")
    ids = subject.ids[:1]
    for budget in (None, 0.6, 0.9, None):
        native = subject.model(ids, budget=budget)
        with tarry.use_kernels(False):
            assert (native.path, native.cost) == ("native", subject.model(ids, budget=budget).cost)


def test_calibration_ignores_padding():
    subject = Subject("stt")
    tarry.calibrate(subject.model, subject.ids[:, 10:])
    unpadded = subject.model.depth.thresholds.table.clone()
    tarry.calibrate(subject.model, subject.ids, (torch.arange(32) >= 10).expand(3, -1))
    torch.testing.assert_close(subject.model.depth.thresholds.table, unpadded)


def test_dynamic_capacity_keeps_the_differences_between_layers():
    subject = Subject("stt-dynamic")
    with torch.no_grad():
        subject.model.depth.routes["3"].causal_router.output.bias[0] += 100
    tarry.calibrate(subject.model, subject.ids)
    rates = [float(grid.mean()) for grid in subject.run(subject.ids).trace.signal("selected").values()]
    assert rates[0] < 0.05 < 0.9 < rates[1]
