"""The loop of optimiser steps. Each step is a function of the weights, the optimiser's state and its number."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.devices import bfloat16_pays
from tarry.errors import TarryError
from tarry.evaluation.routing_stats import RoutingStats
from tarry.model.core.trace import Measure
from tarry.progress import progress_bar
from tarry.training.folder import RunFolder
from tarry.training.interrupts import deferred_interrupt
from tarry.training.lesson import Lesson, Objective
from tarry.training.optimizer import Optimizer, rate_factor
from tarry.training.settings import StepSettings

logger = logging.getLogger(__name__)


def accumulate_gradients(
    model: Model,
    rows: Tensor,
    objective: Objective,
    settings: StepSettings,
    seed: int = 0,
    stats: RoutingStats | None = None,
    measures: list[Measure] | None = None,
) -> dict[str, float]:
    """Returns the loss, and each auxiliary loss before its weight. It adds to `stats` and `measures`."""
    mixed = settings.precision == "bfloat16" or (settings.precision == "auto" and bfloat16_pays(model.device))
    losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))
    for part in rows.to(model.device).tensor_split(settings.accumulation):
        share = len(part) / len(rows)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed):
            loss, output = objective(model, part, seed)
        if (total := loss + output.auxiliary_loss).requires_grad:  # not if no token met a part that trains
            (total * share).backward()
        for name, value in {"loss": loss, **{f"{k}_loss": v for k, v in output.trace.losses().items()}}.items():
            losses[name] += value.detach() * share
        if stats is not None:
            stats.add(output.trace)
        if measures is not None:
            measures += output.trace.measures
    return {name: float(value) for name, value in losses.items()}


@dataclass
class Loop:
    model: Model
    changing: Mapping[str, Tensor]  # the part of the model's state that a checkpoint must hold
    optimizer: Optimizer
    lesson: Lesson
    folder: RunFolder
    title: str = "training"

    def run(self, progress: bool) -> None:
        """From the folder's checkpoint, if it has one, to the last step."""
        settings = self.optimizer.settings
        start, state = self.folder.restore_checkpoint(self.changing)
        self.optimizer.restore(state)
        self.model.train()
        self.model.activation_checkpointing = settings.activation_checkpointing
        if start:
            logger.warning("resuming %s at step %d", self.folder.path, start)
        else:
            self._checkpoint(0)
        with (
            deferred_interrupt() as interrupted,
            progress_bar(self.title, settings.steps, show=progress, start=start) as advance,
            torch.random.fork_rng(devices=[]),
        ):
            for done in range(start + 1, settings.steps + 1):
                advance(done, f"loss {self._step(done):.3f}")
                if settings.validate_every and done % settings.validate_every == 0 and done < settings.steps:
                    self.validate(done)
                stop = interrupted.is_set()
                if stop or done % settings.checkpoint_every == 0 or done == settings.steps:
                    self._checkpoint(done)
                if stop:
                    raise KeyboardInterrupt
        if interrupted.is_set():  # during the last checkpoint
            raise KeyboardInterrupt
        self.model.eval()

    def validate(self, done: int) -> None:
        score = self.lesson.score(self.model, self.lesson.validation, None)
        quality = {"validation_loss": score.loss} | ({} if score.accuracy is None else {"accuracy": score.accuracy})
        self.folder.log(step=done, **quality, budget_realised=score.budget_realised, layers=score.layers)

    def _step(self, done: int) -> float:
        settings, step, began = self.optimizer.settings, done - 1, time.perf_counter()
        stats = RoutingStats() if done % settings.log_every == 0 or done in (1, settings.steps) else None
        seed = int(np.random.default_rng([settings.seed, step]).integers(2**32))
        torch.manual_seed(seed)  # for a user's part that draws from PyTorch's generator
        rows = self.lesson.batch(step, settings.batch_size, settings.seed)
        measures: list[Measure] = []
        losses = accumulate_gradients(self.model, rows, self.lesson.objective, settings, seed, stats, measures)
        gradient_norm = self.optimizer.clip()
        if not math.isfinite(sum(losses.values()) + gradient_norm):
            raise self._diverged("the loss or its gradient is", done)
        self.optimizer.step(step)
        self.model.after_step(done, settings.steps, measures)
        if stats is not None:
            tokens = len(rows) * self.lesson.row_length
            self.folder.log(
                step=done,
                tokens=done * tokens,
                **losses,
                gradient_norm=gradient_norm,
                rate_factor=rate_factor(step, settings),
                tokens_per_second=round(tokens / (time.perf_counter() - began)),
                layers=stats.by_layer(),
            )
        return losses["loss"]

    def _checkpoint(self, done: int) -> None:
        # The last update is not yet vouched for by a loss, and finite weights can still overflow in use.
        if done and not math.isfinite(self.lesson.score(self.model, self.lesson.validation[:1], None).loss):
            raise self._diverged("the loss is", done)
        self.folder.save_checkpoint(done, self.changing, self.optimizer.state())

    def _diverged(self, what: str, done: int) -> TarryError:
        return TarryError(
            f"{what} not finite at step {done}, and {self.folder.path} keeps the last good checkpoint; "
            "try a lower learning rate, in another folder"
        )
