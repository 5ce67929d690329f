"""`tarry generate` and `tarry chat`."""

import io
import json
import signal
import subprocess
import sys

import pyarrow
import pytest
from filelock import FileLock
from helpers import chat, write_records
from pyarrow import parquet

import tarry
from tarry.cli.conversation import Conversation
from tarry.engine.engine import Engine
from tarry.generation.text import Generation

SHORT = ("--max-new-tokens", 8)


def continuations(cli, *arguments):
    status, printed, error = cli("generate", *arguments, "--json")
    assert status == 0, error
    return json.loads(printed)["continuations"]


def test_a_prompt_is_taken_as_typed(cli, run):
    prompts = [r"Q: Why?\nA:", "Q: Why?\nA:", r"$\nabla f$"]
    assert [result["prompt"] for result in continuations(cli, run, *prompts, *SHORT)] == prompts


def test_arguments_are_taken_as_people_type_them(cli, run):
    (result,) = continuations(cli, run, "a", "--stop", r"\n", "--logit-bias", "10=100")
    assert (result["text"], result["ending"]) == ("", "stop")
    typed = continuations(cli, run, "a", "--weights", "INT8", "--device", "CPU", "--budget", "80%")
    assert typed == continuations(cli, run, "a", "--weights", "int8", "--budget", "0.8")


def test_a_random_seed_is_new_and_can_be_repeated(cli, instruct):
    (_, first, note), (_, second, _) = (cli("generate", instruct, "a", "--seed", "Random") for _ in range(2))
    assert cli("generate", instruct, "a", "--seed", note.split()[4])[1] == first != second


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"\x1b\x1b"), (False, "\x1b\x1b")])
def test_control_codes_are_text_on_a_terminal_only(cli, run, monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert cli("generate", run, "a", "--logit-bias", "27=100", "--max-new-tokens", 2)[1] == shown + "\n"


def test_a_schema_is_given_inline_or_in_a_file(cli, instruct, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["é"]}', "utf-16")
    for schema in ('{"enum": ["é"]}', tmp_path / "schema.json"):
        assert [x["text"] for x in continuations(cli, instruct, "a", "--json-schema", schema, "-n", 2)] == ['"é"'] * 2


def texts(lines):
    return [json.loads(line)["choices"][0]["text"] for line in lines.splitlines()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "\ufeffA long one, é\r\n\r\nB\r\nB"),
        ("prompts.csv", 'id,Prompt\n1,"A long one, é"\n2,B\n3,B\n'),
        ("lone.csv", "Prompt\nA long one, é\nB\nB\n"),
        ("labelled.csv", 'prompt,kind\n"A long one, é",x\nB,x\nB,y\n'),
        ("content.jsonl", '{"content": "A long one, é"}\n{"content": "B"}\n{"content": "B"}\n'),
        ("prompts.json", '["A long one, é", "B", "B"]'),
        ("prompts.jsonl", '{"question": "A long one, é", "answer": "x"}\n{"text": "B"}\n{"prompt": "B", "id": 1}\n'),
    ],
)
def test_a_file_gives_the_texts_of_its_prompts_in_order(cli, instruct, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    status, printed, _ = cli("generate", instruct, "--data", tmp_path / name, *SHORT)
    expected = tarry.generate(tarry.load(instruct), ["A long one, é", "B", "B"], max_new_tokens=8)
    assert (status, texts(printed)) == (0, expected)


@pytest.mark.parametrize("name", ["in.parquet", "in.parquet.gzip"])
def test_a_parquet_record_is_returned_whole(cli, instruct, tmp_path, name):
    records = [{"id": 7, "text": "a"}]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / name, compression="gzip")
    assert json.loads(cli("generate", instruct, "--data", tmp_path / name, *SHORT)[1])["input"] == records[0]


def test_a_named_field_is_the_prompt_even_if_it_is_the_default(cli, instruct, tmp_path):
    data = write_records(tmp_path / "in.jsonl", [{"question": "A", "text": "B"}])
    printed = cli("generate", instruct, "--data", data, "--text-field", "text", *SHORT)[1]
    assert texts(printed) == tarry.generate(tarry.load(instruct), ["B"], max_new_tokens=8)


def test_a_records_template_variables_add_to_the_commands(cli, instruct, tmp_path):
    model = tarry.load(instruct)
    model.tokenizer = tarry.Tokenizer(
        model.tokenizer.files | {"chat_template.jinja": b"{{ x }}{{ y }}{{ messages[0].content }}"}
    )
    model.save(tmp_path / "model")
    data = write_records(tmp_path / "in.jsonl", [{"messages": chat("a"), "chat_template_kwargs": {"y": "c"}}])
    flags = ("--chat", "--chat-template-kwargs", '{"x": "a", "y": "b"}', *SHORT)
    printed = cli("generate", tmp_path / "model", "--data", data, *flags)[1]
    assert texts(printed) == tarry.generate(model, ["aca"], max_new_tokens=8)


@pytest.mark.parametrize("command", ["generate", "eval"])
def test_a_record_cannot_set_the_templates_own_arguments(cli, instruct, tmp_path, command):
    record = {"messages": chat("a", "b"), "chat_template_kwargs": {"tokenizer": 1}}
    status, _, error = cli(command, instruct, "--data", write_records(tmp_path / "in.jsonl", [record]))
    assert (status, "line 1: chat_template_kwargs cannot set tokenizer" in error) == (2, True)


