"""Trains a draft head by distillation, within a limit on time.

The loss is the cross-entropy against the model's next distribution, plus the squared error of its next hidden state.
That state says much more than a token does, which matters with so little text, and the head's later guesses start
from it.
"""

import random
from collections.abc import Iterator
from itertools import count, islice
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.devices import prefers_bfloat16
from tarry.errors import TarryError
from tarry.formats.int8.matrix import Int8Matrix
from tarry.kernels.isa import instruction_set
from tarry.model.core.layers import convert_matrices, count_parameters, matrices
from tarry.model.core.products import linear
from tarry.model.draft_head import WINDOW, DraftHead, DraftHeadConfig, match_lengths
from tarry.progress import progress_bar
from tarry.retrofitting.hidden_states import Text, collect
from tarry.training.folder import RunFolder
from tarry.training.muon import Muon

STAGE = "draft-head"
TEXT_SHARE = 0.64  # of the time
MOST_BYTES = 8 << 30  # of the hidden states, on disk
PARAMETERS_PER_TOKEN, FEWEST_TOKENS = 256, 2048  # A small model's head is too small to use much text.
MOST_EPOCHS = 8
BATCH_TOKENS = 1700
TRAINED_TOKENS = 4096  # Training scores these frequent tokens and a batch's own, which is faster than scoring all.
TEMPERATURE = 0.7  # of the teacher
STATE_WEIGHT = 8.0
MATRIX_RATE, OTHER_RATE, WEIGHT_DECAY = 0.012, 0.003, 0.05
WARMUP_STEPS, DECAY_SHARE = 5, 0.7
SECONDS_BETWEEN_CHECKPOINTS = 60
HELD_OUT_EVERY, MOST_HELD_OUT = 16, 48  # texts
ABSENT_LOGIT = -1e4


class Training(NamedTuple):
    tokens: int
    minutes: float
    epochs: float
    agreement: float  # the share of held-out tokens at which the head's likeliest is the model's


class Batch(NamedTuple):
    hidden: Tensor  # [tokens, width]
    embedded: Tensor  # the same, of the token that was drawn from it
    target: Tensor  # the next hidden state
    ids: Tensor  # [candidates]
    matches: Tensor  # [tokens, candidates]: 0 if it has not occurred, and otherwise 1 + its longest match
    is_absent: Tensor  # the same: whether the head could not guess it there
    is_guessable: Tensor  # [tokens]: whether it could guess the text's next token


