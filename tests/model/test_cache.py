import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tarry
from tarry.model.core.attention import KVSlot
from tarry.testing import Subject


@pytest.fixture(scope="module", params=["sdt", "stt"])
def subject(request):
    return Subject(request.param, surprise_window=4)


@given(st.data())
def test_any_sequence_of_ragged_calls_and_row_selections_equals_solo_runs(subject, data):
    cache, histories = subject.model.new_cache(), [[], [], []]
    for _ in range(data.draw(st.integers(1, 6))):
        chunks = [data.draw(st.lists(st.integers(-15, 60), min_size=5, max_size=5)) for _ in histories]
        ids = torch.tensor(chunks)[:, : data.draw(st.integers(1, 5))]
        with tarry.use_kernels(data.draw(st.booleans())):
            logits = subject.logits(ids, ids >= 0, cache=cache)
        for history, row, own in zip(histories, ids, logits, strict=True):
            if new := row[row >= 0].tolist():
                history += new
                solo = subject.logits(torch.tensor([history]))[0, -len(new) :]
                torch.testing.assert_close(own[row >= 0], solo, atol=1e-4, rtol=0)
        assert cache.lengths.tolist() == list(map(len, histories))
        if data.draw(st.booleans()):
            rows = data.draw(st.lists(st.integers(0, len(histories) - 1), min_size=1, max_size=4))
            cache, histories = cache.select_rows(rows), [list(histories[row]) for row in rows]


def test_a_routed_slot_holds_exactly_the_selected_tokens(subject):
    cache = subject.model.new_cache()
    selected = subject.run(subject.ids, cache=cache).trace.signal("selected")
    for (site, _), slot in cache.slots.items():
        if isinstance(slot, KVSlot):
            expected = selected[site].sum(1).tolist() if site in selected else [32, 32, 32]
            assert slot.lengths.tolist() == expected


@torch.no_grad()
def test_allocation_follows_the_tokens_kept_also_for_unequal_rows():
    model = tarry.build("mod", vocab_size=50).eval()
    ids = torch.randint(50, (3, 2048), generator=torch.Generator().manual_seed(0))
    tarry.calibrate(model, ids[:, :256])
    cache = model.new_cache()
    kept = model(ids[:, :1900], torch.arange(1900) < torch.tensor([[1900], [40], [7]]), cache=cache).cost.kv_bytes
    for position in range(1900, 2048):
        kept += model(ids[:, [position]], cache=cache).cost.kv_bytes
    assert kept <= cache.allocated_bytes <= 1.1 * kept


def test_a_deep_copy_shares_nothing(subject):
    cache = subject.model.new_cache()
    subject.run(subject.ids[:, :4], cache=cache)
    twin = copy.deepcopy(cache)
    expected = subject.logits(subject.ids[:, 4:6], cache=twin)
    assert subject.logits(subject.ids[:, 4:6], cache=cache).equal(expected)


def test_a_cache_refuses_another_model_or_batch_and_stays_usable(subject):
    cache = subject.model.new_cache()
    subject.run(subject.ids[:, :4], cache=cache)
    with pytest.raises(tarry.TarryError, match="holds 3 rows but the input has 1"):
        subject.run(subject.ids[:1, 4:5], cache=cache)
    with pytest.raises(tarry.TarryError, match="different model"):
        tarry.build("dense", vocab_size=61)(subject.ids, cache=cache)
    with pytest.raises(tarry.TarryError, match="cannot select rows"):
        cache.select_rows([3])
    torch.testing.assert_close(subject.logits(subject.ids[:, 4:], cache=cache), subject.logits(subject.ids)[:, 4:])


def test_rows_can_be_selected_by_a_mask(subject):
    cache = subject.model.new_cache()
    subject.run(subject.ids[:, :3], torch.ones(3, 3).tril(), cache=cache)
    assert cache.select_rows(torch.tensor([True, False, True])).lengths.tolist() == [1, 3]
