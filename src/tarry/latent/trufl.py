"""Truncated flows (Tan et al., ICLR 2022), reconstructed from the abstract.

A category x becomes a continuous z, through a q(z | x) whose support is a learned box. In each dimension, with
0 < a < b < 1 and a concentration k:

    v = σ(logit(Uniform(0, 1)) / k),  u = a + (b - a) v,  z = logit(u)
    p(x | z) = π(x) q(z | x) / Σ_x' π(x') q(z | x')              π is the categories' frequency
    log P(x) ≥ E_q[log p(z) + log p(x | z) - log q(z | x)] - log Z

Z is the prior's mass on the union of the boxes. Generation draws z from the prior, and rejects it outside the union.
Where boxes are disjoint, p(x | z) is 1.

The prior p(z_t | z_<t) is a mixture of logistics, whose parameters an LSTM gives. At k = 1, u is uniform in its box,
and no gradient tells a box that it overlaps another. Above 1 the density falls to 0 at the edges, and the gradient is
exact.
"""

import math
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from tarry import limits
from tarry.model.plain.network import Losses, Network, PlainConfig, Targets, uniform_noise
from tarry.model.plain.sequences import Packed, State
from tarry.settings import Settings, Unused, unused_if

EDGE = 1e-6  # Numbers in (0, 1) stay this far from its ends, where a logit is infinite.
DENSITIES_AT_ONCE = 1 << 22
UNSEEN_SHARE = 1e-6  # the weight of the categories' frequency beside the accepted draws, so that no logit is infinite


class TruflSettings(Settings):
    dequantiser: Literal["truncated", "uniform", "gaussian"] = "truncated"
    """Learned boxes; or a baseline: fixed boxes that tile the space, or learned Gaussians."""
    latent_size: int = Field(default=4, gt=0, le=64)
    """Dimensions of z."""
    concentration: float = Field(default=5.0, ge=1, le=100)
    """How far the density in a learned box is drawn to its centre; 1 is uniform."""
    components: PositiveInt = 32
    """Logistics in the prior's mixture."""
    layers: int = Field(default=1, gt=0, le=limits.LAYERS)
    """Layers of the LSTM."""
    draws: int = Field(default=64, gt=0, le=limits.DRAWS)
    """Samples of the prior for each token, in generation and to estimate Z."""

    def unused(self) -> Unused:
        because = f"on the {self.dequantiser} dequantiser"
        return unused_if(self.dequantiser != "truncated", "concentration", because=because)


def logistic_log_density(x: Tensor) -> Tensor:
    return -x.abs() - 2 * F.softplus(-x.abs())


