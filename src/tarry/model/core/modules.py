"""Modules that count changes to their attributes, so that a recording need not look at every one in each call."""

from typing import Any

from torch import nn


class Module(nn.Module):
    changes = [0]  # noqa: RUF012 -- It is one count for all of them, and is in a list so that no class is changed.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.changes[0] += 1  # It comes second, so that another thread cannot see the new count with the old value.

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self.changes[0] += 1


def _counted(name: str) -> Any:
    def call(self: Module, *arguments: Any, **options: Any) -> Any:
        result = getattr(super(Module, self), name)(*arguments, **options)
        self.changes[0] += 1
        return result

    return call


for _name in (
    "add_module",
    "register_buffer",
    "register_parameter",
    "register_forward_hook",
    "register_forward_pre_hook",
):
    setattr(Module, _name, _counted(_name))


class RMSNorm(Module, nn.RMSNorm):
    pass
