"""Prints the result of `tarry eval`."""

from collections import defaultdict
from collections.abc import Sequence

from tarry.cli.terminal import Record, describe_budget, format_or_dash, layer_label, print_table

UNCERTAINTY_LINES = {
    "cross-entropy": "{cross_entropy:.4f} (perplexity {perplexity:.2f})",
    "Monte-Carlo NLL": "{monte_carlo_nll:.4f} (perplexity {monte_carlo_perplexity:.2f})",
    "accuracy": "{accuracy:.1%}",
    "ECE": "{ece:.4f}",
    "CVaR-NLL, worst 5%": "{cvar_nll:.3f}",
    "mutual information": "{mutual_information:.4f} of an entropy of {entropy:.4f}",
    "conditional variance": "{conditional_variance:.5f} ({target_variance:.5f} at the target)",
    "flip rate": "{flip_rate:.1%}",
}
LOSS_CAVEATS = {
    "bound": "These figures are upper bounds: the true loss is at most this.",
    "masked": "This is a masked loss, which sees both sides of a token. It is not comparable with a causal one.",
}
TREE_COLUMNS = {
    "f1": "sentence F1",
    "corpus_f1": "corpus F1",
    "short_f1": "up to 10 words",
    "attachment": "attachment",
    "undirected_attachment": "undirected",
}


def print_evaluation(result: Record) -> None:
    if result["routing"] == "teacher":
        print("Top-k routing sees future tokens: this loss is a diagnostic, not a likelihood.")
    if caveat := LOSS_CAVEATS.get(result["loss_kind"]):
        print(caveat)
    if result["accuracy"] is None:
        _print_text_scores(result)
    elif result["graph"]:
        _print_graph_scores(result)
    else:
        _print_task_scores(result)
    print(f"budget         {describe_budget(result)}")
    print(
        f"per token      {result['flops_per_token']:,.0f} FLOPs, {result['weight_bytes_per_token']:,.0f} "
        f"bytes of weights, {result['kv_bytes_per_token']:,.0f} bytes of cache"
    )
    if result["against"]:
        _print_divergence(result["against"], result["perplexity"])
    if result["parsing"]:
        _print_parsing(result["parsing"])
    _print_routing(result["layers"])
    if result["uncertainty"]:
        _print_uncertainty(result["uncertainty"])
    if result["latents"]:
        _print_latents(result["latents"])
    if "gates" in result:
        _print_gates(result["gates"])


def describe_frequency_baseline(graph: Record) -> str:
    return "{by_frequency:.1%}, and {by_frequency_among_plausible:.1%} among plausible tails".format(**graph)


def _print_text_scores(result: Record) -> None:
    bos = "with BOS" if result["bos"] else "no BOS"
    rows = (
        "masked, in single sentences" if result["loss_kind"] == "masked" else f"windows of {result['context']}, {bos}"
    )
    print(f"tokens         {result['tokens']:,} ({rows})")
    print(f"loss           {result['loss']:.4f}")
    print(f"perplexity     {result['perplexity']:.2f}")
    if result["bits_per_byte"] is not None:
        print(f"bits per byte  {result['bits_per_byte']:.4f}")


def _print_parsing(parsing: Record) -> None:
    trees = parsing["readouts"] | {f"{name} (baseline)": scores for name, scores in parsing["baselines"].items()}
    columns = list(next(iter(trees.values())))
    print(f"\nUnlabelled trees of {parsing['sentences']:,} sentences. The first read-out is the default.")
    print_table(
        ["trees", *map(TREE_COLUMNS.__getitem__, columns)],
        ([name, *(format_or_dash(scores[key], ".1f") for key in columns)] for name, scores in trees.items()),
    )


def _print_divergence(against: Record, perplexity: float) -> None:
    base = against["base_perplexity"]
    print(f"base           perplexity {base:.2f}; this model's is {perplexity / base:.3f} times that")
    print(f"KL divergence  {against['kl_divergence']:.4f}")
    print(f"same top token {against['same_top_token']:.1%}\n")
    columns = {"before": "after", "token": "came", "base_top_token": "the base expected", "top_token": "this model"}
    print_table(
        ["worst KL", *columns.values()],
        ([f"{row['kl_divergence']:.3f}", *(repr(row[key]) for key in columns)] for row in against["worst_tokens"]),
    )


