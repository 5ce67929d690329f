"""The native path inside programs that do ordinary Python things."""

import copy
import pickle
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler
from unittest.mock import patch

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_RUN
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch import nn
from torch.testing import assert_close

import tarry
from tarry.data.tokenizing import byte_tokenizer
from tarry.kernels.launch import Launcher
from tarry.model import registry
from tarry.model.runner import Feed, RowOptions, Runner
from tarry.testing import Subject

IDS = torch.arange(40, 52)[None]
SHAPE = {"vocab_size": 257, "layers": 2}
GREEDY = {"temperature": 0, "logit_bias": dict.fromkeys(range(128, 257), -100), "logprobs": 0}


def model_of(method, **settings):
    model = Subject(method, **SHAPE | settings).model
    model.tokenizer = byte_tokenizer()
    return model


def reassign(module, name, value):
    return lambda model: setattr(model.get_submodule(module), name, value(getattr(model.get_submodule(module), name)))


def transpose_in_place(model):
    weight = model.blocks[0].mixer.query.weight
    weight.data = weight.data.T


def swap_blocks(model):
    model.blocks[0].ffn, model.blocks[1].ffn = model.blocks[1].ffn, model.blocks[0].ffn


def replace_forward(model):
    norm = model.blocks[1].ffn_norm
    if vars(norm).pop("forward", None) is None:
        norm.forward = torch.tanh


def perturbed_state(model):
    state = model.state_dict()
    model.load_state_dict(state | {"head.weight": state["head.weight"].roll(1, 0)}, assign=True)


EDITS = {
    "in place": lambda model: model.norm.weight.neg_(),
    "through .data": lambda model: model.blocks[0].ffn.up.weight.data.neg_(),
    "new storage": lambda model: setattr(model.head.weight, "data", model.head.weight.roll(1, 1)),
    "new strides": transpose_in_place,
    "new parameter": reassign("blocks.1.ffn.output", "weight", lambda old: nn.Parameter(-old)),
    "a number": reassign("norm", "eps", lambda old: 1e-5 if old > 1 else 9.0),
    "a string": reassign("blocks.0.ffn", "activation", lambda old: "gelu" if old == "silu" else "silu"),
    "a method": replace_forward,
    "modules": swap_blocks,
    "a state dict": perturbed_state,
}
MOVES = {
    "shared memory": lambda model: model.share_memory(),
    "one shared tensor": lambda model: model.head.weight.share_memory_(),
    "a queue": lambda model: ForkingPickler.loads(ForkingPickler.dumps(dict(model.named_parameters()))),
    "a cast": lambda model: model.double().float(),
    "a resize": lambda model: [x.untyped_storage().resize_(2 * x.nbytes) for x in [model.norm.weight] if resizes(x)],
}
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}


def resizes(tensor):
    return tensor.untyped_storage().resizable() and not tensor.is_shared()


class Program(RuleBasedStateMachine):
    """Each rule runs on a native model and on a twin that stays in PyTorch."""

    @initialize(method=st.sampled_from(["dense", "sdt", "deltanet"]))
    def build(self, method):
        self.models = [model_of(method), model_of(method)]
        self.caches = [model.new_cache() for model in self.models]
        self.prefix_cache, self.streams = tarry.PrefixCache(), []

    def both(self, action):
        results = []
        for side, model in enumerate(self.models):
            with torch.no_grad(), tarry.use_kernels(side == 0):
                results.append(action(side, model))
        return results

    @rule(ids=st.lists(st.integers(0, 256), min_size=1, max_size=5), cached=st.booleans())
    def call(self, ids, cached):
        ids = torch.tensor([ids])
        native, twin = self.both(lambda side, model: model(ids, budget=1, cache=self.caches[side] if cached else None))
        assert_close(native.logits, twin.logits, atol=1e-3, rtol=1e-3)
        model = self.models[0]
        assert (native.path == "native") == model.blocks[0].mixer.query.weight.is_contiguous()

    @rule()
    def interrupt(self):
        def interrupted(*arguments, run=Launcher.run, **options):
            run(*arguments, **options)
            raise KeyboardInterrupt

        with patch.object(Launcher, "run", interrupted), torch.no_grad(), pytest.raises(KeyboardInterrupt):
            self.models[0](IDS, budget=1, cache=self.caches[0])

    @rule(length=st.integers(10, 12))
    def start_streams(self, length):
        options = GREEDY | {"budget": 1, "max_new_tokens": 30}
        caches = self.prefix_cache, None
        for stream in self.streams:
            stream.close()
        self.streams = self.both(lambda i, model: tarry.stream(model, "a" * length, prefix_cache=caches[i], **options))
        self.continue_streams()

    @precondition(lambda self: self.streams)
    @rule()
    def continue_streams(self):
        native, twin = self.both(lambda side, _: [next(self.streams[side], None) for _ in range(3)])
        assert native == twin
        native, twin = ([entry.logprob for entry in stream.logprobs[0]] for stream in self.streams)
        assert native == pytest.approx(twin, abs=1e-3)

    @rule(name=st.sampled_from([*EDITS, *MOVES]))
    def change(self, name):
        self.both(lambda _, model: (EDITS | MOVES)[name](model))

    @rule(how=st.sampled_from(list(COPIES)), what=st.sampled_from(["models", "caches"]))
    def take_copies(self, how, what):
        setattr(self, what, [COPIES[how](value) for value in getattr(self, what)])


