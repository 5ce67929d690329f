"""Reads a saved draft head, and checks that it fits a model."""

from functools import partial
from pathlib import Path

import torch

from tarry.checkpoint import format
from tarry.checkpoint.gguf.file import is_gguf
from tarry.checkpoint.hub import locate
from tarry.checkpoint.tensors import fill, state_with_matrices
from tarry.checkpoint.tokenizer import Tokenizer, check_same_vocabulary
from tarry.checkpoint.tokenizer_files import FILES
from tarry.checkpoint.weight_files import tarry_names
from tarry.errors import TarryError
from tarry.files import read_json
from tarry.memory import limit_allocations
from tarry.model.core.layers import allocate_matrices
from tarry.model.draft_head import DraftHead, DraftHeadConfig


def is_draft_head(source: str | Path) -> bool:
    if is_gguf(source):
        return False
    path = locate(source, (format.CONFIG,)) / format.CONFIG
    return path.is_file() and read_json(path).get("method") == DraftHeadConfig.method


def load_draft_head(source: str | Path, device: torch.device) -> DraftHead:
    folder = locate(source, (format.CONFIG, format.WEIGHTS, *FILES), large=True)
    stored, path = read_json(folder / format.CONFIG), folder / format.WEIGHTS
    _, settings = format.method_and_settings(stored, folder / format.CONFIG)
    try:
        config = DraftHeadConfig.parse(settings)
    except TarryError as error:
        raise TarryError(f"{folder / format.CONFIG}: {error}") from error
    if (tokenizer := Tokenizer.read(folder)) is None:
        raise TarryError(f"{source} has no tokenizer.json, which a drafter needs; add it")
    with limit_allocations(in_total=True):
        head = DraftHead(config, tokenizer)
    if quantized := format.quantized_format(stored):
        allocate_matrices(head, quantized, torch.device("cpu"))
    fill(state_with_matrices(head), [path], partial(tarry_names, path), quantized=quantized)
    return head.requires_grad_(False).to(device)


def check_draft_head(head: DraftHead, width: int, tokenizer: Tokenizer, name: str) -> None:
    check_same_vocabulary(tokenizer, head.tokenizer, name)
    if head.config.model_width != width:
        raise TarryError(
            f"{name} was trained for a model of width {head.config.model_width}, and this one's is {width}; "
            "train one for it with `tarry retrofit`"
        )
