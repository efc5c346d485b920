"""Each chapter runs alone, from another folder, and so do the solutions to its exercises.

They run on a user's own data here, because building the book runs them on phantoms.
"""

import re
from pathlib import Path

import nbformat
import papermill
import pytest

from eyelib.cli import main
from eyelib.experiments.federated_deit import train
from eyelib.experiments.two_view import train_two_view
from eyelib.runs import load_run

CHAPTERS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
SOLUTION = re.compile(r"<details>.*?```python\n(.*?)```.*?</details>", re.DOTALL)
NO_IMAGES = "from matplotlib.axes import Axes\nAxes.imshow = None  # so that drawing one fails"
NO_NETWORK = """
import socket
tried = []
socket.getaddrinfo = socket.socket.connect = lambda *where: tried.append(where) or 1 / 0
"""


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_and_its_solutions_run_and_show_nothing_private(
    path, clinic, eye_clinic, tmp_path, monkeypatch
):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    solutions = [code for cell in notebook.cells for code in SOLUTION.findall(cell.source)]
    assert len(solutions) in (2, 3)
    notebook.cells += [nbformat.v4.new_code_cell(code) for code in solutions]
    takes = papermill.inspect_notebook(path)
    if "dataset" in takes:
        notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_IMAGES))
    nbformat.write(notebook, tmp_path / path.name)

    keeps = "out" in takes
    parameters = {"size": "smoke", "fold": 1, "seed": 2} | ({"out": "run"} if keeps else {})
    parameters |= {"weight_decay": 0.02} if "dataset" in takes else {}  # which no chapter lists
    parameters["dataset"] = str(eye_clinic if path.stem[:2] in ("08", "09", "10") else clinic)
    parameters |= {"fundus_dataset": str(eye_clinic)} if "fundus_dataset" in takes else {}
    executed = papermill.execute_notebook(tmp_path / path.name, None, parameters, cwd=tmp_path)

    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert all(cell.outputs for cell in executed.cells[-len(solutions) :])
    assert "Zebedee" not in nbformat.writes(executed)
    if keeps:
        assert "Zebedee" not in (tmp_path / "run/run.json").read_text()
        settings = load_run(tmp_path / "run").record["settings"]
        assert (settings["size"], settings["fold"], settings["seed"]) == ("smoke", 1, 2)
        assert settings["weight_decay"] == 0.02


def test_chapter_12_explains_run_folders(
    phantom, eyes, smoke, smoke_two_view, tmp_path, monkeypatch
):
    monkeypatch.delenv("MPLBACKEND")
    train(phantom, smoke.but(fold=3, patch_sizes=[16]), tmp_path / "one")
    train_two_view(eyes, smoke_two_view.but(fold=4, variant="m1"), tmp_path / "two")
    (chapter,) = (path for path in CHAPTERS if path.stem == "12_grad_cam")
    parameters = {"size": "smoke", "run": "one", "fundus_run": "two", "images": 4}
    executed = papermill.execute_notebook(chapter, None, parameters, cwd=tmp_path)
    printed = "".join(o.get("text", "") for cell in executed.cells for o in cell.get("outputs", []))
    assert re.findall(r"test fold (\d)", printed) == ["3", "4"]
    assert "no cross-attention" in printed


def test_a_chapter_runs_with_no_network_once_the_weights_are_fetched(clinic, tmp_path):
    if main(["fetch", "weights"]):
        pytest.skip("The pretrained weights can't be had")
    notebook = nbformat.read(CHAPTERS[14], 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_NETWORK))
    notebook.cells.append(nbformat.v4.new_code_cell("assert settings.pretrained and not tried"))
    small = {"dataset": str(clinic), "image_size": 32, "rounds": 1, "out": "run"}
    papermill.execute_notebook(notebook, None, small, cwd=tmp_path)
    assert load_run(tmp_path / "run").record["settings"]["pretrained"]


def test_a_misspelt_parameter_stops_the_notebook():
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'clients'"):
        papermill.execute_notebook(CHAPTERS[6], None, {"size": "smoke", "cleints": 3})
