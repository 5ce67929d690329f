"""The equations of AVO and TRUFL, and that their losses are bounds."""

import math

import pytest
import torch
from torch.distributions import Normal

import tarry
from tarry.latent.avo import Chain
from tarry.latent.trufl import Boxes, logistic_log_density, tiling
from tarry.model.plain.network import uniform_noise


def standard(n, size=1):
    return Normal(torch.zeros(n, size), torch.ones(n, size))


def two_modes(z):
    return Normal(torch.tensor([-2.0, 2.0]), 0.4).log_prob(z).logsumexp(1) - math.log(2)


def test_a_chain_without_transitions_gives_a_plain_vaes_weight():
    z, log_weight = Chain(1, 0).sample(standard(9), two_modes)
    torch.testing.assert_close(log_weight, two_modes(z) - standard(9).log_prob(z)[:, 0])


def test_with_one_transition_the_annealed_objective_has_the_elbos_gradient():
    chain, gradients = Chain(1, 1), []
    for objective in (lambda *x: chain.sample(*x)[1], chain.annealed_objectives):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(objective(standard(64), two_modes).sum(), list(chain.parameters())))
    torch.testing.assert_close(*gradients)


def test_each_annealed_objective_trains_only_its_own_transition():
    chain = Chain(1, 3)
    chain.annealed_objectives(standard(8), two_modes)[1].sum().backward()
    for transitions in (chain.forwards, chain.reverses):
        assert [x.output.weight.grad is not None and bool(x.output.weight.grad.any()) for x in transitions] == [0, 1, 0]


def test_annealing_keeps_both_modes_and_the_weights_average_to_the_normaliser():
    chain = Chain(1, 4, hidden=16)
    optimizer = torch.optim.Adam(chain.parameters(), 1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        (-chain.annealed_objectives(standard(128), two_modes).mean()).backward()
        optimizer.step()
    with torch.no_grad():
        z, log_weight = chain.sample(standard(20_000), two_modes)
    assert min(((z - mode).abs() < 1).float().mean() for mode in (-2, 2)) > 0.3
    assert log_weight.mean() < 0
    assert float(log_weight.exp().mean()) == pytest.approx(1, abs=0.1)


@torch.no_grad()
def test_avos_bound_tightens_towards_the_likelihood_of_its_own_samples():
    def model(draws):
        return tarry.build("avo", vocab_size=5, width=8, latent_size=1, transitions=0, draws=draws).eval()

    ids, targets = torch.randint(5, (2, 16, 8))
    likelihood = -model(2048)(ids).logits.gather(2, targets[..., None]).mean()
    loose, tight = (model(draws).token_losses(ids, None, targets)[0].mean() for draws in (1, 512))
    assert loose > tight + 0.01
    assert float(tight) == pytest.approx(float(likelihood), abs=0.005)


def boxes(low, high, concentration):
    placed = Boxes(len(low), len(low[0]), concentration)
    placed.place(torch.as_tensor(low), torch.as_tensor(high))
    return placed


@pytest.mark.parametrize("concentration", [1, 2])
def test_a_truncated_density_integrates_to_one_and_is_that_of_its_samples(concentration):
    dequantiser, z = boxes([[0.1], [0.5]], [[0.6], [0.95]], concentration), torch.linspace(-6, 6, 48_001)
    masses = torch.trapezoid(dequantiser.log_densities(z[:, None]).exp(), z, dim=0)
    torch.testing.assert_close(masses, torch.ones(2), atol=1e-3, rtol=0)
    samples, log_q = dequantiser.sample(torch.zeros(4000).long(), 0.001 + 0.998 * torch.rand(4000, 1))
    torch.testing.assert_close(dequantiser.log_densities(samples)[:, 0], log_q, atol=1e-2, rtol=0)
    mean = torch.trapezoid(z * dequantiser.log_densities(z[:, None])[:, 0].exp(), z)
    torch.testing.assert_close(samples.mean(), mean, atol=0.03, rtol=0)


def test_the_whole_interval_gives_the_logistic():
    z = torch.linspace(-4, 4, 9)
    density = boxes([[0.0]], [[1.0]], 1).log_densities(z[:, None])[:, 0]
    torch.testing.assert_close(density, (z.sigmoid() * (-z).sigmoid()).log(), atol=1e-4, rtol=0)
    torch.testing.assert_close(density, logistic_log_density(z), atol=1e-4, rtol=0)


def test_a_tiling_has_volumes_in_proportion_and_no_overlap():
    weights = torch.rand(30) + 0.1
    low, high = tiling(weights, 3)
    torch.testing.assert_close((high - low).prod(1), weights / weights.sum())
    assert (torch.minimum(high[:, None], high) > torch.maximum(low[:, None], low)).all(2).sum() == 30


@torch.no_grad()
def test_disjoint_boxes_decode_exactly_and_gaussians_do_not():
    ids = torch.randint(12, (500,))
    for dequantiser, is_exact in (("truncated", True), ("uniform", True), ("gaussian", False)):
        network = tarry.build("trufl", vocab_size=12, width=8, dequantiser=dequantiser).network
        z, log_q = network.dequantiser.sample(ids, 0.01 + 0.98 * torch.rand(500, 4))
        assert (not network.log_posterior(ids, z, log_q).any()) == is_exact


@torch.no_grad()
def test_trufl_rejects_draws_outside_every_box_and_its_bound_holds():
    """An untrained prior is flat within a box, so the bound is close only if the box's density is fairly flat too."""
    model = tarry.build("trufl", vocab_size=3, width=8, latent_size=1, draws=4096, concentration=2).eval()
    network, ids = model.network, torch.zeros(300, 1).long()
    network.dequantiser.place(torch.tensor([[0.05], [0.3], [0.7]]), torch.tensor([[0.15], [0.5], [0.8]]))
    accepted = network.decoded_draws(torch.zeros(1, 8), torch.tensor([7])).sum() / 4096
    assert 0.2 < accepted < 0.6
    probabilities = model(ids, seed=range(300)).logits[:, 0].exp().mean(0)
    bounds = torch.stack([model.token_losses(ids, None, ids + target)[0].mean() for target in range(3)])
    gaps = bounds + probabilities.log()
    assert 0 < gaps.min() < gaps.max() < 1


def test_noise_is_uniform_and_strictly_inside_the_unit_interval():
    noise = uniform_noise(torch.arange(300), 0, 300)
    assert 0 < noise.min() < noise.max() < 1
    assert noise.histc(10, 0, 1).std() < 250
    assert abs(torch.corrcoef(noise[:2])[0, 1]) < 0.2
