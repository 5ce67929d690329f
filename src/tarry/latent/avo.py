"""Annealed variational objectives (Huang et al., arXiv 1809.01818).

A posterior is a chain z_0 ~ q_0, z_t ~ q_t(· | z_{t-1}) for t = 1 … T, and each transition has a reverse r_t. All are
diagonal Gaussians. The ELBO punishes mass where the target p has little, so the chain tends to settle on one mode. AVO
gives each transition a target of its own, on the way from q_0 to p:

    ELBO = E[log p(z_T) - log q_0(z_0) + Σ_t (log r_t(z_{t-1} | z_t) - log q_t(z_t | z_{t-1}))]
    log f_t = (1 - t/T) log q_0 + (t/T) log p
    J_t = E[log f_t(z_t) + log r_t(z_{t-1} | z_t) - log q_t(z_t | z_{t-1})]         with z_{t-1} held fixed

The J_t bound nothing, so some batches train by them and the others by the ELBO.

`Chain` works on any target density. `Avo` is our use of it: a latent before the head of an LSTM language model, with
p(z) = p(z | context) p(y | z, context). The chain sees y, so it serves only to train and to score.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.distributions import Normal

from tarry import limits
from tarry.model.plain.network import Losses, Network, PlainConfig, Targets, uniform_noise
from tarry.model.plain.sequences import Packed, State
from tarry.settings import Settings, Unused, unused_if

LogDensity = Callable[[Tensor], Tensor]  # z [n, size] -> [n], up to a constant
MIN_SCALE = 1e-3


def normal(mean: Tensor, raw_scale: Tensor) -> Normal:
    return Normal(mean, F.softplus(raw_scale) + MIN_SCALE, validate_args=False)


class Transition(nn.Module):
    """A Gaussian whose mean is a gated update of z."""

    def __init__(self, size: int, hidden: int, context: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(size + context, hidden), nn.Linear(hidden, 3 * size)

    def forward(self, z: Tensor, context: Tensor | None) -> Normal:
        inputs = z if context is None else torch.cat([z, context], 1)
        proposal, gate, raw_scale = self.output(F.elu(self.hidden(inputs))).chunk(3, 1)
        return normal(torch.lerp(z, proposal, gate.sigmoid()), raw_scale)


class Chain(nn.Module):
    """Transitions on z [n, size]. They may also read a context [n, context], as an amortised posterior does."""

    def __init__(self, size: int, transitions: int, hidden: int = 32, context: int = 0) -> None:
        super().__init__()
        self.forwards, self.reverses = (
            nn.ModuleList(Transition(size, hidden, context) for _ in range(transitions)) for _ in range(2)
        )

    def sample(self, start: Normal, log_target: LogDensity, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns z_T and its log importance weight [n], whose mean is the ELBO. `start` is q_0, over [n, size]."""
        z = start.rsample()
        log_weight = -start.log_prob(z).sum(1)
        for next_z, log_ratio in self._walk(z, context, detach=False):
            z, log_weight = next_z, log_weight + log_ratio
        return z, log_weight + log_target(z)

    def annealed_objectives(self, start: Normal, log_target: LogDensity, context: Tensor | None = None) -> Tensor:
        """A sample of each J_t, as [T, n]. Only transition t and any parameters of `log_target` get its gradient."""
        start, objectives = Normal(start.loc.detach(), start.scale.detach(), validate_args=False), []
        context = None if context is None else context.detach()
        for t, (z, log_ratio) in enumerate(self._walk(start.rsample(), context, detach=True), 1):
            objectives.append(torch.lerp(start.log_prob(z).sum(1), log_target(z), t / len(self.forwards)) + log_ratio)
        return torch.stack(objectives)

    def _walk(self, z: Tensor, context: Tensor | None, detach: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each z_t, and log r_t - log q_t."""
        for forward, reverse in zip(self.forwards, self.reverses, strict=True):
            before = z.detach() if detach else z
            q = forward(before, context)
            z = q.rsample()
            yield z, (reverse(z, context).log_prob(before) - q.log_prob(z)).sum(1)


class AvoSettings(Settings):
    layers: int = Field(default=1, gt=0, le=limits.LAYERS)
    """Layers of the LSTM."""
    latent_size: PositiveInt = 8
    """Dimensions of z."""
    transitions: int = Field(default=5, ge=0, le=limits.LAYERS)
    """The length of the chain; 0 gives a plain conditional VAE."""
    annealed_share: float = Field(default=0.2, ge=0, lt=1)
    """The share of the batches on which the chain trains by the annealed objectives."""
    draws: int = Field(default=16, gt=0, le=limits.DRAWS)
    """Samples of z for each token: importance samples in a score, and samples of the prior in generation."""

    only_in_training = frozenset({"annealed_share"})

    def unused(self) -> Unused:
        return unused_if(not self.transitions, "annealed_share", because="without transitions")


class Avo(Network):
    """Annealed variational objectives: a latent before an LSTM's head, whose posterior is an annealed chain."""

    name = "avo"
    source = "arXiv 1809.01818"
    settings_type = AvoSettings
    loss_kind = "bound"
    text_defaults: ClassVar = {"width": 128, "context": 64, "batch_size": 16}

    def __init__(self, config: PlainConfig) -> None:
        super().__init__(config)
        width, size = config.shape.width, self.settings.latent_size
        self.embedding = nn.Embedding(config.shape.vocab_size, width)
        self.lstm = nn.LSTM(width, width, self.settings.layers)
        self.prior, self.posterior = nn.Linear(width, 2 * size), nn.Linear(2 * width, 4 * size)
        nn.init.zeros_(self.posterior.weight[: 2 * size])  # q_0 is an offset from the prior, and starts near it.
        self.chain = Chain(size, self.settings.transitions, hidden=4 * size, context=2 * size)
        self.from_context, self.from_latent = nn.Linear(width, width), nn.Linear(size, width, bias=False)
        self.head = nn.Linear(width, config.shape.vocab_size)

    def initial_state(self, rows: int) -> State:
        return (self.head.weight.new_zeros(rows, self.lstm.num_layers, self.lstm.hidden_size),) * 2

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        return tokens.run_lstm(self.lstm, self.embedding(tokens.ids), state)

    def logits(self, hidden: Tensor, keys: Tensor | None = None) -> Tensor:
        """The mean of p(y | z, context) over samples of the prior. A draw from it is a draw from the model."""
        assert keys is not None
        prior, context = normal(*self.prior(hidden).chunk(2, 1)), self.from_context(hidden)
        noise = uniform_noise(keys, 0, self.settings.draws, self.settings.latent_size)
        total = hidden.new_tensor(-torch.inf)
        for z in prior.icdf(noise.transpose(0, 1)):
            total = total.logaddexp(self._decode(z, context, *self._decoder_weights()))
        return total - math.log(self.settings.draws)

    def losses(self, tokens: Packed, targets: Targets) -> Losses:
        """Minus the ELBO in training, and otherwise minus the tighter importance-weighted bound."""
        hidden, settings = self(tokens, self.initial_state(tokens.shape[0]))[0][targets.is_scored], self.settings
        model = self.prior(hidden), self.from_context(hidden), *self._decoder_weights()
        offset, chain_context = self.posterior(torch.cat([hidden, self.embedding(targets.ids)], 1)).chunk(2, 1)
        start = normal(*(model[0] + offset).chunk(2, 1))

        def log_weights() -> Tensor:
            return self.chain.sample(start, partial(self._log_joint, targets.ids, *model), chain_context)[1]

        if not self.training:
            samples = torch.stack([log_weights() for _ in range(settings.draws)])
            return Losses(math.log(settings.draws) - samples.logsumexp(0))
        if not settings.transitions or float(torch.rand(())) >= settings.annealed_share:
            return Losses(-log_weights())
        with torch.no_grad():  # It is only logged.
            elbo = log_weights()
        fixed_target = partial(self._log_joint, targets.ids, *(x.detach() for x in model))
        objectives = self.chain.annealed_objectives(start, fixed_target, chain_context)
        return Losses(-elbo, {"annealed": (1.0, -objectives.sum(0).mean())})

    def _decoder_weights(self) -> tuple[Tensor, ...]:
        return self.from_latent.weight, self.head.weight, self.head.bias

    @staticmethod
    def _decode(z: Tensor, context: Tensor, *weights: Tensor) -> Tensor:
        """log p(y | z, context), for every y."""
        return F.linear((context + F.linear(z, weights[0])).tanh(), *weights[1:]).log_softmax(1)

    def _log_joint(self, ids: Tensor, prior: Tensor, context: Tensor, *weights_and_z: Tensor) -> Tensor:
        *weights, z = weights_and_z
        likelihood = self._decode(z, context, *weights).gather(1, ids[:, None])[:, 0]
        return normal(*prior.chunk(2, 1)).log_prob(z).sum(1) + likelihood
