"""EVE's two controllers (Ruffenach, arXiv 2603.28219). They run after an optimiser step, without gradients.

    thermostat:  log β_i += 0.2 * (how far unit i's mean KL is outside kl_targets)
    homeostat:   unit i's weights for μ are multiplied by (the nearest point of the band / its mean μ²)^0.11

The names are the paper's, and the rules follow the author's code. A unit's mean μ² is called its energy.
"""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from tarry.model.core.part import FullPrecision
from tarry.settings import Settings, Unused, unused_if

ACTIVE_DIVERGENCE = 1e-4  # A unit with a smaller KL is indistinguishable from its prior.
MIN_ACTIVE_SHARE = 0.05  # A unit that is active for a smaller share of the tokens has collapsed.
KL_WEIGHT_RANGE = (1e-6, 0.1)
KL_WEIGHT_SPREAD = 4.0  # how far one unit's β may be from its block's mean, as a factor
DIVERGENCE_RATE, ENERGY_RATE = 0.1, 0.05  # of the moving averages
THERMOSTAT_GAIN, HOMEOSTAT_GAIN = 0.2, 0.22
LARGEST_RESCALING = 1.35


class ControlSettings(Settings):
    kl_weight: float = Field(default=2e-4, ge=0, le=KL_WEIGHT_RANGE[1])
    """Where each unit's β starts, as if the model had 3,072 units in all; 0.000002 on a pretrained model."""
    kl_targets: tuple[NonNegativeFloat, PositiveFloat] = (0.05, 0.30)
    """The range in which the thermostat keeps each unit's KL divergence, by moving its β."""
    band: tuple[PositiveFloat, PositiveFloat] = (0.08, 0.145)
    """The range in which the band loss and the homeostat keep each unit's mean μ²."""
    thermostat: bool = True
    """Whether β is steered; not on a pretrained model."""
    homeostat: bool = True
    """Whether the weights of μ are rescaled towards the band; not on a pretrained model."""
    control_warmup: NonNegativeInt = 200
    """Steps before the controllers first act."""
    control_every: PositiveInt = 10
    """Steps between their actions."""

    only_in_training = frozenset(
        {"kl_weight", "kl_targets", "band", "thermostat", "homeostat", "control_warmup", "control_every"}
    )

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name in ("kl_targets", "band"):
            if (ends := getattr(self, name))[0] >= ends[1]:
                raise ValueError(f"{name} must be two rising numbers, not {list(ends)}")
        if self.thermostat and self.kl_weight < KL_WEIGHT_RANGE[0]:
            raise ValueError(f"the thermostat keeps kl_weight above {KL_WEIGHT_RANGE[0]:f}; set thermostat=false")
        return self

    def unused(self) -> Unused:
        has_none = not (self.thermostat or self.homeostat)
        timing = unused_if(has_none, "control_warmup", "control_every", because="without a thermostat or a homeostat")
        return timing | unused_if(not self.thermostat, "kl_targets", because="without the thermostat")

    def band_penalty(self, energy: Tensor) -> Tensor:
        """Mean μ² [rows, units] -> [rows]."""
        low, high = self.band
        return (F.relu(low - energy).square() + F.relu(energy - high).square()).mean(-1)


class Controllers(FullPrecision):
    kl_weights: Tensor  # β of each unit
    # These three are moving averages, which are negative until they first have a value.
    divergence: Tensor
    energy: Tensor
    active: Tensor

    def __init__(self, settings: ControlSettings, units: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("kl_weights", torch.full((units,), settings.kl_weight))
        for name in ("divergence", "energy", "active"):
            self.register_buffer(name, torch.full((units,), -1.0))

    def statistics(self, energy: Tensor, divergence: Tensor) -> dict[str, Tensor]:
        """The values whose means `step` needs, from μ² and the KL divergence [tokens, units]."""
        statistics = {"energy": energy} if self.settings.homeostat else {}
        if self.settings.thermostat:
            statistics |= {"divergence": divergence, "active": divergence > ACTIVE_DIVERGENCE}
        return statistics

    def step(self, done: int, means: dict[str, Tensor]) -> Tensor | None:
        """Returns the factor [units] by which to rescale μ, if it is time to."""
        settings = self.settings
        if settings.homeostat:
            _update_average(self.energy, means["energy"], ENERGY_RATE)
        if done < settings.control_warmup or done % settings.control_every:
            return None
        if settings.thermostat:
            self._steer_kl_weights(means["divergence"], means["active"])
        return self.rescaling(HOMEOSTAT_GAIN, LARGEST_RESCALING) if settings.homeostat else None

    def _steer_kl_weights(self, divergence: Tensor, active: Tensor) -> None:
        _update_average(self.divergence, divergence.clamp(min=0), DIVERGENCE_RATE)
        _update_average(self.active, active, DIVERGENCE_RATE)
        error = self.divergence - self.divergence.clamp(*self.settings.kl_targets)
        # A collapsed unit's β falls.
        error = torch.where(self.active < MIN_ACTIVE_SHARE, error - error.abs() - 0.5, error)
        weights = (self.kl_weights * (THERMOSTAT_GAIN * error.clamp(max=1)).exp()).clamp(*KL_WEIGHT_RANGE)
        self.kl_weights.copy_(weights.clamp(weights.mean() / KL_WEIGHT_SPREAD, weights.mean() * KL_WEIGHT_SPREAD))

    def rescaling(self, gain: float, largest: float) -> Tensor:
        energy = self.energy.clamp(min=1e-12)
        factor = (energy.clamp(*self.settings.band) / energy).pow(gain / 2).clamp(1 / largest, largest)
        self.energy.mul_(factor.square())  # Otherwise the same excess would be corrected again.
        return factor


def _update_average(average: Tensor, value: Tensor, rate: float) -> None:
    average.copy_(torch.where(average < 0, value, average.lerp(value, rate)))
