"""ON-LSTM: ordered neurons (Shen et al., arXiv 1810.09536), and the LSTM that it is measured against.

The cell's units form n levels, and erasing one level erases all below it. One affine map of (x_t, h_{t-1}) gives the
LSTM's gates f, i, o and candidate u, and two n-vectors a and b. With cumax(z) = cumsum(softmax(z)):

    F = cumax(a),  I = 1 - cumax(b)                    the master gates, repeated over the units of a level
    w = F * I                                          the levels that both keep and write
    c_t = (f * w + F - w) * c_{t-1} + (i * w + I - w) * u
    h_t = o * tanh(c_t)
    d_t = n - Σ_k F_k                                  how many levels the token erases, from which trees are read

Both models have the regularisation of AWD-LSTM (Merity et al., arXiv 1708.02182), and tied embeddings.
"""

from itertools import pairwise
from typing import Annotated, ClassVar, cast

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from tarry import limits
from tarry.model.plain.network import ConstituencyParser, Losses, Network, PlainConfig, Targets
from tarry.model.plain.sequences import Packed, State
from tarry.settings import Settings, Unused, unused_if
from tarry.structure.trees import split_at_words

Dropout = Annotated[float, Field(ge=0, lt=1)]
HIDDEN_PER_WIDTH = 1150 / 400  # as in the paper


class LstmSettings(Settings):
    layers: int = Field(default=3, gt=0, le=limits.LAYERS)
    """A language model's last layer has the embeddings' width."""
    hidden_width: PositiveInt | None = None
    """Units in the other layers; by default 2.875 times the width."""
    embedding_dropout: Dropout = 0.1
    """Of whole rows of the embedding."""
    input_dropout: Dropout = 0.3
    """This and the next two use one mask for a whole sequence."""
    hidden_dropout: Dropout = 0.2
    """Between layers."""
    output_dropout: Dropout = 0.3
    """Before the head."""
    weight_dropout: Dropout = 0.3
    """Of the recurrent weights, with one mask for a batch."""
    activation_weight: NonNegativeFloat = 2.0
    """The weight of the last layer's mean square output (AR)."""
    temporal_weight: NonNegativeFloat = 1.0
    """The weight of its mean square change from one token to the next (TAR)."""

    only_in_training = frozenset(
        {"embedding_dropout", "input_dropout", "hidden_dropout", "output_dropout"}
        | {"weight_dropout", "activation_weight", "temporal_weight"}
    )

    def unused(self) -> Unused:
        return unused_if(self.layers == 1, "hidden_dropout", because="with a single layer")


class OnLstmSettings(LstmSettings):
    chunk: PositiveInt = 8
    """Units in a level."""


def cumax(z: Tensor) -> Tensor:
    return z.softmax(-1).cumsum(-1).clamp(max=1)  # Rounding can take the sum above 1.


