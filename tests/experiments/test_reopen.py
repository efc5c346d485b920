import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from eyelib.book.chapter import start
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import train
from eyelib.experiments.reopen import open_run
from eyelib.experiments.two_view import train_two_view


@pytest.fixture(scope="module")
def folder(phantom, smoke, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(phantom, smoke.but(fold=2), folder)
    return folder


def edited(folder, destination, change):
    shutil.copytree(folder, destination)
    record = json.loads((folder / "run.json").read_text())
    change(record)
    (destination / "run.json").write_text(json.dumps(record))
    return destination


def without(names):
    return lambda record: [*map(record["settings"].pop, names), record.update(format_version=1)]


def assert_predicts_as_recorded(trained, folder):
    recorded = pd.read_csv(folder / "predictions.csv").filter(like="p_")
    again = trained.predictions("test").filter(like="p_").reset_index(drop=True)
    pd.testing.assert_frame_equal(again, recorded, atol=1e-6)


def test_a_run_from_a_gpu_opens_on_the_cpu_and_is_not_written_to(phantom, folder, tmp_path):
    moved = edited(folder, tmp_path / "moved", lambda r: r["settings"].update(device="cuda"))
    before = {path: path.stat().st_mtime_ns for path in moved.iterdir()}
    assert_predicts_as_recorded(open_run(moved, phantom, "cpu"), folder)
    assert {path: path.stat().st_mtime_ns for path in moved.iterdir()} == before


def test_a_two_view_run_opens(eyes, smoke_two_view, tmp_path):
    train_two_view(eyes, smoke_two_view, tmp_path)
    later = ("single_view", "only_network", "hold_out")
    old = edited(tmp_path, tmp_path / "old", without(later))
    assert_predicts_as_recorded(open_run(tmp_path, eyes, "cpu"), tmp_path)
    assert_predicts_as_recorded(train_two_view(eyes, smoke_two_view, old), tmp_path)


def test_a_folder_from_before_later_settings_opens_both_ways(phantom, smoke, folder, tmp_path):
    later = ("cache_teacher", "baseline", "trains", "encoder_rate", "label_smoothing")
    old = edited(folder, tmp_path / "old", without(later))
    assert_predicts_as_recorded(open_run(old, phantom, "cpu"), folder)
    assert_predicts_as_recorded(train(phantom, smoke.but(fold=2), old), folder)
    with pytest.raises(EyelibError, match="`cache_teacher`: True there, False here"):
        train(phantom, smoke.but(fold=2, cache_teacher=False), old)


def test_other_data_or_another_split_is_refused(phantom, folder, tmp_path):
    with pytest.raises(EyelibError, match="trained on other data"):
        open_run(folder, replace(phantom, table=phantom.table[1:]))
    other = edited(folder, tmp_path / "other", lambda r: r["data"].update(split_fingerprint=""))
    with pytest.raises(EyelibError, match="split this data differently"):
        open_run(other, phantom)


def test_a_recorded_run_is_refused_for_its_lack_of_weights(phantom, repository):
    with pytest.raises(EyelibError, match="has no weights.safetensors"):
        open_run(repository / "results/octdl/federated", phantom)


def test_a_chapter_refuses_a_run_in_the_wrong_place(folder):
    usual = {"dataset": "auto", "size": "smoke"}
    with pytest.raises(EyelibError, match="Give it as `run`"):
        start(usual | {"fundus_dataset": "auto", "fundus_run": folder}, "idrid", prefix="fundus_")
    with pytest.raises(EyelibError, match="leave `out` out"):
        start(usual | {"run": folder, "out": "elsewhere"})
    with pytest.raises(EyelibError, match="`images` can't be 0"):
        start(usual | {"images": 0})