TestProgram = Program.TestCase
TestProgram.settings = hypothesis.settings(max_examples=15, stateful_step_count=25)


@pytest.mark.parametrize("name", EDITS | MOVES)
def test_each_change_in_mid_stream_and_between_calls(name):
    program = Program()
    program.build("dense")
    for _ in range(2):
        program.start_streams(12)
        program.change(name)
        program.continue_streams()
        program.call([1, 2], cached=True)


def test_a_prefix_cache_serves_only_an_unchanged_model():
    model, cache = model_of("dense"), tarry.PrefixCache()

    def reused():
        generation = tarry.stream(model, "a" * 20, prefix_cache=cache, max_new_tokens=2)
        list(generation)
        return generation.sequences[0].reused_tokens

    for edit in EDITS.values():
        assert [reused(), reused()] == [0, 19]
        with torch.no_grad():
            edit(model)


@pytest.mark.parametrize("origin", [lambda model: model, MOVES["a cast"], *COPIES.values()])
def test_another_thread_may_send_the_weights_away_in_mid_generation(origin):
    model = origin(tarry.build(width=256, ffn_width=1024, tokenizer=byte_tokenizer(), context=512).eval())
    expected = tarry.generate(model, "a", max_new_tokens=60, **GREEDY)
    sender, garbage = threading.Thread(target=MOVES["a queue"], args=[model]), []

    def run(*arguments, run=Launcher.run, steps=iter(range(10**6)), **options):  # noqa: B008
        if next(steps) == 10:
            sender.start()
            sender.join()
            garbage.extend(torch.full_like(x, torch.nan) for x in model.parameters())  # It reuses freed memory.
            assert model.head.weight.is_shared()
        run(*arguments, **options)

    with patch.object(Launcher, "run", run):
        assert tarry.generate(model, "a", max_new_tokens=60, **GREEDY) == expected


GAIN = 1.0


@pytest.mark.parametrize("kind", ["global", "class", "closure", "list"])
def test_what_a_plugin_reads_is_watched(monkeypatch, kind):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    enclosed = 1.0

    @tarry.register
    class Mine(tarry.Router):
        name, gain, gains = "mine", 1.0, ([1.0],)

        def score(self, hidden, past):
            return next(GAIN * x for x in [hidden.sum(-1)]) * self.gain * enclosed * self.gains[0][0]

    subject = Subject("mine")
    before = subject.run(IDS, budget=None).trace.signals[0].values
    monkeypatch.setitem(globals(), "GAIN", 2.0 if kind == "global" else GAIN)
    enclosed = 2.0 if kind == "closure" else enclosed
    Mine.gain = 2.0 if kind == "class" else Mine.gain
    Mine.gains[0][0] = 2.0 if kind == "list" else Mine.gains[0][0]
    after = subject.run(IDS, budget=None)
    assert after.path == "native"
    assert_close(after.trace.signals[0].values, 2 * before)


def counting(self, hidden, past):
    self.calls = getattr(self, "calls", 0) + 1
    return hidden.sum(-1)


@pytest.mark.parametrize(
    ("score", "cause"),
    [(lambda self, hidden, past: hidden.median(-1).values, "the operation median"), (counting, "changes in each call")],
)
def test_a_router_that_cannot_be_recorded_gets_one_warning(monkeypatch, caplog, score, cause):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    tarry.register(type("Mine", (tarry.Router,), {"name": "mine", "score": score}))
    subject = Subject("mine")
    assert {subject.run(IDS, hold=hold).path for hold in (False, True)} == {"pytorch"}
    assert [cause in record.message for record in caplog.records] == [True]


MISFITS = {
    "fewer scales": lambda layer: setattr(layer.scales, "data", layer.scales[:1].clone()),
    "no scales": lambda layer: setattr(layer, "scales", None),
    "a narrow weight": lambda layer: setattr(layer.weight, "data", layer.weight[:, :8].clone()),
}


@pytest.mark.parametrize("name", MISFITS)
@torch.no_grad()
def test_the_kernels_never_read_a_matrix_that_does_not_fit(tmp_path, name):
    model_of("dense", width=64, ffn_width=128).save(tmp_path)
    model = tarry.load(tmp_path, weights="int8", device="cpu")
    model(IDS)
    MISFITS[name](model.blocks[0].ffn.up)
    with pytest.raises((RuntimeError, AssertionError, IndexError, AttributeError)):
        model(IDS)


