"""The stages that all retrofits share: text, fit, tuning, calibration and the closing table."""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state
from tarry.data.sources import TextSource
from tarry.evaluation.budgets import budget_table
from tarry.evaluation.results import Evaluation
from tarry.evaluation.scoring import score_rows
from tarry.model.decoder import calibrate
from tarry.retrofitting.distillation import Tuning
from tarry.retrofitting.lora import adapted
from tarry.retrofitting.recipe import Recipe
from tarry.retrofitting.sample_text import write_sample
from tarry.retrofitting.settings import RetrofitSettings
from tarry.training.corpus import Corpus, prepare_corpus
from tarry.training.data import TrainingData
from tarry.training.folder import SAMPLE, RunFolder
from tarry.training.settings import DataSettings
from tarry.training.trainer import Trainer

logger = logging.getLogger(__name__)

TIMED_TOKENS = 64
# Every fourth row or so: held-out rows then come from as many documents as possible.
HELD_OUT = DataSettings(held_out=0.25, held_out_stretches=1024)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    base: Model
    run: RetrofitSettings
    length: int  # of a row
    folder: RunFolder
    progress: bool

    def announce(self, model: Model, writes_text: bool) -> None:
        """Estimate the time from that of one pass, with each stage's work as a rough multiple of a pass."""
        if not self.progress:
            return
        run, rows = self.run, torch.zeros(max(1, 512 // self.length), self.length + 1, dtype=torch.long)
        score_rows(self.base, rows)  # the first pass is slow
        began = time.monotonic()
        tokens = score_rows(self.base, rows).tokens
        seconds_per_token = (time.monotonic() - began) / tokens
        tuning = run.steps * run.batch_size * self.length * (3.3 if run.objective == "distil" else 2.3)
        others = 2.5 * run.sample_tokens * writes_text + 3 * run.calibration_tokens + 7 * run.validation_tokens
        minutes = math.ceil((self.recipe.passes(model, run) + tuning + others) * seconds_per_token / 60)
        logger.warning("this takes about %d min here; if it is stopped, the same command resumes", minutes)

    def corpus(self, source: TextSource | None) -> Corpus:
        corpus = prepare_corpus(
            self.folder,
            source or self._own_text(),
            self.base.require_tokenizer(),
            HELD_OUT,
            length=self.length,
            calibration_tokens=self.run.calibration_tokens,
            validation_tokens=self.run.validation_tokens,
            progress=self.progress,
        )
        if (tokens := len(corpus.training) * self.length) < self.run.fit_tokens / 4:
            logger.warning("only %d tokens to fit on; give more text for a better and surer result", tokens)
        return corpus

    def carry_out(self, model: Model, corpus: Corpus) -> tuple[Model, dict[str, Any]]:
        """The finished model, and what there is to report."""
        base_score = score_rows(self.base, corpus.validation)  # now, since tuning may change the weights it shares
        for frozen in (self.base, model.embedding, model.blocks, model.norm, model.head):
            frozen.requires_grad_(False)
        model = self.recipe.fit(model.eval(), corpus, self.run, self.folder, self.progress)
        if self.run.steps:
            self._tune(model, corpus)
        return model, self.folder.group.on_rank_zero(lambda: self._measure(model, corpus, base_score))

    def _measure(self, model: Model, corpus: Corpus, base_score: Evaluation) -> dict[str, Any]:
        model.default_budget = None
        calibrate(model, corpus.calibration[:, :-1], progress=self.progress)
        table = budget_table(model, corpus.validation, TIMED_TOKENS, self.progress, base=(self.base, base_score))
        return {
            "method": self.recipe.name,
            "weights": model.weights,
            "method_default": model.default_budget,
            "share_of_layers": model.config.shape.layers / self.base.config.shape.layers,
            "held_out_tokens": base_score.tokens,
            "budgets": [asdict(row) for row in table],
            **self.recipe.findings,
        }

    def _own_text(self) -> TextSource:
        path = self.folder.path / SAMPLE
        write = partial(write_sample, path, self.base, self.run.sample_tokens, self.length, self.run.seed)
        self.folder.group.on_rank_zero(lambda: None if path.exists() else write(self.progress))
        source = TextSource(path)
        source.name = "the model's own text"
        return source

    def _tune(self, model: Model, corpus: Corpus) -> None:
        run, lora = self.run, self.run.backbone == "lora"
        objective = Tuning(self.recipe.forward, self.base if run.objective == "distil" else None)
        self.recipe.new_parts(model.requires_grad_(run.backbone == "full")).requires_grad_(True)
        with adapted(model, run.lora_rank, run.lora_alpha, run.learning_rate, run.seed) if lora else nullcontext():
            frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}

            def changing() -> dict[str, torch.Tensor]:
                return {name: tensor for name, tensor in distinct_state(model).items() if name not in frozen}

            Trainer(model, changing, run, TrainingData.of_text(corpus, objective), self.folder).run(self.progress)
