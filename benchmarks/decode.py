"""Time float32 decoding at batch 1 in Tarry and in transformers, turn by turn.

python benchmarks/decode.py --data TEXT
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import tarry

PROMPT, DECODED = 16, 64


@torch.no_grad()
def decode(step, cache, ids):
    """Tokens per second, and the last logits."""
    step(ids[:, :PROMPT], cache)
    began = time.perf_counter()
    for position in range(PROMPT, PROMPT + DECODED):
        logits = step(ids[:, position : position + 1], cache).logits
    return DECODED / (time.perf_counter() - began), logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    ours = tarry.load(arguments.model, weights="float32", device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    ids = torch.tensor([ours.tokenizer.encode(arguments.data.read_text(encoding="utf-8")[:4000])])
    engines = {
        "tarry": (lambda new, cache: ours(new, cache=cache, logits="last"), ours.new_cache),
        "transformers": (lambda new, cache: theirs(new, past_key_values=cache, logits_to_keep=1), DynamicCache),
    }
    speeds = {name: [] for name in engines}
    for _ in range(1 + arguments.rounds):
        results = {name: decode(step, new_cache(), ids) for name, (step, new_cache) in engines.items()}
        torch.testing.assert_close(results["tarry"][1], results["transformers"][1], atol=1e-3, rtol=0)
        for name, (speed, _) in results.items():
            speeds[name].append(speed)

    medians = {name: statistics.median(own[1:]) for name, own in speeds.items()}  # the first round warms up
    for name, own in speeds.items():
        print(f"{name:13} {medians[name]:6.1f} tokens/s ({min(own[1:]):.1f} to {max(own[1:]):.1f})")
    print(f"ratio         {medians['tarry'] / medians['transformers']:6.2f} on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
