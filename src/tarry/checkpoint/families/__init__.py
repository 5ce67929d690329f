"""The model families of transformers that the decoder can be, by `model_type`."""

from tarry.checkpoint.families import adaptive, dense, gemma
from tarry.checkpoint.families.family import Family

__all__ = ["FAMILIES", "Family"]

# A model exports as the first that has its shape.
FAMILIES: dict[str, Family] = dense.FAMILIES | gemma.FAMILIES | adaptive.FAMILIES
