"""`tarry.dry_run`: a run's cost, from two short passes of a model whose matrices share one piece of memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tarry.checkpoint import format
from tarry.checkpoint.conversion import config_with_method, defaults_when_added
from tarry.checkpoint.hub import locate
from tarry.checkpoint.loading import read_config
from tarry.checkpoint.model import Model
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.tokenizing import TRAINERS
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.dispatch import use_kernels
from tarry.model.core.layers import INIT_STD, matrices
from tarry.model.core.losses import LOGITS_AT_ONCE
from tarry.model.core.shape import Shape
from tarry.settings import flatten, last_value
from tarry.training.costs import PASSES_IN_A_STEP, kept_tensors, weight_memory
from tarry.training.settings import StepSettings
from tarry.training.setup import DEFAULT_METHOD, FINE_TUNING_LENGTH, base_of, from_scratch_config, parse_settings

SHORT, LONG, IDS = 16, 32, 256
POOL = 1 << 20


class Sample(NamedTuple):
    flops_per_token: float
    kept_bytes: int  # for the backward pass


def dry_run(
    method: str | None = None,
    *,
    start_from: str | Path | None = None,
    processes: int = 1,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> dict[str, Any]:
    """The parameters, FLOPs and memory for each process of `train` with these settings. It reads no data or weights."""
    settings = {**(settings or {}), **more_settings}
    start_from = base_of(start_from, settings)
    base = None if start_from is None else _described(start_from, settings)
    method = method or last_value(settings, "train.method", base.method if base else DEFAULT_METHOD)
    given, run, text = parse_settings(method, settings, fine_tunes=base is not None)
    if not 1 <= processes <= run.batch_size:
        raise TarryError(f"processes cannot be {processes}; give from 1 to the batch_size, {run.batch_size}")
    if base is not None:
        config = config_with_method(base, method, defaults_when_added(base, method), given)
    else:
        config = from_scratch_config(method, given, run, text)
    if base is None and text.tokenizer not in ("bytes", *TRAINERS):
        config = ModelConfig.parse(method, config.values(), {"vocab_size": Tokenizer.load(text.tokenizer).vocab_size})
    length = run.row_length(config.shape.context, FINE_TUNING_LENGTH if base else config.shape.context)
    return _rehearse(config, run, length, base is not None, processes)


def _described(source: str | Path, settings: Mapping[str, Any]) -> ModelConfig:
    """Settings that state the whole shape of a hub model spare the download; `train` holds the model to them."""
    stated = {key.removeprefix("model."): value for key, value in flatten(settings)}
    required = {name for name, field in Shape.model_fields.items() if field.is_required()}
    if not Path(source).exists() and required <= stated.keys():
        return ModelConfig.parse("dense", {name: stated[name] for name in stated.keys() & Shape.model_fields})
    return read_config(locate(source, [format.CONFIG]))[0]


def _rehearse(config: ModelConfig, run: StepSettings, length: int, pretrained: bool, processes: int) -> dict[str, Any]:
    with torch.random.fork_rng(devices=[]), use_kernels(False):
        model = _hollow(config)
        model.activation_checkpointing = run.activation_checkpointing
        short, long = (_probe(model, tokens) for tokens in (SHORT, LONG))
    # A token's attention grows in proportion to the row, and what is kept of it does not grow.
    flops = short.flops_per_token + max(0, long.flops_per_token - short.flops_per_token) * (length - SHORT) / SHORT
    flops += 2 * model.head.weight.numel()
    rows, tokens = -(-run.batch_size // (processes * run.accumulation)), run.steps * run.batch_size * length
    activations = rows * length * (long.kept_bytes - short.kept_bytes) // (LONG - SHORT)
    logits = 3 * 4 * min(LOGITS_AT_ONCE, rows * length * config.shape.vocab_size) + model.head.weight.nbytes
    memory = weight_memory(model, run, pretrained, processes) | {"activations": activations + logits}
    return {
        "method": config.method,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "steps": run.steps,
        "tokens": tokens,
        "forward_flops_per_token": flops,
        "training_flops": PASSES_IN_A_STEP * flops * tokens,
        "processes": processes,
        "rows_in_a_pass": rows,
        "memory": memory | {"total": sum(memory.values())},
    }


@torch.no_grad()
def _hollow(config: ModelConfig) -> Model:
    model = Model(config)
    shared = [own.weight for _, own in matrices(model) if own not in (model.embedding, model.head)]
    pool = (INIT_STD * torch.randn(POOL)).repeat(-(-max(map(Tensor.numel, shared)) // POOL))
    for weight in shared:
        weight.data = pool[: weight.numel()].view_as(weight)
    for weight in model.parameters():
        if weight.data_ptr() != pool.data_ptr():
            weight[:IDS].normal_(std=INIT_STD) if weight.ndim > 1 else weight.nan_to_num_().clamp_(-10, 10)
    return model.train()


def _probe(model: Model, tokens: int) -> Sample:
    with kept_tensors() as kept:
        output = model(torch.randint(min(IDS, len(model.embedding.weight)), (1, tokens)), logits="none")
    return Sample(output.cost.flops / tokens, sum(kept.values()))
