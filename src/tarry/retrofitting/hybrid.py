"""Distilling to Hybrid Attention Models via KL-Guided Layer Selection (arXiv 2512.20569).

The student keeps softmax attention in K of the teacher's layers, and has Gated DeltaNet in the others.

1. Transfer. Every layer gets a Gated DeltaNet mixer with the teacher's query, key and value weights. The authors also
   copy the output weights, which we fit by ridge regression.
2. Alignment. Each mixer gets the teacher's input to its layer, and learns to match the teacher's output:
       loss = mean over layers and tokens of ‖y_student - y_teacher‖ / √width    (not squared, as in the authors' code)
3. Selection. Layer l scores  I(l) = -KL(teacher || the all-linear student with attention restored in layer l alone),
   after `swap_steps` of distillation. The K layers with the highest scores keep their attention. Short prose hardly
   needs attention, so by default the rows of this stage quote themselves (recall.py), which is ours.
   So is the default score, `sensitivity`: KL(teacher || the teacher with layer l alone made linear), with no training.
4. Distillation. The hybrid trains on KL(teacher || student). This is the tuning that all recipes share, in `job.py`.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self, cast

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor, nn

from tarry import limits
from tarry.checkpoint.conversion import sharing
from tarry.checkpoint.loading import load_decoder
from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.block import Block
from tarry.model.core.cost import Rates
from tarry.model.core.tokens import Tokens
from tarry.model.mixers.deltanet import DeltaSettings, GatedDeltaNet
from tarry.model.mixers.sequential import ShortConvolution
from tarry.model.output import Output
from tarry.progress import Advance, progress_bar
from tarry.retrofitting.distillation import KLScorer, TuningLoss
from tarry.retrofitting.recall import OnQuotations, with_quotations
from tarry.retrofitting.recipe import MethodSettings, Recipe, rows_to_fit_on
from tarry.retrofitting.regression import Ridge
from tarry.retrofitting.settings import BUDGET_SETTINGS, DEFAULT_SEQUENCE_LENGTH, RetrofitSettings
from tarry.settings import Settings, no_effect
from tarry.spec.objectives import Objective, training_forward
from tarry.training.corpus import Corpus
from tarry.training.data import TrainingData
from tarry.training.folder import RunFolder
from tarry.training.layerwise import TOKENS_PER_BATCH, embedded, plain_context, run_unrouted
from tarry.training.trainer import Trainer

OPEN_GATE_BIAS = 1.2785  # SiLU of this is 1.
SELECTION_DEFAULTS: dict[str, dict[str, Any]] = {"kl": {"swap_steps": 8}, "even": {"recall_share": 0.0}}


class HybridSettings(Settings):
    keep: NonNegativeInt | None = None
    """The number of layers that keep softmax attention; by default three quarters of them."""
    selection: Literal["kl", "sensitivity", "even"] = "sensitivity"
    """By KL with one layer restored, by KL with one replaced, or evenly spaced; kl if swap_steps is given."""
    swap_steps: NonNegativeInt = 0
    """Distillation steps for each restored layer, before its KL divergence is measured; 8 if selection is kl."""
    recall_share: float = Field(default=0.5, ge=0, le=0.5)
    """The share of each row that repeats earlier spans while layers are scored; 0 if selection is even."""
    align_steps: NonNegativeInt = 100
    """Steps in which each new mixer learns to match the attention that it replaces."""
    align_rate: PositiveFloat = 3e-3
    """The new mixers' peak learning rate during alignment."""
    distil_rate: PositiveFloat = 1e-3
    """The new mixers' peak learning rate during distillation."""
    convolution: int = Field(default=1, ge=1, le=limits.WINDOW)
    """The kernel size of the new mixers' short convolutions; 1 is no convolution."""
    aligned: str | None = None
    """A hybrid of the same model, made with keep=0. Its mixers are reused, and alignment is skipped."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_selection(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("keep") == 0:
            return values
        if "swap_steps" in values:  # Only kl has swaps.
            values = {"selection": "kl"} | values
        return SELECTION_DEFAULTS.get(str(values.get("selection")), {}) | values

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        if self.keep == 0:
            self.require_defaults("selection", "swap_steps", "recall_share", because="when no layer is kept")
        if self.selection == "even" and self.recall_share:
            raise ValueError(no_effect("recall_share", "when selection is even"))
        if self.selection != "kl":
            self.require_defaults("swap_steps", because="unless selection is kl")
        if self.aligned is not None:
            self.require_defaults("align_steps", "align_rate", "convolution", because="when aligned mixers are reused")
        return self


class HybridRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {"steps": 100, "batch_size": 2, "fit_tokens": 8192, "calibration_tokens": 1024}
    unused_settings = tuple(BUDGET_SETTINGS)
    # Alignment also runs the training loop, so most of the loop's settings apply even if steps is 0.
    tuning_settings = frozenset({"backbone", "objective", "lora_rank", "lora_alpha", "learning_rate", "optimizer"})

    def sections(self) -> dict[str, type[Settings]]:
        return {self.name: HybridSettings}

    def build(self, base: Model, method_settings: MethodSettings, settings: RetrofitSettings) -> Model:
        """Returns the all-linear student."""
        self._teacher = base
        self._hybrid = hybrid = HybridSettings.parse(method_settings[self.name])
        self._layers = base.config.shape.layers
        self._keep = 3 * self._layers // 4 if hybrid.keep is None else hybrid.keep
        if self._keep >= self._layers:
            raise TarryError(f"keep cannot be {self._keep}: the model has {self._layers} layers; keep fewer")
        self._aligned_fingerprint: str | None = None
        if hybrid.aligned is None:
            self._kernel_size = hybrid.convolution
            return with_linear_layers(base, range(self._layers), self._kernel_size, hybrid.align_rate, settings.seed)
        aligned = load_decoder(hybrid.aligned, "a hybrid", weights="float32", device="cpu")
        self._kernel_size = self._checked_mixer_settings(aligned).convolution
        self._aligned_fingerprint = aligned.fingerprint()
        return self._with_attention_in((), aligned, settings.seed)

    def identity(self) -> dict[str, Any]:
        return {self.name: self._hybrid.model_dump() | {"keep": self._keep, "aligned": self._aligned_fingerprint}}

    def fit_cost(self, model: Model, settings: RetrofitSettings) -> float:
        hybrid = self._hybrid
        step_tokens = settings.batch_size * settings.row_length(model.config.shape.context, DEFAULT_SEQUENCE_LENGTH)
        alignment = 0 if self._aligned_fingerprint else 1.2 * settings.fit_tokens + 2 * hybrid.align_steps * step_tokens
        if not self._keep or hybrid.selection == "even":
            return alignment
        return alignment + self._layers * (0.7 * settings.calibration_tokens + 3.3 * hybrid.swap_steps * step_tokens)

    def fit(self, model: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        if self._aligned_fingerprint is None:
            align = partial(self._transfer_and_align, model, corpus, settings, folder, progress)
            linear_mixers(model).load_state_dict(folder.cached_stage("aligned", align))
        if self._hybrid.selection == "even" or not self._keep:
            kept = [index * self._layers // self._keep for index in range(self._keep)]
            self.extra_results = {"kept_layers": kept, "layer_scores": None}
        else:
            score_layers = partial(self._score_layers, model, corpus, settings, folder, progress)
            scores = folder.cached_stage("scores", lambda: {"scores": score_layers()})["scores"]
            kept = sorted(scores.topk(self._keep).indices.tolist())
            self.extra_results = {"kept_layers": kept, "layer_scores": scores.tolist()}
        return self._with_attention_in(kept, model, settings.seed)

    def added_modules(self, model: Model) -> nn.Module:
        return linear_mixers(model)

    def _transfer_and_align(
        self, all_linear: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool
    ) -> dict[str, Tensor]:
        """Returns the state dict of the aligned mixers."""
        transfer_weights(self._teacher, all_linear, rows_to_fit_on(corpus, settings))
        align_settings = settings.model_copy(update={"steps": self._hybrid.align_steps})
        loss = AlignmentLoss(self._teacher)
        _train_linear_mixers(
            all_linear, loss, corpus, align_settings, folder.stage_folder("aligned"), progress, "aligning"
        )
        return linear_mixers(all_linear).state_dict()

    def _score_layers(
        self, all_linear: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool
    ) -> Tensor:
        """Returns a score for each layer. The higher it is, the more the layer needs softmax attention."""
        rows = with_quotations(Batch.of(corpus.calibration).ids, self._hybrid.recall_share)
        scorer = KLScorer(self._teacher, rows)
        distillation = OnQuotations(TuningLoss(training_forward, self._teacher), self._hybrid.recall_share)
        swap_settings = settings.model_copy(update={"steps": self._hybrid.swap_steps})

        def trained_swap_score(layer: int) -> dict[str, Tensor]:
            student = self._with_attention_in([layer], all_linear, settings.seed)
            _train_linear_mixers(student, distillation, corpus, swap_settings, folder.stage_folder(f"swap-{layer}"))
            return {"score": -scorer(student.block_list())}

        with progress_bar("scoring layers", self._layers, show=progress) as advance:
            if self._hybrid.selection == "sensitivity":
                return swap_divergences(scorer, self._teacher, all_linear, advance)
            if not self._hybrid.swap_steps:
                return -swap_divergences(scorer, all_linear, self._teacher, advance)
            scores = []
            for layer in range(self._layers):
                scores.append(folder.cached_stage(f"swap-{layer}", partial(trained_swap_score, layer))["score"])
                advance(layer + 1, "")
        return torch.stack(scores)

    def _with_attention_in(self, kept: Collection[int], all_linear: Model, seed: int) -> Model:
        """Returns a hybrid with the teacher's attention in `kept`, and copies of `all_linear`'s mixers elsewhere."""
        replaced = [layer for layer in range(self._layers) if layer not in kept]
        student = with_linear_layers(self._teacher, replaced, self._kernel_size, self._hybrid.distil_rate, seed)
        for layer in replaced:
            student.block_list()[layer].mixer.load_state_dict(all_linear.block_list()[layer].mixer.state_dict())
        return student

    def _checked_mixer_settings(self, aligned: Model) -> DeltaSettings:
        """Check that `aligned` is an all-linear student of this teacher, and return the settings of its mixers."""
        path, mixer_settings = self._hybrid.aligned, aligned.config.settings.get("deltanet")
        is_all_linear = len(linear_mixers(aligned)) == aligned.config.shape.layers
        if not isinstance(mixer_settings, DeltaSettings) or not mixer_settings.readout_bias or not is_all_linear:
            raise TarryError(f"{path} is not all linear; make one with --method hybrid --keep 0")
        aligned_state = aligned.state_dict()
        for name, weight in self._teacher.state_dict().items():
            if ".mixer." in name:
                continue
            # The comparison is in bfloat16, because either run may have held the teacher in it.
            if name not in aligned_state or not aligned_state[name].bfloat16().equal(weight.cpu().bfloat16()):
                raise TarryError(f"{path} has a different {name}; give one made from this model with backbone=frozen")
        return mixer_settings


def with_linear_layers(
    teacher: Model, layers: Collection[int], kernel_size: int, learning_rate: float, seed: int
) -> Model:
    """Returns a student with new Gated DeltaNet mixers in these layers. It shares all other weights."""
    windows = [0 if layer in layers else window for layer, window in enumerate(teacher.config.shape.windows)]
    shape = teacher.config.values()["model"] | {"windows": windows}
    mixer_settings = {"mixer_layers": sorted(layers), "convolution": kernel_size, "readout_bias": True}
    config = ModelConfig.parse("deltanet", {"model": shape}, mixer_settings)
    replaced_prefixes = tuple(f"blocks.{layer}.mixer." for layer in layers)
    teacher_state = teacher.state_dict(keep_vars=True)
    shared = {name: tensor for name, tensor in teacher_state.items() if not name.startswith(replaced_prefixes)}
    student = sharing(teacher, config, shared, seed).eval()
    for mixer in linear_mixers(student).values():
        cast(GatedDeltaNet, mixer).learning_rate = learning_rate
    return student


def linear_mixers(model: Model) -> nn.ModuleDict:
    """Returns the model's Gated DeltaNet mixers, by layer."""
    blocks = [block for block in model.block_list() if isinstance(block.mixer, GatedDeltaNet)]
    return nn.ModuleDict({str(block.layer): block.mixer for block in blocks})


