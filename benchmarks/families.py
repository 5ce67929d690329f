"""Measure the adaptive families. For a real mixture of experts against llama.cpp, give lowbit.py its name.

    python benchmarks/families.py experts hybrid --test wikitext2-test.txt --out runs/families

experts  a budget for experts, against a smaller fixed top-k of the same cost
hybrid   a random model of Qwen3.5-0.8B's shape, against llama.cpp and against the same shape with attention throughout
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import lowbit
import torch
from common import print_header, print_row, spread_windows

import tarry
from tarry.data.tokenizing import byte_tokenizer
from tarry.evaluation.machine import describe_device
from tarry.evaluation.timing import TimedModel, time_in_turns, warm_up
from tarry.model.core.layers import ranks
from tarry.model.core.losses import detached_kl_divergences

QWEN3_5 = {"vocab_size": 248_320, "width": 1024, "layers": 24, "heads": 8, "kv_heads": 2, "head_size": 256}
QWEN3_5 |= {"ffn_width": 3584, "context": 4096, "tied": True, "attention_gate": True, "rope_size": 64}
DELTA = {"mixer_layers": [x for x in range(24) if (x + 1) % 4], "state_heads": 16, "key_heads": 16, "state_size": 128}
# A low-bit head reads more of its rows where logits are flat, so those of a random model get a real one's spread.
LOGIT_STD = 3.0


def top_k(count, rescales, site, layout, tensors):
    if (gates := tensors.get("expert_gates")) is None:
        return {}
    gates = gates * (ranks(gates) < count)
    return {"expert_gates": gates / gates.sum(1, keepdim=True) if rescales else gates}


def experts(arguments):
    out = arguments.out / "adaptive-experts"
    tarry.retrofit(arguments.model, "adaptive-experts", out=out, progress=True)
    model = tarry.load(out, device="cpu")
    ids = torch.tensor(model.tokenizer.encode(arguments.test.read_text(encoding="utf-8")))
    rows, choice = spread_windows(ids, 512, arguments.test_tokens), model.blocks[0].ffn.choice
    exact = model(rows, budget=1, logits="none").hidden.flatten(0, 1)

    def divergence(output):
        return f"{detached_kl_divergences(model.head, output.hidden.flatten(0, 1), exact).mean():.3f}"

    print_header("experts", "budget", "realised", "KL divergence", "fixed top-k", "the same, not rescaled")
    for count in range(choice.active - 1, choice.active // 2 - 1, -1):
        budget = 1 - (choice.active - count) * choice.macs * len(model.blocks) / model.depth.full_macs
        priced = model(rows, budget=budget, logits="none")
        fixed = (model(rows, budget=1, logits="none", tap=partial(top_k, count, x)) for x in (True, False))
        print_row(str(count), f"{budget:.3f}", f"{priced.cost.budget:.3f}", *map(divergence, (priced, *fixed)))


def random_model(arguments, name, method, settings):
    """Returns the folders of the model, and of its low-bit form."""
    exact, narrow = arguments.out / name, arguments.out / f"{name}-4.4-bits"
    if not (exact / "config.json").exists():
        model = tarry.build(method, tokenizer=byte_tokenizer(), **QWEN3_5 | settings)
        model.norm.weight.fill_(LOGIT_STD / model.head.weight.norm(dim=1).mean())
        model.save(exact)
    tarry.quantize(
        exact, out=narrow, bits=4.4, data=arguments.test, fit_tokens=512, validation_tokens=64, progress=True
    )
    return exact, narrow


def hybrid(arguments):
    from llama_engine import gguf_file, let_threads_sleep

    exact, narrow = random_model(arguments, "hybrid", "deltanet", DELTA)
    paths = {"hybrid": narrow, "attention throughout": random_model(arguments, "attention", "dense", {})[1]}
    engines = {(name, None): TimedModel(tarry.load(path, device="cpu")) for name, path in paths.items()}
    for kind in lowbit.PEERS:
        peers = lowbit.peer_engines(kind, gguf_file(str(exact), arguments.out, kind), 1024)
        engines |= {(kind, nth): engine for nth, engine in enumerate(peers)}
    ids = torch.randint(256, (arguments.rounds, 1, 512 + 32), generator=torch.Generator().manual_seed(0))
    for engine in engines.values():
        warm_up(engine, ids[0, :, :20], 16)
    times = time_in_turns(list(engines.values()), ids, 512, let_threads_sleep)
    print_header("tokens/s, and the hybrid's ÷ this", "prefill of 512", "decoding after it")
    for (name, flash), own in zip(engines, times, strict=True):
        parts = (512, own.prefill, times[0].prefill), (32, own.decode, times[0].decode)
        cells = (f"{n / statistics.median(x):.1f} ({lowbit.median_ratio(x, ours):.2f})" for n, x, ours in parts)
        print_row(name + ", flash attention" * bool(flash), *cells)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=["experts", "hybrid"])
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--test-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(f"On {describe_device(torch.device('cpu'))}")
    for name in arguments.experiments:
        {"experts": experts, "hybrid": hybrid}[name](arguments)


if __name__ == "__main__":
    main()
