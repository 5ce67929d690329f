"""What the trainer and the commands ask about a method, so that they need not know which kind of model it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

from tarry.checkpoint.model import AnyConfig, AnyModel
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.rows import Batch, Form
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks.task import Task
from tarry.model.decoder import Routing
from tarry.model.output import Output
from tarry.model.plain.network import LossKind
from tarry.settings import Settings, Unused
from tarry.spec.objectives import LossTerms, Objective

C = TypeVar("C", bound=AnyConfig)
M = TypeVar("M", bound=AnyModel)

Source = TextSource | Task
HeldOut = tuple[Tensor, Tensor | None]  # ids [batch, time], and their attention mask

MEASURED_IDS = 256  # A model that is only measured gets ids below this, so the rest of its embedding is never touched.


class ModelSpec(ABC, Generic[C, M]):
    """`spec.lookup` finds a method's spec."""

    family: str  # Methods of one family have the same rows and objective on the same data.
    loss_kind: LossKind = "causal"
    default_data: Paths = ()  # If it is empty, a run reads the text that ships with Python.
    reads_trees = False  # the default of the setting `read_trees`
    training_routing: Routing = "causal"
    has_budgets = False  # whether a run ends with a table of budgets
    suits_bfloat16 = False  # whether `precision=auto` may choose it; a recurrence would pile up rounding errors
    unsupported: tuple[str, ...] = ()  # settings of a run, as `name=value`, or as `name` for every value

    def __init__(self, method: str) -> None:
        self.method = method

    # Building

    @abstractmethod
    def name(self) -> str:
        """The name that a model of this method reports."""

    @abstractmethod
    def description(self) -> tuple[Any, str, Mapping[str, Any]]:
        """The method's class, its axis, and any defaults that replace those of its settings' fields."""

    @abstractmethod
    def sections(self) -> dict[str, type[Settings]]:
        """The model's sections of settings."""

    def run_defaults(self, size: str, on_task: bool) -> Mapping[str, Any]:
        """The method's own defaults for a run from scratch, under bare names."""
        return {}

    @abstractmethod
    def new_config(self, size: str, tokenizer: Tokenizer | None, *settings: Mapping[str, Any]) -> C:
        """Later mappings of settings override earlier ones."""

    @abstractmethod
    def continued_config(self, base: C, method: str, settings: Mapping[str, Any]) -> C:
        """The config of `continued`'s model."""

    @abstractmethod
    def continued(self, base: M, method: str, settings: Mapping[str, Any], seed: int) -> M:
        """The model that fine-tuning starts from. This is the base's spec, and `method` is the run's."""

    @abstractmethod
    def model_to_measure(self, config: C) -> M:
        """A model whose passes cost what they would in training, in as little memory as possible."""

    def init_for_training(self, model: M) -> None:
        """Changes the initial weights of a model that will train from scratch."""
        return

    @abstractmethod
    def init_from_data(self, model: M, base: M | None, held_out: HeldOut, sample: Callable[[int], Tensor]) -> None:
        """Sets the weights that depend on the data. `sample` returns training rows of about so many tokens."""

    # Feeding

    def check_data(self, config: C, source: Source, fine_tuning: bool) -> None:
        """Refuses data that the model cannot learn from."""
        return

    def fitted_to_data(self, config: C, tokenizer: Tokenizer, source: Source) -> AnyConfig:
        """A new model's config is provisional until this has added what its data decides."""
        return config.changed({"vocab_size": tokenizer.vocab_size})

    def row_form(self, config: C, source: Source) -> Form:
        return self.scored_form

    @abstractmethod
    def objective(self, source: Source) -> tuple[Objective, LossTerms]: ...

    @abstractmethod
    def unused_in_run(self, config: C, steps: int, source: Source | None, base: C | None) -> Unused:
        """The model's settings that have no effect on this run or, without a source, on any data."""

    # Scoring

    @property
    def scored_form(self) -> Form:
        return "sentences" if self.loss_kind == "masked" else "windows"

    def calibrate(self, model: M, held_out: HeldOut, progress: bool = False) -> None:
        return

    def check_text(self, model: M) -> None:
        """Refuses a model that cannot be scored on text."""
        return

    def check_task(self, config: C, task: Task) -> None:
        """Refuses a task that the model cannot be scored on."""
        return

    def check_routing(self, model: M, hold: bool, is_teacher: bool) -> None:
        """Refuses the options of scoring that the model would accept and ignore."""
        return

    @abstractmethod
    def token_losses(
        self, model: M, batch: Batch, index: int, *, budget: float | None, routing: Routing, **options: Any
    ) -> tuple[Tensor, Output]:
        """The loss of each target, and the output that has the costs.

        `index` is the batch's place in the data, and `options` are the forward pass's `hold`, `seed` and `tap`.
        """

    @abstractmethod
    def state_bytes(self, cache: Any) -> int:
        """What the model's cache holds in recurrent states, whose size does not grow with a sequence's length."""
