"""What a reader passes or edits takes effect, or gives an error."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from flwr.server.strategy import FedAdam as LegacyFedAdam
from flwr.serverapp.strategy import FedAdam, FedProx
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import spectral_norm

from eyelib import build_model, fit, grad_cam, load_run, losses, open_run, predict
from eyelib.commands.compare import compare
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import fit_probe, fit_teacher
from eyelib.experiments.mixing import Fitness
from eyelib.models import lora, pretrained
from eyelib.models.deit import PatchScale
from eyelib.models.mvcavit import CrossAttention, MVCAViT
from eyelib.models.teacher import TeacherTrunk
from eyelib.models.view_encoder import ViewEncoder


class Small(nn.Module):
    """For an image or an eye. It has batch-norm, and a frozen layer that no seed rebuilds."""

    def __init__(self, classes):
        super().__init__()
        self.frozen = nn.Conv2d(3, 8, 8, stride=8).requires_grad_(False)
        self.norm, self.encoder = nn.BatchNorm2d(8), nn.Linear(8, classes)

    def forward(self, images):
        grids = self.norm(self.frozen(images[:, 0] if images.ndim == 5 else images))
        return self.encoder(grids.amax(dim=(2, 3)))


@pytest.fixture(scope="module")
def plain(smoke):
    return smoke.but(alpha=1, clients=2, precision="float32")


@pytest.fixture(scope="module", params=["paper 1", "paper 2"])
def paper(request, phantom, plain, eyes, smoke_two_view):
    return (phantom, plain) if request.param == "paper 1" else (eyes, smoke_two_view)


def answers(trained):
    return trained.predictions("test").filter(like="p_").to_numpy()


def listed(manifest, trained, path):
    rows = manifest.table.loc[trained.predictions("test").index, manifest.views]
    rows.map(lambda name: manifest.root / name).to_csv(path, index=False)
    return [str(path)]


def test_an_own_model_trains_resumes_reopens_and_predicts(paper, tmp_path, interrupt):
    manifest, settings = paper[0], paper[1].but(federated=True)
    model, run = Small(len(manifest.classes)), tmp_path / "run"
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    interrupt(fit, manifest, settings, run, model=model)
    trained = fit(manifest, settings, run, model=model)
    np.testing.assert_array_equal(answers(trained), answers(fit(manifest, settings, model=model)))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    moved = {n for n, w in load_run(run).weights().items() if not torch.equal(w, before[n])}
    assert {"encoder.weight", "norm.running_mean"} <= moved

    fresh, files = Small(len(manifest.classes)), listed(manifest, trained, tmp_path / "new.csv")
    np.testing.assert_allclose(answers(open_run(run, manifest, model=fresh)), answers(trained))
    done = predict(run, files, tmp_path / "p.csv", answer_all=True, model=fresh)
    np.testing.assert_allclose(done.table.filter(like="p_"), answers(trained), atol=1e-5)
    with pytest.raises(EyelibError, match="trained your own model, Small"):
        predict(run, files, tmp_path / "q.csv")
    with pytest.raises(EyelibError, match="passed `model`"):
        fit(manifest, settings, run, model=fresh)
    fresh.encoder.register_forward_hook(lambda layer, inputs, logits: 2 * logits)
    with pytest.raises(EyelibError, match="trunk or its code differs"):
        open_run(run, manifest, model=fresh)


def test_an_own_loss_is_the_one_that_is_minimised(paper, same_bits):
    manifest, settings = paper
    stock = fit(manifest, settings)
    assert same_bits(fit(manifest, settings, loss=nn.CrossEntropyLoss()), stock)
    named = fit(manifest, settings.but(loss="focal", focal_gamma=3))
    assert same_bits(fit(manifest, settings, loss=partial(losses.focal_loss, gamma=3)), named)
    assert not same_bits(named, stock)
    flat = fit(manifest, settings, loss=lambda logits, labels: 0 * logits.sum() + 7)
    column = "training_grading" if "training_grading" in flat.history else "training_loss"
    assert flat.history[column].tolist() == pytest.approx([7, 7])


def test_flowers_strategies_are_the_named_ones(paper, same_bits):
    manifest, settings = paper[0], paper[1].but(federated=True)
    stock = fit(manifest, settings)
    for strategy, named in [
        (FedProx(proximal_mu=5), {"strategy": "fedprox", "proximal_mu": 5}),
        (FedAdam(eta=0.02), {"strategy": "fedadam", "server_rate": 0.02}),
    ]:
        passed = fit(manifest, settings, strategy=strategy)
        assert same_bits(passed, fit(manifest, settings.but(**named)))
        assert not same_bits(passed, stock)


def test_a_new_layer_on_the_deit_learns_or_is_refused(phantom, plain):
    model = build_model(phantom, plain)
    model.extra = nn.Linear(64, 64)
    with pytest.raises(EyelibError, match="never uses extra.weight"):
        fit(phantom, plain, model=model)
    model.encoder.append(model.extra)
    trained = fit(phantom, plain, model=model)
    assert not torch.equal(trained.model.extra.weight, model.extra.weight)
    assert grad_cam(trained.model, trained.task.data.inputs([0]))["combined"].any()


def test_lora_alpha_reaches_training_and_the_merged_model(phantom, plain):
    stock, scaled = fit(phantom, plain), fit(phantom, plain.but(lora_alpha=400))
    assert abs(answers(scaled) - answers(stock)).max() > 1e-4
    images = scaled.task.data.inputs([0, 1])
    torch.testing.assert_close(lora.merge_lora(scaled.model)(images), scaled.model(images))


def test_a_lazy_layer_in_front_of_the_cached_layers_learns(eyes, smoke_two_view):
    front = nn.Sequential(nn.Flatten(0, 1), nn.LazyConv2d(3, 1), nn.Unflatten(0, (-1, 2)))
    model = nn.Sequential(front, build_model(eyes, smoke_two_view))
    still, moved = (
        fit(eyes, smoke_two_view.but(learning_rate=rate), model=model) for rate in (1e-12, 0.01)
    )
    assert not torch.allclose(still.model[0][1].weight, moved.model[0][1].weight)


def test_labels_that_were_edited_in_place_are_refused(phantom, plain):
    shuffled = replace(phantom)
    np.random.default_rng(0).shuffle(shuffled.labels)
    with pytest.raises(EyelibError, match="manifest was edited"):
        fit(shuffled, plain)


def test_predict_takes_one_path_as_well_as_a_list(phantom, plain, tmp_path):
    fit(phantom, plain, tmp_path / "run")
    for number, inputs in enumerate([phantom.paths[0], str(phantom.paths[0]), phantom.paths[:1]]):
        assert len(predict(tmp_path / "run", inputs, tmp_path / f"{number}.csv").table) == 1


def test_the_manuals_example_runs(repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (repository / "book/manual/own-ideas.md").read_text(encoding="utf-8")
    example = page.split("```python")[1].split("```")[0]
    exec(example.replace('"quick"', '"smoke"').replace('"phantom"', '"phantom", True'), {})
    assert load_run("runs/mine").record["passed"]["strategy"].startswith("FedAdam(eta=0.01)")


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


def mirroring(function):
    return lambda self, images: function(self, images.flip(-1))


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (losses, "student_loss", doubled),
        (PatchScale, "forward", doubled),
        (timm.layers.Attention, "forward", None),
        (TeacherTrunk, "forward", mirroring),
    ],
)
def test_a_patch_reaches_paper_1_through_every_cache(
    phantom, smoke, monkeypatch, owner, name, edit
):
    def history():
        losses = [
            fit(phantom, smoke, reuse=edit is not None).history,
            fit_probe(phantom, smoke).history,
        ]
        return np.concatenate([own["training_loss"] for own in losses])

    before, original = history(), getattr(owner, name)
    monkeypatch.setattr(owner, name, edit(original) if edit else lambda self, x, **_: x)
    changed = history() != before
    assert changed[: smoke.rounds].any()
    assert changed[smoke.rounds :].any() == (owner is not TeacherTrunk)  # a probe has no teacher
    monkeypatch.undo()
    np.testing.assert_array_equal(history(), before)


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (MVCAViT, "forward", mirroring),
        (CrossAttention, "forward", doubled),
        (ViewEncoder, "forward_early", mirroring),
    ],
)
def test_a_patch_reaches_paper_2s_training_and_its_swarm(
    eyes, smoke_two_view, same_bits, monkeypatch, owner, name, edit
):
    stock, rows = fit(eyes, smoke_two_view, reuse=True), np.arange(10)
    before = Fitness(stock.task, rows)(np.array([0.3, 0.6]))
    monkeypatch.setattr(owner, name, edit(getattr(owner, name)))
    assert not same_bits(fit(eyes, smoke_two_view, reuse=True), stock)
    inputs, targets = stock.task.data.inputs(rows), stock.task.data.targets(rows)
    stock.model.mix_logits.data = torch.tensor([0.3, 0.6]).logit()
    whole = stock.task.criterion(stock.model(inputs), targets).sum().item()
    after = Fitness(stock.task, rows)(np.array([0.3, 0.6]))
    assert abs(after - whole) < abs(before - whole) / 10


def test_a_folder_is_not_served_to_other_code_or_another_loss(
    phantom, plain, tmp_path, monkeypatch
):
    fit(phantom, plain, tmp_path)
    with pytest.raises(EyelibError, match="passed `loss`: None there, 'cross_entropy"):
        fit(phantom, plain, tmp_path, loss=cross_entropy)
    monkeypatch.setattr("eyelib.training.GRADIENT_NORM", 5)
    with pytest.raises(EyelibError, match="training code has been changed"):
        fit(phantom, plain, tmp_path)
    assert len(open_run(tmp_path, phantom).history) == plain.rounds


def test_a_swapped_trunk_is_refused_by_predict(phantom, plain, tmp_path):
    def another(*arguments, load=pretrained.load_vit):
        return load(*arguments).apply(lambda layer: getattr(layer, "reset_parameters", int)())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "load_vit", another)
        fit(phantom, plain, tmp_path / "run")
    with pytest.raises(EyelibError, match="trunk or its code differs"):
        predict(tmp_path / "run", [str(phantom.paths[0])], tmp_path / "p.csv")


def test_a_run_keeps_its_checkpoints_checksum_and_refuses_another(paper, tmp_path):
    (manifest, settings), file, run = paper, tmp_path / "trunk.safetensors", tmp_path / "run"
    safetensors.torch.save_file(weights := timm.create_model("test_vit").state_dict(), file)
    trained = fit(manifest, settings.but(checkpoint=file), run)
    assert any(
        torch.equal(w, weights["blocks.1.mlp.fc1.weight"]) for w in trained.model.parameters()
    )
    moved = file.rename(tmp_path / "moved.safetensors")
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), file)
    with pytest.raises(EyelibError, match="was trained on the trunk"):
        open_run(run, manifest)
    with pytest.raises(EyelibError, match="trunks `test_vit`"):
        fit(manifest, settings.but(checkpoint=file), run)
    np.testing.assert_allclose(answers(open_run(run, manifest, checkpoint=moved)), answers(trained))


def test_compare_shows_what_was_passed(phantom, plain, tmp_path):
    fit(phantom, plain, tmp_path / "a")
    own = {"loss": partial(losses.focal_loss, gamma=3), "strategy": FedProx(proximal_mu=0.5)}
    fit(phantom, plain, tmp_path / "b", **own)
    table = compare([tmp_path / "a", tmp_path / "b"])[0].sort_values("run")
    assert [name.split()[0] for name in table["loss"]] == ["cross_entropy", "focal_loss(gamma=3)"]
    assert [name.split()[0] for name in table["strategy"]] == ["fedavg", "FedProx(proximal_mu=0.5)"]
    assert load_run(tmp_path / "b").record["method"] == "federated_deit"


@pytest.mark.parametrize(
    ("changes", "own", "message"),
    [
        ({}, {"model": Small}, "an instance of torch.nn.Module"),
        ({}, {"model": Small(3)}, r"shape \(2, 7\)"),
        ({}, {"model": Small(7).requires_grad_(False)}, "nothing to train"),
        ({}, {"model": nn.Sequential(Small(7), spectral_norm(nn.Linear(7, 7)))}, "its buffer"),
        ({"init": "run"}, {"model": Small(7)}, "`init` is set"),
        ({}, {"loss": "focal"}, "a function of logits"),
        ({}, {"loss": partial(cross_entropy, reduction="none")}, "one number"),
        ({}, {"loss": nn.Linear(1, 1)}, "has parameters"),
        ({}, {"strategy": LegacyFedAdam}, "flwr.serverapp.strategy"),
        ({"federated": False}, {"strategy": FedAdam()}, "`federated` is False"),
        ({"strategy": "fedprox"}, {"strategy": FedAdam()}, "is fedprox"),
        ({"label_smoothing": 0.1}, {"loss": cross_entropy}, "`label_smoothing`"),
        ({"baseline": "test_resnet", "lora_alpha": 4}, {}, "has no LoRA"),
        ({"baseline": "test_resnet", "freeze_a": True}, {}, "has no LoRA"),
        ({"proximal_mu": 1}, {}, "no effect unless `strategy` is fedprox"),
        ({"rank": 0, "strategy": "exact_lora"}, {}, "needs a model with LoRA"),
    ],
)
def test_what_could_not_take_effect_is_refused(phantom, plain, tmp_path, changes, own, message):
    with pytest.raises(EyelibError, match=message):
        fit(phantom, plain.but(**changes), tmp_path / "run", **own)
    assert not (tmp_path / "run").exists()


def test_the_teacher_is_fitted_by_fedavg_whatever_the_students_strategy(phantom, smoke, same_bits):
    assert same_bits(
        fit_teacher(phantom, smoke.but(strategy="fedadam")), fit_teacher(phantom, smoke)
    )