def _train_linear_mixers(
    student: Model,
    objective: Objective,
    corpus: Corpus,
    settings: RetrofitSettings,
    folder: RunFolder,
    progress: bool = False,
    title: str = "",
) -> None:
    if not settings.steps:
        return
    student.requires_grad_(False)
    mixers = linear_mixers(student).requires_grad_(True)
    data = TrainingData.from_corpus(corpus, objective)
    Trainer(student, mixers.state_dict, settings, data, folder, title=title).run(progress)


# 1. Transfer


@torch.no_grad()
def transfer_weights(teacher: Model, student: Model, rows: Tensor) -> None:
    """Initialise the student's linear mixers from the teacher, fitting their output weights on rows [batch, time]."""
    inputs = embedded(teacher, rows, TOKENS_PER_BATCH)
    for teacher_block, student_block in zip(teacher.block_list(), student.block_list(), strict=True):
        outputs = [teacher_block.mix(tokens, plain_context(tokens)) for tokens in inputs]
        if isinstance(mixer := student_block.mixer, GatedDeltaNet):
            _init_from_attention(mixer, teacher_block)
            features = torch.cat([_output_projection_inputs(student_block, tokens) for tokens in inputs]).float()
            updates = torch.cat([_mixer_output(teacher_block, tokens) for tokens in inputs]).float()
            # Large updates get less weight, as in the unsquared alignment loss, so that a few cannot dominate the fit.
            norms = updates.norm(dim=-1)
            token_weights = 1 / (norms.clamp(min=norms.median()) + 1e-20)
            weight, bias = Ridge(features, token_weights).solve(updates)
            mixer.output.load_state_dict({"weight": weight, "bias": bias})
        inputs = [teacher_block.feed_forward(tokens, plain_context(tokens)) for tokens in outputs]


