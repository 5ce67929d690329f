import math

import pytest
import torch
from helpers import SMALL_RUN, only
from torch.distributions import Normal, kl_divergence

import tarry
from tarry.checkpoint.conversion import with_method
from tarry.model.core.noise import normal_noise
from tarry.model.feedforward.eve_control import Controllers, ControlSettings
from tarry.spec.objectives import next_token_loss
from tarry.testing import Subject
from tarry.testing.contract import assert_close
from tarry.testing.subject import SHAPE
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

SILENCE = only("noise", lambda _, __, values: {"noise": values["noise"] * 0})


def exposed(model, ids, **options):
    seen = {}
    with torch.no_grad():
        output = model(ids, tap=only("noise", lambda site, _, values: seen.update({site.layer: values})), **options)
    return seen, output


def test_noise_is_standard_normal_and_independent():
    noise = normal_noise(torch.arange(4000), 3, 5, 51).double()
    assert noise.shape == (4000, 51)
    levels = torch.tensor([0.001, 0.05, 0.3, 0.5, 0.7, 0.95, 0.999], dtype=torch.float64)
    assert_close(noise.flatten().quantile(levels), Normal(0, 1).icdf(levels), atol=0.05, rtol=0)
    others = [noise.roll(1, 0), normal_noise(torch.arange(4000), 4, 5, 51), normal_noise(torch.arange(4000), 3, 6, 51)]
    correlations = torch.cat([noise, *others], 1).T.corrcoef() - torch.eye(4 * 51)
    assert correlations.abs().max() < 5 / math.sqrt(4000)


def test_evaluation_samples_and_the_seed_repeats_it():
    subject = Subject("eve")
    assert subject.logits(subject.ids, seed=1).equal(subject.logits(subject.ids, seed=1))
    assert not torch.allclose(subject.logits(subject.ids, seed=1), subject.logits(subject.ids, seed=2), atol=0.01)


def test_without_noise_it_is_its_twin():
    subject = Subject("eve")
    twin = with_method(subject.model, "eve", {"stochastic": False}, seed=0)
    quiet = subject.logits(subject.ids, tap=SILENCE)
    output = twin(subject.ids, routing="teacher")
    assert_close(output.logits, quiet)
    assert not output.trace.losses()


@pytest.mark.parametrize(("routing", "samples"), [("teacher", 4), ("causal", 12)])
def test_the_noise_is_that_of_a_mean_of_samples(routing, samples):
    subject = Subject("eve")
    single = with_method(subject.model, "eve", {"training_samples": 1, "scoring_samples": 1}, seed=0)
    noise, single_noise = (exposed(x, subject.ids, routing=routing)[0][0]["noise"] for x in (subject.model, single))
    assert single_noise.var().item() == pytest.approx(1, abs=0.15)
    assert_close(noise * math.sqrt(samples), single_noise)


def test_dropout_acts_in_training_alone_and_keeps_the_mean():
    subject, seen = Subject("eve", stochastic=False, dropout=0.25), []
    subject.model.blocks[0].ffn.mean.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    subject.model.eval()(subject.ids, routing="teacher")
    subject.model.train()(subject.ids)
    whole, dropped = seen
    assert whole.all()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_close(dropped[dropped != 0], whole[dropped != 0] / 0.75)


def test_it_costs_what_swiglu_would():
    costs = [tarry.build(method, vocab_size=9).blocks[0].ffn.macs for method in ("eve", "dense")]
    assert costs[0] == pytest.approx(costs[1], rel=0.005)


def test_a_fresh_memory_and_prior_change_nothing():
    subject = Subject("eve")
    richer = with_method(subject.model, "eve", {"memory": True, "learned_prior": True}, seed=0)
    output, plain = (model(subject.ids, routing="teacher") for model in (richer, subject.model))
    assert_close((output.logits, output.auxiliary_loss), (plain.logits, plain.auxiliary_loss))


