"""All that a recording depends on, apart from the numbers in the weights, which the executor reads in place."""

import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter, getitem, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 4  # An attribute is followed into this many levels of lists, dicts, objects and functions.
ENTRIES = 1024  # Of a longer list or dict, only these and the length are watched.

UNWATCHED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}


class Snapshot:
    """The attributes of a model's modules and their classes, and the address, type and shape of each tensor.

    It also has the globals and closures of a plugin's methods. It keeps the tensors' storages alive.
    """

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[Any] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self._readers: list[Callable[[], object]] = []  # for what has no keys
        self._seen: dict[int, object] = {}
        self._modules = list(model.modules())
        self._types = list(map(type, self._modules))
        for module in self._modules:
            self._watch_entries(vars(module), [key for key in vars(module) if key not in UNWATCHED], LEVELS)
        for kind in {base for each in set(self._types) for base in each.__mro__} - {nn.Module, object}:
            self._watch_entries(vars(kind), [key for key in vars(kind) if key == "__call__" or key[:2] != "__"], LEVELS)
        self._lengths = list(map(len, self._containers))
        self._entries = list(map(getitem, self._owners, self._keys))
        self._readings = [read() for read in self._readers]

        tensors = [*model.parameters(), *model.buffers()]
        self._tensors = [x for x in tensors if type(x) in (Tensor, nn.Parameter) and not x.is_meta]
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._addresses, self._dtypes = self._addresses_and_dtypes()

        self._hooks = [hooks for m in self._modules[1:] for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]

    @property
    def has_hooks(self) -> bool:
        return any(self._hooks)

    def is_current(self) -> bool:
        try:
            return (
                list(map(len, self._containers)) == self._lengths
                and all(map(is_, map(getitem, self._owners, self._keys), self._entries))
                and list(map(type, self._modules)) == self._types
                and [read() for read in self._readers] == self._readings
                and self._addresses_and_dtypes() == (self._addresses, self._dtypes)
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            )
        except LookupError:
            return False

    def sample_values(self) -> list[object]:
        """Changes when the numbers in a tensor do. An edit through `.data` shows only in a sample of them."""
        samples = torch.cat([x.flatten()[:: x.numel() // 61 + 1].float() for x in self._aliases]).cpu().numpy()
        return [samples.tobytes(), *(x._version for x in self._tensors if not x.is_inference())]

    def _addresses_and_dtypes(self) -> tuple[list[int], list[object]]:
        return list(map(Tensor.data_ptr, self._tensors)), list(map(attrgetter("dtype"), self._tensors))

    def _watch_entries(self, owner: Any, keys: Iterable[Any], levels: int, *, whole: bool = True) -> None:
        self._containers += [owner] if whole else []
        for key in islice(keys, ENTRIES):
            self._owners.append(owner)
            self._keys.append(key)
            self._watch(owner[key], levels - 1)

    def _watch(self, value: Any, levels: int) -> None:
        if levels < 0 or id(value) in self._seen or isinstance(value, Tensor | nn.Module | ModuleType):
            return
        self._seen[id(value)] = value
        if isinstance(value, dict | list | tuple):
            self._watch_entries(value, list(value) if isinstance(value, dict) else range(len(value)), levels)
        elif isinstance(value, set | np.ndarray):
            self._readers.append(value.copy if isinstance(value, set) else value.tobytes)
        elif isinstance(value, MethodType | staticmethod | classmethod | property):
            self._watch(value.fget if isinstance(value, property) else value.__func__, levels)
        elif isinstance(value, partial):
            self._watch((value.func, value.args, value.keywords), levels + 1)
        elif _is_library(value):
            return
        elif isinstance(value, FunctionType):
            self._watch_function(value, levels)
        elif hasattr(value, "__dict__"):
            self._watch_entries(vars(value), list(vars(value)), levels)

    def _watch_function(self, function: FunctionType, levels: int) -> None:
        instructions, scope = list(_instructions(function.__code__)), function.__globals__
        names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"} & scope.keys()
        attributes = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        self._watch_entries(scope, names, levels, whole=False)
        for module in (vars(scope[name]) for name in names if isinstance(scope[name], ModuleType)):
            self._watch_entries(module, attributes & module.keys(), levels, whole=False)
        for cell in function.__closure__ or ():
            self._readers.append(partial(_identity_of_contents, cell))
            self._watch(_contents(cell), max(0, levels - 1))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the bytecode of `code`, with that of its lambdas and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        yield from _instructions(constant) if isinstance(constant, CodeType) else ()


def _is_library(value: Any) -> bool:
    """The libraries' own functions and helper objects do not change."""
    owner = value if isinstance(value, FunctionType | type) else type(value)
    return (owner.__module__ or "").partition(".")[0] in ("tarry", "torch", "builtins", "functools", "logging")


def _contents(cell: CellType) -> object:
    with suppress(ValueError):  # The variable is not assigned yet.
        return cell.cell_contents
    return None


def _identity_of_contents(cell: CellType) -> int:
    return id(_contents(cell))
