import numpy as np
import pandas as pd
import pytest

from eyelib.data.boxes import covered
from eyelib.data.images import open_image
from eyelib.data.phantoms.marked import marked_phantom
from eyelib.data.phantoms.oct_drawing import Scanner, draw_scan, lesion_mask
from eyelib.experiments import map_study
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.federated_deit import train
from eyelib.experiments.two_view import train_two_view, untrained_two_view


def test_a_box_covers_the_pixels_that_it_touches():
    mask = covered(np.array([[0.26, 0.0, 0.5, 0.1], [0.9, 0.9, 1.2, 1.2]]), 4)
    assert np.argwhere(mask).tolist() == [[0, 1], [3, 3]]


@pytest.mark.parametrize("label", ["AMD", "DME", "ERM", "RAO", "RVO", "VID"])
def test_a_phantoms_mask_is_where_its_disease_shows(label):
    clear = Scanner(gain=1, floor=0, speckle=0.01, blur=0.5)
    sick, healthy = (draw_scan(name, 7, 1, clear).astype(float) for name in (label, "NO"))
    mask, change = lesion_mask(label, 7, 1), np.abs(sick - healthy)
    assert 0 < mask.mean() < 0.4
    assert change[mask].mean() > 8 * change[~mask].mean()
    assert not lesion_mask("NO", 7, 1).any()


def test_only_one_class_is_marked_and_only_in_its_corner(phantom):
    marked = marked_phantom(phantom, "RVO")
    for label, before, after in zip(
        phantom.table["label"], phantom.paths, marked.paths, strict=True
    ):
        changed = np.argwhere(np.asarray(open_image(before)) != np.asarray(open_image(after)))
        assert bool(len(changed)) == (label == "RVO")
        assert (changed[:, :2] < 48).all()


def test_a_map_that_is_the_lesions_scores_full_marks_in_each_view(
    eyes, smoke_two_view, monkeypatch
):
    trained = train_two_view(eyes, smoke_two_view.but(rounds=1))
    rows = map_study.with_lesions(trained, eyes, rows_of(trained.cohort, "validation"))[:6]
    truth = map_study.lesion_masks(trained, eyes, rows)
    contrast = (map_study.inputs(trained, eyes, rows) - 0.5).abs().mean(dim=2).numpy()
    assert contrast[truth].mean() > 1.5 * contrast[~truth].mean()  # masks and images line up
    maps = {"rollout": truth.astype(float), "elsewhere": (~truth).astype(float)}
    monkeypatch.setattr(map_study, "model_maps", lambda model, images: maps)
    means = map_study.lesion_scores(trained, eyes, rows).groupby("map")[["peak", "mass"]].mean()
    assert means.loc["rollout"].tolist() == [1, 1]
    assert means.loc["elsewhere"].tolist() == [0, 0]


def test_the_view_that_m1_never_reads_adds_no_likeness(eyes, smoke_two_view, monkeypatch):
    def unrelated(model, images, classes):
        return {"noise": random.random((len(images), 2, 64, 64)) * np.reshape([1, 0], (2, 1, 1))}

    random = np.random.default_rng(0)
    monkeypatch.setattr(map_study, "model_maps", unrelated)
    m1 = untrained_two_view(eyes, smoke_two_view.but(variant="m1"))
    assert map_study.randomisation_scores(m1, eyes, np.arange(4))["all_shuffled"].abs().max() < 0.15


def test_a_gap_is_paired_by_image():
    blob = np.random.default_rng(0).random(30)
    table = pd.DataFrame({"id": range(30), "group": range(30)})
    ours = table.assign(map="ours", mass=blob + 0.1)[::-1]
    scores = pd.concat([table.assign(map=map_study.BLOB, mass=blob), ours])
    gap = map_study.summarise(scores, "mass").loc["ours", ["gap_low", "gap_mean", "gap_high"]]
    np.testing.assert_allclose(gap, 0.1)


def test_a_record_holds_the_test_fold_and_rollout_ignores_the_head(phantom, smoke, tmp_path):
    trained = train(phantom, smoke.but(alpha=1, federated=False))
    map_study.record_map_scores(trained, phantom, tmp_path)
    scores = pd.read_csv(tmp_path / "map_scores.csv")
    assert set(scores["id"]) == set(trained.cohort.query("part == 'test'")["id"])
    assert scores["peak"].isna().equals(scores["id"].str.startswith("NO/"))
    likeness = scores.groupby("map")["head_shuffled"].mean()
    assert likeness["rollout"] == 1
    assert likeness["Grad-CAM++, combined"] < 0.99


@pytest.mark.parametrize("name", ["octdl/pooled", "idrid/m3"])
def test_the_recorded_intervals_follow_from_the_recorded_scores(repository, name):
    folder = repository / "results" / name
    scores, recorded = (pd.read_csv(folder / f"map_{kind}.csv") for kind in ("scores", "intervals"))
    assert set(scores["id"]) == set(pd.read_csv(folder / "predictions.csv")["id"])
    pd.testing.assert_frame_equal(map_study.all_intervals(scores), recorded, atol=1e-4)
