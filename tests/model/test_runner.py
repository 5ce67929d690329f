import pytest
import torch
from torch import nn

import tarry
from tarry.model.runner import Feed, RowOptions, Runner
from tarry.testing import Subject


class Rows:
    """Sequences of one row each, fed through one runner."""

    def __init__(self, model, options):
        self.runner, self.options, self.calls = Runner(model), options, []
        self.caches = [self.runner.new_cache(1) for _ in options]

    def feed(self, ids, rows=None):
        rows = range(len(ids)) if rows is None else rows
        feeds = [Feed(self.caches[i], [self.options[i]], list(map(int, x))) for i, x in zip(rows, ids, strict=True)]
        parts, call = self.runner.step(feeds)
        self.calls.append(call)
        return [torch.tensor(part.logits[:, 0]) for part in parts]


def decode(subject, **options):
    rows = Rows(subject.model, [RowOptions(subject.budget, **options)] * 3)
    return rows, torch.cat([torch.stack(rows.feed(ids)) for ids in subject.ids.split([3] + [1] * 29, 1)], 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("method", tarry.methods())
def test_steps_equal_one_call(method, hold):
    subject = Subject(method)
    rows, logits = decode(subject, hold=hold, seed=3)
    whole = subject.run(subject.ids, hold=hold, seed=3)
    assert_close(logits, whole.logits)
    assert sum(call.cost.block_macs for call in rows.calls) == whole.cost.block_macs
    assert sum(call.cost.attention_macs for call in rows.calls) == whole.cost.attention_macs


def test_a_native_step_goes_past_forward_unless_a_hook_waits_for_each(monkeypatch):
    subject, calls, call_model = Subject("sdt"), [], Runner._call_model
    monkeypatch.setattr(Runner, "_call_model", lambda *arguments: calls.append(1) or call_model(*arguments))
    decode(subject)
    assert not calls
    subject.model.register_forward_hook(lambda *_: None)
    decode(subject)
    assert len(calls) == 30


def test_a_head_of_another_kind_is_still_called():
    subject = Subject("dense")
    subject.model.head.bias = nn.Parameter(torch.randn(subject.model.head.out_features))
    assert_close(decode(subject)[1], subject.logits(subject.ids))


def test_a_long_feed_in_pytorch_between_steps_may_move_the_cache():
    subject = Subject("dense")
    rows, more = decode(subject)[0], subject.random_ids(3, 200)
    with tarry.use_kernels(False):
        rows.feed(more[:, :-1])
    assert [call.path for call in rows.calls[-2:]] == ["native", "pytorch"]
    assert_close(torch.cat(rows.feed(more[:, -1:])), subject.logits(torch.cat([subject.ids, more], dim=1))[:, -1])


@pytest.mark.parametrize("method", ["predictive+eve", "sdt+deltanet", "random+path"])
def test_rows_with_their_own_options_join_speculate_and_leave_between_steps(method):
    subject = Subject(method)
    options = [RowOptions(subject.budget, True, 1), RowOptions(1.0, False, 2), RowOptions(subject.budget, False, 3)]
    expected = [subject.logits(ids[None], **row._asdict())[0] for ids, row in zip(subject.ids, options, strict=True)]
    batch, positions = Rows(subject.model, options), [0, 0, 0]

    def steps(rows, count):
        for _ in range(count):
            ids = [subject.ids[row, positions[row], None] for row in rows]
            for row, logits in zip(rows, batch.feed(ids, rows), strict=True):
                assert_close(logits[0], expected[row][positions[row]])
                positions[row] += 1

    steps([0, 1], 5)
    steps([0, 1, 2], 3)
    for cache in batch.caches:
        cache.mark()
    steps([0, 1, 2], 2)
    batch.feed([[7], [8, 8], [9, 9, 9]])
    for cache, count in zip(batch.caches, [1, 3, 5], strict=True):
        cache.rewind(count)
    positions[1:] = positions[1] - 1, positions[2] - 2
    steps([0, 1, 2], 3)
    steps([1, 2], 3)
    steps([1, 2, 0], 3)
    assert {call.path for call in batch.calls} == {"native"}


@pytest.mark.parametrize(("method", "is_large"), [("sdt", False), ("sdt+deltanet", False), ("sdt+deltanet", True)])
def test_an_interrupted_step_leaves_the_caches_or_they_refuse_to_go_on(method, is_large, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    subject = Subject(method)
    rows, more = decode(subject)[0], subject.random_ids(3, 1)
    with monkeypatch.context() as patch:
        patch.setattr("tarry.model.native.program.ReplayedTrace", interrupt)  # It is built after the kernels have run.
        if is_large:
            patch.setattr("tarry.model.core.cache.LARGE_STATE", 0)
        with pytest.raises(KeyboardInterrupt):
            rows.feed([[1], [2], [3]])
    if not is_large:
        assert_close(torch.cat(rows.feed(more)), subject.logits(torch.cat([subject.ids, more], dim=1))[:, -1])
    else:
        with pytest.raises(tarry.TarryError, match="half updated"):
            rows.feed(more)


def test_a_bad_budget_is_refused_and_no_cache_changes():
    rows = Rows(Subject("sdt").model, [RowOptions(), RowOptions(0.01)])
    with pytest.raises(tarry.TarryError, match="out of reach"):
        rows.feed([[1], [2]])
    assert [cache.lengths.tolist() for cache in rows.caches] == [[0], [0]]
    assert rows.feed([[1]])[0].isfinite().all()
