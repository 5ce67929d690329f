"""Compare low-bit weights with llama.cpp's formats: in quality, size, resident memory and speed.

    pip install gguf llama-cpp-python    # from source, so that it is compiled for this processor
    python benchmarks/lowbit.py quantize quality decode long prefill passes --test wikitext2-test.txt --out runs/lowbit

Results are kept in --out, so the same command resumes. llama.cpp's importance matrix comes from text that the model
writes, as it does for `tarry quantize`. It runs with and without its flash attention, and is credited with the faster.
The format `onnx` needs `pip install onnxruntime-genai onnx-ir`.
"""

import argparse
import statistics
import subprocess
import sys
import sysconfig
from functools import cache, partial
from pathlib import Path

import torch
from common import MemoryReader, cached_json, print_header, print_row, spread_windows, timed_command

import tarry
from tarry.conversation.encoding import chat_prompt
from tarry.data.rows import ABSENT
from tarry.evaluation.machine import describe_device
from tarry.evaluation.timing import TimedModel, time_in_turns, warm_up
from tarry.model.core.losses import kl_divergences
from tarry.model.runner import Feed, RowOptions, Runner
from tarry.quantizing.settings import QuantizeSettings
from tarry.quantizing.text import own_rows
from tarry.study.bench import spread_rows

FORMATS = ("Q8_0", "Q4_K_M", "IQ4_NL", "IQ4_XS", "Q4_0")
ONNX = "onnx"
PEERS = ("IQ4_NL", "Q4_0")  # Speeds are ratios to the faster of these.
PROMPT, NEW_TOKENS, CONTEXT, LONG_CONTEXT, IMPORTANCE_TOKENS = 16, 32, 512, 2048, 4096
CODE = [Path(sysconfig.get_path("stdlib")) / name for name in ("shutil.py", "argparse.py")]
QUESTIONS = (
    "How does a refrigerator keep food cold?",
    "Write a JavaScript function that debounces another function, and explain it.",
    "I have eggs, rice and spinach. What can I cook tonight?",
    "What is the difference between a stock and a bond?",
    "Write a short speech for my sister's wedding.",
    "A shirt costs 40 euros after a discount of 20%. What did it cost before? Show your working.",
    "Why did the First World War begin?",
    "My laptop will not connect to Wi-Fi. Help me to find the cause.",
    "Suggest a reading list for someone who is new to philosophy.",
    "Explain recursion to a child, and then give an example in C.",
    "How should I train for my first half marathon?",
    "Describe the life cycle of a star.",
)

# This prints the resident memory, mapped files included, that loading a model and generating with it add to a process.
MEMORY_SCRIPT = """
import sys, psutil, torch, tarry
from pathlib import Path
sys.path.append(sys.argv[2])
from lowbit import ONNX, peer_engines
from tarry.evaluation.timing import TimedModel, warm_up
__import__("onnx_engine" if sys.argv[3] == ONNX else "llama_engine")
ids, path = torch.arange(100, 164)[None], Path(sys.argv[1])
torch.no_grad()(warm_up)(TimedModel(tarry.build(vocab_size=200).eval()), ids, 16)
before = psutil.Process().memory_info().rss
if (path / "model.safetensors").exists():
    engine = TimedModel(tarry.load(path, device="cpu"))
else:
    engine = next(peer_engines(sys.argv[3], path, 64, mapped=False))
torch.no_grad()(warm_up)(engine, ids, 16)
print(psutil.Process().memory_info().rss - before)
del engine
"""


def peer_engines(kind, path, context, mapped=True):
    """Yields the variants of another engine."""
    if kind == ONNX:
        from onnx_engine import OnnxEngine

        yield OnnxEngine(path, context)
    else:
        from llama_engine import LlamaEngine, LlamaModel

        model = LlamaModel(path, mapped)
        yield from (LlamaEngine(model, 1, context, flash) for flash in (False, True))


class Passes:
    """Decodes several tokens in each pass, with the logits of them all, as checking a draft does."""

    def __init__(self, model, tokens):
        self.runner, self.tokens = Runner(model), tokens

    def prefill(self, ids):
        self.cache = self.runner.new_cache(1)
        self.runner.step([Feed(self.cache, [RowOptions()], ids[0].tolist())], "last")

    def decode(self, ids):
        for some in ids[0].split(self.tokens):
            self.runner.step([Feed(self.cache, [RowOptions()], some.tolist())], assume_unchanged=True)


