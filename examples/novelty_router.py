"""A routing method of your own, in one file: tarry train --plugin examples/novelty_router.py --method novelty"""

from pydantic import PositiveInt
from torch import nn

import tarry


class NoveltySettings(tarry.RouterSettings):
    features: PositiveInt = 16
    """Size of the space in which tokens are compared."""


@tarry.register
class Novelty(tarry.Router):
    """A token runs the block if it differs from the token before by more than tokens lately have."""

    name = "novelty"
    settings_type = NoveltySettings

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.norm = nn.RMSNorm(shape.width)
        self.project = nn.Linear(shape.width, settings.features, bias=False)

    def score(self, hidden, past):
        features = self.project(self.norm(hidden))
        distance = (features - past.previous(features)).square().mean(-1)
        return distance - past.moving_mean(distance, window=32)
