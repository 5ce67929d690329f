"""Which parameters move how fast."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tarry.model.decoder import Decoder
from tarry.training.muon import Muon
from tarry.training.settings import StepSettings
from tarry.training.shards import is_sharded, split_like, whole


def rate_factor(step: int, settings: StepSettings) -> float:
    """The share of the peak learning rate at a step, which counts from 0."""
    warmup = round(settings.warmup * settings.steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (settings.steps - warmup)
    left = min(1.0, 2 * (1 - progress)) if settings.schedule == "trapezoid" else (1 + math.cos(math.pi * progress)) / 2
    return settings.final_rate + (1 - settings.final_rate) * left


class Optimizer:
    """Muon or AdamW for the blocks' matrices, and AdamW for the rest and for the parts' own groups."""

    def __init__(
        self, model: Decoder, settings: StepSettings, pretrained: bool, shards: Mapping[int, nn.Parameter] | None = None
    ) -> None:
        """`shards` are moved in place of the weights with those ids."""
        self.settings = settings
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        held = {name: (shards or {}).get(id(weight), weight) for name, weight in trained.items()}
        # Small updates round away in bfloat16, so such a weight is stepped through a float32 copy.
        self._named = {name: w if w.dtype == torch.float32 else w.detach().float() for name, w in held.items()}
        self._copies = {name: (w, self._named[name]) for name, w in held.items() if w is not self._named[name]}
        parts = reversed(list(model.parts()))  # so that a part has the last word on those within it
        offered = {id(w): group for part in parts for group in part.parameter_groups() for w in group.parameters}
        muon = (settings.optimizer or ("adamw" if pretrained else "muon")) == "muon"
        width = model.config.shape.width
        rate = settings.learning_rate or (0.02 if muon else 0.4 / width) * (0.1 if pretrained else 1)

        self.groups: dict[str, list[nn.Parameter]] = defaultdict(list)  # each is clipped on its own
        members = defaultdict(list)
        for name, weight in trained.items():
            group, decay = offered.get(id(weight)), settings.weight_decay if weight.ndim >= 2 else 0.0
            self.groups[group.name if group else "backbone"].append(held[name])
            if group:  # from scratch, a router has a fast-moving backbone to keep up with
                kind, peak = "adamw", group.learning_rate or (1e-3 if pretrained else 1e-2)
            elif not muon:
                kind, peak = "adamw", rate
            elif weight is model.head.weight:  # beside Muon, whose rate is on another scale, these want their own
                kind, peak = "adamw", rate * 32 / width
            elif weight is model.embedding.weight:
                kind, peak = "adamw", rate * 3
            else:
                kind, peak = ("muon", rate) if weight.ndim == 2 else ("adamw", rate / 4)
            members[kind, peak, decay, is_sharded(held[name])].append(self._named[name])

        by_kind: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for (kind, peak, decay, _), weights in members.items():
            by_kind[kind].append({"params": weights, "lr": peak, "peak": peak, "weight_decay": decay})
        self._optimizers: list[torch.optim.Optimizer] = [
            Muon(groups) if kind == "muon" else torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
            for kind, groups in by_kind.items()
        ]

    def clip(self) -> float:
        """Returns the norm of the whole gradient. Clipping apart keeps a causal router from slowing the backbone."""
        norms = []
        for weights in self.groups.values():
            kinds = [[w for w in weights if is_sharded(w) == kind] for kind in (False, True)]
            parts = [
                whole(nn.utils.get_total_norm([w.grad for w in own if w.grad is not None])).float().cpu()
                for own in kinds
            ]
            norms.append(torch.hypot(*parts))
            for own in kinds:
                nn.utils.clip_grads_with_norm_(own, self.settings.clip, norms[-1])
        return float(torch.stack(norms).norm())

    def state_bytes(self) -> int:
        """Once it has stepped."""
        return sum(
            weight.nbytes * (1 if isinstance(own, Muon) else 2)
            for own in self._optimizers
            for group in own.param_groups
            for weight in group["params"]
        )

    @torch.no_grad()
    def step(self, step: int) -> None:
        for weight, copy in self._copies.values():
            copy.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * rate_factor(step, self.settings)
            optimizer.step()
            optimizer.zero_grad()
        for weight, copy in self._copies.values():
            weight.copy_(copy)

    def state(self) -> dict[str, Tensor]:
        return {f"{name}/float32": copy for name, (_, copy) in self._copies.items()} | {
            f"{name}/{key}": value
            for name, weight in self._named.items()
            for optimizer in self._optimizers
            for key, value in optimizer.state.get(weight, {}).items()
        }

    @torch.no_grad()
    def restore(self, state: Iterable[tuple[str, Tensor]]) -> None:
        """After the weights. A run may resume on a device that holds them in another type."""
        for rounded, copy in self._copies.values():
            copy.copy_(rounded)
        owners = {id(w): own for own in self._optimizers for group in own.param_groups for w in group["params"]}
        for stored, value in state:
            name, _, key = stored.rpartition("/")
            weight = self._named[name]
            own = split_like(weight, value.to(weight.device)).clone()
            if key == "float32":
                weight.copy_(own)
            else:
                owners[id(weight)].state[weight][key] = own
