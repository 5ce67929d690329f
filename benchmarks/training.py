"""Measures the time to train to a target loss on Tiny Shakespeare, and the time of one step with routing.

    python benchmarks/training.py --data tinyshakespeare.txt
    python benchmarks/training.py --data tinyshakespeare.txt --device cuda --sizes 130m 760m

On a GPU, only the steps are timed.

The baseline is a GPT-2 model trained with nanoGPT's CPU recipe, and only its training steps are timed. For Tarry, the
whole call is timed: reading the text, training, validating, saving, and measuring the model's speed.
"""

import argparse
import math
import statistics
import tempfile
import time
from operator import truediv
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import tarry
from tarry.model.core import products
from tarry.spec.objectives import next_token_loss
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

TARGET_LOSS = 1.92
CONTEXT, LAYERS, WIDTH, HEADS = 64, 4, 128, 4
GPT2_STEPS, GPT2_BATCH = 2000, 12
RECIPE = {"steps": 110, "batch_size": 24, "learning_rate": 0.035, "kv_heads": 2, "ffn_width": 256}


class Gpt2Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Gpt2(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(*(Gpt2Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                is_residual_projection = "attention_out" in name or "down" in name
                nn.init.normal_(weight, std=0.02 / (math.sqrt(2 * LAYERS) if is_residual_projection else 1))

    def forward(self, ids):
        return F.linear(self.body(self.tokens(ids) + self.positions.weight), self.tokens.weight)


def loss_on(logits_of, rows):
    return F.cross_entropy(logits_of(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def validation_loss(logits_of, ids):
    batches = ids[len(ids) * 9 // 10 :].unfold(0, CONTEXT + 1, CONTEXT).split(32)
    return sum(float(loss_on(logits_of, rows)) * len(rows) for rows in batches) / sum(map(len, batches))


def train_gpt2(text, seed):
    """Returns the seconds and the loss at the first check that meets the target, or at the end of the schedule."""
    torch.manual_seed(seed)
    alphabet, ids = text.unique(return_inverse=True)
    model, windows, seconds = Gpt2(len(alphabet)), ids[: len(ids) * 9 // 10].unfold(0, CONTEXT + 1, 1), 0.0
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
        {"params": [weight for weight in model.parameters() if weight.ndim == 2], "weight_decay": 0.1},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(1, GPT2_STEPS + 1):
        start = time.perf_counter()
        cosine_decay = (1 + math.cos(math.pi * (step - 100) / (GPT2_STEPS - 100))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step / 100 if step < 100 else 0.1 + 0.9 * cosine_decay)
        loss_on(model, windows[torch.randint(len(windows), (GPT2_BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - start
        if step > 0.7 * GPT2_STEPS and step % 50 == 0 and (loss := validation_loss(model, ids)) <= TARGET_LOSS:
            break
    return seconds, loss


def train_tarry(path, text, seed):
    shape = {"context": CONTEXT, "layers": LAYERS, "width": WIDTH, "heads": HEADS}
    split = {"held_out": 0.1, "held_out_stretches": 1, "validation_tokens": 2048, "validate_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        tarry.train("dense", data=path, out=folder, device="cpu", seed=seed, **shape, **split, **RECIPE)
        seconds, model = time.perf_counter() - start, tarry.load(folder, device="cpu")
    return seconds, validation_loss(lambda ids: model(ids).logits, text)


def step_times(text, size, methods=("dense", "mod", "sdt"), rounds=12, batch_size=8, device="cpu", **shape):
    """Returns the seconds of each method's training step in each round, at capacity 0.5. The methods take turns."""
    settings = StepSettings(batch_size=batch_size)
    models = [tarry.build(method, size=size, vocab_size=257, **shape).to(device) for method in methods]
    optimizers, seconds = [Optimizer(model, settings, pretrained=False) for model in models], []
    windows = text.unfold(0, models[0].config.shape.context + 1, 1)
    for step in range(1 + rounds):
        rows, timestamps = windows[torch.randint(len(windows), (settings.batch_size,))], [time.perf_counter()]
        for model, optimizer in zip(models, optimizers, strict=True):
            accumulate_gradients(model, rows, next_token_loss, settings)
            optimizer.clip()
            optimizer.step(step)
            torch.get_device_module(device).synchronize()
            timestamps.append(time.perf_counter())
        seconds.append(torch.tensor(timestamps, dtype=torch.float64).diff().tolist())
    timed_rounds = seconds[1:]  # the first round is a warm-up
    return {name: [times[index] for times in timed_rounds] for index, name in enumerate(methods)}


def product_speedups(text, rounds=8):
    """A dense step of size small with each kind of product, against PyTorch's default float32 product."""
    variants = {"default": ("float32", False), "float32": ("float32", True), "auto": ("auto", True)}
    runs, seconds, threshold = {}, {name: [] for name in variants}, products.MIN_MACS
    for name, (precision, _) in variants.items():
        model, settings = tarry.build(size="small", vocab_size=257), StepSettings(batch_size=8, precision=precision)
        runs[name] = model, settings, Optimizer(model, settings, pretrained=False)
    for step in range(1 + rounds):
        rows = text[8 * 513 * step :][: 8 * 513].view(8, 513)
        for name, (model, settings, optimizer) in runs.items():
            products.MIN_MACS, start = threshold if variants[name][1] else math.inf, time.perf_counter()
            accumulate_gradients(model, rows, next_token_loss, settings)
            optimizer.clip()
            optimizer.step(step)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(map(truediv, seconds["default"][1:], times[1:])) for name, times in seconds.items()}


def print_step_times(text, sizes, device):
    for size in sizes:
        seconds = step_times(text, size, device=device)
        ratios = {name: statistics.median(map(truediv, times, seconds["dense"])) for name, times in seconds.items()}
        cells = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        dense_seconds = statistics.median(seconds["dense"])
        print(f"one step at size {size}, relative to dense's {dense_seconds:.2f} s: {cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--sizes", nargs="+", default=["tiny", "small"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    text = torch.tensor(list(arguments.data.read_bytes()))
    print_step_times(text, arguments.sizes, arguments.device)
    if arguments.device != "cpu":
        return

    with torch.no_grad():  # importing and compiling happen once, whatever is trained
        tarry.build(vocab_size=2).eval()(torch.zeros(1, 1, dtype=torch.long))
    speedups = [f"precision={name} {ratio:.2f}" for name, ratio in product_speedups(text).items() if name != "default"]
    print(f"speed of a step at size small, over PyTorch's default float32 products: {', '.join(speedups)}", flush=True)
    for seed in arguments.seeds:
        tarry_seconds, tarry_loss = train_tarry(arguments.data, text, seed)
        gpt2_seconds, gpt2_loss = train_gpt2(text, seed)
        met_target = tarry_loss <= TARGET_LOSS
        verdict = f"{gpt2_seconds / tarry_seconds:.1f} times sooner" if met_target else "the target was missed"
        print(
            f"seed {seed}: Tarry {tarry_loss:.3f} in {tarry_seconds:.1f} s, "
            f"GPT-2 {gpt2_loss:.3f} in {gpt2_seconds:.1f} s: {verdict}"
        )


if __name__ == "__main__":
    main()
