"""What an entrant will cost, from an untrained model; and the width at which it costs what another does."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tarry.checkpoint.model import Model, untrained
from tarry.devices import choose_device
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.decoder import calibrate
from tarry.study.material import Material
from tarry.study.plan import Entrant, Match
from tarry.training.costs import PASSES_IN_A_STEP, kept_tensors
from tarry.training.optimizer import Optimizer
from tarry.training.trainer import accumulate_gradients

PROBE_TOKENS = 512
TOLERANCE = 0.03


class Footprint(NamedTuple):
    parameters: int
    training_flops: float  # of a whole run
    training_bytes: int  # weights, gradients, the optimiser's state, and the activations that a step keeps
    step_seconds: float


def footprint(entrant: Entrant, material: Material) -> Footprint:
    model, run, lesson = _untrained(entrant, material), entrant.run, material.lesson
    optimizer, rows = Optimizer(model, run, pretrained=False), lesson.batch(0, run.batch_size, 0)
    model.activation_checkpointing = run.activation_checkpointing
    with kept_tensors() as kept:
        part = rows.tensor_split(run.accumulation)[0]
        accumulate_gradients(model, part, lesson.objective, run.model_copy(update={"accumulation": 1}))
    optimizer.step(0)
    weights = list(model.parameters())
    kept |= {weight.data_ptr(): weight.nbytes for weight in weights}
    held = sum(kept.values()) + sum(own.nbytes for own in (*weights, *optimizer.state().values()))
    began = time.perf_counter()
    accumulate_gradients(model, rows, lesson.objective, run)
    optimizer.step(0)
    seconds = time.perf_counter() - began
    return Footprint(sum(weight.numel() for weight in weights), _training_flops(entrant, material), held, seconds)


def matched(entrant: Entrant, match: Match, wanted: float, material: Material) -> Entrant:
    """With its layers and heads as they were. The width comes near, and the feed-forward width makes up the rest."""
    shape, measure = entrant.config.shape, MEASURES[match]
    unit = 2 * shape.heads  # a head's size is even

    def sized(width: int, ffn_width: int) -> Entrant:
        head_size = 2 * max(1, round(shape.head_size * width / shape.width / 2))
        return entrant.changed({"model.width": width, "model.ffn_width": ffn_width, "model.head_size": head_size})

    width, ffn_width, cost = shape.width, shape.ffn_width, measure(entrant, material)
    if cost == wanted:
        return entrant
    for _ in range(6):  # cost grows at most with the square of the width, so this closes in from one side
        if (nearer := unit * max(1, round(width * (wanted / cost) ** 0.5 / unit))) == width:
            break
        width, ffn_width = nearer, max(1, round(shape.ffn_width * nearer / shape.width))
        cost = measure(sized(width, ffn_width), material)
    slope = (measure(sized(width, 2 * ffn_width), material) - cost) / ffn_width
    result = sized(width, max(1, ffn_width + round((wanted - cost) / slope)) if slope > 0 else ffn_width)
    if abs((share := measure(result, material) / wanted) - 1) > TOLERANCE:
        raise TarryError(f"{entrant.label} comes no nearer than {share:.0%} in {match}; use a wider model")
    return result


def _untrained(entrant: Entrant, material: Material) -> Model:
    config = ModelConfig.parse(entrant.method, entrant.config.values(), {"vocab_size": material.tokenizer.vocab_size})
    return untrained(config, material.tokenizer, seed=0).to(choose_device(entrant.run.device))


def _sample(material: Material) -> tuple[Tensor, Tensor | None]:
    ids, mask = material.lesson.calibration
    every = max(1, ids.numel() // PROBE_TOKENS)
    return ids[::every], None if mask is None else mask[::every]


def _parameters(entrant: Entrant, material: Material) -> int:
    return sum(weight.numel() for weight in _untrained(entrant, material).parameters())


def _flops_per_token(model: Model, material: Material, teacher: bool) -> float:
    with torch.no_grad():
        output = model.eval()(*_sample(material), logits="none", routing="teacher" if teacher else "causal")
    return output.cost.flops / output.cost.tokens + 2 * model.head.weight.numel()


def _training_flops(entrant: Entrant, material: Material) -> float:
    tokens = entrant.run.steps * entrant.run.batch_size * material.lesson.row_length
    return PASSES_IN_A_STEP * tokens * _flops_per_token(_untrained(entrant, material), material, teacher=True)


def _inference_flops(entrant: Entrant, material: Material) -> float:
    """At the default budget. Where that is the method's own rule, training will change it."""
    calibrate(model := _untrained(entrant, material), *_sample(material))
    return _flops_per_token(model, material, teacher=False)


MEASURES: dict[str, Callable[[Entrant, Material], float]] = {
    "parameters": _parameters,
    "training-flops": _training_flops,
    "inference-flops": _inference_flops,
}
