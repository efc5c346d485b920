"""What the released 0.6.0 wrote and documented, from that very commit in this repository."""

import ast
import importlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pandas as pd
import pytest
import torch

import eyelib
from eyelib.commands.compare import compare
from eyelib.commands.report import report
from eyelib.errors import EyelibError

RELEASE = "126a41c"
CHANGES = {
    "deit": {"clients": 2},
    "dinov2": {"baseline": "dinov2", "federated": False, "alpha": 1, "images_per_epoch": 2},
    "m4": {"variant": "m4"},
}
WRITE = f"""
import shutil
from eyelib.data.catalogue import load_dataset
from eyelib.experiments.federated_deit import train
from eyelib.experiments.settings import settings_for
from eyelib.experiments.two_view import train_two_view
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.runs import RunWriter

def save_and_copy(writer, progress, seconds, save=RunWriter.checkpoint):
    save(writer, progress, seconds)
    if len(progress.history) == 1:
        shutil.copytree(writer.folder, f"{{writer.folder}}-unfinished")

RunWriter.checkpoint = save_and_copy
for name, changes in {CHANGES}.items():
    changes |= {{"device": "cpu", "precision": "float32"}}
    if name == "m4":
        eyes = load_dataset("phantom", True, "idrid")
        train_two_view(eyes, two_view_settings("smoke", **changes), name)
    else:
        train(load_dataset("phantom", True), settings_for("smoke", **changes), name)
"""


@pytest.fixture(scope="module")
def release(repository, tmp_path_factory):
    command = ["git", "archive", RELEASE, "eyelib", "book/manual"]
    archive = subprocess.run(command, cwd=repository, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {RELEASE}: run `git fetch --unshallow`")
    folder = tmp_path_factory.mktemp("release")
    tarfile.TarFile(fileobj=io.BytesIO(archive.stdout)).extractall(folder)
    return folder


@pytest.fixture(scope="module")
def written(release):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EYELIB_CACHE", str(release / "cache"))
        subprocess.run([sys.executable, "-c", WRITE], cwd=release, check=True)
    assert json.loads((release / "m4/run.json").read_bytes())["code"]["eyelib"] == "0.6.0"
    return release


@pytest.fixture(params=CHANGES)
def old(request, written, phantom, eyes):
    """A finished run's folder, its data, and today's settings for it."""
    changes = CHANGES[request.param] | {"device": "cpu", "precision": "float32"}
    if request.param == "m4":
        return written / "m4", eyes, eyelib.two_view_settings("smoke", **changes)
    return written / request.param, phantom, eyelib.settings_for("smoke", **changes)


def test_a_finished_run_opens_whole_and_stays_as_it_is(old, tmp_path, capsys):
    folder, manifest, settings = old
    files = {path: path.read_bytes() for path in folder.iterdir()}
    stored, run = pd.read_csv(folder / "predictions.csv"), eyelib.load_run(folder)
    for trained in (
        eyelib.open_run(folder, manifest, "cpu"),
        eyelib.fit(manifest, settings, folder),
    ):
        answers = trained.predictions("test")
        np.testing.assert_allclose(answers.filter(like="p_"), stored.filter(like="p_"), atol=1e-5)
    assert "began under another release" in capsys.readouterr().out
    rows = manifest.table.loc[answers.index[:2], manifest.views].map(manifest.root.joinpath)
    rows.to_csv(tmp_path / "new.csv", index=False)
    done = eyelib.predict(folder, [str(tmp_path / "new.csv")], tmp_path / "p.csv", answer_all=True)
    np.testing.assert_allclose(
        done.table.filter(like="p_"), stored.filter(like="p_")[:2], atol=1e-5
    )
    assert len(report(run)) >= len(manifest.classes)
    assert len(compare([folder])[0]) == 1
    with pytest.raises(EyelibError, match="passed `loss`"):
        eyelib.fit(manifest, settings, folder, loss=torch.nn.CrossEntropyLoss())
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def test_an_unfinished_run_ends_as_it_would_have(old):
    folder, manifest, settings = old
    eyelib.fit(manifest, settings, resumed := f"{folder}-unfinished")
    ours, theirs = eyelib.load_run(resumed), eyelib.load_run(folder)
    weights = ours.weights()
    torch.testing.assert_close(
        weights, {n: theirs.weights()[n] for n in weights}, atol=1e-4, rtol=0
    )
    pd.testing.assert_frame_equal(ours.history, theirs.history, atol=1e-5)
    assert eyelib.open_run(resumed, manifest, "cpu").history.equals(ours.history)


def test_the_examples_in_its_manual_still_run(written, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "octdl"):
        shutil.copytree(written / "deit", tmp_path / "runs" / name)
    shutil.copytree(repository / "results/octdl", tmp_path / "results/octdl")
    pages = [path for path in (written / "book/manual").glob("*.md") if path.stem != "install"]
    examples = re.findall(r"(?s)```python\n(.*?)```", "".join(p.read_text("utf-8") for p in pages))
    assert len(examples) == 6
    for example in examples:  # on the small phantom, and at the smallest size
        small = re.sub(r'load_dataset\("\w+"', 'load_dataset("phantom", True', example)
        exec(small.replace('"quick"', '"smoke"'), {})


def test_the_names_in_its_reference_are_still_there_or_have_an_upgrade_step(release, repository):
    changelog = (repository / "CHANGELOG.md").read_text(encoding="utf-8")
    reference = (release / "book/manual/api.md").read_text(encoding="utf-8")
    for module, listed in re.findall(r"automodule:: (\S+)\n +:members:(.*)", reference):
        source = (release / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
        named = (ast.FunctionDef, ast.ClassDef)
        defined = [node.name for node in ast.parse(source).body if isinstance(node, named)]
        for name in listed.replace(",", " ").split() or defined:
            kept = hasattr(importlib.import_module(module), name)
            assert kept or name.startswith("_") or f"`{module}.{name}` is" in changelog
