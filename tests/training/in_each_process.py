"""test_processes.py runs this under torchrun. Each process trains alone and in the group, and records differences."""

import copy
import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch.testing import assert_close

from tarry.model.core.tokens import select
from tarry.model.depth import routing
from tarry.spec.objectives import next_token_loss
from tarry.testing import Subject
from tarry.training.optimizer import Optimizer
from tarry.training.process_group import SINGLE_PROCESS, join_process_group
from tarry.training.settings import StepSettings
from tarry.training.shards import full_tensor
from tarry.training.trainer import accumulate_gradients, parallelise

METHODS = {
    "sdt": {"tied": True, "beta_schedule": "learned"},
    "stt-dynamic+moe": {"experts": 3},
    "adaptive-cotformer+satformer": {},
    "sut": {"experts": 3, "attention_experts": 3},
    "early-exit": {},
    "eve": {"control_warmup": 0, "control_every": 1},
}
SKIPPING_CASES = ("no token in one process", "no gradient in one process")
TRAINING = {"checkpointing": {"activation_checkpointing": True}, "bfloat16": {"precision": "bfloat16"}}
CASES = [*METHODS, *SKIPPING_CASES, *TRAINING]


def loss_with_forced_skips(model, rows, seed):
    """Only rows that start with id 0 run the first three layers, and no row runs the last."""
    admitted = iter([*[rows[:, 0] == 0] * 3, rows[:, 0] < 0])
    with patch.object(routing, "select_top_k", lambda _, layout, __: select(next(admitted)[layout.row], layout)):
        return next_token_loss(model, rows, seed)


def two_steps(model, rows, objective, group, settings):
    """Returns the losses, the first step's gradients, and the final state dict."""
    results = {}
    with parallelise(group, model, settings.parallel) as parallelism:
        optimizer = Optimizer(model, settings, False, parallelism.shards)
        assert bool(parallelism.shards) == (settings.parallel == "fsdp")
        for step in range(2):
            measures = []
            losses = accumulate_gradients(model, rows, objective, settings, step, None, measures, parallelism)
            gradients = {name: parallelism.shards.get(id(p), p).grad for name, p in model.named_parameters()}
            gradients = {name: full_tensor(grad).clone() for name, grad in gradients.items() if grad is not None}
            results.setdefault("gradients", gradients)
            results[f"step {step}"] = losses | {"norm": optimizer.clip()}
            optimizer.step(step)
            with parallelism.full_weights():
                model.after_step(step + 1, 2, measures)
                matrix = next(weight for weight in model.blocks[0].parameters() if weight.ndim > 1)
                matrix.detach().mul_(0.9)  # A schedule may edit a matrix.
    return results, model.state_dict()


def assert_group_matches_one_process(case, parallel, group):
    if case in SKIPPING_CASES:
        subject, objective = Subject("mod+moe", experts=3, routed_layers="all"), loss_with_forced_skips
    else:
        subject = Subject("satformer") if case in TRAINING else Subject(case, **METHODS[case])
        objective = next_token_loss
    model, rows = subject.model.train(), subject.random_ids(5, 12).clamp(min=1)
    rows[0, 0] = 0
    if case == "no gradient in one process":
        model.requires_grad_(False).blocks[1].requires_grad_(True)
    common = {"steps": 2, "learning_rate": 0.003} | TRAINING.get(case, {})
    model.activation_checkpointing = case == "checkpointing"
    passes = 2 * group.size if case == "bfloat16" else 1  # The same micro-batches round in the same way.
    alone = two_steps(
        copy.deepcopy(model), rows, objective, SINGLE_PROCESS, StepSettings(**common, accumulation=passes)
    )
    together = two_steps(model, rows, objective, group, StepSettings(**common, accumulation=2, parallel=parallel))
    if case in SKIPPING_CASES:
        assert "blocks.1.mixer.query.weight" in alone[0]["gradients"]
        assert "blocks.3.mixer.query.weight" not in alone[0]["gradients"]
    assert_close(together[0].pop("gradients"), alone[0].pop("gradients"), atol=2e-6, rtol=1e-4)
    assert_close(together, alone, atol=2e-4, rtol=1e-3)


def most_blocks_in_memory(group):
    """The most that this process holds in full at once, as weights and as gradients, in a pass over eight."""
    subject, counts = Subject("dense", layers=8), []
    model, rows = subject.model.train(), subject.random_ids(4, 12)

    def count(*_):
        weights = [block.ffn.up.weight for block in model.blocks]
        counts.append(
            [sum(x.untyped_storage().nbytes() > 0 for x in weights), sum(x.grad is not None for x in weights)]
        )

    with parallelise(group, model, "fsdp") as parallelism:
        for block in model.blocks:
            block.ffn.register_forward_hook(count)
            block.ffn.up.weight.register_post_accumulate_grad_hook(count)
        accumulate_gradients(model, rows, next_token_loss, StepSettings(), parallelism=parallelism)
    return [max(column) for column in zip(*counts, strict=True)]


if __name__ == "__main__":
    torch.manual_seed(0)
    outcomes, folder = {}, Path(sys.argv[1])
    with join_process_group("ddp", folder) as group:
        for case in CASES:
            for parallel in ("ddp", "fsdp"):
                try:
                    assert_group_matches_one_process(case, parallel, group)
                    outcomes[f"{case}, {parallel}"] = "equal"
                except AssertionError as error:
                    outcomes[f"{case}, {parallel}"] = str(error) or "failed"
        outcomes["blocks"] = most_blocks_in_memory(group)
        (folder / f"{group.rank}-of-{group.size}.json").write_text(json.dumps(outcomes))