def _init_from_attention(mixer: GatedDeltaNet, teacher_block: Block) -> None:
    """Copy the query, key and value weights. The gates start constant, and the convolutions as the identity."""
    for name in ("query", "key", "value"):
        state = teacher_block.mixer.get_submodule(name).state_dict()
        if name == "query" and teacher_block.mixer.is_gated:  # Each head's query is followed by its gate.
            state = {key: x.unflatten(0, (-1, 2, mixer.head_size))[:, 0].flatten(0, 1) for key, x in state.items()}
        mixer.get_submodule(name).load_state_dict(state)
    for gate in (mixer.gate, mixer.strength, mixer.step):
        gate.weight.zero_()
    mixer.gate.bias.fill_(OPEN_GATE_BIAS)
    for convolution in mixer.convolutions.values():
        cast(ShortConvolution, convolution).init_identity()


def _mixer_output(block: Block, tokens: Tokens) -> Tensor:
    """It is not yet normalised or scaled, as some families do before they add it."""
    ctx = plain_context(tokens)
    return block.mixer(block.mixer_norm(tokens.hidden), tokens, block.write_kv(tokens, ctx)[1], ctx)


def _output_projection_inputs(block: Block, tokens: Tokens) -> Tensor:
    ctx = plain_context(tokens)
    _, state = block.write_kv(tokens, ctx)
    return cast(GatedDeltaNet, block.mixer).readout(block.mixer_norm(tokens.hidden), tokens, state, ctx)


