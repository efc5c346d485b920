from dataclasses import replace

import numpy as np
import pytest
import torch

from eyelib.federation.grid import InProcessGrid, train_federated
from eyelib.federation.strategy import SiteError
from eyelib.rounds import Progress
from eyelib.training import Learner, Recipe, trainable_weights

RECIPE = Recipe(rounds=3, local_epochs=2, batch_size=8, learning_rate=0.05)


@pytest.fixture
def sites(linear_task):
    task = linear_task()
    return {
        "north": Learner(task, RECIPE, np.arange(0, 10), np.arange(40, 47), 1),
        "south": Learner(task, RECIPE, np.arange(10, 35), np.arange(47, 60), 2),
        "west": Learner(task, RECIPE, np.arange(35, 40), np.arange(0), 3),
    }


@pytest.fixture
def progress(sites):
    return Progress(3, trainable_weights(sites["north"].task.model))


def test_algorithm_1_by_hand(sites, progress):
    weights, states = progress.weights, {name: {} for name in sites}
    for round_ in (1, 2, 3):
        updates = {}
        for name, site in sites.items():
            updates[name], states[name], _ = site.train_round(round_, weights, states[name])
        shares = {"north": 10 / 40, "south": 25 / 40, "west": 5 / 40}
        weights = {key: sum(shares[n] * updates[n][key] for n in sites) for key in weights}
    train_federated(sites, progress, lambda: None)
    torch.testing.assert_close(progress.weights, weights)


def test_the_sites_counts_give_the_scores_of_all_their_images(sites, progress):
    train_federated(sites, progress, lambda: None)
    pooled = replace(sites["north"], validation_rows=np.arange(40, 60)).validate(progress.weights)
    for name in ("loss", "accuracy", "macro_f1"):
        assert progress.history[-1][f"validation_{name}"] == pytest.approx(pooled.scores()[name])


def test_only_trainable_weights_and_counts_travel_and_are_counted(sites, progress, monkeypatch):
    sites["north"].task.model.bias.requires_grad_(False)
    del progress.weights["bias"]
    down, up, deliver = [], [], InProcessGrid.send_and_receive

    def listen(grid, messages, timeout):
        replies = deliver(grid, messages)
        down.extend(record for message in messages for record in message.content.values())
        up.extend(record for reply in replies for record in reply.content.values())
        return replies

    monkeypatch.setattr(InProcessGrid, "send_and_receive", listen)
    train_federated(sites, progress, lambda: None)
    assert set().union(*down) == {"weight", "server-round"}
    assert set().union(*up) == {"weight", "num-examples", "loss", "confusion", "loss-sum"}
    for way, records in {"bytes_down": down, "bytes_up": up}.items():
        assert sum(row[way] for row in progress.history) == sum(r.count_bytes() for r in records)


def test_a_site_that_fails_is_named_and_its_round_is_not_kept(sites, progress):
    task = sites["south"].task

    def criterion(*given):
        if progress.history:
            raise OSError("disk gone")
        return task.criterion(*given)

    sites["south"] = replace(sites["south"], task=replace(task, criterion=criterion))
    with pytest.raises(SiteError, match=r"Round 2 stopped: south failed \(OSError: disk gone\)"):
        train_federated(sites, progress, lambda: None)
    assert len(progress.history) == 1
