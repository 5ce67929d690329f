"""A callback for transformers' Trainer that advances a model's schedules and controllers, and calibrates it."""

from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from tarry.data.rows import ABSENT, stack_rows
from tarry.errors import TarryError
from tarry.interop.causal_lm import TarryForCausalLM
from tarry.model.decoder import calibrate
from tarry.training.parallel import gather_measures
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup

CALIBRATION_TOKENS = 8192


class TarryCallback(TrainerCallback):
    def __init__(self) -> None:
        self._model: TarryForCausalLM | None = None
        # `model.is_calibrated` cannot tell us this, because some methods keep their old thresholds through a step.
        self._needs_calibration = False

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if _find_tarry_model(model) is None:
            return
        if args.fsdp or args.deepspeed:
            raise TarryError("Trainer cannot shard a Tarry model; use torchrun -m tarry train --set parallel=fsdp")
        if args.neftune_noise_alpha:
            raise TarryError("a Tarry model does not support NEFTune; leave neftune_noise_alpha out")
        if args.ddp_find_unused_parameters is None:  # Every token may skip a layer.
            args.ddp_find_unused_parameters = True

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._model = _find_tarry_model(model)
        if self._model is not None:
            if self._model.tarry.weight_format.is_quantized:
                weights = self._model.tarry.weights
                raise TarryError(f"{weights} weights cannot be trained; load the model with weights='float32'")
            self._model.measures = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (model := self._model) is None:
            return
        group = ProcessGroup(dist.get_rank(), dist.get_world_size()) if args.world_size > 1 else SINGLE_PROCESS
        measures = gather_measures(model.measures or [], model.tarry, group)
        model.measures = []
        model.tarry.after_step(state.global_step, state.max_steps, measures)
        self._needs_calibration = True
        self.on_epoch_end(args, state, control, **kwargs)  # Trainer may also evaluate or save after a step.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._calibrate(kwargs["train_dataloader"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._calibrate(kwargs["train_dataloader"])
        if self._model is not None:
            self._model.measures = None

    def _calibrate(self, loader: Any) -> None:
        """Calibrate on the first training examples. Reading the dataset directly leaves the loader's order alone."""
        if self._model is None or not self._needs_calibration:
            return
        self._needs_calibration = False
        rows, tokens = [], 0
        for example in loader.dataset:
            batch = loader.collate_fn([example])
            ids, mask = batch["input_ids"][0], batch.get("attention_mask")
            rows.append(ids if mask is None else ids[mask[0].bool()])
            tokens += len(rows[-1])
            if tokens >= CALIBRATION_TOKENS:
                break
        padded = stack_rows(rows)
        calibrate(self._model.tarry, padded, padded != ABSENT)


def _find_tarry_model(model: Any) -> TarryForCausalLM | None:
    """Returns the Tarry model, which may be inside an adapter's wrapper, or None for any other model."""
    modules = model.modules() if hasattr(model, "modules") else ()
    return next((module for module in modules if isinstance(module, TarryForCausalLM)), None)
