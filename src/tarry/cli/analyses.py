"""Printing an evaluation, with whichever analyses it has."""

from collections import defaultdict

from tarry.cli import printing
from tarry.cli.printing import Record, site_label, table

UNCERTAINTY = {
    "cross-entropy": "{cross_entropy:.4f} (perplexity {perplexity:.2f})",
    "Monte-Carlo NLL": "{monte_carlo_nll:.4f} (perplexity {monte_carlo_perplexity:.2f})",
    "accuracy": "{accuracy:.1%}",
    "ECE": "{ece:.4f}",
    "CVaR-NLL, worst 5%": "{cvar_nll:.3f}",
    "mutual information": "{mutual_information:.4f} of an entropy of {entropy:.4f}",
    "conditional variance": "{conditional_variance:.5f} ({target_variance:.5f} at the target)",
    "flip rate": "{flip_rate:.1%}",
}


def evaluation(result: Record) -> None:
    printing.scores(result)
    for section in (uncertainty, latents, gates):
        if result.get(section.__name__):
            section(result[section.__name__])


def uncertainty(result: Record) -> None:
    print(f"\nOver {result['samples']} passes")
    for name, form in UNCERTAINTY.items():
        print(f"{name:22}{form.format(**result)}")


def latents(result: Record) -> None:
    def cells(row: Record) -> list[str]:
        inside, cost = 1 - row["below_band"] - row["above_band"], row["ablation_cost"]
        means = (f"{row[name]:.3f}" for name in ("kl", "mu_squared", "mu_variance", "sigma"))
        return [site_label(row), *means, f"{row['active_fraction']:.0%}", f"{inside:.0%}", _number(cost, "+.3f")]

    print()
    table(["layer", "KL", "mu^2", "var mu", "sigma", "active", "in band", "ablated"], map(cells, result["layers"]))
    depth = result["useful_depth"]
    print(f"useful depth: {'needs a text of two windows or more' if depth is None else depth}")


def gates(result: Record) -> None:
    by_category = defaultdict(list)
    for row in result["categories"]:
        by_category[site_label(row), row["head"]].append(row)
    categories = [row["category"] for row in next(iter(by_category.values()))]
    print("\nValue gates: the mean, how often it is zero, the size of what it adds, and the mean by kind of token")
    table(
        ["layer", "head", "gate", "zero", "added/own", *categories],
        (
            [
                *(site_label(row), str(row["head"]), f"{row['mean_gate']:.3f}"),
                *(f"{row['zero_share']:.0%}", f"{row['value_ratio']:.2f}"),
                *(_number(own["mean_gate"], ".3f") for own in by_category[site_label(row), row["head"]]),
            ]
            for row in result["heads"]
        ),
    )
    print(f"dead heads: {result['dead_share']:.0%}")
    for own in result["interventions"]:
        where = ", ".join(f"{name} {own[name]}" for name in ("layer", "head") if own[name] is not None) or "everywhere"
        change = f"loss {own['loss_change']:+.4f}, perplexity {own['perplexity_change']:+.2f}"
        print(f"gates at {own['kind']} ({where}): {change}")


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
