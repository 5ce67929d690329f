"""Scores one pretrained model with lm-evaluation-harness, through Tarry's back end and through the `hf` one.

python benchmarks/harness.py --lambada lambada-test.jsonl --piqa piqa-valid.jsonl
"""

import argparse

from common import print_header, print_row
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import tarry.harness  # noqa: F401


def local_task(name, path, **config):
    local = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": path}}, "test_split": "test"}
    return {"task": name, **local, **config}


def tasks(arguments):
    return [
        local_task(
            "lambada",
            arguments.lambada,
            output_type="loglikelihood",
            doc_to_text="{{text.rsplit(' ', 1)[0]}}",
            doc_to_target="{{' ' + text.rsplit(' ', 1)[1]}}",
        ),
        local_task(
            "piqa",
            arguments.piqa,
            output_type="multiple_choice",
            doc_to_text="{{query.strip()}}\nAnswer:",
            doc_to_choice="choices",
            doc_to_target="gold",
        ),
    ]


def log_likelihoods(results):
    samples = [sample for task_samples in results["samples"].values() for sample in task_samples]
    responses = [repeats[0] for sample in samples for repeats in sample["resps"]]
    return [log_likelihood for log_likelihood, _ in responses]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lambada", required=True)
    parser.add_argument("--piqa", required=True)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=100)
    arguments, by_back_end = parser.parse_args(), []
    print_header(
        "back end", "LAMBADA accuracy", "LAMBADA perplexity", "PIQA accuracy", "PIQA accuracy, length-normalised"
    )
    for name, model_args in (("hf", {"dtype": "float32"}), ("tarry", {"weights": "float32"})):
        results = simple_evaluate(
            name,
            {"pretrained": arguments.pretrained, **model_args},
            tasks(arguments),
            limit=arguments.limit,
            device="cpu",
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        lambada, piqa = (results["results"][key] for key in ("lambada", "piqa"))
        accuracies = f"{piqa['acc,none']:.0%}", f"{piqa['acc_norm,none']:.0%}"
        print_row(f"`{name}`", f"{lambada['acc,none']:.0%}", f"{lambada['perplexity,none']:.3f}", *accuracies)
        by_back_end.append(log_likelihoods(results))
    gaps = [abs(from_hf - from_tarry) for from_hf, from_tarry in zip(*by_back_end, strict=True)]
    print(f"\nThe largest of {len(gaps)} differences in log-likelihood is {max(gaps):.1e}.")