def tiling(weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Corners a and b [categories, size] of boxes that tile the unit cube, with volumes in proportion to `weights`."""
    low, high = weights.new_zeros(len(weights), size), weights.new_ones(len(weights), size)
    pending = [weights.argsort(descending=True, stable=True)]
    while pending:
        if len(group := pending.pop()) > 1:
            shares = weights[group].cumsum(0) / weights[group].sum()
            count, sides = int((shares[:-1] - 0.5).abs().argmin()) + 1, high[group[0]] - low[group[0]]
            axis = sides.argmax()
            cut = low[group[0], axis] + shares[count - 1] * sides[axis]
            high[group[:count], axis] = low[group[count:], axis] = cut
            pending += [group[:count], group[count:]]
    return low, high


class Boxes(nn.Module):
    def __init__(self, categories: int, size: int, concentration: float) -> None:
        super().__init__()
        self.concentration = concentration
        self.lengths = nn.Parameter(torch.zeros(categories, size, 3))  # Their softmax is a, b - a and 1 - b.

    def place(self, low: Tensor, high: Tensor) -> None:
        self.lengths.data.copy_(torch.stack([low, high - low, 1 - high], 2).clamp(min=EDGE).log())

    def sample(self, ids: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Returns z [n, size], and log q(z | x) [n]."""
        a, width, _ = self.lengths.softmax(2)[ids].unbind(2)
        v = (uniform.logit(EDGE) / self.concentration).sigmoid()
        z = (a + width * v).logit(EDGE)
        return z, self._log_density(z, v, width)

    def log_densities(self, z: Tensor) -> Tensor:
        """log q(z | x) for every x, as [n, categories]. It is computed only inside the boxes."""
        (a, width, _), u = self.lengths.softmax(2).unbind(2), z.sigmoid()
        with torch.no_grad():
            is_inside = torch.ones(len(z), len(a), dtype=torch.bool, device=z.device)
            for coordinate, low, high in zip(u.T, a.T, (a + width).T, strict=True):
                is_inside &= (coordinate[:, None] > low) & (coordinate[:, None] < high)
        n, x = is_inside.nonzero().T
        inside = self._log_density(z[n], (u[n] - a[x]) / width[x], width[x])
        return z.new_full(is_inside.shape, -torch.inf).index_put((n, x), inside)

    def _log_density(self, z: Tensor, v: Tensor, width: Tensor) -> Tensor:
        logit, k = v.logit(EDGE), self.concentration
        of_v = logistic_log_density(k * logit) + math.log(k) - logistic_log_density(logit)
        return (of_v - width.log() + logistic_log_density(z)).sum(1)


class Gaussians(nn.Module):
    """The encoder of categorical normalising flows (Lippe and Gavves, arXiv 2006.09790), with `Boxes`' methods."""

    def __init__(self, categories: int, size: int) -> None:
        super().__init__()
        self.moments = nn.Parameter(torch.zeros(categories, size, 2))  # the mean, and the log of the scale

    def place(self, low: Tensor, high: Tensor) -> None:
        first, third = (torch.lerp(low, high, quartile).logit(EDGE) for quartile in (0.25, 0.75))
        self.moments.data.copy_(torch.stack([(first + third) / 2, ((third - first) / 2).log()], 2))

    def sample(self, ids: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        (mean, log_scale), noise = self.moments[ids].unbind(2), torch.special.ndtri(uniform.clamp(EDGE, 1 - EDGE))
        return mean + log_scale.exp() * noise, self._log_density(noise, log_scale)

    def log_densities(self, z: Tensor) -> Tensor:
        mean, log_scale = self.moments.unbind(2)
        return self._log_density((z[:, None] - mean) * (-log_scale).exp(), log_scale)

    @staticmethod
    def _log_density(noise: Tensor, log_scale: Tensor) -> Tensor:
        return -noise.square().sum(-1) / 2 - (log_scale + math.log(2 * math.pi) / 2).sum(-1)


class Trufl(Network):
    """TRUFL-style model: a density over characters that are dequantised into learned, bounded supports."""

    name = "trufl"
    source = "ICLR 2022"
    settings_type = TruflSettings
    loss_kind = "bound"
    text_defaults: ClassVar = {"width": 192, "context": 64, "batch_size": 32}
    log_frequencies: Tensor

    def __init__(self, config: PlainConfig) -> None:
        super().__init__(config)
        settings, width, categories = self.settings, config.shape.width, config.shape.vocab_size
        size, is_uniform = settings.latent_size, settings.dequantiser == "uniform"
        self.dequantiser: Boxes | Gaussians
        if settings.dequantiser == "gaussian":
            self.dequantiser = Gaussians(categories, size)
        else:
            self.dequantiser = Boxes(categories, size, 1 if is_uniform else settings.concentration)
        self.dequantiser.requires_grad_(not is_uniform)
        self.register_buffer("log_frequencies", torch.zeros(categories))
        self.input = nn.Sequential(nn.Linear(size, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.lstm = nn.LSTM(width, width, settings.layers)
        self.head = nn.Linear(width, settings.components * (1 + 2 * size))
        with torch.no_grad():  # The components start apart, or they would all learn the same.
            self.head.bias.view(settings.components, -1)[:, 1 : 1 + size].normal_(std=1.5)
        self._place(torch.ones(categories))

    def init_from_data(self, ids: Tensor) -> None:
        self._place(ids.bincount(minlength=len(self.log_frequencies)) + 0.1)

    def _place(self, counts: Tensor) -> None:
        self.log_frequencies.copy_((counts / counts.sum()).log())
        self.dequantiser.place(*tiling(counts, self.settings.latent_size))

    def initial_state(self, rows: int) -> State:
        return (self.head.weight.new_zeros(rows, self.lstm.num_layers, self.lstm.hidden_size),) * 2

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        assert keys is not None
        z = self.dequantiser.sample(tokens.ids, uniform_noise(keys, 0, self.settings.latent_size))[0]
        return tokens.run_lstm(self.lstm, self.input(z), state)

    def logits(self, hidden: Tensor, keys: Tensor | None = None) -> Tensor:
        """The mean of p(x | z) over the accepted draws, so that sampling from it is sampling by rejection."""
        assert keys is not None
        counts = self.decoded_draws(hidden, keys) + UNSEEN_SHARE * self.log_frequencies.exp()
        return counts.log().log_softmax(1)

    def decoded_draws(self, hidden: Tensor, keys: Tensor) -> Tensor:
        """[n, categories]: the sum of p(x | z) over draws from the prior, to which a rejected draw adds nothing."""
        draws, size, sums = self.settings.draws, self.settings.latent_size, []
        rows = max(1, DENSITIES_AT_ONCE // (draws * size * len(self.log_frequencies)))
        for part, part_keys in zip(hidden.split(rows), keys.split(rows), strict=True):
            log_weights, mean, log_scale = self._prior(part)
            noise = uniform_noise(part_keys, 1, draws, 1 + size)
            component = torch.searchsorted(log_weights.exp().cumsum(1), noise[..., 0].contiguous())
            chosen = component.clamp(max=self.settings.components - 1)[..., None]
            z = mean.take_along_dim(chosen, 1) + log_scale.take_along_dim(chosen, 1).exp() * noise[..., 1:].logit()
            joint = self.log_frequencies + self.dequantiser.log_densities(z.flatten(0, 1))
            sums.append(joint.softmax(1).nan_to_num(0).unflatten(0, (-1, draws)).sum(1))
        return torch.cat(sums)

    def losses(self, tokens: Packed, targets: Targets) -> Losses:
        """Minus the bound. Training leaves out -log Z. A score has 1 - Z, which is less, and has no sampling bias."""
        z, _ = self._encode(tokens.ids)
        next_ids = tokens.ids.masked_scatter(targets.is_scored, targets.ids)
        next_z, log_q = self._encode(next_ids)
        # The z that is scored must be the one that the next step reads.
        follows = tokens.from_rows(tokens.to_rows(targets.is_scored).roll(1, dims=1)) & (tokens.position > 0)
        z = tokens.from_rows(tokens.to_rows(next_z).roll(1, dims=1)).where(follows[:, None], z)
        hidden = tokens.run_lstm(self.lstm, self.input(z))[0][targets.is_scored]
        z, log_q = next_z[targets.is_scored], log_q[targets.is_scored]

        log_weights, mean, log_scale = self._prior(hidden)
        per_component = (logistic_log_density((z[:, None] - mean) * (-log_scale).exp()) - log_scale).sum(2)
        bound = (log_weights + per_component).logsumexp(1) + self.log_posterior(targets.ids, z, log_q) - log_q
        if not self.training and isinstance(self.dequantiser, Boxes):
            keys = torch.randint(2**24, (len(hidden),), device=hidden.device)
            bound = bound + 1 - self.decoded_draws(hidden, keys).sum(1) / self.settings.draws
        return Losses(-bound)

    def log_posterior(self, ids: Tensor, z: Tensor, log_q: Tensor) -> Tensor:
        """log p(x | z). A token's own z counts as inside its box, however it was rounded."""
        joint = self.log_frequencies + self.dequantiser.log_densities(z).scatter(1, ids[:, None], log_q[:, None])
        return -F.cross_entropy(joint, ids, reduction="none")

    def _encode(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.dequantiser.sample(ids, torch.rand(len(ids), self.settings.latent_size, device=ids.device))

    def _prior(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log weights [n, components], and the means and log scales [n, components, size]."""
        size = self.settings.latent_size
        logits, mean, log_scale = self.head(hidden).unflatten(1, (-1, 1 + 2 * size)).split([1, size, size], 2)
        return logits[..., 0].log_softmax(1), mean, log_scale.clamp(-9, 5) - 1
