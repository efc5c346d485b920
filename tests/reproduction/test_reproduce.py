"""`eyelib reproduce`, on drawn folders in the layouts of the two sets that we don't have."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as sk

from eyelib.book.evidence import show_study
from eyelib.cli import main
from eyelib.data.public import drtid, eye_disease
from eyelib.errors import Diverged, EyelibError
from eyelib.experiments.reopen import open_run
from eyelib.recorded import add_fold, recorded_folds, recorded_outcomes
from eyelib.reproduction import claims, rate_search, runner
from eyelib.reproduction.listing import variants_of
from eyelib.reproduction.studies import STUDIES, runs_of
from eyelib.reproduction.tables import contrast, finished, usual_test_rows
from eyelib.resampling import BOX_MEASURES, observed
from eyelib.runs import RunWriter, load_run


@pytest.fixture(scope="module", autouse=True)
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    files = [f"drtid/Original Images/{eye}_{view}.jpg" for eye in range(40) for view in (1, 2)]
    for name in eye_disease.CLASSES:
        files += [f"eye_disease/Original Dataset/{name}/{n}.jpg" for n in range(8)]
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(folder / name)
    (tables := folder / "drtid/Ground Truths/DR_grade").mkdir(parents=True)
    for name, ids in zip(drtid.TABLES, (range(30), range(30, 40)), strict=True):
        rows = [f"{n},{n % 5},{n}_1,{n}_2,L" for n in ids]
        (tables / name).write_text("\n".join(["ID,Grade,Macula,Optic disc,LR", *rows]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EYELIB_DATA", str(folder))
        yield folder


def reproduce(home, *arguments):
    return main(["reproduce", *arguments, "--size=smoke", "--device=cpu", f"--into={home}"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.csv")}


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    assert reproduce(home, "drtid/m1", "drtid/m2", "cost") == 0
    return home


def test_every_eye_is_recorded_once_as_its_own_fold_predicted_it(home):
    run = load_run(home / "results/drtid/m1")
    table, runs = run.predictions, [load_run(at) for at in sorted(home.glob("runs/*/drtid/m1/*"))]
    assert sorted(table["id"]) == sorted(f"{n}_1.jpg" for n in range(40))
    whole = pd.concat([one.predictions for one in runs], ignore_index=True)
    pd.testing.assert_frame_equal(table, whole.assign(seed=0), rtol=1e-4)
    kappa = sk.cohen_kappa_score(table["label"], table["predicted"], weights="quadratic")
    assert run.record["metrics"]["test"]["kappa"] == pytest.approx(kappa)
    third = recorded_folds(run.folder)[3]
    assert third.record == runs[3].record
    pd.testing.assert_frame_equal(third.history, runs[3].history, atol=1e-6)


def test_recording_keeps_an_answer_that_wins_by_a_hair(home, tmp_path):
    run = load_run(next(home.glob("runs/*/drtid/m1/*")))
    close = {f"p_{grade}": 0.2 + (4e-7 if grade == 3 else -1e-7) for grade in range(5)}
    table = run.predictions.assign(**close, label="3", predicted="3")
    add_fold(tmp_path, replace(run, predictions=table))
    recorded = load_run(tmp_path)
    assert set(recorded.predictions.filter(regex="^p_").idxmax(axis=1)) == {"p_3"}
    assert recorded.record["metrics"]["test"]["accuracy"] == 1


def test_what_is_done_is_skipped_and_a_different_run_is_never_mixed_in(home, monkeypatch, capsys):
    before = contents(home / "results/drtid/m1")
    monkeypatch.setattr(runner, "fit", lambda *a, **k: pytest.fail("trained again"))
    assert reproduce(home, "drtid/m1") == 0
    assert capsys.readouterr().out.count("recorded already") == 5
    assert main(["reproduce", "drtid/m1", "--into", str(home)]) == 1
    assert "`size`: 'smoke' there, 'full' here" in capsys.readouterr().err
    load = runner.load_dataset
    monkeypatch.setattr(runner, "load_dataset", lambda n: replace(m := load(n), table=m.table[1:]))
    assert reproduce(home, "drtid/m1") == 1
    assert "another copy of drtid" in capsys.readouterr().err
    assert contents(home / "results/drtid/m1") == before


def test_an_interrupted_study_resumes_in_any_order_to_the_same_record(home, tmp_path, capsys):
    save = RunWriter.checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    assert reproduce(tmp_path, "drtid/m1", "--fold", "3") == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunWriter, "checkpoint", save_and_stop)
        assert reproduce(tmp_path, "drtid/m1") == 130
    assert reproduce(tmp_path, "drtid", "--list") == 0
    assert "1 of 5" in capsys.readouterr().out
    assert finished(tmp_path / "results", "drtid/m1") == []
    assert reproduce(tmp_path, "drtid/m1") == 0
    assert "up to round 1." in capsys.readouterr().out
    assert contents(tmp_path / "results/drtid/m1") == contents(home / "results/drtid/m1")


def test_tables_come_from_the_predictions_and_name_what_is_missing(home, capsys):
    results = home / "results"
    one, two = (load_run(results / "drtid" / name).predictions for name in ("m1", "m2"))
    right = [(table["label"] == table["predicted"]).mean() for table in (one, two)]
    gap = contrast(results, "drtid", "M2 over M1", "accuracy")
    assert gap["mean"] == pytest.approx(right[1] - right[0])
    assert contrast(results, "drtid", "M3 over M2", "accuracy") is None
    (mean,) = finished(results, "drtid/m1+drtid/m2")
    assert np.allclose(mean.predictions["p_2"], (one["p_2"] + two["p_2"]) / 2)
    assert list(show_study("drtid", results).index) == ["m1", "m2"]
    assert "m3, m4, m3_fewer_eyes.\nRun: eyelib reproduce drtid" in capsys.readouterr().out
    assert list(usual_test_rows(results).index) == ["drtid: M2 over M1, kappa"]


def test_a_claim_is_judged_once_its_study_is_there(home, tmp_path):
    def verdicts(rows):
        return claims.claim_table(rows).set_index("Claim")["Verdict"]

    results, gain = tmp_path / "results", "A second view (M2) raises accuracy"
    assert verdicts(claims.deit_scores(results))["Eye Disease test F1"] == "not run yet"
    assert verdicts(claims.mvcavit_gains(results))[gain] == "not run yet"
    assert reproduce(tmp_path, "eye_disease/federated") == 0
    assert verdicts(claims.deit_scores(results))["Eye Disease test F1"] == "inconclusive"
    shutil.copytree(home / "results/drtid/m1", results / "deepdrid/m1")
    shutil.copytree(home / "results/drtid/m1", results / "deepdrid/m2")  # a gain of exactly 0
    row = claims.claim_table(claims.mvcavit_gains(results)).set_index("Claim").loc[gain]
    assert row["Ours"] == "+0.000 (+0.000 to +0.000), less than stated"
    assert row["Verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("peak", "tried"),
    [(1, [1, 0.5, 2]), (4, [1, 0.5, 2, 4, 8]), (0.01, [1, 0.5, 2, 0.25, 0.125, 0.0625])],
)
def test_the_search_goes_on_while_an_end_wins(smoke, monkeypatch, peak, tried):
    monkeypatch.setattr(rate_search, "_trial", lambda _, s: -abs(np.log(s.learning_rate / peak)))
    assert list(rate_search.search_rate(None, smoke.but(learning_rate=1)).index) == tried


def test_a_rival_trains_at_its_best_rate_and_a_diverging_trial_only_loses(tmp_path, monkeypatch):
    train = rate_search.train

    def diverging_at_the_default(manifest, settings, reuse):
        if settings.learning_rate == 0.005:
            raise Diverged
        return train(manifest, settings)

    monkeypatch.setattr(rate_search, "train", diverging_at_the_default)
    assert reproduce(tmp_path, "eye_baselines/untaught", "--fold", "2") == 0
    folder = tmp_path / "results/eye_baselines/untaught"
    tried = pd.read_csv(folder / "search.csv", index_col=0)["validation_macro_f1"]
    assert tried[0.005] == 0 < tried.max()
    assert load_run(folder).record["settings"]["learning_rate"] == tried.idxmax()


def test_a_split_by_image_is_recorded_with_its_true_groups(phantom, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "load_dataset", lambda name: phantom)
    assert reproduce(tmp_path, "split/by_image", "--fold", "0") == 0
    table = load_run(tmp_path / "results/split/by_image").predictions
    patients = table["id"].str.split("_").str[1]
    assert patients.duplicated().any()
    assert (table.groupby(patients)["group"].nunique() == 1).all()


def test_runs_on_different_data_are_not_compared(home, tmp_path):
    results = shutil.copytree(home / "results", tmp_path / "results")
    record = results / "drtid/m2/run.json"
    record.write_text(record.read_text().replace('"fingerprint": "', '"fingerprint": "other'))
    with pytest.raises(EyelibError, match="can't be compared"):
        contrast(results, "drtid", "M2 over M1", "kappa")


def test_seeds_share_one_table_and_each_is_a_model(phantom, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "load_dataset", lambda name: phantom)
    assert reproduce(tmp_path, "octdl/improved", "--fold", "0") == 0
    table = load_run(folder := tmp_path / "results/octdl/improved").predictions
    assert table.groupby("seed")["id"].apply(tuple).nunique() == 1
    for seed, name in enumerate(["fold-0", "fold-0-seed-1", "fold-0-seed-2"]):
        own = load_run(tmp_path / "runs/reproduce/octdl/improved" / name)
        recorded = recorded_outcomes(folder, seed).predictions.filter(regex="^p_")
        np.testing.assert_allclose(recorded, own.predictions.filter(regex="^p_"), atol=1e-4)
        assert own.record["settings"]["seed"] == seed
    assert reproduce(tmp_path, "octdl/improved", "--list") == 0
    assert "3 of 15" in capsys.readouterr().out
    assert finished(tmp_path / "results", "octdl/improved") == []


def test_a_demo_is_packed_with_its_own_scores_and_maps(phantom, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "load_dataset", lambda name: replace(phantom, name="octdl"))
    runner.Reproduction(tmp_path, "smoke", "cpu").make_demo("octdl-demo")
    demo = load_run(tmp_path / "runs/demos/octdl-demo")
    source = load_run(tmp_path / "runs/reproduce/octdl/improved/fold-0")
    ours, theirs = (run.predictions.filter(regex="^p_") for run in (demo, source))
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    assert {str(weights.dtype) for weights in demo.weights().values()} >= {"torch.float16"}
    assert (
        f"{demo.record['metrics']['test']['accuracy']:.3f}"
        in (demo.folder / "README.md").read_text()
    )
    assert (tmp_path / "results/demos/octdl-demo/map_scores.csv").exists()


def test_recorded_boxes_give_the_runs_own_scores(eyes, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "load_dataset", lambda name: eyes)
    monkeypatch.setattr("eyelib.box_metrics.CONFIDENT", 0)  # a tiny model is never sure
    assert reproduce(tmp_path, "lesions/m3", "--fold", "1") == 0
    scores = open_run(tmp_path / "runs/reproduce/lesions/m3/fold-1", eyes, "cpu").scores("test")
    model = recorded_outcomes(tmp_path / "results/lesions/m3")
    assert scores["iou_all"] > 0
    for name in BOX_MEASURES:
        assert observed(model, name) == pytest.approx(scores[name], abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prats"], "Did you mean 'parts'"),
        (["drtid/m5"], "drtid/m4"),
        (["parts"], "eyelib fetch octdl"),
        (["idrid", "--fold", "2"], "only fold 0"),
        (["drtid", "--jobs", "0"], "`--jobs` can't be 0"),
    ],
)
def test_what_cannot_run_is_explained(tmp_path, capsys, arguments, message):
    assert reproduce(tmp_path, *arguments) == 1
    assert capsys.readouterr().err.count(message) >= 1
    assert not (tmp_path / "results").exists()


def test_toy_runs_never_enter_a_books_results(repository, monkeypatch, capsys):
    monkeypatch.chdir(repository)
    assert main(["reproduce", "drtid", "--size", "smoke"]) == 1
    assert "--into" in capsys.readouterr().err


@pytest.mark.parametrize("name", STUDIES)
def test_the_sides_of_a_contrast_exist_and_are_equally_cheap(name):
    for variant in STUDIES[name].variants:
        for size in ("full", "paper", "smoke"):
            assert STUDIES[name].settings(variant, size).size == size
    for sides in STUDIES[name].contrasts.values():
        runs = [variants_of([name])[run] for side in sides for run in runs_of(side)]
        assert all((run.economy, run.folds) == (runs[0].economy, (0, 1, 2, 3, 4)) for run in runs)
