"""`tarry.bench`: time and memory at each budget, beside the dense model."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, islice, product
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tarry import limits
from tarry.checkpoint.conversion import with_method
from tarry.checkpoint.model import AnyModel, Model, as_decoder
from tarry.data.reading import ReadingSettings
from tarry.data.sources import Paths, PythonText, TextSource
from tarry.data.tokenizing import byte_tokenizer, token_blocks
from tarry.data.unused import refuse_unused_in_reading
from tarry.devices import with_standard_defaults
from tarry.errors import TarryError
from tarry.evaluation import machine
from tarry.evaluation.timing import STEPS_PER_TURN, Range, Seconds, TimedModel, time_in_turns, warm_up
from tarry.generation.timing import SpeculationTimes, time_speculation
from tarry.kernels.dispatch import use_kernels
from tarry.model.core.cost import Call, Cost
from tarry.model.core.layers import convert_matrices
from tarry.progress import progress_bar

DEFAULT_CONTEXT, DEFAULT_NEW_TOKENS = 512, 64
MIN_SAVING = 0.02  # The time saved is not divided by a share of work saved that is below this.
TEXT_READ = 1 << 18  # tokens from which the rows are taken, unless they need more


@with_standard_defaults
def bench(
    model: AnyModel,
    budgets: Sequence[float] = (),
    *,
    batch_sizes: Sequence[int] = (1,),
    contexts: Sequence[int] = (),
    new_tokens: int | None = None,
    rounds: int = 5,
    data: Paths = (),
    text_field: str | Sequence[str] = "text",
    path: str = "auto",
    progress: bool = False,
    encoding: str | None = None,
) -> dict[str, Any]:
    """For each batch size and context, prefill that many tokens of real text and decode `new_tokens` more.

    The result has one of `rows` for the dense model on the same weights, and one for each budget. `path` is auto, or
    puts every row on native or pytorch. Ratios are to the dense model, unless the model has a budget and does
    other work than that one at budget 1, as a loop does: then they are to its own budget 1. If the model has a
    drafter, `speculation` compares generating with it and without, from the same text.
    """
    model = as_decoder(model, "bench")
    budgets, batch_sizes, contexts = map(_as_list, (budgets, batch_sizes, contexts))
    longest = model.config.shape.context
    new_tokens = min(DEFAULT_NEW_TOKENS, longest // 2) if new_tokens is None else new_tokens
    contexts = contexts or [max(1, min(DEFAULT_CONTEXT, longest - new_tokens))]
    _check(path, longest, batch_size=batch_sizes, context=contexts, new_tokens=[new_tokens], rounds=[rounds])
    candidates = _candidates(model, budgets)
    baseline = int(model.budget_range[0] < 1 and candidates[0][0].depth.full_macs != model.depth.full_macs)
    shapes = list(product(dict.fromkeys(batch_sizes), dict.fromkeys(contexts)))
    wanted = rounds * max(batch_sizes) * (max(contexts) + new_tokens)
    reading = {"text_field": text_field, "encoding": encoding}
    source = TextSource(data, ReadingSettings.parse(reading), max(wanted, TEXT_READ)) if data else PythonText()
    refuse_unused_in_reading(reading, source)
    text = _token_ids(model, source, wanted)
    bandwidth, rows, turns = machine.read_bandwidth(model.device), [], count(1)
    speculation, drafts = [], model.drafter is not None
    total = len(shapes) * rounds * (len(candidates) * (1 + -(-new_tokens // STEPS_PER_TURN)) + drafts)
    with use_kernels(path != "pytorch"), progress_bar("timing", total, show=progress) as advance:
        for batch_size, context in shapes:
            ids = spread_rows(text, rounds * batch_size, context + new_tokens).view(rounds, batch_size, -1)
            memory = [
                _warm_up_and_measure_memory(TimedModel(*candidate), ids[0], context, path) for candidate in candidates
            ]
            timed_models = [TimedModel(*candidate) for candidate in candidates]
            times = time_in_turns(timed_models, ids, context, between=lambda: advance(next(turns), ""))
            for timed, seconds, used in zip(timed_models, times, memory, strict=True):
                row = {"method": timed.model.config.method, "budget_requested": timed.budget}
                row |= {"batch_size": batch_size, "context": context, **used}
                rows.append(row | _speeds(timed, seconds, timed_models[baseline], times[baseline], bandwidth))
                timed.caches.clear()  # Otherwise they would count towards the next shape's peak.
            if drafts:
                figures = _time_drafter(model, ids[:, :, :context], new_tokens, lambda: advance(next(turns), ""))
                speculation.append({"batch_size": batch_size, "context": context} | figures)
    return {
        "device": machine.describe_device(model.device),
        "weights": model.weights,
        "bandwidth": bandwidth,
        "text": source.name,
        "new_tokens": new_tokens,
        "rounds": rounds,
        "rows": rows,
    } | ({"speculation": speculation} if drafts else {})


def _time_drafter(model: Model, rounds: Tensor, new_tokens: int, after_round: Callable[[], None]) -> dict[str, float]:
    """`rounds` has the prompts [round, batch, time]. A prompt that would leave no room loses its start."""
    new_tokens, parts = min(new_tokens, model.context_limit - 1), []
    rounds = rounds[:, :, new_tokens - model.context_limit :]
    time_speculation(model, rounds[0, :, -8:].tolist(), min(new_tokens, 16))
    for prompts in rounds.tolist():
        parts.append(time_speculation(model, prompts, new_tokens))
        after_round()
    return SpeculationTimes.total(parts).figures()


def spread_rows(text: Tensor, rows: int, length: int) -> Tensor:
    """[rows, length], from all over the text. They overlap if it is short."""
    if len(text) < length:
        raise TarryError(
            f"the text has {len(text)} tokens, and one row needs {length}; give more, or a shorter context"
        )
    return text.unfold(0, length, 1)[torch.arange(rows) * (len(text) - length + 1) // rows]


def _as_list(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [] if values is None else [values]


def _check(path: str, longest: int, **counts: Sequence[int]) -> None:
    if path not in ("auto", "native", "pytorch"):
        raise TarryError(f"path cannot be {path!r}; choose auto, native or pytorch")
    for name, values in counts.items():
        if not values or not all(isinstance(value, int) and value > 0 for value in values):
            raise TarryError(f"{name} cannot be {', '.join(map(str, values)) or 'empty'}; give whole numbers from 1")
    tokens = max(counts["batch_size"]) * (max(counts["context"]) + counts["new_tokens"][0])
    if counts["rounds"][0] > limits.REPEATS or tokens > limits.EXAMPLES:
        raise TarryError(
            f"a timing has at most {limits.REPEATS:,} rounds of {limits.EXAMPLES:,} tokens; "
            "lower rounds, batch_size or new_tokens"
        )
    if max(counts["context"]) > longest:
        raise TarryError(f"context cannot be {max(counts['context'])}; this model takes 1 to {longest}")


def _candidates(model: Model, budgets: Sequence[float]) -> list[tuple[Model, float | None]]:
    """The models and budgets to time, with the dense model first."""
    for budget in budgets:
        model.depth.policy(budget)  # A bad budget is refused now, and not after minutes of timing.
    if model.config.method == "dense":
        return [(model, 1.0)]
    asked: list[float | None] = [*budgets] or [model.default_budget]
    if not budgets and model.is_calibrated:
        # These are every other budget of a run's table, such as 0.8 and 0.6.
        asked += [budget for budget in model.depth.table_budgets[2::2] if budget >= model.budget_range[0]]
    dense = with_method(model, "dense", {}, seed=0).eval()
    convert_matrices(dense, model.weight_format)
    if dense.depth.full_macs != model.depth.full_macs:  # A looped model or MoE is compared with its own budget 1.
        asked = [1.0, *asked]
    return [(dense, 1.0), *((model, budget) for budget in dict.fromkeys(asked))]


def _token_ids(model: Model, source: TextSource, wanted: int) -> Tensor:
    """A model with no tokenizer gets the text's bytes."""
    ids = (token for block in token_blocks(source, model.tokenizer or byte_tokenizer()) for token in block)
    return torch.from_numpy(np.fromiter(islice(ids, max(wanted, TEXT_READ)), np.int64)) % model.config.shape.vocab_size


