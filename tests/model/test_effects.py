"""Each setting of each method changes what a tiny model computes, exactly when it is not declared unused."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Literal, get_args, get_origin
from zlib import crc32

import pytest
import torch

import tarry
from tarry.checkpoint.model import Model, untrained
from tarry.checkpoint.networks import all_methods
from tarry.model.plain.network import Inputs
from tarry.model.unused import unused_in_model
from tarry.spec.lookup import new_config
from tarry.spec.objectives import next_token_loss, plain_loss
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

VOCABULARY = 260
DECODER = {"width": 16, "heads": 4, "kv_heads": 2, "head_size": 4, "ffn_width": 24, "layers": 4}
SMALLER = {"experts": 3, "attention_experts": 3, "slots": 3, "draws": 2, "components": 2, "transitions": 1, "chunk": 2}
# Another value, for the settings where halving the present one gives none or leaves the model as it is.
OTHER_VALUES = {
    **dict.fromkeys(("routed_layers", "mixer_layers", "exits", "dense_layers"), (1,)),
    **{"window_head_size": 6, "key_heads": 1, "active_experts": 3, "ffn_widths": (8, 8, 16, 8)},
    **{"spared_layers": (3,), "router": "random", "router_settings": (("router_learning_rate", 0.1),)},
    **{"windows": (0, 3, 0, 0), "nope_layers": (1,), "rope_ramp": (1.0, 3.0), "rope_divisors": (2.0, 3.0)},
    **{"kl_targets": (2.0, 3.0), "band": (2.0, 3.0), "control_warmup": 400, "control_every": 7, "surprise_window": 3},
    **{
        "exact_logits": 128,
        "predictor_factor": 0.5,
        "halting_threshold": 0.4,
        "annealed_share": 0.999,
        "head_size": 6,
        "gate_threshold": 0.9,
    },
}
NEED_ANOTHER = {"eve.unit_mean", "deltanet.key_heads", "model.window_head_size"}  # Other cases set that one.
UNCHANGED = {"vocab_size", "context"}  # These limit the inputs.
YARN = {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_ramp": (0.0, 2.0)}
WITH_SHAPE = [
    ("dense", {}),
    ("dense", YARN | {"windows": (3, 3, 0, 3), "window_rope_theta": 50.0, "qk_norm": False}),
    ("dense", {"rope_scaling": "linear", "rope_factor": 4.0, "heads": 1, "kv_heads": 1}),
    ("dense", YARN | {"windows": (3, 3, 3, 3), "window_rope_theta": 50.0}),
    ("dense", YARN | {"nope_layers": (0, 1, 2, 3)}),
    ("deltanet+moe", YARN | {"readout_bias": True, "expert_width": 8}),
    ("deltanet", {"mixer_layers": (1, 2)}),
    ("convolution", {"taps": 2}),
    ("deltanet+gated-moe", {"state_heads": 2, "state_size": 6, "expert_width": 8}),
    ("path+eve", {"units": 8}),
    ("stick-breaking", {"layers": 2}),
    ("predictive+moe", {"expert_width": 8}),
    ("sut", {"repeats": 2, "heads": 8, "head_size": 8}),
]
WITHOUT_SHAPE = [
    *((method, {}) for method in all_methods()),
    ("mod", {"decide_by": "score"}),
    ("sdt", {"decide_by": "gate", "beta_schedule": "learned"}),
    ("stt", {"beta_schedule": "cosine"}),
    ("predictive", {"router": "random"}),
    ("early-exit", {"decide_by": "confidence"}),
    ("universal", {"repeats": 1, "layers_before": 1, "layers_after": 1}),
    ("ln-cotformer", {"repeats": 1, "layers_before": 1, "depth_embedding": "table"}),
    ("moa+moe", {"experts": 1, "active_experts": 1, "attention_experts": 1, "active_attention_experts": 1}),
    ("eve", {"stochastic": False}),
    ("eve", {"unit_mean": "swiglu", "homeostat": False, "thermostat": False, "band_loss": 0.0, "kl_weight": 0.0}),
    ("satformer", {"layers": 1}),
    ("muddformer", {"layers": 1}),
    ("denseformer", {"period": 5}),
    ("muddformer+moe", {"expert_width": 8}),
    ("lstm", {"layers": 1}),
    ("lstm", {"inputs": Inputs(task="listops")}),
    ("som", {"inputs": Inputs(has_trees=True)}),
    ("udgn", {"graph": "uniform"}),
    ("avo", {"transitions": 0}),
    ("trufl", {"dequantiser": "uniform"}),
]


def tiny_config(method, settings):
    settings = dict(settings)
    inputs, is_decoder = settings.pop("inputs", None), method.partition("+")[0] in tarry.methods()
    config = new_config(method, "tiny", None, {"vocab_size": VOCABULARY} | (DECODER if is_decoder else {"width": 8}))
    names = {name for section in config.by_section.values() for name in type(section).model_fields}
    config = config.changed({name: value for name, value in SMALLER.items() if name in names} | settings)
    return replace(config, inputs=inputs) if inputs else config


def other_values(name, field, value):
    if name in OTHER_VALUES:
        return [OTHER_VALUES[name]]
    if get_origin(field.annotation) is Literal:
        return [choice for choice in get_args(field.annotation) if choice != value]
    if isinstance(value, bool):
        return [not value]
    if re.search(r"\bint\b", str(field.annotation)):
        return [2 * value, value // 2] if value else [1, 2]
    return [value / 2 if value else 0.03]


def changes(config, with_shape):
    """Yields each setting's full name, with the valid configs that differ in it alone."""
    for section, settings in config.by_section.items():
        for name, field in type(settings).model_fields.items():
            if section != "model" or (with_shape and name not in UNCHANGED):
                key, changed = f"{section}.{name}", []
                for value in other_values(name, field, getattr(settings, name)):
                    with suppress(tarry.TarryError):
                        other = config.changed({key: value})
                        changed.append(untrained(other, None, 0).config)
                yield key, [other for other in changed if other != config]


