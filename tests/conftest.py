import os
import random
from pydoc_data.topics import topics

import hypothesis
import pytest
import torch
from helpers import SMALL_RUN, chat, save_instruct_model, write_records

import tarry
from tarry.checkpoint.hub import HubUnreachableError
from tarry.cli.main import main
from tarry.engine import sampling

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or datasets would report each local file that it opens

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    """Otherwise a test's random tensors would depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Sentences from a small grammar, with some characters beyond ASCII."""
    choose = random.Random(0).choice
    parts = (["The cat", "A dog", "Zoë", "The café"], ["sees", "likes", "avoids"], ["rain", "the moon", "日本", "tea"])
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("".join(" ".join(map(choose, parts)) + choose([". ", ".\n"]) for _ in range(1500)), "utf-8")
    return path


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """Real text. On the small grammar a model is so confident that small errors do not change its predictions."""
    path = tmp_path_factory.mktemp("prose") / "prose.txt"
    path.write_text(" ".join(topics["specialnames"].split()), "utf-8")
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, corpus):
    """The folder of a finished SDT run. Do not change it."""
    folder = tmp_path_factory.mktemp("run") / "sdt"
    tarry.train("sdt", data=corpus, out=folder, **SMALL_RUN | {"steps": 60, "context": 64})
    return folder


@pytest.fixture(scope="session")
def instruct(tmp_path_factory):
    """The folder of a random Llama with a chat template. Do not change it."""
    return save_instruct_model(tmp_path_factory.mktemp("instruct"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Conversations of unequal lengths, whose answers are easy to learn."""
    draw = random.Random(0).randint
    records = [{"messages": chat("Count " + "z" * draw(0, 9), "la" * draw(2, 9))} for _ in range(120)]
    return write_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", records)


@pytest.fixture
def trained(run):
    return tarry.load(run, device="cpu")


@pytest.fixture(scope="session")
def from_hub():
    def load(name, **options):
        try:
            return tarry.load(name, **{"weights": "float32", "device": "cpu"} | options)
        except HubUnreachableError as error:
            pytest.skip(str(error))

    return load


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def pytorch_path():
    with tarry.use_kernels(False):
        yield


@pytest.fixture(scope="session")
def treebank(tmp_path_factory):
    """A folder with the same sentences as trees.mrg and trees.conllu."""
    folder, choose = tmp_path_factory.mktemp("treebank"), random.Random(0).choice
    trees, tables = [], []
    for _ in range(300):
        noun, other, verb = choose(["cat", "dog", "owl"]), choose(["rain", "tea"]), choose(["sees", "likes"])
        adjectives = [choose(["old", "big"]) for _ in range(choose([0, 1, 2]))]
        subject = " ".join(["(DT The)", *(f"(JJ {word})" for word in adjectives), f"(NN {noun})"])
        trees.append(f"(ROOT (S (NP {subject}) (VP (VBZ {verb}) (NP (DT the) (NN {other}))) (. .)))\n")
        words, head = ["The", *adjectives, noun, verb, "the", other, "."], len(adjectives) + 2
        heads = [*[head] * (head - 1), head + 1, 0, head + 3, head + 1, head + 1]
        rows = zip(words, ["X"] * (len(words) - 1) + ["PUNCT"], heads, strict=True)
        tables.append("".join(f"{i}\t{w}\t_\t{tag}\t_\t_\t{h}\tdep\t_\t_\n" for i, (w, tag, h) in enumerate(rows, 1)))
    (folder / "trees.mrg").write_text("".join(trees))
    (folder / "trees.conllu").write_text("\n".join(tables))
    return folder


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Drafts then do not depend on the clock."""
    monkeypatch.setattr("tarry.engine.speculation.Prices.of_token", lambda self, tokens: 0.02)
    monkeypatch.setattr("tarry.engine.speculation.Prices.of_drafter", lambda self, tokens: 0.001)


@pytest.fixture
def script(monkeypatch):
    """Tokens that are added to it are drawn first, and the grammar must allow them."""
    tokens, sample = [], sampling.sample

    def scripted(logits, *arguments):
        assert not tokens or logits[tokens[0]] > float("-inf"), f"banned: {bytes(x % 256 for x in tokens)}"
        return tokens.pop(0) if tokens else sample(logits, *arguments)

    monkeypatch.setattr(sampling, "sample", scripted)
    return tokens
