"""Reading and writing safetensors files, strictly."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from tarry.errors import TarryError, first_line
from tarry.files import atomic_write, make_folder
from tarry.model.core.weights import INT8, dequantize_plain, format_of
from tarry.model.trainable import Trainable

SCRATCH = "unfinished-"  # Files with this prefix are deleted when a run finishes.
SHARDS = f"{SCRATCH}shards-"


class MismatchError(TarryError):
    """The stored tensors are not those that the model has."""


def distinct_state(module: nn.Module | Trainable) -> dict[str, Tensor]:
    """The state dict, with a tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def stored_state(module: nn.Module | Trainable) -> dict[str, Tensor]:
    """`distinct_state` as files hold it, with quantized matrices as plain rows."""
    names = distinct_state(module).keys()
    return {name: tensor for name, tensor in module.state_dict().items() if name in names}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    path.chmod(mode)  # safetensors makes its files private, whatever the umask.


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Replaces the file atomically."""
    make_folder(path.parent)
    with atomic_write(path) as temporary:
        write_tensors(temporary, tensors, **metadata)


def shard_paths(path: Path, step: int, count: int) -> list[Path]:
    """The files that hold the rows of a run's checkpoint, if `count` processes wrote it."""
    return [path.parent / f"{SHARDS}{step}-{count}" / f"{rank}.safetensors" for rank in range(count)]


@contextmanager
def open_tensors(path: Path, mapped: bool = False) -> Iterator[Any]:
    """A sharded checkpoint reads as if it were one file. Unless it is `mapped`, a slice reads its whole tensor."""
    with _open(path, mapped) as file, ExitStack() as stack:
        step, count = ((file.metadata() or {}).get(key, "") for key in ("step", "shards"))
        if not (step.isdecimal() and count.isdecimal() and len(count) < 7):
            yield file
            return
        yield _ShardedFile(
            file, [stack.enter_context(_open(shard, mapped)) for shard in shard_paths(path, int(step), int(count))]
        )


class _ShardedFile:
    def __init__(self, main: Any, shards: list[Any]) -> None:
        self.metadata = main.metadata
        self._files_by_name = dict.fromkeys(main.keys(), (main,)) | dict.fromkeys(
            shards[0].keys() if shards else (), shards
        )

    def keys(self) -> list[str]:
        return list(self._files_by_name)

    def get_slice(self, name: str) -> Any:
        return self._files_by_name[name][0].get_slice(name)

    def get_tensor(self, name: str) -> Tensor:
        first, *others = (file.get_tensor(name) for file in self._files_by_name[name])
        return torch.cat([first, *others]) if others else first


@contextmanager
def _open(path: Path, mapped: bool) -> Iterator[Any]:
    if not path.is_file():
        raise TarryError(f"{path} is missing; restore it or download it again")
    try:
        # The pages that are read from a mapped file stay resident, beside the model's own copy of the weights.
        with safe_open(path, framework="pt", backend="mmap" if mapped else "pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise TarryError(
            f"{path} is cut off or damaged ({first_line(error)}); restore it or download it again"
        ) from error


@torch.no_grad()
def fill(
    targets: Mapping[str, Tensor],
    paths: Iterable[Path],
    rename: Callable[[str], tuple[str, ...]] = lambda stored: (stored,),
    edit: Callable[[tuple[str, ...], Callable[[], Tensor]], Tensor | None] = lambda names, read: None,
) -> None:
    """Copies stored tensors into `targets`, one at a time.

    `rename` gives the model's names for a stored tensor: none to skip it, or several that share its rows. `edit` gets
    those, and a function that reads the tensor as floats. It may return a replacement.
    Every target must be found, and every stored tensor must be used. Either may be quantized, with scales.
    """
    missing = dict(targets)
    path = None
    for path in paths:
        with open_tensors(path) as file:
            keys = file.keys()
            integers = [stored for stored in keys if file.get_slice(stored).get_dtype() == "I8"]
            scaled = {stored: scales_of(stored) for stored in integers if scales_of(stored) in keys}
            for stored in keys:
                if stored in scaled.values() or not (names := rename(stored)):
                    continue
                if any(name not in missing for name in names):
                    raise MismatchError(f"{path} holds {stored}, for which its config.json has no place")
                label, tensor = f"{stored} in {path}", file.get_tensor(stored)
                scales = file.get_tensor(scaled[stored]) if stored in scaled else None
                if scales is not None and not INT8.fits(tensor, scales, tensor.shape):
                    shape = list(scales.shape)
                    raise TarryError(
                        f"{label} has scales of shape {shape}, which do not fit it; restore it from a copy"
                    )
                if (edited := edit(names, partial(_as_floats, tensor, scales, label))) is not None:
                    tensor, scales = edited, None
                if names[0].endswith((".weight", ".bias")):  # Thresholds may be infinite.
                    _check_finite(tensor if scales is None else scales, label)
                for name, rows in _split_rows(tensor, {name: missing[name] for name in names}, label).items():
                    target = missing.pop(name)
                    target_scales = missing.pop(scales_of(name), None) if format_of(target).is_quantized else None
                    _copy(rows, scales, target, target_scales, label)
    if missing:
        raise MismatchError(f"{path} lacks {len(missing)} of the model's tensors, first {next(iter(missing))}")


def scales_of(weight: str) -> str:
    return weight.removesuffix("weight") + "scales"


def _check_finite(tensor: Tensor, label: str) -> None:
    is_plain_float = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
    if is_plain_float and not torch.stack(tensor.aminmax()).isfinite().all():
        raise TarryError(f"{label} holds values that are not finite; restore it or download it again")


def _split_rows(tensor: Tensor, targets: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    first, *others = targets.values()
    shape = [sum(map(len, targets.values())), *first.shape[1:]] if others else list(first.shape)
    if list(tensor.shape) != shape:
        raise MismatchError(f"{label} is {list(tensor.shape)}, but its config.json implies {shape}")
    pieces = tensor.split([len(target) for target in targets.values()]) if others else [tensor]
    return dict(zip(targets, pieces, strict=True))


def _as_floats(tensor: Tensor, scales: Tensor | None, label: str) -> Tensor:
    if scales is not None:
        return dequantize_plain(tensor, scales.view(len(tensor), -1), torch.float32)
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise TarryError(f"{label} is quantized ({tensor.dtype}); use the original weights")
    return tensor


def _copy(tensor: Tensor, scales: Tensor | None, target: Tensor, target_scales: Tensor | None, label: str) -> None:
    if scales is not None and target_scales is not None:
        INT8.pack(tensor, scales, target, target_scales)
    else:
        needs_floats = target.is_floating_point() or target_scales is not None
        source = _as_floats(tensor, scales, label) if needs_floats else tensor
        format_of(target).quantize(source, target, target_scales, label)
