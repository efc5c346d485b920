"""No command gives a number that it shouldn't: for strange inputs, weak runs or damaged ones."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from PIL import Image

from eyelib.cli import main
from eyelib.commands.cautions import no_better_than_commonest
from eyelib.commands.predict import predict
from eyelib.data.catalogue import load_dataset
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import train
from eyelib.experiments.reopen import open_run
from eyelib.experiments.two_view import train_two_view
from eyelib.runs import load_run

WEIGHTS = "weights.safetensors"


@pytest.fixture(scope="module")
def table(phantom, tmp_path_factory):
    """The phantom under a user's own headers, with patients in its names and nowhere else."""
    path = tmp_path_factory.mktemp("own") / "scans.csv"
    pd.DataFrame({"File": phantom.paths, "Dx": phantom.table["label"]}).to_csv(path, index=False)
    path.with_suffix(".yml").write_text("columns: {image: File, label: Dx}")
    return path


@pytest.fixture(scope="module")
def runs(table, smoke, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for seed in (0, 1):
        train(load_dataset(table), smoke.but(alpha=1, seed=seed), folder / str(seed))
    return folder / "0", folder / "1"


def edit_record(folder, change):
    record = json.loads((folder / "run.json").read_bytes())
    change(record)
    (folder / "run.json").write_text(json.dumps(record))


def as_0_6_wrote_it(record):
    record["format_version"] = 1
    del record["reference"], record["trunks"]
    del record["checksums"]
    for later in ("image_kinds", "patients", "reading"):
        del record["input"][later]


@pytest.mark.parametrize("old", [False, True])
def test_images_unlike_the_training_ones_get_no_answer(phantom, eyes, runs, tmp_path, capsys, old):
    run = shutil.copytree(runs[0], tmp_path / "run")
    if old:
        edit_record(run, as_0_6_wrote_it)
    Image.new("L", (90, 60), 30).save(tmp_path / "blank.png")
    noise = np.random.default_rng(0).integers(0, 256, (200, 300), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    files = [phantom.paths[0], eyes.paths[2], tmp_path / "blank.png", tmp_path / "noise.png"]
    command = ["predict", *map(str, [run, *files]), "--out", str(out := tmp_path / "p.csv")]
    assert main(command) == 1
    assert "--answer-all" in capsys.readouterr().err
    answers = pd.read_csv(out)
    assert answers.filter(regex="^p").isna().all(axis=1).tolist() == [False, True, True, True]
    for warning, word in zip(answers["warning"][1:], ["fundus", "blank", "noise"], strict=True):
        assert word in warning
    assert main([*command, "--replace", "--answer-all"]) == 0
    assert pd.read_csv(out)["predicted"].notna().all()


def test_wrong_pairs_of_views_get_no_answer(eyes, phantom, smoke_two_view, tmp_path):
    train_two_view(eyes, smoke_two_view.but(rounds=1), tmp_path / "run")
    macula, disc = (str(eyes.root / name) for name in eyes.table[eyes.views].iloc[2])
    rows = [(macula, disc), (disc, macula), (macula, macula), (macula, phantom.paths[0])]
    pd.DataFrame(rows, columns=eyes.views).to_csv(tmp_path / "new.csv", index=False)
    done = predict(tmp_path / "run", [str(tmp_path / "new.csv")], tmp_path / "p.csv")
    assert done.table["predicted"].isna().tolist() == [False, True, True, True]
    for said, word in zip(done.refused, ["swapped", "same picture", "OCT scan"], strict=True):
        assert word in said


def test_each_scan_of_a_volume_gets_its_own_answer(phantom, runs, save_dicom, tmp_path):
    scans = [Image.open(path) for path in phantom.paths[:3]]
    save_dicom(tmp_path / "cube.dcm", np.stack(scans))
    scans[0].save(tmp_path / "cube.tif", save_all=True, append_images=scans[1:])
    (tmp_path / "cube").mkdir()
    for n, scan in enumerate(scans):
        save_dicom(tmp_path / f"cube/IM.00{n}", np.asarray(scan))
    inputs = [*phantom.paths[:3], *(tmp_path / name for name in ("cube.dcm", "cube.tif", "cube"))]
    answers = predict(runs[0], [*map(str, inputs)], tmp_path / "p.csv").table
    assert answers["id"][3:6].tolist() == [f"{tmp_path}/cube.dcm#{n}" for n in (1, 2, 3)]
    chances = answers.filter(regex="^p_").to_numpy().reshape(4, 3, -1)
    np.testing.assert_allclose(chances[1:], [chances[0]] * 3, 1e-5)
    assert not np.allclose(chances[0, 0], chances[0, 1], 1e-5)


def test_an_input_with_no_images_is_an_error(phantom, runs, tmp_path):
    for empty, message in {runs[1]: "is a run", tmp_path: "no image in"}.items():
        with pytest.raises(EyelibError, match=message):
            predict(runs[0], [str(empty), str(phantom.paths[0])], tmp_path / "p.csv")


def test_a_run_remembers_its_columns_and_calibrated_answers_agree(table, runs, tmp_path):
    shutil.copy(table, tmp_path / "new.csv")
    run = shutil.copytree(runs[0], tmp_path / "run")
    edit_record(run, lambda record: record["calibration"].update(shifts=[0.0] * 6 + [9.0]))
    done = predict(run, [str(tmp_path / "new.csv")], tmp_path / "p.csv", calibrated=True)
    assert set(done.table["predicted"]) == {"VID"}
    assert set(done.table.filter(like="calibrated_").idxmax(axis=1)) == {"calibrated_VID"}
    assert done.scores["accuracy"] == (load_run(run).predictions["label"] == "VID").mean()


def test_a_run_that_learnt_nothing_says_so_everywhere(phantom, runs, tmp_path, capsys):
    out = ["--out", str(tmp_path / "p.csv")]
    for command in (["compare"], ["report"], ["predict", phantom.paths[0], *out]):
        assert main([command[0], *map(str, [runs[0], *command[1:]])]) == 0
        assert "commonest class" in capsys.readouterr().out
    assert "commonest class" in pd.read_csv(out[1])["warning"][0]


def test_no_recorded_main_run_is_called_unskilled(repository):
    for name in ("octdl/federated", "deepdrid/m3", "lesions/m3"):
        assert no_better_than_commonest(load_run(repository / "results" / name)) == ""


def test_the_report_says_what_its_intervals_assume(table, smoke, runs, tmp_path, capsys):
    own = load_dataset(table)
    train(replace(own, table=own.table.drop(columns="patient")), smoke.but(alpha=1), tmp_path)
    for run, assumes in {runs[0]: False, tmp_path: True}.items():
        main(["report", str(run)])
        assert ("had no patient ids" in capsys.readouterr().out) == assumes
    # 0.6.0 read no patients in some names, so its runs have this other fingerprint and split.
    edit_record(tmp_path, as_0_6_wrote_it)
    again = open_run(tmp_path, own, "cpu").predictions("test")
    assert again["id"].tolist() == load_run(tmp_path).predictions["id"].tolist()
    with pytest.raises(EyelibError, match="other data"):
        open_run(tmp_path, replace(own, table=own.table[1:]))


def weights_times(factor):
    def change(run):
        weights = safetensors.torch.load((run / WEIGHTS).read_bytes())
        safetensors.torch.save_file({k: factor * w for k, w in weights.items()}, run / WEIGHTS)

    return change


def lines_of(name, keep):
    return lambda run: (run / name).write_text(
        "".join((run / name).read_text().splitlines(True)[keep])
    )


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (weights_times(0), WEIGHTS),
        (weights_times(np.nan), WEIGHTS),
        (lambda run: (run / WEIGHTS).write_bytes(b"cut"), WEIGHTS),
        (lines_of("predictions.csv", slice(-3)), "predictions.csv"),
        (lines_of("predictions.csv", slice(1, None)), "predictions.csv"),
        (lines_of("cohort.csv", slice(-9)), "cohort.csv"),
        (lines_of("history.csv", slice(1)), "history.csv"),
        (lambda run: (run / "run.json").write_text("[]"), "run.json"),
        (lambda run: edit_record(run, lambda r: r["data"]["classes"].reverse()), "predictions.csv"),
        (lambda run: edit_record(run, lambda r: r["calibration"]["shifts"].pop()), "run.json"),
        (lambda run: edit_record(run, lambda r: r["settings"].update(rank=2)), WEIGHTS),
        (lambda run: edit_record(run, lambda r: r["settings"].pop("image_size")), "run.json"),
    ],
)
def test_damage_to_a_run_is_named(phantom, runs, tmp_path, capsys, damage, name, old):
    run = shutil.copytree(runs[0], tmp_path / "run")
    if old:
        edit_record(run, as_0_6_wrote_it)
    damage(run)
    assert main(["predict", str(run), str(phantom.paths[0]), "--out", str(tmp_path / "p.csv")]) == 1
    assert name in capsys.readouterr().err
    assert not (tmp_path / "p.csv").exists()


