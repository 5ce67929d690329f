"""The identities that tie the looped methods to each other and to a plain decoder."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import cached_tokens

import tarry
from tarry.checkpoint.conversion import with_method
from tarry.model.core.attention import rotate
from tarry.model.core.context import Policy
from tarry.model.core.slots import KVSlot
from tarry.testing import Subject
from tarry.testing.subject import SHAPE

pytestmark = pytest.mark.usefixtures("pytorch_path")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def as_method(model, method, **settings):
    """On the same weights, the loop's own included."""
    other = with_method(model, method, settings, seed=0).eval()
    other.depth.load_state_dict(model.depth.state_dict(), strict=False)
    return other


@pytest.mark.parametrize("method", ["universal", "cotformer", "pause"])
def test_one_repeat_is_a_plain_decoder(method):
    subject = Subject(method, repeats=1)
    assert_close(subject.logits(subject.ids), as_method(subject.model, "dense")(subject.ids).logits)


def test_universal_is_a_deep_decoder_with_copied_weights_whose_gradients_add_up():
    subject = Subject("universal", repeats=3, layers_before=1, layers_after=1)
    looped, copies = subject.model, [0, 1, 2, 1, 2, 1, 2, 3]
    deep = tarry.build("dense", **SHAPE | {"layers": len(copies)})
    deep.load_state_dict(looped.state_dict(), strict=False)
    for block, layer in zip(deep.blocks, copies, strict=True):
        block.load_state_dict(looped.blocks[layer].state_dict())
    outputs = looped(subject.ids), deep(subject.ids)
    assert_close(*(output.logits for output in outputs))
    assert outputs[0].cost == outputs[1].cost
    for output in outputs:
        output.logits.square().mean().backward()
    assert_close(looped.blocks[1].ffn.up.weight.grad, sum(deep.blocks[at].ffn.up.weight.grad for at in (1, 3, 5)))


