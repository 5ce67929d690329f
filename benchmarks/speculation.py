"""Compare a model that has a drafter with itself without one, and with llama.cpp, which may use the same drafter.

    pip install gguf llama-cpp-python    # from source, so that it is compiled for this processor
    python benchmarks/speculation.py chat long clients failing --test wikitext2-test.txt --out runs/lowbit

chat     twenty questions, greedily and at temperature 0.7
long     questions about 2,048 tokens of the text
clients  2, 4 and 8 clients over HTTP, on the loopback interface
failing  a drafter whose every guess is wrong

It shares --out with lowbit.py, whose files it uses or makes. Time only on an idle machine.
"""

import argparse
import copy
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import lowbit
import torch
from common import print_header, print_row
from llama_engine import LlamaEngine, LlamaModel, continuous_batching, let_threads_sleep, llama_generation
from serving import serve, summary, timed, user

import tarry
from tarry.cli.output import print_speculative
from tarry.engine.options import Sampling
from tarry.evaluation.machine import describe_device
from tarry.generation.request import Request

PROSE = (
    "Explain how vaccines train the immune system, in detail.",
    "Write a short story about a courier who delivers a letter forty years late.",
    "What should I think about before adopting a dog? Go through it carefully.",
    "Describe how the printing press changed Europe.",
    "Write a cover letter for a junior accountant who used to be a chef.",
    "Why is it so hard to forecast the weather more than ten days ahead?",
    "Give the arguments for and against a four-day working week.",
    "I am moving to a city where I know nobody. How can I make friends there?",
    "Explain inflation, and how a central bank fights it, to a teenager.",
    "Write a travel guide for a weekend of walking in the mountains.",
    "A tank fills in 6 hours by one pipe and empties in 9 by another. How long does it take with both open? Explain.",
    "Review the film Casablanca for someone who dislikes old films.",
)
CODE = (
    "Write a Python class for a least-recently-used cache, with docstrings.",
    "Write a C function that reverses a linked list, and a main function that tests it.",
    "Write a bash script that backs up a folder every day and keeps the last seven copies.",
    "Write a React component for a to-do list with adding and deleting.",
    "Write SQL tables for a hotel's rooms, guests and bookings, and a query for the free rooms.",
    "Implement Dijkstra's algorithm in Java.",
    "Write a Python script that reads a CSV file of sales and plots the total of each month.",
    "Write a Go HTTP server with two routes that return JSON.",
)
ABOUT_TEXT = ("Summarise this text.", "Write five questions about this text, with their answers.")
NEW_TOKENS, TOKENS_PER_TURN, LONG_PROMPT = 128, 16, 2048
LLAMA_DRAFTS = ((16, 0.75), (3, 0), (3, 0.5))  # the longest draft and the least probability; the first is its default
NAMES = ("with the drafter", "without", "llama.cpp", "llama.cpp with the drafter")


def race(generations, tokens):
    """Each generation yields its number of tokens so far. Returns the seconds to the first, and for each later one."""

    def advance(nth, goal):
        let_threads_sleep()
        start = time.perf_counter()
        while counts[nth] < goal:
            counts[nth] = next(generations[nth])
        return time.perf_counter() - start

    counts, order = [0] * len(generations), list(range(len(generations)))
    firsts, seconds = [advance(nth, 1) for nth in order], [0] * len(order)
    before = list(counts)
    for goal in range(TOKENS_PER_TURN, tokens + 1, TOKENS_PER_TURN):
        order.append(order.pop(0))
        for nth in order:
            seconds[nth] += advance(nth, goal)
    return firsts, [own / (count - first) for own, count, first in zip(seconds, counts, before, strict=True)]


def progress(stream):
    for _ in stream:
        yield len(stream.token_ids[0])
    yield len(stream.token_ids[0])