def _print_graph_scores(result: Record) -> None:
    graph = result["graph"]
    print(f"accuracy       {result['accuracy']:.1%} on {graph['questions']:,} unseen triples, among 10 options")
    print(f"               {graph['among_plausible']:.1%} when all options are plausible tails")
    print(f"by frequency   {describe_frequency_baseline(graph)}")
    print(f"memorised      {graph['memorised']:.1%} of training triples")
    print(f"loss           {graph['answer_loss']:.4f} per answer, {result['loss']:.4f} per token")
    print(f"graph          {graph['search_entropy']:,.0f} bits of search entropy")


def _print_task_scores(result: Record) -> None:
    specs = {"mean_length": ".0f", "accuracy": ".1%", "majority": ".1%", "loss": ".3f", "budget_realised": ".3f"}
    rows = []
    for level in result["levels"]:
        label = f"longer: {level['level']}" if level["longer"] else str(level["level"])
        rows.append([label, *(format(level[key], spec) for key, spec in specs.items())])
    print_table(["level", "length", "accuracy", "majority baseline", "loss", "budget"], rows)
    print(f"\naccuracy       {result['accuracy']:.1%}, without the longer test")
    print(f"loss           {result['loss']:.4f}, on {result['tokens']:,} answer tokens")


def _print_routing(layers: Sequence[Record]) -> None:
    columns = [name for name in ("rate", "precision", "recall") if any(name in layer for layer in layers)]
    if columns:
        rows = [[layer_label(layer), *(format_or_dash(layer.get(name), ".3f") for name in columns)] for layer in layers]
        print()
        print_table(["layer", *columns], rows)


def _print_uncertainty(uncertainty: Record) -> None:
    print(f"\nOver {uncertainty['samples']} Monte-Carlo samples")
    for name, template in UNCERTAINTY_LINES.items():
        print(f"{name:22}{template.format(**uncertainty)}")


def _print_latents(latents: Record) -> None:
    rows = [
        [
            layer_label(layer),
            *(f"{layer[name]:.3f}" for name in ("kl", "mu_squared", "mu_variance", "sigma")),
            f"{layer['active_fraction']:.0%}",
            f"{1 - layer['below_band'] - layer['above_band']:.0%}",
            format_or_dash(layer["ablation_cost"], "+.3f"),
        ]
        for layer in latents["layers"]
    ]
    print()
    print_table(["layer", "KL", "mu^2", "var mu", "sigma", "active", "in band", "ablation cost"], rows)
    depth = latents["useful_depth"]
    print(f"useful depth: {'needs a text of two windows or more' if depth is None else depth}")


def _print_gates(gates: Record) -> None:
    category_means: defaultdict[tuple[str, int], dict[str, str]] = defaultdict(dict)  # keyed by layer and head
    for row in gates["categories"]:
        category_means[layer_label(row), row["head"]][row["category"]] = format_or_dash(row["mean_gate"], ".3f")
    categories = list(next(iter(category_means.values())))
    rows = [
        [
            layer_label(head),
            str(head["head"]),
            f"{head['mean_gate']:.3f}",
            f"{head['zero_share']:.0%}",
            f"{head['value_ratio']:.2f}",
            *category_means[layer_label(head), head["head"]].values(),
        ]
        for head in gates["heads"]
    ]
    print("\nValue gates: the mean, how often it is zero, the value ratio, and the mean for each category of token.")
    print("The value ratio is the norm of the gated first-layer value, divided by the norm of this layer's value.")
    print_table(["layer", "head", "mean", "zero", "value ratio", *categories], rows)
    print(f"dead heads: {gates['dead_share']:.0%}")
    for intervention in gates["interventions"]:
        scope = [f"{name} {intervention[name]}" for name in ("layer", "head") if intervention[name] is not None]
        change = f"loss {intervention['loss_change']:+.4f}, perplexity {intervention['perplexity_change']:+.2f}"
        print(f"gates at {intervention['kind']} ({', '.join(scope) or 'everywhere'}): {change}")
