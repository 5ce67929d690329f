"""Fitting the stand-ins and probes of predictive routing to a frozen model, one step of one block at a time."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.model.core.block import Block
from tarry.model.core.context import Past
from tarry.model.core.tokens import Tokens
from tarry.model.depth.predictive import (
    ERROR_QUANTILES,
    ConstantStandIn,
    NarrowStandIn,
    Predictive,
    Probe,
    SkippableStep,
)
from tarry.model.feedforward.swiglu import SwiGLU
from tarry.progress import progress_bar
from tarry.retrofitting.regression import Ridge
from tarry.retrofitting.sensitivity import Sensitivity, measure_sensitivities
from tarry.retrofitting.stepping import TOKENS_AT_ONCE, embedded, plain_context, through
from tarry.training.folder import RunFolder

HARD_TOKEN_WEIGHT = 0.15  # beside 1 for the easier half, which is what a stand-in mostly serves
HARM_FLOOR = 0.02  # of the mean: differences among harmless tokens are not worth predicting
SINK_SIZE = 100  # times the median update
ROUTER_STEPS = 100


@torch.no_grad()
def fit_predictive(model: Model, rows: Tensor, folder: RunFolder, seed: int, progress: bool) -> None:
    """On rows [batch, time]. Each finished part is kept in the folder, so an interrupted fit goes on."""
    detours, blocks = cast(Predictive, model.depth).skippable_steps(), model.block_list()
    with progress_bar("measuring sensitivity", rows.numel(), show=progress) as advance:
        measured = folder.stage("sensitivity", partial(measure_sensitivities, model, detours, rows, seed, advance))
    batches, done = embedded(model, rows, TOKENS_AT_ONCE), 0
    with progress_bar("fitting stand-ins", len(detours), show=progress) as advance:
        for number, detour in enumerate(detours):
            block = blocks[detour.layer]
            before = [through(blocks[done : detour.layer], tokens) for tokens in batches]
            batches = [detour.run_full(tokens, plain_context(tokens), block) for tokens in before]
            sensitivity = Sensitivity(*(measured[name][number].to(model.device) for name in Sensitivity._fields))
            fit = partial(_fit_detour, detour, block, before, batches, sensitivity)
            detour.load_state_dict(folder.stage(f"detour-{number}", fit))
            done = detour.layer + 1
            advance(number + 1, "")


def _fit_detour(
    detour: SkippableStep, block: Block, before: Sequence[Tokens], after: Sequence[Tokens], sensitivity: Sensitivity
) -> dict[str, Tensor]:
    # A row's first token always runs, and its huge state would swamp every fit.
    position = torch.cat([tokens.layout.position for tokens in before])
    fitted = position > 0
    x = torch.cat([tokens.hidden for tokens in before])[fitted]
    updates = torch.cat([tokens.hidden for tokens in after])[fitted].float() - x
    normed = F.rms_norm(x.float(), x.shape[1:], eps=block.ffn_norm.eps)
    regression = Ridge(normed)
    neurons = None if detour.step == "mix" else _activations(block, x)

    # So would a later sink's, such as a BOS token between documents. The probe still sees those, to run them.
    sizes = updates.norm(dim=-1)
    weights = ordinary = (sizes <= SINK_SIZE * sizes.median()).float()
    for _ in range(2):  # the second time, with an eye on the tokens that will be skipped
        if neurons is None:
            errors = _fit_constant(cast(ConstantStandIn, detour.stand_in), updates, weights)
        else:
            stand_in = cast(NarrowStandIn, detour.stand_in)
            errors = _fit_narrow(stand_in, block, neurons, updates, weights, sensitivity.directions)
        harm = sensitivity.harm(errors, fitted)
        harm += HARM_FLOOR * harm[ordinary > 0].mean() + 1e-30
        harm = _level_over_positions(harm, position[fitted])
        weight, bias, predicted = _fit_log_mean(regression, normed, harm)
        weights = ordinary * ((predicted < predicted.median()) + HARD_TOKEN_WEIGHT)

    price = math.log(detour.saved_macs / block.macs)
    levels = torch.linspace(0, 1, ERROR_QUANTILES, device=x.device)
    detour.harm.copy_(predicted.quantile(levels) - price)
    if isinstance(detour.router, Probe):
        detour.router.linear.load_state_dict({"weight": weight, "bias": bias - price})
    else:
        _train_router(detour, before, fitted, harm.log())
    return detour.state_dict()


def _activations(block: Block, x: Tensor) -> Tensor:
    """[tokens, ffn_width]: what the block's own neurons make of x."""
    ffn = cast(SwiGLU, block.ffn)
    return torch.cat([ffn.neurons(block.ffn_norm(part)).float() for part in x.split(TOKENS_AT_ONCE)])


