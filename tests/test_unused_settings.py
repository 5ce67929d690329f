"""Each command refuses a setting that would have no effect, and what was stored with one still opens and resumes."""

import pytest
import torch
from helpers import SMALL_RUN, contents, crash_at_step

import tarry
from tarry.checkpoint.model import untrained
from tarry.data.tokenizing import byte_tokenizer
from tarry.spec.lookup import new_config

SHORT_RUN = {name: SMALL_RUN[name] for name in ("width", "steps", "device")} | {"validation_tokens": 256}
RUN = SHORT_RUN | {"context": 16, "layers": 2}
COMPARISON = RUN | {"seeds": 1, "steps": 2}


def refused(name):
    return pytest.raises(tarry.TarryError, match=f"{name} has no effect")


def saved(folder, method, **settings):
    """It may hold what `build` would refuse, as a model of an earlier release may."""
    tokenizer = byte_tokenizer()
    model = untrained(new_config(method, "tiny", tokenizer, {"width": 16, "layers": 2} | settings), tokenizer, 0)
    model.save(folder)
    return model.eval()


def test_a_model_refuses_only_what_the_user_gives(tmp_path):
    with refused("rope_theta"):
        tarry.build("deltanet", vocab_size=9, rope_theta=500)
    model, ids = saved(tmp_path, "deltanet", rope_theta=500), torch.arange(8)[None]
    for settings in ({}, {"context": 99}, {"rope_theta": 500}):
        loaded = tarry.load(tmp_path, device="cpu", settings=settings)
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    assert tarry.convert(loaded, "mod+deltanet").config.shape.rope_theta == 500
    with refused("rope_theta"):
        tarry.load(tmp_path, settings={"rope_theta": 600})
    with refused("router_factor"):
        tarry.convert(loaded, "mod+deltanet", decide_by="score", router_factor=0.5)


def test_an_inherited_setting_may_be_switched_off():
    model = tarry.build("sdt", vocab_size=9, causal_loss=0.5)
    assert tarry.convert(model, "sdt", decide_by="gate").depth.routes["1"].causal_router is None


def test_an_initial_value_cannot_change_saved_tensors(tmp_path):
    saved(tmp_path, "resformer", value_weights="fixed")
    with refused("first_weight"):
        tarry.load(tmp_path, settings={"first_weight": 0.3})


@pytest.mark.parametrize(
    ("method", "data", "settings", "name"),
    [
        ("eve", None, {"stochastic": False, "initial_sigma": 0.1}, "initial_sigma"),
        ("eve", None, {"thermostat": False}, "thermostat"),
        ("stt", None, {"beta_end": 5}, "beta_end"),
        ("dense", None, {"final_rate": 1, "schedule": "cosine"}, "schedule"),
        ("dense", None, {"scored_turns": "all"}, "scored_turns"),
        ("dense", None, {"text_field": "body"}, "text_field"),
        ("dense", None, {"read_trees": True}, "read_trees"),
        ("dense", (), {"encoding": "cp1250"}, "encoding"),
        ("som", None, {"oracle": "static"}, "oracle"),
        ("lstm", None, {"layers": 1, "hidden_width": 8}, "hidden_width"),
        ("lstm", "task:listops", {"temporal_weight": 0.5}, "temporal_weight"),
    ],
)
def test_a_run_is_refused_before_anything_is_written(method, data, settings, name, corpus, tmp_path):
    with refused(name):
        tarry.train(method, data=corpus if data is None else data, out=tmp_path / "run", **SHORT_RUN | settings)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_refuses_what_it_can_without_data():
    with refused("beta_end"):
        tarry.dry_run("stt", steps=101, beta_end=5)
    assert tarry.dry_run("stt", steps=102, beta_end=5)["steps"] == 102
    assert tarry.dry_run("lstm", on_task=True, layers=1, hidden_width=8)["method"] == "lstm"


