"""Layer removal, the baseline that a router has to beat."""

import torch
from torch import Tensor

from tarry.checkpoint.conversion import sharing
from tarry.checkpoint.model import Model
from tarry.model.config import ModelConfig
from tarry.progress import Advance
from tarry.retrofitting.distillation import Referee
from tarry.retrofitting.stepping import through

RECHECKED = 3  # candidates that are measured again after each removal


def measurements(layers: int, removals: int) -> int:
    return layers + sum(min(RECHECKED, layers - gone) for gone in range(1, removals))


@torch.no_grad()
def least_missed_layers(base: Model, rows: Tensor, removals: int, advance: Advance) -> Tensor:
    """Remove, one at a time, the layer whose loss adds least to the KL divergence from the base on rows [batch, time].

    A layer can matter more once its neighbour is gone, so the best few candidates are measured afresh.
    """
    blocks, referee = base.block_list(), Referee(base, rows)
    kept, so_far, done = list(range(len(blocks))), 0.0, 0
    removed: list[int] = []
    added: dict[int, float] = {}  # by each layer's removal, when last measured
    while len(removed) < removals:
        candidates = sorted(kept, key=added.__getitem__)[:RECHECKED] if added else kept
        tokens = referee.start
        for place, layer in enumerate(kept[: kept.index(max(candidates)) + 1]):
            if layer in candidates:
                added[layer] = float(referee([blocks[later] for later in kept[place + 1 :]], tokens)) - so_far
                advance(done := done + 1, "")
            tokens = through([blocks[layer]], tokens)
        removed.append(min(candidates, key=added.__getitem__))
        kept.remove(removed[-1])
        so_far += added[removed[-1]]
    return torch.tensor(removed)


def without_layers(base: Model, removed: list[int]) -> Model:
    """A plain dense model that shares the base's remaining weights."""
    shape = base.config.shape
    kept = [layer for layer in range(shape.layers) if layer not in removed]
    windows = [shape.windows[layer] for layer in kept] if shape.windows else []
    config = ModelConfig.parse("dense", base.config.values(), {"layers": len(kept), "windows": windows})
    tensors = {name: x for name, x in base.state_dict(keep_vars=True).items() if not name.startswith("blocks.")}
    for place, layer in enumerate(kept):
        tensors |= base.blocks[layer].state_dict(prefix=f"blocks.{place}.", keep_vars=True)
    return sharing(base, config, tensors, seed=0)
