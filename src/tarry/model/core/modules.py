"""Modules that count changes to their attributes, so that a recording need not look at every one in each call."""

from typing import Any

from torch import nn


class Module(nn.Module):
    changes = [0]  # noqa: RUF012 -- It is one count for all of them, and is in a list so that no class is changed.

    def __setattr__(self, name: str, value: Any) -> None:
        self.changes[0] += 1
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.changes[0] += 1
        super().__delattr__(name)


def _counted(name: str) -> Any:
    def call(self: Module, *arguments: Any, **options: Any) -> Any:
        self.changes[0] += 1
        return getattr(super(Module, self), name)(*arguments, **options)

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
