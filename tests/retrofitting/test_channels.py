import json
import math

import pytest
import torch
from helpers import CrashError

import tarry
from tarry.cli.main import main
from tarry.model.core.layers import dense_weight
from tarry.model.core.losses import kl_divergences
from tarry.model.runner import Feed, RowOptions, Runner
from tarry.retrofitting import channels, sample_text
from tarry.retrofitting.comparison import Comparison

SHAPE = {"width": 64, "ffn_width": 128, "heads": 2, "kv_heads": 1, "layers": 2, "context": 64, "tied": True}
SETTINGS = {"exact_logits": 128, "device": "cpu"}
PROMPT = "The object is"


@pytest.fixture(scope="module")
def dense(tmp_path_factory, prose):
    folder = tmp_path_factory.mktemp("channels") / "dense"
    run = {"steps": 100, "tokenizer": "bpe", "vocab_size": 512, "validation_tokens": 64, "device": "cpu"}
    tarry.train("dense", data=prose, out=folder, **SHAPE | run)
    return folder


@pytest.fixture(scope="module")
def held_out():
    """`result` adds the rows on which it was scored."""
    return []


@pytest.fixture(scope="module")
def result(dense, prose, held_out):
    def recording(self, base, rows, real=Comparison.__init__, **options):
        held_out.append(rows)
        real(self, base, rows, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Comparison, "__init__", recording)
        return tarry.retrofit(dense, "channels", out=dense.parent / "channels", data=prose, **SETTINGS)


@pytest.fixture
def model(result):
    return tarry.load(result["folder"], device="cpu")


@pytest.fixture
def ids(model, prose):
    return torch.tensor(model.tokenizer.encode(prose.read_text("utf-8"))[:1024]).view(16, 64)


@torch.no_grad()
def divergence(model, ids, budget):
    return float(kl_divergences(model(ids, budget=budget).logits, model(ids, budget=1).logits).mean())


@torch.no_grad()
def test_budget_1_is_an_int8_model_with_better_scales(dense, model, ids, result):
    exact, int8 = (tarry.load(dense, weights=weights, device="cpu") for weights in ("float32", "int8"))
    x = exact(ids).hidden[:, 1:]
    searched, plain = (
        (x @ (dense_weight(m.head, x.dtype) - exact.head.weight).T).square().sum() for m in (model, int8)
    )
    assert searched < 0.9 * plain
    int8.load_state_dict({name: model.state_dict()[name] for name in int8.state_dict()})
    assert model(ids, budget=1).logits.equal(int8(ids).logits)
    assert (model.weights, model.head.weight is model.embedding.weight, model.budget_range) == ("int8", True, (0.3, 1))
    assert [row["budget_requested"] for row in result["budgets"]] == [None, 1, 0.6, 0.5, 0.4, 0.3]
    assert {row["path"] for row in result["budgets"]} == {"native"}


@torch.no_grad()
def test_the_default_budget_is_chosen_by_kl_divergence(dense, model, result, held_out):
    assert 0.3 <= model.default_budget == result["default_budget"] < 0.8
    assert result["asked"] == {"budget": None, "max_kl": 0.05, "max_loss": None}
    ids = held_out[0][:, :-1]
    measured = kl_divergences(model(ids).logits, tarry.load(dense, device="cpu")(ids).logits).mean().item()
    assert result["kl_divergence"] == pytest.approx(measured, rel=1e-3)
    assert measured < 0.05


@pytest.mark.parametrize("budget", [0.9, 0.5, 0.3])
@torch.no_grad()
def test_the_budget_is_the_share_of_bytes_that_a_token_needs(model, ids, budget):
    output, full = model(ids, budget=budget), model(ids, budget=1).cost
    assert output.cost.budget == pytest.approx(budget, abs=0.03)
    stored = [x.nbytes for name, x in model.state_dict().items() if name.startswith("blocks") and x.ndim == 2]
    assert full.weight_bytes == ids.numel() * (sum(stored) + model.head.weight.nbytes + model.head.scales.nbytes)
    # The head reads every scale and high half, four channels' low halves, and the rest of one panel.
    head = model.head.scales.nbytes + (512 * 64 + 512 * 4 + 128 * 60) // 2
    assert output.cost.weight_bytes == round(ids.numel() * (output.cost.budget * sum(stored) + head))
    assert sum(cost.weight_bytes for cost in output.row_costs) == output.cost.weight_bytes


