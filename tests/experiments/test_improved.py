"""The improved recipe, through the calls that a reader makes."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import eyelib
from eyelib import fit, load_dataset, open_run, predict, settings_for, two_view_settings
from eyelib.cli import main
from eyelib.errors import EyelibError
from eyelib.experiments import improved
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.frozen_trial import screen
from eyelib.experiments.map_study import inputs, lesion_scores, on_picture

HERE = {"recipe": "improved", "device": "cpu", "precision": "float32"}
STILL = {"learning_rate": 1e-12}  # so that a run ends on its closed form


@pytest.fixture(scope="module")
def cases(phantom, eyes, own_folders):
    graded = load_dataset("phantom", True, "deepdrid")
    graded = replace(graded, boxes=None)
    one, two = settings_for("smoke", clients=3, **HERE), two_view_settings("smoke", **HERE)
    return {
        "scans": (phantom, one),
        "photographs": (graded, one),
        "other": (replace(phantom, modality="other"), one.but(federated=False)),
        "two views": (graded, two.but(federated=True, clients=2)),
        "boxes": (eyes, two),
    }


@pytest.fixture(params=["scans", "photographs", "other", "two views", "boxes"])
def case(request, cases):
    return cases[request.param]


def test_a_broken_run_resumes_reopens_and_predicts_as_it_trained(
    case, tmp_path, interrupt, same_bits
):
    manifest, settings = case
    interrupt(fit, manifest, settings, tmp_path / "run")
    trained = fit(manifest, settings, tmp_path / "run")
    assert same_bits(trained, fit(manifest, settings))
    answers = trained.predictions("test")
    pd.testing.assert_frame_equal(open_run(tmp_path / "run", manifest).predictions("test"), answers)
    rows = (manifest if settings.eyes else manifest.photographs).table.loc[answers.index[:3]]
    rows.filter(["image", "macula", "disc"]).map(manifest.root.joinpath).to_csv(
        tmp_path / "t.csv", index=False
    )
    done = predict(tmp_path / "run", tmp_path / "t.csv", maps=tmp_path / "heat", answer_all=True)
    np.testing.assert_allclose(
        done.table.filter(regex="^p_"), answers.filter(regex="^p_")[:3], atol=1e-4
    )
    assert len(list((tmp_path / "heat").glob("*.png"))) == 3


def test_what_is_unsaid_follows_the_data_and_what_is_said_stays(cases):
    plain = settings_for("full", recipe="improved")
    scans, photographs, other = (
        plain.for_data(cases[n][0]) for n in ("scans", "photographs", "other")
    )
    assert (scans.band, scans.ordinal, scans.enhance) == (True, False, "none")
    assert (photographs.band, photographs.ordinal, photographs.enhance) == (False, True, "local")
    assert (other.band, other.aspect, other.enhance) == (False, 1, "none")
    stated = plain.but(image_size=plain.image_size, seed=3).for_data(cases["photographs"][0])
    assert stated.image_size == plain.image_size != photographs.image_size


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("scans", {"ordinal": True}, "needs classes in order"),
        ("scans", {"enhance": "local"}, "for fundus photographs"),
        ("scans", {"recipe": "published"}, "give it to `settings_for`"),
        ("scans", {"layers": "2,1"}, "must rise"),
        ("scans", {"box_weight": 2}, "no effect"),
        ("scans", {"alpha": 0.5}, "no `alpha`"),
        ("photographs", {"band": True}, "for OCT scans"),
        ("photographs", {"rank": 2, "frozen": 0}, "needs a ViT"),
        ("photographs", {"rank": 2}, "unless `frozen`"),
        ("scans", {"loss": "focal", "label_smoothing": 0.2}, "no effect"),
        ("two views", {"box_weight": 2}, "no effect"),
        ("boxes", {"rotation": 30}, "quarter turns"),
    ],
)
def test_a_setting_that_cant_apply_is_refused(cases, name, changes, said):
    manifest, settings = cases[name]
    with pytest.raises(EyelibError, match=said):
        fit(manifest, settings.but(**changes))


def test_privacy_and_a_misspelt_recipe_are_refused():
    with pytest.raises(EyelibError, match="`epsilon` needs the published"):
        settings_for(recipe="improved", epsilon=8)
    with pytest.raises(EyelibError, match="Did you mean 'improved'"):
        two_view_settings(recipe="improve")


@pytest.mark.parametrize("name", ["scans", "two views"])
def test_the_federated_closed_form_is_the_pooled_one_and_is_what_screen_scores(cases, name):
    manifest, settings = cases[name]
    settings = settings.but(rounds=1, flips=1, **STILL)
    federated = fit(manifest, settings.but(partition="dirichlet"))
    pooled = fit(manifest, settings.but(federated=False))
    assert pooled.model.head.weight.any()
    torch.testing.assert_close(
        federated.model.head.state_dict(), pooled.model.head.state_dict(), atol=1e-3, rtol=1e-3
    )
    assert screen(manifest, settings)["loss"][0] == pytest.approx(pooled.scores()["loss"], rel=1e-3)


def test_held_out_images_shape_no_weight(cases, same_bits, monkeypatch):
    manifest, settings = cases["scans"]
    trained = fit(manifest, settings)
    images, bands = improved.load_framed(manifest, trained.framing)
    spoilt = 255 - np.array(images)
    rows = rows_of(trained.cohort, "train")
    spoilt[rows] = images[rows]
    monkeypatch.setattr(improved, "load_framed", lambda *_: (spoilt, bands))
    assert same_bits(trained, fit(manifest, settings))


def test_cached_features_are_the_networks_own_and_follow_an_edit(cases):
    manifest, settings = cases["two views"]
    trained, rows = fit(manifest, settings), np.arange(4)
    for _ in range(2):
        direct = trained.model.predict(trained.task.data.inputs(rows)).grades
        torch.testing.assert_close(trained.task.logits(rows), direct, atol=1e-3, rtol=1e-3)
        next(trained.model.trunk.parameters()).data.neg_()


def test_a_readers_own_parts_take_effect(cases, same_bits):
    manifest, settings = cases["scans"]
    plain = fit(manifest, settings)
    assert same_bits(plain, fit(manifest, settings, model=eyelib.build_model(manifest, settings)))
    assert not same_bits(plain, fit(manifest, settings, loss=torch.nn.CrossEntropyLoss()))
    assert not same_bits(plain, fit(manifest, settings.but(strategy="fedadam")))
    adapted = fit(manifest, settings.but(rank=2, strategy="exact_lora")).model
    trains = [name for name, w in adapted.trunk.named_parameters() if w.requires_grad]
    assert len(trains) == 2 * 6 * 2
    assert all("lora_" in name for name in trains)


def test_a_run_to_start_from_keeps_its_head(cases, tmp_path):
    manifest, settings = cases["scans"]
    first = fit(manifest, settings.but(learning_rate=0.01), tmp_path / "first")
    second = fit(manifest, settings.but(init=tmp_path / "first", **STILL))
    torch.testing.assert_close(second.model.head.weight, first.model.head.weight)


def test_a_scan_with_no_band_is_named_and_used_whole(phantom, cases, tmp_path, capsys):
    root = shutil.copytree(phantom.root, tmp_path / "scans")
    y = np.indices((200, 400))[0]
    Image.fromarray(np.uint8(200 * (abs(y - 100) > 85))).save(odd := root / phantom.ids[5])
    phantom.table[["image", "label", "patient"]].to_csv(table := root / "t.csv", index=False)
    fit(load_dataset(table), cases["scans"][1], tmp_path / "run")
    assert "1 scan(s) show no band of retina" in capsys.readouterr().out
    main(["audit", str(table)])
    assert phantom.ids[5] in capsys.readouterr().out.partition("No band of retina")[2]
    assert predict(tmp_path / "run", odd).table["warning"][0]


def test_a_map_lies_on_the_retina_of_the_original_scan(cases):
    manifest, settings = cases["scans"]
    trained = fit(manifest, settings.but(image_size=64))
    heat = eyelib.grad_cam(trained.model, inputs(trained, manifest, 0))["contributions"]
    laid = on_picture(trained, manifest, 0, np.ones_like(heat))
    scan = np.asarray(Image.open(manifest.paths[0]).convert("L"))
    assert laid.shape == scan.shape
    assert scan[laid > 0.5].mean() > 2 * scan[laid == 0].mean()
    scores = lesion_scores(trained, manifest, np.arange(8))
    assert set(scores["map"]) == {"contributions", "centred blob", "random"}
