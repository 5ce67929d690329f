import json

import pytest
import torch

import tarry
from tarry.evaluation import timing
from tarry.model.runner import Runner
from tarry.testing import Subject

QUICK = {"contexts": [12], "new_tokens": 10, "rounds": 2}


def test_the_command_reports_each_budget_batch_and_context_beside_the_dense_model(cli, run, corpus):
    flags = ["--budget", 0.8, "--batch-size", 1, "--batch-size", 3, "--context", 8, "--context", 40, "--new-tokens", 9]
    flags += ["--rounds", 2, "--data", corpus, "--weights", "int8", "--device", "cpu"]
    status, out, _ = cli("bench", run, *flags, "--json")
    result = json.loads(out)
    rows = {(row["method"], row["batch_size"], row["context"]): row for row in result["rows"]}
    assert (status, result["weights"], len(result["rows"]), len(rows)) == (0, "int8", 8, 8)
    dense, routed = rows["dense", 3, 40], rows["sdt", 3, 40]
    assert routed["cache_bytes"] < dense["cache_bytes"] < dense["peak_bytes"]
    for phase in ("prefill", "decode"):
        assert routed[phase]["budget_realised"] == pytest.approx(0.8, abs=0.1)
        assert routed[phase]["flops_per_token"] < dense[phase]["flops_per_token"]
        assert routed[phase]["path"] == "native"
    status, out, _ = cli("bench", run, *flags)
    assert (status, out.count("dense"), out.count("native")) == (0, 8, 16)


def test_every_figure_follows_from_the_clock_and_the_counts(monkeypatch):
    """On a clock that each call advances by its FLOPs, all that is saved shows."""
    model, now = tarry.build("mod", vocab_size=256).eval(), [0.0]
    tarry.calibrate(model, torch.randint(256, (4, 64), generator=torch.Generator().manual_seed(0)))

    def charged(*arguments, step=Runner.step, **options):
        logits, call = step(*arguments, **options)
        now[0] += call.cost.flops / 1e9
        return logits, call

    monkeypatch.setattr(Runner, "step", charged)
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    result = tarry.bench(model, [0.7], batch_sizes=[2], **QUICK)
    dense, routed = result["rows"]
    for phase in ("prefill", "decode"):
        assert list(routed[phase]["time_saved_per_flop_saved"].values()) == pytest.approx([1, 1, 1])
        assert dense[phase]["tokens_per_second"]["median"] == pytest.approx(1e9 / dense[phase]["flops_per_token"])
        assert routed[phase]["speed_up"]["low"] > 1 == dense[phase]["speed_up"]["high"]
    matrices = sum(w.nbytes for w in model.blocks.parameters() if w.ndim == 2) + model.head.weight.nbytes
    keys_and_values = 2 * 17.5 * 4 * 2 * 64 * 4  # rows, mean length, layers, both, channels, bytes
    steps_per_second = dense["decode"]["tokens_per_second"]["median"] / 2
    read = dense["decode"]["bandwidth_share"] * result["bandwidth"] / steps_per_second
    assert read == pytest.approx(matrices + keys_and_values)


def test_contenders_take_turns_on_the_same_text():
    calls = []

    class Engine:
        def prefill(self, ids):
            calls.append((self, ids.tolist()))

        decode = prefill

    a, b = Engine(), Engine()
    timing.time_in_turns([a, b], torch.arange(19).view(1, 1, 19), context=3)
    assert [engine for engine, _ in calls] == [a, b, b, a, a, b]
    for engine in (a, b):
        assert [token for caller, (ids,) in calls if caller is engine for token in ids] == list(range(19))


def test_all_rows_can_be_put_on_one_path(trained):
    rows = tarry.bench(trained, path="pytorch", **QUICK)["rows"]
    assert [row["budget_requested"] for row in rows] == [1, trained.default_budget, 0.8, 0.6]
    assert {row[phase]["path"] for row in rows for phase in ("prefill", "decode")} == {"pytorch"}
    trained.depth.register_forward_hook(lambda *_: None)
    with pytest.raises(tarry.TarryError, match="sdt does not run natively"):
        tarry.bench(trained, path="native", **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgets": 0.1}, "out of reach"),
        ({"batch_sizes": [2, 0]}, "batch_size cannot be 2, 0"),
        ({"contexts": [65]}, "takes 1 to 64"),
        ({"new_tokens": 0}, "new_tokens cannot be 0"),
        ({"path": "fast"}, "choose auto"),
    ],
)
def test_mistakes_are_named(trained, options, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.bench(trained, **options)


def test_too_little_text_is_refused(trained, tmp_path):
    (tmp_path / "short.txt").write_text("The cat")
    with pytest.raises(tarry.TarryError, match="has 7 tokens, and one row needs 22"):
        tarry.bench(trained, data=tmp_path / "short.txt", **QUICK)


@pytest.mark.parametrize("method", ["adaptive-cotformer", "sut"])
def test_a_loop_is_measured_against_its_own_full_depth(method, tmp_path):
    Subject(method).model.save(tmp_path)
    rows = tarry.bench(tarry.load(tmp_path, weights="int8", device="cpu"), [0.8], path="native", **QUICK)["rows"]
    assert [(row["method"], row["budget_requested"]) for row in rows] == [("dense", 1), (method, 1), (method, 0.8)]
    assert rows[1]["decode"]["speed_up"]["median"] == 1


def test_a_model_with_no_budget_is_compared_with_the_dense_one_and_not_with_itself():
    result = tarry.bench(tarry.build("satformer", vocab_size=9).eval(), contexts=[4], new_tokens=2, rounds=1)
    dense, routed = (row["decode"] for row in result["rows"])
    ratio = routed["tokens_per_second"]["median"] / dense["tokens_per_second"]["median"]
    assert routed["speed_up"]["median"] == pytest.approx(ratio)


def test_batch_sizes_may_be_an_array(run):
    result = tarry.bench(tarry.load(run), [1], batch_sizes=torch.tensor([1, 2]), contexts=[4], new_tokens=2, rounds=1)
    assert {row["batch_size"] for row in result["rows"]} == {1, 2}
