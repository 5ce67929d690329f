"""The one rule for writing: the lock, what is never replaced, and repeating after a kill."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
from helpers import SMALL_RUN, contents, save_instruct_model, write_records

import tarry
import tarry.hf
from tarry.checkpoint import loading
from tarry.cli.main import main
from tarry.engine.engine import Engine

TINY_RUN = SMALL_RUN | {"steps": 2, "layers": 1, "validation_tokens": 64, "parallel": "none"}
SMALL_FIT = {"validation_tokens": 128, "fit_tokens": 128, "sequence_length": 32, "device": "cpu"}
SHORT = ("--max-new-tokens", 3, "--device", "cpu")


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def in_child(function, before_change):
    """Forks, and calls `before_change(event, path)` whenever the child is about to change a file. Returns its id."""
    if process := os.fork():
        return process

    def hook(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"):
            before_change(event, str(arguments[0]))

    try:
        sys.addaudithook(hook)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    os._exit(1)


def is_worth_a_kill(event, path, folder):
    """The runs inside a comparison are killed only as they delete their checkpoints, since `train` covers the rest."""
    if path.is_relative_to(folder / "runs"):
        return event == "os.remove" and path.name == "checkpoint.safetensors"
    has_effect = {"os.remove": path.exists(), "os.rmdir": path.exists(), "os.mkdir": not path.exists()}
    return path.is_relative_to(folder) and has_effect.get(event, True)


def killed_at_each_change(write, root, start=None):
    """Yields a folder for each state in which a kill can leave `write(folder)`. It begins as a copy of `start`."""
    seen = []
    for changes in itertools.count():
        folder, left = root / f"killed-{changes}", iter(range(changes))
        if start:
            shutil.copytree(start, folder)

        def count(event, path, folder=folder, left=left):
            if is_worth_a_kill(event, Path(path), folder) and next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        status = os.waitstatus_to_exitcode(os.waitpid(in_child(partial(write, folder), count), 0)[1])
        if status == 0:
            assert len(seen) > 2
            return
        assert status == -signal.SIGKILL
        if (state := {name: bool(content) for name, content in tree(folder).items()}) not in seen[-1:]:
            seen.append(state)
            yield folder


@pytest.fixture
def small():
    return lambda seed, **more: tarry.build("mod", width=16, layers=2, seed=seed, capacity=0.5 - seed / 4, **more)


@pytest.mark.parametrize("library", ["tarry", "transformers"])
def test_a_killed_save_leaves_the_old_model_or_the_new(small, trained, tmp_path, library):
    def described(folder):
        model = tarry.load(folder, device="cpu")
        return model.fingerprint(), model.tokenizer and model.tokenizer.files

    small(0, tokenizer=trained.tokenizer).save(tmp_path / "old")
    if library == "tarry":
        save = small(1, vocab_size=9).save  # It has no tokenizer, so the old one must go.
    else:
        save = tarry.hf.TarryForCausalLM.wrap(small(1, tokenizer=trained.tokenizer)).save_pretrained
    save(tmp_path / "new")
    old, new = (described(tmp_path / name) for name in ("old", "new"))
    outcomes = []
    for folder in killed_at_each_change(save, tmp_path, start=tmp_path / "old"):
        outcomes.append([old, new].index(described(shutil.copytree(folder, folder.with_suffix(".copy")))))
        save(folder)
        assert tree(folder) == tree(tmp_path / "new")
    assert (outcomes, set(outcomes)) == (sorted(outcomes), {0, 1})


@pytest.mark.parametrize("name", ["quantize", "export"])
def test_a_conversion_is_repeated_after_any_kill_and_after_its_end(instruct, tmp_path, name):
    convert = partial(command, name, instruct, "--out")
    for _ in range(2):
        convert(tmp_path / "whole")
    for folder in killed_at_each_change(convert, tmp_path):
        convert(folder)
        assert tree(folder) == tree(tmp_path / "whole")


@pytest.mark.parametrize("name", ["generate", "inspect"])
def test_a_file_is_written_again_after_any_kill(instruct, tmp_path, name):
    data = write_records(tmp_path / "in.jsonl", [{"text": "a"}, {"text": "b"}])
    options = SHORT if name == "generate" else ("--device", "cpu")

    def write(folder):
        command(name, instruct, "--data", data, "--out", folder / "out.json", *options)

    write(tmp_path / "whole")
    for folder in killed_at_each_change(write, tmp_path):
        write(folder)
        assert tree(folder) == tree(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train", "lora", "retrofit", "compare"])
def test_a_run_is_repeated_after_any_kill(instruct, corpus, tmp_path, name):
    lora = {"start_from": instruct, "lora": True, "steps": 2, "validation_tokens": 64, "sequence_length": 32}
    start = {
        "train": partial(tarry.train, "dense", **TINY_RUN),
        "lora": partial(tarry.train, **lora, device="cpu"),
        "retrofit": partial(tarry.retrofit, instruct, "prune", budget=0.7, **SMALL_FIT),
        "compare": partial(tarry.compare, "dense", seeds=1, **TINY_RUN),
    }[name]

    def run(folder):
        with tarry.use_kernels(False):
            start(data=corpus, out=folder)
        return {name: content if name.endswith(".safetensors") else None for name, content in tree(folder).items()}

    whole = run(tmp_path / "whole")
    for folder in killed_at_each_change(run, tmp_path):
        assert run(folder) == whole


def test_another_comparison_keeps_the_earlier_report(corpus, tmp_path):
    for _ in range(2):
        tarry.compare("dense", data=corpus, out=tmp_path, seeds=1, **TINY_RUN)
    first = {name: content for name, content in contents(tmp_path).items() if name not in ("run.json", ".tarry-lock")}
    assert not (tmp_path / "earlier-reports").exists()
    tarry.compare("dense", data=corpus, out=tmp_path, seeds=2, **TINY_RUN)
    assert [contents(folder) for folder in (tmp_path / "earlier-reports").iterdir()] == [first]
    assert len(json.loads((tmp_path / "report.json").read_text())["runs"]) == 2


@pytest.mark.parametrize("moved", range(4))
def test_a_save_that_tarry_0_1_left_unfinished_opens(small, trained, tmp_path, moved):
    """That release wrote every file under a partial name, and then moved them in this order."""
    old, new = (small(seed, tokenizer=trained.tokenizer) for seed in (0, 1))
    old.save(folder := tmp_path / "folder")
    new.save(tmp_path / "new")
    for index, name in enumerate(["model.safetensors", "tokenizer_config.json", "tokenizer.json", "config.json"]):
        shutil.copy(tmp_path / "new" / name, folder / (name if index < moved else f"{name}.partial"))
    assert tarry.load(folder, device="cpu").fingerprint() == (new if moved else old).fingerprint()


def writers(instruct, corpus):
    return {
        "quantize": ("quantize", instruct),
        "export": ("export", instruct),
        "train": ("train", "--from", instruct, "--data", corpus, "--steps", 1),
        "retrofit": ("retrofit", instruct, "--data", corpus),
        "compare": ("compare", "--data", corpus, "--estimate"),
    }


HOLDS_THE_LOCK = """
import sys
from tarry.outputs import claim_file, claim_folder