def written_out(model, ids, sees):
    """One row, with the attention of (pass, position) to (earlier pass, position) spelt out."""
    loop, time = model.depth.settings, len(ids)
    rotation, causal = model.rotary(torch.arange(time)), torch.ones(time, time).tril() > 0
    stored = {}

    def layer(index, x, repeat=0):
        block, mixer, normed = model.blocks[index], model.blocks[index].mixer, model.blocks[index].mixer_norm(x)
        q, k, v = (linear(normed).view(time, -1, 10) for linear in (mixer.query, mixer.key, mixer.value))
        stored[index, repeat] = rotate(mixer.key_norm(k), rotation), v
        seen = [stored[index, earlier] for earlier in range(repeat + 1) if sees(repeat, earlier)]
        keys, values = (torch.cat(by_pass).repeat_interleave(2, dim=1) for by_pass in zip(*seen, strict=True))
        scores = torch.einsum("qhd,khd->hqk", rotate(mixer.query_norm(q), rotation), keys) / math.sqrt(10)
        weights = scores.where(causal.repeat(1, len(seen)), -math.inf).softmax(-1)
        x = x + mixer.output(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return x + block.ffn.output(block.ffn.neurons(block.ffn_norm(x)))

    x = model.embedding(ids)
    for index in range(loop.layers_before):
        x = layer(index, x)
    for repeat in range(loop.repeats):
        if loop.depth_embedding == "linear":
            x = x + (loop.repeats - 1 - repeat) * model.depth.depth_vectors[0]
        for index in range(loop.layers_before, 4 - loop.layers_after):
            x = layer(index, x, repeat)
        if loop.pass_norm:
            x = F.layer_norm(x, (40,), model.depth.norm.weight, eps=1e-6)
    for index in range(4 - loop.layers_after, 4):
        x = layer(index, x)
    return model.head(model.norm(x))


@pytest.mark.parametrize("method", ["universal", "cotformer", "ln-cotformer"])
def test_a_loop_and_its_gradient_equal_the_equations(method):
    subject = Subject(method)
    model, ids = subject.model, subject.ids[0]
    logits = model(ids[None]).logits[0]
    expected = written_out(model, ids, lambda repeat, earlier: earlier == repeat or method != "universal")
    assert_close(logits, expected)
    assert_close(
        *(torch.autograd.grad(x.square().mean(), model.blocks[2].mixer.key.weight) for x in (logits, expected))
    )


def test_costs_grow_with_the_repeats_as_the_papers_say():
    ids = torch.zeros(1, 16, dtype=torch.long)
    plain, *looped = (
        tarry.build(method, vocab_size=9).eval()(ids).cost for method in ("dense", "universal", "cotformer", "pause")
    )
    assert {(cost.block_macs / plain.block_macs, cost.kv_bytes / plain.kv_bytes, cost.budget) for cost in looped} == {
        (3, 3, 1)
    }
    assert [cost.attention_macs / plain.attention_macs for cost in looped] == [3, 6, 48 * 49 / (16 * 17)]


def test_pauses_are_a_plain_decoder_on_a_longer_text_read_at_each_last_pause():
    subject = Subject("pause")
    plain, pause = as_method(subject.model, "dense"), 60
    ids = subject.ids.clamp(max=pause - 1)
    plain.embedding.weight.data[pause] = subject.model.depth.pause
    padded = torch.stack([ids, *[torch.full_like(ids, pause)] * 2], dim=-1).flatten(1)
    assert_close(subject.logits(ids), plain(padded).logits[:, 2::3])


@pytest.fixture
def adaptive():
    return Subject("adaptive-cotformer", repeats=4)


def test_scores_of_one_give_ln_cotformer_and_scores_of_zero_its_first_pass(adaptive):
    def with_logits(value):
        for router in adaptive.model.depth.routers:
            router.forward = lambda x: x[:, :1] * 0 + value
        return adaptive.model(adaptive.ids, budget=1).logits

    assert_close(with_logits(50), as_method(adaptive.model, "ln-cotformer", repeats=4)(adaptive.ids).logits)
    prefix = as_method(adaptive.model, "adaptive-cotformer", decide_by="prefix")
    assert_close(with_logits(-50), prefix(adaptive.ids, budget=prefix.budget_range[0]).logits)


def test_a_stopped_token_never_returns_costs_nothing_and_leaves_no_keys(adaptive):
    cache = adaptive.model.new_cache()
    output = adaptive.run(adaptive.ids, cache=cache)
    decisions = list(output.trace.signal("selected").values())
    passes = [torch.ones_like(decisions[0]), *(mask.nan_to_num() for mask in decisions)]
    assert all(decision.isnan().equal(before == 0) for decision, before in zip(decisions, passes, strict=False))
    lengths = {site.repeat: counts for site, counts in cached_tokens(cache).items() if site.layer == 2}
    assert [lengths[repeat] for repeat in range(4)] == [mask.sum(1).tolist() for mask in passes]
    assert all(isinstance(slot, KVSlot) for _, slot in cache.named_slots())
    assert output.cost.block_macs == adaptive.model.blocks[0].macs * (3 * adaptive.ids.numel() + int(sum(passes).sum()))


def test_a_prefix_makes_the_same_passes_for_all_and_needs_no_calibration(adaptive, tmp_path):
    adaptive.model.after_step(1, 2)
    adaptive.model.save(tmp_path)
    prefix = tarry.load(tmp_path, device="cpu", settings={"decide_by": "prefix"})
    realised = [prefix(adaptive.ids, budget=budget).cost.budget for budget in (0.6, 5 / 7, 0.85, 6 / 7, 1)]
    assert realised == pytest.approx([4 / 7, 5 / 7, 5 / 7, 6 / 7, 1], abs=0.002)
    assert_close(prefix(adaptive.ids).logits, adaptive.model(adaptive.ids, budget=1).logits)


def test_training_draws_falling_capacities_and_agrees_with_a_threshold_that_picks_the_same(adaptive):
    model, ids, counts = adaptive.model, adaptive.ids[:1], set()
    for step in range(12):
        model.after_step(step, 20)
        top_k = model(ids, routing="teacher")
        chosen, scores = (list(top_k.trace.signal(name).values()) for name in ("selected", "score"))
        counts.add(sizes := tuple(int(x.nansum()) for x in chosen))
        assert list(sizes) == sorted(sizes, reverse=True)
        cuts = torch.stack([score[x == 1].min() for score, x in zip(scores, chosen, strict=True)])
        assert_close(model.run_pytorch(ids, None, Policy.from_thresholds(cuts - 1e-5))[0], top_k.hidden[0])
    assert len(counts) == 12


@pytest.mark.parametrize("method", ["adaptive-cotformer", "sut", "early-exit"])
@pytest.mark.slow
def test_one_threshold_realises_each_budget(method):
    subject = Subject(method)
    model, ids = subject.model, subject.random_ids(8, 200)
    tarry.calibrate(model, subject.random_ids(16, 200))
    for budget in torch.linspace(model.budget_range[0], 1, 7)[1:-1].tolist():
        assert len(model.depth.policy(budget).values[0, :, 0].unique()) == 1
        for hold in (False, True):
            assert model(ids, budget=budget, hold=hold).cost.budget == pytest.approx(budget, abs=0.02)


@pytest.mark.parametrize("method", ["universal", "sut"])
def test_a_loop_can_run_longer_than_it_was_trained(tmp_path, method):
    subject = Subject(method, repeats=3)
    subject.model.save(tmp_path)
    longer = tarry.load(tmp_path, settings={"repeats": 6})
    assert longer(subject.ids, budget=1).cost.block_macs == 2 * subject.model(subject.ids, budget=1).cost.block_macs
    assert longer.is_calibrated == (method == "universal")
    with pytest.raises(tarry.TarryError, match="a change of ffn_width"):
        tarry.load(tmp_path, settings={"ffn_width": 7})


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("ln-cotformer", {"layers": 3}, "leaves none to repeat"),
        ("adaptive-cotformer", {"repeats": 1}, "repeats cannot be 1"),
        ("sut", {"layers": 1}, "at least 2"),
        ("sut+cotformer", {}, "both set the depth"),
        ("moe", {"active_experts": 9}, "exceeds experts"),
        ("early-exit", {"exits": [4]}, "spares none"),
    ],
)
def test_what_cannot_work_is_refused(method, settings, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.build(method, vocab_size=9, **settings)
