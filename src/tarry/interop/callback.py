"""What `train` does around its steps, for transformers' Trainer: schedules, controllers and calibration."""

from typing import Any

import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from tarry.errors import TarryError
from tarry.interop.causal_lm import TarryForCausalLM
from tarry.model.decoder import calibrate
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup
from tarry.training.trainer import gathered_measures

CALIBRATION_TOKENS = 8192


class TarryCallback(TrainerCallback):
    def __init__(self) -> None:
        self._model: TarryForCausalLM | None = None
        self._has_changed = False  # since it was calibrated; some methods keep their thresholds through a step

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        if _ours(model) is None:
            return
        if args.fsdp or args.deepspeed:
            raise TarryError("Trainer cannot shard a Tarry model; use torchrun -m tarry train --set parallel=fsdp")
        if args.neftune_noise_alpha:
            raise TarryError("a Tarry model does not support NEFTune; leave neftune_noise_alpha out")
        if args.ddp_find_unused_parameters is None:  # a layer may get no token
            args.ddp_find_unused_parameters = True

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        self._model = _ours(model)
        if self._model is not None:
            if self._model.tarry.weights == "int8":
                raise TarryError("int8 weights cannot be trained; load the model with weights='float32'")
            self._model.measures = []

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if (model := self._model) is not None:
            group = ProcessGroup(dist.get_rank(), dist.get_world_size()) if args.world_size > 1 else SINGLE_PROCESS
            measures, model.measures = gathered_measures(model.measures or [], model.tarry, group), []
            model.tarry.after_step(state.global_step, state.max_steps, measures)
            self._has_changed = True
            self.on_epoch_end(args, state, control, **others)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._calibrate(others["train_dataloader"])

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._calibrate(others["train_dataloader"])
        if self._model is not None:
            self._model.measures = None

    def _calibrate(self, loader: Any) -> None:
        """On the first training examples, read past the loader so that its order is not disturbed."""
        if self._model is None or not self._has_changed:
            return
        rows, tokens, self._has_changed = [], 0, False
        for example in loader.dataset:
            batch = loader.collate_fn([example])
            ids, mask = batch["input_ids"][0], batch.get("attention_mask")
            rows.append(ids if mask is None else ids[mask[0].bool()])
            if (tokens := tokens + len(rows[-1])) >= CALIBRATION_TOKENS:
                break
        padded = pad_sequence(rows, batch_first=True, padding_value=-1)
        calibrate(self._model.tarry, padded, padded >= 0)


def _ours(model: Any) -> TarryForCausalLM | None:
    """It may be inside an adapter's wrapper."""
    return next((own for own in getattr(model, "modules", tuple)() if isinstance(own, TarryForCausalLM)), None)
