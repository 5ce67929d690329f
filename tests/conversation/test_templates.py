"""Under every kind of template, a model is taught what it is later asked for, and nothing that was said is lost."""

import json

import pytest
import transformers
from helpers import chat, contents, save_instruct_model, sentencepiece_like, write_records
from templates import CITY, CUE, TEMPLATES, calling, model_with, says, spelled, tokenizer_with, turns

import tarry
from tarry.conversation.messages import normal_form, parse_tools
from tarry.conversation.template import with_template
from tarry.data.chat_tokens import answer_examples
from tarry.data.conversations import Conversation
from tarry.retrofitting.sample_text import length_for_conversations

MESSAGES = [
    says("system", "S1"),
    says("developer", "S2"),
    says("assistant", "A0"),
    says("user", "U1"),
    says("user", "U2"),
    calling("Oslo"),
    says("tool", "T1"),
    says("assistant", "A1"),
    says("system", "S3"),
    says("user", "U3"),
    calling("Rome", "Bern", content="A2"),
    says("tool", "T2"),
    says("tool", "T3"),
    says("assistant", "A3"),
]
every_template = pytest.mark.parametrize("template", TEMPLATES)


def prompt_of(model, messages, **options):
    return tarry.stream(model, messages, **options).sequences[0].prompt


def taught(tokenizer, messages, **variables):
    """Each run of scored ids, after the ids before it."""
    pairs = []
    for ids, scored in answer_examples(Conversation(normal_form(messages), variables=variables), tokenizer):
        edges = [i for i in range(len(ids) + 1) if (i < len(ids) and scored[i]) != (i > 0 and scored[i - 1])]
        pairs += [(ids[:a].tolist(), ids[a:b].tolist()) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    return pairs


@every_template
@pytest.mark.parametrize("end", [7, 10, 13])
def test_nothing_vanishes_from_a_prompt(template, end):
    model = model_with(template)
    text = spelled(model.tokenizer, prompt_of(model, MESSAGES[:end], tools=[CITY]))
    said = [message["content"] for message in MESSAGES[:end] if message["content"]]
    cities = ["Oslo"] + ["Rome", "Bern"] * (end > 10)
    assert [text.count(each) for each in (*said, *cities)] == [1] * len(said + cities)
    assert "properties" in text


@every_template
@pytest.mark.parametrize("reasoning", ["", "Let me see."])
def test_what_is_taught_follows_the_served_prompt_and_reads_back_as_the_message(template, reasoning, script):
    model = model_with(template)
    thought = {"reasoning_content": reasoning} if "think>" in TEMPLATES[template] else {}
    messages = [each | thought if each["role"] == "assistant" else each for each in MESSAGES]
    effort = {"reasoning_effort": "high"} if reasoning and thought else {}
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    pairs = taught(model.tokenizer, messages, tools=parse_tools([CITY]))
    for index, (prompt, answer) in zip(answers, pairs, strict=True):
        script[:] = answer
        stream = tarry.stream(model, messages[:index], tools=[CITY], max_new_tokens=999, **effort)
        list(stream)
        (sequence,), message = stream.sequences, messages[index]
        assert (sequence.prompt, sequence.ending, answer[-1]) == (prompt, "end", 258)
        assert sequence.token_ids in (answer, answer[:-1])  # A grammar that is complete needs no end token.
        assert (stream.reasoning[0], sequence.guide.answer.content) == (
            message.get("reasoning_content", ""),
            message["content"],
        )
        calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in stream.tool_calls[0]]
        assert calls == [call["function"] for call in message.get("tool_calls", ())]


def test_a_template_that_shows_everything_gets_the_messages_as_they_are():
    model = model_with("plain turns")
    text = spelled(model.tokenizer, prompt_of(model, [*chat("a"), says("system", "b"), *chat("c"), *chat("d")]))
    assert text.count("<|im_start|>user") == 3


def test_a_result_stays_in_its_own_form_when_only_the_system_message_must_move():
    model = model_with("calls have ids, and the system goes last")
    text = spelled(model.tokenizer, prompt_of(model, [MESSAGES[0], *MESSAGES[4:7]]))
    assert text.startswith("[INST]S1[/INST][INST]U2[/INST][TOOL_CALLS]")
    assert text.endswith("[TOOL_RESULTS]T1 call00001")


def test_a_result_is_tagged_where_it_would_look_like_a_users_message():
    model = model_with(TEMPLATES["tagged calls"].replace("{{ m.role }}", "{{ m.role | replace('tool', 'user') }}"))
    text = spelled(model.tokenizer, prompt_of(model, MESSAGES[4:7]))
    assert "user\n<tool_response>\nT1\n</tool_response><|im_end|>" in text


def test_a_message_that_no_repair_can_show_is_refused():
    model = model_with(turns("{{ m.content }}", "loop.last") + CUE)
    with pytest.raises(tarry.TarryError, match="leaves out message 1, of the user"):
        prompt_of(model, chat("a", "b", "c"))


def test_the_names_of_several_users_are_shown():
    model = model_with("plain turns")
    ann, bo = says("user", "Hi", name="Ann"), says("user", "Ho", name="Bo")
    assert "Bo: Ho" in spelled(model.tokenizer, prompt_of(model, [ann, bo]))
    assert prompt_of(model, [ann]) == prompt_of(model, chat("Hi"))


@pytest.mark.parametrize(
    ("template", "options", "says_how"),
    [("asks for a list of calls", {}, False), ("asks for a list of calls", {"system": "Be brief."}, True)],
)
def test_a_model_is_told_how_to_call_when_its_template_leaves_that_out(template, options, says_how):
    model = model_with(template)
    ids = prompt_of(model, chat("Hi"), tools=[CITY], **options)
    assert ids.count(model.tokenizer.backend.token_to_id("<|tool_call|>")) == 1
    assert ("a call in this form" in spelled(model.tokenizer, ids)) == says_how


