"""Measures speed against quality: channel routing at each budget, and llama.cpp in each of its formats.

    pip install gguf llama-cpp-python    # from source, so that it is compiled for this processor
    python benchmarks/channels.py retrofit speed quality --test wikitext2-test.txt --out runs/x

retrofit       the time and peak memory of `tarry retrofit --method channels`, with no data
speed          decoding at batch 1, with all engines taking turns
prefill        a prompt at budget 0.5, against the int8 model
quality        perplexity and KL divergence from float32, each engine scoring the same windows itself
lambada        accuracy at budget 0.5 and in float32; needs --lambada
code           perplexity on Python's standard library
conversations  perplexity of PIQA's answers as an instruct model's turns; needs --piqa

Scores are kept in the output folder, so the same command resumes. Time only on an idle machine.
llama.cpp's importance matrix comes from the text that the retrofit was fitted on.
"""

import argparse
import json
import math
import statistics
import sysconfig
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from common import cached_json, print_header, print_row, score_lambada, spread_windows, timed_command

import tarry
from tarry.checkpoint.tensors import distinct_state
from tarry.conversation.encoding import chat_prompt
from tarry.evaluation.machine import describe_device
from tarry.evaluation.timing import TimedModel, time_in_turns, warm_up
from tarry.model.core.losses import kl_divergences
from tarry.study.bench import spread_rows

BUDGETS = (1, 0.6, 0.5, 0.4, 0.3)
FORMATS = ("Q8_0", "Q5_0", "Q4_K_M", "IQ4_NL", "Q4_0")
WITH_IMPORTANCE = ("Q4_K_M", "IQ4_NL")
PROMPT, NEW_TOKENS, CONTEXT = 16, 64, 512
CODE = [Path(sysconfig.get_path("stdlib")) / name for name in ("shutil.py", "argparse.py")]


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.run = arguments, arguments.out / arguments.model.rpartition("/")[2]
        self.results = self.run.with_name(f"{self.run.name}-results")
        self.results.mkdir(parents=True, exist_ok=True)
        self.base = cache(partial(tarry.load, arguments.model, weights="float32", device="cpu"))
        self.model = cache(partial(tarry.load, self.run, device="cpu"))
        self.fingerprint = cache(lambda: self.model().fingerprint())

    def cached(self, name, compute):
        """A new fit has another fingerprint, so it is measured again."""
        return cached_json(self.results / f"{self.fingerprint()}-{name}.json", compute)

    def encode(self, *paths):
        return torch.tensor(self.model().tokenizer.encode("".join(path.read_text(encoding="utf-8") for path in paths)))

    def gguf(self, kind):
        from llama_engine import gguf_file
        from llama_files import importance_matrix

        def importance():
            with (self.run / "sample.jsonl").open(encoding="utf-8") as file:
                ids = self.model().tokenizer.encode("\n".join(json.loads(line)["text"] for line in file))
            return importance_matrix(self.model(), spread_windows(torch.tensor(ids), 256, 4096))

        folder = self.arguments.gguf or self.results
        return gguf_file(self.arguments.model, folder, kind, importance if kind in WITH_IMPORTANCE else None)

    def retrofit(self):
        command = ["retrofit", self.arguments.model, "--method", "channels", "--out", self.run]
        record = self.results / "retrofit.json"
        if not (record.exists() and (self.run / "config.json").exists()):
            if self.run.exists():
                raise SystemExit(f"only a whole retrofit can be timed; remove {self.run}")
            record.unlink(missing_ok=True)
        cost = cached_json(record, lambda: timed_command(command))
        print(f"\nThe retrofit took {cost['minutes']:.1f} minutes and {cost['gigabytes']:.1f} GB.", end=" ")
        print(f"Its default budget is {self.model().default_budget}.")

    def speed(self):
        from llama_engine import LlamaEngine, LlamaModel, let_threads_sleep

        engines = {(budget, None): TimedModel(self.model(), budget) for budget in self.arguments.budgets}
        sizes = dict.fromkeys(self.arguments.budgets, sum(x.nbytes for x in distinct_state(self.model()).values()))
        for kind in self.arguments.formats:
            model, sizes[kind] = LlamaModel(self.gguf(kind)), self.gguf(kind).stat().st_size
            engines |= {(kind, flash): LlamaEngine(model, 1, PROMPT + NEW_TOKENS, flash) for flash in (False, True)}
        rounds = spread_rows(self.encode(self.arguments.test), self.arguments.rounds, PROMPT + NEW_TOKENS)[:, None]
        for engine in engines.values():
            warm_up(engine, rounds[0, :, : PROMPT + 4], PROMPT)
        times = time_in_turns(list(engines.values()), rounds, PROMPT, between=let_threads_sleep)
        seconds = {  # llama.cpp is credited with the faster of its two attentions.
            name: min(
                (each.decode for (other, _), each in zip(engines, times, strict=True) if other == name),
                key=statistics.median,
            )
            for name in sizes
        }
        peers = [kind for kind in ("Q8_0", "Q4_0") if kind in seconds]
        print(f"\nOn {describe_device(torch.device('cpu'))}, the median of {len(rounds)} rounds")
        print_header("budget or format", "tokens/s", *(f"÷ {kind}" for kind in peers), "weights, MB")
        for name, own in seconds.items():
            ratios = (statistics.median(a / b for a, b in zip(seconds[kind], own, strict=True)) for kind in peers)
            speed = f"{NEW_TOKENS / statistics.median(own):.1f}"
            print_row(str(name), speed, *(f"{ratio:.2f}" for ratio in ratios), f"{sizes[name] / 1e6:.0f}")

    def prefill(self):
        int8 = tarry.load(self.arguments.model, weights="int8", device="cpu")
        engines = [TimedModel(int8), TimedModel(self.model(), 0.5)]
        rounds = spread_rows(self.encode(self.arguments.test), 1 + self.arguments.rounds, CONTEXT)[:, None]
        dense, routed = (times.prefill[1:] for times in time_in_turns(engines, rounds, CONTEXT))
        ratio = statistics.median(a / b for a, b in zip(dense, routed, strict=True))
        print(f"\nAt budget 0.5, prefill of {CONTEXT} tokens is {ratio:.2f} times as fast as in int8.")

    def quality(self):
        windows = spread_windows(self.encode(self.arguments.test), CONTEXT, self.arguments.test_tokens)
        title = f"{self.arguments.test.stem}-{self.arguments.test_tokens}"
        self.compare(title, [(ids, 1) for ids in windows], [*self.arguments.budgets, *self.arguments.formats])

    def code(self):
        self.compare("code", [(ids, 1) for ids in spread_windows(self.encode(*CODE), CONTEXT, 8192)], (0.6, 0.5, 0.4))

    def conversations(self):
        tokenizer, cases = self.model().tokenizer, []
        for record in first_records(self.arguments.piqa, 200):
            question = record["query"].removeprefix("Question:").strip()
            prompt = tokenizer.encode(chat_prompt(tokenizer, question, None), start=False)
            answer = tokenizer.encode(record["choices"][record["gold"]], start=False)
            cases.append((torch.tensor(prompt + answer), len(prompt)))
        self.compare("conversations", cases, (0.6, 0.5, 0.4))

    def lambada(self):
        passages = [record["text"] for record in first_records(self.arguments.lambada, self.arguments.passages)]
        print_header(f"LAMBADA, {len(passages)} passages", "accuracy")
        for name, model, budget in (("float32", self.base, 1), ("0.5", self.model, 0.5)):
            score = partial(lambda model, budget: score_lambada(model(), budget, passages), model, budget)
            print_row(name, f"{self.cached(f'lambada-{len(passages)}-{name}', score):.1%}")

    def compare(self, title, cases, names):
        """A case is ids, and the index of the first that is scored. A name is a budget or a format."""
        for kind in set(names) & set(FORMATS):
            self.gguf(kind)  # Making a file takes a float32 copy, which may not fit beside the base.
        scorers, totals = cache(self.scorer), {name: torch.zeros(5, dtype=torch.float64) for name in names}
        for index, (ids, first) in enumerate(cases):
            base_logits = cache(partial(lambda ids: self.base()(ids[None, :-1]).logits[0], ids))
            for name in names:

                def score(name=name, ids=ids, first=first, base_logits=base_logits):
                    logits, budget = scorers(name)(ids[:-1])
                    return sums_over_tokens(logits[first - 1 :], base_logits()[first - 1 :], ids[first:], budget)

                totals[name] += torch.tensor(self.cached(f"{title}-{name}-{index}", score))
        print_header(title, "realised", "perplexity ÷ float32's", "KL divergence", "same top token")
        for name, (tokens, *sums) in totals.items():
            budget, loss, divergence, same = (float(total / tokens) for total in sums)
            realised = "" if name in FORMATS else f"{budget:.3f}"
            print_row(str(name), realised, f"{math.exp(loss):.3f}", f"{divergence:.4f}", f"{same:.1%}")

    def scorer(self, name):
        """Returns a function from ids [time] to their logits and the realised budget."""
        if name in FORMATS:
            from llama_engine import LlamaEngine, LlamaModel

            engine = LlamaEngine(LlamaModel(self.gguf(name)), 1, CONTEXT, flash_attention=False)
            return lambda ids: (engine.prefill(ids[None], every_token=True), 0)

        def score(ids):
            output = self.model()(ids[None], budget=name)
            return output.logits[0], output.cost.budget

        return score


