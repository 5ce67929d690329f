"""The stages that all recipes share: preparing text, fitting, tuning, calibrating, and choosing the default budget."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint import format
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state
from tarry.data.sources import TextSource
from tarry.evaluation.budgets import budget_table
from tarry.evaluation.scoring import score_rows
from tarry.model.decoder import calibrate
from tarry.retrofitting.comparison import Comparison
from tarry.retrofitting.default_budget import lowest_budget_within, requested_limit
from tarry.retrofitting.distillation import TuningLoss
from tarry.retrofitting.recipe import Recipe
from tarry.retrofitting.sample_text import generate_sample
from tarry.retrofitting.settings import LONGEST_CONVERSATION, RetrofitSettings
from tarry.training.corpus import Corpus, prepare_corpus
from tarry.training.data import TrainingData
from tarry.training.folder import SAMPLE, RunFolder
from tarry.training.lora import lora_adapters
from tarry.training.settings import DataSettings
from tarry.training.trainer import Trainer

logger = logging.getLogger(__name__)

TIMED_TOKENS = 128  # tokens decoded to measure the speed at each budget
HELD_OUT_STRETCHES = 1024  # With this many, the held-out rows come from as many documents as possible.


@dataclass(frozen=True)
class RetrofitJob:
    recipe: Recipe
    base: Model
    settings: RetrofitSettings
    sequence_length: int
    folder: RunFolder
    progress: bool

    def log_time_estimate(self, model: Model, generates_text: bool) -> None:
        """Time one forward pass, and count each stage's work as a rough multiple of it."""
        if not self.progress:
            return
        settings, length = self.settings, self.sequence_length
        rows = torch.zeros(max(1, 512 // length), length + 1, dtype=torch.long)
        score_rows(self.base, rows)  # The first pass is slow, so it is not timed.
        start_time = time.monotonic()
        tokens = score_rows(self.base, rows).tokens
        seconds_per_token = (time.monotonic() - start_time) / tokens

        generating = 2.5 * settings.sample_tokens if generates_text else 0
        fitting = self.recipe.fit_cost(model, settings)
        tuning = settings.steps * settings.batch_size * length * (3.3 if settings.objective == "distil" else 2.3)
        measuring = 3 * settings.calibration_tokens + 7 * settings.validation_tokens
        minutes = math.ceil((generating + fitting + tuning + measuring) * seconds_per_token / 60)
        logger.warning("this takes about %d min here; if it is stopped, the same command resumes", minutes)

    def prepare_corpus(self, source: TextSource | None, model: Model) -> Corpus:
        """Tokenise and split the text. Without a source, the model generates the text."""
        corpus = prepare_corpus(
            self.folder,
            source or self._generated_text(model if self.recipe.student_writes_sample else self.base),
            self.base.require_tokenizer(),
            DataSettings(held_out=self.recipe.held_out, held_out_stretches=HELD_OUT_STRETCHES),
            length=self.sequence_length,
            calibration_tokens=self.settings.calibration_tokens,
            validation_tokens=self.settings.validation_tokens,
            progress=self.progress,
            vocab_size=model.config.shape.vocab_size,
            conversation_length=self.settings.row_length(model.config.shape.context, LONGEST_CONVERSATION),
        )
        training_tokens = len(corpus.training) * (corpus.training.length - 1)
        if training_tokens < self.settings.fit_tokens / 4:
            logger.warning("only %d tokens to fit on; give more text for a more reliable result", training_tokens)
        return corpus

    def comparison(self, corpus: Corpus) -> Comparison:
        """Call it before tuning, which may change weights that the base shares."""
        return Comparison(self.base, corpus.validation, head_changes=self.settings.backbone == "full")

    def fit_and_evaluate(self, model: Model, corpus: Corpus, comparison: Comparison) -> tuple[Model, dict[str, Any]]:
        """Returns the fitted, tuned and calibrated model, and the run's result."""
        for module in (self.base, model.embedding, model.blocks, model.norm, model.head):
            module.requires_grad_(False)
        model = self.recipe.fit(model.eval(), corpus, self.settings, self.folder, self.progress)
        if self.settings.steps:
            self._tune(model, corpus)
        return model, self.folder.group.on_rank_zero(lambda: self._calibrate_and_evaluate(model, corpus, comparison))

    def finish(self, model: Model, comparison: Comparison, result: dict[str, Any]) -> dict[str, Any]:
        """Choose the model's default budget, save the model, and return the result with that budget added."""
        base_row, *table = result["budgets"]
        if limit := requested_limit(self.settings, base_row["loss"]):
            model.default_budget = lowest_budget_within(
                limit, lambda budget: getattr(comparison.at(model, budget), limit.score), model.budget_range[0], table
            )
        elif model.budget_range[0] < 1:
            model.default_budget = self.settings.budget or result["method_default"]
        divergence = float(comparison.at(model, model.default_budget).kl_divergence.mean())
        format.save(self.folder.path, model, model.tokenizer)
        result = result | {"default_budget": model.default_budget, "kl_divergence": divergence}
        self.folder.finish(result)
        return result

    def _generated_text(self, writer: Model) -> TextSource:
        path, settings = self.folder.path / SAMPLE, self.settings

        def generate_unless_stored() -> None:
            if not path.exists():
                length = self.sequence_length
                generate_sample(path, writer, settings.sample_tokens, length, settings.seed, self.progress)

        self.folder.group.on_rank_zero(generate_unless_stored)
        source = TextSource(path)
        source.name = "the model's own text"
        return source

    def _tune(self, model: Model, corpus: Corpus) -> None:
        settings = self.settings
        objective = TuningLoss(self.recipe.tuning_forward, self.base if settings.objective == "distil" else None)
        model.requires_grad_(settings.backbone == "full")
        self.recipe.added_modules(model).requires_grad_(True)
        with ExitStack() as stack:
            if settings.backbone == "lora":
                stack.enter_context(
                    lora_adapters(model, settings.lora_rank, settings.lora_alpha, settings.learning_rate, settings.seed)
                )
            frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}

            def unfrozen_state() -> dict[str, Tensor]:
                return {name: tensor for name, tensor in distinct_state(model).items() if name not in frozen}

            data = TrainingData.from_corpus(corpus, objective)
            Trainer(model, unfrozen_state, settings, data, self.folder).run(self.progress)

    def _calibrate_and_evaluate(self, model: Model, corpus: Corpus, comparison: Comparison) -> dict[str, Any]:
        model.default_budget = None  # This restores the method's default, which tuning may have replaced.
        calibrate(model, *corpus.calibration_inputs(), progress=self.progress)
        table = budget_table(
            model,
            corpus.validation,
            TIMED_TOKENS,
            self.progress,
            (self.base, comparison.base_score),
            score=lambda model, _, budget: comparison.at(model, budget).evaluation,
            timed_rows=corpus.timed_rows(),
        )
        return {
            "method": self.recipe.name,
            "weights": model.weights,
            "method_default": model.default_budget,
            "share_of_layers": model.config.shape.layers / self.base.config.shape.layers,
            "held_out_tokens": comparison.base_score.tokens,
            "budgets": [asdict(row) for row in table],
            **self.recipe.extra_results,
        }
