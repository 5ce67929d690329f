import json
import shutil
import subprocess

import peft
import pytest
import torch
import transformers
from helpers import (
    NEWER_FAMILIES,
    as_flags,
    contents,
    crash_at_step,
    save_instruct_model,
    tiny_transformers_model,
    torchrun,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import tarry
import tarry.hf

IDS = torch.randint(256, (2, 20), generator=torch.Generator().manual_seed(0))
RUN = {"lora": True, "steps": 12, "learning_rate": 0.01, "validation_tokens": 256, "device": "cpu"}


def assert_same_logits(model, reference):
    with torch.no_grad():
        assert_close(model(IDS).logits, reference(IDS).logits, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text"])
def test_peft_loads_a_trained_adapter_and_export_merges_it(cli, chats, family, tmp_path):
    base = save_instruct_model(tmp_path / "base", family, **NEWER_FAMILIES.get(family, {}))
    before = contents(base)
    result = tarry.train(start_from=base, data=chats, out=tmp_path / "run", **RUN)
    model = tarry.load(tmp_path / "run", device="cpu")
    assert tarry.evaluate(model, chats).loss < tarry.evaluate(tarry.load(base), chats).loss - 1
    assert (contents(base), (tmp_path / "run" / "model.safetensors").exists()) == (before, False)
    assert_same_logits(
        model, peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "run")
    )
    assert cli("export", tmp_path / "run", "--out", tmp_path / "merged")[0] == 0
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    assert tarry.train(start_from=base, data=chats, out=tmp_path / "run", **RUN) == json.loads(json.dumps(result))


@pytest.mark.parametrize("method", ["predictive", "channels"])
def test_a_budgeted_model_keeps_its_budgets(instruct, chats, method, tmp_path, caplog):
    tarry.retrofit(instruct, method, data=chats, out=tmp_path / "base", budget=0.7, device="cpu")
    result = tarry.train(start_from=tmp_path / "base", data=chats, out=tmp_path / "run", **RUN)
    base, model = (tarry.load(tmp_path / name, device="cpu") for name in ("base", "run"))
    before, after = (tarry.evaluate(each, chats) for each in (base, model))
    assert (after.budget_requested, model.weights, after.loss < before.loss - 1) == (0.7, base.weights, True)
    assert after.budget_realised == pytest.approx(result["validation"]["budget_realised"], abs=0.03)
    assert not model.depth.thresholds.state_dict()["table"].equal(base.depth.thresholds.state_dict()["table"])
    assert "no fitted worth" not in caplog.text
    wrapped = tarry.hf.TarryForCausalLM.from_pretrained(tmp_path / "base", budget=1, weights="float32")
    merged = tarry.load(tmp_path / "run", weights="float32", device="cpu")
    assert_same_logits(lambda ids: merged(ids, budget=1), peft.PeftModel.from_pretrained(wrapped, tmp_path / "run"))
    auto = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", budget=1, weights="float32")
    assert_same_logits(lambda ids: merged(ids, budget=1), auto)


def test_an_interrupted_run_resumes_to_the_same_adapter(instruct, chats, tmp_path, monkeypatch):
    settings = {"start_from": instruct, "data": chats, "checkpoint_every": 4, **RUN}
    crash_at_step(monkeypatch, 7, out=tmp_path / "resumed", **settings)
    for name in ("resumed", "whole"):
        tarry.train(out=tmp_path / name, **settings)
    assert (
        contents(tmp_path / "resumed")["adapter_model.safetensors"]
        == contents(tmp_path / "whole")["adapter_model.safetensors"]
    )


def save_peft_adapter(folder, family="llama", shape=None, **options):
    tiny_transformers_model(family, **shape or {}).save_pretrained(folder / "base")
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "base"),
        peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options),
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}},
        {"use_dora": True},
        {"bias": "all", "shape": {"attention_bias": True}, "target_modules": ["v_proj"], "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "o_proj"], "shape": {"tie_word_embeddings": True}},
        {"modules_to_save": ["lm_head", "embed_tokens"], "shape": {"tie_word_embeddings": True}},
        {"family": "phi3", "shape": NEWER_FAMILIES["phi3"]},
        {"family": "gemma3_text", "shape": NEWER_FAMILIES["gemma3_text"], "modules_to_save": ["input_layernorm"]},
    ],
    ids=str,
)
def test_an_adapter_from_peft_applies_alone_or_beside_its_base(tmp_path, options):
    reference = save_peft_adapter(tmp_path, **options)
    assert_same_logits(tarry.load(tmp_path / "adapter", device="cpu"), reference)
    shutil.move(shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True), tmp_path / "both")
    assert_same_logits(tarry.load(tmp_path / "both", device="cpu"), reference)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"init_lora_weights": "pissa"}, "changes the base model too"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"lora_alpha": "many"}, "does not fit"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base is missing.*base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "adapter"}, "has an adapter too"),
        ({"base_model_name_or_path": "shallow"}, r"layers\.2.*which its base lacks"),
        ({"base_model_name_or_path": "wide"}, "does not fit its base"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, changes, cause, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_peft_adapter(tmp_path)
    tiny_transformers_model("llama", num_hidden_layers=2).save_pretrained("shallow")
    tiny_transformers_model("llama", hidden_size=64).save_pretrained("wide")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.load("adapter")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"start_from": None}, "name one with --from"),
        ({"method": "mod"}, "leave out the method"),
        ({"lora": False, "lora_rank": 4}, "without lora"),
    ],
)
def test_what_an_adapter_cannot_do_is_refused(instruct, chats, tmp_path, settings, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.train(**{"start_from": instruct, "data": chats, "out": tmp_path, **RUN} | settings)


def test_a_dry_run_counts_only_the_adapters_gradients(instruct):
    full, adapted = (tarry.dry_run(start_from=instruct, lora=lora, lora_rank=8)["memory"] for lora in (False, True))
    assert adapted["gradients"] == 4 * 8 * 3 * (2 * 64 + 2 * 48 + 3 * 104) < full["gradients"]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_train_the_adapter_that_one_does(instruct, chats, tmp_path, parallel):
    settings = RUN | {"lora": "true", "keep_best": "true", "steps": 4}
    flags = as_flags(settings | {"parallel": parallel})
    subprocess.run(
        **torchrun(2, "-m", "tarry", "train", "--from", instruct, "--data", chats, "--out", tmp_path / "two", *flags),
        check=True,
    )
    tarry.train(start_from=instruct, data=chats, out=tmp_path / "one", accumulation=2, **settings)
    assert_close(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two")))
