import json

import pytest
import torch
import transformers
from helpers import NEWER_FAMILIES, contents, tiny_transformers_model
from torch.testing import assert_close

import tarry
from tarry.testing import Subject

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "truncate": False, "original_max_position_embeddings": 256}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 4.0], "long_factor": [9.0] * 4}
IDS = torch.randint(61, (2, 90), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_transformers_agrees(model, folder):
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(reference).__module__.startswith("transformers.models")
    assert not any(report.values())
    assert_close(reference(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}),
        ("mistral", {"sliding_window": 7}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **YARN}}),
        *((family, config) for family, config in NEWER_FAMILIES.items() if family != "phi3"),
        ("phi3", {"pad_token_id": 0, "original_max_position_embeddings": 128, "rope_parameters": LONGROPE}),
    ],
)
def test_a_checkpoint_comes_back_out_as_its_own_family(tmp_path, family, config):
    tiny_transformers_model(family, **config).save_pretrained(tmp_path / "in")
    model = tarry.load(tmp_path / "in", device="cpu")
    assert tarry.export(model, tmp_path / "out") == family
    assert_transformers_agrees(model, tmp_path / "out")


def test_a_pruned_int8_model_exports_with_its_tokenizer(cli, corpus, tmp_path, trained):
    base = Subject("dense", vocab_size=257, context=128).model
    base.tokenizer = trained.tokenizer
    base.save(tmp_path / "base")
    tarry.retrofit(tmp_path / "base", "prune", data=corpus, out=tmp_path / "pruned", budget=0.5, validation_tokens=256)
    tarry.load(tmp_path / "pruned", weights="int8", device="cpu").save(tmp_path / "int8")
    status, out, _ = cli("export", tmp_path / "int8", "--out", tmp_path / "plain", "--json")
    assert (status, json.loads(out)["model_type"]) == (0, "qwen3")
    tarry.export(rounded := tarry.load(tmp_path / "int8", device="cpu"), tmp_path / "direct")
    assert contents(tmp_path / "direct") == contents(tmp_path / "plain")
    assert_transformers_agrees(rounded, tmp_path / "plain")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "plain")("Zoë 12").input_ids == list("Zoë 12".encode())
    assert transformers.AutoConfig.from_pretrained(tmp_path / "plain").eos_token_id == 256


@pytest.mark.parametrize(("base", "written"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("mixed", "float32")])
def test_by_default_an_export_is_as_narrow_as_it_can_be_without_rounding(cli, tmp_path, base, written):
    reference = tiny_transformers_model("gemma3_text", **NEWER_FAMILIES["gemma3_text"])
    reference.to(getattr(torch, base, torch.float32)).save_pretrained(source := tmp_path / "base")
    if base == "mixed":  # Its matrices are bfloat16, and its norms float32.
        tarry.load(source, weights="bfloat16", device="cpu").save(source := tmp_path / "mixed")
    assert cli("export", source, "--out", tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == written
    before, after = (tarry.load(folder, device="cpu").state_dict() for folder in (source, tmp_path / "out"))
    assert_close(after, before, atol=1e-6, rtol=0)


def test_what_transformers_lacks_is_refused_and_nothing_is_overwritten(run, trained, tmp_path):
    with pytest.raises(tarry.TarryError, match=r"has sdt.*tarry\.hf"):
        tarry.export(trained, tmp_path)
    with pytest.raises(tarry.TarryError, match="no family in transformers has"):
        tarry.export(tarry.build(vocab_size=9, ffn_bias=True), tmp_path)
    with pytest.raises(tarry.TarryError, match="holds a run"):
        tarry.export(tarry.build(vocab_size=9), run)
    assert not contents(tmp_path)


def test_quantize_saves_int8_and_export_says_that_it_cannot(cli, tmp_path):
    tiny_transformers_model("llama").save_pretrained(tmp_path / "base")
    assert cli("quantize", tmp_path / "base", "--out", tmp_path / "small")[0] == 0
    saved, rounded = (
        tarry.load(tmp_path / "small", device="cpu"),
        tarry.load(tmp_path / "base", weights="int8", device="cpu"),
    )
    assert (saved.weights, saved(IDS).logits.equal(rounded(IDS).logits)) == ("int8", True)
    status, _, notice = cli("export", tmp_path / "base", "--weights", "int8", "--out", tmp_path / "plain")
    assert (status, "writes its weights in float32" in notice) == (0, True)
