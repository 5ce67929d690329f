"""Every plain module trains, resumes, saves, scores and, where that makes sense, generates."""

import json
import math
import shutil
import subprocess
from functools import cache

import pytest
import torch
from helpers import as_flags, crash_at_step, torchrun

import tarry
from tarry import TarryError
from tarry.checkpoint.model import untrained
from tarry.checkpoint.networks import NETWORKS
from tarry.data.tasks import find_task
from tarry.data.tokenizing import byte_tokenizer
from tarry.model.core.cost import Cost
from tarry.model.plain.network import Inputs
from tarry.model.registry import PLAIN
from tarry.training.parallel import Parallelism

RUN = {"width": 16, "steps": 6, "batch_size": 8, "validation_tokens": 128, "checkpoint_every": 2, "device": "cpu"}
LEFT_TO_RIGHT = ["lstm", "on-lstm", "som", "som with trees", "avo", "trufl"]
LISTOPS = "task:listops,levels=1,examples=8"


def options(method, treebank):
    if method == "ordered-memory":
        return RUN | {"data": LISTOPS, "slots": 4}
    return RUN | {"data": treebank / "trees.mrg", "context": 16}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, treebank):
    def run(method):
        folder = tmp_path_factory.mktemp(method)
        tarry.train(method, out=folder, **options(method, treebank))
        return folder

    return cache(run)


def left_to_right(name):
    """Token 3 ends a sentence."""
    config = tarry.build(name.split()[0], vocab_size=20, width=16).config
    return untrained(config.changed({}, Inputs(sentence_end_id=3, has_trees="trees" in name)), None, 0).eval()


def test_the_command_lists_every_method_and_python_lists_the_decoders(cli):
    listed = {method["name"]: method for method in json.loads(cli("methods", "--json")[1])}
    assert set(listed) - set(tarry.methods()) == set(NETWORKS) == set(PLAIN)
    assert all(listed[name]["source"] and all(x["help"] for x in listed[name]["settings"]) for name in PLAIN)


