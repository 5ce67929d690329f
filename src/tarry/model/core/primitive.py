"""Marks the functions that a recorder must see as one operation."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.overrides import handle_torch_function, has_torch_function

P = ParamSpec("P")
R = TypeVar("R")


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Show `function` to a TorchFunctionMode whole, like one of PyTorch's own. Its first argument is a tensor."""

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        if has_torch_function(args[:1]):
            return handle_torch_function(dispatch, args[:1], *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch
