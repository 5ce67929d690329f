import pytest
import torch

import tarry
from tarry.model.core.noise import noise
from tarry.testing import Subject


@pytest.mark.parametrize("method", ["mod", "predictive"])
@torch.no_grad()
def test_holding_realises_the_budget_on_text_unlike_the_calibrations(method):
    subject = Subject(method)
    monotonous = [subject.random_ids(1, 2).repeat(1, 256) for _ in range(6)]
    free, held = (
        [abs(subject.run(ids, hold=h).cost.budget - subject.budget) for ids in monotonous] for h in (False, True)
    )
    assert max(held) < 0.025 < 0.08 < max(free)


def test_there_is_nothing_to_hold_without_a_budget():
    with pytest.raises(tarry.TarryError, match="no default budget"):
        tarry.build("sdt", vocab_size=9)(torch.zeros(1, 2, dtype=torch.long), hold=True)


def test_noise_is_uniform_and_unrelated_across_positions_seeds_and_streams():
    position = torch.arange(20_000)
    draws = torch.stack(
        [noise(position, 0, 0), noise(position + 1, 0, 0), noise(position, 1, 0), noise(position, 0, 1)]
    )
    assert (torch.corrcoef(draws) - torch.eye(4)).abs().max() < 0.03
    assert (draws[0].histc(10, 0, 1) / 2000 - 1).abs().max() < 0.08


@pytest.mark.parametrize("kernels", [False, True])
def test_the_seed_alone_decides_the_noise(kernels):
    subject = Subject("random")
    with tarry.use_kernels(kernels):
        first, again, other = (subject.logits(subject.ids[:1], seed=seed) for seed in (2**40 + 7, 2**40 + 7, 0))
    assert first.equal(again)
    assert not first.equal(other)
    torch.testing.assert_close(first, subject.logits(subject.ids, seed=2**40 + 7)[:1], atol=1e-4, rtol=0)


def test_in_training_each_row_has_noise_of_its_own():
    subject = Subject("random")
    for selected in subject.model(subject.ids, routing="teacher").trace.signal("selected").values():
        assert not selected[0].equal(selected[1])