@pytest.mark.parametrize("name", LEFT_TO_RIGHT)
@torch.no_grad()
def test_logits_depend_only_on_earlier_real_tokens_however_they_are_fed(name):
    model, ids = left_to_right(name), torch.randint(20, (3, 12), generator=torch.Generator().manual_seed(0))
    logits = model(ids).logits
    changed = model(torch.cat([ids[:, :7], (ids[:, 7:] + 1) % 20], 1)).logits
    torch.testing.assert_close(changed[:, :7], logits[:, :7])
    assert not torch.allclose(changed[:, 7:], logits[:, 7:])

    cache = model.new_cache()
    pieces = [model(piece, cache=cache).logits for piece in ids.split([5, 1, 1, 1, 4], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), logits, atol=1e-4, rtol=1e-4)

    mask = torch.tensor([[1] * 12 + [0] * 3, [0] * 3 + [1] * 12, [1, 0, 1, 1, 0, 0, *[1] * 9]]).bool()
    mask[0, 8:] = False
    padded = torch.full((3, 15), -1).masked_scatter(mask, torch.cat([ids[0, :8], ids[1], ids[2]]))
    expected = torch.cat([logits[0, :8], logits[1], logits[2]])
    torch.testing.assert_close(model(padded, mask).logits[mask], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("logits", ["all", "last", "none"])
@torch.no_grad()
def test_each_row_costs_what_it_does_alone(logits):
    model, ids, lengths = left_to_right("lstm"), torch.randint(20, (3, 5)), [5, 0, 3]
    output = model(ids, torch.arange(5) < torch.tensor(lengths)[:, None], logits=logits)
    assert output.row_costs[::2] == [model(ids[:1, :length], logits=logits).cost for length in lengths[::2]]
    assert sum(output.row_costs, Cost()) == output.cost


@pytest.mark.parametrize("method", ["udgn", "ordered-memory"])
@torch.no_grad()
def test_an_encoder_ignores_padding(method):
    model, ids = tarry.build(method, vocab_size=20, width=16).eval(), torch.randint(20, (2, 9))
    mask = torch.arange(9) >= torch.tensor([[0], [4]])
    torch.testing.assert_close(model(ids, mask).logits[1:, 4:], model(ids[1:, 4:]).logits)


@pytest.mark.parametrize("method", PLAIN)
def test_a_resumed_run_is_identical_and_reloads(method, runs, treebank, tmp_path, monkeypatch):
    crash_at_step(monkeypatch, 4, method, out=tmp_path / "run", **options(method, treebank))
    assert tarry.load(tmp_path / "run").config.method == method
    result = tarry.train(method, out=tmp_path / "run", **options(method, treebank))
    assert (tmp_path / "run/model.safetensors").read_bytes() == (runs(method) / "model.safetensors").read_bytes()
    assert result["validation"]["loss_kind"] == {"udgn": "masked", "avo": "bound", "trufl": "bound"}.get(
        method, "causal"
    )

    model, data = tarry.load(runs(method), device="cpu"), options(method, treebank)["data"]
    model.save(tmp_path / "copy")
    limit = {} if method == "ordered-memory" else {"max_tokens": 64}
    scores = [
        tarry.evaluate(each, data, **limit) for each in (model.train(), tarry.load(tmp_path / "copy", device="cpu"))
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("method", ["lstm", "on-lstm", "som", "avo", "trufl"])
def test_generation_carries_the_state_and_a_prompt_continues_as_it_does_alone(method, runs):
    model, sampling = tarry.load(runs(method), device="cpu"), {"max_new_tokens": 30, "temperature": 1, "stop": "ca"}
    prompts = ["The old dog", "rain", "The big owl sees"]
    generation = tarry.stream(model, prompts, **sampling)
    list(generation)
    assert generation.texts == [tarry.generate(model, prompt, **sampling) for prompt in prompts]
    assert generation.cost.budget == 1
    greedy = tarry.stream(model, "The", max_new_tokens=20, temperature=0)
    list(greedy)
    prompt, new = model.tokenizer.encode("The"), greedy.token_ids[0]
    assert model(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :].argmax(1).tolist() == new


@pytest.mark.parametrize("task", [LISTOPS, "task:published-logic,pairs=20000,examples=8"])
@pytest.mark.parametrize("method", ["lstm", "on-lstm", "ordered-memory", "som"])
def test_it_trains_on_each_task_that_has_trees(method, task, tmp_path):
    tarry.train(method, data=task, out=tmp_path, **RUN | {"steps": 1})
    result = tarry.evaluate(tarry.load(tmp_path, device="cpu"), task)
    assert result.tokens == sum(len(find_task(task).held_out(level, "test", 8)) for level in find_task(task).levels)
    assert math.isfinite(result.loss)
    assert (result.f1 is None) == (method == "lstm")


def test_an_lstm_classifier_counts_the_multiply_adds_of_its_layers():
    config = tarry.build("lstm", vocab_size=20, width=8, layers=1).config
    classifier = untrained(config.changed({"hidden_width": 16}, Inputs(task="listops")), None, 0)
    assert classifier.network.macs_per_token() == 4 * 16 * (8 + 16)


def test_an_lstm_starts_at_the_frequencies_of_its_tokens(tmp_path):
    (tmp_path / "text.txt").write_text("aaab" * 1000)
    settings = RUN | {"steps": 1, "learning_rate": 1e-6, "tokenizer": "bytes"}
    tarry.train("lstm", data=tmp_path / "text.txt", out=tmp_path / "run", **settings)
    model = tarry.load(tmp_path / "run", device="cpu")
    ids = model.tokenizer.encode("ab")
    assert model(torch.tensor([ids])).logits[0, -1].softmax(0)[ids].tolist() == pytest.approx([0.75, 0.25], abs=0.02)


def test_som_learns_the_trees_of_a_treebank(treebank, tmp_path):
    tarry.train("som", out=tmp_path, **options("som", treebank) | {"steps": 60, "slots": 4, "checkpoint_every": 60})
    result = tarry.evaluate(tarry.load(tmp_path), treebank / "trees.mrg", max_tokens=300)
    assert result.f1 > 80 > result.parsing["baselines"]["right"]["f1"]


def test_fine_tuning_starts_from_the_weights_and_keeps_the_method(runs, treebank, tmp_path):
    shared = {"start_from": runs("on-lstm"), "data": treebank / "trees.conllu", "steps": 1, "validation_tokens": 64}
    tarry.train(out=tmp_path / "tuned", input_dropout=0.0, learning_rate=1e-4, **shared)
    base, tuned = (tarry.load(folder, device="cpu") for folder in (runs("on-lstm"), tmp_path / "tuned"))
    assert 0 < (tuned.head.weight - base.head.weight).abs().max() < 1e-3
    assert tuned.config.settings.input_dropout == 0
    for settings, message in (({"method": "lstm"}, "cannot become lstm"), ({"width": 8}, "change the shapes")):
        with pytest.raises(TarryError, match=message):
            tarry.train(out=tmp_path / "other", **shared | settings)


def test_a_trained_memory_can_go_on_with_more_slots(runs, tmp_path):
    shared = {"data": LISTOPS, "steps": 1, "validation_tokens": 64, "learning_rate": 1e-4}
    tarry.train(start_from=runs("ordered-memory"), out=tmp_path, slots=7, **shared)
    base, tuned = (tarry.load(folder, device="cpu") for folder in (runs("ordered-memory"), tmp_path))
    assert (base.config.settings.slots, tuned.config.settings.slots) == (4, 7)
    torch.testing.assert_close(tuned.state_dict(), base.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("on-lstm", ["generate", "The", "--budget", 0.5], "has no budget"),
        ("on-lstm", ["eval", "--data", "TEXT", "--budget", 0.5], "has no budget"),
        ("on-lstm", ["eval", "--data", "TEXT", "--teacher"], "no routing"),
        ("on-lstm", ["eval", "--data", "TEXT", "--samples", 2], "samples needs the layers of a Transformer"),
        ("on-lstm", ["eval", "--data", "TEXT", "--gates"], "needs the layers of a Transformer"),
        ("on-lstm", ["eval", "--data", "TEXT", "--against", "MODEL"], "needs the layers of a Transformer"),
        ("on-lstm", ["eval", "--data", "TEXT", "--set", "width=8"], "do not fit a change of width"),
        ("on-lstm", ["generate", "The", "--weights", "int8"], "only on its own float32"),
        ("on-lstm", ["bench"], "bench needs"),
        ("on-lstm", ["inspect", "The"], "inspect needs"),
        ("on-lstm", ["diagnose", "--data", "TEXT"], "diagnose needs"),
        ("on-lstm", ["export", "--out", "OUT"], "export needs"),
        ("on-lstm", ["retrofit", "--out", "OUT"], "a retrofit needs"),
        ("on-lstm", ["parse", "..."], "no word to parse"),
        ("on-lstm", ["parse", "cat " * 513], "limit is 512"),
        ("on-lstm", ["parse", "a cat", "--readout", "tree"], "choose from layer-2"),
        ("on-lstm", ["parse", "a cat", "--out", "OUT"], "end its name with one of .svg"),
        ("lstm", ["parse", "a cat"], "induces no trees"),
        ("udgn", ["generate", "The"], "it is a masked model"),
        ("udgn", ["eval", "--data", LISTOPS], "give text"),
        ("trufl", ["eval", "--data", "task:addition"], "give text"),
        ("ordered-memory", ["generate", ">29]="], "trained to classify"),
        ("ordered-memory", ["eval", "--data", "TEXT"], "cannot score text"),
        ("ordered-memory", ["eval", "--data", "task:logic"], "classifies task:listops"),
        ("ordered-memory", ["parse", "[MAX 2 x ]"], "has no token 'x'"),
    ],
)
def test_what_makes_no_sense_for_a_model_is_refused(method, arguments, message, runs, corpus, cli, tmp_path):
    places = {"TEXT": corpus, "OUT": tmp_path / "out", "MODEL": runs(method)}
    status, _, error = cli(arguments[0], runs(method), *(places.get(x, x) for x in arguments[1:]))
    assert (status, message in error) == (2, True), error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("ordered-memory", {"data": "TEXT"}, "predicts no text"),
        ("ordered-memory", {"data": "task:addition"}, "inputs that have trees"),
        ("avo", {"data": LISTOPS}, "give text"),
        ("on-lstm+sdt", {}, "not a part of the decoder"),
        ("onlstm", {}, "the nearest is 'on-lstm'"),
        ("som", {"size": "small"}, "has no size 'small'"),
        ("som", {"precision": "bfloat16"}, "is for decoders"),
        ("som", {"data": ["TEXT", "TREES"]}, "only bracketed treebanks, or none"),
        ("lstm", {"data": "task:graph"}, "scored by a decoder"),
    ],
)
def test_a_run_that_makes_no_sense_is_refused_before_it_writes(method, settings, message, corpus, treebank, tmp_path):
    data = settings.get("data", "TEXT")
    places = {"TEXT": corpus, "TREES": treebank / "trees.mrg"}
    data = [places.get(x, x) for x in ([data] if isinstance(data, str) else data)]
    with pytest.raises(TarryError, match=message):
        tarry.train(method, out=tmp_path / "run", **settings | {"data": data})
    assert not (tmp_path / "run").exists()