class Benchmark:
    def __init__(self, arguments, name):
        self.arguments, self.name, self.folder = arguments, name, arguments.out / name.rpartition("/")[2]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.load = partial(tarry.load, name, device="cpu")
        self.tokenizer = tarry.Tokenizer.load(name)
        self.model = cache(lambda bits: tarry.load(self.path(bits), device="cpu"))
        self.importance = cache(self._importance)

    def path(self, name):
        """`name` is a number of bits, or another engine's format."""
        if name in self.arguments.bits:
            return self.folder / f"{name}-bits"
        if name == ONNX:
            from onnx_engine import onnx_folder

            return onnx_folder(self.name, self.folder)
        from llama_engine import gguf_file

        return gguf_file(self.name, self.folder, name, None if name == "Q8_0" else self.importance)

    def _importance(self):
        from llama_files import importance_matrix

        def measure():
            settings = QuantizeSettings(bits=4, fit_tokens=IMPORTANCE_TOKENS, validation_tokens=1)
            rows = [row[row != ABSENT] for row in own_rows(self.load(weights="int8"), settings, False)["fit"]]
            return importance_matrix(self.load(weights="float32"), rows)

        return self.cached_tensors("importance", measure)

    def cached_tensors(self, name, compute):
        path = self.folder / f"{name}.pt"
        if not path.exists():
            torch.save(compute(), path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
        return torch.load(path)

    def encode(self, *paths):
        return torch.tensor(self.tokenizer.encode("".join(path.read_text(encoding="utf-8") for path in paths)))

    def quantize(self):
        print_header("bits", "minutes", "peak GB")
        for bits in self.arguments.bits:
            command = ["quantize", self.name, "--bits", bits, "--out", self.path(bits)]
            cost = cached_json(self.folder / f"{bits}-cost.json", partial(timed_command, command))
            print_row(str(bits), f"{cost['minutes']:.1f}", f"{cost['gigabytes']:.1f}")

    def _reference(self):
        """For each kind of text, its cases: the ids, the first that is scored, and the exact model's final states."""
        tokens, prompts = self.arguments.test_tokens, [chat_prompt(self.tokenizer, x, None) for x in QUESTIONS]
        answers = tarry.stream(self.load(weights="int8"), list(QUESTIONS), chat=True, max_new_tokens=tokens // 10)
        list(answers)
        prompts = [self.tokenizer.encode(prompt, start=False) for prompt in prompts]
        texts = {
            "prose": [(ids, 0) for ids in spread_windows(self.encode(self.arguments.test), CONTEXT, tokens)],
            "code": [(ids, 0) for ids in spread_windows(self.encode(*CODE), CONTEXT, tokens)],
            "chat": [(torch.tensor(x + y), len(x) - 1) for x, y in zip(prompts, answers.token_ids, strict=True)],
        }
        del answers
        exact = self.load(weights="float32")
        cases = {
            kind: [(ids, first, exact(ids[None], logits="none").hidden[0, first:]) for ids, first in each]
            for kind, each in texts.items()
        }
        return cases, exact.head.weight.detach()

    def _divergences(self, name):
        cases, head = self.cached_tensors(f"{self.arguments.test.stem}-{self.arguments.test_tokens}", self._reference)
        if name in self.arguments.formats:
            logits = partial(next(peer_engines(name, self.path(name), 2 * CONTEXT)).prefill, every_token=True)
        else:
            logits = lambda ids: self.model(name)(ids).logits[0]  # noqa: E731
        return {
            kind: float(torch.cat([kl_divergences(logits(ids[None])[at:], x @ head.T) for ids, at, x in each]).mean())
            for kind, each in cases.items()
        }

    def quality(self):
        print_header("KL divergence", "prose", "code", "conversations", "file, MB", "resident, MB")
        for name in (*self.arguments.bits, *self.arguments.formats):
            path, key = self.path(name), name if name in self.arguments.formats else self.model(name).fingerprint()
            stored = self.folder / f"{key}-{self.arguments.test.stem}-{self.arguments.test_tokens}.json"
            divergences = cached_json(stored, partial(self._divergences, name)).values()
            size = sum(file.stat().st_size for file in (path.glob("model.*") if path.is_dir() else [path]))
            command = [sys.executable, "-c", MEMORY_SCRIPT, path, Path(__file__).parent, str(name)]
            resident = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            print_row(str(name), *(f"{x:.4f}" for x in divergences), f"{size / 1e6:,.0f}", f"{resident / 1e6:,.0f}")

    def _engines(self, formats, context):
        engines = {(bits, None): TimedModel(self.model(bits)) for bits in self.arguments.bits}
        for kind in formats:
            engines |= {(kind, nth): x for nth, x in enumerate(peer_engines(kind, self.path(kind), context))}
        return engines

    def _time(self, engines, rounds, context, new_tokens):
        """For each name, the seconds of each round's prefill and decoding, by its faster variant."""
        from llama_engine import let_threads_sleep

        ids = spread_rows(self.encode(self.arguments.test), rounds, context + new_tokens)[:, None]
        for engine in engines.values():
            warm_up(engine, ids[0, :, : PROMPT + 4], PROMPT)
        times = dict(zip(engines, time_in_turns(list(engines.values()), ids, context, let_threads_sleep), strict=True))
        return {
            name: min(
                (each.decode if new_tokens else each.prefill for (other, _), each in times.items() if other == name),
                key=statistics.median,
            )
            for name, _ in engines
        }

    def _speeds(self, title, engines, rounds, context, new_tokens):
        print(f"\nTokens per second on {describe_device(torch.device('cpu'))}, with the ratio to the faster peer")
        seconds = self._time(engines, rounds, context, new_tokens)
        peer, tokens = min((seconds[kind] for kind in PEERS), key=statistics.median), new_tokens or context
        print_header("", *map(str, seconds))
        print_row(
            title, *(f"{tokens / statistics.median(x):.1f} ({median_ratio(peer, x):.2f})" for x in seconds.values())
        )

    def decode(self):
        engines = self._engines(self.arguments.formats, PROMPT + NEW_TOKENS)
        engines["only reading", None] = MemoryReader(self.model(self.arguments.bits[0]))
        self._speeds("decode", engines, self.arguments.rounds, PROMPT, NEW_TOKENS)

    def long(self):
        engines = self._engines(PEERS, LONG_CONTEXT + 2 * NEW_TOKENS)
        self._speeds(f"decode after {LONG_CONTEXT:,}", engines, 1, LONG_CONTEXT, 2 * NEW_TOKENS)

    def prefill(self):
        self._speeds(f"prefill of {CONTEXT}", self._engines(PEERS, CONTEXT), self.arguments.rounds // 2, CONTEXT, 0)

    def passes(self):
        sizes = (1, 2, 4, 8)
        models = {bits: self.model(bits) for bits in self.arguments.bits} | {"int8": self.load(weights="int8")}
        engines = {((name, size), None): Passes(model, size) for name, model in models.items() for size in sizes}
        seconds = self._time(engines, self.arguments.rounds, PROMPT, NEW_TOKENS)
        print_header("ms for a pass, and ÷ a pass of one", *(f"{size} tokens" for size in sizes))
        for name in models:
            times = [1e3 * size * statistics.median(seconds[name, size]) / NEW_TOKENS for size in sizes]
            ratios = [size * median_ratio(seconds[name, size], seconds[name, 1]) for size in sizes]
            print_row(str(name), *(f"{ms:.1f} ({ratio:.2f})" for ms, ratio in zip(times, ratios, strict=True)))


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "experiments", nargs="+", choices=["quantize", "quality", "decode", "long", "prefill", "passes"]
    )
    parser.add_argument("--test", type=Path, required=True, help="prose, to score and to time")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--bits", type=float, nargs="*", default=[4.4])
    parser.add_argument("--formats", nargs="*", choices=(*FORMATS, ONNX), default=FORMATS)
    parser.add_argument("--test-tokens", type=int, default=2048, help="of each kind of text")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments, arguments.model)
    for name in arguments.experiments:
        getattr(benchmark, name)()


if __name__ == "__main__":
    main()
