"""The frame of pathways in which a block reads a mix of the outputs of all earlier blocks."""

from torch import Tensor

from tarry.model.core.block import Pathway
from tarry.model.core.part import MethodPart
from tarry.model.core.tokens import Tokens
from tarry.model.depth.dense import Depth
from tarry.settings import Settings


class HistoryPathway(Pathway):
    """Output 0 is the embedding. Mixing stays within a token, so the cache has its usual size."""

    @classmethod
    def objection(cls, other: type[MethodPart], settings: Settings) -> str | None:
        if issubclass(other, Depth) and not other.runs_each_block_once:
            return f"{cls.name} weighs one output of each earlier block, and {other.name} skips or repeats blocks"
        return None

    @staticmethod
    def keep(tokens: Tokens, number: int, output: Tensor) -> Tokens:
        return tokens.with_state(**{f"output {number}": output})

    @staticmethod
    def outputs(tokens: Tokens, numbers: range) -> list[Tensor]:
        return [tokens.state[f"output {number}"] for number in numbers]
