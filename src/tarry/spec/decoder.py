"""The spec of the methods that are parts of the Transformer decoder."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.conversion import config_with_method, converted, defaults_when_added, fit_added_parts
from tarry.checkpoint.model import Model
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.rows import Batch
from tarry.data.tasks.task import Task
from tarry.errors import TarryError
from tarry.model.config import ModelConfig, method_name
from tarry.model.core.cache import Cache
from tarry.model.core.layers import INIT_STD, matrices
from tarry.model.core.losses import token_cross_entropies
from tarry.model.core.shape import size_preset
from tarry.model.decoder import Routing, calibrate
from tarry.model.output import Output
from tarry.model.registry import axis_of, find
from tarry.model.unused import unused_in_model
from tarry.settings import Settings, Unused, in_section, no_effect
from tarry.spec.base import MEASURED_IDS, HeldOut, ModelSpec, Source
from tarry.spec.objectives import LossTerms, Objective, answer_loss, count_targets, next_token_loss

RANDOM_VALUES = 1 << 20  # The buffer that a measured model's matrices share repeats this many random values.


class DecoderSpec(ModelSpec[ModelConfig, Model]):
    family = "decoder"
    training_routing = "teacher"
    has_budgets = True
    suits_bfloat16 = True

    def name(self) -> str:
        return method_name(self.sections())

    def description(self) -> tuple[Any, str, Mapping[str, Any]]:
        return find(self.method), axis_of(find(self.method)), {}

    def sections(self) -> dict[str, type[Settings]]:
        return ModelConfig.sections(self.method)

    def new_config(self, size: str, tokenizer: Tokenizer | None, *settings: Mapping[str, Any]) -> ModelConfig:
        return ModelConfig.parse(self.method, {"model": size_preset(size)}, *settings)

    def continued_config(self, base: ModelConfig, method: str, settings: Mapping[str, Any]) -> ModelConfig:
        return config_with_method(base, method, defaults_when_added(base, method), settings)

    def continued(self, base: Model, method: str, settings: Mapping[str, Any], seed: int) -> Model:
        return converted(base, method, settings, seed)

    @torch.no_grad()
    def model_to_measure(self, config: ModelConfig) -> Model:
        """Its matrices, other than the embedding and the head, are all views of one random buffer."""
        model = Model(config)  # Its weights are allocated but not initialised.
        shared_weights = [module.weight for _, module in matrices(model) if module not in (model.embedding, model.head)]
        largest_size = max(weight.numel() for weight in shared_weights)
        buffer = (INIT_STD * torch.randn(RANDOM_VALUES)).repeat(-(-largest_size // RANDOM_VALUES))
        for weight in shared_weights:
            weight.data = buffer[: weight.numel()].view_as(weight)
        for weight in model.parameters():
            if weight.data_ptr() == buffer.data_ptr():
                continue
            if weight.ndim > 1:
                weight[:MEASURED_IDS].normal_(std=INIT_STD)
            else:
                weight.nan_to_num_().clamp_(-10, 10)  # Uninitialised memory may hold anything.
        return model.train()

    @torch.no_grad()
    def init_for_training(self, model: Model) -> None:
        """Every block starts as the identity, which trains markedly faster."""
        for block in model.block_list():
            for projection in block.output_maps():
                projection.weight.zero_()

    def init_from_data(
        self, model: Model, base: Model | None, held_out: HeldOut, sample: Callable[[int], Tensor]
    ) -> None:
        if base is not None:
            fit_added_parts(model, base, *held_out)

    def objective(self, source: Source) -> tuple[Objective, LossTerms]:
        return (answer_loss, len) if isinstance(source, Task) else (next_token_loss, count_targets)

    def unused_in_run(self, config: ModelConfig, steps: int, source: Source | None, base: ModelConfig | None) -> Unused:
        unused: Unused = {}
        for name, settings in config.settings.items():
            unused |= in_section(name, find(name).unused_in_run(settings, steps))
        return unused | unused_in_model(config, base)

    def calibrate(self, model: Model, held_out: HeldOut, progress: bool = False) -> None:
        calibrate(model, *held_out, progress=progress)

    def check_routing(self, model: Model, hold: bool, is_teacher: bool) -> None:
        if (hold or is_teacher) and not model.depth.calibration_runs:
            raise TarryError(no_effect("hold" if hold else "teacher routing", f"on {self.method}, which has no router"))

    def token_losses(
        self, model: Model, batch: Batch, index: int, *, budget: float | None, routing: Routing, **options: Any
    ) -> tuple[Tensor, Output]:
        output = model(batch.ids, batch.mask, budget=budget, logits="none", routing=routing, **options)
        head = model.head_at(budget) if routing == "causal" else model.head
        hidden, targets = batch.scored(output.hidden), batch.targets.to(model.device)
        return token_cross_entropies(head, hidden, targets, model.head.out_features), output

    def state_bytes(self, cache: Cache) -> int:
        return sum(slot.state.nbytes for row in cache.row_list for slot in row.state_slots if slot.kv is None)