def _fit_constant(stand_in: ConstantStandIn, updates: Tensor, weights: Tensor) -> Tensor:
    stand_in.update.copy_(weights @ updates / weights.sum())
    return updates - stand_in.update


def _fit_narrow(
    stand_in: NarrowStandIn, block: Block, neurons: Tensor, updates: Tensor, weights: Tensor, directions: Tensor
) -> Tensor:
    """Keep the neurons whose variation matters most, and let their outputs make up for the rest. Returns the errors."""
    ffn, shares = cast(SwiGLU, block.ffn), weights / weights.sum()
    outputs = ffn.output.weight.float()
    variance = shares @ neurons.square() - (shares @ neurons).square()
    importance = variance * ((directions @ outputs) * outputs).sum(0)
    kept = importance.topk(stand_in.output.in_features).indices.sort().values

    features, own = neurons[:, kept], outputs[:, kept]
    missing = updates - features @ own.T
    correction, bias = Ridge(features, weights).solve(missing)  # so the ridge pulls towards the neurons' own outputs
    stand_in.norm.load_state_dict(block.ffn_norm.state_dict())
    for narrow, wide in ((stand_in.gate, ffn.gate), (stand_in.up, ffn.up)):
        narrow.load_state_dict({name: tensor[kept] for name, tensor in wide.state_dict().items()})
    stand_in.output.load_state_dict({"weight": own + correction, "bias": bias})
    return missing - F.linear(features, correction, bias)


def _level_over_positions(harm: Tensor, position: Tensor) -> Tensor:
    """Early in a row, more tokens are still to come that an error can reach. A probe that learned this would
    overspend on short texts and underspend on long ones.
    """
    stretches = F.one_hot(position.float().sqrt().long() // 2).float()
    log_harm = harm.log()
    levels = log_harm @ stretches / stretches.sum(0).clamp(min=1)
    return (log_harm - stretches @ levels + log_harm.mean()).exp()


def _fit_log_mean(regression: Ridge, features: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A linear prediction of the log of the mean of positive values: weight, bias and predictions.

    Regressing their logs would give the geometric mean, which overlooks rare, large harm. These steps fit a gamma GLM.
    """
    target = values.log()
    for _ in range(4):
        weight, bias = regression.solve(target[:, None])
        predicted = F.linear(features, weight, bias).squeeze(1)
        target = predicted + (values / predicted.exp() - 1).clamp(max=4)
    shift = (values / predicted.exp()).mean().log()
    return weight, bias + shift, predicted + shift


def _train_router(detour: SkippableStep, batches: Sequence[Tokens], fitted: Tensor, log_harm: Tensor) -> None:
    """A user's router learns to rank as the harm does, if it has anything to learn."""
    router = copy.deepcopy(detour.router).float()  # small steps would round away in bfloat16
    if not (parameters := list(router.parameters())):
        return
    target = log_harm.new_zeros(len(fitted)).masked_scatter(fitted, log_harm - log_harm.mean())
    targets = target.split([tokens.layout.size for tokens in batches])
    optimizer = torch.optim.Adam(parameters, detour.settings.router_learning_rate or 1e-3)
    for step in range(ROUTER_STEPS):
        tokens, wanted = batches[step % len(batches)], targets[step % len(batches)]
        with torch.enable_grad():
            score = router(tokens.hidden.float(), Past(tokens.layout, plain_context(tokens)))
            (score - wanted)[tokens.layout.position > 0].var().backward()  # an offset changes no ranking
        optimizer.step()
        optimizer.zero_grad()
    detour.router.load_state_dict(router.state_dict())
