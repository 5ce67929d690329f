import pytest

from tarry.study import summary


def runs(*losses):
    return [{"seed": seed, "loss": loss} for seed, loss in enumerate(losses)]


@pytest.mark.parametrize(("count", "critical_value"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042), (1000, 1.962)])
def test_a_margin_follows_the_table_of_students_t(count, critical_value):
    values = [count, *[0] * (count - 1)]  # Their mean and its standard error are both 1.
    assert summary.mean_and_margin(values) == pytest.approx((1, critical_value), abs=5e-4)


def test_an_interval_needs_two_values():
    assert (summary.mean_and_margin([1]), summary.mean_and_margin([])) == ((1, None), (None, None))


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ((0.9, 1.89, 2.91), "better"),
        ((1.1, 2.1, 3.11), "worse"),
        ((0.5, 2.1, 2.6), "within noise"),
        ((0,), "noise unknown"),
    ],
)
def test_differences_are_paired_by_seed(losses, verdict):
    assert summary.paired_difference(runs(*losses), runs(1, 2, 3), "loss")["verdict"] == verdict


def test_a_frontier_has_the_candidates_that_none_dominates():
    points = {"slow": (1.0, 9, 9), "fast": (2.0, 1, 9), "beaten": (2.5, 1, 3), "twin": (1.0, 9, 9)}
    rows = [
        {
            "entrant": name,
            "against": None,
            "loss": loss,
            "flops_per_token": flops,
            "decode_ms": ms,
            "kv_bytes_per_token": 1,
        }
        for name, (loss, flops, ms) in points.items()
    ]
    results = {name: runs(point[0], point[0]) for name, point in points.items()}
    summary.add_verdicts(rows, results, "loss")
    everywhere = list(summary.FRONTIER_COSTS)
    assert [row["frontiers"] for row in rows] == [everywhere, ["flops_per_token"], ["decode_ms"], everywhere]
    assert [row["against_best"] for row in rows] == ["within noise", "worse", "worse", "within noise"]
    summary.add_verdicts(rows[:3], results, "loss")
    assert rows[0]["against_best"] == "best"
