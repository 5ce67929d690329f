"""The second pass: it measures each block's H, on the exact model's hidden states, and rounds the block.

A block's widths are chosen together with those of the blocks to come, so the model ends at the size that was asked for.
"""

import math
import re
from collections import defaultdict
from functools import partial
from statistics import median

import torch

from tarry.checkpoint.parts import ModelInParts
from tarry.formats.lowbit.layout import WIDTHS
from tarry.formats.lowbit.matrix import LowBitMatrix
from tarry.model.core.block import Block
from tarry.model.core.layers import matrices
from tarry.model.core.tokens import Tokens
from tarry.progress import progress_bar
from tarry.quantizing.fitting import fit_matrix, grouped_by_input, input_factors, named_tensors, shared_scales
from tarry.quantizing.moments import Moments, Tensors, products, tensors_of, with_tensors
from tarry.quantizing.widths import Worth, choose_widths
from tarry.training.folder import RunFolder
from tarry.training.layerwise import run_unrouted

RATIO = ".ratio"  # of a matrix's worth to its estimate
TABLE = ".embedding."  # A block's own embedding is not counted in the mean size.


class BlockFitter:
    def __init__(self, parts: ModelInParts, gradients: Tensors, bits: float, folder: RunFolder) -> None:
        """`gradients` is the result of the first pass."""
        self._parts, self._gradients, self._folder = parts, gradients, folder
        self._blocks = parts.model.block_list()
        self._total_bits = bits * sum(math.prod(layer.shape) for _, layer in products(parts.model.blocks))
        self._table_bits = min(WIDTHS[-1], math.ceil(bits))
        self.fitted: Tensors = {}  # by their names in the model, and a RATIO for each matrix

    def run(self, batches: list[Tokens], progress: bool) -> None:
        """Each batch is the first block's input, and is replaced by the last block's output."""
        start = self._resume(batches)
        with progress_bar("rounding blocks", len(self._blocks), show=progress, start=start) as advance:
            for done, block in enumerate(self._blocks[start:], start + 1):
                with self._parts.exact(block):
                    moments = Moments(whole=True, shape=self._parts.model.config.shape)
                    for nth, tokens in enumerate(batches):
                        with moments.watching(block):
                            batches[nth] = run_unrouted([block], tokens)
                    self.fitted |= self._folder.cached_stage(f"block-{done}", partial(self._fit, block, moments))
                states = {
                    f"{nth}.{key}": x.clone() for nth, b in enumerate(batches) for key, x in tensors_of(b).items()
                }
                self._folder.store_stage("states", states | {"done": torch.tensor(done)})
                del states
                advance(done, "")

    def _resume(self, batches: list[Tokens]) -> int:
        """Goes to where a stopped run was, and returns the number of blocks that it had done."""
        states = self._folder.stored_stage("states")
        stages = [self._folder.stored_stage(f"block-{nth + 1}") for nth in range(int(states.get("done", 0)))]
        if not (stages and all(stages)):
            return 0
        self.fitted = {name: x for stage in stages for name, x in stage.items()}
        for nth, tokens in enumerate(batches):
            own = {name.partition(".")[2]: x for name, x in states.items() if name.startswith(f"{nth}.")}
            batches[nth] = with_tensors(tokens, own)
        return len(stages)

    def _fit(self, block: Block, moments: Moments) -> Tensors:
        prefix, measured, worths, ratios = f"blocks.{block.layer}.", {}, {}, {}
        known = {
            name: x for name in moments.leaders if (x := self._gradients.get(f"{prefix}{name}.moment")) is not None
        }
        for leader, members in grouped_by_input(block, moments.leaders, known).items():
            moment = moments.pop_inputs(leader)
            scales = shared_scales(moment.diagonal(), members)
            factors = input_factors(moment, scales)
            for name, outputs in members.items():
                measured[name], worths[name] = (outputs, scales, factors), outputs.worth(scales, factors.pivots.mean())
                ratios[prefix + name + RATIO] = worths[name].rows.sum() / self._gradients[f"{prefix}{name}.worth"].sum()
        # A matrix that the text did not reach, such as a rare expert's, takes the most bits.
        done = {prefix + name: LowBitMatrix.nearest(x.weight) for name, x in products(block) if name not in measured}
        if measured:
            stored = self.fitted | named_tensors(done)
            later, unreached = self._later_worths(block.layer, self.fitted | ratios)
            spent = (
                8 * sum(x.nbytes for name, x in stored.items() if not (name.endswith(RATIO) or TABLE in name))
                + WIDTHS[-1] * unreached
            )
            widths = choose_widths([*worths.values(), *later], self._total_bits - spent)
            done |= {prefix + name: fit_matrix(*measured.pop(name), widths[nth]) for nth, name in enumerate(worths)}
        tables = (pair for pair in matrices(block) if TABLE in f"{prefix}{pair[0]}.")
        done |= {prefix + name: LowBitMatrix.nearest(x.weight, self._table_bits) for name, x in tables}
        return ratios | named_tensors(done)

    def _later_worths(self, layer: int, fitted: Tensors) -> tuple[list[Worth], int]:
        """The estimates for the blocks to come, and the number of their weights that have none.

        An estimate knows nothing of what feedback will gain, so it is scaled by what that has gained in the same
        matrix of the blocks so far.
        """
        ratios, worths, unreached = defaultdict(list), [], 0
        for name, ratio in fitted.items():
            if name.endswith(RATIO) and ratio.isfinite():
                ratios[re.sub(r"^blocks\.\d+\.", "", name).removesuffix(RATIO)].append(float(ratio))
        for block in self._blocks[layer + 1 :]:
            for name, each in products(block):
                rows, kept = (self._gradients.get(f"blocks.{block.layer}.{name}.{x}") for x in ("worth", "kept"))
                if rows is None or kept is None:
                    unreached += math.prod(each.shape)
                else:
                    worths.append(Worth(rows * median(ratios[name] or [1]), each.shape[1], int(kept)))
        return worths, unreached
