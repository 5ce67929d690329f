import csv
import json
import re

import pytest
import torch
import transformers
from helpers import CHATML, chat, save_instruct_model, sentencepiece_like, write_records
from pyarrow import Table, parquet

import tarry
from tarry.checkpoint.chat_template import PLAIN_TEMPLATE
from tarry.conversation.template import with_template
from tarry.data.chat_tokens import answer_examples, conversation_ids
from tarry.data.conversations import Conversation
from tarry.data.reading import ReadingSettings
from tarry.data.rows import Batch
from tarry.data.sources import TextSource
from tarry.migrate.texts import fingerprint_in_run
from tarry.retrofitting.comparison import Comparison
from tarry.spec.objectives import count_targets, next_token_loss
from tarry.study import measurements
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

ASKED, SAID = "Translate\n\n猫", '{"en": "cat"}'
PAIR = chat(ASKED, SAID)
FORMS = {
    "messages": {"messages": PAIR, "id": 7},
    "a bare list": PAIR,
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]},
    "parts": {"messages": chat([{"type": "text", "text": "Translate\n\n"}, {"type": "text", "text": "猫"}], SAID)},
    "strings": {"prompt": ASKED, "completion": SAID},
    "lists": {"prompt": PAIR[:1], "completion": PAIR[1:]},
    "preference": {"prompt": ASKED, "chosen": SAID, "rejected": "dog"},
    "preference that repeats its prompt": {"prompt": ASKED, "chosen": PAIR, "rejected": chat(ASKED, "dog")},
    "messages and a chosen answer": {"conversations": PAIR[:1], "chosen": {"from": "gpt", "value": SAID}},
    "an instruction and a question": {"instruction": "Translate", "question": "猫", "answer": SAID},
    "implicit preference": {"chosen": PAIR, "rejected": chat(ASKED, "dog")},
    "alpaca": {"instruction": "Translate", "input": "猫", "output": SAID},
    "alpaca without input": {"instruction": ASKED, "input": "", "output": SAID, "system": ""},
    "dolly": {"instruction": "Translate", "context": "猫", "response": SAID, "category": "open_qa"},
    "capitals": {"INSTRUCTION": ASKED, "RESPONSE": SAID},
    "questions": {"question": ASKED, "answer": SAID},
    "chinese": {"问题": ASKED, "回答": SAID},
}
TEMPLATES = {
    "chatml": CHATML,
    "plain": PLAIN_TEMPLATE,
    "trimming": CHATML.replace("m.content", "m.content | trim"),
    "tagged": CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}\n",
    ),
}


def read(path, **settings):
    return [(item.messages, item.unscored) for item in TextSource(path, ReadingSettings.parse(settings)).items()]


def scored_text(tokenizer, conversation):
    ((ids, scored),) = answer_examples(conversation, tokenizer)
    return tokenizer.backend.decode(ids[scored].tolist(), skip_special_tokens=False)


@pytest.fixture
def model(instruct):
    return tarry.load(instruct, device="cpu")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_conversation_in_every_file(form, tmp_path):
    records = [FORMS[form]] * 2
    write_records(tmp_path / "a.jsonl", records)
    if isinstance(records[0], dict):
        (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
        if form != "parts":  # A column has one type.
            parquet.write_table(Table.from_pylist(records), tmp_path / "a.parquet")
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in records[0].values()]
            csv.writer(file).writerows([records[0], cells, cells])
    for path in tmp_path.iterdir():
        assert read(path) == [(PAIR, frozenset())] * 2, path.name


def test_system_history_and_weights(tmp_path):
    system, long = {"role": "system", "content": "Be brief."}, chat("a", "b", "c", "d")
    records = [
        {"system": "Be brief.", "history": [["a", "b"]], "instruction": "c", "output": "d"},
        {"prompt": [system, *long[:3]], "completion": long[3:]},
        {"system": "Be brief.", "messages": [long[0], long[1] | {"weight": 0}, *long[2:]]},
    ]
    expected = [([system, *long], unscored) for unscored in (set(), {2}, {2})]
    assert read(write_records(tmp_path / "a.jsonl", records)) == expected


