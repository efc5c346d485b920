import shutil

import pytest
from PIL import Image, ImageEnhance

from eyelib.data import copies
from eyelib.data.audit import audit
from eyelib.data.catalogue import load_dataset
from eyelib.data.groups import duplicate_pairs, find_groups
from eyelib.data.phantoms.oct_drawing import draw_scan
from eyelib.data.phantoms.oct_phantom import SCANNERS


def test_groups_are_the_phantoms_true_people(phantom, tmp_path, monkeypatch):
    monkeypatch.setenv("EYELIB_CACHE", str(tmp_path))
    monkeypatch.setattr(copies, "ROWS_PER_BLOCK", 50)  # so that pairs span blocks
    people = phantom.table["patient"].str.removesuffix("b")
    assert people.nunique() < phantom.table["patient"].nunique()
    found = find_groups(phantom)
    assert len(set(found)) == people.nunique() == len(set(zip(found, people, strict=True)))


@pytest.fixture
def clinic(tmp_path):
    """Patient 1 shares a file with 2, and 2 a re-saved scan with 3, under another label."""
    names = ["a/a_1_1", "a/a_2_2", "a/a_4_1", "a/a_4_2", "b/b_5_1", "b/b_6_1"]
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        scan = Image.fromarray(draw_scan("NO", seed, 1, SCANNERS["scanner A"]))
        scan.save(tmp_path / f"{name}.png")
    shutil.copy(tmp_path / "a/a_1_1.png", tmp_path / "a/a_2_1.png")
    with Image.open(tmp_path / "a/a_2_2.png") as scan:
        altered = ImageEnhance.Brightness(scan.resize((300, 125))).enhance(1.1)
    altered.save(tmp_path / "b/b_3_1.jpg", quality=70)
    return load_dataset(tmp_path)


def test_a_chain_of_copies_makes_one_group(clinic):
    members = clinic.table["patient"].groupby(find_groups(clinic)).agg(set)
    assert members.tolist() == [{"1", "2", "3"}, {"4"}, {"5"}, {"6"}]


def test_the_audit_counts_what_was_planted(clinic):
    assert audit(clinic).totals == {
        "images": 8,
        "patients": 6,
        "groups": 4,
        "identical pairs": 1,
        "near-identical pairs": 1,
        "pairs with conflicting labels": 1,
        "pairs under different patient ids": 2,
        "patients in several classes": 0,
    }
    assert "a/a_2_2.png and b/b_3_1.jpg" in str(audit(clinic))


def test_equal_blank_files_are_copies(draw):
    root = draw("a/1.png", "b/1.png")
    for name in ("a/blank.png", "b/blank.png"):
        Image.new("L", (20, 20)).save(root / name)
    assert duplicate_pairs(load_dataset(root)).to_numpy().tolist() == [[1, 3, True]]


def test_only_a_split_by_group_is_free_of_leaks(phantom):
    leakage = audit(phantom).leakage
    assert leakage.loc["split by image", "the same patient"] > 0.5
    assert leakage.loc["split by patient", "the same patient"] == 0
    assert leakage.loc["split by patient", "a copy"] > 0
    assert not leakage.loc["split by group"].any()
