"""What is measured of finished runs."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.tasks.task import Task
from tarry.evaluation.report import evaluate_task
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.timing import Contender, race, warm_up
from tarry.study.material import Material
from tarry.training.folder import RunFolder

ROUNDS, MOST_DECODED = 9, 32
GATES = ("expected_gate", "unexpected_gate")


def scores(model: Model, material: Material) -> dict[str, Any]:
    """At the model's default budget."""
    if isinstance(material.scored, Task):
        causal, teacher_loss = evaluate_task(model, material.scored), None
    else:
        causal = score_rows(model, material.scored)
        teacher_loss = score_rows(model, material.scored, routing="teacher").loss if causal.layers else causal.loss
    names = ("loss", "bits_per_byte", "accuracy", "budget_realised", "flops_per_token", "kv_bytes_per_token", "levels")
    return {name: getattr(causal, name) for name in names} | {"teacher_loss": teacher_loss}


def history(folder: Path, tokens: int) -> dict[str, Any]:
    """From the run's log: its time, and curves as pairs of a step and a value."""
    lines = RunFolder(folder).metrics()
    steps = [line for line in lines if "tokens_per_second" in line]
    curves = {"validation_loss": [[x["step"], x["validation_loss"]] for x in lines if "validation_loss" in x]}
    for name in GATES:
        by_step = ((line["step"], [layer[name] for layer in line["layers"] if name in layer]) for line in steps)
        if points := [[step, statistics.mean(values)] for step, values in by_step if values]:
            curves[name] = points
    speed = statistics.median(line["tokens_per_second"] for line in steps)
    return {"training_seconds": tokens / max(1, speed), "curves": curves}


class _Reader(Contender):
    """Is given places in its own text, since tokenizers may differ."""

    def __init__(self, model: Model, ids: Tensor) -> None:
        super().__init__(model)
        self._ids = ids.flatten()

    def prefill(self, ids: Tensor) -> Any:
        return super().prefill(self._ids[ids % len(self._ids)])

    def decode(self, ids: Tensor) -> Any:
        return super().decode(self._ids[ids % len(self._ids)])


def speeds(models: Sequence[Model], materials: Sequence[Material]) -> list[dict[str, Any]]:
    """Milliseconds a token at batch 1, with all the models taking turns."""
    length = max(2, min(material.lesson.row_length for material in materials))
    decoded = min(MOST_DECODED, length // 2)
    places, context = torch.arange(ROUNDS * length).view(ROUNDS, 1, length), length - decoded
    readers = [_Reader(model, material.lesson.timed) for model, material in zip(models, materials, strict=True)]
    for reader in readers:
        warm_up(reader, places[0], context)
    return [
        {
            "decode_ms": 1000 * statistics.median(seconds.decode) / decoded,
            "prefill_ms": 1000 * statistics.median(seconds.prefill) / context,
            "path": reader.steps[-1].path,
        }
        for reader, seconds in zip(readers, race(readers, places, context), strict=True)
    ]