def _warm_up_and_measure_memory(timed: TimedModel, ids: Tensor, context: int, path: str) -> dict[str, int | None]:
    """Memory is measured in the warm-up, when no other model's cache exists."""
    device = timed.model.device
    warm_up(timed, ids[:1, :2], 1)  # Compiling takes memory, so it comes first.
    machine.reset_peak_memory(device)
    warm_up(timed, ids, context)
    if path == "native" and _path([*timed.prefills, *timed.steps]) != path:
        raise TarryError(f"{timed.model.config.method} does not run natively here; use the path pytorch, or auto")
    return {"cache_bytes": sum(x.allocated_bytes for x in timed.caches), "peak_bytes": machine.peak_memory(device)}


def _speeds(measured: TimedModel, seconds: Seconds, dense: TimedModel, dense_seconds: Seconds, bandwidth: float) -> Any:
    prefill = _phase(measured.prefills, seconds.prefill, dense.prefills, dense_seconds.prefill)
    decode = _phase(measured.steps, seconds.decode, dense.steps, dense_seconds.decode)
    prefill["seconds_to_first_token"] = Range.of(seconds.prefill)._asdict()
    read = sum(_bytes_read(cast(Model, measured.model), step) for step in measured.steps)
    decode["bandwidth_share"] = read / sum(seconds.decode) / bandwidth
    return {"prefill": prefill, "decode": decode}


