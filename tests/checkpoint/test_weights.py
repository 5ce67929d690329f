import sys

import pytest
import torch
from helpers import tiny_transformers_model
from safetensors.torch import load_file, save_file

import tarry
from tarry.checkpoint.conversion import with_method
from tarry.checkpoint.tensors import distinct_state, fill, write_tensors
from tarry.evaluation import machine
from tarry.model.core.layers import dense_weight
from tarry.model.core.losses import cross_entropy
from tarry.testing import Subject


def size(model):
    return sum(tensor.nbytes for tensor in distinct_state(model).values())


def stored_as(subject, weights, folder):
    subject.model.save(folder)
    return tarry.load(folder, weights=weights, device="cpu")


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
@pytest.mark.parametrize("method", tarry.methods())
@torch.no_grad()
def test_rounded_weights_run_natively_and_equal_the_same_values_in_float32(method, weights, tmp_path):
    subject = Subject(method, tied=True, qkv_bias=True)
    model = stored_as(subject, weights, tmp_path / "wide")
    model.save(tmp_path / "narrow")
    dequantized = tarry.load(tmp_path / "narrow", weights="float32", device="cpu")
    native = model(subject.ids, budget=subject.budget)
    with tarry.use_kernels(False):
        twins = [twin(subject.ids, budget=subject.budget).logits for twin in (model, dequantized)]
    assert (model.weights, dequantized.weights, native.path) == (weights, "float32", "native")
    torch.testing.assert_close([native.logits] * 2, twins, atol=2e-4, rtol=0)
    assert 1e-4 < (native.logits - subject.logits(subject.ids)).abs().median() < 0.05


def test_int8_takes_a_quarter_with_stand_ins_and_the_tied_head(tmp_path):
    subject = Subject("predictive", tied=True, width=256, ffn_width=512)
    model = stored_as(subject, "int8", tmp_path)
    assert size(model) < 0.27 * size(subject.model)
    assert model.head.weight is model.embedding.weight
    assert model.head.scales is model.embedding.scales
    dense = with_method(model, "dense", {}, seed=0)
    assert dense.blocks[0].ffn.up.weight is model.blocks[0].ffn.up.weight
    assert dense(subject.ids).logits.equal(model(subject.ids, budget=1).logits)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_loading_holds_one_stored_tensor_at_a_time(tmp_path):
    path, cpu = tmp_path / "model.safetensors", torch.device("cpu")
    tensors = {str(number): torch.ones(1 << 20) for number in range(50)}
    write_tensors(path, tensors)
    machine.reset_peak_memory(cpu)
    before = machine.peak_memory(cpu)
    fill(tensors, [path])
    assert machine.peak_memory(cpu) - before < path.stat().st_size / 4


def test_each_value_is_within_half_a_level_even_in_odd_rows(tmp_path):
    subject = Subject("dense")
    with torch.no_grad():
        subject.model.head.weight[:3] *= torch.tensor([[0], [1e-30], [1e30]])
    head, exact = stored_as(subject, "int8", tmp_path).head, subject.model.head.weight
    assert ((dense_weight(head, torch.float32) - exact).abs() <= 0.505 * exact.abs().amax(1, keepdim=True) / 127).all()


def test_a_model_saved_as_int8_stays_int8_and_overwrites_no_wider_one(tmp_path):
    model = stored_as(Subject("sdt"), "int8", tmp_path / "wide")
    model.save(tmp_path / "narrow")
    torch.testing.assert_close(
        tarry.load(tmp_path / "narrow", device="cpu").state_dict(), model.state_dict(), atol=0, rtol=0
    )
    with pytest.raises(tarry.TarryError, match="would round the float32"):
        model.save(tmp_path / "wide")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("head.scales"), "head.weight .* is quantized"),
        (lambda tensors: tensors.update({"head.scales": torch.ones(3)}), "which do not fit it"),
    ],
)
def test_int8_without_its_scales_is_refused(tmp_path, damage, message):
    stored_as(Subject("dense"), "int8", tmp_path / "wide").save(tmp_path / "narrow")
    damage(tensors := {name: x.clone() for name, x in load_file(tmp_path / "narrow/model.safetensors").items()})
    save_file(tensors, tmp_path / "narrow/model.safetensors")
    for weights in ("int8", "float32"):
        with pytest.raises(tarry.TarryError, match=message):
            tarry.load(tmp_path / "narrow", weights=weights)


def test_a_weight_that_is_not_finite_is_not_hidden_by_rounding(tmp_path):
    subject = Subject("dense")
    subject.model.head.weight.data[0, 0] = torch.nan
    with pytest.raises(tarry.TarryError, match=r"head\.weight .* not finite"):
        stored_as(subject, "int8", tmp_path)


@torch.no_grad()
def test_a_hugging_face_checkpoint_loads_as_int8(tmp_path):
    reference, ids = tiny_transformers_model("qwen2", tie_word_embeddings=True), torch.arange(40)[None]
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tarry.load(tmp_path, weights="int8", device="cpu")(ids).logits - reference(ids).logits).abs().mean() < 0.03


def test_bfloat16_matrices_still_take_gradients(tmp_path):
    subject = Subject("dense")
    models = subject.model, stored_as(subject, "bfloat16", tmp_path)
    for model in models:
        cross_entropy(model.head, model(subject.ids).hidden.flatten(0, 1), subject.ids.flatten()).backward()
    torch.testing.assert_close(*(model.head.weight.grad.float() for model in models), atol=1e-3, rtol=0)
