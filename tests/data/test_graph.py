import json
import math
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import as_flags

import tarry
from tarry.data.tasks import find_task
from tarry.data.tasks.encoding import TaskRows
from tarry.data.tasks.entropy import search_entropy
from tarry.data.tokenizing import byte_tokenizer
from tarry.evaluation.choices import option_losses
from tarry.training.folder import RunFolder

TASK = "task:graph,entities=200,edges=4,triples=600,examples=40"


def triple_of(example):
    return tuple(map(int, re.findall(r"\d+", example.prompt + example.answer)))


def derived_by_matrices(knowledge):
    """[relation, head, tail]: what one application of a rule gives."""
    edges, derived = np.zeros((2, 10, 200, 200))
    for head, relation, tail in knowledge.splits["training"]:
        edges[relation, head, tail] = 1
    for implied, body in knowledge.rules:
        derived[implied] += np.linalg.multi_dot([edges[relation] for relation in body])
    return derived > 0, edges > 0


@pytest.mark.parametrize(("seed", "plausible"), [(0, False), (1, True)])
def test_following_the_rules_answers_every_question_and_no_answer_was_shown(seed, plausible):
    task = find_task(f"{TASK},seed={seed}")
    derived, shown = derived_by_matrices(task.knowledge)
    for question in task.questions("test", plausible):
        heads, relations, tails = np.array([triple_of(option) for option in question.options]).T
        assert derived[relations, heads, tails].tolist() == [True] + [False] * 9
        assert (shown[relations, heads, tails].any(), len(set(tails))) == (False, 10)
        assert question.frequencies == shown[relations, :, tails].sum(1).tolist()
    assert shown.sum() == 600
    assert not set(task.knowledge.splits["test"]) & set(task.knowledge.splits["validation"])
    uses = np.zeros((10, 10))
    for implied, body in task.knowledge.rules:
        uses[implied, body] = 1
    assert not np.linalg.matrix_power(uses, 10).any()


def test_frequency_gives_far_less_away_among_plausible_options():
    task = find_task(TASK)
    plain, plausible = (np.array([q.frequencies for q in task.questions("test", hard)]) for hard in (False, True))
    assert np.mean(plausible[:, 0] > plausible[:, 1:].max(1)) < 0.6 * np.mean(plain[:, 0] > plain[:, 1:].max(1))


def test_the_graph_is_the_same_in_another_process_and_has_hubs():
    code = f"from tarry.data.tasks import find_task; print(find_task({TASK!r}).knowledge.splits)"
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "5"}, text=True)
    splits = find_task(TASK).knowledge.splits
    assert other.strip() == str(splits)
    degrees = Counter(entity for head, _, tail in splits["training"] for entity in (head, tail))
    assert max(degrees.values()) > 4 * np.median(list(degrees.values()))


def test_search_entropy_equals_closed_forms():
    ring = [(n, 0, (n + 1) % 12) for n in range(12)]
    assert search_entropy(ring) == pytest.approx(2 * 12)
    assert search_entropy([*ring, (20, 1, 21)]) == pytest.approx(2 * 14)  # the walk keeps to the richer part
    assert search_entropy([(0, 0, n) for n in range(1, 10)]) == pytest.approx(10 * math.log2(3))


def test_search_entropy_equals_its_definition_on_dense_matrices():
    triples = np.unique(np.random.default_rng(0).integers((9, 3, 9), size=(40, 3)), axis=0).tolist()
    by_relation = np.zeros((6, 9, 9))
    for head, relation, tail in triples:
        by_relation[relation, head, tail] = by_relation[3 + relation, tail, head] = 1
    values, vectors = np.linalg.eigh(by_relation.sum(0))
    psi = np.abs(vectors[:, -1])
    leaving = by_relation @ psi / (values[-1] * psi)
    of_relations = -(psi**2 * leaving * np.log2(leaving + 1e-300)).sum()
    assert search_entropy(triples) == pytest.approx(9 * (np.log2(values[-1]) + of_relations))


@pytest.mark.parametrize("method", ["dense", "stt+deltanet"])
@torch.no_grad()
def test_options_after_a_cached_prompt_score_as_whole_texts_do(method, monkeypatch):
    monkeypatch.setattr("tarry.evaluation.choices.QUESTIONS_PER_BATCH", 25)
    model, task = tarry.build(method, tokenizer=byte_tokenizer(), layers=2).eval(), find_task(TASK)
    questions = task.questions("test")
    losses = option_losses(model, TaskRows(task, model.tokenizer), questions)
    for index in (0, 7, 39):
        for option, loss in zip(questions[index].options, losses[index], strict=True):
            ids, last = torch.tensor(list(f"{option.prompt}{option.answer}".encode())), len(option.answer)
            whole = F.cross_entropy(model(ids[None, :-1]).logits[0, -last:], ids[-last:], reduction="sum")
            assert loss.item() == pytest.approx(whole.item(), abs=1e-3)


def test_a_model_with_no_preference_scores_chance_among_answers_of_one_length():
    model = tarry.build(tokenizer=byte_tokenizer(), layers=1).eval()
    model.head.weight.data.zero_()
    questions = find_task(TASK).questions("test")
    lengths = np.array([[len(option.answer) for option in question.options] for question in questions])
    shortest = lengths == lengths.min(1, keepdims=True)
    score = tarry.evaluate(model, TASK)
    assert score.accuracy == pytest.approx((shortest[:, 0] / shortest.sum(1)).mean())
    assert score.graph["answer_loss"] == pytest.approx(lengths[:, 0].mean() * math.log(257))


@pytest.mark.slow
def test_the_sweep_names_the_smallest_sufficient_size(cli, tmp_path):
    settings = as_flags({"batch_size": 32, "validate_every": 40, "validation_tokens": 500, "device": "cpu"})
    command = ["sizes", "--data", TASK, "--out", tmp_path, "--size", "32x1", "--size", "2x1", "--steps", 120, *settings]
    result = json.loads(cli(*command, "--json")[1])
    small, large = result["sizes"]
    logged = [row["validation_loss"] for row in RunFolder(tmp_path / "32x1").metrics() if "validation_loss" in row]
    assert (result["smallest_sufficient"], len(logged), large["validation_loss"]) == ("32x1", 3, min(logged))
    assert large["parameters"] == 10 * 32**2 + 4 * 32
    assert large["accuracy"] > max(0.2, small["accuracy"])
    assert "the best validation loss is 2x1." in cli(*command, "--tolerance", 9)[1]
    assert f"{large['accuracy']:.1%} on 40 unseen triples" in cli("eval", tmp_path / "32x1", "--data", TASK)[1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("task:graph,entities=20", {}, "the rules alone need"),
        ("task:graph,entities=200,edges=4", {}, "atomic triples, not 5000"),
        ("task:graph,relations=3,rules=90", {}, "without a cycle"),
        ("task:graph,entities=200,edges=4,triples=10", {}, "unseen triples follow"),
        ("task:graph,levels=2", {}, "no effect on a graph"),
        (TASK, {"sizes": ["8x1", "big"]}, "not WIDTHxLAYERS"),
        (TASK, {"sizes": ["96x1"]}, "a multiple of that"),
        (TASK, {"sizes": ["8x2", "8x1"], "method": "sdt"}, "8x1: sdt cannot route"),
        (TASK, {"width": 8}, "width is set by the sizes"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(tmp_path, data, options, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.sweep_sizes(data, out=tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()