def test_a_run_that_began_with_such_a_setting_resumes(corpus, tmp_path, monkeypatch, caplog):
    run = RUN | {"data": corpus, "out": tmp_path, "checkpoint_every": 4, "decide_by": "score", "router_factor": 0.5}
    crash_at_step(monkeypatch, 6, "mod", allow_unused=True, **run)
    assert tarry.train("mod", **run)["steps"] == RUN["steps"]
    assert "at step 4" in caplog.text


def test_a_retrofit_refuses_its_methods_settings(corpus, tmp_path):
    saved(tmp_path / "base", "dense")
    with refused("causal_loss"):
        tarry.retrofit(tmp_path / "base", "sdt", data=corpus, out=tmp_path / "run", decide_by="gate", causal_loss=1)


def candidates(corpus, out, methods, **settings):
    estimate = tarry.compare(methods, data=corpus, out=out, estimate_only=True, **COMPARISON | settings)
    return [row["entrant"] for row in estimate["entrants"]]


def test_a_sweep_makes_no_two_candidates_that_are_the_same(corpus, tmp_path):
    assert candidates(corpus, tmp_path, ["dense", "deltanet"], sweep={"rope_theta": [100, 500]}) == [
        "dense, rope_theta=100",
        "dense, rope_theta=500",
        "deltanet",
    ]


@pytest.mark.parametrize(
    ("methods", "settings", "name"),
    [
        (["path", "deltanet"], {"rope_theta": 500}, "rope_theta"),
        (["dense", "eve"], {"sweep": {"thermostat": [True, False]}}, "thermostat"),
        (["dense"], {"entrants": {"deltanet": {"rope_theta": 500}}}, "deltanet: rope_theta"),
        (["dense"], {"match": "parameters"}, "match"),
        (["dense"], {"test_tokens": 99}, "test_tokens"),
    ],
)
def test_a_comparison_refuses_what_no_candidate_uses(methods, settings, name, corpus, tmp_path):
    with refused(name):
        candidates(corpus, tmp_path / "out", methods, **settings)
    assert not (tmp_path / "out").exists()


def test_a_comparison_shares_a_setting_that_some_candidate_uses_and_keeps_its_runs(corpus, tmp_path):
    settings = COMPARISON | {"data": corpus, "out": tmp_path, "router_learning_rate": 0.003}
    report = tarry.compare(["mod", "random"], **settings)
    assert [run["entrant"] for run in report["runs"]] == ["mod", "random"]
    stored = contents(tmp_path / report["runs"][1]["folder"])
    assert tarry.compare(["random"], **settings)["runs"] == report["runs"][1:]
    assert contents(tmp_path / report["runs"][1]["folder"]) == stored


def test_a_sweep_of_sizes_refuses_what_no_size_uses(corpus, tmp_path):
    settings = {"method": "satformer", "gate_bias": True, "steps": 2, "context": 16, "validation_tokens": 256}
    with refused("gate_bias"):
        tarry.sweep_sizes(corpus, out=tmp_path, sizes=["8x1"], **settings)
    assert len(tarry.sweep_sizes(corpus, out=tmp_path, sizes=["8x1", "8x2"], **settings)["sizes"]) == 2


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval --data DATA --hold", "hold"),
        ("eval --data DATA --teacher", "teacher routing"),
        ("eval --data DATA --too-long cut", "too_long"),
        ("eval --data DATA --chat-template plain", "chat_template"),
        ("eval --data DATA --set balance_loss=1", "balance_loss"),
        ("bench --text-field body", "text_field"),
        ("inspect text --chat-template plain", "--chat-template"),
        ("inspect text --json --show loss", "--show"),
    ],
)
def test_a_command_that_scores_refuses_an_idle_option(command, name, cli, corpus, tmp_path):
    saved(tmp_path, "moe")
    verb, *flags = (corpus if word == "DATA" else word for word in command.split())
    status, _, error = cli(verb, tmp_path, *flags)
    assert status == 2
    assert f"{name} has no effect" in error