@torch.no_grad()
def test_the_kernels_and_their_twin_agree_in_divergence(model, ids):
    native = model(ids, budget=0.5)
    with tarry.use_kernels(False):
        twin = model(ids, budget=0.5)
    assert (native.path, twin.path, native.cost.budget) == ("native", "pytorch", pytest.approx(twin.cost.budget, 1e-3))
    assert kl_divergences(native.logits, twin.logits).mean() < 0.1 * divergence(model, ids, 0.5)


def test_the_fitted_worth_beats_that_of_the_weights_alone(model, ids):
    fitted = divergence(model, ids, 0.4)
    model.after_step(1, 1)
    assert not model.is_calibrated
    tarry.calibrate(model, ids)
    assert fitted < 0.9 * divergence(model, ids, 0.4)


def with_norms(norms):
    torch.manual_seed(0)
    shape = SHAPE | {"tied": False, "vocab_size": 32, "norms": norms, "norm_eps": 1e-20}
    return tarry.build("channels", relative_inputs=True, **shape).eval()


@pytest.mark.parametrize("norms", ["post", "both"])
@torch.no_grad()
def test_a_token_whose_small_output_is_normalised_does_not_decide_the_worth(norms):
    model, rows = with_norms(norms).requires_grad_(False), torch.randint(1, 32, (8, 64))
    model.blocks[0].mixer_output_norm.weight.zero_()  # The first feed-forward network then reads the embedding.
    model.blocks[0].ffn.up.weight[:, 0] *= 1e-3
    model.embedding.weight[0, 1:] = 0  # So token 0 gives it almost no output.

    def fisher():
        squares = channels.mean_squares(model, rows, 0, lambda *_: None)
        return float(squares["blocks.0.ffn.output.output_gradient"].sum())

    ordinary = fisher()
    rows[0, 9] = 0
    assert fisher() == pytest.approx(ordinary, rel=0.2)


@torch.no_grad()
def test_the_gradient_at_a_sublayers_input_leaves_out_the_residual_stream():
    model = with_norms("post").requires_grad_(False)
    model.blocks[0].ffn_output_norm.weight.zero_()
    squares = channels.mean_squares(model, torch.randint(32, (2, 16)), 0, lambda *_: None)
    assert [bool(squares[f"blocks.{layer}.ffn.gate.input_gradient"].any()) for layer in (0, 1)] == [False, True]


@pytest.mark.parametrize("kernels", [True, False])
@torch.no_grad()
def test_where_a_norm_follows_a_sublayer_the_size_of_its_inputs_decides_nothing(model, ids, prose, tmp_path, kernels):
    torch.manual_seed(0)
    base = tarry.build(tokenizer=model.tokenizer, norms="post", norm_eps=1e-20, **SHAPE)
    base.save(tmp_path / "base")
    sizes = {"fit_tokens": 256, "calibration_tokens": 256, "validation_tokens": 64, "budget": 0.5}
    tarry.retrofit(tmp_path / "base", "channels", out=tmp_path / "run", data=prose, **SETTINGS | sizes)
    fitted = tarry.load(tmp_path / "run", device="cpu", weights="int8" if kernels else "float32")
    with tarry.use_kernels(kernels):
        before = fitted(ids)
        for up in (block.ffn.up for block in fitted.blocks):
            up.load_state_dict({name: x / 64 if x.is_floating_point() else x for name, x in up.state_dict().items()})
        after = fitted(ids)
    assert (after.path == "native", after.cost.budget) == (kernels, pytest.approx(before.cost.budget, abs=1e-3))
    assert before.cost.budget == pytest.approx(0.5, abs=0.05)


def test_inspect_shows_each_layers_share_and_a_first_token_that_reads_everything(model):
    shown = tarry.inspect(model, "The object is called with one argument", budget=0.5)
    first, *others = (token["compute"] for token in shown["tokens"])
    assert first == pytest.approx(1)
    assert max(others) < 0.7
    assert (first + sum(others)) / (1 + len(others)) == pytest.approx(shown["budget_realised"])
    assert list(shown["maps"]["compute"]["rows"]) == ["layer 0", "layer 1"]


@pytest.mark.parametrize("kernels", [True, False])
@torch.no_grad()
def test_repeats_of_the_first_token_are_attention_sinks_too(model, kernels):
    ids = torch.tensor([[7, 7, 7, 9, 7], [9, 7, 7, 7, 7]])
    cache = model.new_cache()
    with tarry.use_kernels(kernels):
        steps = [model(column[:, None], budget=0.4 if t else 1, cache=cache) for t, column in enumerate(ids.T)]
        whole, full = model(ids, budget=0.4), model(ids, budget=1)
    expected = [[True, True, True, False, False], [True, False, False, False, False]]
    assert [[step.row_costs[row].budget == 1 for step in steps] for row in range(2)] == expected
    assert ((whole.hidden - full.hidden).abs().amax(-1) < 1e-2).tolist() == expected
    assert (whole.path == "native", cache.is_recurrent) == (kernels, False)