with claim_folder(sys.argv[1]), claim_file(sys.argv[2]):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_second_process_is_refused_before_it_loads_anything(cli, instruct, corpus, trained, tmp_path, monkeypatch):
    folder, file = tmp_path / "folder", tmp_path / "out.svg"
    (tmp_path / "link.svg").symlink_to(file)
    monkeypatch.setattr(loading, "_load", lambda *arguments, **options: pytest.fail("it loaded a model"))
    commands = [(*arguments, "--out", folder) for arguments in writers(instruct, corpus).values()]
    commands += [(name, instruct, "text", "--out", file) for name in ("inspect", "parse")]
    commands += [("generate", instruct, "--data", corpus, "--out", tmp_path / "link.svg")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_LOCK, folder, file], **pipes) as holder:
        holder.stdout.readline()
        for arguments in commands:
            status, _, error = cli(*arguments)
            assert (status, "another process is writing" in error) == (2, True), arguments
        for save in (trained.save, tarry.hf.TarryForCausalLM.wrap(trained).save_pretrained):
            with pytest.raises(tarry.TarryError, match="another process is writing"):
                save(folder)
    assert not tree(tmp_path)


def test_a_save_in_progress_is_left_to_its_process(small, tmp_path):
    def stop_before_the_config_moves(event, path):
        if event == "os.rename" and path.endswith("config.json.partial"):
            os.kill(os.getpid(), signal.SIGSTOP)

    model = small(0, vocab_size=9)
    process = in_child(partial(model.save, tmp_path), stop_before_the_config_moves)
    assert os.WIFSTOPPED(os.waitpid(process, os.WUNTRACED)[1])
    try:
        for attempt in (tarry.load, small(1, vocab_size=9).save):
            with pytest.raises(tarry.TarryError, match="another process is writing"):
                attempt(tmp_path)
    finally:
        os.kill(process, signal.SIGCONT)
    assert os.waitpid(process, 0)[1] == 0
    assert tarry.load(tmp_path, device="cpu").fingerprint() == model.fingerprint()


