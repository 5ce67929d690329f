"""Importing this lets transformers load, generate with and train Tarry's models."""

from tarry.errors import require

require("transformers", "transformers", "for tarry.hf")

from transformers import AutoConfig, AutoModelForCausalLM, trainer  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from tarry.interop.callback import TarryCallback  # noqa: E402
from tarry.interop.causal_lm import TarryForCausalLM  # noqa: E402
from tarry.interop.config import TarryConfig  # noqa: E402

__all__ = ["TarryConfig", "TarryForCausalLM"]

AutoConfig.register(TarryConfig.model_type, TarryConfig, exist_ok=True)
AutoModelForCausalLM.register(TarryConfig, TarryForCausalLM, exist_ok=True)
# Trainer's label smoothing shifts the labels only of the classes that are named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TarryConfig.model_type] = TarryForCausalLM.__name__
# Left to the user, it would be forgotten, and β would silently stay where it began. It ignores other models.
trainer.DEFAULT_CALLBACKS.append(TarryCallback)
