"""The loop of optimiser steps. Each step is a function of the weights, the optimiser's state and its number."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from tarry.checkpoint.model import Model
from tarry.devices import bfloat16_pays
from tarry.errors import TarryError
from tarry.evaluation.routing_stats import RoutingStats
from tarry.model.core.trace import Measure
from tarry.progress import progress_bar
from tarry.training.data import Objective, TrainingData
from tarry.training.folder import RunFolder
from tarry.training.interrupts import deferred_interrupt
from tarry.training.optimizer import Optimizer, rate_factor
from tarry.training.parallel import Parallelism, parallelism_for
from tarry.training.process_group import ProcessGroup
from tarry.training.settings import StepSettings
from tarry.training.tensorboard import writer_type

logger = logging.getLogger(__name__)


def check_can_step(settings: StepSettings, group: ProcessGroup) -> None:
    if settings.tensorboard:
        writer_type()
    if settings.batch_size < group.size:
        raise TarryError(f"a batch_size of {settings.batch_size} cannot feed {group.size} processes; use fewer")


def accumulate_gradients(
    model: Model,
    rows: Tensor,
    objective: Objective,
    settings: StepSettings,
    seed: int = 0,
    stats: RoutingStats | None = None,
    measures: list[Measure] | None = None,
    spread: Parallelism | None = None,
) -> dict[str, float]:
    """Returns the loss, and each auxiliary loss before its weight. It adds to `stats` and `measures`.

    Every process is given the whole batch, and gets the results of all.
    """
    mixed = settings.precision == "bfloat16" or (settings.precision == "auto" and bfloat16_pays(model.device))
    losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))
    spread, seen, measured = spread or Parallelism(), RoutingStats(), list[Measure]()

    def weighted_loss(part: Tensor) -> Tensor:
        share = len(part) / len(rows)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed):
            loss, output = objective(model, part.to(model.device), seed)
        for name, value in {"loss": loss, **{f"{k}_loss": v for k, v in output.trace.losses().items()}}.items():
            losses[name] += value.detach() * share
        if stats is not None:
            seen.add(output.trace)
        measured.extend(output.trace.measures)
        return (loss + output.auxiliary_loss) * share

    for part in (parts := spread.parts(rows, settings.accumulation)):
        spread.backward(partial(weighted_loss, part), is_last=part is parts[-1])
    totals = Counter[str]()
    for own, routing in spread.group.gather(({name: float(value) for name, value in losses.items()}, seen)):
        totals.update(own)
        if stats is not None:
            stats.merge(routing)
    if measures is not None:
        measures += gathered_measures(measured, model, spread.group)
    return dict(totals)


def gathered_measures(measures: list[Measure], model: Model, group: ProcessGroup) -> list[Measure]:
    """So that controllers act alike in every process."""
    if group.size == 1:
        return measures
    parts: list[nn.Module] = list(model.parts())
    sent = [(parts.index(own.part), own.name, own.total.cpu(), own.tokens) for own in measures]
    received = chain.from_iterable(group.gather(sent))
    return [Measure(parts[at], name, total.to(model.device), tokens) for at, name, total, tokens in received]


@dataclass
class Trainer:
    model: Model
    changing: Callable[[], Mapping[str, Tensor]]  # the part of the model's state that a checkpoint must hold
    settings: StepSettings
    lesson: TrainingData
    folder: RunFolder
    pretrained: bool = True
    title: str = "training"

    def run(self, progress: bool) -> None:
        """From the folder's checkpoint, if it has one, to the last step."""
        settings, group = self.settings, self.folder.group
        with closing(parallelism_for(group, self.model, settings.parallel)) as self._spread:
            start = self._start()
            with (
                deferred_interrupt() as interrupted,
                progress_bar(self.title, settings.steps, show=progress, start=start) as advance,
                torch.random.fork_rng(devices=[]),
            ):
                for done in range(start + 1, settings.steps + 1):
                    advance(done, f"loss {self._step(done):.3f}")
                    if settings.validate_every and done % settings.validate_every == 0 and done < settings.steps:
                        group.on_rank_zero(partial(self.validate, done))
                    stop = any(group.gather(interrupted.is_set()))
                    if stop or done % settings.checkpoint_every == 0 or done == settings.steps:
                        self._checkpoint(done)
                    if stop:
                        raise KeyboardInterrupt
        if any(group.gather(interrupted.is_set())):  # during the last checkpoint
            raise KeyboardInterrupt
        del self._spread, self._optimizer
        self.model.eval()

    def validate(self, done: int) -> None:
        score = self.lesson.score(self.model, self.lesson.validation, None)
        quality = {"validation_loss": score.loss} | ({} if score.accuracy is None else {"accuracy": score.accuracy})
        self.folder.log(step=done, **quality, budget_realised=score.budget_realised, layers=score.layers)

    def _start(self) -> int:
        """Returns the steps already done."""
        with self._spread.changing():
            start = self.folder.checkpoint.restore(self.changing())
        self._optimizer = Optimizer(self.model, self.settings, self.pretrained, self._spread.shards)
        self.folder.group.each(partial(self._optimizer.restore, self.folder.checkpoint.optimizer_state()))
        self.model.train()
        self.model.activation_checkpointing = self.settings.activation_checkpointing
        if self.settings.tensorboard:
            self.folder.mirror_metrics()
        if start:
            logger.warning("resuming %s at step %d", self.folder.path, start)
        else:
            self._checkpoint(0)
        return start

    def _step(self, done: int) -> float:
        settings, step, began = self.settings, done - 1, time.perf_counter()
        stats = RoutingStats() if done % settings.log_every == 0 or done in (1, settings.steps) else None
        seed = int(np.random.default_rng([settings.seed, step]).integers(2**32))
        torch.manual_seed(seed)  # for a user's part that draws from PyTorch's generator
        rows, objective = self.lesson.batch(step, settings.batch_size, settings.seed), self.lesson.objective
        measures: list[Measure] = []
        losses = accumulate_gradients(self.model, rows, objective, settings, seed, stats, measures, self._spread)
        gradient_norm = self._optimizer.clip()
        if not math.isfinite(sum(losses.values()) + gradient_norm):
            raise self._diverged("the loss or its gradient is", done)
        self._optimizer.step(step)
        with self._spread.changing():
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
        row = self.lesson.validation[:1]
        if done and not math.isfinite(
            self.folder.group.on_rank_zero(lambda: self.lesson.score(self.model, row, None).loss)
        ):
            raise self._diverged("the loss is", done)
        self.folder.checkpoint.save(done, self.changing(), self._optimizer.state(), self._spread)

    def _diverged(self, what: str, done: int) -> TarryError:
        return TarryError(
            f"{what} not finite at step {done}, and {self.folder.path} keeps the last good checkpoint; "
            "try a lower learning rate, in another folder"
        )