# 2. Alignment


def alignment_errors(teacher: Model, student: Model, tokens: Tokens) -> Iterator[Tensor]:
    """Yield y_student - y_teacher [tokens, width] for each layer's mixer, with both given the teacher's input."""
    for teacher_block, student_block in zip(teacher.block_list(), student.block_list(), strict=True):
        with torch.no_grad():
            target = teacher_block.mix(tokens, plain_context(tokens))
        ctx = replace(plain_context(tokens), recompute=student.activation_checkpointing and torch.is_grad_enabled())
        yield ctx.run(student_block.mix, tokens).hidden.float() - target.hidden.float()
        with torch.no_grad():
            tokens = teacher_block.feed_forward(target, plain_context(tokens))


@dataclass(frozen=True)
class AlignmentLoss:
    """The training objective of alignment. No gradient passes from one layer to another."""

    teacher: Model

    def __call__(self, student: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
        (tokens,) = embedded(self.teacher, Batch.of(rows).ids, rows.numel())
        layer_losses = [errors.norm(dim=-1).mean() for errors in alignment_errors(self.teacher, student, tokens)]
        loss = torch.stack(layer_losses).mean() / math.sqrt(student.config.shape.width)
        # The trainer reads auxiliary losses and routing statistics from an output, and this one has none.
        return loss, Output(plain_context(tokens).trace, "pytorch", Rates(0, 0, 0, [0]), [], 0, None, tokens.hidden)


# 3. Selection


@torch.no_grad()
def swap_divergences(scorer: KLScorer, model: Model, donor: Model, advance: Advance) -> Tensor:
    """Returns, for each layer, the KL divergence of `model` with that one block taken from `donor`, and no training."""
    blocks, tokens, divergences = model.block_list(), scorer.embedded_rows, []
    for layer, donor_block in enumerate(donor.block_list()):
        divergences.append(scorer([donor_block, *blocks[layer + 1 :]], tokens))
        tokens = run_unrouted([blocks[layer]], tokens)  # The swaps share their earlier layers' work.
        advance(layer + 1, "")
    return torch.stack(divergences)
