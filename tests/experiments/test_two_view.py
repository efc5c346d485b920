from dataclasses import replace

import numpy as np
import pytest
import torch

from eyelib.box_losses import composite_loss
from eyelib.data.batches import Targets
from eyelib.data.catalogue import load_dataset
from eyelib.data.transforms import to_tensor
from eyelib.errors import EyelibError
from eyelib.experiments import fitting, two_view
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.frozen_cache import cached_early_layers
from eyelib.experiments.mixing import Fitness, held_out_rows
from eyelib.experiments.two_view import TwoView, train_two_view
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.models.mvcavit import Outputs
from eyelib.models.pretrained import weights_file
from eyelib.runs import load_run
from eyelib.training import probabilities


def alter_views(monkeypatch, change):
    load = two_view.load_views

    def altered(*arguments):
        views = load(*arguments)
        change(images := np.array(views.images))
        return replace(views, images=images)

    monkeypatch.setattr(two_view, "load_views", altered)


@pytest.fixture(scope="module")
def m4(smoke_two_view):
    return smoke_two_view.but(variant="m4")


@pytest.fixture(scope="module")
def trained(eyes, m4):
    return train_two_view(eyes, m4)


@pytest.fixture(scope="module")
def many_eyes():
    """Enough drawn eyes to learn grades from."""
    return replace(load_dataset("phantom", real="deepdrid"), boxes=None)


@pytest.fixture(scope="module")
def pretrained():
    """The real networks, on small images: random ones learn too little in a test's time."""
    settings = two_view_settings("quick", image_size=96, rounds=3, batch_size=8, encoder_rate=2)
    try:
        weights_file(settings.cnn), weights_file(settings.vit)
    except EyelibError:
        pytest.skip("the pretrained weights can't be had")
    return settings


def test_two_views_beat_one_where_some_lesions_show_in_one_only(many_eyes, pretrained):
    kappas = {
        v: train_two_view(many_eyes, pretrained.but(variant=v)).scores()["kappa"]
        for v in ("m1", "m3")
    }
    assert kappas["m3"] > kappas["m1"] + 0.1, kappas


@pytest.mark.parametrize("noisy", [0, 1], ids=["macula", "disc"])
def test_under_plain_fusion_the_swarm_leaves_a_view_of_noise(
    many_eyes, pretrained, monkeypatch, noisy
):
    def drown(images):
        images[:, noisy] = np.random.default_rng(0).integers(0, 256, images[:, noisy].shape)

    alter_views(monkeypatch, drown)
    plain = pretrained.but(variant="m4", cross_attention=False, iterations=5)
    macula_weight = train_two_view(many_eyes, plain).model.mix[0].item()
    assert [macula_weight, 1 - macula_weight][noisy] < 0.3


@pytest.mark.parametrize("moved", [[0.9, 0.5], [0.5, 0.9]], ids=["view weight", "cnn weight"])
def test_each_mixing_weight_changes_both_losses(trained, moved):
    fitness = Fitness(trained.task, np.arange(2, 12))
    even, other = (fitness.terms(torch.tensor(mix)) for mix in ([0.5, 0.5], moved))
    assert (even != other).tolist() == [True, True, False]  # the last is the penalty


def test_the_history_has_each_weighted_term_and_their_sum(trained):
    terms = trained.history[["training_grading", "training_localisation", "training_penalty"]]
    assert (terms > 0).all(axis=None)
    np.testing.assert_allclose(terms.sum(axis=1), trained.history["training_loss"])


@pytest.mark.parametrize("fixed", [False, True])
def test_adam_learns_m3s_weights_unless_they_are_fixed(eyes, smoke_two_view, fixed):
    mix = train_two_view(eyes, smoke_two_view.but(fixed_weights=fixed)).model.mix
    assert (mix == 0.5).tolist() == [fixed, fixed]


def test_the_swarm_has_whole_training_groups_of_its_own(trained):
    groups, training = trained.cohort["group"].to_numpy(), rows_of(trained.cohort, "train")
    held_out = held_out_rows(training, groups, 0)
    assert set() < set(held_out) < set(training)
    assert set(groups[held_out]).isdisjoint(groups[np.setdiff1d(training, held_out)])


def test_only_training_eyes_steer_adam_and_the_swarm(same_bits, eyes, m4, trained, monkeypatch):
    def invert(images):
        images[trained.cohort["part"] != "train"] ^= 255

    alter_views(monkeypatch, invert)
    other = train_two_view(eyes, m4)
    assert same_bits(other, trained)
    assert other.scores()["loss"] != trained.scores()["loss"]


def test_a_stopped_run_resumes_on_a_cold_cache_to_the_same_bits(
    same_bits, eyes, m4, trained, tmp_path, monkeypatch, interrupt
):
    interrupt(train_two_view, eyes, m4, tmp_path / "run")
    monkeypatch.setenv("EYELIB_CACHE", str(tmp_path / "cache"))
    assert same_bits(train_two_view(eyes, m4, tmp_path / "run"), trained)
    run, reopened = load_run(tmp_path / "run"), train_two_view(eyes, m4, tmp_path / "run")
    assert same_bits(reopened, trained)
    assert run.predictions["label"].isin(list("01234")).all()
    assert run.record["metrics"]["test"]["kappa"] == reopened.scores("test")["kappa"]