def test_memory_prior_and_losses_follow_their_equations():
    subject = Subject("eve", layers=1, memory=True, learned_prior=True)
    ffn, drives = subject.model.blocks[0].ffn, []
    ffn.mean.register_forward_hook(lambda _, __, out: drives.append(out))
    seen, output = exposed(subject.model, subject.ids, routing="teacher")
    drive, keep = drives[0].unflatten(0, subject.ids.shape), ffn.memory.keep_logit.sigmoid()
    memories = [torch.zeros_like(drive[:, 0])]
    for step in drive.unbind(1)[:-1]:
        memories.append(keep * memories[-1] + (1 - keep) * step)
    memory = torch.stack(memories, 1).flatten(0, 1)
    mean = drives[0] + ffn.memory.gain * memory
    prior = Normal(ffn.prior.mean + ffn.prior.memory_gain * memory, ffn.prior.log_spread.exp())
    divergence = kl_divergence(Normal(mean, seen[0]["latent_sigma"]), prior)
    assert_close((seen[0]["latent_mean"], seen[0]["latent_divergence"]), (mean, divergence))

    energy = mean.square().unflatten(0, subject.ids.shape).mean(1)
    band = (energy - energy.clamp(0.08, 0.145)).square().mean()
    assert_close(output.auxiliary_loss, 2e-4 * 3072 * divergence.mean() + 0.004 * band)


def test_the_homeostat_at_full_gain_puts_units_on_the_edge():
    controllers = Controllers(ControlSettings(), 3)
    controllers.energy.copy_(energy := torch.tensor([0.02, 0.1, 0.9]))
    factor = controllers.rescaling(gain=1, largest=100)
    assert_close((energy * factor**2, controllers.energy), [torch.tensor([0.08, 0.1, 0.145])] * 2)


def test_the_thermostat_moves_each_weight_by_its_own_error():
    controllers = Controllers(ControlSettings(homeostat=False, control_warmup=20), 5)
    means = {"divergence": torch.tensor([0.01, 0.2, 0.5, 9.0, 0.2]), "active": torch.tensor([1, 1, 1, 1, 0.01])}
    for done in (10, 25):
        controllers.step(done, means)
    assert (controllers.kl_weights == 2e-4).all()
    controllers.step(30, means)
    assert_close((controllers.kl_weights / 2e-4).log(), 0.2 * torch.tensor([-0.04, 0, 0.2, 1, -0.5]))


def test_controllers_ignore_accumulation_and_pull_units_into_the_band():
    states = []
    for accumulation in (1, 3):
        subject = Subject("eve", layers=1, control_warmup=0, control_every=1)
        for done in range(1, 41):
            measures, run = [], StepSettings(accumulation=accumulation)
            accumulate_gradients(subject.model, subject.ids, next_token_loss, run, measures=measures)
            subject.model.after_step(done, 40, measures)
        states.append(subject.model.state_dict())
    assert_close(*states, atol=1e-6)
    energy = exposed(subject.model, subject.ids[:, :-1])[0][0]["latent_mean"].square().mean(0)
    assert 0.079 < energy.min() < energy.max() < 0.146


def test_the_controllers_state_is_saved(corpus, tmp_path):
    tarry.train("eve", data=corpus, out=tmp_path, control_warmup=2, control_every=2, **SMALL_RUN)
    controllers = tarry.load(tmp_path, device="cpu").blocks[1].ffn.controllers
    assert controllers.energy.min() > 0
    assert len(controllers.kl_weights.unique()) > 1


def test_added_to_a_trained_model_it_starts_one_percent_away():
    base = Subject("dense")
    with pytest.raises(tarry.TarryError, match="eve fits itself to a sample of text"):
        tarry.convert(base.model, "eve")
    model, expected = tarry.convert(base.model, "eve", base.ids), base.logits(base.ids)
    seen, output = exposed(model, base.ids)
    assert 1e-3 < (output.logits - expected).norm() / expected.norm() < 0.05
    assert_close(model(base.ids, tap=SILENCE).logits, expected)
    mean, scale = seen[2]["latent_mean"], model.blocks[2].ffn.scale
    assert_close(torch.var_mean(mean, 0, correction=0), (torch.ones(100), torch.zeros(100)))
    neurons = mean * scale.spread + scale.centre
    assert_close(seen[2]["latent_sigma"] * scale.spread, 0.01 * neurons.square().mean(0).sqrt(), atol=1e-7)


def test_train_from_fits_the_units(run, trained, corpus, tmp_path):
    settings = {"steps": 1, "learning_rate": 1e-9, "validation_tokens": 1024, "device": "cpu"}
    tarry.train("dense+eve", start_from=run, data=corpus, out=tmp_path, **settings)
    model, ids = tarry.load(tmp_path, device="cpu"), torch.tensor([list(corpus.read_bytes()[:64])])
    assert_close(model(ids, tap=SILENCE).logits, tarry.convert(trained, "dense")(ids).logits)
    assert model.blocks[0].ffn.scale.centre.any()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"band": [0.2, 0.1]}, "two rising numbers"),
        ({"unit_mean": "swiglu"}, "set homeostat=false"),
        ({"kl_weight": 0}, "set thermostat=false"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.build("eve", **SHAPE, **settings)
