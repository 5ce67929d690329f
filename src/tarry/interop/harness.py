"""A back end for lm-evaluation-harness. All but the model is the harness's own, so scores are comparable."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lm_eval.models  # noqa: F401 - the harness lists its own back ends only while it knows no other
import numpy as np
import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from tarry.checkpoint.greedtok import MARK
from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model
from tarry.errors import TarryError, nearest
from tarry.hf import TarryForCausalLM
from tarry.model.core.trace import Cost

logger = logging.getLogger(__name__)

OPTIONS = (
    *("batch_size", "max_batch_size", "max_length", "truncation", "logits_cache", "softmax_dtype", "add_bos_token"),
    *("prefix_token_id", "think_end_token", "enable_thinking", "chat_template_args", "trust_remote_code"),
)


@register_model("tarry")
class TarryLM(HFLM):
    def __init__(
        self,
        pretrained: str | Path | Model,
        budget: float | None = None,
        hold: bool = False,
        weights: str | None = None,
        device: str = "auto",
        **options: Any,
    ) -> None:
        for name in options.keys() - set(OPTIONS):
            valid = (*OPTIONS, "budget", "hold", "weights", "device")
            raise TarryError(f"the tarry back end has no option {name!r}; the nearest is {nearest(name, valid)!r}")
        if device.startswith("cuda") and not torch.cuda.is_available():  # the harness's command asks for it unbidden
            device = "auto"
        model = pretrained if isinstance(pretrained, Model) else load(pretrained, weights=weights, device=device)
        self._tokenizer, self._cost, self._lengths = model.require_tokenizer(), Cost(), dict[int, int]()
        with TemporaryDirectory() as folder:
            for name, content in self._tokenizer.files.items():
                Path(folder, name).write_bytes(content)
            tokenizer = AutoTokenizer.from_pretrained(folder)
        wrapped = TarryForCausalLM.wrap(model, budget=budget, hold=hold)
        wrapped.register_forward_hook(self._count)
        super().__init__(wrapped, backend="causal", tokenizer=tokenizer, **options)

    def get_model_info(self) -> dict[str, Any]:
        """It goes into the results' `config`."""
        model, budget = self.model.tarry, self.config.budget
        logger.warning("the harness's inputs realised budget %.3f", self._cost.budget)
        return {
            "model_num_parameters": self.model.num_parameters(),
            "model_dtype": model.weights,
            "method": model.config.method,
            "budget_requested": model.default_budget if budget is None else budget,
            "budget_realised": self._cost.budget,
        }

    def tok_encode(self, string: str, *arguments: Any, left_truncate_len: int | None = None, **options: Any) -> Any:
        if MARK not in self._tokenizer.config:
            return super().tok_encode(string, *arguments, left_truncate_len=left_truncate_len, **options)
        return self._tokenizer.encode(string)[-(left_truncate_len or 0) :]  # GreedTok, which transformers lacks

    def tok_batch_encode(
        self, strings: list[str], padding_side: str = "left", left_truncate_len: int | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if MARK not in self._tokenizer.config:
            return super().tok_batch_encode(strings, padding_side, left_truncate_len, **options)
        rows = [torch.tensor(self.tok_encode(own, left_truncate_len=left_truncate_len)) for own in strings]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=padding_side)
        return padded.clamp(min=0), (padded >= 0).long()

    def _loglikelihood_tokens(self, requests: list[Any], *arguments: Any, **options: Any) -> Any:
        """The harness pads with zeros and gives no mask, so the real lengths are noted here."""
        inputs = ((context + rest)[-self.max_length - 1 : -1] for _, context, rest in requests)
        self._lengths = {_unpadded(ids): len(ids) for ids in sorted(inputs, key=len)}
        return super()._loglikelihood_tokens(requests, *arguments, **options)

    @torch.no_grad()
    def _model_call(self, inps: Tensor) -> Tensor:
        lengths = inps.new_tensor([self._lengths.get(_unpadded(ids), len(ids)) for ids in inps.tolist()])
        return self.model(inps, torch.arange(inps.shape[1], device=inps.device) < lengths[:, None]).logits

    def _detect_batch_size(self, *arguments: Any, **options: Any) -> int:
        before, size = self._cost, super()._detect_batch_size(*arguments, **options)
        self._cost = before
        return size

    def _count(self, module: Any, inputs: Any, output: Any) -> None:
        self._cost += output.cost


def _unpadded(ids: list[int]) -> int:
    return hash(np.trim_zeros(np.array(ids), "b").tobytes())