def test_transformers_refuses_a_plain_module(runs):
    import transformers

    import tarry.hf  # noqa: F401

    with pytest.raises(TarryError, match="decoder"):
        transformers.AutoModelForCausalLM.from_pretrained(runs("lstm"))


@pytest.mark.parametrize(("method", "words"), [("trufl", "upper bounds"), ("avo", "upper bounds"), ("udgn", "masked")])
def test_a_loss_that_is_no_likelihood_is_labelled(method, words, runs, corpus, cli):
    assert words in cli("eval", runs(method), "--data", corpus, "--max-tokens", 64)[1].splitlines()[0]


def test_a_damaged_config_is_named(runs, tmp_path):
    shutil.copytree(runs("som"), tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    for inputs in ({"has_trees": "perhaps"}, 3):
        (tmp_path / "model/config.json").write_text(json.dumps(config | {"inputs": inputs}))
        with pytest.raises(TarryError, match=r"config\.json"):
            tarry.load(tmp_path / "model")


def test_a_dry_run_counts_the_parameters_of_the_papers_on_lstm():
    assert tarry.dry_run("on-lstm", size="paper")["parameters"] == pytest.approx(25e6, rel=0.02)
    assert all(tarry.dry_run(method)["memory"]["activations"] > 0 for method in PLAIN)


def test_a_built_model_takes_text_with_any_tokenizer():
    model = tarry.build("on-lstm", width=8, tokenizer=byte_tokenizer())
    assert tarry.parse(model, "Zoë sees rain.")[0]["words"] == ["Zoë", "sees", "rain", "."]


COMPARISON = {"steps": 4, "seeds": 1, "width": 32, "context": 16, "validation_tokens": 64, "device": "cpu"}


def test_a_comparison_gives_all_the_same_tokens_and_matches_sizes(treebank, tmp_path):
    data = treebank / "trees.mrg"
    rows = tarry.compare("on-lstm,som,dense", data=data, out=tmp_path, match="parameters", **COMPARISON)["entrants"]
    assert len({row["training_tokens"] for row in rows}) == 1
    assert [row["verdict"] for row in rows] == [None, "noise unknown", "noise unknown"]
    assert [row["parameters"] for row in rows] == pytest.approx([rows[0]["parameters"]] * 3, rel=0.03)


def test_classifiers_are_compared_without_a_decoding_time(cli, tmp_path):
    flags = ["--methods", "ordered-memory,lstm", "--data", LISTOPS, "--out", tmp_path]
    settings = {name: value for name, value in COMPARISON.items() if name != "context"}
    status, output, _ = cli("compare", *flags, *as_flags(settings))
    assert (status, "accuracy" in output, "decode" in output, "Failed" in output) == (0, True, False, False)
    assert "decoding" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        ("lstm,udgn", {}, "udgn has a masked loss"),
        ("trufl,dense", {}, "trufl has only a bound"),
        ("lstm", {"sweep": {"tokenizer": ["words", "bytes"]}}, "not comparable between tokenizers"),
    ],
)
def test_losses_of_different_kinds_are_not_ranked(methods, settings, message, corpus, tmp_path):
    with pytest.raises(TarryError, match=message):
        tarry.compare(methods, data=corpus, out=tmp_path, **COMPARISON | settings)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "parallel"), [("ordered-memory", "ddp"), ("avo", "fsdp"), ("udgn", "ddp")])