def _phase(calls: list[Call], seconds: list[float], dense_calls: list[Call], dense_seconds: list[float]) -> Any:
    """Ratios are taken within each round, whose text and machine noise both models shared."""
    costs, dense_costs = (_by_round(x, len(seconds)) for x in (calls, dense_calls))
    total = sum(costs, Cost())
    work = attrgetter("weight_bytes" if total.skipped_bits else "flops")  # Channel routing saves only bytes.
    saved = [1 - work(cost) / work(dense) for cost, dense in zip(costs, dense_costs, strict=True)]
    shares = [measured / dense for measured, dense in zip(seconds, dense_seconds, strict=True)]
    ratios = [(1 - share) / ideal for share, ideal in zip(shares, saved, strict=True) if ideal >= MIN_SAVING]
    return {
        "path": _path(calls),
        "budget_realised": total.budget,
        "flops_per_token": total.flops / total.tokens,
        "tokens_per_second": Range.of([costs[0].tokens / measured for measured in seconds])._asdict(),
        "speed_up": Range.of([1 / share for share in shares])._asdict(),
        "time_saved_per_flop_saved": Range.of(ratios)._asdict() if ratios else None,
    }


def _by_round(calls: list[Call], rounds: int) -> list[Cost]:
    per_round = len(calls) // rounds
    return [
        sum((call.cost for call in calls[start : start + per_round]), Cost())
        for start in range(0, len(calls), per_round)
    ]


def _path(calls: list[Call]) -> str:
    return " and ".join(sorted({call.path for call in calls}))


def _bytes_read(model: Model, step: Call) -> float:
    """The least that a decoding step reads: once each weight that some token used, and each row's keys and values."""
    shape, cost = model.config.shape, step.cost
    used = sum(entry.amount for entry in step.trace.costs if entry.kind in ("block_macs", "routing_macs"))
    one_token = {"block_macs": used, "routing_macs": 0, "skipped_bits": cost.skipped_bits // cost.tokens}
    weights = (step.rates.block_cost(1, one_token) + step.rates.head_cost(1)).weight_bytes
    return weights + cost.attention_macs * shape.kv_heads / shape.heads * model.norm.weight.element_size()
