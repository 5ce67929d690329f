"""A Tarry model behind transformers' interface. The two share their modules, and so their tensors' names."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from tarry.checkpoint import format
from tarry.checkpoint.greedtok import MARK
from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model, untrained
from tarry.checkpoint.tokenizer import GENERATION_CONFIG, Tokenizer
from tarry.errors import TarryError
from tarry.interop.cache import TarryCache
from tarry.interop.config import TarryConfig
from tarry.interop.options import located, placement
from tarry.model.core.trace import Cost, Measure

logger = logging.getLogger(__name__)

CHOICES = ("budget", "hold", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id")  # of the config, on loading
IGNORED = -100  # a label that is not scored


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
        self.__dict__["tarry"], self._modules = model, model._modules
        self.measures: list[Measure] | None = None  # of the passes since a trainer's last step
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
                logger.warning("transformers splits text otherwise than GreedTok; encode with model.tarry.tokenizer")
        model.depth.policy(config.budget, config.hold)  # refuses one that is out of reach

    @classmethod
    def wrap(cls, model: Model, **more: Any) -> Self:
        """Of a model in memory. `more` goes into the config."""
        return cls(TarryConfig(method=model.config.method, settings=model.config.values(), **more), model)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:
        """Whatever `tarry.load` reads, and as strictly. It also takes `budget`, `hold` and `weights`."""
        given, folder = options.pop("config", None), located(pretrained_model_name_or_path, options)
        chosen = {name: x for name in CHOICES if (x := options.pop(name, getattr(given, name, None))) is not None}
        settings = given.parsed().values() if isinstance(given, TarryConfig) else None
        model = load(folder, settings=settings, **placement(options))
        wrapped = cls.wrap(model, name_or_path=str(pretrained_model_name_or_path), **chosen)
        if (folder / GENERATION_CONFIG).is_file():
            wrapped.generation_config.update(**GenerationConfig.from_pretrained(folder).to_diff_dict())
        wrapped.generation_config.update(**{name: x for name, x in chosen.items() if name.endswith("token_id")})
        return wrapped

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **options: Any) -> None:
        """In Tarry's format, which both libraries then load. The config's budget is saved as the default."""
        if options.get("push_to_hub"):
            _refuse("push_to_hub while saving", "save, and then upload the folder")
        if not is_main_process:
            return
        model, folder, default = self.tarry, Path(save_directory), self.tarry.default_budget
        if (folder / format.CONFIG).exists() or (folder / format.WEIGHTS).exists():
            format.check_replaceable(folder, model)
        # A tokenizer that was saved here by itself may have been given a template or a padding token.
        ours, there = model.tokenizer, Tokenizer.read(folder)
        is_kept = there is not None and (ours is None or there.backend.get_vocab() == ours.backend.get_vocab())
        try:
            if self.config.budget is not None and model.is_calibrated:
                model.default_budget = self.config.budget
            format.save(folder, model, there if is_kept else ours)
        finally:
            model.default_budget = default
        self.generation_config.save_pretrained(folder)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Causally, even in the training mode that a trainer leaves behind."""
        was_training = self.training
        try:
            return GenerationMixin.generate(self.eval(), *arguments, **options)
        finally:
            self.train(was_training)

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
        """In training mode, with no budget or cache, the teacher chooses tokens and the loss has all its terms."""
        cache = options.pop("past_key_values", cache)
        is_teacher = self.training and cache is None and not use_cache and budget is None and not hold
        budget = self.config.budget if budget is None and not is_teacher else budget
        hold = self.config.hold and not is_teacher if hold is None else hold
        seed = seed if seed is not None else int(torch.randint(2**31, ())) if is_teacher else 0
        if cache is None and use_cache:
            cache = TarryCache(self.tarry.new_cache())
        input_ids, mask = _checked(input_ids, attention_mask, cache, options)

        only_last = isinstance(logits_to_keep, int) and logits_to_keep == 1 and labels is None
        slots, routing = None if cache is None else cache.slots, "teacher" if is_teacher else "causal"
        output = self.tarry(
            input_ids, mask, budget, slots, "last" if only_last else "all", hold=hold, seed=seed, routing=routing
        )
        logits, loss = output.logits, None
        if cache is not None:
            cache.columns += input_ids.shape[1]
        if self.measures is not None and is_teacher:
            self.measures += output.trace.measures
        if labels is not None:
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED).to(logits.device)
            targets = targets if mask is None else targets.masked_fill(mask.to(logits.device) == 0, IGNORED)
            scored = (targets != IGNORED).sum()
            total = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
            whole = scored.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
            loss = (total + output.auxiliary_loss * scored) / whole
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        result = TarryOutput(loss=loss, logits=logits[:, kept], cache=cache, cost=output.cost)
        return result.to_tuple() if options.get("return_dict") is False else result

    def train(self, mode: bool = True) -> Self:
        self.tarry.training = mode
        return super().train(mode)

    def get_input_embeddings(self) -> nn.Module:
        return self.tarry.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.tarry.head

    def init_weights(self) -> None:
        """They are loaded or drawn already."""

    def activation_checkpointing_enable(self, *arguments: Any, **options: Any) -> None:
        self.tarry.activation_checkpointing = True

    def activation_checkpointing_disable(self) -> None:
        self.tarry.activation_checkpointing = False

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _validate_generation_mode(self, mode: Any, generation_config: Any, *arguments: Any, **options: Any) -> None:
        if (kind := generation_config.cache_implementation) is not None:
            _refuse(f"the {kind} cache", "leave cache_implementation out")
        if generation_config.is_assistant or mode == "assisted_generation":
            _refuse("assisted decoding, since its cache cannot take tokens back", "generate without that")
        super()._validate_generation_mode(mode, generation_config, *arguments, **options)

    def resize_token_embeddings(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse("resizing the vocabulary", "pad with a token that it has, such as its end token")

    def _replicate_for_data_parallel(self) -> NoReturn:
        _refuse("nn.DataParallel", "start a process for each GPU with torchrun")


def _checked(
    input_ids: Tensor | None, mask: Tensor | None, cache: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The ids, and the part of the mask that is theirs."""
    if input_ids is None or options.get("inputs_embeds") is not None:
        _refuse("inputs_embeds", "pass input_ids")
    for name in ("output_attentions", "output_hidden_states"):
        if options.get(name):
            _refuse(f"{name}, since tokens differ in the layers that they meet", "use tarry.inspect")
    if cache is not None and not isinstance(cache, TarryCache):
        _refuse(f"a {type(cache).__name__}", "pass use_cache=True, and then the cache that comes back")
    if mask is not None and mask.ndim != 2:
        _refuse("an attention_mask for each pair of tokens", "pass one of [batch, time]")
    mask = None if mask is None else mask[:, -input_ids.shape[1] :]
    if (positions := options.get("position_ids")) is not None:
        real = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        if ((positions.diff() != 1) & real[:, 1:] & real[:, :-1]).any():
            _refuse("position_ids that start again, as in packed rows", "pad the rows instead")
    return input_ids, mask


def _refuse(what: str, remedy: str) -> NoReturn:
    raise TarryError(f"a Tarry model does not support {what}; {remedy}")