def test_two_processes_train_it(method, parallel, treebank, tmp_path, monkeypatch):
    def from_the_same_generator(*arguments, real=Parallelism.forward_backward, **named):
        with torch.random.fork_rng(devices=[]):
            real(*arguments, **named)

    settings = options(method, treebank)
    flags = ["--method", method, "--out", tmp_path / "together", "--data", settings["data"]]
    flags += as_flags({name: value for name, value in settings.items() if name != "data"} | {"parallel": parallel})
    finished = subprocess.run(**torchrun(2, "-m", "tarry", "train", *flags), capture_output=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    # Each process draws its noise from the step's seed, so here each half of a batch does.
    monkeypatch.setattr(Parallelism, "forward_backward", from_the_same_generator)
    tarry.train(method, out=tmp_path / "alone", accumulation=2, **settings)
    weights = (tarry.load(tmp_path / name, device="cpu").state_dict() for name in ("together", "alone"))
    torch.testing.assert_close(*weights)


def test_a_mask_removes_the_rows_that_it_marks():
    model = tarry.build("lstm", vocab_size=20)
    cache = model.new_cache()
    model(torch.ones(3, 3, dtype=torch.long), torch.ones(3, 3).tril(), cache=cache)
    removed = cache.remove_rows([False, False, True])
    assert (cache.state[0].tolist(), removed.state[0].tolist()) == ([1, 2], [3])


@pytest.mark.parametrize("method", ["lstm", "dense"])
def test_a_mask_that_is_no_tensor_is_refused(method):
    with pytest.raises(tarry.TarryError, match="attention_mask must be a tensor, not list"):
        tarry.build(method, vocab_size=20)(torch.ones(1, 2, dtype=torch.long), [[1, 0]])