def test_the_cache_gives_the_models_own_features_and_is_keyed_by_its_weights(trained):
    images = to_tensor(trained.views.images[:3])
    for seed in (0, 1):  # random weights differ by seed
        model = (
            TwoView(trained.settings.but(seed=seed)).build_model(5, kinds=2).requires_grad_(False)
        )
        with cached_early_layers(model):
            cached = model.encode(images)
        assert not torch.equal(cached.cnn, model.encode(images).cnn)  # it holds float16
        torch.testing.assert_close(cached, model.encode(images), atol=0.01, rtol=0)


@pytest.mark.parametrize("trains", [None, "all"])
def test_a_federation_trains_lora_and_leaves_no_statistics_behind(eyes, m4, trains, tmp_path):
    settings = m4.but(federated=True, trains=trains)
    shared, fresh = (
        train_two_view(eyes, settings, tmp_path),
        TwoView(settings).build_model(5, kinds=2),
    )
    sent, before = load_run(tmp_path).weights(), fresh.state_dict()
    assert any("lora_B" in name and weights.any() for name, weights in sent.items())
    assert any(".cnn." in name for name in sent) == (trains == "all")
    assert any("running_mean" in name for name in before)
    for name, after in shared.model.state_dict().items():
        assert torch.equal(after, sent.get(name, before[name])), name
    assert shared.history["bytes_up"].all()


def test_one_federated_site_equals_pooled_training(same_bits, eyes, m4):
    alike = m4.but(clients=1, trains="heads", rank=4)
    assert same_bits(train_two_view(eyes, alike.but(federated=True)), train_two_view(eyes, alike))


def test_scans_with_one_view_are_refused(phantom, m4):
    with pytest.raises(EyelibError, match="has one view"):
        train_two_view(phantom, m4)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_accelerator_repeats_itself_and_agrees_with_the_cpu(
    same_bits, eyes, smoke_two_view, device
):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device}")
    here, there, again = (
        train_two_view(eyes, smoke_two_view.but(device=name)) for name in ("cpu", device, device)
    )
    assert same_bits(there, again)
    rows = rows_of(here.cohort, "validation")
    np.testing.assert_allclose(*(probabilities(one.task, rows) for one in (here, there)), atol=0.05)


def test_equations_13_15_and_16_by_hand():
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    outputs = Outputs(torch.tensor([[1.0, 3.0]]).log(), None)  # the second grade gets 3/4
    terms = composite_loss(outputs, Targets(torch.tensor([1])), model.parameters(), (2, 1, 0.01))
    assert terms.tolist() == pytest.approx([-2 * np.log(0.75), 0, 0.01 * 25])


@pytest.mark.parametrize(("kept", "other"), [("cnn", "vit"), ("vit", "cnn")])
def test_with_one_network_the_other_changes_nothing(smoke_two_view, kept, other):
    model = TwoView(smoke_two_view.but(only_network=kept)).build_model(5)
    torch.nn.init.normal_(model.grade_head.weight)
    features = model.encode(torch.rand(1, 2, 3, 64, 64))

    def grades(**noise):
        return model.decode(features._replace(**noise), model.mix).grades

    noise = torch.randn_like(features.cnn)
    assert torch.equal(grades(**{other: noise}), grades())
    assert not torch.equal(grades(**{kept: noise}), grades())


def test_m1_can_read_the_disc_view_or_the_whole_photograph(eyes, smoke_two_view):
    def views(manifest, first):
        settings = smoke_two_view.but(variant="m1", single_view=first)
        return two_view.untrained_two_view(manifest, settings).views

    usual, disc = views(eyes, "macula"), views(eyes, "disc")
    assert np.array_equal(disc.images[:, 0], usual.images[:, 1])
    assert np.array_equal(disc.windows[:, 0], usual.windows[:, 1])
    for ours, theirs in zip(disc.lesions, usual.lesions, strict=True):
        assert ours[0] is theirs[1] is None or np.array_equal(ours[0].boxes, theirs[1].boxes)
    cropped = replace(eyes, table=eyes.table.assign(disc_x=0.9, disc_y=0.5))
    assert np.array_equal(views(cropped, "whole").images, usual.images)
    with pytest.raises(EyelibError, match="can't be 'whole'"):
        views(eyes, "whole")


def test_hold_out_trains_m3_on_the_eyes_that_m4_gives_to_adam(eyes, m4, monkeypatch):
    rows = []

    def note(learners, *rest):
        rows.append(learners["pool"].training_rows.tolist())

    monkeypatch.setattr(fitting, "run_rounds", note)
    for settings in (m4, m4.but(variant="m3", hold_out=True), m4.but(variant="m3")):
        train_two_view(eyes, settings)
    assert rows[0] == rows[1]
    assert set(rows[1]) < set(rows[2])


def test_the_lower_layers_cache_works_in_bfloat16(eyes, smoke_two_view):
    brief = smoke_two_view.but(rounds=1, images_per_epoch=8)
    losses = [
        train_two_view(eyes, brief.but(precision=precision)).history["training_loss"][0]
        for precision in ("float32", "bfloat16")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
