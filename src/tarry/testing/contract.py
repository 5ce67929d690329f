"""The clauses. Each takes a fresh Subject, and raises AssertionError."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from tarry.checkpoint.loading import load
from tarry.model.core.attention import KVSlot
from tarry.model.core.dispatch import use_kernels
from tarry.model.core.trace import Cost
from tarry.testing.reference import MaskedDense
from tarry.testing.subject import ROWS, TIME, Subject
from tarry.training.data import next_token_loss
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

Clause = Callable[[Subject], None]
CHECKS: dict[str, Clause] = {}
SPLITS = [[0, cut, TIME] for cut in range(1, TIME)] + [list(range(TIME + 1)), [0, 3, 4, 11, 12, 13, 30, TIME]]

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4, equal_nan=False)


def clause(function: Clause) -> Clause:
    CHECKS[function.__name__] = function
    return function


@clause
def causality(subject: Subject) -> None:
    """A changed suffix leaves the prefix's logits alone."""
    logits = subject.logits(subject.ids)
    for cut in (1, 7, TIME - 1):
        changed = subject.logits(torch.cat([subject.ids[:, :cut], subject.random_ids(ROWS, TIME - cut)], dim=1))
        assert_close(changed[:, :cut], logits[:, :cut])
        assert not torch.allclose(changed[:, cut:], logits[:, cut:]), "the logits ignore the input"


@clause
def cached_equals_uncached(subject: Subject, splits: Sequence[Sequence[int]] = SPLITS) -> None:
    """For every length of prefill, for single steps, and with PyTorch and the kernels taking turns on one cache."""
    whole = subject.run(subject.ids)
    for split in splits:
        for kernels in ((False, False), (True, True), (True, False)):
            cache, outputs = subject.model.new_cache(), []
            for turn, (start, end) in enumerate(pairwise(split)):
                with use_kernels(kernels[turn % 2]):
                    outputs.append(subject.run(subject.ids[:, start:end], cache=cache))
            assert_close(torch.cat([x.logits for x in outputs if x.logits is not None], dim=1), whole.logits)
            assert sum((output.cost for output in outputs), Cost()) == whole.cost


@clause
def holding_a_budget_is_causal(subject: Subject) -> None:
    """The controller decides the same in one pass, token by token and for a row alone."""
    whole, cache, steps = subject.logits(subject.ids, hold=True), subject.model.new_cache(), []
    for position in range(TIME):
        with use_kernels(position % 3 > 0):
            steps.append(subject.logits(subject.ids[:, [position]], cache=cache, hold=True))
    assert_close(torch.cat(steps, dim=1), whole)
    assert_close(subject.logits(subject.ids[1:2], hold=True), whole[1:2])


@clause
def cache_rows_can_be_copied(subject: Subject) -> None:
    cache, half, rows = subject.model.new_cache(), TIME // 2, [2, 0, 2]
    subject.run(subject.ids[:, :half], cache=cache)
    chosen, clone = cache.select_rows(rows), cache.clone()
    subject.run(subject.random_ids(ROWS, 5), cache=cache)  # must not reach the copies
    expected = subject.logits(subject.ids)[:, half:]
    assert_close(subject.logits(subject.ids[rows, half:], cache=chosen), expected[rows])
    assert_close(subject.logits(subject.ids[:, half:], cache=clone), expected)


@clause
def padded_row_equals_solo_run(subject: Subject) -> None:
    """With padding on the left, on the right and inside; whole, token by token, and under the teacher."""
    mask = torch.ones(ROWS, TIME, dtype=torch.bool)
    mask[0, :9], mask[1, 20:], mask[2, 5:8] = False, False, False
    rows = [ids[real][None] for ids, real in zip(subject.ids, mask, strict=True)]
    solos = [subject.run(row) for row in rows]
    expected = torch.cat([solo.logits[0] for solo in solos if solo.logits is not None])

    padded = subject.run(subject.ids, mask)
    assert padded.logits is not None
    assert_close(padded.logits[mask], expected)
    assert padded.cost == sum((solo.cost for solo in solos), Cost()), "padding is counted"
    for kernels in (False, True):
        cache = subject.model.new_cache()
        with use_kernels(kernels):
            steps = [subject.logits(subject.ids[:, [t]], mask[:, [t]], cache=cache) for t in range(TIME)]
        assert_close(torch.cat(steps, dim=1)[mask], expected)

    together, alone = (
        subject.model(subject.ids, mask, routing="teacher"),
        [subject.model(row, routing="teacher") for row in rows],
    )
    assert_close(together.logits[mask], torch.cat([output.logits[0] for output in alone]))
    assert_close(together.auxiliary_loss, torch.stack([output.auxiliary_loss for output in alone]).mean())


