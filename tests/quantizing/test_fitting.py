import pytest
import torch
from torch.testing import assert_close

import tarry
from tarry.formats.lowbit.grid import round_to_nearest
from tarry.formats.lowbit.layout import BLOCK
from tarry.quantizing.feedback import Factors, round_with_feedback
from tarry.quantizing.fitting import fit_embedding, input_scales
from tarry.quantizing.moments import STRIP, Moments
from tarry.quantizing.widths import Worth, choose_widths


def correlated(*shape):
    root = torch.randn(*shape, shape[-1]) * torch.logspace(0, -1.5, shape[-1])
    return root @ root.mT + 0.01 * torch.eye(shape[-1])


def test_the_factors_multiply_back_to_the_moment():
    moment = correlated(2, 40)
    feedback, pivots = Factors.of(moment)
    assert feedback.equal(feedback.triu(1))
    assert_close((feedback + torch.eye(40)) * pivots[:, None] @ (feedback + torch.eye(40)).mT, moment)


def test_each_weight_is_the_nearest_to_its_target_in_the_papers_equation():
    weights, bits = torch.randn(100, 160), torch.arange(100) // BLOCK + 3
    inputs, outputs = Factors.of(correlated(160)).feedback, Factors.of(correlated(2, 64)).feedback
    rounded = round_with_feedback(weights, bits, inputs, outputs)
    errors, across = weights - rounded.values(), torch.block_diag(*outputs)[:100, :100]
    targets = weights + errors @ inputs + across.T @ errors @ (inputs + torch.eye(160))
    top = (2**bits - 1)[:, None]
    levels = (targets / rounded.scales[:, None] + top / 2).clamp(min=0).clamp(max=top)
    assert (levels - rounded.integers).abs().max() < 0.501


def test_feedback_on_each_side_lowers_the_error_that_matters():
    weights, bits, inputs, outputs = torch.randn(64, 160), torch.full((64,), 4), correlated(160), correlated(1, 64)
    feedback = Factors.of(inputs).feedback, Factors.of(outputs).feedback
    roundings = round_to_nearest(weights, bits), *(round_with_feedback(weights, bits, *feedback[:n]) for n in (1, 2))
    plain, one, both = ((outputs[0] @ (e := weights - x.values()) @ inputs @ e.T).trace() for x in roundings)
    assert both < one / 2 < plain / 4


def test_the_moment_of_the_inputs_is_whole_though_only_half_is_multiplied():
    x, moments = torch.randn(50, 2 * STRIP + 7), Moments(whole=True)
    for batch in x.split(20):
        moments.add_inputs("layer", batch)
    assert_close(moments.pop_inputs("layer"), x.T @ x / 50)


def test_behind_a_norm_the_moments_do_not_overrate_a_matrix():
    """A token with large inputs has small gradients there, so plain moments would multiply two large means."""
    model = tarry.build(vocab_size=8, norms="post")
    block, shape = model.blocks[0], model.config.shape
    x, moments = torch.randn(40, shape.ffn_width) * torch.logspace(0, 2, 40)[:, None], Moments(False, shape)
    with moments.watching(block):
        output = block.ffn.output(x)
        output.retain_grad()
        (block.ffn_output_norm(output) * torch.randn_like(output)).sum().backward()
    estimate = moments.pop_inputs("ffn.output").sum() * moments.outputs["ffn.output"].diagonal(dim1=1, dim2=2).sum()
    assert_close(estimate, x.square().sum(1) @ output.grad.square().sum(1), rtol=1e-4, atol=0)


def test_an_embeddings_common_tokens_get_more_bits():
    weights, ids = torch.randn(100 * BLOCK - 5, 64), torch.tensor([7 * BLOCK] * 9 + [3 * BLOCK, 100 * BLOCK - 6] * 2)
    matrix = fit_embedding(weights, ids, 4)
    errors, bits = (matrix.dense(torch.float32) - weights).square().mean(1), matrix.header.bits
    assert (bits[[7, 3, 99]].tolist(), bits.min(), bits.mean() < 4.5) == ([7, 7, 7], 4, True)
    assert errors[ids].max() < errors.median() / 10


def test_only_an_input_that_stands_out_is_kept():
    squares, worth = torch.rand(500) + 0.1, torch.rand(500) + 0.1
    squares[7], worth[90], squares[200], worth[300] = 1e6, 1e6, 0, 0
    scales = input_scales(squares, worth)
    assert (scales == 0).nonzero().flatten().tolist() == [7, 90]
    assert scales.isfinite().all()


@pytest.mark.parametrize("bits", [3.5, 4.25, 6])
def test_widths_fill_the_size_and_follow_the_worth(bits):
    worths = [Worth(torch.logspace(0, 2, 2048) * scale, 512, 0) for scale in (1, 3.4)]
    widths = choose_widths(worths, bits * 2 * 2048 * 512)
    spent = sum(worth.fewest_bits + 512 * int((each - 2).sum()) for worth, each in zip(worths, widths, strict=True))
    assert 0 <= bits * 2 * 2048 * 512 - spent < BLOCK * 512
    by_worth = torch.cat(widths)[::BLOCK][torch.cat([worth.blocks for worth in worths]).argsort()]
    assert by_worth.diff().unique().tolist() == [0, 1]
