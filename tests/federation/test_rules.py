import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import Array
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedProx

from eyelib import fit, open_run
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import untrained_student
from eyelib.experiments.learners import learners_for, recipe_for
from eyelib.federation.grid import train_federated
from eyelib.federation.rules import ExactLoRA
from eyelib.models.lora import merge_lora
from eyelib.rounds import Progress
from eyelib.training import Learner, Recipe, load_trainable, schedule, trainable_weights

BIAS = "heads.class_head.bias"
RECIPE = Recipe(2, 3, 60, learning_rate=0.1, weight_decay=0, weighted_sampling=False)


@pytest.fixture
def sites(linear_task):
    task, rows = (
        linear_task(),
        {"a": np.arange(0, 11), "b": np.arange(11, 40), "c": np.arange(40, 50)},
    )
    return {name: Learner(task, RECIPE, own, own, n) for n, (name, own) in enumerate(rows.items())}


def federate(sites, strategy, rounds=2):
    start = {"weight": torch.zeros(3, 3), "bias": torch.zeros(3)}
    train_federated(sites, progress := Progress(rounds, start), lambda: None, strategy)
    return progress


def test_fedprox_adds_the_term_that_flower_documents(sites, linear_task):
    task, rows = linear_task(), sites["a"].training_rows
    adam = torch.optim.AdamW(task.model.parameters(), weight_decay=0)
    for step in range(3):
        adam.param_groups[0]["lr"] = 0.1 * schedule((step + 0.5) / 6)
        adam.zero_grad()
        distance = sum(weights.square().sum() for weights in task.model.parameters())  # from zeros
        inputs, targets = task.data.batch(rows)
        (task.criterion(task.model(inputs), targets) + 4 / 2 * distance).backward()
        torch.nn.utils.clip_grad_norm_(task.model.parameters(), 1)
        adam.step()
    alone = FedProx(proximal_mu=4, min_train_nodes=1, min_available_nodes=1)
    torch.testing.assert_close(
        federate({"a": sites["a"]}, alone, 1).weights, dict(task.model.state_dict())
    )


def test_fedadams_first_step_by_hand_and_in_silence(sites, caplog):
    delta = federate(sites, FedAvg(), rounds=1).weights["weight"]
    rate = 0.3 * (1 - 0.99**2) ** 0.5 / (1 - 0.9**2)
    expected = rate * 0.1 * delta / ((0.01 * delta**2).sqrt() + 1e-3)
    with caplog.at_level(logging.INFO, "flwr"):
        torch.testing.assert_close(federate(sites, FedAdam(eta=0.3), 1).weights["weight"], expected)
    assert caplog.records == []


@pytest.mark.parametrize("seed", range(3))
def test_exact_lora_gives_the_mean_of_the_sites_merged_weights(phantom, smoke, seed):
    settings = smoke.but(strategy="exact_lora", lora_alpha=20, seed=seed, learning_rate=0.1)
    student = untrained_student(phantom, settings)
    sites = learners_for(
        student.task, recipe_for(settings, student.cohort), student.cohort, settings
    )

    def merged(weights):
        load_trainable(student.model, weights)
        return merge_lora(student.model).blocks[0].attn.qkv.query.weight.numpy()

    train_federated(
        sites, progress := Progress(1, trainable_weights(student.model)), int, ExactLoRA()
    )
    updates = [
        site.train_round(2, progress.weights, progress.optimisers[n])[0]
        for n, site in sites.items()
    ]
    counts, progress.rounds = [site.weight for site in sites.values()], 2
    wanted = np.average([merged(update) for update in updates], axis=0, weights=counts)
    train_federated(sites, progress, int, ExactLoRA())
    np.testing.assert_allclose(merged(progress.weights), wanted, atol=1e-5)
    images = student.task.data.inputs([0])
    torch.testing.assert_close(merge_lora(student.model)(images), student.model(images))
    plain = {n: w * ("residual" not in n) for n, w in progress.weights.items()}
    assert abs(merged(plain) - wanted).max() > 1e-4


class Remembering(FedAvg):
    """Its state is a dict with numbers for keys."""

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        self.biases = getattr(self, "biases", {}) | {server_round: mean[BIAS].numpy()}
        mean[BIAS] = Array(self.biases[server_round] + self.biases[1])
        return mean, metrics


@pytest.mark.parametrize(
    "strategy",
    [Remembering(), FedAdam(eta=0.01), FedAvgM(server_momentum=0.9), FedAvg(fraction_train=0.7)],
)
def test_a_strategy_resumes_to_the_same_bits(
    phantom, smoke, strategy, tmp_path, interrupt, same_bits
):
    settings = smoke.but(alpha=1, rounds=3)
    interrupt(fit, phantom, settings, tmp_path, strategy=strategy)
    resumed, unbroken = (fit(phantom, settings, out, strategy=strategy) for out in (tmp_path, None))
    assert resumed.history.equals(unbroken.history)
    assert same_bits(open_run(tmp_path, phantom), unbroken)


def test_a_strategy_whose_state_was_not_saved_does_not_resume(phantom, smoke, tmp_path, interrupt):
    class Counting(FedAvg):
        rounds = 0

        def aggregate_train(self, server_round, replies):
            self.rounds += 1
            return super().aggregate_train(server_round, replies)

    interrupt(fit, phantom, smoke.but(alpha=1), tmp_path, strategy=Counting())
    with pytest.raises(EyelibError, match="can't resume, because Counting"):
        fit(phantom, smoke.but(alpha=1), tmp_path, strategy=Counting())


def test_the_checks_stay_around_any_strategy(sites):
    task = sites["b"].task
    sites["b"] = replace(
        sites["b"], task=replace(task, criterion=lambda *a: task.criterion(*a) / 0)
    )
    with pytest.raises(EyelibError, match="Round 1 stopped: b sent values .* aren't finite"):
        federate(sites, FedAdam())


class Spoiling(FedAvg):
    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        mean["bias"] = Array(np.full(3, np.nan))
        return mean, metrics


class Configuring(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = 0.5
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (Spoiling(), "`strategy` sent values in 'bias' that aren't finite"),
        (Configuring(), "sends 'lr', which the sites don't act on"),
        (FedAvg(min_available_nodes=4), "Lower `min_available_nodes`"),
        (FedAvg(fraction_evaluate=0.5), "leave `fraction_evaluate` out"),
        (FedAvg(arrayrecord_key="weights"), "must send 'arrays'"),
        (ExactLoRA(), "needs its matrices"),
    ],
)
def test_a_strategy_that_could_not_work_is_refused(sites, strategy, message):
    with pytest.raises(EyelibError, match=message):
        federate(sites, strategy)