def test_hold_keeps_each_token_nearer_to_the_budget(model, prose):
    text = prose.read_text("utf-8")[:100]
    free, held = (
        torch.tensor([token["compute"] for token in tarry.inspect(model, text, budget=0.5, hold=hold)["tokens"][1:]])
        for hold in (False, True)
    )
    assert (held - 0.5).abs().mean() < 0.9 * (free - 0.5).abs().mean()


@torch.no_grad()
def test_scores_include_the_preview(dense, model, prose):
    ids = torch.tensor([model.tokenizer.encode(prose.read_text("utf-8"))[:64]])
    output, base = model(ids[:, :-1], budget=0.5), tarry.load(dense, device="cpu")
    loss, without = (
        float(torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]))
        for logits in (output.logits, model.head(output.hidden))
    )
    scores = tarry.evaluate(model, prose, budget=0.5, max_tokens=64, against=base, samples=1)
    assert scores.loss == pytest.approx(loss, 1e-6) != without
    assert scores.uncertainty["cross_entropy"] == pytest.approx(loss, 1e-6)
    expected = kl_divergences(output.logits, base(ids[:, :-1]).logits).mean()
    assert scores.against["kl_divergence"] == pytest.approx(float(expected), 1e-4)


@pytest.mark.parametrize("budgets", [[0.5, 0.4], [0.5, 1]])
@torch.no_grad()
def test_a_runner_gives_the_logits_and_the_cost_of_a_call(model, ids, budgets):
    runner, cache = Runner(model), model.new_cache()
    model(ids[:2, :9], budget=1, cache=cache)
    twin, rows = cache.clone(), [RowOptions(budget) for budget in budgets]
    for token in ids[0, 9:14].tolist():
        expected = model(torch.full((2, 1), token), budget=budgets, cache=cache)
        ((logits, _),), call = runner.step([Feed(twin, rows, [token])])
        assert (logits[0] == expected.logits[:, 0].numpy()).all()
        assert call.cost == expected.cost


def test_generation_reports_the_budget_of_its_new_tokens(model, result, capsys):
    main(["generate", result["folder"], PROMPT * 4, "--budget", "0.4", "--max-new-tokens", "9", "--json"])
    assert json.loads(capsys.readouterr().out)["budget_realised"] == pytest.approx(0.4, abs=0.05)


def test_transformers_generates_the_same_text(model):
    from tarry.hf import TarryForCausalLM

    ids = torch.tensor([model.tokenizer.encode(PROMPT)])
    options = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = TarryForCausalLM.wrap(model, budget=0.3).generate(ids, **options)
    text = model.tokenizer.decode(generated.sequences[0, ids.shape[1] :].tolist())
    assert text == tarry.generate(model, PROMPT, budget=0.3, temperature=0, max_new_tokens=12)
    with torch.no_grad():
        assert generated.logits[0].equal(model(ids, budget=1).logits[:, -1])


def test_bench_times_it_against_int8(model, prose):
    dense, routed = tarry.bench(model, [0.5], contexts=[8], new_tokens=8, rounds=1, data=prose)["rows"]
    assert (dense["method"], routed["prefill"]["budget_realised"], routed["decode"]["path"]) == ("dense", 1, "native")
    assert routed["decode"]["budget_realised"] == pytest.approx(0.5, abs=0.05)


def test_a_matrix_that_is_far_worse_than_its_estimate_is_found_and_protected(model, ids, monkeypatch):
    monkeypatch.setattr(channels, "ROUNDING_DIVERGENCE", 0)

    def fragile():
        factors = channels.protection_factors(model, ids, lambda *_: None)
        return {name: float(factor) for name, factor in factors.items() if factor > 1}

    assert fragile() == {}
    group = model.depth.groups()["1.gate_up"]
    worth = group.worth.div_(1000).clone()
    assert fragile() in ({"1.gate_up": 256}, {"1.gate_up": 4096})
    assert group.worth.equal(worth)


