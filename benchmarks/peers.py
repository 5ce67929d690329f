"""Time Tarry, llama.cpp and transformers on one dense model, turn by turn.

    pip install gguf llama-cpp-python    # from source, so that it is compiled for this processor
    python benchmarks/peers.py --data wikitext2-test.txt

llama.cpp runs with and without its flash attention, and is credited with the faster.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from llama_engine import LlamaEngine, write_gguf
from transformers import AutoModelForCausalLM, DynamicCache

import tarry
from tarry.evaluation.bench import spread_rows
from tarry.evaluation.machine import describe_device
from tarry.evaluation.timing import Range, TimedModel, time_in_turns

NEW_TOKENS = 64
FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}
# What is timed, the context before it, and the weights.
CASES = [("decode", 16, list(FORMATS)), ("decode", 2048, ["int8"]), ("prefill", 512, list(FORMATS))]


class TransformersEngine:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def prefill(self, ids):
        self.cache = DynamicCache()
        return self.model(ids, past_key_values=self.cache, logits_to_keep=1).logits

    def decode(self, ids):
        for column in ids.split(1, dim=1):
            logits = self.model(column, past_key_values=self.cache).logits
        return logits


def check_agreement(engines, ids, context):
    """This is the warm-up too. Rounded weights move the predictions a little; a wrong conversion would ruin them."""
    predictions = {}
    for name, engine in engines.items():
        engine.prefill(ids[:, :context])
        predictions[name] = torch.as_tensor(engine.decode(ids[:, context : context + 2])).flatten().log_softmax(-1)
    reference = next(iter(predictions.values()))
    for name, prediction in predictions.items():
        if not (divergence := float(reference.exp() @ (reference - prediction))) < 0.1:
            raise SystemExit(f"{name} disagrees with the first engine, by a KL divergence of {divergence:.2f}")


def let_threads_sleep():
    time.sleep(0.03)  # each library's idle threads spin for a while, on the cores that the next one needs


def cell(values, digits):
    return "{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(digits, *Range.of(values))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    models = {weights: tarry.load(arguments.model, weights=weights, device="cpu") for weights in FORMATS}
    base, reference_engine = models["float32"], TransformersEngine(arguments.model)
    text = torch.tensor(base.tokenizer.encode(arguments.data.read_text(encoding="utf-8")))
    print(f"{describe_device(base.device)}: tokens per second, as the median of {arguments.rounds} and the range\n")
    print("| | weights | Tarry | llama.cpp | transformers | Tarry ÷ the faster peer |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        files = {weights: write_gguf(base, Path(folder), kind) for weights, kind in FORMATS.items()}
        for phase, context, storages in CASES:
            engines = {("tarry", weights): TimedModel(models[weights]) for weights in storages}
            for weights in storages:
                for flash in (False, True):
                    engines["llama", weights, flash] = LlamaEngine(files[weights], context + NEW_TOKENS, flash)
            if "float32" in storages:
                engines["transformers"] = reference_engine
            rows = spread_rows(text, arguments.rounds, context + NEW_TOKENS)[:, None]
            check_agreement(engines, rows[0], context)
            tokens, rows = (context, rows[..., :context]) if phase == "prefill" else (NEW_TOKENS, rows)
            times = time_in_turns(list(engines.values()), rows, context, between=let_threads_sleep)
            speeds = {
                name: [tokens / x for x in getattr(seconds, phase)]
                for name, seconds in zip(engines, times, strict=True)
            }
            for weights in storages:
                llama = max((speeds["llama", weights, flash] for flash in (False, True)), key=Range.of)
                peers = [llama, speeds["transformers"]] if weights == "float32" or phase == "prefill" else [llama]
                ratios = [a / b for a, b in zip(speeds["tarry", weights], max(peers, key=Range.of), strict=True)]
                cells = [cell(speeds["tarry", weights], 0), cell(llama, 0)]
                cells += [cell(peers[1], 0) if weights == "float32" else "", cell(ratios, 2)]
                title = f"prefill {context}" if phase == "prefill" else f"decode after {context:,}"
                print(f"| {title} | {weights} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
