import copy

import pytest
import torch
from torch import nn

import tarry
from tarry.model.runner import DecodingBatch, RowOptions
from tarry.testing import Subject


def decode(subject, **options):
    batch = DecodingBatch(subject.model, [RowOptions(subject.budget, **options)] * 3)
    if subject.model.depth.routes_prompts:
        logits = [batch.prefill(subject.ids[:, :3]), *map(batch.decode, subject.ids[:, 3:].T.tolist())]
    else:
        logits = list(map(batch.decode, subject.ids.T.tolist()))[2:]
    return batch, torch.stack(list(map(torch.from_numpy, logits)), dim=1)


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("method", tarry.methods())
def test_unchecked_steps_equal_one_call(method, hold):
    subject = Subject(method)
    batch, logits = decode(subject, hold=hold, seed=3)
    whole = subject.run(subject.ids, hold=hold, seed=3)
    torch.testing.assert_close(logits, whole.logits[:, 2:], atol=1e-4, rtol=0)
    assert sum(entry.cost.block_macs for entry in batch.calls) == whole.cost.block_macs
    assert sum(entry.cost.attention_macs for entry in batch.calls) == whole.cost.attention_macs


def test_only_the_first_step_goes_through_the_checks_unless_a_hook_waits_for_each(monkeypatch):
    subject, calls, run = Subject("sdt"), [], tarry.model.native.runner.NativeRunner.run
    monkeypatch.setattr(type(subject.model.native), "run", lambda *arguments: calls.append(1) or run(*arguments))
    decode(subject)
    assert len(calls) == 2
    subject.model.register_forward_hook(lambda *_: None)
    decode(subject)
    assert len(calls) == 2 + 30


def test_a_head_of_another_kind_is_still_called():
    subject = Subject("dense")
    subject.model.head.bias = nn.Parameter(torch.randn(subject.model.head.out_features))
    torch.testing.assert_close(decode(subject)[1], subject.logits(subject.ids)[:, 2:], atol=1e-4, rtol=0)


def test_a_long_feed_in_pytorch_between_steps_may_move_the_cache():
    subject = Subject("dense")
    batch, more = decode(subject)[0], subject.random_ids(3, 200)
    with tarry.use_kernels(False):
        batch.prefill(more[:, :-1])
    expected = subject.logits(torch.cat([subject.ids, more], dim=1))[:, -1]
    torch.testing.assert_close(torch.from_numpy(batch.decode(more[:, -1].tolist())), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["predictive+eve", "sdt+deltanet", "random+path"])
def test_rows_with_their_own_options_join_speculate_and_leave_between_unchecked_steps(method):
    subject = Subject(method)
    options = [RowOptions(subject.budget, True, 1), RowOptions(1.0, False, 2), RowOptions(subject.budget, False, 3)]
    expected = [subject.logits(ids[None], **row._asdict())[0] for ids, row in zip(subject.ids, options, strict=True)]
    batch, positions = DecodingBatch(subject.model, options[:2]), [0, 0, 0]

    def steps(rows, count):
        for _ in range(count):
            logits = batch.decode([int(subject.ids[row, positions[row]]) for row in rows])
            for row, row_logits in zip(rows, logits, strict=True):
                torch.testing.assert_close(torch.tensor(row_logits), expected[row][positions[row]], atol=1e-4, rtol=0)
                positions[row] += 1

    steps([0, 1], 5)
    batch.add_rows(options[2:])
    steps([0, 1, 2], 3)
    batch.cache.mark()
    steps([0, 1, 2], 2)
    for _ in range(3):
        batch.decode([7, 8, 9])
    batch.cache.rewind([3, 4, 5])
    positions[1:] = positions[1] - 1, positions[2] - 2
    steps([0, 1, 2], 3)
    paused = batch.remove_rows([0])
    steps([1, 2], 3)
    batch.add_rows(options[:1], paused)
    steps([1, 2, 0], 3)
    assert {call.path for call in batch.calls} == {"native"}


def test_an_interrupted_unchecked_step_leaves_the_cache(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    subject = Subject("sdt+deltanet")
    batch, more = decode(subject)[0], subject.random_ids(3, 1)
    with monkeypatch.context() as patch:
        patch.setattr("tarry.model.native.program.ReplayedTrace", interrupt)  # It is built after the kernels have run.
        with pytest.raises(KeyboardInterrupt):
            batch.decode([1, 2, 3])
    expected = subject.logits(torch.cat([subject.ids, more], dim=1))[:, -1]
    torch.testing.assert_close(torch.from_numpy(batch.decode(more[:, 0].tolist())), expected, atol=1e-4, rtol=0)


def test_a_row_with_a_bad_budget_is_refused_before_it_joins():
    batch = DecodingBatch(Subject("sdt").model, [RowOptions()])
    with pytest.raises(tarry.TarryError, match="out of reach"):
        batch.add_rows([RowOptions(0.01)])
    assert batch.cache.rows == len(batch.rows) == 1


def test_a_batch_and_its_cache_cannot_disagree_about_their_rows():
    subject = Subject("dense")
    batch = decode(subject)[0]
    twin = copy.deepcopy(batch)
    twin.decode([1, 2, 3])
    assert (batch.cache.lengths.tolist(), twin.cache.lengths.tolist()) == ([32] * 3, [33] * 3)
    twin.remove_rows([False, False, True])
    assert len(twin.rows) == twin.cache.rows == 2
    batch.cache.remove_rows([0, 1])
    with pytest.raises(tarry.TarryError, match="has 3 rows and its cache 1"):
        batch.decode([1])
