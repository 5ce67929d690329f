"""A format whose stored shape is not its logical one needs nothing but its own file."""

from importlib import import_module

import pytest
import torch
from helpers import ROOT

import tarry
from tarry.data.tokenizing import byte_tokenizer
from tarry.formats import FORMATS
from tarry.model.core.layers import count_parameters, matrices
from tarry.testing import Subject


@pytest.fixture
def int4(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    FORMATS["int4"] = import_module("int4_format").Int4Matrix
    yield
    del FORMATS["int4"]


@pytest.mark.parametrize("method", ["dense", "sdt"])
@torch.no_grad()
def test_it_loads_runs_natively_and_saves(int4, tmp_path, method):
    subject = Subject(method, vocab_size=257, ffn_width=101, tied=method == "dense", tokenizer=byte_tokenizer())
    subject.model.save(tmp_path / "float32")
    model = tarry.load(tmp_path / "float32", weights="int4", device="cpu")
    assert (model.weights, model.blocks[0].ffn.output.weight.shape) == ("int4", (40, 51))

    for name, layer in matrices(model):
        exact, rounded = subject.model.get_submodule(name).weight, layer.matrix.dense(torch.float32)
        assert ((rounded - exact).abs() <= exact.abs().amax(1, keepdim=True) / 13.99).all()
        exact.copy_(rounded)
    native = model(subject.ids, budget=1)
    assert native.path == "native"
    torch.testing.assert_close(native.logits, subject.run_on(False, subject.ids, budget=1).logits, atol=1e-4, rtol=0)

    assert count_parameters(model) == sum(weight.numel() for weight in subject.model.parameters())

    for _ in range(2):
        model.save(tmp_path / "int4")
    again = tarry.load(tmp_path / "int4", device="cpu")
    assert again(subject.ids, budget=1).logits.equal(native.logits)
    assert tarry.generate(again, "a", max_new_tokens=8) == tarry.generate(model, "a", max_new_tokens=8)


def test_it_takes_a_lora_fine_tune(int4, tmp_path, corpus):
    tarry.build("dense", tokenizer=byte_tokenizer(), width=32, ffn_width=64, context=32).save(tmp_path / "float32")
    tarry.load(tmp_path / "float32", weights="int4").save(tmp_path / "int4")
    before = tarry.evaluate(tarry.load(tmp_path / "int4"), corpus, max_tokens=256).loss
    settings = {"lora": True, "steps": 10, "learning_rate": 0.01, "validation_tokens": 256}
    tarry.train(start_from=tmp_path / "int4", data=corpus, out=tmp_path / "tuned", **settings)
    assert tarry.evaluate(tarry.load(tmp_path / "tuned"), corpus, max_tokens=256).loss < before - 0.05
