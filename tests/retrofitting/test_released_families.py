"""What users do with a dense model, they can do with each adaptive family."""

import peft
import pytest
import torch
import transformers
from helpers import ADAPTIVE_FAMILIES, chat, save_instruct_model

import tarry
from tarry.testing import Subject

SMALL = {"fit_tokens": 512, "validation_tokens": 128}
IDS = torch.arange(40, 90)[None]


@pytest.fixture(scope="module", params=ADAPTIVE_FAMILIES)
def folder(request, tmp_path_factory):
    config = ADAPTIVE_FAMILIES[request.param] | {"eos_token_id": 258}
    return save_instruct_model(tmp_path_factory.mktemp(request.param), request.param, **config)


@torch.no_grad()
def error(model, exact):
    """The median over the tokens, since rounding may change one's experts."""
    logits, expected = model(IDS).logits[0], exact(IDS).logits[0]
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())


def test_it_takes_int8_and_low_bit_weights_and_is_saved_whole(folder, prose, tmp_path):
    exact = tarry.load(folder, device="cpu")
    exact.save(tmp_path / "saved")
    assert error(tarry.load(tmp_path / "saved", device="cpu"), exact) == 0
    tarry.quantize(folder, out=tmp_path / "narrow", bits=7, data=prose, sequence_length=32, **SMALL)
    for model in (tarry.load(folder, weights="int8", device="cpu"), tarry.load(tmp_path / "narrow", device="cpu")):
        with torch.no_grad():
            assert model(IDS).path == "native"
        assert 0 < error(model, exact) < (0.1 if model.weights == "int8" else 0.35)


def test_it_is_a_drafter_and_has_one_and_feeds_no_token_twice(folder, cheap_drafts):
    model, cache = tarry.load(folder, device="cpu", draft=folder), tarry.PrefixCache()
    options = {"max_new_tokens": 40, "logit_bias": {258: -100}, "temperature": 1, "logprobs": 0}
    drafting = tarry.stream(model, "Hello", prefix_cache=cache, **options)
    plain = tarry.stream(model, "Hello", speculate=False, **options)
    list(drafting), list(plain)
    (sequence,) = drafting.sequences
    assert (drafting.logprobs, sequence.accepted_tokens > 10) == (plain.logprobs, True)
    assert drafting.cost.tokens == plain.cost.tokens + sequence.drafted_tokens - sequence.accepted_tokens


def test_its_lora_adapter_is_the_same_in_peft(folder, prose, tmp_path):
    settings = {"steps": 6, "learning_rate": 0.02, "sequence_length": 32, "batch_size": 4, "validation_tokens": 128}
    tarry.train(start_from=folder, data=prose, out=tmp_path, lora=True, device="cpu", **settings)
    adapted, base = (tarry.load(path, device="cpu") for path in (tmp_path, folder))
    reference = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    assert error(adapted, reference) < 0.01 * error(adapted, base)
    assert tarry.evaluate(adapted, prose, max_tokens=512).loss < tarry.evaluate(base, prose, max_tokens=512).loss


def test_a_budget_for_experts_is_retrofitted_and_inspected(cli, prose, tmp_path):
    base = save_instruct_model(tmp_path / "base", "qwen3_moe", **ADAPTIVE_FAMILIES["qwen3_moe"] | {"eos_token_id": 258})
    flags = "--data", prose, "--budget", 0.85, "--set", "fit_tokens=512", "--set", "validation_tokens=256"
    status, _, _ = cli("retrofit", base, "--method", "adaptive-experts", "--out", tmp_path / "run", *flags)
    model = tarry.load(tmp_path / "run", device="cpu")
    assert (status, model.default_budget, model.depth.log_worth[1:].std() > 0.1) == (0, 0.85, True)
    with torch.no_grad():
        assert model(IDS, budget=1).logits.equal(tarry.load(base, device="cpu")(IDS).logits)
    generation = tarry.stream(model, [chat("Hello")], max_new_tokens=100, hold=True, logit_bias={258: -100})
    list(generation)
    assert generation.budget_realised == pytest.approx(0.85, abs=0.02)
    assert cli("inspect", tmp_path / "run", "Hello there")[0] == 0


def test_ouro_is_only_calibrated(prose, tmp_path, base):
    model = Subject(
        "ouro", tokenizer=tarry.Tokenizer.load(base), vocab_size=tarry.load(base).config.shape.vocab_size
    ).model
    model.after_step(1, 1)
    model.save(tmp_path / "base")
    tarry.retrofit(tmp_path / "base", "ouro", data=prose, out=tmp_path / "run", budget=0.6, validation_tokens=256)
    calibrated = tarry.load(tmp_path / "run", device="cpu")
    assert (model.is_calibrated, calibrated.default_budget) == (False, 0.6)
    assert calibrated(IDS, budget=1).logits.equal(model(IDS, budget=1).logits)
    with pytest.raises(tarry.TarryError, match="needs a model with gated-moe alone"):
        tarry.retrofit(base, "adaptive-experts", data=prose, out=tmp_path / "other")


def test_the_other_retrofits_take_the_new_options_or_refuse_them_at_once(base, prose, tmp_path):
    tokenizer, sizes = (
        tarry.Tokenizer.load(base),
        {"data": prose, "calibration_tokens": 64, "sequence_length": 32} | SMALL,
    )
    tarry.build(tokenizer=tokenizer, attention_gate=True, width=32).save(tmp_path / "gated")
    tarry.retrofit(tmp_path / "gated", "hybrid", out=tmp_path / "hybrid", keep=3, align_steps=1, steps=1, **sizes)
    assert tarry.load(tmp_path / "hybrid").config.method == "deltanet"
    tarry.build(tokenizer=tokenizer, shared_kv_layers=2, width=32).save(tmp_path / "shared")
    for method in ("prune", "predictive"):
        with pytest.raises(tarry.TarryError, match="needs layers that are alike"):
            tarry.retrofit(tmp_path / "shared", method, out=tmp_path / method, budget=0.75, data=prose)
