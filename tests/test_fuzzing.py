"""Whatever one of our own parsers is given, the outcome is a result or a TarryError, in bounded time and memory."""

import copy
import http.client
import json
import shutil
import signal
from contextlib import closing
from functools import reduce
from operator import getitem

import hypothesis
import pytest
import torch
from helpers import SMALL_RUN, WEATHER, as_flags, chat, serving
from hypothesis import strategies as st

import tarry
from tarry.checkpoint.networks import all_methods
from tarry.cli.config_file import read_config
from tarry.data.prompt_files import read_prompts
from tarry.data.reading import ReadingSettings
from tarry.data.sources import TextSource
from tarry.data.tasks import TASKS, find_task
from tarry.evaluation.machine import peak_memory, reset_peak_memory
from tarry.study.plan import read_plan

SECONDS, BYTES = 60, 1 << 30  # Any case takes far less. These only make a hang or a blow-up fail.
ABSURD = 10**11
CPU = torch.device("cpu")

SCALARS = st.sampled_from([None, True, False, 0, -1, 1, 3, ABSURD, 2**64, 0.5, 1e300, float("nan"), "", "a", "\ud800"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(["a", "type", "role"]), SCALARS)
REMOVED = object()


def is_accepted(use, value):
    """Fails on anything but a result or a TarryError, or if this one call takes too much time or memory."""
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it did not end"))
    reset_peak_memory(CPU)
    before = peak_memory(CPU)
    signal.alarm(SECONDS)
    try:
        use(value)
    except tarry.TarryError:
        return False
    else:
        return True
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
        assert peak_memory(CPU) - before < BYTES


def paths(value, prefix=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*prefix, key)
        yield from paths(value[key], (*prefix, key))


@st.composite
def mutated(draw, document):
    """The document, with one value replaced or removed. Random JSON would rarely get past the first check."""
    document = copy.deepcopy(document)
    *parents, key = draw(st.sampled_from(list(paths(document))))
    parent, value = reduce(getitem, parents, document), draw(VALUES | st.just(REMOVED))
    if value is REMOVED:
        del parent[key]
    else:
        parent[key] = value
    return document


def fuzz(valid, strategy, use, examples=150):
    """The `valid` inputs must give a result, or `use` may be refusing everything for a reason of its own."""
    outcomes = set()

    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(strategy)
    def check(value):
        outcomes.add(is_accepted(use, value))

    for value in valid:
        use(value)
    check()
    assert False in outcomes, "nothing was refused, so the input may not be read at all"


def fuzz_file(path, use, examples=150):
    def write_and_use(document):
        path.write_text(json.dumps(document))
        use()

    document = json.loads(path.read_text())
    fuzz([document], mutated(document), write_and_use, examples)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("run", "config.json"),
        ("instruct", "config.json"),
        ("instruct", "tokenizer_config.json"),
        ("instruct", "generation_config.json"),
    ],
)
def test_the_files_of_a_model(request, tmp_path, source, name):
    def use():
        with tarry.use_kernels(False):
            model = tarry.load(folder, device="cpu")
            tarry.generate(model, "a", max_new_tokens=1)
            if source == "instruct":
                tarry.chat(model, chat("a"), max_new_tokens=1)

    folder = shutil.copytree(request.getfixturevalue(source), tmp_path / "model")
    fuzz_file(folder / name, use)


def test_the_record_of_a_run(cli, run, corpus, tmp_path):
    def use():
        settings = as_flags(SMALL_RUN | {"steps": 60, "context": 64})
        status, _, error = cli("train", "--method", "sdt", "--data", corpus, "--out", folder, *settings)
        if status == 2:
            raise tarry.TarryError(error)
        assert status == 0

    folder = shutil.copytree(run, tmp_path / "run")
    fuzz_file(folder / "run.json", use, 80)


def test_a_settings_file(tmp_path):
    def use(text):
        (tmp_path / "a.toml").write_text(text)
        read_plan(read_config(tmp_path / "a.toml"))

    keys = st.sampled_from(["methods", "seeds", "steps", "width", "sweep.width", "entrants.a.method", "sweep", "model"])
    values = st.sampled_from(
        ["1", "-1", "1e9", "nan", '"mod"', '""', "[]", '[1, "a"]', "[[1]]", "{a = 1}", "1979-05-27"]
    )
    lines = st.builds("{} = {}".format, keys, values) | st.builds("[{}]".format, keys) | st.text('[]=."a1 ', max_size=6)
    fuzz(['methods = "mod"\n[sweep]\nwidth = [16, 32]'], st.lists(lines, max_size=4).map("\n".join), use)


CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "b", "tool_calls": [CALL]},
    {"role": "tool", "content": "c", "tool_call_id": "1"},
]
RECORDS = [
    {"text": "a b"},
    {"messages": [*MESSAGES, {"role": "assistant", "content": "d", "weight": 1}], "tools": [WEATHER]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    {"prompt": chat("a"), "completion": [{"role": "assistant", "content": "b"}]},
]


@pytest.mark.parametrize("reader", ["prompts", "scoring"])
def test_data_records(instruct, tmp_path, pytorch_path, reader):
    def use(record):
        path.write_text(json.dumps(record))
        if reader == "prompts":
            list(read_prompts([path], ReadingSettings()))
        else:
            tarry.evaluate(model, path)

    model, path = tarry.load(instruct, device="cpu"), tmp_path / "a.jsonl"
    fuzz(RECORDS, st.sampled_from(RECORDS).flatmap(mutated), use, 300)


FILES = {
    ".json": b'{"text": "a"}',
    ".csv": b"text\na",
    ".mrg": b"(S (N a))",
    ".conllu": b"1\ta\t_\tX\t_\t_\t0\tdep\t_\t_\n",
}


@pytest.mark.parametrize("suffix", FILES)
def test_data_files(tmp_path, suffix):
    def use(content):
        path.write_bytes(content)
        TextSource(path, ReadingSettings(read_trees=suffix in (".mrg", ".conllu"))).fingerprint()

    path = tmp_path / f"a{suffix}"
    pieces = [bytes([byte]) for byte in b'[]{}(),:;"\\ \t\r\n#a\xff'] + [*FILES.values(), b"2\ta\t_\tX\t_\t_\t"]
    fuzz([FILES[suffix]], st.lists(st.sampled_from(pieces), max_size=8).map(b"".join), use)


SAMPLING = {"max_tokens": 2, "temperature": 1, "top_p": 1, "top_k": 5, "n": 1, "seed": 1, "stop": ["x"], "budget": 1}
SAMPLING |= {
    "logit_bias": {"1": 1},
    "repetition_penalty": 1,
    "stream": False,
    "stream_options": {"include_usage": True},
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": WEATHER["function"]["parameters"]}}
REQUESTS = [
    ("completions", SAMPLING | {"prompt": [[1, 2]], "echo": True, "logprobs": 1}),
    (
        "chat/completions",
        SAMPLING | {"messages": chat("a"), "response_format": SCHEMA, "chat_template_kwargs": {"a": 1}},
    ),
    (
        "chat/completions",
        {"max_tokens": 2, "messages": MESSAGES, "tools": [WEATHER], "tool_choice": copy.deepcopy(CALL)},
    ),
]


@pytest.mark.parametrize(("route", "body"), REQUESTS)
def test_requests(instruct, route, body):
    def use(body):
        with closing(http.client.HTTPConnection(*server.address)) as connection:
            connection.request("POST", f"/v1/{route}", json.dumps(body))
            with connection.getresponse() as response:
                answer = response.read()
        if response.status == 400:
            raise tarry.TarryError(answer.decode())
        assert response.status == 200, answer

    with serving(tarry.load(instruct, device="cpu"), context=700) as server:
        fuzz([body], mutated(body), use, 200)


@pytest.mark.parametrize("method", all_methods())
@torch.no_grad()
def test_an_absurd_count_in_a_methods_settings(method, pytorch_path):
    def use(settings):
        tarry.build(method, **{"vocab_size": 33, "width": 16} | settings).eval()(torch.tensor([[1, 2, 3]]))

    use({})
    names = [setting["name"] for setting in tarry.describe(method)["settings"]]
    accepted = {
        name for name in [*names, "context", "layers", "heads", "vocab_size"] if is_accepted(use, {name: ABSURD})
    }
    assert not accepted & {"layers", "heads", "vocab_size"}


def test_an_absurd_count_in_any_other_option(trained):
    for task, kind in TASKS.items():
        for name in kind.model_fields.keys() - {"seed"}:
            with pytest.raises(tarry.TarryError):
                find_task(f"task:{task},{name}={ABSURD}")
    for name in ("seeds", "batch_size", "validation_tokens", "test_tokens", "held_out_stretches"):
        with pytest.raises(tarry.TarryError, match=f"{name} cannot be"):
            read_plan({name: ABSURD})
    for name in ("rounds", "new_tokens", "batch_sizes"):
        with pytest.raises(tarry.TarryError, match="at most"):
            tarry.bench(trained, **{name: ABSURD})
