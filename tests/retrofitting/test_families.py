import pytest
import torch
from helpers import NEWER_FAMILIES, save_instruct_model

import tarry
from tarry.model.core.losses import kl_divergences
from tarry.retrofitting.prune import without_layers
from tarry.training.layerwise import embedded, plain_context

SIZES = {"sequence_length": 32, "fit_tokens": 1024, "calibration_tokens": 256, "validation_tokens": 64, "device": "cpu"}


@pytest.fixture(params=NEWER_FAMILIES)
def base(request, tmp_path):
    return save_instruct_model(tmp_path / "base", request.param, **NEWER_FAMILIES[request.param])


@pytest.fixture
def ids(corpus):
    return torch.tensor(list(corpus.read_bytes()[:256])).view(8, 32)


@pytest.mark.parametrize("method", ["predictive", "channels"])
def test_a_retrofit_is_its_base_at_budget_1_and_decodes_natively_below(base, corpus, ids, method):
    result = tarry.retrofit(base, method, data=corpus, out=base.parent / "run", budget=0.7, **SIZES)
    model, dense = (tarry.load(folder, device="cpu") for folder in (result["folder"], base))
    with torch.no_grad():
        full, routed = (
            kl_divergences(model(ids, budget=budget).logits, dense(ids).logits).mean() for budget in (1, 0.7)
        )
    assert full < min(routed, 0.01)
    assert {row["path"] for row in result["budgets"]} == {"native"}


def test_a_stand_in_with_nearly_every_neuron_gives_nearly_its_steps_update(base, corpus, ids):
    tarry.retrofit(base, "predictive", data=corpus, out=base.parent / "run", stand_in_width=0.98, **SIZES)
    model = tarry.load(base.parent / "run", device="cpu")
    with torch.no_grad():
        (tokens,), block = embedded(model, ids, 256), model.blocks[0]
        tokens = block.mix(tokens, plain_context(tokens))
        update = block.feed_forward(tokens, plain_context(tokens)).hidden - tokens.hidden
        assert (model.depth.skippable_steps()[1].stand_in(tokens.hidden) - update).norm() < 0.1 * update.norm()


@torch.no_grad()
def test_pruning_leaves_each_layer_its_positions_and_window(base, ids):
    model = tarry.load(base, device="cpu")
    for layer in model.blocks[0].output_maps():
        layer.weight.zero_()
    torch.testing.assert_close(without_layers(model, [0])(ids).logits, model(ids).logits)
