"""Every registered method inherits these tests."""

import pytest

import tarry
from tarry.testing import CHECKS, Subject

ORDERED = ("stick-breaking", "path", "deltanet")
VARIANTS = [
    ("dense", {"tied": True, "qk_norm": False, "qkv_bias": True, "ffn_bias": True, "windows": [5, 0, 5, 1]}),
    ("mod", {"routed_layers": "all", "capacity": 0.25, "update_weight": "sigmoid", "decide_by": "score"}),
    ("mod", {"routed_layers": [2], "windows": [6, 6, 6, 6]}),
    ("sdt", {"decide_by": "gate", "beta_schedule": "learned", "surprise_window": 5}),
    ("sdt", {"routed_layers": [2], "capacity": 0.8, "surprise_window": 1}),
    ("stt", {"routed_layers": [1, 2, 3], "causal_weight": "one", "surprise_window": 5}),
    ("predictive", {"keys": "drop", "routed_layers": [1, 2], "ffn_bias": True}),
    ("predictive", {"router": "random", "windows": [4, 0, 4, 0]}),
    ("cotformer", {"repeats": 2, "layers_after": 1, "depth_embedding": "table", "windows": [5, 0, 5, 1]}),
    ("adaptive-cotformer", {"repeats": 4, "layers_before": 0, "layers_after": 2}),
    ("sut", {"repeats": 3, "halting_threshold": 0.7, "experts": 3, "attention_experts": 3}),
    ("early-exit", {"exits": [1, 3], "tied": True}),
    ("mod+moe", {"experts": 3, "active_experts": 1}),
    ("satformer", {"gate_function": "softmax-sigmoid", "gate_bias": True, "reading_layers": 2, "start_shut": True}),
    ("mod+resformer", {"value_weights": "learned", "routed_layers": [0, 2]}),
    ("denseformer", {"dilation": 2, "period": 2}),
    ("muddformer", {"normalised_mix": False, "reallocate": True}),
    ("cotformer+hyper-connections", {"streams": 2, "dynamic_connections": False, "repeats": 2}),
    ("mod+eve", {"memory": True, "learned_prior": True}),
    ("eve", {"unit_mean": "swiglu", "homeostat": False}),
    ("eve", {"stochastic": False, "memory": True}),
    *((method, {}) for method in ("sdt+satformer", "cotformer+satformer", "stt+eve", "sdt+satformer+eve")),
    *((method, {}) for method in ("sdt+deltanet", "mod+stick-breaking")),
    (
        "predictive+stick-breaking+path+deltanet",
        {name: {"mixer_layers": [layer]} for layer, name in enumerate(ORDERED)},
    ),
    ("deltanet", {"convolution": 1, "negative_eigenvalues": True, "readout_bias": True, "mixer_layers": [0, 3]}),
]
CASES = [pytest.param(method, {}, id=method) for method in tarry.methods()] + [
    pytest.param(method, settings, id=f"{method}({','.join(settings)})") for method, settings in VARIANTS
]


@pytest.mark.parametrize("clause", CHECKS)
@pytest.mark.parametrize(("method", "settings"), CASES)
def test_contract(method, settings, clause):
    CHECKS[clause](Subject(method, **settings))


@pytest.mark.parametrize("clause", CHECKS)
def test_contract_of_exits_by_confidence(clause):
    """Apart from the others, because it decodes part by part."""
    CHECKS[clause](Subject("early-exit", decide_by="confidence", exits=[1, 2]))


@pytest.mark.parametrize(("method", "settings"), CASES)
def test_decoding_is_native(method, settings):
    subject = Subject(method, **settings)
    for hold in (False, True):
        assert subject.run(subject.ids[:, :1], cache=subject.model.new_cache(), hold=hold).path == "native"
