"""On a pretrained model, MoD, SDT and STT exempt the first token and the sensitive layers."""

import pytest
import torch

import tarry
from tarry.model.core.trace import linear_macs
from tarry.testing import Subject

ROUTED = ["mod", "sdt", "stt", "stt-dynamic"]


def selections(model, ids, **options):
    with torch.no_grad():
        return {site.layer: x for site, x in model(ids, **options).trace.signal("selected").items()}


@pytest.mark.parametrize("method", ROUTED)
@pytest.mark.parametrize("routing", ["causal", "teacher"])
@torch.no_grad()
def test_the_first_token_is_treated_as_by_the_base(method, routing):
    subject = Subject("dense")
    model = tarry.convert(subject.model, method)
    tarry.calibrate(model, subject.ids)
    budget = model.budget_range[0] if routing == "causal" else None
    logits, base_logits = model(subject.ids, budget=budget, routing=routing).logits, subject.logits(subject.ids)
    torch.testing.assert_close(logits[:, 0], base_logits[:, 0], atol=1e-4, rtol=0)
    assert not torch.allclose(logits[:, 1:], base_logits[:, 1:], atol=0.01)


def test_the_first_token_is_left_out_of_the_moving_mean():
    subject = Subject("sdt", runs_first_token=True)
    changes = subject.run(subject.ids).trace.signal("unexpected_change")
    # The second token is the only one in its window, so its static error is also the mean: CU = (1 - m) D_st.
    updates = []
    subject.model.depth.routes["1"].gate.register_forward_pre_hook(lambda _, inputs: updates.append(inputs[0]))
    subject.run_on(False, subject.ids)
    static_error = updates[0].view(*subject.ids.shape, -1)[:, 1].square().mean(-1)
    multiplier = torch.nn.functional.softplus(subject.model.depth.routes["1"].gate.raw_multiplier.detach())
    torch.testing.assert_close(next(iter(changes.values()))[:, 1], (1 - multiplier) * static_error, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ROUTED)
def test_a_spared_layer_skips_tokens_only_once_the_other_skips_all(method):
    subject = Subject(method)
    model, ids = tarry.convert(subject.model, method, spared_layers=[3]), subject.random_ids(8, 32)
    tarry.calibrate(model, ids)
    lowest, ceiling = model.budget_range[0], model.depth.thresholds.ceiling
    unspared = subject.model.budget_range[0]
    assert lowest < unspared if method == "sdt" else lowest == unspared  # A spared layer of SDT skips its prior.
    for share, expected in ((0.75, (0.5, 1)), (0.25, (0, 0.5))):
        selected = selections(model, ids, budget=lowest + share * (ceiling - lowest))
        assert (selected[1].mean().item(), selected[3].mean().item()) == pytest.approx(expected, abs=2 / ids.numel())
    assert selections(model, ids, routing="teacher")[3].all()
    if method != "stt-dynamic":
        assert model.default_budget == pytest.approx(lowest + 0.75 * (ceiling - lowest), abs=1e-5)


@pytest.mark.parametrize(("decide_by", "layers"), [("router", [1, 5]), ("gate", [1, 3, 5])])
def test_a_spared_layer_of_sdt_pays_for_its_prior_only_if_its_gate_decides(decide_by, layers):
    subject, unspared = (Subject("sdt", layers=6, decide_by=decide_by, spared_layers=spared) for spared in ([3], []))
    output, depth = subject.run(subject.ids), subject.model.depth
    assert [site.layer for site in output.trace.signal("gate")] == layers
    saved = unspared.run(subject.ids).cost.routing_macs - output.cost.routing_macs
    assert saved == (3 - len(layers)) * linear_macs(depth.routes["3"].prior) * subject.ids.numel()


def test_spared_layers_give_way_in_reverse_order():
    subject = Subject("mod", routed_layers="all", spared_layers=[2, 0, 3])
    tarry.calibrate(subject.model, subject.ids)
    lowest, ceiling = subject.model.budget_range[0], subject.model.depth.thresholds.ceiling
    selected = selections(subject.model, subject.ids, budget=lowest + 0.625 * (ceiling - lowest))
    assert [int(selected[layer].sum()) for layer in range(4)] == pytest.approx([96, 0, 96, 48], abs=1)


@pytest.mark.parametrize(
    ("method", "scales", "routed", "spared"),
    [("stt", [1, 0.3, 0, 1], (1, 2), (1,)), ("mod", [1, 1, 0.3, 0], (2, 3), (2,)), ("sdt", [1, 0, 0, 1], (1, 3), (3,))],
)
def test_a_retrofit_routes_the_layers_that_matter_least(base, prose, tmp_path, method, scales, routed, spared):
    model = tarry.load(base, device="cpu")
    with torch.no_grad():
        for block, scale in zip(model.blocks, scales, strict=True):
            for projection in block.output_maps():
                projection.weight.mul_(scale)
    model.save(tmp_path / "base")
    small = {"data": prose, "steps": 1, "validation_tokens": 256, "calibration_tokens": 256}
    tarry.retrofit(tmp_path / "base", method, out=tmp_path / "run", **small)
    settings = tarry.load(tmp_path / "run").config.settings[method]
    assert (settings.routed_layers, settings.spared_layers) == (routed, spared)
    with pytest.raises(tarry.TarryError, match="holds another run"):
        tarry.retrofit(tmp_path / "base", method, out=tmp_path / "run", spared_layers=[], **small)


@pytest.mark.parametrize(("layers", "spared"), [(2, 0), (6, 2)])
def test_the_spared_half_rounds_up_but_leaves_a_layer_to_route(prose, tmp_path, layers, spared):
    shape = {"layers": layers, "width": 32, "context": 32}
    tarry.train("dense", data=prose, out=tmp_path / "base", steps=1, validation_tokens=256, **shape)
    small = {"data": prose, "steps": 1, "validation_tokens": 256, "calibration_tokens": 256}
    tarry.retrofit(tmp_path / "base", "mod", out=tmp_path / "run", **small)
    assert len(tarry.load(tmp_path / "run").config.settings["mod"].spared_layers) == spared


@pytest.mark.parametrize("layers", [[2], [1, 3], [1, 1]])
def test_spared_layers_are_some_of_the_routed(layers):
    with pytest.raises(tarry.TarryError, match=r"list some of the routed layers \[1, 3\], once each"):
        tarry.build("sdt", vocab_size=9, spared_layers=layers)