def test_a_conversation_in_a_file_is_answered_without_its_last_answer(cli, instruct, tmp_path):
    records = [{"messages": chat("a", "b", "c", "the reference")}, {"messages": chat("a")}]
    printed = cli("generate", instruct, "--data", write_records(tmp_path / "in.jsonl", records), *SHORT)[1]
    assert texts(printed) == tarry.generate(tarry.load(instruct), [chat("a", "b", "c"), chat("a")], max_new_tokens=8)
    assert [json.loads(line)["input"] for line in printed.splitlines()] == records


def test_a_file_resumes_from_any_byte_and_never_overwrites_other_results(cli, instruct, tmp_path):
    data, out = tmp_path / "prompts.txt", tmp_path / "out" / "results.jsonl"
    data.write_text("a\nb\na\nc\n")
    command = ("generate", instruct, "--data", data, "--out", out, *SHORT)
    assert cli(*command)[0] == 0
    whole = out.read_bytes()
    second = whole.index(b"\n") + 1
    for size, done in ((3, 0), (second - 1, 0), (second, 1), (second + 40, 1), (len(whole), 4)):
        out.write_bytes(whole[:size])
        assert (json.loads(cli(*command, "--json")[1])["resumed_at"], out.read_bytes()) == (done, whole)
    for content, more in ((whole, ("--seed", 1)), (b"my notes", ())):
        out.write_bytes(content)
        status, _, error = cli(*command, *more)
        assert (status, "choose another --out" in error, out.read_bytes()) == (2, True, content)
    with FileLock(out.with_name(".results.jsonl.lock")):
        assert "another process" in cli(*command)[2]


def test_a_bad_prompt_is_refused_before_any_is_answered(cli, instruct, tmp_path):
    data = write_records(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "a" * 2000}])
    status, _, error = cli("generate", instruct, "--data", data, "--out", tmp_path / "out.jsonl")
    assert (status, "line 2: the prompt has 2000 tokens" in error, (tmp_path / "out.jsonl").exists()) == (
        2,
        True,
        False,
    )


@pytest.fixture
def turns(monkeypatch):
    """The sequence of each answer."""
    seen, start = [], Generation.__init__

    def record(self, *arguments):
        start(self, *arguments)
        seen.extend(self.sequences)

    monkeypatch.setattr(Generation, "__init__", record)
    return seen


def test_chat_remembers_earlier_turns_without_reading_them_again(cli, instruct, monkeypatch, turns):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\n/usr/bin is what?\n/nothing\n/CLEAR\nHi\n/exit\nunread\n"))
    status, printed, notes = cli("chat", instruct, "--temperature", 0, *SHORT)
    model = tarry.load(instruct)
    first = tarry.chat(model, chat("Hi"), temperature=0, max_new_tokens=8)
    second = tarry.chat(model, chat("Hi", first, "/usr/bin is what?"), temperature=0, max_new_tokens=8)
    assert (status, printed) == (0, f"{first}\n{second}\n{first}\n")
    assert turns[1].reused_tokens >= len(turns[0].prompt)
    assert (notes.count("budget 1.000"), "there is no command /nothing" in notes) == (3, True)


def test_a_cleared_chat_and_a_repeated_record_sample_anew(cli, instruct, monkeypatch, turns, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n/clear\nHi\n"))
    cli("chat", instruct, *SHORT)
    assert turns[0].token_ids != turns[1].token_ids
    data = write_records(tmp_path / "in.jsonl", [{"messages": chat("a"), "chat_template_kwargs": {"x": 1}}] * 2)
    assert len(set(texts(cli("generate", instruct, "--data", data, *SHORT)[1]))) == 2


def test_the_budget_changes_in_a_chat(trained, monkeypatch, capsys, turns):
    trained.tokenizer = tarry.Tokenizer(
        trained.tokenizer.files | {"chat_template.jinja": b"{{ messages | join(attribute='content') }}"}
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("/budget 90%\na\n/budget 0.01\n/budget x\nb\n/budget 1\nc\n"))
    Conversation(trained, 0.8, {"chat": True, "max_new_tokens": 4}).run()
    assert [turn.options.budget for turn in turns] == [0.9, 0.9, 1]
    assert capsys.readouterr().err.count("error") == 2


def test_ctrl_c_stops_the_answer_only(cli, instruct, monkeypatch, turns):
    step = Engine.step

    def interrupt_once(engine):
        if len(turns) == 1 and len(turns[0].token_ids) == 20:
            signal.raise_signal(signal.SIGINT)
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupt_once)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nGo on\n"))
    status, _, notes = cli("chat", instruct, "--seed", 1, "--max-new-tokens", 30, "--no-speculate")
    assert (status, [turn.ending for turn in turns], "21 tokens, stopped" in notes) == (
        0,
        ["cancelled", "length"],
        True,
    )
    assert turns[1].reused_tokens >= len(turns[0].prompt)


def test_a_chat_that_outgrows_the_context_drops_its_oldest_turns(cli, instruct, monkeypatch, turns):
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(letter * 300 + "\n" for letter in "abcd") + "e" * 2000))
    status, _, notes = cli("chat", instruct, "--seed", 1, *SHORT)
    assert (status, len(turns), "no longer sees the first 6" in notes, "shorten it" in notes) == (0, 4, True, True)
    assert ord("b") not in turns[-1].prompt


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_a_flags_help_is_its_fields_docstring(cli, command):
    text = " ".join(cli(command, "--help")[1].split())
    assert ("Draft tokens from the" in text, "{field}" in text) == (True, False)


def test_the_list_of_commands_imports_no_settings():
    script = "import sys; from tarry.cli.main import main; main(['--help']); sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