def behaviour(config):
    """Yields losses, logits and costs: when scoring, in two steps late in a run, and after those."""
    model, random = untrained(config, None, 0), torch.Generator()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.add_(torch.randn(weight.shape, generator=random.manual_seed(crc32(name.encode()))), alpha=0.2)
    ids, is_decoder = torch.randint(VOCABULARY, (2, 9), generator=random.manual_seed(0)), isinstance(model, Model)
    rows = ids
    if not is_decoder and config.is_classifier:
        rows = torch.stack([ids, torch.full_like(ids, -1).index_fill(1, torch.tensor(8), 5)], 2)
    elif not is_decoder and config.inputs.has_trees:
        rows = torch.stack([ids, ids.roll(-1, 1), torch.tensor([0, 1, 1, 1, 4, 1, 1, 7, 1]).expand(2, -1)], 2)

    def scores():
        torch.manual_seed(0)
        with torch.no_grad():
            if not is_decoder:
                return plain_loss(model.eval(), rows if config.is_classifier else ids, 0)[0].item(), model(
                    ids
                ).logits.tolist()
            outputs = [model.eval()(ids, routing="teacher")]
            if model.budget_range[0] < 1:
                model.depth.calibration_runs = 2
                tarry.calibrate(model, ids)
                outputs.append(model(ids, budget=sum(model.budget_range) / 2))
            else:
                outputs.append(model(ids))
        return [(output.logits.tolist(), output.cost) for output in outputs]

    yield scores()
    settings = StepSettings(optimizer="adamw", precision="float32")
    optimizer, objective = Optimizer(model.train(), settings, False), next_token_loss if is_decoder else plain_loss
    for step in (300, 310):
        torch.manual_seed(step)
        losses = accumulate_gradients(model, rows, objective, settings, measures=(measures := []))
        optimizer.step(step)
        model.after_step(step, settings.steps, measures)
        yield losses
    yield scores()


def cases(pairs, with_shape):
    return [pytest.param(*pair, with_shape, id=f"{pair[0]}({','.join(pair[1])})") for pair in pairs]


@pytest.mark.parametrize(("method", "settings", "with_shape"), cases(WITH_SHAPE, True) + cases(WITHOUT_SHAPE, False))
def test_a_setting_has_an_effect_unless_it_is_declared_unused(method, settings, with_shape):
    config = tiny_config(method, settings)
    of_training = {name for section in config.by_section.values() for name in section.training_names()}
    wrong = []
    with tarry.use_kernels(False):
        before = list(behaviour(config))
        for key, others in changes(config, with_shape):
            if not (others or settings or key in NEED_ANOTHER):
                wrong.append(f"{key} needs an entry in OTHER_VALUES")
            for other in others:
                same = (ours == theirs for ours, theirs in zip(before, behaviour(other), strict=True))
                scores_alike = next(same)
                is_idle = scores_alike and all(same)
                declared = [key in unused_in_model(each) for each in (config, other)]
                if (not any(declared)) if is_idle else all(declared):
                    wrong.append(f"{key} has {'no' if is_idle else 'an'} effect")
                # beta_start also fills a tensor, which a saved model brings with it.
                if key.partition(".")[2] in of_training and not scores_alike and not key.endswith("beta_start"):
                    wrong.append(f"{key} acts outside training")
    assert not wrong
