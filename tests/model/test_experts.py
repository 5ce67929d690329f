import pytest
import torch

import tarry
from tarry.formats.int8.matrix import Int8Matrix
from tarry.model.core.layers import Linear, convert_matrices
from tarry.model.feedforward import experts
from tarry.testing import Subject
from tarry.training.lora import lora_adapters


def gradients(model, ids):
    model.zero_grad()
    model(ids).logits.square().mean().backward()
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in trained}


def assert_grouped_as_looped(model, ids, monkeypatch):
    called, forward = [], Linear.forward
    with monkeypatch.context() as patch:
        patch.setattr(Linear, "forward", lambda self, x: (called.append(self), forward(self, x))[1])
        grouped = gradients(model, ids)
    assert not set(called) & set(model.blocks[0].ffn.experts.modules())
    monkeypatch.setattr(experts, "_can_group", lambda _: False)
    torch.testing.assert_close(grouped, gradients(model, ids), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("method", ["moe", "gated-moe"])
def test_training_calls_no_expert_alone_and_gets_the_same_gradients(method, monkeypatch):
    subject = Subject(method, expert_width=24, ffn_bias=True)
    assert_grouped_as_looped(subject.model.train(), subject.ids[:, :3], monkeypatch)


def test_the_same_holds_with_lora_on_int8(monkeypatch):
    subject = Subject("gated-moe", expert_width=24)
    convert_matrices(model := subject.model.requires_grad_(False), Int8Matrix)
    with lora_adapters(model, 3, 6, None, 0) as adapters:
        for adapter in adapters.values():
            adapter.up.data.normal_(std=0.1)
        assert_grouped_as_looped(model, subject.ids, monkeypatch)


@torch.no_grad()
def test_an_expert_that_is_not_chosen_is_not_read():
    subject, chosen = Subject("gated-moe"), set()

    def tap(site, layout, tensors):
        chosen.update((site.layer, nth) for _, nth in tensors.get("expert_gates", torch.zeros(0, 0)).nonzero().tolist())
        return {}

    expected = subject.model(ids := subject.ids[:1, :1], tap=tap).logits
    for block in subject.model.blocks:
        for nth, expert in enumerate(block.ffn.experts):
            expert.up.weight.add_(0 if (block.layer, nth) in chosen else torch.nan)
    for native in (True, False):
        torch.testing.assert_close(subject.run_on(native, ids).logits, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_one_price_gives_the_experts_to_the_layer_where_they_are_worth_more():
    subject = Subject("adaptive-experts", active_experts=4)
    subject.model.depth.log_worth[1] = 30
    tarry.calibrate(subject.model, subject.random_ids(8, 32))
    output = subject.run(subject.ids)
    rates = {x.site: float(x.values.float().mean()) for x in output.trace.signals if x.name == "selected"}
    assert [rate for site, rate in rates.items() if site.layer == 1] == [1, 1, 1]
    assert rates[0, 0, "expert 2"] > rates[0, 0, "expert 4"] < 0.3
    assert output.cost.budget == pytest.approx(subject.budget, abs=0.02)
