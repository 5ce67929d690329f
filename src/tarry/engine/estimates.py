"""What speculation measures as it runs: how often a kind of guess is right, and how long a pass takes."""

import math

# These are standard deviations of logarithms.
TIME_NOISE, LEVEL_DRIFT, KNEE_DRIFT, LEVEL_JUMP, KNEE_SPREAD = 0.08, 0.03, 0.01, 0.3, 0.4
FIRST_KNEE = 3.2  # as measured for low-bit weights with AVX2


class Tally:
    """A rate over about the last `memory` trials. It starts at a prior that counts as `weight` trials."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self._prior, self._weight, self._decay = prior, weight, 1 - 1 / memory
        self._hits = self.trials = 0.0

    @property
    def rate(self) -> float:
        return (self._hits + self._weight * self._prior) / (self.trials + self._weight)

    def add(self, hits: float, trials: float = 1) -> None:
        self._hits, self.trials = self._decay * self._hits + hits, self._decay * self.trials + trials

    def fade(self, share: float) -> None:
        """Goes back towards the prior, so that what was given up is tried again in time."""
        self._hits, self.trials = (1 - share) * self._hits, (1 - share) * self.trials


class PassTime:
    """The time of a pass of n tokens, as a roofline with a round corner: level * cbrt(knee³ + n³).

    Reading the weights takes as long as the arithmetic of `knee` tokens. A Kalman filter follows the logarithms of both
    numbers. The level drifts faster, since the machine's load and the context's length change it.
    """

    def __init__(self) -> None:
        self._level: float | None = None
        self._knee = math.log(FIRST_KNEE)
        self._level_variance, self._knee_variance, self._covariance = LEVEL_JUMP**2, KNEE_SPREAD**2, 0.0

    @property
    def is_measured(self) -> bool:
        return self._level is not None

    def seconds(self, tokens: int) -> float:
        """Until it `is_measured`, only the ratios of these mean anything."""
        return math.exp(self._level or 0) * math.cbrt(math.exp(3 * self._knee) + tokens**3)

    def observe(self, tokens: int, seconds: float) -> None:
        error = math.log(max(seconds, 1e-9) / self.seconds(tokens))
        if self._level is None:
            self._level = error
            return
        self._level_variance += LEVEL_DRIFT**2
        self._knee_variance = min(self._knee_variance + KNEE_DRIFT**2, KNEE_SPREAD**2)
        slope = 1 / (1 + tokens**3 * math.exp(-3 * self._knee))  # of the time, against the knee
        with_level = self._level_variance + slope * self._covariance
        with_knee = self._covariance + slope * self._knee_variance
        variance = with_level + slope * with_knee + TIME_NOISE**2
        limit = 2 * math.sqrt(variance)
        if error < -2 * limit:  # Noise only adds time, so the earlier measurements were disturbed.
            self._level += error
            return
        step = min(error, limit) / variance
        self._level, self._knee = self._level + with_level * step, max(0, self._knee + with_knee * step)
        self._level_variance -= with_level**2 / variance
        self._knee_variance -= with_knee**2 / variance
        self._covariance -= with_level * with_knee / variance

    def expect_jump(self) -> None:
        """Call it when the batch's sequences change, since their contexts differ."""
        self._level_variance = max(self._level_variance, LEVEL_JUMP**2)

    def fade(self, share: float) -> None:
        """Grows more hopeful, so that what was given up is tried again in time."""
        self._level = self._level and self._level - share
