"""Measures the second moments of a block's linear layers: H of their inputs, and G of their outputs' gradients.

The gradients are those of the log-likelihood of tokens sampled from the model, so G ⊗ H approximates the Fisher
information, and an error E in a matrix adds about tr(G E H Eᵀ) / 2 to the KL divergence.

That takes inputs and gradients to be independent. They are not if a norm follows each sublayer: a token with large
inputs then has small gradients. So there, each token's input is scaled to a size of 1, and its gradient by the inverse.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.model.core.block import Block
from tarry.model.core.layers import MatrixLayer, matrices
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens

TOKENS_PER_BATCH = 1024
GROUP = 128  # G is measured within groups of this many outputs, which hold whole heads of attention.
STRIP = 512  # H is symmetric, so only the strips from its diagonal on are multiplied.
HIDDEN = ""  # the key of the hidden states, beside those of a pathway's state

Tensors = dict[str, Tensor]


def products(module: nn.Module) -> list[tuple[str, MatrixLayer]]:
    """The matrices that are multiplied, and not looked up."""
    return [(name, layer) for name, layer in matrices(module) if not isinstance(layer, nn.Embedding)]


class Moments:
    """By the layers' names. Layers that take the same input have the name of the first of them in `leaders`."""

    def __init__(self, whole: bool, shape: Shape | None = None) -> None:
        """Unless it is `whole`, H is only its diagonal. `shape` is that of the blocks that it will watch."""
        self.leaders: dict[str, str] = {}
        self.outputs: dict[str, Tensor] = {}  # G [groups, GROUP, GROUP], as a sum over the tokens
        self._whole, self._inputs, self._counts = whole, dict[str, Tensor](), Counter[str]()
        self._seen: dict[Tensor, str] = {}
        self._shared: dict[str, str] = {}
        self._is_relative = shape is not None and shape.norms != "pre"

    @contextmanager
    def watching(self, block: Block) -> Iterator[None]:
        with ExitStack() as hooks:
            self._shared = {f"ffn.{name}": f"ffn.{leader}" for name, leader in block.ffn.shared_inputs().items()}
            for name, layer in products(block):
                hooks.enter_context(layer.register_forward_hook(partial(self._observe, name)))
            yield
        self._seen.clear()

    def pop_inputs(self, leader: str) -> Tensor:
        """H, as a mean over the tokens."""
        moment = self._inputs.pop(leader).div_(self._counts[leader])
        if not moment.sum().isfinite():
            raise TarryError(f"the inputs of this model's {leader} are not finite; restore its weights")
        for start in range(STRIP, len(moment) if self._whole else 0, STRIP):
            moment[start : start + STRIP, :start] = moment[:start, start : start + STRIP].T
        return moment

    def _observe(self, name: str, layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if output.numel() == 0:
            return
        x = arguments[0].detach().flatten(0, -2)
        sizes = x.norm(dim=1, keepdim=True).clamp(min=1e-12) if self._is_relative else None
        if self.leaders.setdefault(name, self._shared.get(name) or self._seen.setdefault(arguments[0], name)) == name:
            self.add_inputs(name, x if sizes is None else x / sizes)
        if output.requires_grad:
            output.register_hook(partial(self._add_gradients, name, sizes))

    def add_inputs(self, name: str, x: Tensor) -> None:
        if name not in self._inputs:
            self._inputs[name] = x.new_zeros([x.shape[1]] * (2 if self._whole else 1))
        self._counts[name] += len(x)
        if not self._whole:
            self._inputs[name] += x.square().sum(0)
        for start in range(0, x.shape[1] if self._whole else 0, STRIP):
            self._inputs[name][start : start + STRIP, start:].addmm_(x[:, start : start + STRIP].T, x[:, start:])

    def _add_gradients(self, name: str, sizes: Tensor | None, gradients: Tensor) -> None:
        gradients = gradients.flatten(0, -2) if sizes is None else gradients.flatten(0, -2) * sizes
        groups = F.pad(gradients, (0, -gradients.shape[-1] % GROUP)).unflatten(1, (-1, GROUP))
        self.outputs[name] = torch.einsum("tgi,tgj->gij", groups, groups) + self.outputs.get(name, 0)


def tensors_of(tokens: Tokens) -> Tensors:
    return {HIDDEN: tokens.hidden, **tokens.state}


def with_tensors(tokens: Tokens, tensors: Tensors) -> Tokens:
    return Tokens(tensors[HIDDEN], tokens.layout, {name: x for name, x in tensors.items() if name != HIDDEN})


@torch.enable_grad()
def backward(function: Callable[[Tokens], Tensors], tokens: Tokens, gradients: Tensors) -> Tensors:
    """Runs the function again, and returns the gradients of its input, given those of its results."""
    inputs = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in tensors_of(tokens).items()}
    outputs = function(with_tensors(tokens, inputs))
    names = [name for name in gradients if outputs[name].requires_grad]
    torch.autograd.backward([outputs[name] for name in names], [gradients[name] for name in names])
    return {name: x.grad for name, x in inputs.items() if x.grad is not None}
