"""Reads a GGUF file's weights into a model."""

import hashlib
import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tarry.checkpoint.adapter import Adapter
from tarry.checkpoint.families import Family
from tarry.checkpoint.gguf.file import FLOAT_TYPES, GgufFile
from tarry.checkpoint.pieces import FileInPieces
from tarry.checkpoint.weight_files import WeightFiles
from tarry.formats.int8.matrix import Int8Matrix
from tarry.formats.lowbit.layout import WIDTHS
from tarry.formats.lowbit.matrix import LowBitMatrix
from tarry.formats.matrix import Matrix
from tarry.model.config import ModelConfig

MOST_GROWTH = 2  # of the weights in memory, over the file's
FINGERPRINT_BYTES = 1 << 14  # of each tensor


def bits_to_hold(file: GgufFile) -> int | None:
    """How wide a quantized file's weights are held: 8 for int8, or as many low-bit ones as the memory allows."""
    entries = file.entries.values()
    if all(entry.kind.name in FLOAT_TYPES for entry in entries):
        return None
    room = MOST_GROWTH * sum(entry.size for entry in entries) / sum(math.prod(entry.shape) for entry in entries)
    return 8 if room >= Int8Matrix.bytes_per_weight else max(WIDTHS[0], min(WIDTHS[-1], int(8 * room - 0.2)))


class GgufWeights(WeightFiles):
    def __init__(self, file: GgufFile, config: ModelConfig, family: Family, lora: Adapter | None) -> None:
        self._file = file
        super().__init__(file.paths[0], config, family, lora)

    def _find_files(self, folder: Path) -> list[Path]:
        return [folder]  # The first part stands for them all.

    def is_bfloat16(self) -> bool:
        return max(self._file.entries.values(), key=lambda entry: math.prod(entry.shape)).kind.name == "BF16"

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, entry in sorted(self._file.entries.items()):
            sample = np.fromfile(entry.path, np.uint8, min(entry.size, FINGERPRINT_BYTES), offset=entry.start)
            digest.update(name.encode() + sample.tobytes())
        return digest.hexdigest()[:16]

    def _open(self, path: Path, mapped: bool) -> AbstractContextManager[Any]:
        return nullcontext(self._file)

    def _is_adaptable(self, file: FileInPieces, name: str) -> bool:
        """Only Tarry can load an adapter of this base."""
        return True

    def fill(self, targets: dict[str, Tensor | Matrix], *arguments: Any, **options: Any) -> None:
        for target in targets.values():
            if isinstance(target, LowBitMatrix):
                target.stored_bits = min(bits_to_hold(self._file) or WIDTHS[-1], WIDTHS[-1])
        super().fill(targets, *arguments, **options)
