"""What earlier releases stored still opens. store_released.py adds the samples of a new format or method."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from checkpoint.store_released import (
    WIDE_CACHE,
    draft_head_outputs,
    quantize_sample,
    retrofit_speculative_sample,
    retrofit_with_defaults,
    run_with_defaults,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import tarry
from tarry.checkpoint.format import FORMAT_VERSION
from tarry.cli.output import print_retrofit
from tarry.model.registry import BUILT_IN, PLAIN
from tarry.retrofitting.channels import ChannelsRecipe

RELEASED = Path(__file__).parent / "released"
RETROFITS = RELEASED / "format-2" / "earlier-defaults"
RUN = {"width": 8, "heads": 2, "kv_heads": 1, "ffn_width": 8, "layers": 2, "context": 16, "vocab_size": 264}
RUN |= {"steps": 6, "validation_tokens": 64, "beta_warmup": 1, "device": "cpu"}


def stored(kind):
    folders = sorted(RELEASED.glob(f"*/{kind}/*"))
    return pytest.mark.parametrize("folder", folders, ids=[f"{path.parts[-3]}/{path.name}" for path in folders])


def test_every_method_and_the_current_format_have_a_sample():
    assert {method.name for method in BUILT_IN} | set(PLAIN) <= {path.name for path in RELEASED.glob("*/models/*")}
    assert any((RELEASED / f"format-{FORMAT_VERSION}" / "models").iterdir())


@stored("models")
@pytest.mark.parametrize("kernels", [False, True])
def test_a_stored_model_gives_its_logits(folder, kernels):
    model, expected = tarry.load(folder, device="cpu"), load_file(folder / "expected.safetensors")
    with torch.no_grad(), tarry.use_kernels(kernels):
        assert_close(model(expected["ids"], budget=expected["budget"].item()).logits, expected["logits"])


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@torch.no_grad()
def test_a_stored_low_bit_model_has_its_weights(state, tmp_path):
    """The kernels round their inputs, so they only come close. An unfinished run has its head still to fit."""
    folder = RELEASED / "format-3" / "low-bit"
    shutil.copytree(folder / state, tmp_path / "run")
    quantize_sample(folder, tmp_path / "run")
    expected, ours, stored = (
        load_file(path)
        for path in (
            folder / "expected.safetensors",
            *(x / "model.safetensors" for x in (tmp_path / "run", folder / "finished")),
        )
    )
    assert all(ours[name].equal(x) for name, x in stored.items() if name.startswith("blocks"))
    dense = tarry.load(folder / "finished", weights="float32", settings=WIDE_CACHE, device="cpu")
    assert_close(dense(expected["ids"]).logits, expected["logits"], atol=1e-4, rtol=0)
    logits = tarry.load(tmp_path / "run", device="cpu")(expected["ids"]).logits
    assert (logits - expected["logits"]).abs().mean() < 0.05 * expected["logits"].std()


def test_a_stored_retrofit_has_its_drafter_and_its_result(tmp_path, cheap_drafts):
    folder = shutil.copytree(RELEASED / "format-3" / "speculative", tmp_path / "run")
    model, alone = (tarry.load(path, device="cpu") for path in (folder, RELEASED / "format-3/low-bit/finished"))
    assert model.fingerprint() == model.drafter.fingerprint() == alone.fingerprint()
    drafting = tarry.stream(model, "1", max_new_tokens=12)
    assert "".join(piece.text for piece in drafting) == tarry.generate(alone, "1", max_new_tokens=12)
    assert "drafter" in drafting.drafted_by[0]
    stored = json.loads((folder / "run.json").read_text())["result"]
    assert retrofit_speculative_sample(folder) == {"folder": str(folder)} | stored


def test_a_stored_draft_head_guesses_as_it_did():
    folder = RELEASED / "format-3" / "draft-head"
    assert_close(draft_head_outputs(folder), load_file(folder / "expected.safetensors"), atol=0.1, rtol=0)


@stored("runs")
def test_a_stored_run_goes_on_to_the_same_model(folder, tmp_path, caplog):
    """Its folder of data has a table, which the run began without."""
    shutil.copytree(folder / "run", tmp_path / "run")
    tarry.train("stt", data=folder / "data", out=tmp_path / "run", tokenizer=folder.name, **RUN)
    assert "at step 3" in caplog.text
    model, expected = tarry.load(tmp_path / "run", device="cpu"), load_file(folder / "expected.safetensors")
    assert model.tokenizer.encode("12 squared is") == expected["ids"][0].tolist()
    with torch.no_grad():
        assert_close(model(expected["ids"], budget=1).logits, expected["logits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["eve", "mod", "sdt", "hybrid", "early-exit"])
def test_a_stored_run_keeps_the_defaults_that_it_started_with(method, tmp_path):
    def hidden(name):
        run_with_defaults(method, folder, tmp_path / name)
        with torch.no_grad():
            return tarry.load(tmp_path / name, device="cpu")(torch.arange(48, 56)[None], budget=1).hidden

    folder = RELEASED / "format-1" / "earlier-defaults"
    shutil.copytree(folder / method, tmp_path / "stored")
    expected = load_file(folder / "expected.safetensors")[method]
    for _ in range(2):  # The second call finds it finished.
        assert_close(hidden("stored"), expected, atol=1e-3, rtol=0)
    hidden("new")
    stored, new = (json.loads((tmp_path / name / "run.json").read_text())["identity"] for name in ("stored", "new"))
    assert stored != new


@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_a_stored_channels_retrofit_keeps_choosing_its_budget_by_perplexity(state, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(ChannelsRecipe.defaults, "max_kl", 0.002)  # This model is within 0.05 at every budget.
    shutil.copytree(RETROFITS / f"channels-{state}", tmp_path / "run")
    for _ in range(2):
        result = retrofit_with_defaults("channels", RETROFITS, tmp_path / "run")
        assert result["asked"] == {"budget": None, "max_kl": None, "max_loss": 0.05}
        assert tarry.load(tmp_path / "run", device="cpu").default_budget == 0.3
    print_retrofit(result)
    assert "at budget 0.3 by default" in capsys.readouterr().out
    asked = retrofit_with_defaults("channels", RETROFITS, tmp_path / "run", max_kl=0.002)["default_budget"]
    assert 0.4 < asked < 0.6
    new = retrofit_with_defaults("channels", RETROFITS, tmp_path / "new")
    assert new["asked"] == {"budget": None, "max_kl": 0.002, "max_loss": None}
    assert new["kl_divergence"] <= 0.002


@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_a_stored_hybrid_keeps_its_selector_and_its_number_of_layers(state, tmp_path):
    shutil.copytree(RETROFITS / f"hybrid-{state}", tmp_path / "run")
    expected = json.loads((RETROFITS / "hybrid-finished" / "run.json").read_text())["result"]
    for _ in range(2):
        result = retrofit_with_defaults("hybrid", RETROFITS, tmp_path / "run")
        assert result["kept_layers"] == expected["kept_layers"]
        assert result["layer_scores"] == pytest.approx(expected["layer_scores"], abs=1e-3)
    assert len(retrofit_with_defaults("hybrid", RETROFITS, tmp_path / "new")["kept_layers"]) == 3
