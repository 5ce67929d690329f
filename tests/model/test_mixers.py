"""The blockwise and step forms against plain loops, in float64, and what each mixer is meant to do."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tarry
from tarry.model.core.attention import write_kv
from tarry.model.core.cache import Cache
from tarry.model.core.tokens import Layout
from tarry.model.mixers import deltanet, path, stick_breaking
from tarry.testing import loops

KEY = ((0, 0), "test")
MIXERS = ["stick-breaking", "path", "deltanet"]


def sticks(layout, cache, q, k, v):
    return stick_breaking.break_sticks(q, layout, write_kv(k, v, layout, cache, KEY))[0]


def paths(layout, cache, q, k, v, w, b):
    return path.attend_along_path(q, layout, path.reflect_and_write_kv(k, v, w, b, layout, cache, KEY))[0]


def deltas(layout, cache, q, k, v, b, g):
    return deltanet.read_state(q, layout, deltanet.write_state(k, v, b, g, layout, cache, KEY))


FORMS = {sticks: loops.stick_breaking, paths: loops.path, deltas: loops.deltanet}


def inputs(form, time, heads=2, size=4):
    torch.manual_seed(0)
    q, k, v, w = torch.randn(4, time, heads, size, dtype=torch.float64)
    b, g = torch.rand(2, time, heads, dtype=torch.float64)
    return {
        sticks: [q, k, v],
        paths: [q, k, v, F.normalize(w, dim=-1), 2 * b],
        deltas: [q, F.normalize(k, dim=-1), v, 2 * b, -g],
    }[form]


def run(form, *tensors, cuts=()):
    """One row, whole or through a cache in pieces."""
    cache, done, results = Cache(None) if cuts else None, 0, []
    if cache:
        cache.add_rows(1)
    for piece in zip(*(x.tensor_split(cuts) for x in tensors), strict=True):
        layout = Layout.of(torch.zeros(1, len(piece[0])), None, torch.tensor([done]) if cuts else None)
        results.append(form(layout, cache, *piece))
        done += len(piece[0])
    return torch.cat(results)


@pytest.fixture
def block(monkeypatch):
    def choose(size):
        for module in (stick_breaking, path, deltanet):
            monkeypatch.setattr(module, "BLOCK", size)

    monkeypatch.setattr(stick_breaking, "STICK_SPENT", torch.inf)
    return choose


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("size", "cuts"), [(4, ()), (7, ()), (64, ()), (4, (9, 10, 11, 20)), (4, tuple(range(1, 23)))])
def test_blocks_of_any_size_and_steps_equal_the_loop(block, form, size, cuts):
    block(size)
    tensors = inputs(form, 23)
    torch.testing.assert_close(run(form, *tensors, cuts=cuts), FORMS[form](*tensors), atol=1e-11, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_are_right(block, form):
    block(3)
    tensors = [x.clone().requires_grad_() for x in inputs(form, 8, heads=1, size=2)]
    assert torch.autograd.gradcheck(lambda *values: run(form, *values), tensors)


def test_the_remainder_is_what_no_token_took_and_has_a_right_gradient(block):
    block(3)
    q, k, v = inputs(sticks, 8)
    layout = Layout.of(torch.zeros(1, 8))

    def taken_and_left(q, k):
        return stick_breaking.break_sticks(q, layout, write_kv(k, torch.ones_like(v), layout, None, KEY))[:2]

    taken, left = taken_and_left(q, k)
    torch.testing.assert_close(taken[..., 0] + left, torch.ones_like(left))
    assert left[0].tolist() == [1, 1]
    assert torch.autograd.gradcheck(
        lambda *values: taken_and_left(*values)[1], [x.clone().requires_grad_() for x in (q, k)]
    )


@pytest.mark.parametrize(
    ("logits", "weights"), [([0, 0, 0, 0], [1 / 8, 1 / 4, 1 / 2, 0]), ([1e4, 1e4, -1e4, 1e4], [0, 1, 0, 0])]
)
def test_a_stick_is_broken_from_the_latest_token_back(logits, weights):
    keys = torch.tensor(logits).float()[:, None, None].expand(4, 1, 4)
    assert run(sticks, torch.full((4, 1, 4), 0.5), keys, torch.eye(4)[:, None])[-1, 0].tolist() == pytest.approx(
        weights
    )


def test_stopping_early_skips_blocks_and_loses_next_to_nothing(monkeypatch):
    tensors, visited, weights = inputs(sticks, 640), [], stick_breaking._weights
    monkeypatch.setattr(stick_breaking, "_weights", lambda q, *more: visited.append(q.shape[2]) or weights(q, *more))
    assert (run(sticks, *tensors) - loops.stick_breaking(*tensors)).abs().max() < 1e-4 * tensors[2].abs().max()
    assert sum(visited) < 2 * 640  # 5.5 * 640 with every block


def test_path_without_reflections_is_attention_without_positions():
    q, k, v, w, b = inputs(paths, 70)
    plain = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), is_causal=True).transpose(0, 1)
    torch.testing.assert_close(run(paths, q, k, v, w, 0 * b), plain)


def test_a_full_reflection_swaps_two_coordinates_of_earlier_keys_only():
    q, w = torch.tensor([[[0.0, 50]]] * 2), torch.tensor([[[1.0, -1]]] * 2) / 2**0.5
    keys, values = q.flip(-1), torch.eye(2)[:, None]
    assert run(paths, q, keys, values, w, torch.full((2, 1), 2.0))[1, 0].tolist() == pytest.approx([1, 0])


def test_deltanet_recalls_orthogonal_keys_exactly_and_a_repeated_key_overwrites():
    keys, values = torch.eye(4)[[0, 1, 2, 1, 3, 3, 3], None], torch.randn(7, 1, 4)
    queries, writes = torch.eye(4)[[0, 0, 1, 1, 0, 1, 2], None], torch.tensor([1.0, 1, 1, 1, 0, 0, 0])[:, None]
    torch.testing.assert_close(run(deltas, queries, keys, values, writes, 0 * writes), values[[0, 0, 1, 3, 0, 3, 2]])


@pytest.mark.parametrize("kernels", [True, False])
@torch.no_grad()
def test_a_deltanet_step_costs_the_same_at_any_length(kernels):
    model, seen = tarry.build("deltanet", vocab_size=9, layers=2).eval(), set()
    cache = model.new_cache()
    for length in (5, 700):
        with tarry.use_kernels(kernels):
            model(torch.randint(9, (1, length)), cache=cache)
            cost = model(torch.tensor([[1]]), cache=cache).cost
        seen.add((cache.allocated_bytes, cost.flops, cost.kv_bytes))
    assert len(seen) == 1


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("name", MIXERS)
def test_no_tensor_is_even_time_by_time(name):
    model = tarry.build(name, vocab_size=9, layers=1, width=16, heads=1, kv_heads=1, ffn_width=16)
    with Largest() as largest:
        model(torch.randint(9, (1, 1024))).logits.sum().backward()
    assert 1024 * 16 <= largest.size <= 1024**2 / 8


def test_each_layer_can_have_its_own_mixer(tmp_path):
    layers = {"path.mixer_layers": [1], "deltanet.mixer_layers": [0, 3]}
    tarry.build("path+deltanet", vocab_size=9, **layers).save(tmp_path)
    kinds = [type(block.mixer).__name__ for block in tarry.load(tmp_path).blocks]
    assert kinds == ["GatedDeltaNet", "PathAttention", "SoftmaxAttention", "GatedDeltaNet"]


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("path+deltanet", {}, "both set the mixer of layer 0"),
        ("path", {"mixer_layers": [4]}, "give some of 0 to 3"),
        ("path", {"mixer_layers": []}, "give some of 0 to 3"),
        ("deltanet", {"windows": [0, 8, 0, 0]}, "gives layer 1 one"),
        ("cotformer+stick-breaking", {}, "several passes at once"),
    ],
)
def test_what_has_no_meaning_is_refused(method, settings, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.build(method, vocab_size=9, **settings)