def update_cell(gates: Tensor, c: Tensor, masters: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """From the gates' inputs [rows, 4 * units] and any master gates F and I [rows, units], returns h and c."""
    sigmoid_inputs, u = gates.split([3 * c.shape[1], c.shape[1]], 1)
    f, i, o = sigmoid_inputs.sigmoid().chunk(3, 1)
    if masters is not None:
        master_f, master_i = masters
        w = master_f * master_i
        f, i = torch.addcmul(master_f - w, f, w), torch.addcmul(master_i - w, i, w)
    c = torch.addcmul(f * c, i, u.tanh())
    return o * c.tanh(), c


class Layer(nn.Module):
    def __init__(self, inputs: int, units: int, chunk: int | None, weight_dropout: float) -> None:
        """Without `chunk` it is a plain LSTM."""
        super().__init__()
        self.units, self.chunk, self.weight_dropout = units, min(chunk or 0, units), weight_dropout
        self.levels = -(-units // chunk) if chunk else 0
        self.input = nn.Linear(inputs, 4 * units + 2 * self.levels)
        self.recurrent = nn.Linear(units, 4 * units + 2 * self.levels, bias=False)

    def forward(self, x: Tensor, tokens: Packed, state: State) -> tuple[list[Tensor], State]:
        """Returns h [tokens, units] and, with levels, d [tokens]."""
        weight = F.dropout(self.recurrent.weight, self.weight_dropout, self.training)

        def step(state: State, projected: Tensor) -> tuple[list[Tensor], State]:
            gates = torch.addmm(projected, state[0], weight.T)
            if not self.levels:
                h, c = update_cell(gates, state[1])
                return [h], (h, c)
            gates, a_and_b = gates.split([4 * self.units, 2 * self.levels], 1)
            rising = cumax(a_and_b.unflatten(1, (2, -1)))
            master_f, closed = rising.repeat_interleave(self.chunk, 2)[..., : self.units].unbind(1)
            h, c = update_cell(gates, state[1], (master_f, 1 - closed))
            return [h, self.levels - rising.detach()[:, 0].sum(1)], (h, c)

        return tokens.scan(step, state, self.input(x))


class Lstm(Network):
    """An LSTM with AWD-LSTM's regularisation: the baseline for on-lstm."""

    name = "lstm"
    source = "arXiv 1708.02182"
    settings_type: ClassVar[type[Settings]] = LstmSettings
    is_encoder = True
    text_defaults: ClassVar = {"width": 128, "context": 64, "tokenizer": "words", "batch_size": 32}
    task_defaults: ClassVar = {"width": 64, "context": 64, "batch_size": 128, "learning_rate": 0.01, "layers": 1} | {
        name: 0.0 for name in LstmSettings.model_fields if name.endswith(("_dropout", "_weight"))
    }
    paper_defaults: ClassVar = {"width": 400, "context": 70, "layers": 3, "input_dropout": 0.5, "hidden_dropout": 0.3}
    paper_defaults |= {"output_dropout": 0.45, "weight_dropout": 0.45}

    @classmethod
    def unused_on_data(cls, config: PlainConfig) -> Unused:
        if config.is_classifier:
            return dict.fromkeys(("activation_weight", "temporal_weight"), "on a classifier")
        is_shallow = cast(LstmSettings, config.settings).layers == 1
        return unused_if(is_shallow, "hidden_width", because="on a language model of one layer, which has the width")

    def __init__(self, config: PlainConfig) -> None:
        super().__init__(config)
        width, settings = config.shape.width, self.settings
        hidden_width = settings.hidden_width or round(HIDDEN_PER_WIDTH * width)
        self.output_width = hidden_width if config.inputs.task else width
        self.sizes = [width, *[hidden_width] * (settings.layers - 1), self.output_width]
        chunk = getattr(settings, "chunk", None)
        self.embedding = nn.Embedding(config.shape.vocab_size, width)
        self.layers = nn.ModuleList(Layer(*pair, chunk, settings.weight_dropout) for pair in pairwise(self.sizes))
        if not config.inputs.task:
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
            self.head = nn.Linear(width, config.shape.vocab_size)
            self.head.weight = self.embedding.weight

    def init_from_data(self, ids: Tensor) -> None:
        """The head's bias starts at the tokens' frequencies, which the layers would otherwise saturate to learn."""
        counts = ids.bincount(minlength=self.head.out_features) + 0.5
        self.head.bias.data.copy_((counts / counts.sum()).log())

    def initial_state(self, rows: int) -> State:
        return tuple(self.embedding.weight.new_zeros(rows, units) for units in self.sizes[1:] for _ in "hc")

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        outputs, state = self.run_layers(tokens, state)
        return self._locked_dropout(outputs[-1][0], self.settings.output_dropout, tokens), state

    def run_layers(self, tokens: Packed, state: State) -> tuple[list[list[Tensor]], State]:
        """Returns each layer's outputs."""
        settings, outputs, final = self.settings, [], list[Tensor]()
        kept_words = F.dropout(torch.ones_like(self.embedding.weight[:, :1]), settings.embedding_dropout, self.training)
        x = self.embedding(tokens.ids) * kept_words[tokens.ids]
        for index, layer in enumerate(self.layers):
            x = self._locked_dropout(x, settings.hidden_dropout if index else settings.input_dropout, tokens)
            output, layer_state = layer(x, tokens, state[2 * index : 2 * index + 2])
            x = output[0]
            outputs.append(output)
            final += layer_state
        return outputs, tuple(final)

    def losses(self, tokens: Packed, targets: Targets) -> Losses:
        h = self.run_layers(tokens, self.initial_state(tokens.shape[0]))[0][-1][0]
        dropped = self._locked_dropout(h, self.settings.output_dropout, tokens)
        rows = tokens.to_rows(h)
        change = tokens.from_rows(rows.diff(dim=1, prepend=rows[:, :1]))
        auxiliary = {
            "activation": (self.settings.activation_weight, dropped.square().mean()),
            "temporal": (self.settings.temporal_weight, change.square().mean()),
        }
        return Losses(self.cross_entropy(dropped, targets), auxiliary)

    def _locked_dropout(self, x: Tensor, rate: float, tokens: Packed) -> Tensor:
        if not (self.training and rate):
            return x
        return x * F.dropout(x.new_ones(tokens.shape[0], x.shape[1]), rate)[tokens.row]


class OnLstm(Lstm, ConstituencyParser):
    """Ordered neurons: an LSTM whose units are ranked, from whose forget gates a tree is read."""

    name = "on-lstm"
    source = "arXiv 1810.09536"
    settings_type = OnLstmSettings
    paper_defaults: ClassVar = Lstm.paper_defaults | {"chunk": 10}
    spans = staticmethod(split_at_words)

    def split_scores(self, tokens: Packed) -> dict[str, Tensor]:
        """The middle layer is the default, as in the paper."""
        outputs = self.run_layers(tokens, self.initial_state(tokens.shape[0]))[0]
        layers = sorted(range(len(outputs)), key=lambda layer: layer != len(outputs) // 2)
        return {f"layer-{layer + 1}": outputs[layer][1] for layer in layers}
