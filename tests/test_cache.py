"""The cache rebuilds what is damaged, forgets what is stale, and deletes nothing but its own."""

import os
import time

import numpy as np
import pytest

from eyelib import cache
from eyelib.cli import main
from eyelib.data.catalogue import load_dataset
from eyelib.data.images import load_images
from eyelib.data.phantoms.oct_phantom import oct_phantom
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import train
from eyelib.experiments.two_view import train_two_view
from eyelib.storage import cache_folder, digest

DAMAGE = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:-200] + bytes(100) + content[-100:],
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EYELIB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(name, megabytes=0, idle=0):
    path = cache.cached_file(
        "images", digest(name), lambda file: file.write(bytes(megabytes * 10**6 + 1))
    )
    os.utime(path, (time.time() - idle,) * 2)
    return path


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_images_and_drawings_are_made_again(root, damage):
    drawn = oct_phantom(1)
    whole = np.array(load_images(drawn, 16))
    for path in [*root.glob("images/*.cached"), drawn.paths[0]]:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    again = oct_phantom(1)
    assert again.fingerprint == drawn.fingerprint
    assert np.array_equal(load_images(again, 16), whole)


def test_training_on_a_damaged_cache_gives_the_same_bits(
    phantom, eyes, smoke, smoke_two_view, same_bits, root
):
    def both():
        return train(phantom, smoke, reuse=True), train_two_view(eyes, smoke_two_view, reuse=True)

    before = both()
    files = [*root.rglob("*.cached"), *root.rglob("*.safetensors")]
    assert {path.relative_to(root).parts[0] for path in files} >= {
        "features",
        "lower-layers",
        "runs",
    }
    for path in files:
        path.write_bytes(path.read_bytes()[:-40] + b"\x01" * 40)
    assert all(map(same_bits, before, both()))


def test_an_edit_leaves_one_copy_and_a_removed_patient_none(draw, tmp_path, root):
    draw(*(f"{n}.png" for n in range(9)))

    def read(rows, label="b"):
        lines = "".join(f"{n}.png,{'a' if n % 2 else label}\n" for n in range(rows))
        (tmp_path / "t.csv").write_text("image,label\n" + lines)
        load_images(manifest := load_dataset(tmp_path / "t.csv"), 16)
        return manifest, set(root.glob("images/*.cached"))

    manifest, first = read(8)
    features = cache.cached_file("features", digest("x"), lambda f: f.write(b"x"), manifest.owner)
    assert read(8, label="c")[1] == first
    grown = read(9)[1]
    assert (len(grown), grown & first, features.exists()) == (len(first), set(), True)
    shrunk = read(7)[1]
    assert (len(shrunk), shrunk & grown, features.exists()) == (len(first), set(), False)
    (tmp_path / "t.csv").unlink()
    cache.trim()
    assert not list(root.rglob("*.cached"))


def test_the_least_recently_used_go_first_down_to_the_limit(monkeypatch):
    paths = [entry(str(hours), 1, 3600 * hours) for hours in (4, 3, 2, 1)]
    entry("4")
    monkeypatch.setenv("EYELIB_CACHE_GB", "0.0025")
    cache.trim()
    assert [path.exists() for path in paths] == [True, False, False, True]
    monkeypatch.setenv("EYELIB_CACHE_GB", "lots")
    with pytest.raises(EyelibError, match="EYELIB_CACHE_GB is 'lots'"):
        cache.trim()


def test_stale_and_half_written_files_go_and_a_users_files_stay(capsys):
    folder = cache_folder("images")
    kept = [entry("new", 2), folder / f".{'a' * 32}.partial", folder / "mine.npy"]
    gone = [
        entry("old", idle=40 * 86400),
        folder / f".{'b' * 32}.partial",
        folder / f"{'c' * 64}.npy",
    ]
    for path in kept[1:] + gone[1:]:
        path.touch()
    for path in (gone[1], kept[2]):
        os.utime(path, (0, 0))
    assert main(["cache"]) == 0
    assert "holds 2.0 MB, of a limit of 10 GB" in capsys.readouterr().out
    assert set(folder.iterdir()) == {*kept, folder / ".gitignore"}
    assert main(["cache", "--clear"]) == 0
    assert set(folder.iterdir()) == {kept[2], folder / ".gitignore"}