def most_tokens(model: Model) -> int:
    by_size = max(FEWEST_TOKENS, count_parameters(model) // PARAMETERS_PER_TOKEN)
    return min(by_size, MOST_BYTES // (2 * model.config.shape.width))


def train_draft_head(
    model: Model, rows: Tensor | None, folder: RunFolder, minutes: float, seed: int, progress: bool
) -> tuple[DraftHead, Training]:
    """On the user's rows, and then on the model's own text. The head is returned in int8, on the CPU."""
    saved = folder.stored_stage(STAGE)
    # Once training has begun, its texts stay the same.
    texts, spent = collect(
        model, rows, folder, 60 * minutes * TEXT_SHARE * (not saved), most_tokens(model), seed, progress
    )
    if len(texts := [text for text in texts if len(text.hidden) > 1]) < 2:
        raise TarryError("this model writes too little to train a drafter on; give text with --data, or --draft none")
    held_out = range(0, len(texts), HELD_OUT_EVERY)[:MOST_HELD_OUT]
    trainer = Trainer(model, [text for nth, text in enumerate(texts) if nth not in held_out], seed)
    if saved:
        trainer.restore(saved)
    # A long first text, or a resumed run with a lower limit, must still leave some time to train.
    trainer.run(max(60 * minutes - spent, 60 * minutes * (1 - TEXT_SHARE) / 2), folder, progress)
    agreement = trainer.agreement([texts[nth] for nth in held_out])
    minutes = (spent + trainer.seconds) / 60
    return trainer.finished(), Training(trainer.tokens, minutes, trainer.tokens_seen / trainer.tokens, agreement)


class Trainer:
    def __init__(self, model: Model, texts: list[Text], seed: int) -> None:
        self.model, self.texts, self.seed, self.device = model, texts, seed, model.device
        self.tokens = sum(len(text.hidden) - 1 for text in texts)
        self.steps, self.tokens_seen, self.seconds, self.share_done = 0, 0, 0.0, 0.0
        is_narrow = instruction_set().has_bfloat16 if self.device.type == "cpu" else prefers_bfloat16(self.device)
        self.dtype = torch.bfloat16 if is_narrow else torch.float32
        self.embedding, self.unembedding = (
            x.matrix.dense(torch.bfloat16).detach() for x in (model.embedding, model.head)
        )
        ids, size = torch.cat([text.ids for text in texts]), len(self.embedding)
        # Of the tokens that are about as rare here, a tokenizer's earlier ones are more common elsewhere.
        self.by_frequency = (ids.bincount(minlength=size) + 2 / (1 + torch.arange(size) / 4000)).argsort(
            descending=True
        )
        self.head = self._new_head(ids).to(self.device)
        head = self.head
        large = [x.weight for _, x in matrices(head) if x not in (head.to_bonuses, head.to_logits)]
        self.optimizers: dict[torch.optim.Optimizer, float] = {
            Muon([{"params": large, "lr": 0, "weight_decay": WEIGHT_DECAY}], is_narrow): MATRIX_RATE,
            torch.optim.AdamW(head.to_bonuses.parameters()): OTHER_RATE,
        }

    @torch.no_grad()
    def _new_head(self, ids: Tensor) -> DraftHead:
        head = DraftHead(DraftHeadConfig.for_model(self.model.config.shape), self.model.tokenizer)
        generator = torch.Generator().manual_seed(self.seed)
        for _, layer in matrices(head):
            bound = layer.shape[1] ** -0.5 * (layer not in (head.to_hidden, head.to_bonuses, head.to_logits))
            layer.weight.uniform_(-bound, bound, generator=generator)
        head.to_bonuses.bias.zero_()
        head.to_logits.bias.zero_()
        hidden = torch.cat([text.hidden for text in self.texts[:: 1 + len(self.texts) // 100]]).float()
        embedded = self.embedding[ids[:: 1 + len(ids) // 20_000]].float()
        head.hidden_mean.copy_(hidden.mean(0))
        head.hidden_std.copy_(hidden.std(0).clamp(min=1e-3 * float(hidden.std())))
        head.embedding_mean.copy_(embedded.mean(0))
        head.embedding_std.fill_(float(embedded.std()))
        head.frequent_ids.copy_(self.by_frequency[: len(head.frequent_ids)].sort().values)
        return head

    def run(self, seconds: float, folder: RunFolder, progress: bool) -> None:
        """The learning rate falls to 0 as the time or the epochs run out, whichever is sooner."""
        began = last_saved = monotonic()
        before, batches = self.seconds, islice(self._batches(), self.steps, None)
        with progress_bar("training the drafter", 100, show=progress, start=int(100 * self.share_done)) as advance:
            while self.share_done < 1:
                loss = self._step(next(batches))
                self.seconds = before + monotonic() - began
                self.share_done = min(1, max(self.seconds / seconds, self.tokens_seen / self.tokens / MOST_EPOCHS))
                if self.share_done == 1 or monotonic() - last_saved > SECONDS_BETWEEN_CHECKPOINTS:
                    folder.store_stage(STAGE, self.state())
                    last_saved = monotonic()
                advance(int(100 * self.share_done), f"loss {loss:.3f}")

    def _batches(self) -> Iterator[list[Text]]:
        for epoch in count():
            batch: list[Text] = []
            for text in random.Random(f"{self.seed} {epoch}").sample(self.texts, len(self.texts)):
                batch.append(text)
                if sum(len(x.hidden) for x in batch) >= min(BATCH_TOKENS, self.tokens // 8):
                    yield batch
                    batch = []

    def _step(self, texts: list[Text]) -> float:
        batch = self._batch(texts, TRAINED_TOKENS)
        predicted, logits = self._predict(batch)
        teacher = self._logits(batch.target, batch).div_(TEMPERATURE).masked_fill_(batch.is_absent, ABSENT_LOGIT)
        # Where the text goes on with a token that it cannot guess, the teacher's other tokens would mislead it.
        loss = (F.cross_entropy(logits, teacher.softmax(1), reduction="none") * batch.is_guessable).mean()
        loss = loss + STATE_WEIGHT * ((predicted - batch.target) / self.head.hidden_std).square().mean()
        if not loss.isfinite():
            raise TarryError("the drafter's loss is not finite, so the model's hidden states may be; try --draft none")
        loss.backward()
        self.steps, self.tokens_seen = self.steps + 1, self.tokens_seen + len(logits)
        for optimizer, rate in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * min(
                1, self.steps / WARMUP_STEPS, (1 - self.share_done) / DECAY_SHARE
            )
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The next hidden states, and the candidates' logits."""
        # Within another autocast, even a disabled one, cached weights would outlast the step.
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            features = self.head(batch.hidden.float(), batch.embedded.float())
            predicted, bonuses = self.head.next_hidden(features), self.head.to_bonuses(features).float()
        logits = self._logits(predicted, batch) + F.pad(bonuses, (1, 0)).gather(1, batch.matches)
        return predicted, logits.masked_fill(batch.is_absent, ABSENT_LOGIT)

    def _logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return linear(hidden.to(self.dtype), self.unembedding[batch.ids].to(self.dtype)).float()

    def _batch(self, texts: list[Text], frequent: int) -> Batch:
        ids = torch.cat([self.by_frequency[:frequent], *(text.ids for text in texts)]).unique()
        column = torch.zeros(len(self.embedding), dtype=torch.long).index_put_((ids,), torch.arange(len(ids)))
        ids = F.pad(ids, (0, -len(ids) % 256))  # oneDNN compiles a kernel for each new shape.
        is_rare = torch.ones(len(ids), dtype=torch.bool).index_fill_(0, column[self.by_frequency[:frequent]], False)
        matches = torch.zeros(sum(len(text.hidden) - 1 for text in texts), len(ids), dtype=torch.int8)
        for text, part in zip(texts, matches.split([len(text.hidden) - 1 for text in texts]), strict=True):
            first = len(text.ids) - len(text.hidden)
            lengths = 1 + torch.from_numpy(match_lengths(text.ids.numpy(), slice(first, -1))).to(torch.int8)
            lengths = lengths.tril(first).triu(first + 1 - WINDOW)
            part.scatter_reduce_(1, column[text.ids].expand_as(lengths), lengths, "amax")
        drawn, following = (torch.cat([text.ids[-len(text.hidden) :][x] for text in texts]) for x in np.s_[:-1, 1:])
        hidden, target = (torch.cat([text.hidden[x] for text in texts]).to(self.device) for x in np.s_[:-1, 1:])
        is_absent = is_rare & (matches == 0)
        is_guessable = ~is_absent[torch.arange(len(following)), column[following]]
        ids, matches, is_absent, is_guessable = (x.to(self.device) for x in (ids, matches, is_absent, is_guessable))
        return Batch(hidden, self.embedding[drawn], target, ids, matches.long(), is_absent, is_guessable)

    @torch.no_grad()
    def agreement(self, texts: list[Text]) -> float:
        hits = []
        for text in texts:
            batch = self._batch([text], len(self.head.frequent_ids))
            best = self.model.head(batch.target.to(self.model.norm.weight.dtype)).argmax(1)
            hits.append(batch.ids[self._predict(batch)[1].argmax(1)] == best)
        return float(torch.cat(hits).float().mean())

    @torch.no_grad()
    def finished(self) -> DraftHead:
        head, rows = self.head, self.unembedding[self.head.frequent_ids].float()
        head.to_logits.weight.copy_((rows * head.hidden_std) @ head.to_hidden.weight)
        head.to_logits.bias.copy_(rows @ head.hidden_mean)
        convert_matrices(head.cpu(), Int8Matrix)
        return head.requires_grad_(False)

    def state(self) -> dict[str, Tensor]:
        counts = torch.tensor([self.steps, self.tokens_seen, self.seconds, self.share_done], dtype=torch.float64)
        state = {f"head/{name}": tensor for name, tensor in self.head.state_dict().items()} | {"counts": counts}
        for nth, optimizer in enumerate(self.optimizers):
            for index, tensors in optimizer.state_dict()["state"].items():
                state |= {f"{nth}/{index}/{name}": tensor for name, tensor in tensors.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        steps, tokens_seen, self.seconds, self.share_done = state["counts"].tolist()
        self.steps, self.tokens_seen = int(steps), int(tokens_seen)
        self.head.load_state_dict({name: state[f"head/{name}"] for name in self.head.state_dict()})
        for nth, optimizer in enumerate(self.optimizers):
            entries: dict[int, Any] = {}
            for owner, index, name in (key.split("/") for key in state if key.startswith(f"{nth}/")):
                entries.setdefault(int(index), {})[name] = state[f"{owner}/{index}/{name}"]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": entries})
