"""What a recording depends on, apart from the numbers in the weights, which the executor reads in place."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter, getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tarry.kernels.pinned import memory_of
from tarry.model.core.modules import Module

LEVELS = 4  # An attribute is followed into this many levels of lists, dicts, objects and functions.
ENTRIES = 1024  # Of a longer list or dict, only these and the length are watched.

UNWATCHED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
GLOBAL_HOOKS = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


class Snapshot:
    """The attributes of a model's modules, and the address, type and shape of each tensor, whose storage it holds.

    Comparing all of it would take a fifth of a small model's decoding step. So the built-in modules count their
    changes, and only the other modules and the tensors are looked at in each call.
    """

    def __init__(self, model: nn.Module) -> None:
        self._changes, modules = Module.changes[0], list(model.modules())
        self._counted, self._others = Watch(), Watch()
        for module in modules:
            counts = isinstance(module, Module) and _is_library(module) and "forward" not in vars(module)
            (self._counted if counts else self._others).add_module(module)
        for kind in {base for module in modules for base in type(module).__mro__} - {nn.Module, object}:
            self._others.add_class(kind)

        stores = [store for module in modules for store in (module._parameters, module._buffers)]
        places = [(store, name) for store in stores for name, x in store.items() if _has_address(x)]
        self._stores, self._names = [store for store, _ in places], [name for _, name in places]
        self._tensors: list[Tensor] = [store[name] for store, name in places]  # type: ignore[misc]
        self._aliases, self._dtypes = [x.detach() for x in self._tensors], [x.dtype for x in self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._movable = [x for x in self._tensors if memory_of(x) is None]
        self._movable_addresses = list(map(Tensor.data_ptr, self._movable))
        self._floats = [x for x in self._tensors if x.is_floating_point()]
        self._float_aliases = [x for x in self._aliases if x.is_floating_point()]
        self._hooks = GLOBAL_HOOKS + [x for module in modules[1:] for x in _hooks_of(module)]
        self._other_hooks = GLOBAL_HOOKS + [
            x for each in modules[1:] if not isinstance(each, Module) for x in _hooks_of(each)
        ]

    @property
    def has_hooks(self) -> bool:
        return any(self._hooks)

    def seems_unchanged(self, assume_unchanged: bool) -> bool:
        """The quick check. If `assume_unchanged`, only another thread could have freed a tensor's memory."""
        if self._changes != Module.changes[0]:
            return False
        if assume_unchanged:
            return list(map(Tensor.data_ptr, self._movable)) == self._movable_addresses
        try:
            tensors: Iterator[Any] = map(getitem, self._stores, self._names)
            return (
                list(map(Tensor.data_ptr, tensors)) == self._addresses
                # A view may have the same address. One of a quantized matrix's packed bytes would mean nothing.
                and all(map(Tensor.is_set_to, self._floats, self._float_aliases))
                and not any(self._other_hooks)
                and self._others.is_unchanged()
            )
        except (LookupError, TypeError, RuntimeError):  # A tensor is gone, or has no storage.
            return False

    def matches(self) -> bool:
        """The full check."""
        changes = Module.changes[0]
        is_same = (
            self._counted.is_unchanged()
            and self._others.is_unchanged()
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(attrgetter("dtype"), self._tensors)) == self._dtypes
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
        )
        self._changes = changes if is_same and not self.has_hooks else -1
        return is_same

    def sample_values(self) -> list[object]:
        """Changes when the numbers in a tensor do. An edit through `.data` shows only in a sample of them."""
        samples = torch.cat([x.flatten()[:: x.numel() // 61 + 1].float() for x in self._aliases]).cpu().numpy()
        return [samples.tobytes(), *(x._version for x in self._tensors if not x.is_inference())]


class Watch:
    """Entries of dicts and lists, with all that can be reached from them, and whether each is still the same object."""

    def __init__(self) -> None:
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self._entries: list[Any] = []
        self._readers: list[Any] = []  # for what has no keys
        self._readings: list[Any] = []
        self._seen: dict[int, object] = {}

    def is_unchanged(self) -> bool:
        try:
            is_same = all(map(is_, map(getitem, self._owners, self._keys), self._entries))
        except LookupError:
            return False
        return is_same and [read() for read in self._readers] == self._readings

    def add_module(self, module: nn.Module) -> None:
        self._add_reader(partial(type, module))
        self._add_container(vars(module), [key for key in vars(module) if key not in UNWATCHED], LEVELS)

    def add_class(self, kind: type) -> None:
        """A library's class is watched only for a new `forward`."""
        if not _is_library(kind):
            self._add_container(vars(kind), [key for key in vars(kind) if key == "__call__" or key[:2] != "__"], LEVELS)
        elif "forward" in vars(kind):
            self._add_entries(vars(kind), ["forward"], LEVELS)

    def _add_reader(self, read: Any) -> None:
        self._readers.append(read)
        self._readings.append(read())

    def _add_container(self, owner: Any, keys: Iterable[Any], levels: int) -> None:
        self._add_reader(owner.__len__)
        self._add_entries(owner, keys, levels)

    def _add_entries(self, owner: Any, keys: Iterable[Any], levels: int) -> None:
        for key in islice(keys, ENTRIES):
            self._owners.append(owner)
            self._keys.append(key)
            self._entries.append(owner[key])
            self._add(owner[key], levels - 1)

    def _add(self, value: Any, levels: int) -> None:
        if levels < 0 or id(value) in self._seen or isinstance(value, Tensor | nn.Module | ModuleType):
            return
        self._seen[id(value)] = value
        if isinstance(value, dict | list | tuple):
            self._add_container(value, list(value) if isinstance(value, dict) else range(len(value)), levels)
        elif isinstance(value, set | np.ndarray):
            self._add_reader(value.copy if isinstance(value, set) else value.tobytes)
        elif isinstance(value, MethodType | staticmethod | classmethod | property):
            self._add(value.fget if isinstance(value, property) else value.__func__, levels)
        elif isinstance(value, partial):
            self._add((value.func, value.args, value.keywords), levels + 1)
        elif isinstance(value, FunctionType) and not _is_library(value):
            self._add_function(value, levels)
        elif hasattr(value, "__dict__") and not _is_library(value):
            self._add_container(vars(value), list(vars(value)), levels)

    def _add_function(self, function: FunctionType, levels: int) -> None:
        """Watches the variables that it closes over, and the globals that it names, also within a module."""
        names, scope = set(_names_in(function.__code__)), function.__globals__
        for each in (scope, *(vars(scope[name]) for name in names if isinstance(scope.get(name), ModuleType))):
            self._add_entries(each, names & each.keys(), levels)
        for cell in function.__closure__ or ():
            self._add_reader(lambda cell=cell: id(_contents(cell)))
            self._add(_contents(cell), max(0, levels - 1))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()


def _contents(cell: Any) -> object:
    with suppress(ValueError):  # The variable is not assigned yet.
        return cell.cell_contents
    return None


def _is_library(value: Any) -> bool:
    """The libraries' own functions and helper objects do not change."""
    owner = value if isinstance(value, FunctionType | type) else type(value)
    return (owner.__module__ or "").partition(".")[0] in ("tarry", "torch", "builtins", "functools", "logging")


def _has_address(tensor: Tensor | None) -> bool:
    return tensor is not None and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def _hooks_of(module: nn.Module) -> list[Any]:
    return [module._forward_hooks, module._forward_pre_hooks]
