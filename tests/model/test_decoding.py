import pytest
import torch
from torch import nn

import tarry
from tarry.model.decoding import DecodingBatch
from tarry.testing import Subject


def decode(subject, **options):
    decoding = DecodingBatch(subject.model, subject.budget, **options)
    logits = [decoding.feed(subject.ids[:, :3]), *map(decoding.step, subject.ids[:, 3:].T.tolist())]
    return decoding, torch.stack(list(map(torch.from_numpy, logits)), dim=1)


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("method", tarry.methods())
def test_unchecked_steps_equal_one_call(method, hold):
    subject = Subject(method)
    decoding, logits = decode(subject, hold=hold, seed=3)
    whole = subject.run(subject.ids, hold=hold, seed=3)
    torch.testing.assert_close(logits, whole.logits[:, 2:], atol=1e-4, rtol=0)
    assert sum(entry.cost.block_macs for entry in decoding.log) == whole.cost.block_macs
    assert sum(entry.cost.attention_macs for entry in decoding.log) == whole.cost.attention_macs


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
    decoding, more = decode(subject)[0], subject.random_ids(3, 200)
    with tarry.use_kernels(False):
        decoding.feed(more[:, :-1])
    expected = subject.logits(torch.cat([subject.ids, more], dim=1))[:, -1]
    torch.testing.assert_close(torch.from_numpy(decoding.step(more[:, -1].tolist())), expected, atol=1e-4, rtol=0)
