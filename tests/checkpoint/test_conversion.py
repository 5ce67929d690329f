import pytest
import torch

import tarry
from tarry.testing import Subject


def test_a_name_that_would_drop_the_routing_is_refused(trained):
    with pytest.raises(tarry.TarryError, match=r"write sdt\+satformer to keep it, or dense\+satformer"):
        tarry.convert(trained, "satformer")
    assert tarry.convert(trained, "dense+satformer").budget_range == (1, 1)


def test_one_loop_goes_on_from_another():
    base = Subject("ln-cotformer", repeats=5).model
    model = tarry.convert(base, "adaptive-cotformer")
    assert model.depth.settings.repeats == 5
    assert all(x.equal(model.depth.state_dict()[name]) for name, x in base.depth.state_dict().items())
    assert tarry.convert(Subject("universal", repeats=2).model, "ln-cotformer").depth.settings.pass_norm


def test_thresholds_are_kept_only_under_the_same_routing(trained):
    assert tarry.convert(trained, "sdt+satformer").is_calibrated
    changed = tarry.convert(trained, "sdt", surprise_window=7)
    assert not changed.is_calibrated
    assert changed.depth.routes["1"].prior.up.weight is trained.depth.routes["1"].prior.up.weight


def test_an_added_convolution_starts_by_changing_nothing():
    base = Subject("deltanet", convolution=1)
    model = tarry.convert(base.model, "deltanet", convolution=4).eval()
    torch.testing.assert_close(model(base.ids).logits, base.logits(base.ids), atol=1e-4, rtol=1e-4)


def test_a_setting_that_removes_tensors_is_named(tmp_path):
    (model := tarry.build("eve", vocab_size=9)).save(tmp_path)
    with pytest.raises(tarry.TarryError, match="do not fit a change of stochastic"):
        tarry.load(tmp_path, settings={"stochastic": False})
    with pytest.raises(tarry.TarryError, match="or keep its settings"):
        tarry.convert(model, "eve", stochastic=False)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [("eve", {"initial_sigma": 1e-3}, "initial_sigma cannot be"), ("resformer", {"value_weights": "fixed"}, "never")],
)
def test_a_part_that_could_never_learn_is_refused(method, settings, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.convert(tarry.build(vocab_size=9), method, **settings)
