"""A Tarry model as a transformers model. The wrapper shares the model's submodules, so tensors keep their names."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from tarry.checkpoint import format
from tarry.checkpoint.greedtok import MARK
from tarry.checkpoint.hub import locate
from tarry.checkpoint.loading import MODEL_FILES, load_decoder
from tarry.checkpoint.model import Model, as_decoder, untrained
from tarry.checkpoint.tokenizer import GENERATION_CONFIG, Tokenizer
from tarry.errors import TarryError
from tarry.interop.cache import TarryCache
from tarry.interop.config import TarryConfig
from tarry.model.core.trace import Cost, Measure
from tarry.model.core.weights import storage_name

logger = logging.getLogger(__name__)

IGNORE_INDEX = -100  # A label with this value is not scored.

# `from_pretrained` copies the first options to the config, passes the second to the hub, and ignores the third.
CONFIG_OPTIONS = ("budget", "hold", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id")
HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
IGNORED_OPTIONS = {"trust_remote_code", "low_cpu_mem_usage", "use_safetensors", "weights_only", "adapter_kwargs"}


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
            config.bos_token_id = config.bos_token_id or next(iter(tokenizer.start_ids), None)
            config.eos_token_id = tokenizer.end_id if config.eos_token_id is None else config.eos_token_id
            self.generation_config.update(
                eos_token_id=sorted(tokenizer.stop_ids) or None, pad_token_id=tokenizer.end_id
            )
            if MARK in tokenizer.config:
                logger.warning("transformers cannot encode text as GreedTok does; use model.tarry.tokenizer")
        model.depth.policy(config.budget, config.hold)  # This raises if the budget is out of reach.

    @classmethod
    def wrap(cls, model: Model, **more: Any) -> Self:
        """Wrap a model that is already in memory. Keywords, such as `budget`, go into the config."""
        model = as_decoder(model, "transformers")
        return cls(TarryConfig(method=model.config.method, settings=model.config.values(), **more), model)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:
        """Load any model that `tarry.load` can, with the same checks. It also takes `budget`, `hold` and `weights`."""
        config = options.pop("config", None)
        folder = _locate_model(pretrained_model_name_or_path, options)
        config_values = {name: options.pop(name, getattr(config, name, None)) for name in CONFIG_OPTIONS}
        config_values = {name: value for name, value in config_values.items() if value is not None}
        settings = config.parsed().values() if isinstance(config, TarryConfig) else None
        model = load_decoder(folder, "transformers", settings=settings, **_weights_and_device(options))
        wrapped = cls.wrap(model, name_or_path=str(pretrained_model_name_or_path), **config_values)
        if (folder / GENERATION_CONFIG).is_file():
            wrapped.generation_config.update(**GenerationConfig.from_pretrained(folder).to_diff_dict())
        token_ids = {name: value for name, value in config_values.items() if name.endswith("token_id")}
        wrapped.generation_config.update(**token_ids)
        return wrapped

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **options: Any) -> None:
        """Save in Tarry's format, which both libraries load. The config's budget becomes the saved model's default."""
        if options.get("push_to_hub"):
            _refuse("push_to_hub while saving", "save, and then upload the folder")
        if not is_main_process:
            return
        model, folder = self.tarry, Path(save_directory)
        if (folder / format.CONFIG).exists() or (folder / format.WEIGHTS).exists():
            format.check_replaceable(folder, model)
        # A tokenizer that is already in the folder is kept if its vocabulary matches, because the user may have given
        # it a chat template or a padding token.
        tokenizer, saved = model.tokenizer, Tokenizer.read(folder)
        if saved is not None and (tokenizer is None or saved.backend.get_vocab() == tokenizer.backend.get_vocab()):
            tokenizer = saved
        previous_default = model.default_budget
        try:
            if self.config.budget is not None and model.is_calibrated:
                model.default_budget = self.config.budget
            format.save(folder, model, tokenizer)
        finally:
            model.default_budget = previous_default
        self.generation_config.save_pretrained(folder)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate in eval mode, so that routing is causal even though Trainer leaves a model in training mode."""
        was_training = self.training
        try:
            return GenerationMixin.generate(self.eval(), *args, **kwargs)
        finally:
            self.train(was_training)

    @wraps(GenerationMixin.prepare_inputs_for_generation, assigned=())  # transformers reads the signature.
    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        """A method that reads prompts at budget 1 in `tarry.generate` does so here too, if there is a cache."""
        inputs = GenerationMixin.prepare_inputs_for_generation(self, *args, **kwargs)
        if kwargs.get("is_first_iteration") and kwargs.get("use_cache") and not self.tarry.depth.routes_prompts:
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
        **options: Any,
    ) -> Any:
        """Routing is causal, except in training mode without a budget or a cache, where it is as in `tarry.train`."""
        cache = options.pop("past_key_values", cache)
        is_training_pass = self.training and cache is None and not use_cache and budget is None and not hold
        if budget is None and not is_training_pass:
            budget = self.config.budget
        if hold is None:
            hold = self.config.hold and not is_training_pass
        if seed is None:
            seed = int(torch.randint(2**31, ())) if is_training_pass else 0
        if cache is None and use_cache:
            cache = TarryCache(self.tarry.new_cache())
        input_ids, mask = _checked_inputs(input_ids, attention_mask, cache, options)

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
                loss = _loss(output.logits, labels, mask, output.auxiliary_loss, num_items_in_batch)
            logits = output.logits[
                :, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            ]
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

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.tarry.activation_checkpointing = True

    def activation_checkpointing_disable(self) -> None:
        self.tarry.activation_checkpointing = False

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _validate_generation_mode(self, mode: Any, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        if (implementation := generation_config.cache_implementation) is not None:
            _refuse(f"the {implementation} cache", "leave cache_implementation out")
        if generation_config.is_assistant or mode == "assisted_generation":
            _refuse("assisted decoding", "generate without it")
        super()._validate_generation_mode(mode, generation_config, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("resizing the vocabulary", "pad with an existing token, such as EOS")

    def _replicate_for_data_parallel(self) -> NoReturn:
        _refuse("nn.DataParallel", "start a process for each GPU with torchrun")


def _loss(
    logits: Tensor, labels: Tensor, mask: Tensor | None, aux_loss: Tensor, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """The next-token loss plus the auxiliary loss. `num_items_in_batch` counts the targets of all micro-batches."""
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX).to(logits.device)
    if mask is not None:
        targets = targets.masked_fill(mask.to(logits.device) == 0, IGNORE_INDEX)
    num_targets = (targets != IGNORE_INDEX).sum()
    summed_loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    denominator = num_targets.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return (summed_loss + aux_loss * num_targets) / denominator


def _checked_inputs(
    input_ids: Tensor | None, mask: Tensor | None, cache: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Refuse unsupported inputs. Returns the ids, and the mask without the columns of cached tokens."""
    if input_ids is None or options.get("inputs_embeds") is not None:
        _refuse("inputs_embeds", "pass input_ids")
    for name in ("output_attentions", "output_hidden_states"):
        if options.get(name):
            _refuse(f"{name}, since different tokens run different layers", "use tarry.inspect")
    if cache is not None and not isinstance(cache, TarryCache):
        _refuse(f"a {type(cache).__name__}", "pass use_cache=True, and then the cache that is returned")
    if mask is not None and mask.ndim != 2:
        _refuse("an attention_mask that is not 2D", "pass one of shape [batch, time]")
    mask = None if mask is None else mask[:, -input_ids.shape[1] :]
    if (positions := options.get("position_ids")) is not None:
        not_padding = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        if ((positions.diff() != 1) & not_padding[:, 1:] & not_padding[:, :-1]).any():
            _refuse("position_ids that restart, as in packed rows", "pad the rows instead")
    return input_ids, mask


