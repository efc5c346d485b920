"""Altered copies stay with their source, and strangers stay apart."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import eyelib
from benchmarks.checks import ALTERATIONS, on_a_page
from eyelib import runs
from eyelib.data.catalogue import load_dataset
from eyelib.data.groups import duplicate_pairs, find_groups
from eyelib.data.images import open_image
from eyelib.data.manifest import Manifest
from eyelib.data.splits import reunited
from eyelib.errors import EyelibError
from eyelib.experiments import records
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.federated_deit import train
from eyelib.experiments.reopen import open_run


def saved(images, root, fundus=False):
    names = [f"{number:04d}.jpg" for number in range(len(images))]
    for name, image in zip(names, images, strict=True):
        image.save(root / name, quality=90)
    return Manifest("table", root, pd.DataFrame({"image": names, "label": "a"}), fundus)


def strangers(manifest, count):
    people = manifest.table["patient"].str.removesuffix("b").drop_duplicates()
    return [open_image(manifest.paths[row]) for row in people.index[:count]]


@pytest.mark.parametrize("fundus", [False, True])
def test_each_altered_copy_joins_its_source_and_nothing_else(phantom, eyes, tmp_path, fundus):
    slight = [alter for name, alter in ALTERATIONS.items() if "larger frame" not in name]
    sources = strangers(eyes if fundus else phantom, 2 * len(slight))
    copies = [alter(image) for alter, image in zip(slight, sources, strict=False)]
    groups = find_groups(saved(sources + copies, tmp_path, fundus))
    assert groups.tolist() == [*range(len(sources)), *range(len(copies))]


@pytest.mark.parametrize("name", ["turned 7°", "10% cropped from each side"])
def test_a_copy_is_found_in_a_set_of_just_two(phantom, tmp_path, name):
    for scan in strangers(phantom, 3):
        assert find_groups(saved([scan, ALTERATIONS[name](scan)], tmp_path)).tolist() == [0, 0]


@pytest.mark.parametrize(("paper", "size"), [(255, (768, 496)), (0, (500, 330)), (200, (330, 220))])
def test_strangers_on_one_printed_page_are_not_copies(phantom, tmp_path, paper, size):
    scans = strangers(phantom, 40)
    pages = [on_a_page(scan, n, paper, size) for n, scan in enumerate([*scans, scans[3]])]
    assert find_groups(saved(pages, tmp_path)).tolist() == [*range(40), 3]


def test_many_copies_of_one_picture_make_one_group_from_few_pairs(phantom, tmp_path):
    (scan,) = strangers(phantom, 1)
    turned = [scan.rotate(n / 20, Image.Resampling.BICUBIC) for n in range(100)]
    manifest = saved([scan] * 200 + turned, tmp_path)
    assert set(find_groups(manifest)) == {0}
    assert len(duplicate_pairs(manifest)) < 3 * len(manifest)


def test_a_test_part_of_mirrored_training_images_is_refused(phantom, tmp_path):
    for n, scan in enumerate(strangers(phantom, 8)):
        for part, image in {"train": scan, "test": ALTERATIONS["mirrored"](scan)}.items():
            (folder := tmp_path / part / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{n if part == 'train' else 97 - n}.png")
    with pytest.raises(EyelibError, match=r"copies of one image on both sides.*\(8 in all\)"):
        load_dataset(tmp_path)


def test_in_a_public_set_an_altered_copy_moves_only_its_own_group(phantom, smoke, tmp_path):
    before = cohort_table(phantom, smoke)
    first, second = (before.index[before["fold"] == fold][0] for fold in (0, 1))
    ALTERATIONS["mirrored"](open_image(phantom.paths[first])).save(tmp_path / "copy.png")
    linked = replace(phantom)
    linked.__dict__["paths"] = [*phantom.paths]
    linked.paths[second] = tmp_path / "copy.png"
    after = cohort_table(linked, smoke)
    assert after["group"][first] == after["group"][second]
    assert set(after["group"][after["fold"] != before["fold"]]) == {after["group"][first]}
    assert (after.groupby("group")[["fold", "part"]].nunique() == 1).all(axis=None)
    # A run that began before such copies were linked opens, and goes on, with its own split.
    with pytest.MonkeyPatch.context() as patch:
        unlinked = find_groups(linked, altered=False)
        patch.setattr(records, "cohort_table", partial(cohort_table, groups=unlinked))
        patch.setattr(runs, "FORMAT_VERSION", 1)
        patch.setattr(eyelib, "__version__", "0.6.0")
        earlier = train(linked, smoke.but(alpha=1), tmp_path / "run").cohort
    assert not earlier.equals(after)
    assert train(linked, smoke.but(alpha=1), tmp_path / "run").cohort.equals(earlier)
    assert open_run(tmp_path / "run", linked).cohort["part"].equals(earlier["part"])


@pytest.mark.parametrize("seed", range(5))
def test_reuniting_keeps_groups_whole_and_gives_the_same_folds_for_any_test_fold(seed):
    random = np.random.default_rng(seed)
    pieces = random.integers(60, size=300)
    folds, groups = random.integers(5, size=60)[pieces], random.integers(40, size=60)[pieces]
    found = []
    for test in range(5):
        rest = random.choice(["train", "validation"], 60)[pieces]
        split = pd.DataFrame({"fold": folds, "part": np.where(folds == test, "test", rest)})
        found.append(joined := reunited(split, groups))
        assert (joined.groupby(groups).nunique() == 1).all(axis=None)
        assert (joined["part"] == "test").equals(joined["fold"] == test)
    assert all(one["fold"].equals(found[0]["fold"]) for one in found)