def test_another_runs_weights_are_refused_and_other_line_ends_are_not(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    (run / "cohort.csv").write_bytes((run / "cohort.csv").read_bytes().replace(b"\n", b"\r\n"))
    assert load_run(run).table("cohort.csv").equals(load_run(runs[0]).table("cohort.csv"))
    shutil.copy(runs[1] / WEIGHTS, run)
    with pytest.raises(EyelibError, match="another run's"):
        load_run(run)


def test_no_part_of_a_record_can_be_lost_or_spoilt_into_a_traceback(phantom, runs, tmp_path):
    run, whole = shutil.copytree(runs[0], tmp_path / "run"), (runs[0] / "run.json").read_text()
    record, statuses = json.loads(whole), set()
    places = [(key,) for key in record]
    places += [(key, own) for key in ("data", "input", "metrics") for own in record[key]]
    commands = [["compare", run, runs[1]], ["report", run]]
    commands += [["predict", run, phantom.paths[0], "--out", tmp_path / "p.csv", "--replace"]]
    for *parents, key in places:
        for spoil in (lambda part, key: part.pop(key), lambda part, key: part.update({key: [7]})):
            record = json.loads(whole)
            spoil(record[parents[0]] if parents else record, key)
            (run / "run.json").write_text(json.dumps(record))
            statuses |= {main([*map(str, command)]) for command in commands[:: 2 if parents else 1]}
    assert statuses == {0, 1}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe otherwise")
def test_a_closed_pipe_gives_no_traceback(phantom):
    code = "import sys, eyelib.cli; sys.exit(eyelib.cli.main())"
    command = [sys.executable, "-c", code, "audit", phantom.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        said = process.stderr.read()
    assert (process.returncode, b"Error" in said) == (141, False)
