"""These tests run the real lm-evaluation-harness on small local tasks."""

import json
from functools import partialmethod

import pytest
from helpers import SMALL_RUN, sentencepiece_like, serving, tiny_transformers_model
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import tarry
from tarry.data.tokenizing import byte_tokenizer
from tarry.harness import TarryLM
from tarry.testing import Subject

RECORDS = [
    {"question": "The cat", "choices": [" sees rain.", " xq zzkw.", " vvv"], "answer": " sees"},
    {"question": "A dog likes", "choices": [" the moon.", " qj xkzzvw"], "answer": " the"},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 6}},
    "roll": {"output_type": "loglikelihood_rolling"},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "target_delimiter": ""}
    for name, definition in TASKS.items():
        task = {"task": name, "doc_to_text": "question", "doc_to_target": "answer"} | common | definition
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


def evaluated(tasks, model, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    results = simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)
    answers = {name: [sample["filtered_resps"] for sample in samples] for name, samples in results["samples"].items()}
    return results, answers


def likelihoods(answers):
    return [score for sample in answers["choose"] for score, _ in sample] + [score for (score,) in answers["roll"]]


def test_scores_equal_those_of_the_hf_back_end(tasks, tmp_path, monkeypatch):
    monkeypatch.setattr(HFLM, "get_model_info", lambda self: {})  # It would ask the hub about a local folder.
    reference = tiny_transformers_model("llama")
    reference.generation_config.suppress_tokens = list(range(100))
    reference.save_pretrained(tmp_path)
    for name, content in sentencepiece_like().files.items():
        (tmp_path / name).write_bytes(content)
    options = {"model_args": {"pretrained": str(tmp_path)}, "batch_size": 2, "device": "cpu"}
    (_, answers), (_, hf_answers) = (evaluated(tasks, name, **options) for name in ("tarry", "hf"))
    assert likelihoods(answers) == pytest.approx(likelihoods(hf_answers), abs=1e-4)
    assert answers["write"] == hf_answers["write"]


def test_a_model_in_memory_is_scored_at_its_budget(tasks, trained):
    (low, cheap), (high, full) = (evaluated(tasks, TarryLM(trained, budget=budget)) for budget in (0.6, 1))
    assert low["config"]["budget_requested"] == 0.6
    assert low["config"]["budget_realised"] < 0.85 < 1 <= high["config"]["budget_realised"]
    assert likelihoods(cheap) != likelihoods(full)
    assert high["results"]["choose"]["acc,none"] == 1
    expected = tarry.generate(trained, "The cat", budget=0.6, temperature=0, max_new_tokens=6, stop=".")
    assert cheap["write"][0] == [expected]


def test_the_command(cli, tasks, run, tmp_path, monkeypatch):
    quick = partialmethod(TaskManager.__init__, include_defaults=False)  # Listing the built-in tasks is slow.
    monkeypatch.setattr(TaskManager, "__init__", quick)
    arguments = "--tasks", tasks / "choose.yaml", "--output_path", tmp_path
    status, out, errors = cli("harness", run, "--budget", 0.8, *arguments)
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    assert (status, results["config"]["budget_requested"]) == (0, 0.8)
    assert "|choose" in out
    assert f"realised budget {results['config']['budget_realised']:.3f}" in errors
    status, _, errors = cli("harness", run, "--budget", 0.1, *arguments)
    assert (status, "out of reach" in errors) == (2, True)


def test_greedtok_text_is_encoded_by_tarrys_tokenizer(corpus, tmp_path):
    tarry.train(data=corpus, out=tmp_path, tokenizer="greedtok", vocab_size=270, **SMALL_RUN)
    back_end, text = TarryLM(tmp_path), corpus.read_text("utf-8")[:300]
    ids = tarry.Tokenizer.load(tmp_path).encode(text)
    assert back_end.tok_encode(text) == ids
    padded, mask = back_end.tok_batch_encode([text, "a"])
    assert (padded[0].tolist(), mask[1].tolist()) == (ids, [0] * (len(ids) - 1) + [1])


def test_an_option_that_would_do_nothing_is_refused(trained):
    with pytest.raises(tarry.TarryError, match="the nearest is 'budget'"):
        TarryLM(trained, budgte=0.8)


def test_padding_and_the_search_for_a_batch_size_are_not_counted(trained):
    requests = [
        Instance("loglikelihood", {}, pair, 0)
        for pair in (("The cat sees the", " moon"), ("A\0", "\0 d"), ("Z\0", "\0"))
    ]
    back_ends = [TarryLM(trained, budget=0.75, batch_size=size, max_batch_size=4) for size in (1, 3, "auto")]
    alone, *batched = ([score for score, _ in back_end.loglikelihood(requests)] for back_end in back_ends)
    assert batched == [pytest.approx(alone, abs=1e-4)] * 2
    assert len({back_end.get_model_info()["budget_realised"] for back_end in back_ends}) == 1


@pytest.mark.parametrize("method", ["sdt", "channels"])
def test_scores_over_http_equal_those_of_the_back_end(tasks, tmp_path, method, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    model = Subject(method, vocab_size=257).model
    model.tokenizer = byte_tokenizer()
    model.save(tmp_path)
    _, expected = evaluated(tasks, TarryLM(model, budget=0.8))
    with serving(model, budget=0.8) as server:
        arguments = {"model": "tiny", "base_url": f"{server.url}/completions", "tokenizer": str(tmp_path)}
        arguments |= {"tokenizer_backend": "huggingface", "max_retries": 1}
        _, answers = evaluated(tasks, "local-completions", model_args=arguments, batch_size=2)
    assert likelihoods(answers) == pytest.approx(likelihoods(expected), abs=1e-3)
    assert answers["write"] == [[text.replace("\ufffd", "") for text in sample] for sample in expected["write"]]


def test_a_bos_token_is_added_on_request_and_the_name_of_the_cache_stays():
    model, end = Subject("dense", vocab_size=257).model, "<|endoftext|>"
    config = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end}).encode()
    files = {"tokenizer_config.json": config, "additional_chat_templates/tool_use.jinja": b"x"}
    model.tokenizer = tarry.Tokenizer(byte_tokenizer().files | files)
    plain, with_bos = TarryLM(model), TarryLM(model, add_bos_token=True)
    assert (plain.tok_encode("a"), with_bos.tok_encode("a")) == ([97], [256, 97])
    assert plain.tokenizer_name == with_bos.tokenizer_name
