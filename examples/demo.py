"""Trains a small SDT on the text that ships with Python, then prints its loss and speed by budget, and a sample."""

from pathlib import Path

from tarry.cli.main import main

RUN = "runs/demo"

status = main(["train", "--config", str(Path(__file__).with_name("demo.toml")), "--out", RUN])
if status == 0:
    prompt = "The return value of a function"
    print(f"\nA sample at budget 0.8:\n\n{prompt}", end="")
    status = main(["generate", RUN, prompt, "--budget", "0.8", "--max-new-tokens", "100", "--top-k", "40"])
raise SystemExit(status)
