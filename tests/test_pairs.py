"""Any two methods from different axes work together, or are refused with a reason."""

from itertools import combinations

import pytest

import tarry
from tarry.testing import Subject
from tarry.testing.contract import cached_equals_uncached, causality

AXES = {name: tarry.describe(name)["axis"] for name in tarry.methods()}
PAIRS = [pair for pair in combinations(AXES, 2) if AXES[pair[0]] != AXES[pair[1]]]
WHOLE_STACKS = {"dense", "pause", "channels", "adaptive-experts"}


def expected_refusal(first, second):
    if first == "channels" and second in ("moa", "moe", "gated-moe"):
        return "has experts"
    if first == "adaptive-experts" and second in ("moe", "eve"):
        return "both set the"
    if first in ("satformer", "resformer") and second == "convolution":
        return "another size"
    if first == "sut" and AXES[second] in ("mixer", "feed-forward") and second not in ("moa", "moe"):
        return "both set the"
    if AXES[first] == "depth" and second in ("denseformer", "muddformer") and first not in WHOLE_STACKS:
        return "skips or repeats blocks"
    if first.endswith(("cotformer", "ouro")) and second in ("stick-breaking", "path", "deltanet", "convolution"):
        return "in one order"
    if AXES[first] == "depth" and second == "hyper-connections":
        return None if first in {*WHOLE_STACKS, "universal", "cotformer"} else "one residual"
    return None


def marked_pairs():
    """In `make test`, each method meets each other axis at least once. The remaining pairs are slow tests."""
    met = set()
    for first, second in PAIRS:
        meetings = set() if expected_refusal(first, second) else {(first, AXES[second]), (second, AXES[first])}
        yield pytest.param(first, second, marks=[pytest.mark.slow] * bool(meetings and meetings <= met))
        met |= meetings


@pytest.mark.parametrize(("first", "second"), list(marked_pairs()))
def test_a_pair(first, second):
    if reason := expected_refusal(first, second):
        with pytest.raises(tarry.TarryError, match=f"cannot be combined: .*{reason}"):
            tarry.build(f"{first}+{second}", vocab_size=9)
        return
    subject = Subject(f"{first}+{second}")
    causality(subject)
    cached_equals_uncached(subject, splits=[[0, 9, 10, 11, 20, 32]])


def test_a_refusal_can_depend_on_the_settings():
    with pytest.raises(tarry.TarryError, match="one residual"):
        tarry.build("universal+hyper-connections", vocab_size=9, pass_norm=True)
