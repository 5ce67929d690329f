import pytest
import torch

import tarry
from tarry.spec.objectives import next_token_loss
from tarry.training.muon import Muon
from tarry.training.optimizer import Optimizer, rate_factor
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients


def test_muon_matches_pytorchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((24, 8), (8, 24), (24, 8))]
    weights, references = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    optimizers = Muon([{"params": weights, "lr": 0.1, "weight_decay": 0.1}]), torch.optim.Muon(references, 0.1, 0.1)
    for _ in range(3):
        for weight, reference in zip(weights, references, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(weights, references, atol=5e-3, rtol=0)  # PyTorch's iterates in bfloat16.


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("trapezoid", [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 1, 0.962, 0.854, 0.691, 0.5])],
)
def test_the_schedules(schedule, factors):
    settings = StepSettings(steps=10, warmup=0.2, schedule=schedule)
    assert [rate_factor(step, settings) for step in range(len(factors))] == pytest.approx(factors, abs=1e-3)


def test_each_group_moves_at_its_own_rate_and_the_gates_scalars_do_not_decay():
    model = tarry.build("sdt", vocab_size=9, predictor_learning_rate=2e-3, router_learning_rate=3e-3)
    settings = StepSettings(optimizer="adamw", learning_rate=1e-4, warmup=0, weight_decay=0.5)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    Optimizer(model, settings, pretrained=False).step(0)
    rates = {"blocks.0.ffn.up.weight": 1e-4, "prior.up.weight": 2e-3, "hidden.bias": 3e-3, "gate.raw_offset": 1e-2}
    for ending, rate in rates.items():
        name = next(name for name in before if name.endswith(ending))
        assert (before[name] - model.get_parameter(name)).mean().item() == pytest.approx(rate, rel=0.01)


def test_the_causal_router_never_changes_the_language_model_even_through_clipping():
    rows, settings, heads = torch.arange(66).view(2, 33) % 9, StepSettings(clip=0.1), []
    for weight in (0.01, 1e4):
        model = tarry.build("sdt", vocab_size=9, causal_loss=weight)
        accumulate_gradients(model, rows, next_token_loss, settings)
        Optimizer(model, settings, pretrained=False).clip()
        heads.append(model.head.weight.grad)
    assert heads[0].equal(heads[1])
    assert 0 < heads[0].norm() <= 0.1


@pytest.mark.parametrize(("saved", "resumed"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_run_resumes_with_its_weights_in_another_dtype(saved, resumed):
    settings = StepSettings(learning_rate=1e-6)
    before, after = (tarry.build(vocab_size=9, seed=seed).to(dtype) for seed, dtype in ((1, saved), (2, resumed)))
    first, second = (Optimizer(model, settings, pretrained=True) for model in (before, after))
    after.load_state_dict(before.state_dict())
    second.restore(first.state().items())
    second.step(0)
    torch.testing.assert_close(after.head.weight.float(), before.head.weight.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("has_bfloat16", "width", "precision", "expected"),
    [(True, 256, "auto", True), (True, 128, "auto", False), (False, 256, "auto", False), (True, 256, "float32", False)],
)
def test_a_cpu_trains_in_bfloat16_only_where_it_is_native_and_pays(
    monkeypatch, has_bfloat16, width, precision, expected
):
    monkeypatch.setattr("tarry.training.optimizer.cpu_has_bfloat16", lambda: has_bfloat16)
    model, types = tarry.build(width=width, layers=1, vocab_size=9), []
    model.blocks[0].ffn.up.register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    accumulate_gradients(model, torch.ones(1, 4, dtype=torch.long), next_token_loss, StepSettings(precision=precision))
    assert types == [torch.bfloat16 if expected else torch.float32]