@pytest.mark.parametrize("owner", ["run", "quantize", "export"])
def test_no_command_replaces_anothers_result(cli, run, instruct, corpus, tmp_path, owner):
    folder = tmp_path / "folder"
    if owner == "run":
        shutil.copytree(run, folder)
    else:  # This model differs from the other only in its weights.
        other = tarry.load(instruct, device="cpu")
        other.blocks[1].ffn.up.weight.data[3] *= 2
        tarry.export(other, tmp_path / "other")
        command(owner, tmp_path / "other", "--out", folder)
    before = tree(folder)
    for arguments in writers(instruct, corpus).values():
        status, _, error = cli(*arguments, "--out", folder)
        assert (status, f"{folder} holds" in error, tree(folder) == before) == (2, True, True), arguments


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, chats):
    base = tmp_path_factory.mktemp("adapter") / "base"
    tarry.load(save_instruct_model(base.with_name("plain")), device="cpu").save(base)
    tarry.train(start_from=base, lora=True, data=chats, out=base.with_name("run"), steps=2, validation_tokens=64)
    return base.with_name("run")


def test_saving_never_replaces_a_runs_result(run, adapter, trained, tmp_path):
    for source in (run, adapter):
        before = contents(folder := shutil.copytree(source, tmp_path / source.name))
        for save in (trained.save, tarry.hf.TarryForCausalLM.wrap(trained).save_pretrained):
            with pytest.raises(tarry.TarryError, match="holds a run"):
                save(folder)
        assert contents(folder) == before


def test_a_model_is_saved_over_itself_and_beside_its_checkpoints(trained, tmp_path):
    (tmp_path / "run.json").write_text('{"written by": "another tool"}')
    trained.save(tmp_path / "checkpoint")
    model = tarry.load(tmp_path / "checkpoint", device="cpu")
    model.default_budget = 0.9
    for folder in (tmp_path / "checkpoint", tmp_path, tmp_path):
        model.save(folder)
        assert tarry.load(folder).default_budget == 0.9


@pytest.mark.parametrize("spelling", ["../base", "link", "~/../base/."])
def test_a_merge_never_replaces_its_base(cli, adapter, tmp_path, monkeypatch, spelling):
    before = tree(base := adapter.with_name("base"))
    monkeypatch.chdir(tmp_path if spelling == "link" else adapter)
    monkeypatch.setenv("HOME", str(adapter))
    (tmp_path / "link").symlink_to(base)
    merged = tarry.load(adapter, device="cpu")
    wrapped, converted = tarry.hf.TarryForCausalLM.from_pretrained(adapter), tarry.convert(merged, "mod")
    for save in (merged.save, converted.save, wrapped.save_pretrained, partial(tarry.export, merged)):
        with pytest.raises(tarry.TarryError, match="overlaps this command's input"):
            save(spelling)
    for name in ("quantize", "export"):
        assert "overlaps this command's input" in cli(name, adapter, "--out", spelling)[2]
    assert tree(base) == before