def test_a_record_with_a_text_and_a_conversation_says_which_is_read(tmp_path, caplog):
    path = write_records(tmp_path / "a.jsonl", [FORMS["alpaca"] | {"text": "all of it"}])
    assert list(TextSource(path).items()) == [["all of it"]]
    assert "text_field=conversation" in caplog.text
    assert read(path, text_field="conversation") == [(PAIR, set())]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role 'narrator'"),
        ({"messages": [PAIR[0], "b"]}, "a message is 'b'"),
        ({"messages": chat([{"type": "image_url", "image_url": "x"}], "b")}, "'image_url'"),
        ({"prompt": "a", "completion": [{"type": "PER", "text": "Bob"}]}, "'PER'"),
        ({"messages": [PAIR[0] | {"reasoning_content": 5}]}, "only the assistant's"),
        ({"messages": []}, "no messages"),
        ({"prompt": "a", "completion": None}, "no messages, or prompt and answer"),
        ({"prompt": "a", "completion": {"x": 1}}, "not a string"),
        ({"prompt": "a", "completion": "\ud800"}, "surrogate"),
        ({"instruction": None, "input": "", "output": "a"}, "no instruction"),
    ],
)
def test_a_broken_record_gets_its_file_and_line(tmp_path, record, cause):
    with pytest.raises(tarry.TarryError, match=rf"a\.jsonl, line 2: .*{cause}.*; "):
        read(write_records(tmp_path / "a.jsonl", [FORMS["messages"], record]))


