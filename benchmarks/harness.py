"""lm-evaluation-harness's scores through Tarry's back end and through its own, on the same pretrained model.

python benchmarks/harness.py --lambada lambada-test.jsonl --piqa piqa-valid.jsonl
"""

import argparse

from common import header, row
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import tarry.harness  # noqa: F401


def task(name, path, **own):
    local = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": path}}, "test_split": "test"}
    return {"task": name, **local, **own}


def tasks(arguments):
    return [
        task(
            "lambada",
            arguments.lambada,
            output_type="loglikelihood",
            doc_to_text="{{text.rsplit(' ', 1)[0]}}",
            doc_to_target="{{' ' + text.rsplit(' ', 1)[1]}}",
        ),
        task(
            "piqa",
            arguments.piqa,
            output_type="multiple_choice",
            doc_to_text="{{query.strip()}}\nAnswer:",
            doc_to_choice="choices",
            doc_to_target="gold",
        ),
    ]


def likelihoods(results):
    answers = [own[0] for samples in results["samples"].values() for sample in samples for own in sample["resps"]]
    return [likelihood for likelihood, _ in answers]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lambada", required=True)
    parser.add_argument("--piqa", required=True)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=100)
    arguments, found = parser.parse_args(), []
    header("back end", "LAMBADA accuracy", "LAMBADA perplexity", "PIQA accuracy", "PIQA accuracy, by length")
    for name, own in (("hf", {"dtype": "float32"}), ("tarry", {"weights": "float32"})):
        results = simple_evaluate(
            name,
            {"pretrained": arguments.pretrained, **own},
            tasks(arguments),
            limit=arguments.limit,
            device="cpu",
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        lambada, piqa = (results["results"][key] for key in ("lambada", "piqa"))
        accuracies = f"{piqa['acc,none']:.0%}", f"{piqa['acc_norm,none']:.0%}"
        row(f"`{name}`", f"{lambada['acc,none']:.0%}", f"{lambada['perplexity,none']:.3f}", *accuracies)
        found.append(likelihoods(results))
    gaps = [abs(theirs - ours) for theirs, ours in zip(*found, strict=True)]
    print(f"\nThe largest of {len(gaps)} differences in log-likelihood is {max(gaps):.1e}.")
