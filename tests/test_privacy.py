import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.optimize import brentq

from eyelib import privacy
from eyelib.data.batches import Examples
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import fit_probe, train
from eyelib.experiments.learners import recipe_for
from eyelib.experiments.private import PrivateDeiT
from eyelib.experiments.settings import settings_for
from eyelib.federation.grid import InProcessGrid
from eyelib.privacy import Budget, Ledger, SecretNoise
from eyelib.runs import RunWriter, load_run
from eyelib.training import Learner, trainable_weights


@pytest.fixture(scope="module")
def private():
    return settings_for("smoke", device="cpu", clients=2, epsilon=2, local_epochs=1)


@pytest.fixture
def gradients(monkeypatch):
    """Each step's noised gradient, as one vector."""
    seen, add_noise = [], SecretNoise.add_noise

    def note(optimiser):
        add_noise(optimiser)
        seen.append(torch.cat([weights.grad.flatten() for weights in optimiser.params]))

    monkeypatch.setattr(SecretNoise, "add_noise", note)
    return seen


def noting_draws(task, drawn):
    class Noted(Examples):
        def batch(self, rows):
            drawn.append(tuple(rows))
            return super().batch(rows)

    return replace(task, data=Noted(**vars(task.data)))


def one_round(task, rows, settings):
    learner = PrivateDeiT(settings).learner(
        Learner(task, recipe_for(settings), rows, rows), None, None
    )
    return learner.train_round(1, trainable_weights(task.model), {})


@pytest.mark.parametrize("trains", ["heads", "adapters"])
def test_a_step_is_the_sum_of_each_images_clipped_gradient(
    phantom, private, gradients, monkeypatch, trains
):
    monkeypatch.setattr(privacy, "ndtri", np.zeros_like)  # no noise
    monkeypatch.setattr(privacy, "CHUNK", 2)
    settings, rows = private.but(trains=trains, sampling_rate=1), np.arange(0, 100, 20)
    model = PrivateDeiT(settings).build_model(7)
    for weights in model.parameters():
        if weights.requires_grad:
            torch.nn.init.normal_(weights, std=0.1)
    twin = copy.deepcopy(model)
    alone, learnt = (
        PrivateDeiT(settings.but(trains="adapters")).task(twin, phantom),
        trainable_weights(twin),
    )
    named = [twin.get_parameter(name) for name in learnt]
    singles = [alone.data.batch(rows[[n]]) for n in range(len(rows))]
    each = [torch.autograd.grad(alone.criterion(twin(x), y), named) for x, y in singles]
    each = torch.stack([torch.cat([part.flatten() for part in one]) for one in each])
    clip = float(each.norm(dim=1).median())  # so that some are cut, and some aren't
    one_round(PrivateDeiT(settings).task(model, phantom), rows, settings.but(clip=clip))
    expected = (each * (clip / each.norm(dim=1, keepdim=True)).clamp(max=1)).sum(dim=0)
    torch.testing.assert_close(gradients[0], expected, atol=1e-4, rtol=1e-3)
    assert any("lora_A" in name for name in learnt) == (trains == "adapters")


def test_an_empty_draw_still_gets_gaussian_noise_of_the_planned_size(phantom, private, gradients):
    settings = private.but(clip=3, local_epochs=5)
    task = PrivateDeiT(settings).task(PrivateDeiT(settings).build_model(7), phantom)
    one_round(task, np.arange(0), settings)
    noise = torch.cat(gradients).numpy() / (3 * Budget(**settings.budget).noise)
    assert noise.std() == pytest.approx(1, abs=0.03)
    assert stats.kstest(noise, "norm").statistic < 0.03


def test_each_image_is_drawn_by_its_own_coin(linear_task, private):
    task, drawn = linear_task(), []
    counted = noting_draws(task, drawn)
    one_round(counted, np.arange(30), private.but(local_epochs=100, sampling_rate=0.5))
    sizes = [len(rows) for rows in drawn]
    assert np.mean(sizes) == pytest.approx(15, abs=1.2)
    assert 4 < np.var(sizes) < 12  # a binomial's is 7.5, and a fixed batch's 0
    assert all(len(set(rows)) == len(rows) for rows in drawn)


def test_no_seed_repeats_the_coins_or_the_noise(linear_task, private, gradients):
    task, drawn = linear_task(), []
    counted = noting_draws(task, drawn)
    for rows in (np.arange(30), np.arange(0)) * 2:
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        one_round(counted, rows, private.but(sampling_rate=0.5))
    assert drawn[:2] != drawn[2:]
    assert not torch.equal(gradients[2], gradients[6])  # those of the empty site are noise alone


def test_the_accountant_never_claims_less_than_the_gaussians_exact_epsilon():
    budget = Budget(3, 1e-5, sampling_rate=1, clip=1, rounds=9, local_epochs=1)
    mu = math.sqrt(budget.most_steps) / budget.noise

    def delta(e):  # Balle and Wang's formula, which is exact without sampling
        return stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu)

    exact = brentq(lambda e: delta(e) - 1e-5, 0, 20)
    assert 0.85 * 3 < exact < budget.epsilon_after(budget.most_steps) <= 3


def test_only_noised_weights_leave_a_site_and_the_seed_doesnt_repeat_them(
    phantom, private, same_bits, monkeypatch
):
    replies, deliver = [], InProcessGrid._deliver
    monkeypatch.setattr(
        InProcessGrid, "_deliver", lambda *a: replies.append(deliver(*a)) or replies[-1]
    )
    assert not same_bits(train(phantom, private, reuse=True), train(phantom, private, reuse=True))
    assert len(replies) == 2 * private.rounds * private.clients
    assert all(dict(reply.content["metrics"]) == {"num-examples": 1} for reply in replies)


def test_a_repeated_round_is_paid_for_again_until_the_budget_is_spent(phantom, private, tmp_path):
    def interrupted(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunWriter, "checkpoint", lambda *_: 1 / 0)  # the sites have answered
            with pytest.raises(ZeroDivisionError):
                train(phantom, private, folder)

    interrupted(tmp_path / "resumed")
    spent = {}
    for name in ("unbroken", "resumed"):
        train(phantom, private, tmp_path / name)
        spent[name] = load_run(tmp_path / name).record["privacy"]["epsilon"]
    assert spent["unbroken"] < spent["resumed"] <= private.epsilon
    assert Ledger(tmp_path / "resumed/ledger-1.json").steps == 3 * 4
    for _ in range(2):
        interrupted(tmp_path / "spent")
    assert len(train(phantom, private, tmp_path / "spent").history) == private.rounds - 1
    assert load_run(tmp_path / "spent").record["privacy"]["epsilon"] == spent["resumed"]
    with pytest.raises(EyelibError, match="ledger is missing"):
        Ledger(tmp_path / "lost.json").pay(2, Budget(**private.budget))


@pytest.mark.parametrize(
    "change",
    [{"alpha": 0.5}, {"weighted_sampling": True}, {"images_per_epoch": 9}, {"trains": "all"}],
)
def test_a_setting_that_would_void_the_guarantee_is_refused(change):
    with pytest.raises(EyelibError, match=f"`epsilon` needs `{min(change)}`"):
        settings_for("full", epsilon=1, **change)


def test_a_probe_doesnt_pass_for_private(phantom, private):
    with pytest.raises(EyelibError, match="Only `train`"):
        fit_probe(phantom, private)