def test_a_header_alone_is_called_empty(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n")
    with pytest.raises(tarry.TarryError, match="no text below the header"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_ids_are_those_of_transformers_and_only_answers_are_scored(instruct, model, template):
    messages = [{"role": "system", "content": "one"}, *chat("one", "one", "été", "日本 two")]
    tokenizer, reference = (
        with_template(model.tokenizer, TEMPLATES[template]),
        transformers.AutoTokenizer.from_pretrained(instruct),
    )
    expected = reference.apply_chat_template(messages, chat_template=TEMPLATES[template])["input_ids"]
    ((ids, _),) = answer_examples(Conversation(messages), tokenizer)
    assert (conversation_ids(Conversation(messages), tokenizer), ids.tolist()) == (expected, expected[: len(ids)])
    assert scored_text(tokenizer, Conversation(messages)) == "one<|im_end|>日本 two<|im_end|>"
    assert scored_text(tokenizer, Conversation(messages, unscored=frozenset({2}))) == "日本 two<|im_end|>"


def test_a_space_before_the_end_of_a_turn_is_scored_with_it():
    template = "{% for m in messages %}{{ m.content }}{{ ' </s>' if m.role == 'assistant' else ':' }}{% endfor %}"
    tokenizer = with_template(sentencepiece_like(), template)
    ((ids, scored),) = answer_examples(Conversation(chat("a", " the")), tokenizer)
    assert [tokenizer.backend.id_to_token(token) for token in ids[scored]] == ["▁the", "▁", "</s>"]


def test_segments_need_no_template(trained, tmp_path):
    segments = [{"label": False, "text": "2+2="}, {"label": True, "text": "four"}, {"label": False, "text": "."}]
    assert tarry.evaluate(trained, write_records(tmp_path / "a.jsonl", [{"segments": segments}])).tokens == 4


@torch.no_grad()
def test_the_loss_is_that_of_transformers_on_each_conversation_alone(instruct, model, chats):
    reference, tokenizer = (
        kind.from_pretrained(instruct) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    losses = []
    for line in chats.read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])
        answer = len(messages[1]["content"]) + 1
        losses += torch.nn.functional.cross_entropy(
            reference(ids[None]).logits[0, -answer - 1 : -1], ids[-answer:], reduction="none"
        )
    result = tarry.evaluate(model, chats, against=model, samples=1)
    assert (result.tokens, result.loss) == (len(losses), pytest.approx(float(torch.stack(losses).mean()), 1e-5))
    assert result.uncertainty["cross_entropy"] == pytest.approx(result.loss, 1e-5)
    assert result.against["base_perplexity"] == pytest.approx(result.perplexity, 1e-4)
    assert tarry.evaluate(model, chats, scored_turns="all").tokens > 3 * result.tokens


def test_a_conversation_that_is_too_long_or_has_no_answer_is_reported(model, tmp_path, caplog):
    path = write_records(tmp_path / "a.jsonl", [chat("a", "bc"), chat("a", "b" * 50), chat("a")])
    assert tarry.evaluate(model, path, context=32).tokens == 3
    assert (
        f"1 of 3 conversations are too long, and were left out (the first: {path}, line 2); the longest has 71"
        in caplog.text
    )
    assert "1 of 3 conversations have no answer" in caplog.text
    assert tarry.evaluate(model, path, context=32, too_long="cut").tokens == 3 + 12
    assert "lost their end" in caplog.text
    with pytest.raises(tarry.TarryError, match="2 of 3 conversations are too long"):
        tarry.evaluate(model, path, context=8)


def test_an_empty_or_null_answer_is_not_learned(model, tmp_path, caplog):
    path = write_records(tmp_path / "a.jsonl", [chat("a", None, "b", "cd"), {"prompt": "a", "completion": " "}])
    assert tarry.evaluate(model, path).tokens == 3
    assert "1 of 2 conversations have no answer" in caplog.text


def test_a_table_in_another_encoding_is_not_skipped_beside_plain_text(tmp_path):
    (tmp_path / "a.txt").write_text("Some text")
    (tmp_path / "b.csv").write_text("text\nUn café crème\n", "cp1252")
    with pytest.raises(tarry.TarryError, match=r"b\.csv.*set encoding"):
        TextSource(tmp_path)


def test_documents_and_conversations_can_be_mixed(model, chats, corpus):
    alone = [tarry.evaluate(model, data, context=64) for data in (corpus, chats)]
    both = tarry.evaluate(model, [corpus, chats], context=64)
    assert both.loss * both.tokens == pytest.approx(sum(each.loss * each.tokens for each in alone), 1e-5)


def test_a_model_without_a_template_can_be_given_one(cli, run, chats, instruct, tmp_path):
    status, _, message = cli("train", "--from", run, "--data", chats, "--out", tmp_path / "run")
    assert (status, "no chat template" in message, "plain" in message, (tmp_path / "run").exists()) == (
        2,
        True,
        True,
        False,
    )
    assert "would never stop" in cli("eval", run, "--data", chats, "--chat-template", instruct)[2]
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbf" + PLAIN_TEMPLATE.replace("\n", "\r\n").encode())
    named, in_file = (
        cli("eval", run, "--data", chats, "--chat-template", given, "--json")[1]
        for given in ("plain", tmp_path / "mine.jinja")
    )
    assert json.loads(named)["loss"] == json.loads(in_file)["loss"]
    tarry.train(
        "dense", data=chats, out=tmp_path / "run", chat_template="plain", steps=60, width=32, layers=1, ffn_width=64
    )
    assert tarry.generate(tarry.load(tmp_path / "run"), "Count z", chat=True, temperature=0, max_new_tokens=4) == "lala"


def test_a_given_templates_end_of_turn_stops_generation(tmp_path):
    save_instruct_model(tmp_path, eos_token_id=256)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    base = tarry.Tokenizer.load(tmp_path)
    assert (base.stop_ids, with_template(base, CHATML).stop_ids) == ({256}, {256, 258})


def test_splitting_a_batch_of_conversations_leaves_the_gradient_alone(model, chats):
    rows = torch.nn.utils.rnn.pad_sequence(
        list(tarry.evaluation.windows.text_rows(model, chats, max_tokens=200)), True, -1
    )
    gradients = []
    for accumulation in (1, 3):
        model.zero_grad()
        accumulate_gradients(
            model.train(), rows, next_token_loss, StepSettings(accumulation=accumulation), loss_terms=count_targets
        )
        gradients.append(model.norm.weight.grad.clone())
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("predictive", {"steps": 1}),
        ("channels", {}),
        ("early-exit", {}),
        ("prune", {"budget": 0.67}),
        ("mod", {"steps": 1}),
        ("hybrid", {"keep": 1, "steps": 1, "align_steps": 1, "selection": "sensitivity"}),
    ],
)
def test_every_retrofit_takes_conversations(instruct, model, chats, tmp_path, monkeypatch, method, settings):
    def recording(self, base, rows, real=Comparison.__init__, **options):
        held_out.extend(model.tokenizer.decode(ids[ids >= 0].tolist()) for ids in Batch.of(rows).ids)
        real(self, base, rows, **options)

    held_out = []
    monkeypatch.setattr(Comparison, "__init__", recording)
    result = tarry.retrofit(instruct, method, data=chats, out=tmp_path / "run", device="cpu", **settings)
    records = [chat(*re.findall("Count z*|(?:la)+", text)) for text in held_out]
    path, (base, full, *_) = write_records(tmp_path / "held-out.jsonl", records), result["budgets"]
    assert result["held_out_tokens"] == sum(len(answer["content"]) + 1 for _, answer in records)
    expected = [tarry.evaluate(x, path, budget=1).loss for x in (model, tarry.load(result["folder"], device="cpu"))]
    assert [base["loss"], full["loss"]] == pytest.approx(expected, abs=1e-4)


