"""What speculation measures as it runs: how often a kind of guess is right, and how long a pass takes."""

import math

# These are standard deviations of logarithms.
TIME_NOISE, LEVEL_DRIFT, KNEE_DRIFT, LEVEL_JUMP, KNEE_SPREAD = 0.08, 0.03, 0.01, 0.3, 0.4
FIRST_KNEE = 3.2  # as measured for low-bit weights with AVX2
HIGHEST_KNEE = 256
KNEE_RETURN = 0.002  # A low knee stops the drafts that would correct it, so it creeps back.
FIRST_OBSERVATIONS = 3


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
    """The time of a pass of n tokens, as a roofline with a round corner: level * cbrt((knee³ + n³) / (knee³ + 1)).

    Reading the weights takes as long as the arithmetic of `knee` tokens. A Kalman filter follows the logarithms of both
    numbers. The level drifts faster, since the machine's load and the context's length change it.
    """

    def __init__(self) -> None:
        self._level, self._knee, self._observations = 0.0, math.log(FIRST_KNEE), 0
        self._level_variance, self._knee_variance, self._covariance = LEVEL_JUMP**2, KNEE_SPREAD**2, 0.0

    @property
    def is_measured(self) -> bool:
        return self._observations >= FIRST_OBSERVATIONS

    def seconds(self, tokens: int) -> float:
        """Until it `is_measured`, only the ratios of these mean anything."""
        cube = math.exp(3 * self._knee)
        return math.exp(self._level) * math.cbrt((cube + tokens**3) / (cube + 1))

    def observe(self, tokens: int, seconds: float) -> None:
        error = math.log(max(seconds, 1e-9) / self.seconds(tokens))
        if not self.is_measured:  # Noise only adds time, so it starts from the quickest.
            self._level += min(error, 0) if self._observations else error
            self._observations += 1
            return
        cube = math.exp(3 * self._knee)
        slope = cube / (cube + tokens**3) - cube / (cube + 1)  # of the time, against the knee
        level_variance = self._level_variance + LEVEL_DRIFT**2
        knee_variance, covariance = self._knee_variance, self._covariance
        knee_variance += KNEE_DRIFT**2 * (knee_variance < KNEE_SPREAD**2)
        with_level, with_knee = level_variance + slope * covariance, covariance + slope * knee_variance
        variance = max(0, with_level + slope * with_knee) + TIME_NOISE**2
        limit = 2 * math.sqrt(variance)
        if error < -2 * limit:  # A long disturbance has ended.
            self._level += error
            return
        step = min(error, limit) / variance
        self._level += with_level * step
        self._knee = min(max(0, self._knee + with_knee * step), math.log(HIGHEST_KNEE))
        self._knee += KNEE_RETURN * max(0, math.log(FIRST_KNEE) - self._knee)
        self._level_variance = level_variance - with_level**2 / variance
        self._knee_variance = knee_variance - with_knee**2 / variance
        self._covariance = covariance - with_level * with_knee / variance

    def expect_jump(self) -> None:
        """Call it when the batch's sequences change, since their contexts differ."""
        self._level_variance = max(self._level_variance, LEVEL_JUMP**2)

    def fade(self, share: float) -> None:
        """Grows more hopeful, so that what was given up is tried again in time."""
        self._level -= share
