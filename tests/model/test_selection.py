import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tarry.model.core.tokens import Layout, Tokens, select, select_top_k


@st.composite
def grids(draw):
    """A padding mask and scores with many ties, both [rows, time]."""
    rows, time = draw(st.integers(1, 4)), draw(st.integers(1, 12))

    def grid(cells):
        return torch.tensor(draw(st.lists(cells, min_size=rows * time, max_size=rows * time))).view(rows, time)

    return grid(st.just(True) if draw(st.booleans()) else st.booleans()), grid(st.integers(-2, 2)).float()


@given(grids(), st.integers(1, 100))
def test_top_takes_each_rows_best_real_tokens_in_position_order(case, percent):
    mask, scores = case
    chosen = select_top_k(scores[mask], Layout.of(scores, mask), percent / 100)
    for row in range(len(mask)):
        real = scores[row][mask[row]].tolist()
        ranked = sorted(range(len(real)), key=lambda position: (-real[position], position))
        assert chosen.position[chosen.row == row].tolist() == sorted(ranked[: max(1, percent * len(real) // 100)])


@given(grids())
def test_a_selection_of_a_selection_knows_its_place(case):
    mask, scores = case
    first = select(scores[mask] >= 0, Layout.of(scores, mask))
    second = select(scores.flatten()[first.origin] < 2, first)
    expected = mask & (scores >= 0) & (scores < 2)
    assert second.origin.tolist() == expected.flatten().nonzero().flatten().tolist()
    assert second.position.equal((mask.cumsum(1) - 1)[expected])
    assert second.column.equal((expected.cumsum(1) - 1)[expected])
    assert second.from_rows(second.to_rows(second.origin)).equal(second.origin)


@given(grids())
def test_a_step_sees_and_changes_only_the_chosen(case):
    mask, scores = case
    layout, hidden, seen = Layout.of(scores, mask), scores[mask][:, None], []
    picked = hidden > 0

    def step(some):
        seen.extend(some.state["origin"].tolist())
        return some.with_hidden(some.hidden + 10).with_state(mark=some.hidden)

    tokens = Tokens(hidden, layout, {"origin": layout.origin, "mark": 0 * hidden})
    after = tokens.run_on(select(picked[:, 0], layout), step, weight=torch.full((layout.size,), 0.5))
    assert seen == layout.origin[picked[:, 0]].tolist()
    assert after.hidden.equal(hidden + 5 * picked)
    assert after.state["mark"].equal(hidden * picked)


@pytest.mark.parametrize(("capacity", "time", "kept"), [(0.29, 100, 29), (0.5, 7, 3), (0.01, 5, 1), (1, 5, 5)])
def test_the_quota_is_the_floor_but_at_least_one(capacity, time, kept):
    assert select_top_k(torch.zeros(time), Layout.of(torch.zeros(1, time)), capacity).size == kept