def sums_over_tokens(logits, base_logits, targets, budget):
    loss, base_loss = (float(F.cross_entropy(each, targets, reduction="sum")) for each in (logits, base_logits))
    divergence = sum(
        float(kl_divergences(*pair).sum()) for pair in zip(logits.split(32), base_logits.split(32), strict=True)
    )
    same = int((logits.argmax(1) == base_logits.argmax(1)).sum())
    return [len(targets), budget * len(targets), loss - base_loss, divergence, same]


def first_records(path, count):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in islice(file, count)]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "experiments",
        nargs="+",
        choices=["retrofit", "speed", "prefill", "quality", "lambada", "code", "conversations"],
    )
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--lambada", type=Path)
    parser.add_argument("--piqa", type=Path)
    parser.add_argument("--budgets", nargs="*", type=float, default=list(map(float, BUDGETS)))
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--test-tokens", type=int, default=16_384)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gguf", type=Path, help="a folder in which to keep llama.cpp's files")
    arguments = parser.parse_args()
    for experiment, option in (("lambada", "lambada"), ("conversations", "piqa")):
        if experiment in arguments.experiments and not getattr(arguments, option):
            parser.error(f"{experiment} needs --{option}")
    benchmark = Benchmark(arguments)
    for experiment in arguments.experiments:
        getattr(benchmark, experiment)()


if __name__ == "__main__":
    main()
