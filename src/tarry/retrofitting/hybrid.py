"""Distilling into a few softmax layers and Gated DeltaNet for the rest (arXiv 2512.20569)."""

from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor, nn

from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.model.mixers.deltanet import DeltaSettings
from tarry.progress import progress_bar
from tarry.retrofitting.distillation import Referee, Tuning, as_in_training
from tarry.retrofitting.layer_scores import by_sensitivity, by_untrained_swap, evenly_spaced
from tarry.retrofitting.linearising import Alignment, linear_mixers, transfer, with_linear_layers
from tarry.retrofitting.recipe import Given, Recipe, fit_sample
from tarry.retrofitting.settings import ROW_LENGTH, RetrofitSettings
from tarry.settings import Settings
from tarry.training.corpus import Corpus
from tarry.training.data import Objective, TrainingData
from tarry.training.folder import RunFolder
from tarry.training.trainer import Trainer


class HybridSettings(Settings):
    keep: NonNegativeInt | None = None
    """Layers that keep softmax attention; by default a quarter."""
    selection: Literal["kl", "sensitivity", "even"] = "kl"
    """Choose them by the divergence with each alone put back, by the harm of each alone replaced, or evenly."""
    swap_steps: NonNegativeInt = 0
    """Steps of distillation before each layer's divergence is measured."""
    align_steps: NonNegativeInt = 100
    """Steps in which each new mixer learns to match the attention that it replaces."""
    align_rate: PositiveFloat = 3e-3
    distil_rate: PositiveFloat = 1e-3
    """Peak rates of the new mixers."""
    convolution: int = Field(default=1, ge=1)
    """Taps of their short convolutions; 1 is none."""
    aligned: str | None = None
    """A hybrid of this model with keep=0, whose mixers are taken in place of aligning again."""

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        if self.keep == 0:
            self.refuse_changed("selection", "swap_steps", because="when no layer is kept")
        if self.selection != "kl":
            self.refuse_changed("swap_steps", because="unless selection is kl")
        if self.aligned is not None:
            self.refuse_changed("align_steps", "align_rate", "convolution", because="on mixers that are aligned")
        return self


class HybridRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {"steps": 100, "batch_size": 2, "fit_tokens": 8192, "calibration_tokens": 1024}
    unused = ("budget", "max_loss")
    needs_steps = frozenset({"backbone", "objective", "lora_rank", "lora_alpha", "learning_rate", "optimizer"})

    def sections(self) -> dict[str, type[Settings]]:
        return {self.name: HybridSettings}

    def start(self, base: Model, given: Given, run: RetrofitSettings) -> Model:
        self._base, self._settings = base, HybridSettings.parse(given[self.name])
        self._layers, self._taps = base.config.shape.layers, self._settings.convolution
        self._keep = self._layers // 4 if self._settings.keep is None else self._settings.keep
        if self._keep >= self._layers:
            raise TarryError(f"keep cannot be {self._keep}: the model has {self._layers} layers; keep fewer")
        self._aligned = None
        if self._settings.aligned is None:
            return with_linear_layers(base, range(self._layers), self._taps, self._settings.align_rate, run.seed)
        other = load(self._settings.aligned, weights="float32", device="cpu")
        self._taps, self._aligned = self._taps_of(other), other.fingerprint()
        return self._keeping((), other, run)

    def identity(self) -> dict[str, Any]:
        return {self.name: self._settings.model_dump() | {"keep": self._keep, "aligned": self._aligned}}

    def passes(self, model: Model, run: RetrofitSettings) -> float:
        settings, step = self._settings, run.batch_size * run.row_length(model.config.shape.context, ROW_LENGTH)
        aligning = 0 if self._aligned else 1.2 * run.fit_tokens + 2 * settings.align_steps * step
        swaps = self._layers * (0.7 * run.calibration_tokens + 3.3 * settings.swap_steps * step)
        return aligning + {"kl": swaps, "sensitivity": 4 * run.calibration_tokens, "even": 0}[settings.selection]

    def fit(self, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        def align() -> dict[str, Tensor]:
            transfer(self._base, model, fit_sample(corpus, run))
            steps = run.model_copy(update={"steps": self._settings.align_steps})
            self._train(model, Alignment(self._base), corpus, steps, folder.inner("aligned"), progress, "aligning")
            return linear_mixers(model).state_dict()

        if self._aligned is None:
            linear_mixers(model).load_state_dict(folder.stage("aligned", align))
        if self._settings.selection == "even" or not self._keep:
            kept, scores = evenly_spaced(self._layers, self._keep), None
        else:
            scores = folder.stage("scores", lambda: {"scores": self._scores(model, corpus, run, folder, progress)})
            kept = sorted(scores["scores"].topk(self._keep).indices.tolist())
        self.findings = {"kept_layers": kept, "layer_scores": scores and scores["scores"].tolist()}
        return self._keeping(kept, model, run)

    def new_parts(self, model: Model) -> nn.Module:
        return linear_mixers(model)

    def _scores(
        self, linear: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool
    ) -> Tensor:
        rows, steps = corpus.calibration[:, :-1], run.model_copy(update={"steps": self._settings.swap_steps})
        if self._settings.selection == "sensitivity":
            return by_sensitivity(self._base, linear, rows, run.seed)
        referee, distillation = Referee(self._base, rows), Tuning(as_in_training, self._base)

        def trained_swap(layer: int) -> dict[str, Tensor]:
            swapped = self._keeping([layer], linear, run)
            self._train(swapped, distillation, corpus, steps, folder.inner(f"swap-{layer}"))
            return {"score": -referee(swapped.block_list())}

        with progress_bar("scoring layers", self._layers, show=progress) as advance:
            if not steps.steps:
                return by_untrained_swap(referee, linear, advance)
            scores = []
            for layer in range(self._layers):
                scores.append(folder.stage(f"swap-{layer}", partial(trained_swap, layer))["score"])
                advance(layer + 1, "")
        return torch.stack(scores)

    def _keeping(self, kept: Collection[int], linear: Model, run: RetrofitSettings) -> Model:
        """The base's attention in those layers, and copies of the all-linear model's mixers in the others."""
        others = [layer for layer in range(self._layers) if layer not in kept]
        model = with_linear_layers(self._base, others, self._taps, self._settings.distil_rate, run.seed)
        for layer in others:
            model.block_list()[layer].mixer.load_state_dict(linear.block_list()[layer].mixer.state_dict())
        return model

    def _taps_of(self, other: Model) -> int:
        mixer, own = other.config.settings.get("deltanet"), other.state_dict()
        all_linear = len(linear_mixers(other)) == other.config.shape.layers
        if not isinstance(mixer, DeltaSettings) or not mixer.readout_bias or not all_linear:
            raise TarryError(f"{self._settings.aligned} is not all linear; make one with --method hybrid --keep 0")
        for name, weight in self._base.state_dict().items():
            # Either run may have held the base in bfloat16.
            if ".mixer." not in name and not (name in own and own[name].bfloat16().equal(weight.cpu().bfloat16())):
                raise TarryError(f"{self._settings.aligned} has another {name}; give one made from this model, frozen")
        return mixer.convolution

    @staticmethod
    def _train(
        model: Model,
        objective: Objective,
        corpus: Corpus,
        run: RetrofitSettings,
        folder: RunFolder,
        progress: bool = False,
        title: str = "",
    ) -> None:
        """The linear mixers alone."""
        if run.steps:
            mixers = linear_mixers(model.requires_grad_(False)).requires_grad_(True)
            Trainer(model, mixers.state_dict, run, TrainingData.of_text(corpus, objective), folder, title=title).run(
                progress
            )
