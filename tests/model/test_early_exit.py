import pytest
import torch
import torch.nn.functional as F

from tarry.checkpoint.conversion import with_method
from tarry.model.core.attention import rotate
from tarry.model.core.cache import Site
from tarry.testing import Subject

pytestmark = pytest.mark.usefixtures("pytorch_path")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def states_before(model, layer, ids):
    states = []
    hook = model.blocks[layer].register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].hidden))
    logits = model(ids, budget=1).logits
    hook.remove()
    return states[0], logits


def test_budget_one_is_the_backbone():
    subject = Subject("early-exit")
    output = subject.model(subject.ids, budget=1)
    assert output.logits.equal(with_method(subject.model, "dense", {}, seed=0)(subject.ids).logits)
    assert output.cost.budget == 1


@pytest.mark.parametrize("decide_by", ["probe", "confidence"])
def test_a_leaver_takes_its_exits_prediction_and_leaves_keys_made_from_its_exit_state(decide_by):
    subject = Subject("early-exit", exits=[1], decide_by=decide_by)
    model, ids, cache = subject.model, subject.ids[:1], subject.model.new_cache()
    x, _ = states_before(model, 1, ids)
    output = subject.run(ids, cache=cache)
    left = output.trace.signal("selected")[Site(1)][0] == 0
    assert 0 < left.sum() < 31
    assert not left[0]
    predicted = model.head(model.norm(model.depth.exits["1"].translate(x)))
    assert_close(output.logits[0, left], predicted[left])
    if decide_by == "confidence":
        top = predicted.softmax(-1).amax(-1)
        assert top[left].min() > top[1:][~left[1:]].max()
    for layer in (2, 3):
        block = model.blocks[layer]
        cached_keys, cached_values = cache.row_list[0].slots[Site(layer), "keys and values"].kv.tensors
        keys, values = (linear(block.mixer_norm(x)).view(32, 2, 10) for linear in (block.mixer.key, block.mixer.value))
        assert_close(cached_keys[:32][left], rotate(block.mixer.key_norm(keys), model.rotary(torch.arange(32)))[left])
        assert_close(cached_values[:32][left], values[left])
        assert not torch.allclose(cached_values[:32][~left], values[~left], atol=0.01)


def test_the_exits_learn_the_last_layers_prediction_and_leave_it_alone():
    subject = Subject("early-exit", exits=[2])
    model = subject.model
    x, logits = states_before(model, 2, subject.ids)
    early = model.head(model.norm(model.depth.exits["2"].translate(x))).log_softmax(-1)
    loss = model(subject.ids, routing="teacher").trace.losses()["exit"]
    assert_close(loss, F.kl_div(early, logits.flatten(0, 1).softmax(-1), reduction="batchmean"))
    loss.backward()
    assert [block.ffn.up.weight.grad is not None for block in model.blocks] == [True, True, False, False]
