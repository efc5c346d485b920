import errno
import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from sklearn import metrics as sk

from eyelib.data.catalogue import load_dataset
from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import train
from eyelib.runs import RunWriter, load_run, record_run

RESULTS = ["cohort.csv", "history.csv", "predictions.csv", "weights.safetensors"]
PAUSE_AFTER_ONE_ROUND = """
import sys
from eyelib.data.catalogue import load_dataset
from eyelib.experiments.federated_deit import train
from eyelib.experiments.settings import Settings
from eyelib.runs import RunWriter

save = RunWriter.checkpoint
RunWriter.checkpoint = lambda *arguments: (save(*arguments), input("saved\\n"))
train(load_dataset("phantom", True), Settings.model_validate_json(sys.argv[1]), sys.argv[2])
"""


def contents(folder, names=RESULTS):
    return {name: (folder / name).read_bytes() for name in names}


@pytest.fixture(scope="module")
def settings(smoke):
    return smoke.but(rounds=3)


@pytest.fixture(scope="module")
def unbroken(phantom, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(phantom, settings, folder)
    return folder


@pytest.fixture
def student_rounds(monkeypatch):
    """The rounds that the student trains from now on."""
    rounds, save = set(), RunWriter.checkpoint

    def note(writer, progress):
        rounds.add(len(progress.history))
        save(writer, progress)

    monkeypatch.setattr(RunWriter, "checkpoint", note)
    return rounds


def test_a_runs_test_metrics_follow_from_its_predictions(unbroken):
    run = load_run(unbroken)
    table, recorded = run.predictions, run.record["metrics"]["test"]
    chances = [f"p_{name}" for name in run.record["data"]["classes"]]
    assert list(table) == ["id", "group", "fold", "label", "predicted", *chances]
    assert len(table) == run.record["data"]["images"]["test"]
    truth, predicted = table["label"], table["predicted"]
    aucs = [sk.roc_auc_score(truth == name, table[f"p_{name}"]) for name in set(truth)]
    assert recorded["accuracy"] == pytest.approx(sk.accuracy_score(truth, predicted))
    assert recorded["macro_f1"] == pytest.approx(sk.f1_score(truth, predicted, average="macro"))
    assert recorded["auc"] == pytest.approx(sum(aucs) / len(aucs))
    best = run.history["validation_macro_f1"].iloc[run.record["best_round"] - 1]
    assert run.record["metrics"]["validation"]["macro_f1"] == pytest.approx(best)


def test_the_readme_repeats_the_recorded_map_scores(repository):
    table = pd.read_csv(repository / "results/idrid/m3/map_intervals.csv", index_col=[0, 1])
    mean, low, high = 100 * table.loc[("peak", "Grad-CAM++, combined"), ["mean", "low", "high"]]
    blob = table.loc[("peak", "centred blob"), "mean"]
    said = f"{mean:.0f}% of the eyes that have one (95% interval {low:.0f} to {high:.0f}), against"
    assert f"{said} {blob:.0%} for" in (repository / "README.md").read_text(encoding="utf-8")


def test_a_finished_run_reopens_unchanged_with_its_model(
    phantom, settings, unbroken, student_rounds
):
    before = contents(unbroken, [*RESULTS, "run.json"])
    reopened = train(phantom, settings, unbroken)
    assert reopened.scores("test") == load_run(unbroken).record["metrics"]["test"]
    assert (contents(unbroken, before), student_rounds) == (before, set())
    assert sorted(path.name for path in unbroken.glob("[!.]*")) == sorted(before)


def test_a_run_has_one_writer_and_resumes_after_it_is_killed(
    phantom, settings, unbroken, tmp_path, student_rounds
):
    command = [sys.executable, "-c", PAUSE_AFTER_ONE_ROUND, settings.model_dump_json(), tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline().strip() == b"saved"
            with pytest.raises(EyelibError, match="Another process is writing"):
                train(phantom, settings, tmp_path)
        finally:
            writer.kill()
    with pytest.raises(EyelibError, match="isn't finished"):
        load_run(tmp_path)
    train(phantom, settings, tmp_path)
    assert student_rounds == {2, 3}
    assert contents(tmp_path) == contents(unbroken)


# The writes are run.json, three checkpoints, four results, and run.json again.
@pytest.mark.parametrize(("failing_write", "redone"), [(4, {3}), (6, set()), (9, set())])
def test_a_run_resumes_after_the_disk_fills(
    phantom, settings, unbroken, tmp_path, student_rounds, failing_write, redone
):
    writes = []

    def fill_up(descriptor):
        writes.append(descriptor)
        if len(writes) >= failing_write:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(EyelibError, match=r"No space left.*Free some space"):
            train(phantom, settings, tmp_path)
    assert not list(tmp_path.glob(".*.partial"))
    student_rounds.clear()
    train(phantom, settings, tmp_path)
    assert student_rounds == redone
    assert contents(tmp_path) == contents(unbroken)


def test_a_pooled_run_resumes_too(phantom, settings, tmp_path, interrupt):
    pooled = settings.but(federated=False)
    interrupt(train, phantom, pooled, tmp_path / "resumed")
    for name in ("resumed", "unbroken"):
        train(phantom, pooled, tmp_path / name)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")


def test_other_settings_or_data_are_refused_and_the_run_is_kept(phantom, settings, unbroken):
    before = contents(unbroken, [*RESULTS, "run.json"])
    with pytest.raises(EyelibError, match="`rank`: 8 there, 2 here"):
        train(phantom, settings.but(rank=2), unbroken)
    with pytest.raises(EyelibError, match="data `fingerprint`"):
        train(Manifest("phantom", phantom.root, phantom.table[1:]), settings, unbroken)
    assert contents(unbroken, before) == before


def test_a_folder_of_other_files_is_left_alone(phantom, settings, tmp_path):
    (tmp_path / "history.csv").write_text("mine")
    with pytest.raises(EyelibError, match="isn't a run folder"):
        train(phantom, settings, tmp_path)
    assert contents(tmp_path, os.listdir(tmp_path)) == {"history.csv": b"mine"}


def test_a_run_may_share_its_folder_with_the_executed_notebook(phantom, settings, tmp_path):
    (tmp_path / "out.ipynb").write_text("mine")
    train(phantom, settings, tmp_path)
    assert load_run(tmp_path).record["status"] == "finished"
    assert (tmp_path / "out.ipynb").read_text() == "mine"


def test_a_run_inside_the_data_set_is_refused(phantom, settings):
    with pytest.raises(EyelibError, match="inside the data set"):
        train(phantom, settings, phantom.root / "run")


def test_odd_class_names_stay_text(phantom, settings, tmp_path):
    for old, new in {"AMD": "=1+1", "NO": "NA", "DME": "007"}.items():
        shutil.copytree(phantom.root / old, tmp_path / "scans" / new)
    trained = train(load_dataset(tmp_path / "scans"), settings, tmp_path / "run")
    columns = ["id", "label", "predicted"]
    stored, expected = load_run(tmp_path / "run").predictions, trained.predictions("test")
    assert stored[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    cells = (tmp_path / "run/predictions.csv").read_text().replace("\n", ",").split(",")
    assert "'=1+1" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_a_recorded_run_has_no_weights_and_replaces_nothing(unbroken, tmp_path):
    record_run(unbroken, tmp_path / "study")
    assert sorted(os.listdir(tmp_path / "study")) == ["history.csv", "predictions.csv", "run.json"]
    with pytest.raises(EyelibError, match="exists"):
        record_run(unbroken, tmp_path / "study")


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format_version": 99}), "newer eyelib"), ("{", "run.json")]
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(EyelibError, match=message):
        load_run(tmp_path)