@pytest.mark.parametrize(
    ("data", "out"),
    [
        ("data/a.json", "data/../data/a.json"),
        ("data/a.json", "symbolic.json"),
        ("data/a.json", "hard.json"),
        ("data", "data/new/answers.json"),
        ("data/*.json", "data/b.json"),
        ("data/a.json", "model/config.json"),
        ("data/a.json", "model/special_tokens_map.json"),
    ],
)
@pytest.mark.parametrize("name", ["generate", "inspect"])
def test_a_file_is_never_written_among_its_inputs(cli, instruct, tmp_path, monkeypatch, name, data, out):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(instruct, "model")
    Path("data").mkdir()
    write_records(Path("data/a.json"), [{"text": "a"}])
    Path("symbolic.json").symlink_to("data/a.json")
    Path("hard.json").hardlink_to("data/a.json")
    before = tree(tmp_path)
    status, _, error = cli(name, "model", "--data", data, "--out", out)
    assert (status, "overlaps this command's input" in error, tree(tmp_path) == before) == (2, True, True)


def test_a_run_may_lie_within_its_data(corpus, tmp_path):
    shutil.copy(corpus, tmp_path)
    first, second = (tarry.train("dense", data=tmp_path, out=tmp_path / "runs" / "a", **TINY_RUN) for _ in range(2))
    assert json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def test_a_users_files_are_not_taken_for_a_killed_runs(corpus, tmp_path):
    (tmp_path / "sample.jsonl").write_text("mine")
    for _ in range(2):
        with pytest.raises(tarry.TarryError, match="holds other files"):
            tarry.train(data=corpus, out=tmp_path, **TINY_RUN)
    assert tree(tmp_path) == {"sample.jsonl": b"mine"}


@pytest.mark.parametrize("suffix", ["html", "svg", "png", "csv", "json"])
def test_an_inspection_replaces_only_an_inspection(trained, tmp_path, suffix):
    path, saved = tmp_path / f"file.{suffix}", []
    for text in ("The cat", "A dog"):
        tarry.save_inspection(inspection := tarry.inspect(trained, text), path)
        saved.append(path.read_bytes())
    assert saved[0] != saved[1]
    path.write_text("a report")
    with pytest.raises(tarry.TarryError, match="did not write"):
        tarry.save_inspection(inspection, path)
    assert tree(tmp_path) == {path.name: b"a report"}


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf"])
def test_a_drawing_replaces_only_a_drawing(trained, tmp_path, suffix):
    model, path = tarry.build("on-lstm", width=8, tokenizer=trained.tokenizer), tmp_path / f"trees.{suffix}"
    for text in ("The cat sees rain.", "A dog likes tea."):
        tarry.parse(model, text, out=path)
    path.write_text("a figure")
    with pytest.raises(tarry.TarryError, match="did not write"):
        tarry.parse(model, "The cat", out=path)
    assert tree(tmp_path) == {path.name: b"a figure"}


@pytest.mark.parametrize("change", ["field", "template", "end token"])
def test_answers_resume_only_for_the_same_records_and_tokenizer(cli, instruct, tmp_path, change):
    model, out = shutil.copytree(instruct, tmp_path / "model"), tmp_path / "out.jsonl"
    data = write_records(tmp_path / "in.jsonl", [{"prompt": "a", "id": 1}, {"prompt": "b", "id": 2}])
    arguments = ("generate", model, "--chat", "--data", data, "--out", out, *SHORT)
    command(*arguments)
    out.write_bytes(first_line := out.read_bytes().splitlines(keepends=True)[0])
    if change == "field":
        data.write_text(data.read_text().replace("1", "3"))
    elif change == "template":
        (model / "chat_template.jinja").write_text("{{ messages[0].content }}:")
    else:
        (model / "generation_config.json").write_text('{"eos_token_id": [97, 258]}')
    status, _, error = cli(*arguments)
    assert (status, "choose another --out" in error, out.read_bytes()) == (2, True, first_line)


def test_input_that_changes_during_a_run_does_not_reach_it(cli, instruct, tmp_path, monkeypatch):
    records = [{"prompt": "a", "note": f"{index:5000}"} for index in range(300)]
    data, out = write_records(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"

    def emptying_step(self, real=Engine.step):
        data.write_text("")
        return real(self)

    monkeypatch.setattr(Engine, "step", emptying_step)
    command("generate", instruct, "--data", data, "--out", out, "--max-new-tokens", 1)
    assert [json.loads(line)["input"] for line in out.read_text().splitlines()] == records
