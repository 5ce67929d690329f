"""An adapter applies only to its own base, and its update survives the merge."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import save_instruct_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import tarry
from tarry.model.core.layers import dense_weight
from tarry.training import run

RUN = {"lora": True, "steps": 2, "validation_tokens": 256, "device": "cpu"}
SMALL, LARGE = 2e-5, 0.01  # learning rates, for updates that a base's rounding hides and does not hide


def save_base(folder, weights):
    plain = save_instruct_model(folder / "plain")
    tarry.load(plain, weights=weights, device="cpu").save(folder / "base")
    return folder / "base"


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def matrix_values(model):
    layers = (layer for layer in model.blocks.modules() if isinstance(layer, torch.nn.Linear))
    return torch.cat([dense_weight(layer, torch.float32).detach().flatten() for layer in layers])


@pytest.fixture(params=["in the adapter", "only in the run's record"])
def train(request, chats, tmp_path):
    """Trains an adapter whose base's fingerprint is where today's Tarry puts it, or where Tarry 0.1 did."""

    def call(base):
        tarry.train(start_from=base, data=chats, out=tmp_path / "run", learning_rate=SMALL, **RUN)
        (tmp_path / "run" / ("run.json" if request.param == "in the adapter" else "adapter_base.json")).unlink()
        return tmp_path / "run"

    return call


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_a_base_that_was_replaced_by_a_small_merge_is_refused(train, tmp_path, weights):
    adapter = train(base := save_base(tmp_path, weights))
    tarry.load(adapter, weights="float32", device="cpu").save(tmp_path / "merged")
    tarry.load(tmp_path / "merged", weights=weights, device="cpu").save(base)
    for loaded in (None, "int8"):
        with pytest.raises(tarry.TarryError, match=r"does not have the weights that the adapter in .* was trained on"):
            tarry.load(adapter, weights=loaded)


def test_a_base_that_has_moved_and_been_resharded_is_accepted_in_any_format(train, tmp_path):
    adapter = train(base := save_instruct_model(tmp_path / "base"))
    expected = tarry.load(adapter, device="cpu").state_dict()
    transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "moved", max_shard_size="20KB")
    shutil.rmtree(base)
    edit_config(adapter, base_model_name_or_path=str(tmp_path / "moved"))
    assert_close(tarry.load(adapter, device="cpu").state_dict(), expected, atol=0, rtol=0)
    assert [tarry.load(adapter, weights=name).weights for name in ("bfloat16", "int8")] == ["bfloat16", "int8"]


def test_a_base_with_another_default_budget_is_accepted(train, instruct, tmp_path):
    base = tarry.convert(tarry.load(instruct, device="cpu"), "predictive")
    tarry.calibrate(base, torch.arange(256).view(4, 64))
    base.default_budget = 0.9
    base.save(tmp_path / "base")
    adapter = train(tmp_path / "base")
    base.default_budget = 0.8
    base.save(tmp_path / "base")
    assert tarry.load(adapter).default_budget == 0.9


@pytest.mark.filterwarnings("error::UserWarning")
def test_peft_loads_an_adapter_without_a_warning(instruct, chats, tmp_path):
    tarry.train(start_from=instruct, data=chats, out=tmp_path, **RUN)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(instruct), tmp_path)
    assert model.peft_config["default"].r == 8


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_a_small_update_is_kept_or_refused_and_a_large_one_stays_narrow(cli, chats, tmp_path, weights):
    base, adapter = save_base(tmp_path, weights), tmp_path / "run"
    tarry.train(start_from=base, data=chats, out=adapter, learning_rate=LARGE, **RUN)
    before = matrix_values(tarry.load(base, device="cpu"))
    update = matrix_values(tarry.load(adapter, weights="float32", device="cpu")) - before
    tensors = {name: x.clone() for name, x in load_file(adapter / "adapter_model.safetensors").items()}

    def resize(share):
        scale = share * before.norm() / update.norm()
        scaled = {name: x.float() * (scale if "lora_B" in name else 1) for name, x in tensors.items()}
        save_file(scaled, adapter / "adapter_model.safetensors")
        return update * scale

    resize(0.05)
    assert [tarry.load(adapter, weights=name, device="cpu").weights for name in ("auto", weights)] == [weights] * 2
    small = resize(0.002)
    assert cli("export", adapter, "--out", tmp_path / "exported")[0] == 0
    for folder, name in ((adapter, None), (adapter, "auto"), (tmp_path / "exported", "auto")):
        assert_close(matrix_values(tarry.load(folder, weights=name, device="cpu")) - before, small, atol=1e-6, rtol=0)
    with pytest.raises(tarry.TarryError, match=r"rounds away \d+% of the adapter's update"):
        tarry.load(adapter, weights=weights, device="cpu")
    assert cli("quantize", adapter, "--out", tmp_path / "quantized")[0] == (2 if weights == "int8" else 0)


@pytest.mark.parametrize(("rate", "weights"), [(SMALL, "float32"), (LARGE, "int8")])
@pytest.mark.parametrize("method", ["dense", "channels"])
def test_a_runs_validation_loss_is_that_of_its_folder(chats, tmp_path, monkeypatch, method, rate, weights):
    def finish(model, trainer, *others, real=run._finish):
        seen.append(trainer.data)
        return real(model, trainer, *others)

    seen, base = [], save_base(tmp_path, "int8")
    if method == "channels":
        sizes = dict.fromkeys(("fit_tokens", "calibration_tokens", "validation_tokens"), 256)
        base = tarry.retrofit(base, method, data=chats, out=tmp_path / method, budget=0.8, **sizes)["folder"]
    monkeypatch.setattr(run, "_finish", finish)
    result = tarry.train(start_from=base, data=chats, out=tmp_path / "run", learning_rate=rate, **RUN)
    model, (data,) = tarry.load(tmp_path / "run", device="cpu"), seen
    assert model.weights == weights
    assert data.score(model, data.validation, None).loss == pytest.approx(result["validation"]["loss"], abs=1e-5)