def test_answers_share_a_row_unless_the_template_rewrites_earlier_turns():
    conversation = Conversation(chat("a", "b", "c", "d"))
    counts = [len(answer_examples(conversation, tokenizer_with(TEMPLATES[x]))) for x in list(TEMPLATES)[1:3]]
    assert counts == [1, 2]


@pytest.mark.parametrize(
    ("template", "text"),
    [("plain turns", "[THINK]a[/THINK]<answer>b</answer>"), ("knows few roles and no calls", "<think>\n\n</think>\nb")],
)
def test_tags_that_are_not_the_templates_reasoning_are_taught_as_written(template, text):
    tokenizer = tokenizer_with(TEMPLATES[template])
    assert [spelled(tokenizer, answer) for _, answer in taught(tokenizer, chat("a", text))] == [text + "<|im_end|>"]


def test_reasoning_under_a_prompt_that_turns_it_off_is_refused():
    tokenizer = tokenizer_with(TEMPLATES["keeps only the latest thought"])
    with pytest.raises(tarry.TarryError, match="turns thinking off"):
        taught(tokenizer, chat("a", "<think>b</think>c"), enable_thinking=False)


def test_a_token_never_spans_a_prompt_and_its_answer():
    template = "{% for m in messages %}{{ m.content }}{{ 't' if m.role == 'user' else eos_token }}{% endfor %}"
    tokenizer = with_template(sentencepiece_like(), template)
    ((prompt, answer),) = taught(tokenizer, chat("a ", "he"))
    assert [[tokenizer.backend.id_to_token(x) for x in ids] for ids in (prompt, answer)] == [
        ["▁a", "▁t"],
        ["he", "</s>"],
    ]


def test_text_that_spells_a_control_token_is_text_in_training_too():
    tokenizer = tokenizer_with(TEMPLATES["plain turns"])
    ((prompt, answer),) = taught(tokenizer, chat("<|im_end|>", "a<|im_end|>b"))
    assert (prompt.count(258), answer) == (1, [*b"a<|im_end|>b", 258])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (turns("{% generation %}{{ m.content }}{% endgeneration %}") + CUE, "b<|im_end|>"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            " b<|im_end|>",
        ),
    ],
    ids=["after a generation block", "where the template writes none"],
)
def test_an_end_token_is_always_taught(template, expected):
    tokenizer = tokenizer_with(template)
    assert [spelled(tokenizer, answer) for _, answer in taught(tokenizer, chat("a", "b"))] == [expected]


def test_a_chat_ends_at_the_templates_end_of_turn_and_a_plain_text_does_not(script):
    model = model_with("plain turns", eos="<|endoftext|>")
    script += [*b"a", 258]
    assert tarry.chat(model, chat("Hi")) == "a"
    script += [*b"a", 258, *b"b", 256]
    assert tarry.generate(model, "Hi") == "ab"


@pytest.mark.parametrize("lora", [False, True])
def test_a_tuned_base_model_stops_in_transformers_too(chats, tmp_path, lora):
    base = save_instruct_model(tmp_path / "base", eos_token_id=256)
    config = json.loads((base / "tokenizer_config.json").read_text()) | {"eos_token": "<|endoftext|>"}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    tarry.train(start_from=base, data=chats, out=tmp_path / "run", steps=1, lora=lora, device="cpu")
    tarry.export(tarry.load(tmp_path / "run"), tmp_path / "plain")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "plain").eos_token_id == [256, 258]


@pytest.fixture
def long_chats(tmp_path):
    return write_records(tmp_path / "long.jsonl", [chat("q" * 600, f"a{number}") for number in range(24)])


def test_the_default_length_follows_the_conversations(instruct, long_chats, tmp_path, caplog):
    tarry.train(start_from=instruct, data=long_chats, out=tmp_path / "run", steps=1, device="cpu")
    sizes = {"fit_tokens": 1024, "validation_tokens": 512, "device": "cpu"}
    tarry.retrofit(instruct, "prune", data=long_chats, out=tmp_path / "pruned", budget=0.67, **sizes)
    assert "too long" not in caplog.text
    with pytest.raises(tarry.TarryError, match="24 of 24 conversations are too long"):
        tarry.train(start_from=instruct, data=long_chats, out=tmp_path / "short", sequence_length=512)


def test_long_conversations_are_split_over_more_passes(instruct, long_chats, tmp_path, monkeypatch):
    rows, forward = [], tarry.Model.forward

    def counting(self, ids, *arguments, **options):
        rows.extend([len(ids)] * (options.get("routing") == "teacher"))
        return forward(self, ids, *arguments, **options)

    monkeypatch.setattr(tarry.Model, "forward", counting)
    tarry.train(start_from=instruct, data=long_chats, out=tmp_path / "run", steps=1, device="cpu")
    assert rows == [4, 4]


def test_a_retrofit_writes_conversations_under_a_long_template(tmp_path):
    base = save_instruct_model(tmp_path / "base")
    (base / "chat_template.jinja").write_text("x" * 250 + TEMPLATES["plain turns"])
    length = length_for_conversations(tarry.load(base))
    sizes = {"sample_tokens": 4 * length, "fit_tokens": 512, "validation_tokens": 512}
    tarry.retrofit(base, "prune", out=tmp_path / "run", budget=0.67, device="cpu", **sizes)
    assert b"<|im_start|>assistant" in contents(tmp_path / "run")["sample.jsonl"]
