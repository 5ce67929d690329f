"""Importing this gives lm-evaluation-harness the model `tarry`."""

from tarry.errors import require

require("lm_eval.models.huggingface", "lm-eval", "for the evaluation harness")

from tarry.interop.harness import TarryLM  # noqa: E402

__all__ = ["TarryLM"]