def _locate_model(source: str | Path, options: dict[str, Any]) -> Path:
    """Returns the model's folder, downloading it if need be. It removes the options that it uses from `options`."""
    subfolder = options.pop("subfolder", None) or ""
    hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    files = [Path(subfolder, name).as_posix() for name in MODEL_FILES]
    return locate(source, files, large=True, **hub_options) / subfolder


def _weights_and_device(options: dict[str, Any]) -> dict[str, Any]:
    """Translate the remaining options of `from_pretrained` for `tarry.load`, and refuse those that it cannot honour."""
    dtype, legacy_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    weights, device_map = options.pop("weights", None), options.pop("device_map", None)
    for name, value in options.items():
        if value not in (None, False) and name not in IGNORED_OPTIONS and not name.startswith("_"):
            _refuse(name, "pass weights='int8'" if "quant" in name or "bit" in name else "leave it out")
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(devices) != 1:
        raise TarryError("a Tarry model runs on one device; give a device_map that names only one")
    dtype = dtype or legacy_dtype
    if weights is None and dtype not in (None, "auto"):
        weights = storage_name(dtype)
    (device,) = devices
    return {"weights": weights, "device": torch.device(device) if isinstance(device, int) else device or "cpu"}


def _refuse(feature: str, remedy: str) -> NoReturn:
    raise TarryError(f"a Tarry model does not support {feature}; {remedy}")
