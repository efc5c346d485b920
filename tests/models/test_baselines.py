import numpy as np
import pytest
import torch

from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import train, untrained_student
from eyelib.experiments.reopen import open_run
from eyelib.models.baselines import BASELINES
from eyelib.training import Learner, Recipe, trainable_weights


def stepped(phantom, settings):
    """The names of all the tensors that two steps change. The first wakes the zeroed head."""
    task = untrained_student(phantom, settings).task
    before = {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
    learner = Learner(task, Recipe(1, 1, 1, 0.01, 0, False), np.array([0, 100]), np.array([1]))
    weights, _, losses = learner.train_round(1, trainable_weights(task.model), {})
    assert np.isfinite(losses["loss"] + learner.validate(weights).loss_sum)
    after = task.model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed <= set(weights), "a run folder would lose these"
    return changed


@pytest.mark.parametrize("name", BASELINES)
def test_each_baseline_builds_and_its_encoder_learns(phantom, smoke, name):
    changed = stepped(phantom, smoke.but(baseline=name))
    encoder = [key for key in changed if key.startswith("encoder")]
    assert encoder
    assert all(("lora_" in key) == BASELINES[name].lora for key in encoder)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit.r160_in1k"])
def test_any_timm_network_is_a_baseline(phantom, smoke, name):
    changed = stepped(phantom, smoke.but(baseline=name))
    assert {"lora_" in key for key in changed if "encoder" in key} == {"vit" in name}
    assert stepped(phantom, smoke.but(baseline=name, trains="heads")) == {
        "heads.weight",
        "heads.bias",
    }


def test_an_unknown_baseline_is_refused(phantom, smoke):
    with pytest.raises(EyelibError, match="Did you mean 'resnet'"):
        train(phantom, smoke.but(baseline="resnett"))


def test_the_student_can_train_its_heads_alone_or_everything(phantom, smoke):
    assert all(name.startswith("heads") for name in stepped(phantom, smoke.but(trains="heads")))
    everything = stepped(phantom, smoke.but(trains="all"))
    assert {"encoder.1.mlp.fc1.weight", "scales.0.kernel"} <= everything
    assert not any("lora_" in name for name in everything)


def test_a_baseline_reopens(phantom, smoke, tmp_path):
    settings = smoke.but(baseline="resnet", alpha=1, federated=False, rounds=1)
    trained = train(phantom, settings, tmp_path)
    assert open_run(tmp_path, phantom, "cpu").scores() == trained.scores()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
@pytest.mark.parametrize("name", BASELINES)
def test_each_baseline_learns_on_cuda(phantom, smoke, name):
    """There, PyTorch refuses any step that it can't repeat bit for bit."""
    assert stepped(phantom, smoke.but(baseline=name, device="cuda"))
