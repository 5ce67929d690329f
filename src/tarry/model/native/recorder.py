"""Intercepts each PyTorch operation while the decoder runs on an example, and emits its instructions."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tarry.model.native.lowering import RULES
from tarry.model.native.primitives import PRIMITIVES
from tarry.model.native.tape import Tape, UnsupportedError, require

# These tell something about a tensor but nothing about its values, so code may branch on them.
METADATA = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size"}
# Registers are float32, so integers and booleans may only be compared and moved about.
NOT_ARITHMETIC = {"__getitem__", "__invert__", "__or__", "detach", "ge", "gt", "le", "lt", "squeeze", "unsqueeze"}
LOOKUPS = {"embedding"}  # Float32 holds a row of bfloat16 weights exactly.


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, tape.recorder = tape, self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if func in PRIMITIVES:
            return PRIMITIVES[func](self.tape, *args, **kwargs)
        # An unknown operation is refused before it runs, because it might change the model.
        require(name in RULES or name in METADATA, f"the operation {name}")
        result = func(*args, **kwargs)
        if name in METADATA:
            require(not isinstance(result, Tensor), "a tensor attribute")
            return result
        try:
            inspect.signature(RULES[name]).bind(self.tape, result, *args, **kwargs)
        except TypeError:
            raise UnsupportedError(f"this form of {name}") from None
        if isinstance(result, tuple):
            for piece, value in zip(result, RULES[name](self.tape, result, *args, **kwargs), strict=True):
                self.tape.define(piece, value)
            return result
        require(result.dtype == torch.float32 or name in NOT_ARITHMETIC | LOOKUPS, f"arithmetic in {result.dtype}")
        self.tape.define(result, RULES[name](self.tape, result, *args, **kwargs))
        return result
