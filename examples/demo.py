"""Trains a small early-exit model on the text that ships with Python, and shows what each budget costs and saves."""

from pathlib import Path

from tarry.cli.main import main

RUN = "runs/demo-early-exit"

status = main(["train", "--config", str(Path(__file__).with_name("demo.toml")), "--out", RUN])
if status == 0:
    prompt = "The return value of a function"
    print(f"\nA sample at budget 0.8:\n\n{prompt}", end="")
    status = main(["generate", RUN, prompt, "--budget", "0.8", "--max-new-tokens", "90", "--top-k", "40"])
raise SystemExit(status)
