"""A Tarry model as a transformers model. The wrapper shares the model's submodules, so tensors keep their names."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from tarry.checkpoint import format
from tarry.checkpoint.gguf.file import is_gguf
from tarry.checkpoint.greedtok import GREEDTOK_KEY
from tarry.checkpoint.hub import locate
from tarry.checkpoint.loading import MODEL_FILES, describe_source, load_decoder
from tarry.checkpoint.model import Model, as_decoder, untrained
from tarry.checkpoint.tensors import stored_state
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.checkpoint.tokenizer_files import GENERATION_CONFIG
from tarry.interop import arguments
from tarry.interop.arguments import IGNORE_INDEX, OUTPUT_OPTIONS, refuse
from tarry.interop.cache import TarryCache
from tarry.interop.config import TarryConfig
from tarry.model.core.cost import Cost
from tarry.model.core.trace import Measure

logger = logging.getLogger(__name__)

# `from_pretrained` copies CONFIG_OPTIONS to the config, and passes HUB_OPTIONS to the hub.
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
CONFIG_OPTIONS = ("budget", "hold", "use_cache", *TOKEN_IDS, *OUTPUT_OPTIONS)
HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


@dataclass
class TarryOutput(CausalLMOutputWithPast):
    cost: Cost | None = None


class TarryForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TarryConfig
    supports_gradient_checkpointing = accepts_loss_kwargs = True
    tarry: Model

    def __init__(self, config: TarryConfig, model: Model | None = None) -> None:
        super().__init__(config)
        model = model or untrained(config.parsed(), None, int(torch.randint(2**31, ())))
        self.__dict__["tarry"] = model  # As a submodule, it would put "tarry." before the name of every tensor.
        self._modules = model._modules
        # While Trainer runs, this collects the measures that TarryCallback passes to `after_step`.
        self.measures: list[Measure] | None = None
        self.post_init()
        self._keys_to_ignore_on_save = {"head.weight"} if model.config.shape.tied else set()
        self.train(model.training)
        if (tokenizer := model.tokenizer) is not None:
            given = {name: value for name in TOKEN_IDS if (value := getattr(config, name)) is not None}
            config.bos_token_id = given.get("bos_token_id", next(iter(tokenizer.start_ids), None))
            config.eos_token_id = given.get("eos_token_id", tokenizer.end_id)
            saved = GenerationConfig.from_dict(dict(tokenizer.generation_config)).to_diff_dict()
            ids = {"eos_token_id": sorted(tokenizer.stop_ids) or None, "pad_token_id": tokenizer.end_id}
            self._set_generation_defaults(saved | ids | given)
            if GREEDTOK_KEY in tokenizer.config:
                logger.warning("transformers cannot encode text as GreedTok does; use model.tarry.tokenizer")
        model.check_budget(config.budget, config.hold)

    @classmethod
    def wrap(cls, model: Model, **more: Any) -> Self:
        """Wrap a model that is already in memory. Keywords, such as `budget`, go into the config."""
        model = as_decoder(model, "transformers")
        return cls(TarryConfig(method=model.config.method, settings=model.config.values(), **more), model)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:
        """Load any model that `tarry.load` can, with the same checks. It also takes `budget`, `hold` and `weights`."""
        config = options.pop("config", None)
        adapter = options.pop("adapter_kwargs", None) or {}
        if adapter_path := adapter.get("_adapter_model_path"):  # The Auto class has put the base in its place.
            pretrained_model_name_or_path, options["revision"] = adapter_path, adapter.get("revision")
        folder = _locate_model(pretrained_model_name_or_path, options)
        config_values = {name: options.pop(name, getattr(config, name, None)) for name in CONFIG_OPTIONS}
        config_values = {name: value for name, value in config_values.items() if value is not None}
        settings = config.parsed().values() if isinstance(config, TarryConfig) else None
        if adapter_path and settings == describe_source(folder).config.values():
            settings = None  # The base's settings would tie a head that the adapter unties.
        model = load_decoder(folder, "transformers", settings=settings, **arguments.weights_and_device(options))
        wrapped = cls.wrap(model, name_or_path=str(pretrained_model_name_or_path), **config_values)
        saved = (
            GenerationConfig.from_pretrained(folder).to_diff_dict() if (folder / GENERATION_CONFIG).is_file() else {}
        )
        wrapped._set_generation_defaults(saved | {name: x for name, x in config_values.items() if name in TOKEN_IDS})
        return wrapped

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **options: Any) -> None:
        """Save in Tarry's format, which both libraries load. The config's budget becomes the saved model's default."""
        is_adapter = self._hf_peft_config_loaded
        if not is_adapter:
            arguments.check_saving_options(self.tarry, options)
        if not self.should_save_on_this_rank(is_main_process):
            return
        with format.claim(save_directory, self.tarry.adapter_base) as folder:
            if is_adapter:  # transformers saves only the adapter.
                super().save_pretrained(folder, is_main_process, **options)
            else:
                self._save_model(folder)

    def _save_model(self, folder: Path) -> None:
        model = self.tarry
        format.check_replaceable(folder, model, (format.CONFIG, format.WEIGHTS))
        # A tokenizer that is already in the folder is kept if its vocabulary matches, because the user may have given
        # it a chat template or a padding token.
        tokenizer, saved = model.tokenizer, Tokenizer.read(folder)
        if saved is not None and (tokenizer is None or saved.backend.get_vocab() == tokenizer.backend.get_vocab()):
            tokenizer = saved
        files = format.small_files(model, tokenizer)
        with TemporaryDirectory() as scratch:  # transformers would not replace this file together with the others.
            self.generation_config.save_pretrained(scratch)
            files[GENERATION_CONFIG] = Path(scratch, GENERATION_CONFIG).read_bytes()
        previous_default = model.default_budget
        try:
            if self.config.budget is not None and model.is_calibrated:
                model.default_budget = self.config.budget
            format.write_folder(folder, files, stored_state(model))
        finally:
            model.default_budget = previous_default

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate in eval mode, so that routing is causal even though Trainer leaves a model in training mode."""
        if kwargs.get("cache_implementation") == "paged":
            refuse("the paged cache", "leave cache_implementation out")
        scale = kwargs.get("guidance_scale", (kwargs.get("generation_config") or self.generation_config).guidance_scale)
        if scale not in (None, 1) and any(kwargs.get(name) is not None for name in ("budget", "hold")):
            refuse("guidance_scale with a call's budget or hold", "set them in model.config")
        was_training = self.training
        try:
            return GenerationMixin.generate(self.eval(), *args, **kwargs)
        finally:
            self.train(was_training)

    @wraps(GenerationMixin.prepare_inputs_for_generation, assigned=())  # transformers reads the signature.
    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        """A method that reads prompts at budget 1 in `tarry.generate` does so here too, if there is a cache."""
        inputs = GenerationMixin.prepare_inputs_for_generation(self, *args, **kwargs)
        if kwargs.get("is_first_iteration") and kwargs.get("use_cache") and not self.tarry.routes_prompts:
            inputs["budget"] = 1
        return inputs

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        budget: float | None = None,
        hold: bool | None = None,
        seed: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        position_ids: Tensor | None = None,  # Trainer removes the columns that are not named here.
        **options: Any,
    ) -> Any:
        """Routing is causal, except in training mode without a budget or a cache, where it is as in `tarry.train`."""
        cache = _one_cache(cache, options.pop("past_key_values", None))
        options |= {
            name: getattr(self.config, name, None)
            for name in (*OUTPUT_OPTIONS, "is_causal")
            if options.get(name) is None
        }
        arguments.check_forward_options(options)
        if labels is not None and hasattr(self, "_loss_function"):
            refuse("another loss_function", "compute the loss from the logits")
        if input_ids is None:
            refuse("a call without input_ids", "pass them")
        if use_cache is None:  # A cache rules out top-k routing and activation checkpointing.
            use_cache = self.config.use_cache and not self.training and labels is None
        is_training_pass = self.training and cache is None and not use_cache and budget is None and not hold
        if budget is None and not is_training_pass:
            budget = self.config.budget
        if hold is None:
            hold = self.config.hold and not is_training_pass
        if seed is None:
            seed = int(torch.randint(2**31, ())) if is_training_pass else 0
        if cache is None and use_cache:
            cache = TarryCache(self.tarry.new_cache())
        mask = arguments.mask_of_new_tokens(input_ids, attention_mask, cache)
        if position_ids is not None:
            arguments.check_positions(position_ids, input_ids, mask, cache)

        only_last = isinstance(logits_to_keep, int) and logits_to_keep == 1 and labels is None
        slots = None if cache is None else cache.slots
        routing = "teacher" if is_training_pass else "causal"
        # The loss and the slicing can fail too, and the cache must then stay as it was.
        with nullcontext() if slots is None else slots.transaction(self.tarry.config, len(input_ids)):
            output = self.tarry(
                input_ids, mask, budget, slots, "last" if only_last else "all", hold=hold, seed=seed, routing=routing
            )
            loss = None
            if labels is not None:
                if (targets := options.get("shift_labels")) is None:
                    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
                loss = _loss(output.logits, targets, mask, output.auxiliary_loss, num_items_in_batch)
            logits = slice_logits_to_keep(output.logits, logits_to_keep)
        if cache is not None:
            cache.columns += input_ids.shape[1]
        if self.measures is not None and is_training_pass:
            self.measures += output.trace.measures
        result = TarryOutput(loss=loss, logits=logits, cache=cache, cost=output.cost)
        return result.to_tuple() if options.get("return_dict") is False else result

    def train(self, mode: bool = True) -> Self:
        self.tarry.training = mode
        return super().train(mode)

    def get_input_embeddings(self) -> nn.Module:
        return self.tarry.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.tarry.head

    def init_weights(self) -> None:
        """The wrapped model is already loaded or initialised, so this does nothing."""

    @property
    def is_activation_checkpointing(self) -> bool:
        return self.tarry.activation_checkpointing

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("every_n_layers") not in (None, 1) or kwargs.get("offload"):
            refuse("checkpointing only some layers, or offloading", "leave every_n_layers and offload out")
        self.tarry.activation_checkpointing = True

    def activation_checkpointing_disable(self) -> None:
        self.tarry.activation_checkpointing = False

    def _set_generation_defaults(self, values: dict[str, Any]) -> None:
        """transformers refuses to save a flawed config only if the user has changed it."""
        self.generation_config.update(**values)
        self.generation_config._original_object_hash = hash(self.generation_config)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions follow from the mask and the cache."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _validate_generation_mode(self, mode: Any, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        if (implementation := generation_config.cache_implementation) is not None:
            refuse(f"the {implementation} cache", "leave cache_implementation out")
        if generation_config.is_assistant or mode == "assisted_generation":
            refuse("assisted decoding", "generate without it")
        for name in ("budget", "hold"):
            if getattr(generation_config, name, None) is not None:
                refuse(f"{name} in a generation config", "pass it to generate, or set it in model.config")
        super()._validate_generation_mode(mode, generation_config, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("resizing the vocabulary", "pad with an existing token, such as EOS")

    def _replicate_for_data_parallel(self) -> NoReturn:
        refuse("nn.DataParallel", "start a process for each GPU with torchrun")


def _loss(
    logits: Tensor, targets: Tensor, mask: Tensor | None, aux_loss: Tensor, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """The next-token loss plus the auxiliary loss. `num_items_in_batch` counts the targets of all micro-batches."""
    targets = targets.to(logits.device)
    if mask is not None:
        targets = targets.masked_fill(mask.to(logits.device) == 0, IGNORE_INDEX)
    num_targets = (targets != IGNORE_INDEX).sum()
    summed_loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    denominator = num_targets.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return (summed_loss + aux_loss * num_targets) / denominator


def _one_cache(cache: Any, past_key_values: Any) -> TarryCache | None:
    if cache is not None and past_key_values is not None:
        refuse("both cache and past_key_values", "pass only cache")
    cache = past_key_values if cache is None else cache
    if cache is not None and not isinstance(cache, TarryCache):
        refuse(f"a {type(cache).__name__}", "pass use_cache=True, and then the cache that is returned")
    return cache


def _locate_model(source: str | Path, options: dict[str, Any]) -> Path:
    """Returns the model's folder, downloading it if need be. It removes the options that it uses from `options`."""
    subfolder = options.pop("subfolder", None) or ""
    hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    if is_gguf(source):
        return Path(source)
    files = [Path(subfolder, name).as_posix() for name in MODEL_FILES]
    return locate(source, files, large=True, **hub_options) / subfolder
