"""An example of adding a routing method in one file.

tarry train --plugin examples/novelty_router.py --method novelty
"""

from pydantic import PositiveInt
from torch import nn

import tarry


class NoveltySettings(tarry.RouterSettings):
    features: PositiveInt = 16
    """The dimension of the projection in which tokens are compared."""


@tarry.register
class Novelty(tarry.Router):
    """Scores a token by its distance from the previous token, minus the recent average of that distance."""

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
