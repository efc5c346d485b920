"""From runs on a user's data to a ranking, a table and predictions."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as sk

from eyelib.box_metrics import CONFIDENT
from eyelib.cli import main
from eyelib.commands.compare import compare
from eyelib.commands.predict import predict
from eyelib.commands.report import calibration_of, report
from eyelib.data.boxes import EDGES
from eyelib.data.catalogue import load_dataset
from eyelib.errors import EyelibError
from eyelib.experiments import two_view
from eyelib.experiments.federated_deit import train
from eyelib.runs import EXTERNAL, load_run
from eyelib.storage import cache_folder

FOUR_AT_ONCE = """
import multiprocessing, sys, torch
from eyelib.data.catalogue import load_dataset
from eyelib.experiments.federated_deit import train
from eyelib.experiments.settings import Settings

def run(seed):
    settings = Settings.model_validate_json(sys.argv[2]).but(seed=seed)
    train(load_dataset(sys.argv[1]), settings, f"{sys.argv[3]}/{seed}")

torch.set_num_threads(int(sys.argv[4]))
with multiprocessing.get_context("fork").Pool(4) as pool:  # forked, so all four start together
    pool.map(run, range(4), chunksize=1)
"""


@pytest.fixture(scope="module")
def settings(smoke):
    return smoke.but(holdout_site="scanner C")


@pytest.fixture(scope="module")
def sweep(clinic, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for seed in range(4):
        train(load_dataset(clinic), settings.but(seed=seed), folder / str(seed))
    return folder


def chances(table):
    return table.filter(regex="^p_").to_numpy(float)


@pytest.mark.skipif(sys.platform != "linux", reason="It forks")
def test_four_runs_at_once_on_a_cold_cache_equal_four_in_turn(clinic, settings, sweep, tmp_path):
    import torch

    arguments = [clinic, settings.model_dump_json(), tmp_path, str(torch.get_num_threads())]
    cold = os.environ | {"EYELIB_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", FOUR_AT_ONCE, *arguments], env=cold, check=True)
    for name in (f"{n}/{file}" for n in range(4) for file in ("weights.safetensors", EXTERNAL)):
        assert (tmp_path / name).read_bytes() == (sweep / name).read_bytes()


def test_a_sweep_is_ranked_by_validation_and_unfinished_runs_are_listed(sweep, tmp_path, capsys):
    broken = shutil.copytree(sweep / "0", tmp_path / "broken")
    (broken / "run.json").write_text((broken / "run.json").read_text().replace('"fin', '"unfin'))
    folders = [str(sweep / "*"), str(broken)]
    assert main(["compare", *folders, "--by", "auc", "--out", str(tmp_path / "t.csv")]) == 0
    assert "broken: run its command again" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "t.csv")
    aucs = {n: load_run(sweep / str(n)).record["metrics"]["validation"]["auc"] for n in range(4)}
    assert table["seed"].tolist() == sorted(aucs, key=aucs.get, reverse=True)
    assert table.filter(like="test").columns.empty
    assert main(["compare", *folders, "--out", str(tmp_path / "t.csv")]) == 1
    assert "--replace" in capsys.readouterr().err


def test_other_sites_compare_but_other_splits_or_data_do_not(clinic, settings, sweep, tmp_path):
    own, cheap = load_dataset(clinic), settings.but(alpha=1, rounds=1)
    train(own, cheap.but(federated=False), tmp_path / "pooled")
    assert len(compare([sweep / "0", tmp_path / "pooled"])[0]) == 2
    train(replace(own, table=own.table[1:]), cheap.but(fold=1), tmp_path / "other")
    with pytest.raises(EyelibError, match="other differs in its data, `fold`"):
        compare([sweep / "0", tmp_path / "other"])


def test_the_report_has_each_site_and_escapes_names(sweep, tmp_path):
    run = load_run(sweep / "0")
    table = report(run).set_index(["part", "site", "class"])
    assert set(table.index.droplevel("class")) == {
        *(("test", site) for site in ("all sites", "scanner A", "scanner B")),
        ("external", "scanner C"),
    }
    external, calibration = run.table(EXTERNAL), calibration_of(run)
    said = calibration.apply(chances(external))[:, 2] >= calibration.thresholds["NA"]
    found = table.loc[("external", "scanner C", "NA"), "sensitivity"]
    assert found == pytest.approx(sk.recall_score(external["label"] == "NA", said))
    for name, escaped in {"t.tex": r"AMD \& co", "t.csv": ",'=1+1,"}.items():
        assert main(["report", str(run.folder), "--out", str(tmp_path / name)]) == 0
        assert escaped in (tmp_path / name).read_text()


def test_other_test_labels_change_no_threshold(clinic, settings, sweep, tmp_path):
    own = load_dataset(clinic)
    outside = own.table["site"] == "scanner C"
    relabelled = replace(own, table=own.table.assign(label=own.table["label"].mask(outside, "NA")))
    train(relabelled, settings, tmp_path)
    assert calibration_of(load_run(tmp_path)) == calibration_of(load_run(sweep / "0"))


def test_a_new_process_predicts_what_training_found_and_scores_only_new_images(
    clinic, sweep, tmp_path
):
    code = "import sys, eyelib.cli; sys.exit(eyelib.cli.main())"
    command = [sys.executable, "-c", code, "predict", sweep / "0", clinic, "--out", "all.csv"]
    cold = os.environ | {"EYELIB_CACHE": str(tmp_path / "cache")}
    printed = subprocess.check_output(command, cwd=tmp_path, env=cold, text=True)
    table, run = pd.read_csv(tmp_path / "all.csv", na_filter=False), load_run(sweep / "0")
    assert list(table) == ["id", "predicted", "p_=1+1", "p_AMD & co", "p_NA", "warning"]
    assert table["id"].tolist() == pd.read_csv(clinic, sep=";")["Image"].tolist()
    new = pd.concat([run.predictions, run.table(EXTERNAL)])
    np.testing.assert_allclose(chances(table.set_index("id").loc[new["id"]]), chances(new), 1e-4)
    accuracy = sk.accuracy_score(new["label"], new["predicted"])
    assert f"On {len(new)} with labels: accuracy {accuracy:.3f}" in printed
    assert not (tmp_path / "cache").exists()


def test_odd_and_broken_files_keep_their_rows_and_maps_carry_no_name(
    clinic, sweep, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    names = ["=cmd.jpg", "broken.png", "folder/Zebedee"]
    (tmp_path / "folder").mkdir()
    shutil.copy(clinic.with_name("Zebedee 1.jpg"), names[0])
    shutil.copy(clinic.with_name("Zebedee 0.dcm"), names[2])
    (tmp_path / names[1]).write_text("broken")
    command = ["predict", str(sweep / "0"), *names[:2], "folder", "--out", "p.csv"]
    assert main([*command, "--maps", "maps", "--calibrated"]) == 1
    assert "broken.png" in capsys.readouterr().err
    table = pd.read_csv("p.csv")
    assert table["id"].tolist() == ["'=cmd.jpg", *names[1:]]
    assert table["p_NA"].isna().tolist() == [False, True, False]
    assert table.filter(like="calibrated_").sum(axis=1).tolist() == pytest.approx([1, 0, 1])
    for name in table["heat_map"].dropna():
        assert b"Zebedee" not in name.encode() + (tmp_path / name).read_bytes()
        with Image.open(name) as heat, Image.open(names[0]) as scan:
            assert heat.size == (scan.width, 2 * scan.height)


def test_predictions_never_replace_a_users_table(clinic, sweep):
    before = clinic.read_bytes()
    with pytest.raises(EyelibError, match="holds no predictions"):
        predict(sweep / "0", [str(clinic)], clinic, replace=True)
    assert clinic.read_bytes() == before


@pytest.mark.parametrize("views", ["two photographs", "one image", "two crops"])
def test_the_two_view_model_predicts_its_grades_and_boxes_again(
    eye_clinic, smoke_two_view, tmp_path, monkeypatch, views
):
    own = load_dataset(eye_clinic)
    if views != "two photographs":
        own = replace(own, table=own.table.drop(columns="disc").rename(columns={"macula": "image"}))
    if views == "two crops":
        own = replace(own.eyes, table=own.eyes.table.assign(disc_x=0.8, disc_y=0.45))
    build = two_view.TwoView.build_model

    def eager(*arguments):  # so short a run would be sure of no box
        model = build(*arguments)
        model.box_head.presence.bias.data.fill_(4)
        return model

    monkeypatch.setattr(two_view.TwoView, "build_model", eager)
    trained = two_view.train_two_view(own, smoke_two_view.but(rounds=1), tmp_path / "run")
    run = load_run(tmp_path / "run")
    assert run.record["input"]["views"] == views
    rows = own.table[own.ids.isin(run.predictions["id"])].drop(columns="annotated")
    rows[own.views] = rows[own.views].map(lambda name: str(own.root / name))
    if views == "two crops":
        rows["image"] = rows.pop("macula")
        rows.filter(["image"]).to_csv(tmp_path / "bare.csv", index=False)
        with pytest.raises(EyelibError, match="`disc_x` and `disc_y`"):
            predict(run.folder, [str(tmp_path / "bare.csv")], tmp_path / "p.csv")
    rows.to_csv(tmp_path / "new.csv", index=False)
    done = predict(run.folder, [str(tmp_path / "new.csv")], tmp_path / "p.csv")
    np.testing.assert_allclose(chances(done.table), chances(run.predictions), 1e-4)
    assert done.scores["kappa"] == pytest.approx(run.record["metrics"]["test"]["kappa"])
    found = trained.found_boxes("test").query(f"score >= {CONFIDENT}")
    first = found[found["id"] == found["id"].iloc[0]].head(3)
    written = pd.read_csv(tmp_path / "p-boxes.csv")
    written = written[written["id"].str.endswith(first["id"].iloc[0])].head(3)
    np.testing.assert_allclose(written[EDGES], first[EDGES], atol=1e-4)
    assert written["lesion"].tolist() == [own.kinds[kind] for kind in first["kind"]]


def test_a_run_from_before_calibration_still_predicts_and_compares(phantom, smoke, tmp_path):
    train(phantom, smoke.but(alpha=1, rounds=1), tmp_path / "old")
    record = json.loads((tmp_path / "old/run.json").read_bytes())
    del record["input"], record["calibration"], record["settings"]["holdout_site"]
    record["format_version"] = 1
    (tmp_path / "old/run.json").write_text(json.dumps(record))
    (tmp_path / "old/cohort.csv").unlink()
    run = load_run(tmp_path / "old")
    files = [str(phantom.root / name) for name in run.predictions["id"][:3]]
    done = predict(run.folder, files, tmp_path / "p.csv")
    np.testing.assert_allclose(chances(done.table), chances(run.predictions)[:3], 1e-4)
    assert compare([run.folder])[0]["rank"].tolist() == [1]
    with pytest.raises(EyelibError, match="no calibration"):
        report(run)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_runs_and_caches_are_their_owners_alone_and_git_ignores_them(sweep, tmp_path):
    for folder in (sweep / "0", cache_folder("images"), cache_folder("features")):
        assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}
        shutil.copytree(folder, tmp_path / folder.name)
    (tmp_path / "mine.txt").touch()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listed = subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path, text=True)
    assert listed == "?? mine.txt\n"
