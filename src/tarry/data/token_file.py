"""Storing a corpus as one flat, memory-mapped file of token ids."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.sources import TextSource
from tarry.data.tokenizing import token_blocks
from tarry.files import atomic_write
from tarry.progress import progress_bar


def _id_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def write_token_file(path: Path, source: TextSource, tokenizer: Tokenizer, progress: bool = False) -> None:
    count = 0
    with (
        atomic_write(path) as partial,
        partial.open("wb") as file,
        progress_bar("tokenising", None, show=progress) as advance,
    ):
        for block in token_blocks(source, tokenizer):
            file.write(block.astype(_id_dtype(tokenizer)).tobytes())
            count += len(block)
            advance(count, "tokens")


def read_token_file(path: Path, tokenizer: Tokenizer) -> NDArray[Any]:
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        return np.zeros(0, _id_dtype(tokenizer))
    return np.memmap(path, _id_dtype(tokenizer), mode="r")


def checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
