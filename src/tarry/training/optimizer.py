"""The optimiser of a run: parameter groups, learning rates and their schedule, and gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tarry.devices import prefers_bfloat16
from tarry.kernels.isa import cpu_has_bfloat16
from tarry.model.core.part import ParameterGroup
from tarry.model.trainable import Trainable
from tarry.spec.lookup import spec_of
from tarry.training.muon import Muon
from tarry.training.settings import StepSettings
from tarry.training.shards import full_tensor, is_sharded, shard_like

MASTER_WEIGHT_KEY = "float32"  # A checkpoint stores a master weight under this key, beside the optimiser's own state.
MIN_BFLOAT16_WIDTH = 256  # On a CPU, a narrower model loses as much to conversions as its products gain.


def trains_in_bfloat16(model: Trainable, settings: StepSettings) -> bool:
    """Most CPUs emulate bfloat16 products, several times slower than they do float32 ones."""
    if settings.precision != "auto" or not spec_of(model.config).suits_bfloat16:
        return settings.precision == "bfloat16"
    if model.device.type == "cpu":
        return model.config.shape.width >= MIN_BFLOAT16_WIDTH and cpu_has_bfloat16()
    return prefers_bfloat16(model.device)


def rate_factor(step: int, settings: StepSettings) -> float:
    """Returns the learning rate at a step, as a fraction of its peak. Steps count from 0."""
    warmup_steps = round(settings.warmup * settings.steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (settings.steps - warmup_steps)
    decay = min(1.0, 2 * (1 - progress)) if settings.schedule == "trapezoid" else (1 + math.cos(math.pi * progress)) / 2
    return settings.final_rate + (1 - settings.final_rate) * decay


def _algorithm_and_peak_rate(
    weight: nn.Parameter, group: ParameterGroup | None, model: Trainable, settings: StepSettings, pretrained: bool
) -> tuple[str, float]:
    """`group` is the parameter group that a method declares for this weight, or None for the backbone."""
    if group is not None:  # From scratch the backbone changes fast, and a router needs a high rate to keep up.
        return "adamw", group.learning_rate or (1e-3 if pretrained else 1e-2)
    uses_muon = (settings.optimizer or ("adamw" if pretrained else "muon")) == "muon"
    width = model.config.shape.width
    rate = settings.learning_rate or (0.02 if uses_muon else 0.4 / width) * (0.1 if pretrained else 1)
    if not uses_muon:
        return "adamw", rate
    # Muon's rate is on a different scale from AdamW's, so it is rescaled for the weights that stay with AdamW.
    if weight is model.head.weight:
        return "adamw", rate * 32 / width
    if any(weight is embedding.weight for embedding in model.embeddings()):
        return "adamw", rate * 3
    return ("muon", rate) if weight.ndim == 2 else ("adamw", rate / 4)


class Optimizer:
    """Muon or AdamW for the blocks' matrices, and AdamW for everything else."""

    def __init__(
        self,
        model: Trainable,
        settings: StepSettings,
        pretrained: bool,
        shards: Mapping[int, nn.Parameter] | None = None,
    ) -> None:
        """Under FSDP, `shards` maps the id of a weight to this process's shard, which is updated in its place."""
        self.settings = settings
        declared_groups = {id(weight): group for group in model.parameter_groups() for weight in group.parameters}

        # Small updates would round away in bfloat16, so such a weight is updated through a float32 master copy.
        self._master_weights: dict[str, Tensor] = {}  # A float32 weight is its own master.
        self._low_precision_weights: dict[str, Tensor] = {}
        self._clip_groups: dict[str, list[nn.Parameter]] = defaultdict(list)
        masters_by_hyperparameters = defaultdict(list)
        for name, weight in model.named_parameters():
            if not weight.requires_grad:
                continue
            local_weight = (shards or {}).get(id(weight), weight)
            if local_weight.dtype == torch.float32:
                self._master_weights[name] = local_weight
            else:
                self._master_weights[name] = local_weight.detach().float()
                self._low_precision_weights[name] = local_weight
            group = declared_groups.get(id(weight))
            self._clip_groups[group.name if group else "backbone"].append(local_weight)
            algorithm, peak_rate = _algorithm_and_peak_rate(weight, group, model, settings, pretrained)
            decay = settings.weight_decay if weight.ndim >= 2 else 0.0
            # Fused AdamW cannot mix sharded and ordinary tensors in one group.
            hyperparameters = algorithm, peak_rate, decay, is_sharded(local_weight)
            masters_by_hyperparameters[hyperparameters].append(self._master_weights[name])

        param_groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for (algorithm, peak_rate, decay, _), masters in masters_by_hyperparameters.items():
            param_groups[algorithm].append(
                {"params": masters, "lr": peak_rate, "peak_lr": peak_rate, "weight_decay": decay}
            )
        cpu_multiplies_bfloat16 = (
            model.device.type == "cpu" and trains_in_bfloat16(model, settings) and cpu_has_bfloat16()
        )
        self._optimizers: list[torch.optim.Optimizer] = [
            Muon(groups, in_bfloat16=cpu_multiplies_bfloat16)
            if algorithm == "muon"
            else torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
            for algorithm, groups in param_groups.items()
        ]

    def clip(self) -> float:
        """Clip each parameter group's gradient, and return the norm of the whole gradient before clipping.

        Groups are clipped separately, so that a large gradient in a router does not shrink the backbone's update.
        """
        norms = []
        for weights in self._clip_groups.values():
            replicated = [weight for weight in weights if not is_sharded(weight)]
            sharded = [weight for weight in weights if is_sharded(weight)]
            norm = torch.hypot(_gradient_norm(replicated), _gradient_norm(sharded))
            nn.utils.clip_grads_with_norm_(replicated, self.settings.clip, norm)
            nn.utils.clip_grads_with_norm_(sharded, self.settings.clip, norm)
            norms.append(norm)
        return float(torch.stack(norms).norm())

    @torch.no_grad()
    def step(self, step: int) -> None:
        """Update the weights at this step's learning rate, and clear their gradients. Steps count from 0."""
        for name, weight in self._low_precision_weights.items():
            self._master_weights[name].grad = None if weight.grad is None else weight.grad.float()
            weight.grad = None
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor(step, self.settings)
            optimizer.step()
            optimizer.zero_grad()
        for name, weight in self._low_precision_weights.items():
            weight.copy_(self._master_weights[name])

    def state_bytes(self) -> int:
        """Returns the size that the state will have after a step: one tensor per weight for Muon, two for AdamW."""
        return sum(
            master.nbytes * (1 if isinstance(optimizer, Muon) else 2) for optimizer, master in self._owned_weights()
        )

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint must hold, each named `<weight's name>/<key>`."""
        state = {f"{name}/{MASTER_WEIGHT_KEY}": self._master_weights[name] for name in self._low_precision_weights}
        for name, master in self._master_weights.items():
            for optimizer in self._optimizers:
                state |= {f"{name}/{key}": tensor for key, tensor in optimizer.state.get(master, {}).items()}
        return state

    @torch.no_grad()
    def restore(self, state: Iterable[tuple[str, Tensor]]) -> None:
        """Load what `state` returned. Call it after the model's weights are restored."""
        # A checkpoint of a float32 run has no master copies, and may be resumed in bfloat16.
        for name, weight in self._low_precision_weights.items():
            self._master_weights[name].copy_(weight)
        optimizer_of = {id(master): optimizer for optimizer, master in self._owned_weights()}
        for stored_name, tensor in state:
            name, _, key = stored_name.rpartition("/")
            master = self._master_weights[name]
            local_tensor = shard_like(master, tensor.to(master.device)).clone()
            if key == MASTER_WEIGHT_KEY:
                master.copy_(local_tensor)
            else:
                optimizer_of[id(master)].state[master][key] = local_tensor

    def _owned_weights(self) -> Iterator[tuple[torch.optim.Optimizer, Tensor]]:
        """Yield each master weight with the optimiser that updates it."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for master in group["params"]:
                    yield optimizer, master


def _gradient_norm(weights: Iterable[nn.Parameter]) -> Tensor:
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return full_tensor(nn.utils.get_total_norm(gradients)).float().cpu()
