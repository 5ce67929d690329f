import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tarry
from tarry.devices import choose_device
from tarry.model.core import losses as head_losses
from tarry.testing import Subject

IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


def test_importing_is_lazy_and_never_brings_transformers():
    code = (
        "import sys, tarry, tarry.cli.main; assert 'torch' not in sys.modules;"
        "[getattr(tarry, name) for name in tarry.__all__]; print({'transformers', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("size", "millions"), [("130m", 128.4), ("340m", 334.8), ("760m", 766.4), ("1.3B", 1298.8)])
def test_the_papers_shapes(size, millions):
    with torch.device("meta"):
        model = tarry.build("dense", size=size, vocab_size=32_000)
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


def test_a_seed_gives_every_method_one_backbone_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    dense, routed, other = (tarry.build(m, vocab_size=9, seed=s) for m, s in (("dense", 1), ("sdt", 1), ("dense", 2)))
    assert torch.get_rng_state().equal(state)
    assert all(routed.state_dict()[name].equal(weight) for name, weight in dense.state_dict().items())
    assert not other.head.weight.equal(dense.head.weight)


def test_last_logits_are_those_of_each_rows_last_real_token():
    subject, mask = Subject("sdt"), torch.tensor([[1, 1, 0], [0, 1, 1]])
    everything, last = subject.run(IDS, mask), subject.run(IDS, mask, logits="last")
    torch.testing.assert_close(last.logits[:, 0], everything.logits[[0, 1], [1, 2]])
    assert (last.cost.head_macs, everything.cost.head_macs) == (2 * 40 * 61, 4 * 40 * 61)
    assert subject.run(IDS, logits="none").logits is None


def test_padding_may_hold_any_id_and_fill_a_whole_batch():
    subject = Subject("stt")
    output = subject.run(torch.full((2, 3), -100), torch.zeros(2, 3))
    assert output.cost.tokens == 0
    assert not output.logits.any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input_ids": IDS.float()}, "int64"),
        ({"input_ids": IDS.tolist()}, "not list"),
        ({"input_ids": IDS[0]}, r"\[batch, time\]"),
        ({"input_ids": IDS[:, :0]}, "at least one token"),
        ({"input_ids": IDS + 3}, "token id 9 is outside"),
        ({"input_ids": IDS - 2}, "token id -1 is outside"),
        ({"attention_mask": torch.ones(2, 5)}, "new tokens only"),
        ({"logits": "first"}, "all, last or none"),
        ({"routing": "topk"}, "causal or teacher"),
        ({"routing": "teacher", "budget": 1}, "no budget or cache"),
    ],
)
def test_a_bad_call_is_refused(arguments, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.build("sdt", vocab_size=9)(**{"input_ids": IDS} | arguments)


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("sdt2", {}, "nearest is 'sdt'"),
        ("sdt+mod", {}, "both set the depth"),
        ("sdt", {"capcity": 0.5}, "nearest is 'capacity'"),
        ("dense", {"capacity": 0.5}, "no setting 'capacity' in model, dense"),
        ("stt-dynamic", {"capacity": 0.5}, "no setting 'capacity'"),
        ("sdt", {"capacity": 0}, "capacity cannot be 0"),
        ("sdt", {"capacity": float("nan")}, "capacity cannot be nan"),
        ("sdt", {"prediction_loss": 0}, "prediction_loss cannot be 0"),
        ("sdt", {"routed_layers": "all"}, "Decision layer"),
        ("sdt", {"routed_layers": [1, 2]}, "cannot route layer 2"),
        ("mod", {"routed_layers": [4]}, "some of 0 to 3"),
        ("mod", {"routed_layers": [-1]}, "a list such as"),
        ("mod", {"routed_layers": "odd"}, "alternate, all"),
        ("mod", {"layers": 1}, "cannot route layers"),
        ("sdt", {"beta_schedule": "learned", "beta_end": 5}, "beta_end has no effect"),
        ("sdt", {"decide_by": "gate", "causal_loss": 1}, "causal_loss has no effect"),
        ("dense", {"heads": 3}, "not a multiple of heads"),
        ("dense", {"kv_heads": 3}, "not a multiple of kv_heads"),
        ("dense", {"size": "huge"}, "choose from tiny"),
    ],
)
def test_a_bad_config_is_refused(method, settings, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.build(method, vocab_size=9, **settings)


def test_the_chunked_head_loss_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(head_losses, "LOGITS_AT_ONCE", 33)
    linear, hidden = torch.nn.Linear(5, 11, bias=False), torch.randn(10, 5, requires_grad=True)
    losses = (
        head_losses.cross_entropy(linear, hidden, torch.arange(10)),
        F.cross_entropy(linear(hidden), torch.arange(10)),
    )
    torch.testing.assert_close(*([x, *torch.autograd.grad(3 * x, [hidden, linear.weight])] for x in losses))


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "cpu"), (False, False, "cpu")])
def test_the_device_is_chosen_in_order(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch, "empty", lambda size, device: type("Probe", (), {"device": torch.device(device)}))
    assert choose_device().type == chosen


@pytest.mark.parametrize("method", ["dense", "mod", "sdt", "stt"])
def test_training_makes_no_tensor_on_the_wrong_device(method):
    """The meta device stands in for a GPU: it refuses to mix with the CPU, and has no values to wait for."""
    model = tarry.build(method, vocab_size=9).to("meta")
    output = model(IDS)
    (output.logits.sum() + output.auxiliary_loss).backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize("method", tarry.methods())
def test_a_model_in_bfloat16_stays_close(method):
    both_run = {"moe": {"experts": 2}, "moa": {"attention_experts": 2}, "sut": {"experts": 2, "attention_experts": 2}}
    both_run |= dict.fromkeys(("gated-moe", "adaptive-experts"), both_run["moe"])
    subject = Subject(method, **both_run.get(method, {}))  # Rounding then cannot change which experts a token gets.
    subject.model.bfloat16().float()
    expected = subject.model(subject.ids, budget=1).logits
    cache = subject.model.bfloat16().new_cache()
    with torch.no_grad():
        logits = torch.cat([subject.model(part, budget=1, cache=cache).logits for part in subject.ids.split(11, 1)], 1)
    worst_token = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    assert worst_token < (0.2 if method in ("muddformer", "hyper-connections", "deltanet") else 0.08)


class OutputBytes(TorchDispatchMode):
    """Counts the bytes of the new tensors that operations return. Attention counts as fused, as it is on a GPU."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.total += result.nbytes
        return result


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("method", ["dense", "satformer"])
@torch.no_grad()
def test_a_decoding_step_in_pytorch_neither_waits_for_the_device_nor_copies_the_cache(method, rows):
    def step_bytes(device, context):
        model = tarry.build(method, vocab_size=9, windows=[0, 0, 50, 50]).eval().to(device)
        cache, ids = model.new_cache(), torch.zeros(rows, context, dtype=torch.long)
        model(ids, cache=cache)
        model(ids[:, :1], cache=cache)  # This step may grow the cache.
        with OutputBytes() as counter:
            model(ids[:, :1], cache=cache)
        return counter.total

    assert step_bytes("meta", 100) > 0  # Reading a value from the meta device would raise.
    assert step_bytes("cpu", 100) == step_bytes("cpu", 400)


def test_a_gpu_takes_the_loss_of_many_tokens_at_once():
    assert next(head_losses.chunks(4096, 151_936, torch.device("cuda"))).stop > 800
