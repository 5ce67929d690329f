"""Importing this module lets transformers load, generate with and train Tarry's models."""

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
# With label smoothing, Trainer shifts the labels only for the model classes in this table.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TarryConfig.model_type] = TarryForCausalLM.__name__
# The callback is a default, because without it schedules such as β's would silently stand still.
# It does nothing for other models.
trainer.DEFAULT_CALLBACKS.append(TarryCallback)
