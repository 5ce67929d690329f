import json

import pytest
import torch
from helpers import ROOT, SMALL_RUN

import tarry
from tarry.training.step_costs import track_saved_tensors

PUBLISHED = {  # millions of parameters in the backbone
    "cotformer-12": 124,
    "cotformer-24": 209,
    "satformer-130m": 128.4,
    "satformer-340m": 334.8,
    "satformer-760m": 766.4,
    "satformer-1.3b": 1298.8,
    "sdt-qwen2.5-0.5b": 494,
    "stt-qwen2.5-0.5b": 494,
}


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_recipe_has_its_papers_size_and_fits_eight_large_gpus(cli, recipe):
    status, out, _ = cli("train", "--config", recipe, "--dry-run", "--processes", 8, "--json")
    cost = json.loads(out)
    assert status == 0
    assert cost["parameters"] / 1e6 == pytest.approx(PUBLISHED[recipe.stem], rel=0.015)
    assert cost["memory"]["total"] < 80e9
    assert "has not been run at full scale" in recipe.read_text()


@pytest.mark.parametrize(
    ("method", "length"), [("dense", 256), ("stt", 256), ("mod+moe", 256), ("cotformer+satformer", 48)]
)
def test_a_dry_run_predicts_a_real_pass(method, length):
    """CoTFormer's masks grow with the square of the length, which a line through 16 and 32 tokens matches at 48."""
    cost = tarry.dry_run(method, batch_size=2, steps=10, sequence_length=length)
    model, ids = tarry.build(method, vocab_size=257), torch.randint(257, (2, length))
    with track_saved_tensors() as saved_bytes:
        output = model(ids)
    weights = {weight.data_ptr(): weight.nbytes for weight in model.parameters()}
    assert cost["memory"]["weights"] == 4 * cost["parameters"] == sum(weights.values())
    assert cost["training_flops"] == pytest.approx(3 * 10 * output.cost.flops)
    body_bytes = sum(size for address, size in saved_bytes.items() if address not in weights) - output.hidden.nbytes
    loss_bytes = 3 * output.logits.nbytes + model.head.weight.nbytes
    assert cost["memory"]["activations"] == pytest.approx(body_bytes + loss_bytes, rel=0.005)


def test_sharding_and_accumulation_lower_the_memory():
    replicated = tarry.dry_run(processes=4)["memory"]
    sharded = tarry.dry_run(processes=4, parallel="fsdp", accumulation=2)["memory"]
    assert sharded["optimizer"] * 4 == replicated["optimizer"]
    assert sharded["activations"] < 0.6 * replicated["activations"]


def test_a_dry_run_writes_nothing_and_knows_a_model_to_start_from(cli, run, tmp_path):
    status, out, _ = cli("train", "--from", run, "--out", tmp_path / "run", "--dry-run")
    assert (status, list(tmp_path.iterdir())) == (0, [])
    assert f"{sum(weight.numel() for weight in tarry.load(run).parameters()):,}" in out
    assert cli("train", "--processes", 2, "--steps", SMALL_RUN["steps"])[0] == 2


def test_a_dry_run_adds_a_method_as_training_would(run, trained):
    added = tarry.convert(trained, "sdt+eve", torch.arange(64)[None])
    parameters = sum(weight.numel() for weight in added.parameters())
    assert tarry.dry_run("sdt+eve", start_from=run)["parameters"] == parameters
    with pytest.raises(tarry.TarryError, match="would drop this model's sdt"):
        tarry.dry_run("satformer", start_from=run)


def test_a_dry_run_refuses_to_change_a_plain_modules_method_as_training_would(tmp_path):
    tarry.build("lstm", vocab_size=9, width=8).save(tmp_path)
    assert tarry.dry_run(start_from=tmp_path)["method"] == "lstm"
    with pytest.raises(tarry.TarryError, match="lstm is a whole model, and cannot become on-lstm"):
        tarry.dry_run("on-lstm", start_from=tmp_path)
