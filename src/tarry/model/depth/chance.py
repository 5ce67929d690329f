"""Routing by chance, the baseline that every router has to beat."""

from torch import Tensor

from tarry.model.core.call import Past
from tarry.model.depth.router import Router


class Chance(Router):
    """A baseline: tokens are chosen at random."""

    name = "random"
    source = "arXiv 2404.02258"
    threshold = 0.5

    def score(self, hidden: Tensor, past: Past) -> Tensor:
        return past.noise()