def test_inspect_takes_a_conversation(cli, instruct, chats):
    def text(*arguments):
        return "".join(
            token["text"] for token in json.loads(cli("inspect", instruct, *arguments, "--json")[1])["tokens"]
        )

    asked, said = (message["content"] for message in json.loads(chats.read_text().splitlines()[2])["messages"])
    assert (
        text("--data", chats, "--record", 3)
        == f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n{said}<|im_end|>\n"
    )
    assert text("Hi", "--chat") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert "has no record 999" in cli("inspect", instruct, "--data", chats, "--record", 999)[2]


@pytest.mark.slow
def test_compare_takes_conversations(chats, tmp_path):
    settings = {"chat_template": "plain", "steps": 4, "seeds": 1, "width": 32, "ffn_width": 64, "layers": 2}
    result = tarry.compare(methods="dense,mod", data=chats, test=chats, out=tmp_path, learning_rates=[0.02], **settings)
    expected = tarry.evaluate(tarry.load(next(tmp_path.glob("runs/dense*"))), chats).loss
    assert result["entrants"][0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_run_that_began_on_one_field_of_its_records_resumes_on_it(tmp_path, caplog):
    path = write_records(tmp_path / "a.jsonl", [{"question": "Which of the two is larger?", "answer": "B"}])
    stored, source = TextSource(path, ReadingSettings(text_field="question")).fingerprint(), TextSource(path)
    assert (
        source.fingerprint() != stored == fingerprint_in_run(source, {"identity": {"text": stored}}, tmp_path / "ids")
    )
    assert (source.has_conversations, "with only the field 'question'" in caplog.text) == (False, True)


def test_what_is_no_part_of_the_rows_is_named(model, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,completion,label,hint\na,bc,True,think hard\na,rude,False,\n")
    assert tarry.evaluate(model, tmp_path / "a.csv").tokens == 3
    assert "['hint'] are no part" in caplog.text
    assert "1 of 2 conversations have the label false" in caplog.text
    with pytest.raises(tarry.TarryError, match="line 1: the chat template ignores its documents"):
        tarry.evaluate(model, write_records(tmp_path / "a.jsonl", [{"messages": PAIR, "documents": [{"text": "a"}]}]))


EDITED_TEMPLATE = f"Be brief. {PLAIN_TEMPLATE}"


def test_an_edited_template_is_noticed_from_scratch_too(chats, tmp_path):
    settings = {"data": chats, "chat_template": str(tmp_path / "t.jinja"), "steps": 1, "width": 32, "layers": 1}
    folders = []
    for template in (EDITED_TEMPLATE, PLAIN_TEMPLATE):
        (tmp_path / "t.jinja").write_text(template)
        report = tarry.compare("dense", out=tmp_path / "comparison", seeds=1, keep_best=True, **settings)
        folders.append(tmp_path / "comparison" / report["runs"][0]["folder"])
    assert [(folder / "chat_template.jinja").read_text() for folder in folders] == [EDITED_TEMPLATE, PLAIN_TEMPLATE]

    for _ in range(2):
        tarry.train("dense", out=tmp_path / "run", **settings)
    (tmp_path / "t.jinja").write_text(EDITED_TEMPLATE)
    with pytest.raises(tarry.TarryError, match="another chat template"):
        tarry.train("dense", out=tmp_path / "run", **settings)


def test_candidates_that_share_a_tokenizer_are_tested_with_their_own_templates(chats, tmp_path, monkeypatch):
    templates, score_on_test = [], measurements.score_on_test

    def recording(model, data):
        templates.append(data.tokenizer.chat_templates["default"])
        return score_on_test(model, data)

    monkeypatch.setattr(measurements, "score_on_test", recording)
    (tmp_path / "t.jinja").write_text(EDITED_TEMPLATE)
    sweep = {"chat_template": ["plain", str(tmp_path / "t.jinja")]}
    settings = {"tokenizer": "bpe", "vocab_size": 270, "steps": 1, "width": 32, "layers": 1}
    tarry.compare("dense", data=chats, out=tmp_path / "out", seeds=1, sweep=sweep, **settings)
    assert templates == [PLAIN_TEMPLATE, EDITED_TEMPLATE]


def test_a_run_does_not_resume_with_an_edited_template(instruct, chats, tmp_path):
    settings = {
        "start_from": instruct,
        "data": chats,
        "out": tmp_path / "run",
        "chat_template": str(tmp_path / "t.jinja"),
    }
    (tmp_path / "t.jinja").write_text(CHATML)
    tarry.train(steps=1, **settings)
    (tmp_path / "t.jinja").write_text(PLAIN_TEMPLATE)
    with pytest.raises(tarry.TarryError, match="holds another run: its chat template"):
        tarry.train(steps=1, **settings)
