"""The build, on a toy book that has the real configuration."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from eyelib.book import build
from eyelib.errors import EyelibError


def write_chapter(project, name, code="print(size * 2)"):
    cells = [
        new_markdown_cell(f"# {name}\n\n$$x^2$$"),
        new_code_cell("size = 'default'", metadata={"tags": ["parameters"]}),
        new_code_cell(code),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, project / f"notebooks/{name}.ipynb")


def build_book(project):
    command = [Path(sys.executable).with_name("jupyter-book"), "build", "book/"]
    return subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)


@pytest.fixture
def project(repository, tmp_path):
    project = tmp_path / "my café"
    shutil.copytree(repository / "book/_static", project / "book/_static")
    shutil.copy(repository / "_config.yml", project)
    for folder in ("notebooks", "results"):
        (project / folder).mkdir()
    files = {
        "_toc.yml": "format: jb-book\nroot: index\nchapters:\n  - glob: chapters/*\n",
        "index.md": "# Toy\n",
        "parameters.yml": "all: {size: toy}\n",
        "references.bib": "",
    }
    for name, text in files.items():
        (project / "book" / name).write_text(text)
    write_chapter(project, "one")
    return project


def test_a_book_is_executed_and_needs_nothing_from_the_web(project):
    config = (project / "_config.yml").read_text(encoding="utf-8")
    config = re.sub(r"(?m)^  url: .*", "  url: https://github.com/owner/name.git", config)
    (project / "_config.yml").write_text(config, encoding="utf-8")
    result = build_book(project)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "WARNING" not in result.stdout + result.stderr
    page = (project / "_build/html/chapters/one.html").read_text(encoding="utf-8")
    assert "toytoy" in page
    assert "colab.research.google.com/github/owner/name/blob/main/notebooks/one.ipynb" in page
    assert 'src="../_static/mathjax/' in page
    assert 'src="http' not in page

    (project / "book/index.md").write_text("# Toy\n\n[a broken link](nowhere.md)\n")
    for _ in range(2):  # Sphinx's own cache must not hide the warning the second time
        result = build_book(project)
        assert result.returncode != 0
        assert "nowhere" in result.stdout + result.stderr
        assert "Running one.ipynb" not in result.stdout


@pytest.mark.parametrize(
    ("code", "said"), [("1 / 0", "failed in this cell"), ("import os; os._exit(1)", "was killed")]
)
def test_a_failing_cell_fails_the_build(project, code, said):
    write_chapter(project, "one", code)
    result = build_book(project)
    assert result.returncode != 0
    assert f"eyelib: one.ipynb {said}" in result.stderr


MEET = """
import os, pathlib, time
pathlib.Path("{own}").write_text(os.environ["OMP_NUM_THREADS"])
for _ in range(600):
    time.sleep(0 if os.path.exists("{other}") else 0.1)
assert os.path.exists("{other}")
"""


def test_short_chapters_share_the_cores_and_a_long_one_has_them_all(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    (project / "book/parameters.yml").write_text("three: {size: full}\n")
    for own, other in {"one": "two", "two": "one", "three": "one"}.items():
        write_chapter(project, own, MEET.format(own=own, other=other))
    build.execute_chapters(project)
    assert [(project / name).read_text() for name in ("one", "two", "three")] == ["2", "2", "4"]
    write_chapter(project, "two", "1 / 0")
    with pytest.raises(EyelibError, match="two.ipynb failed in this cell"):
        build.execute_chapters(project)


def test_only_what_changed_runs_again(project, tmp_path, monkeypatch):
    def stamp_only(job, progress_bar):
        nbformat.write(new_notebook(metadata={"eyelib_stamp": job.stamp}), job.page)

    monkeypatch.setattr(build, "_execute", stamp_only)
    monkeypatch.setenv("EYELIB_DATA", str(tmp_path))
    write_chapter(project, "two")
    assert build.execute_chapters(project) == ["one", "two"]
    assert build.execute_chapters(project) == []
    write_chapter(project, "two", "print(3)")
    assert build.execute_chapters(project) == ["two"]
    (project / "book/parameters.yml").write_text("all: {size: toy}\none: {size: other}\n")
    assert build.execute_chapters(project) == ["one"]
    for changed in (tmp_path / "octdl/scan.jpg", project / "results/run.json"):
        changed.parent.mkdir(exist_ok=True)
        changed.write_text("new")
        assert build.execute_chapters(project) == ["one", "two"]
    monkeypatch.setattr(build, "code_digest", lambda: "edited")
    assert build.execute_chapters(project) == ["one", "two"]


def test_a_misspelt_chapter_in_the_parameters_is_refused(project):
    (project / "book/parameters.yml").write_text("oen: {size: toy}\n")
    with pytest.raises(EyelibError, match="Did you mean 'one'"):
        build.execute_chapters(project)
