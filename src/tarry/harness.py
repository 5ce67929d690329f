"""Importing this module registers the back end `tarry` with lm-evaluation-harness. It also imports `tarry.hf`."""

from tarry.errors import require

require("lm_eval.models.huggingface", "lm-eval", "for the evaluation harness")

import tarry.hf  # noqa: E402, F401 - This registers Tarry's models with transformers.
from tarry.interop.harness import TarryLM  # noqa: E402

__all__ = ["TarryLM"]
