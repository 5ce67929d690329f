"""Run under torchrun by test_processes.py. Each process takes steps alone and in the team, and notes any difference."""

import copy
import json
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import torch
from torch.testing import assert_close

from tarry.model.core.tokens import select
from tarry.model.depth import mod
from tarry.testing import Subject
from tarry.training.data import next_token_loss
from tarry.training.optimizer import Optimizer
from tarry.training.parallel import parallelism_for
from tarry.training.process_group import SINGLE_PROCESS, joined
from tarry.training.settings import StepSettings
from tarry.training.shards import whole
from tarry.training.trainer import accumulate_gradients

METHODS = {
    "sdt": {"tied": True, "beta_schedule": "learned"},
    "stt-dynamic+moe": {"experts": 3},
    "adaptive-cotformer+satformer": {},
    "sut": {"experts": 3, "attention_experts": 3},
    "early-exit": {},
    "eve": {"control_warmup": 0, "control_every": 1},
}
STARVED = ("no token in one process", "no gradient in one process")
CASES = [*METHODS, *STARVED]


def starving(model, rows, seed):
    """Only rows that open with 0 reach the first three layers, and none reaches the last."""
    admitted = iter([*[rows[:, 0] == 0] * 3, rows[:, 0] < 0])
    with patch.object(mod, "select_top", lambda _, layout, __: select(next(admitted)[layout.row], layout)):
        return next_token_loss(model, rows, seed)


def two_steps(model, rows, objective, group, settings):
    """The losses, the first step's gradients, and the state at the end."""
    results = {}
    with closing(parallelism_for(group, model, settings.parallel)) as spread:
        optimizer = Optimizer(model, settings, False, spread.shards)
        assert bool(spread.shards) == (settings.parallel == "fsdp")
        for step in range(2):
            measures = []
            losses = accumulate_gradients(model, rows, objective, settings, step, None, measures, spread)
            gradients = {name: spread.shards.get(id(own), own).grad for name, own in model.named_parameters()}
            gradients = {name: whole(own).clone() for name, own in gradients.items() if own is not None}
            results.setdefault("gradients", gradients)
            results[f"step {step}"] = losses | {"norm": optimizer.clip()}
            optimizer.step(step)
            with spread.changing():
                model.after_step(step + 1, 2, measures)
    return results, model.state_dict()


def check(case, parallel, group):
    subject = Subject("mod+moe", experts=3, routed_layers="all") if case in STARVED else Subject(case, **METHODS[case])
    model, rows = subject.model.train(), subject.random_ids(5, 12).clamp(min=1)
    rows[0, 0] = 0
    if case == STARVED[1]:
        model.requires_grad_(False).blocks[1].requires_grad_(True)
    objective, twin = starving if case in STARVED else next_token_loss, copy.deepcopy(model)
    alone = two_steps(twin, rows, objective, SINGLE_PROCESS, StepSettings(steps=2, learning_rate=0.003))
    settings = StepSettings(steps=2, learning_rate=0.003, accumulation=2, parallel=parallel)
    together = two_steps(model, rows, objective, group, settings)
    if case in STARVED:
        assert "blocks.1.mixer.query.weight" in alone[0]["gradients"]
        assert "blocks.3.mixer.query.weight" not in alone[0]["gradients"]
    assert_close(together[0].pop("gradients"), alone[0].pop("gradients"), atol=2e-6, rtol=1e-4)
    assert_close(together, alone, atol=2e-4, rtol=1e-3)


if __name__ == "__main__":
    torch.manual_seed(0)
    outcomes, folder = {}, Path(sys.argv[1])
    with joined("ddp", folder) as group:
        for case in CASES:
            for parallel in ("ddp", "fsdp"):
                try:
                    check(case, parallel, group)
                    outcomes[f"{case}, {parallel}"] = "equal"
                except AssertionError as error:
                    outcomes[f"{case}, {parallel}"] = str(error) or "failed"
        (folder / f"{group.rank}-of-{group.size}.json").write_text(json.dumps(outcomes))