def test_a_stopped_fit_resumes_to_the_same_model(dense, prose, model, tmp_path, monkeypatch):
    def crash(*arguments):
        raise CrashError

    for module, stage, finished in (
        (channels, "protection_factors", "mean_squares"),
        (Comparison, "at", "protection_factors"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, stage, crash)
            with pytest.raises(CrashError):
                tarry.retrofit(dense, "channels", out=tmp_path, data=prose, **SETTINGS)
        monkeypatch.setattr(channels, finished, crash)
    tarry.retrofit(dense, "channels", out=tmp_path, data=prose, **SETTINGS)
    torch.testing.assert_close(tarry.load(tmp_path, device="cpu").state_dict(), model.state_dict(), atol=0, rtol=0)
    tarry.retrofit(dense, "channels", out=tmp_path, data=prose, budget=0.3, **SETTINGS)
    assert tarry.load(tmp_path, device="cpu").default_budget == 0.3


@pytest.mark.parametrize("method", ["satformer", "deltanet", "hyper-connections"])
@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.slow
def test_other_pathways_and_mixers_and_a_base_in_int8_need_no_data(model, tmp_path, method, weights):
    tarry.build(method, tokenizer=model.tokenizer, **SHAPE).save(tmp_path / "float32")
    tarry.load(tmp_path / "float32", weights="int8", device="cpu").save(tmp_path / "int8")
    result = tarry.retrofit(
        tmp_path / weights, "channels", out=tmp_path / "run", sample_tokens=1024, budget=0.6, **SETTINGS
    )
    assert tarry.load(tmp_path / "run", device="cpu").config.method == f"channels+{method}"
    assert result["budgets"][2]["budget_realised"] == pytest.approx(0.6, abs=0.03)
    assert math.isfinite(result["budgets"][2]["loss"])


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("dense", {"steps": 5}, "steps has no effect on channels"),
        ("dense", {"budget": 0.2}, "reaches 0.3 to 1"),
        ("mod", {}, "already has the depth method mod"),
        ("moe", {}, "moe has experts"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_anything_is_written(model, tmp_path, method, settings, message):
    tarry.build(method, tokenizer=model.tokenizer, **SHAPE).save(tmp_path / "base")
    with pytest.raises(tarry.TarryError, match=message):
        tarry.retrofit(tmp_path / "base", "channels", out=tmp_path / "run", device="cpu", **settings)
    assert not (tmp_path / "run").exists()


def test_a_model_with_a_chat_template_writes_conversations_too(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_text, "MESSAGE_TOKENS", 4)
    template = b"Q: {{ messages[0].content }} A:"
    model.tokenizer = tarry.Tokenizer(dict(model.tokenizer.files) | {"chat_template.jinja": template})
    sample_text.generate_sample(tmp_path / "sample.jsonl", model, 256, 64, seed=0, progress=False)
    texts = [json.loads(line)["text"] for line in (tmp_path / "sample.jsonl").read_text().splitlines()]
    assert [text.startswith("Q: ") and " A:" in text for text in texts[:4]] == [False, True, False, True]
    assert texts[1].partition(" A:")[0] != texts[3].partition(" A:")[0]


@torch.no_grad()
def test_a_model_that_ends_an_empty_document_at_once_still_writes_text(model, tmp_path):
    end = model.tokenizer.end_id

    def favour_the_end(head, inputs, logits):
        return logits + 99 * (torch.arange(512) == end) * (inputs[0] - start).abs().amax(1, keepdim=True).lt(1e-2)

    model.default_budget, start = 1, model(torch.tensor([[end]]), budget=1).hidden[0]
    model.head.register_forward_hook(favour_the_end)
    assert tarry.generate(model, "") == ""
    sample_text.generate_sample(tmp_path / "sample.jsonl", model, 32, 8, seed=0, progress=False)
    assert all(json.loads(line)["text"] for line in (tmp_path / "sample.jsonl").read_text().splitlines())


@pytest.mark.parametrize("exact_logits", [0, 256])
@torch.no_grad()
def test_the_preview_can_change_at_loading_and_keeps_the_calibration(model, result, ids, exact_logits):
    changed = tarry.load(result["folder"], device="cpu", settings={"exact_logits": exact_logits})
    output, before = changed(ids), model(ids)
    assert output.hidden.equal(before.hidden)
    assert output.logits.equal(changed.head_at(None)(output.hidden))
    assert output.logits.equal(changed.head(output.hidden)) == (exact_logits == 0)
    assert output.cost.weight_bytes > before.cost.weight_bytes


def test_a_fitted_model_can_be_fitted_again_on_other_text(result, tmp_path):
    again = tarry.retrofit(result["folder"], "channels", out=tmp_path, sample_tokens=1024, budget=0.6, **SETTINGS)
    base, full, routed = (row["loss"] for row in again["budgets"][:3])
    assert base == full != routed