@clause
def gathered_equals_masked(subject: Subject) -> None:
    taught = subject.model(subject.ids, routing="teacher")
    if not all(signal.values.all() for signal in taught.trace.signals if signal.name == "selected"):  # it skips too
        subject.require_a_mixture(taught.trace)
    causal = subject.logits(subject.ids)
    with use_kernels(False), MaskedDense():
        references = subject.logits(subject.ids), subject.model(subject.ids, routing="teacher").logits
    assert_close((causal, taught.logits), references)


@clause
def kernels_equal_pytorch(subject: Subject) -> None:
    ids = subject.ids[:, :20]
    native = subject.run(ids)
    with use_kernels(False):
        twin = subject.run(ids)
    assert_close((native.logits, native.hidden), (twin.logits, twin.hidden))
    assert native.cost == twin.cost
    for name in {signal.name for signal in twin.trace.signals}:
        assert_close(native.trace.signal(name), twin.trace.signal(name), equal_nan=True)
    for layer in range(subject.model.config.shape.layers):
        assert native.trace.totals(layer) == twin.trace.totals(layer)


@clause
def cost_equals_independent_count(subject: Subject) -> None:
    """PyTorch's counter sees the products that really run, so this also shows that skipped work is not done."""
    cache = subject.model.new_cache()
    with use_kernels(False):
        with FlopCounterMode(display=False) as counter:
            cost = subject.run(subject.ids, cache=cache).cost
        with MaskedDense() as reference:
            subject.run(subject.ids)
    flops = counter.get_flop_counts()["Global"]
    products = flops.get(torch.ops.aten.mm, 0) + flops.get(torch.ops.aten.addmm, 0)
    assert 2 * (cost.block_macs + cost.routing_macs + cost.head_macs) == products, "linear maps are miscounted"
    assert cost.attention_macs == reference.attention_macs, "attention is miscounted"
    slots = [slot for slot in cache.slots.values() if isinstance(slot, KVSlot)]
    assert cost.kv_bytes == sum(2 * slot.keys[: slot.stored].nbytes for slot in slots), "the cache is miscounted"
    assert cost.budget < 1 if subject.routes else cost.budget == 1


@clause
def save_and_load(subject: Subject) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subject.model.save(folder)
        loaded = load(folder, device="cpu")
    assert loaded.config == subject.model.config
    assert_close(loaded.state_dict(), subject.model.state_dict(), atol=0, rtol=0)
    with torch.no_grad():
        for budget in (None, subject.budget):
            assert loaded(subject.ids, budget=budget).logits.equal(subject.model(subject.ids, budget=budget).logits)


def _gradients(subject: Subject, accumulation: int = 1, checkpointing: bool = False) -> dict[str, Tensor | None]:
    model = subject.model.train()
    model.zero_grad()
    model.activation_checkpointing = checkpointing
    accumulate_gradients(model, subject.ids, next_token_loss, StepSettings(accumulation=accumulation))
    return {name: weight.grad for name, weight in model.named_parameters()}


@clause
def every_parameter_gets_a_gradient(subject: Subject) -> None:
    idle = [name for name, gradient in _gradients(subject).items() if gradient is None or not gradient.any()]
    assert not idle, f"no gradient reaches {idle}"


@clause
def gradients_ignore_how_a_batch_is_run(subject: Subject) -> None:
    plain = _gradients(subject)
    assert_close(_gradients(subject, accumulation=2), plain, atol=1e-6)
    assert_close(_gradients(subject, checkpointing=True), plain, atol=1e-6)


@clause
def training_lowers_the_loss(subject: Subject) -> None:
    model, settings = subject.model.train(), StepSettings(steps=12)
    optimizer, losses = Optimizer(model, settings, pretrained=False), []
    for step in range(settings.steps):
        losses.append(accumulate_gradients(model, subject.ids, next_token_loss, settings)["loss"])
        optimizer.clip()
        optimizer.step(step)
    assert losses[-1] < 0.7 * losses[0], f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"
