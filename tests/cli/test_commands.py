import io
import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SMALL_RUN, as_flags

import tarry
from tarry.checkpoint.networks import NETWORKS
from tarry.cli.config_file import read_config
from tarry.cli.main import main


def test_settings_come_from_the_preset_then_the_file_then_set_then_flags(cli, corpus, tmp_path):
    config = 'method = "mod"\nwidth = 16\n[train]\nsteps = 5\nseed = 3\n[mod]\ncapacity = 0.25\nrouted_layers = [0]\n'
    (tmp_path / "a.toml").write_text(config, "utf-16")
    overrides = as_flags({"capacity": 0.75, "context": 16, "steps": 4, "validation_tokens": 64})
    out = tmp_path / "run"
    status, printed, _ = cli(
        "train", "--data", corpus, "--out", out, "--config", tmp_path / "a.toml", *overrides, "--steps", 3, "--json"
    )
    assert (status, json.loads(printed)["steps"]) == (0, 3)
    config = tarry.load(out).config
    assert (config.shape.layers, config.shape.width) == (4, 16)
    assert (config.settings["mod"].capacity, config.settings["mod"].routed_layers) == (0.75, (0,))


def test_the_demos_settings_train_on_the_built_in_text_and_print_the_table(cli, tmp_path):
    flags = as_flags(SMALL_RUN)
    status, printed, progress = cli("train", "--config", ROOT / "examples" / "demo.toml", "--out", tmp_path, *flags)
    assert status == 0
    assert "tokens/s (native)" in printed
    assert [line.split()[0] for line in printed.splitlines()[-6:]] == ["1.00", "0.90", "0.80", "0.70", "0.60", "0.50"]
    assert "8/8" in progress


def test_eval(cli, run, trained, corpus):
    arguments = ["eval", run, "--data", corpus, "--context", 32, "--max-tokens", 320, "--device", "cpu"]
    result = json.loads(cli(*arguments, "--budget", 0.8, "--json")[1])
    assert {"tokens", "loss", "perplexity", "bits_per_byte", "budget_realised", "kv_bytes_per_token"} < set(result)
    assert result["loss"] == tarry.evaluate(trained, corpus, budget=0.8, context=32, max_tokens=320).loss
    assert f"{result['budget_realised']:.3f} (0.8 requested)" in cli(*arguments, "--budget", 0.8)[1]
    assert "diagnostic" in cli(*arguments, "--teacher")[1]
    assert "KL divergence  0.0000\nsame top token 100.0%" in cli(*arguments, "--budget", 1, "--against", run)[1]


def test_generate(cli, run, trained):
    options = ["--max-new-tokens", 20, "--seed", 4, "--budget", 0.7, "--top-k", 5, "--device", "cpu"]
    expected = tarry.generate(trained, ["The", "A dog"], max_new_tokens=20, seed=4, budget=0.7, top_k=5)
    status, printed, error = cli("generate", run, "The", *options)
    assert (status, printed) == (0, expected[0] + "\n")
    assert "(0.7 requested)" in error
    batch = json.loads(cli("generate", run, "The", "A dog", *options, "--json")[1])
    assert [row["text"] for row in batch["continuations"]] == expected


def test_methods(cli):
    described = json.loads(cli("methods", "--json")[1])
    assert [method["name"] for method in described] == [*tarry.methods(), *NETWORKS]
    assert all(method["source"] and all(setting["help"] for setting in method["settings"]) for method in described)
    assert "capacity = 0.5" in cli("methods", "sdt")[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --data empty.txt", "no text in empty.txt"),
        ("train --data short.txt", "too short"),
        ("train --data gone.txt", "no file gone.txt"),
        ("train --data binary.txt", "not a text file"),
        ("train --data nothing", "no text in nothing"),
        ("train --data CORPUS --out short.txt", "cannot make the folder"),
        ("train --set stpes=3", "nearest is 'steps'"),
        ("train --set sdt.capacty=1", "nearest is 'sdt.capacity'"),
        ("train --method mod --set beta_end=3", "no setting 'beta_end'"),
        ("train --set method=", "no method ''"),
        ("train --set steps", "--set steps=VALUE"),
        ("train --set steps=true", "steps cannot be True"),
        ("train --steps 0", "steps cannot be 0"),
        ("train --steps many", "--steps"),
        ("train --setps 3", "--steps"),
        ("train --set vocab_size=999", "fixed by the tokenizer"),
        ("train --set sequence_length=999", "context"),
        ("train --set device=gpu", "cannot use the device 'gpu'"),
        ("train --data CORPUS --set tokenizer=byte", "none of bytes, bpe, greedtok"),
        ("train --config short.txt", "not valid TOML"),
        ("train --config gone.toml", "cannot read gone.toml"),
        ("train --from RUN --set size=small", "size is fixed"),
        ("eval RUN --data CORPUS --budget 0.1", "to 1"),
        ("eval RUN --data CORPUS --context 65", "2 to 64"),
        ("eval RUN --data CORPUS --max-tokens -1", "max_tokens"),
        ("eval RUN --data CORPUS --weights int3", "choose from auto, float32"),
        ("eval RUN --data empty.txt", "too short"),
        ("eval RUN", "--data"),
        ("eval ./gone --data CORPUS", "no folder ./gone"),
        ("eval nothing --data CORPUS", "has no config.json"),
        ("generate RUN " + "x" * 65, "beyond the model's context"),
        ("generate RUN x --budget 2", "out of reach"),
        ("generate RUN x --temperature -1", "temperature"),
        ("generate RUN x --top-p 0", "top_p"),
        ("generate RUN \udcff", "not valid Unicode"),
        ("methods sdt2", "nearest is 'sdt'"),
        ("trian", "trian"),
    ],
    ids=ascii,
)
def test_a_mistake_gets_one_line_and_status_2_and_leaves_nothing(
    cli, run, corpus, tmp_path, monkeypatch, command, cause
):
    monkeypatch.chdir(tmp_path)
    for name, text in {"empty.txt": "", "short.txt": "too short", "binary.txt": "\0" * 9}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "nothing").mkdir()
    before = set(tmp_path.rglob("*"))
    status, printed, error = cli(*({"RUN": run, "CORPUS": corpus}.get(word, word) for word in command.split()))
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert set(tmp_path.rglob("*")) == before


def test_running_out_of_memory_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(tarry, "load", lambda *arguments, **options: torch.empty(2**60, dtype=torch.uint8))
    assert cli("generate", "any", "text")[::2] == (
        2,
        "tarry: error: out of memory; use shorter sequences, more gradient accumulation or a smaller model\n",
    )


def test_a_terminal_that_knows_only_ascii_still_gets_its_result(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["methods", "eve"]) == 0
    assert b"Where ? starts" in terminal.buffer.getvalue()


def test_the_shell_completes_commands_and_options():
    def completions(line):
        shell = {"_TARRY_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return subprocess.check_output([sys.executable, "-m", "tarry"], env=os.environ | shell, text=True).split()

    assert completions("tarry ret") == ["retrofit"]
    assert completions("tarry train --ten") == ["--tensorboard"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "ré glages.toml").write_text(
        '\n# é\n[data]\n\ntext_field = "résumé"\n', encoding, newline="\r\n"
    )
    assert read_config(path) == {"data": {"text_field": "résumé"}}