def test_a_wider_head_is_not_written_past_the_end_of_the_logits():
    model = model_of("dense")
    model.head = nn.Linear(model.config.shape.width, 5000, bias=False)
    runner = Runner(model)
    feed = Feed(runner.new_cache(1), [RowOptions()], [7])
    assert {runner.step([feed])[0][0].logits.shape for _ in range(3)} == {(1, 1, 5000)}


@torch.no_grad()
def test_a_cache_that_a_changed_model_does_not_fit_is_an_error():
    model = model_of("dense")
    model(IDS, cache=(cache := model.new_cache()))
    model.blocks[0].mixer = model_of("dense", kv_heads=4).blocks[0].mixer
    with pytest.raises(RuntimeError, match="size"):
        model(IDS, cache=cache)


@torch.no_grad()
def test_a_function_mode_sees_every_operation():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if func is F.silu else result

    model = model_of("dense")
    before = model(IDS).logits
    with Doubling():
        assert not torch.allclose(model(IDS).logits, before, atol=1e-3)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)  # PyTorch 2.9 later trips over a None here.


MODES = {
    "a device context": lambda: torch.device("meta"),
    "a default device": lambda: default_device("meta"),
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "inference mode": torch.inference_mode,
    "no_grad": torch.no_grad,
}


def test_bfloat16_training_sees_its_own_updates_inside_a_callers_autocast(corpus, tmp_path):
    def loss(precision):
        settings = SMALL_RUN | {"steps": 30, "precision": precision, "validation_tokens": 256}
        return tarry.train(data=corpus, out=tmp_path / precision, **settings)["validation"]["loss"]

    with torch.autocast("cpu"):
        assert loss("bfloat16") == pytest.approx(loss("float32"), rel=0.05)


def test_global_modes_change_no_result(corpus, tmp_path):
    def results(name, mode):
        with mode():
            tarry.train("sdt", data=corpus, out=tmp_path / name, **SMALL_RUN | {"steps": 2, "validation_tokens": 256})
            model = tarry.load(tmp_path / name, weights="int8")
            with torch.no_grad():
                logits = model(IDS, budget=0.8, cache=model.new_cache()).logits.tolist()
            loss = tarry.evaluate(model, corpus, max_tokens=64).loss
            return logits, loss, tarry.generate(model, "a", max_new_tokens=5), tarry.inspect(model, "A dog")

    expected = results("plain", nullcontext)
    for name, mode in MODES.items():
        assert results(name, mode) == expected, name


FORK = """
import multiprocessing, torch, tarry
from tarry.data.tokenizing import byte_tokenizer
torch.set_num_threads(2)
model = tarry.build(width=256, ffn_width=1024, tokenizer=byte_tokenizer()).eval()
def text(_):
    return tarry.generate(model, "a", max_new_tokens=8)
torch.ones(1 << 20).sum()  # This starts OpenMP's threads, which a child lacks.
expected = text(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(text, range(4)).get(60) == [expected] * 4, text(0) == expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_workers_generate_as_their_parent_does():
    assert subprocess.check_output([sys.executable, "-c", FORK], text=True) == "True True\n"


UNCHANGED = """
import csv, multiprocessing, torch
def state():
    classes = torch.UntypedStorage, torch.Tensor, torch.nn.Module, torch.nn.Parameter
    return [dict(vars(each)) for each in classes], csv.field_size_limit(), torch.get_rng_state().tolist()
torch.set_num_threads(2)
import torch._dynamo  # PyTorch itself changes Module when it imports this.
before = state()
import tarry, tarry.data.tables
from tarry.data.tokenizing import byte_tokenizer
tarry.generate(tarry.build(tokenizer=byte_tokenizer()).eval(), "a", max_new_tokens=2)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(state() == before, torch.get_num_threads(), pool.apply(eval, ["__import__('torch').get_num_threads()"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_no_other_library_is_changed():
    assert subprocess.check_output([sys.executable, "-c", UNCHANGED], text=True) == "True 2 2\n"


def test_a_reset_shows_a_change_that_the_check_cannot_see(monkeypatch):
    subject = Subject("dense")
    before = subject.logits(subject.ids)
    monkeypatch.setattr("tarry.model.feedforward.swiglu.gated", lambda gate, values, activation: gate * values)
    subject.model.native.reset()
    after = subject.run_on(True, subject.ids).logits
    assert_close(after, subject.run_on(False, subject.ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-2)


LOST_INTERRUPT = """
import ctypes, signal, time
from tarry.kernels.jit import keep_interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
@ctypes.CFUNCTYPE(None)
def callback():
    raise KeyboardInterrupt
for seconds in (0, 600):
    try:
        with keep_interrupts():
            callback()
            for _ in range(100 * seconds):
                time.sleep(0.01)
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_an_interrupt_in_one_of_the_compilers_callbacks_is_not_lost():
    assert subprocess.check_output([sys.executable, "-c", LOST_INTERRUPT], text=True, timeout=90) == "interrupted\n" * 2