class Benchmark:
    def __init__(self, arguments):
        self.arguments, (bits,) = arguments, arguments.bits
        self.trains = arguments.draft == "train"
        names = [arguments.model] if self.trains else [arguments.model, arguments.draft]
        self.files = [lowbit.Benchmark(arguments, name) for name in names]
        for files in self.files:
            tarry.quantize(files.name, out=files.path(bits), bits=bits, progress=True)
        drafter = "a-head" if self.trains else self.files[1].folder.name
        self.folder = self.files[0].folder / f"{bits}-bits-with-{drafter}"
        options = {"draft_minutes": arguments.minutes} if self.trains else {"draft": self.files[1].path(bits)}
        result = tarry.retrofit(self.files[0].path(bits), out=self.folder, progress=True, **options)
        print_speculative(result)
        size, peers = result["bytes"] + result["draft_bytes"], self.files[0].path("IQ4_NL").stat().st_size
        print(f"The weights take {size / 1e6:,.0f} MB with the drafter's, {size / peers:.2f} times IQ4_NL's file.")
        self.model = tarry.load(self.folder, device="cpu")
        self.no_end = dict.fromkeys(self.model.tokenizer.stop_ids, -100)  # This fixes the length of an answer.
        for flag in (False, True):
            list(self.stream(lowbit.QUESTIONS[0], 0.7, flag, tokens=32))

    def options(self, temperature, tokens=NEW_TOKENS):
        return {"temperature": temperature, "max_new_tokens": tokens, "logit_bias": self.no_end, "chat": True}

    def stream(self, question, temperature, speculate, tokens=NEW_TOKENS, model=None):
        return tarry.stream(model or self.model, question, speculate=speculate, **self.options(temperature, tokens))

    def ids(self, question):
        return Request(self.model, Sampling.of(self.options(0)), None).encode(question).ids

    def llama(self, peer, question, temperature):
        (kind, flash, draft), ids = peer, self.ids(question)
        engines = [LlamaEngine(x, 1, len(ids) + 2 * NEW_TOKENS, flash) for x in self.llama_models[kind]]
        return llama_generation(*[*engines, None][:2], ids, Sampling.of(self.options(temperature)), draft)

    @cached_property
    def llama_models(self):
        drafters = [LlamaModel(files.path("IQ4_NL")) for files in self.files[1:]]
        return {kind: (LlamaModel(self.files[0].path(kind)), *drafters) for kind in lowbit.PEERS}

    def fastest(self, peers, questions, tokens):
        times = [race([self.llama(peer, x, 0) for peer in peers], tokens)[1] for x in questions]
        return min(zip(map(sum, zip(*times, strict=True)), peers, strict=True), key=lambda pair: pair[0])[1]

    @cached_property
    def peers(self):
        """llama.cpp's fastest format and attention, and its fastest way to draft, on other questions."""
        plain = self.fastest(list(product(lowbit.PEERS, (False, True), [None])), lowbit.QUESTIONS[:1], 48)
        peers = [plain]
        if not self.trains:  # llama.cpp cannot run a draft head.
            peers.append(self.fastest([(*plain[:2], draft) for draft in LLAMA_DRAFTS], lowbit.QUESTIONS[:2], 64))
        print(f"\nllama.cpp's format, flash attention and drafts: {peers[-1]}")
        return peers

    def row(self, title, questions, temperature, peers):
        firsts, seconds, streams = [], [], []
        for question in questions:
            pair = [self.stream(question, temperature, flag) for flag in (True, False)]
            first, each = race(
                [*map(progress, pair), *(self.llama(x, question, temperature) for x in peers)], NEW_TOKENS
            )
            assert pair[0].token_ids == pair[1].token_ids
            firsts.append(first[0] / first[1]), seconds.append(each), streams.append(pair[0])
        ours, plain, *theirs = means = [statistics.mean(each) for each in zip(*seconds, strict=True)]
        ratios = [f"{min(theirs) / ours:.2f}", f"{plain / ours:.2f}"]
        per_pass = statistics.harmonic_mean(stream.tokens_per_pass for stream in streams)
        print_row(
            title, *(f"{1 / x:.1f}" for x in means), *ratios, f"{per_pass:.2f}", f"{statistics.median(firsts):.2f}"
        )

    def header(self):
        print_header(
            "tokens/s",
            *NAMES[: 2 + len(self.peers)],
            "÷ llama.cpp's faster",
            "÷ without",
            "tokens for each pass",
            "first token's time ÷ without",
        )

    def chat(self):
        peers = self.peers
        self.header()
        for temperature, (name, questions) in product((0, 0.7), {"prose": PROSE, "code": CODE}.items()):
            self.row(f"{name}, temperature {temperature}", questions, temperature, peers)

    def long(self):
        tokenizer, plain = self.model.tokenizer, self.peers[0]
        texts = lowbit.spread_rows(self.files[0].encode(self.arguments.test), len(ABOUT_TEXT), LONG_PROMPT).tolist()
        questions = [f"{tokenizer.decode(ids)}\n\n{task}" for ids, task in zip(texts, ABOUT_TEXT, strict=True)]
        # The faster attention depends on the context's length.
        plain = self.fastest([(plain[0], flash, None) for flash in (False, True)], questions[:1], 32)
        self.header()
        self.row(f"after {LONG_PROMPT:,} tokens", questions, 0.7, [(*plain[:2], peer[2]) for peer in self.peers])

    def clients(self):
        questions, (kind, flash, _), tokens = [*PROSE[:6], *CODE[:2]], self.peers[0], 96
        print_header("clients", "tokens/s in all", "÷ without the drafter", "÷ llama.cpp")
        flags = "--prefix-cache-gb", "0"
        with serve(self.folder, *flags) as drafting, serve(self.folder, *flags, "--no-speculate") as plain:
            for count in (1, 2, 4, 8):
                options = {"max_tokens": tokens, "temperature": 0.7, "seed": 0, "logit_bias": self.no_end}
                seconds, peer = [], self.llama_models[kind][0]
                for nth in range(self.arguments.rounds):
                    asked = (2 * questions)[nth * count % 8 :][:count]
                    bodies, work = (
                        [{"messages": user(x), **options} for x in asked],
                        [(self.ids(x), tokens) for x in asked],
                    )
                    with ThreadPoolExecutor(count) as pool:
                        runs = [lambda x=x: list(pool.map(x.stream, bodies)) for x in (drafting, plain)]  # noqa: B023
                        runs += [partial(continuous_batching, peer, work, count, flash)] * (count == 8)
                        order = -1 if nth % 2 else 1
                        seconds.append([*map(timed, runs[::order])][::order])
                ratios = [summary([each[nth] / each[0] for each in seconds]) for nth in range(1, len(runs))]
                print_row(
                    str(count), f"{count * tokens / statistics.median(x[0] for x in seconds):.1f}", *[*ratios, ""][:2]
                )

    def failing(self):
        model, ratios = tarry.load(self.folder, device="cpu"), []
        if self.trains:  # It then takes each token's logit for another's.
            model.drafter.frequent_ids.copy_(model.drafter.frequent_ids.flip(0))
        else:  # Its likeliest tokens become its least likely.
            model.drafter.norm.weight.neg_()
        list(self.stream("Hello", 0, True, tokens=4, model=model))
        model.drafter = copy.copy(model.drafter)  # The engine then knows nothing of it yet.
        for question in PROSE[:6]:
            pair = [progress(self.stream(question, 0, flag, model=model)) for flag in (True, False)]
            drafting, plain = race(pair, NEW_TOKENS)[1]
            ratios.append(plain / drafting)
        print(f"\nWith a drafter that is always wrong, the rate is {summary(ratios)} of that without;")
        print(f"the first answer has {ratios[0]:.2f}.")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=["chat", "long", "clients", "failing"])
    parser.add_argument("--test", type=Path, required=True, help="prose, for the long prompts")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or train, for a draft head")
    parser.add_argument("--minutes", type=float, default=90, help="the limit on training a draft head")
    parser.add_argument("--bits", type=float, nargs=1, default=[4.4])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"On {describe_device(torch.device('cpu'))}")
    benchmark = Benchmark(arguments)
    for name in arguments.experiments:
        getattr(benchmark, name)()


if __name__ == "__main__":
    main()
