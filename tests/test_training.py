from dataclasses import replace

import numpy as np
import pytest
import torch

from eyelib.errors import EyelibError
from eyelib.metrics import Tally
from eyelib.rounds import Progress, train_pooled
from eyelib.training import Learner, Recipe, load_trainable, schedule, trainable_weights

ROWS = np.arange(59)  # with even classes a gradient is zero, and Adam would magnify its rounding
RECIPE = Recipe(rounds=6, local_epochs=1, batch_size=60, learning_rate=0.1, weighted_sampling=False)


def train(task, recipe):
    progress = Progress(recipe.rounds, trainable_weights(task.model))
    train_pooled(Learner(task, recipe, ROWS, ROWS), progress, lambda: None)
    return progress


def test_the_schedule_ramps_up_then_falls_as_a_cosine():
    assert [schedule(at) for at in (0, 0.05, 0.1, 0.55, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])


def test_rounds_equal_one_unbroken_adamw_loop(linear_task):
    plain = linear_task()
    adam = torch.optim.AdamW(plain.model.parameters(), weight_decay=0.01)
    for step in range(6):
        adam.param_groups[0]["lr"] = 0.1 * schedule((step + 0.5) / 6)
        adam.zero_grad()
        inputs, labels = plain.data.source[ROWS], torch.tensor(plain.labels[ROWS])
        torch.nn.functional.cross_entropy(plain.model(inputs), labels).backward()
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 1.0)
        adam.step()
    torch.testing.assert_close(train(linear_task(), RECIPE).weights, dict(plain.model.state_dict()))


def test_rounds_give_the_same_weights_however_they_lie_in_memory(linear_task):
    task = linear_task()
    task.model.weight.data = task.model.weight.data.T.contiguous().T
    turned = train(task, RECIPE)
    torch.testing.assert_close(turned.weights, train(linear_task(), RECIPE).weights)
    kept = [*turned.weights.values(), *turned.optimisers["pool"].values()]
    assert all(tensor.is_contiguous() for tensor in kept)  # which safetensors needs


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_used_and_stays_close_to_float32(linear_task, precision):
    exact = train(linear_task(), RECIPE).weights["weight"]
    mixed = train(linear_task(), replace(RECIPE, precision=precision))
    assert not torch.equal(mixed.weights["weight"], exact)
    torch.testing.assert_close(mixed.weights["weight"], exact, atol=0.01, rtol=0)
    assert ("scaler/scale" in mixed.optimisers["pool"]) == (precision == "float16")


def test_early_stopping_waits_for_patience_and_keeps_the_best_round():
    progress, stopped = Progress(rounds=10, patience=2, weights={}), []
    for round_, right in enumerate([5, 8, 7, 8], 1):
        confusion = np.array([[right, 10 - right], [10 - right, right]])
        progress.add_round({"round": round_}, {"loss": 0.0}, Tally(confusion, loss_sum=1.0))
        stopped.append(progress.finished)
    assert stopped == [False, False, False, True]
    assert progress.best_weights == {"round": 2}


def test_a_loss_that_is_not_finite_stops_pooled_training(linear_task):
    task = linear_task()
    with pytest.raises(EyelibError, match="isn't finite in round 1"):
        train(replace(task, criterion=lambda *given: task.criterion(*given) * torch.nan), RECIPE)


def test_weights_with_a_part_missing_are_refused(linear_task):
    with pytest.raises(ValueError, match="bias"):
        load_trainable(linear_task().model, {"weight": torch.zeros(3, 3)})
