"""Whose image is it? Names and folders are read rightly, or eyelib asks."""

import numpy as np
import pandas as pd
import pytest

from eyelib.book.privacy import load_discreetly
from eyelib.data.audit import audit
from eyelib.data.catalogue import load_dataset
from eyelib.data.own.checks import joined_ids
from eyelib.data.own.export_names import export_sources
from eyelib.data.own.patients import read_patients
from eyelib.errors import EyelibError

SURNAMES = [f"{a}{b}" for a in ("Ash", "Birch", "Elm", "Oak") for b in ("by", "ford", "ley", "ton")]


def listed(form, people=16):
    """Four files for each person, and who is truly in each."""
    rows = []
    for person, scan in np.ndindex(people, 4):
        side, serial = scan % 2, 4 * person + scan
        label = ("CNV", "NORMAL")[person % 2]
        fields = {
            "c": label,
            "p": 7000 + 13 * person,
            "small": person + 1,
            "restart": person // 2 + 1,
            "name": SURNAMES[person],
            "n": scan + 1,
            "half": scan // 2 + 1,
            "serial": 500 + serial,
            "hash": f"{(serial + 1) * 0x9E3779B97F4A7 % 16**12:012x}",
            "side": ("left", "right")[side],
            "o": ("OD", "OS")[side],
            "r": "RL"[side],
            "letter": "abcd"[scan],
            "date": f"2024-0{1 + person % 9}-1{scan // 2}",
            "day": f"20240{1 + person % 9}1{scan // 2}",
            "time": f"10{person:02d}{scan:02d}",
            "part": ("train", "test")[side],
            "visit": ("pre", "post")[side],
            "device": ("cirrus", "spectralis")[side],
            "batch": scan + 1,
        }
        rows.append((form.format(**fields), label, person))
    return pd.DataFrame(rows, columns=["image", "label", "truth"])


@pytest.mark.parametrize(
    "form",
    [
        "{c}/{c}_{p}_{n}.jpg",
        "{c}/{c}-{p}-{n}.jpeg",
        "{c}/{c} {p} ({n}).png",
        "{c}/{c}_{p}{o}_{half}.jpg",
        "{c}/{c}_{p}_{date}_{o}.jpg",
        "{c}/{c}_P-{p}_{n}.jpg",
        "{small}_{side}_{half}.jpeg",
        "{p}_{r}{half}.jpg",
        "{p}{r}_{half}.jpg",
        "{o}_{p}_{half}.jpg",
        "{day}_{p}_{o}.jpg",
        "{p}_{day}_{time}_{o}.jpg",
        "{p}_{day}{time}.jpg",
        "P{small:03d}S{n}.png",
        "{p}{letter}.png",
        "{p}_{serial}.png",
        "{p}_v{half}_{o}.png",
        "patient_{small}_scan_{n}.png",
        "{name}_John_{n}.png",
        "{name}_{side}_{half}.png",
        "{p}.00{n}",
        "{name}{o}_{half}.png",
        "{side}/{p}_{half}.png",
        "{c}/{p}/{n}.jpg",
        "{c}/{name}/IM{serial}",
        "{c}/{p}/{o}/{half}.jpg",
        "{c}/{p}_{o}/{half}.jpg",
        "{c}/{p}_{date}/{o}.jpg",
        "{c}/{date}/{p}/{o}.jpg",
        "{c}/{c}{restart}/TIFFs/{n}.tif",
        "batch{batch}/{p}/scan.png",
        "batch{batch}/{p}_{n}.png",
        "/home/2024/study 7/{p}/{p}_{n}.png",
        "{part}/{c}/{c}-{p}-{half}_jpg.rf.{hash}{hash}.jpg",
    ],
)
def test_the_usual_forms_give_the_true_patients(form):
    rows = listed(form)
    patients, doubts = read_patients(rows, "image")
    assert not doubts
    assert patients.nunique() == len(set(zip(patients, rows["truth"], strict=True))) == 16


@pytest.mark.parametrize(
    "form",
    [
        "{c}/{serial}.jpg",
        "{c}/{c} ({serial}).jpg",
        "{part}/{c}/{c}_{part}_{serial}.jpg",
        "train_images/{hash}.png",
        "IMG_{day}_{time}.jpg",
        "IMG_{serial}_{o}.jpg",
        "IDRiD_{serial}.jpg",
        "{c}/{c}_{device}_{serial}.jpg",
        "{serial}_1.jpg",
        "1.2.840.113619.2.55.{serial}.{n}",
        "study{serial}/scan.png",
        "{c}/IMG_{day}_{serial}.jpg",
        "{device}/{serial}.png",
    ],
)
def test_names_with_no_sign_of_a_patient_give_none(form):
    assert read_patients(listed(form), "image") == (None, [])


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("{c}/{c}_{n}_{p}.jpg", "more than one of their fields"),
        ("{serial}_P{small}.jpg", "more than one of their fields"),
        ("site{half}_{p}_{o}.jpg", "more than one of their fields"),
        ("{c}/{c}_batch{batch}_{serial}.jpg", "a few of the ids"),
        ("{c}/{c}_{restart}_{n}.jpg", "as if each class counted"),
        ("{c}/{restart}/{n}.jpg", "as if each class counted"),
        ("{c}/{p}_v{half}/{o}.jpg", "one person's visits"),
        ("{visit}_{p}_{half}.jpg", "different words"),
        ("{c}_{p}{letter}_1.jpg", "last letters"),
        ("{c}/{c}_{day}_{n}.jpg", "after the date"),
        ("{c}/batch{batch}/{serial}.jpg", "batches"),
        ("{c}/2301{half}1_{p}/{o}.jpg", "one person's visits"),
        ("{c}/{name}_Ann_{visit}/{half}.jpg", "one person's visits"),
        ("{c}/{p}_v{n}/scan.jpg", "one person's visits"),
        ("{c}/{p}{visit}_{half}.jpg", "last letters"),
        ("{visit}/{letter}/{p}.jpg", "one number recurs"),
        ("{c}/{date}/{p}.jpg", "one number recurs"),
        ("{c}/{name}{n}.jpg", "surnames"),
        ("exam{small}{half}/{p}_{n}.jpg", "in several folders"),
    ],
)
def test_a_doubtful_reading_is_a_question(form, reason):
    patients, doubts = read_patients(listed(form), "image")
    assert patients is None
    assert reason in doubts[0].kind


def test_a_file_that_is_named_unlike_the_rest_is_named():
    rows = listed("{c}/{c}_{p}_{n}.jpg")
    rows.loc[5, "image"] = "CNV/scan7.jpg"
    assert [doubt.detail for doubt in read_patients(rows, "image")[1]] == ["CNV/scan7.jpg"]


def described(draw, tmp_path, form, description=""):
    draw(*listed(form, 8)["image"], root=tmp_path / "scans")
    (tmp_path / "scans.yml").write_text(description)
    return load_dataset(tmp_path / "scans")


@pytest.mark.parametrize(
    ("form", "pattern", "sites"),
    [
        ("{c}/{c}_{n}_{p}.png", "*_{n}_{patient}", 0),
        ("{device}/{c}/{p}_{half}.png", "{site}/{label}/{patient}_{n}", 2),
        ("{name}_{p}/{c}/{n}.png", "{patient}/{label}/*", 0),
        ("{c}/{restart}/{n}.png", "{patient}/{patient}/*", 0),
    ],
)
def test_a_pattern_answers_each_question(draw, tmp_path, form, pattern, sites):
    with pytest.raises(EyelibError, match="pattern"):
        described(draw, tmp_path, form)
    found = described(draw, tmp_path, form, f'pattern: "{pattern}"\nshared_ids: same person')
    assert (found.classes, len(found.sites)) == (["CNV", "NORMAL"], sites)
    assert found.table["patient"].value_counts().tolist() == [4] * 8


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("pattern: {patient}", "needs quotes"),
        ("pattern: *_{patient}", "needs quotes"),
        ('pattern: "{patiant}_{n}"', "Did you mean 'patient'"),
        ('pattern: "{patient}-{n}"', "(?s)don't fit.*CNV_7000_1"),
        ('pattern: "{patient}/*"', "takes the classes for patients"),
        ("encoding: cp1252", "doesn't apply"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(draw, tmp_path, description, message):
    with pytest.raises(EyelibError, match=message):
        described(draw, tmp_path, "{c}/{c}_{p}_{n}.png", description)


@pytest.mark.parametrize(
    "form",
    [
        "Zebedee_Forename_{p}/s{serial}.png",
        "Zebedee {name}/{n}.png",
        "Zebedee{name}/{n}.png",
        "Zebedee {device}/{c}/s{serial}.png",
        "Zebedee {device}/{c}_{p}_{n}.png",
        "Zebedee_{name}_{c}/s{serial}.png",
        "0{small}/s{serial}.png",
        "Zebedee fold{batch}/s{serial}.png",
    ],
)
def test_top_folders_that_are_not_classes_stop_and_reach_no_notebook(draw, tmp_path, form):
    draw(*listed(form, 8)["image"], root=tmp_path / "scans")
    with pytest.raises(EyelibError, match="may not be classes") as caught:
        load_discreetly(tmp_path / "scans", "smoke", "octdl", False)
    assert "Zebedee" not in str(caught.value)


def test_classes_of_any_name_can_be_vouched_for(draw, tmp_path):
    with pytest.raises(EyelibError, match="classes: "):
        described(draw, tmp_path, "Type {visit}/{serial}.png")
    found = described(draw, tmp_path, "Type {visit}/{serial}.png", "classes: [Type pre, Type post]")
    assert found.classes == ["Type post", "Type pre"]


@pytest.mark.parametrize("form", ["{part} set/{c}/{c}-{p}-{n}.png", "{c}/{part}/{p}_{n}.png"])
def test_a_split_that_divides_a_patient_is_refused_until_set_aside(draw, tmp_path, form):
    with pytest.raises(EyelibError, match="one patient on both sides"):
        described(draw, tmp_path, form)
    assert "split" not in described(draw, tmp_path, form, 'columns: {split: ""}').table


def test_one_id_as_a_file_name_on_both_sides_is_a_question(draw, tmp_path):
    with pytest.raises(EyelibError, match="one file name is in several folders"):
        described(draw, tmp_path, "{part}/{c}/{p}.png")


def test_the_audit_shows_its_reading_or_says_unknown(draw, tmp_path):
    form = "{c}/{c}_{p}{o}_{half}.png"
    assert "CNV_7000OD_1.png is of patient 7000" in str(audit(described(draw, tmp_path, form)))
    findings = audit(described(draw, tmp_path, form, 'columns: {patient: ""}'))
    assert findings.leakage["the same patient"].isna().all()
    assert "unknown" in str(findings).splitlines()[-1]
    assert '"the same patient": null' in findings.to_json()


def test_ids_that_differ_only_in_form_are_joined_and_no_others():
    alike = [["007", "7", "7.0"], ["K-01", "k01", "K 1"], ["12-034", "12034"], ["9OD", "9_OS"]]
    alike += [["100", "P100", "100_V2"]]
    ids = pd.Series([one for own in alike for one in own] + ["70", "P10", "A7"])
    sets = ids.groupby(joined_ids(ids)).agg(list).tolist()
    assert sorted(sets) == sorted([*alike, ["70"], ["P10"], ["A7"]])


@pytest.mark.parametrize(
    ("names", "sources"),
    [
        ([f"eye{n // 2}_jpg.rf.{n:032x}.jpg" for n in range(4)], [0, 0, 1, 1]),
        (
            ["a/1.png", "b/1_flip.png", "b/aug_1.png", "b/1 - Copy (2).png", "a/2.png"],
            [0] * 4 + [1],
        ),
        (["7_rot15_hflip.png", "x_original_7.png_" + "0" * 36 + ".png", "17.png"], [0, 0, 1]),
        (["a/1.png", "a/1_aug3.png", "b/1.png", "b/1_aug3.png"], [0, 0, 1, 1]),
        (["aug_3_9121.png", "aug_3_442.png", "aug_14_9121.png"], [0, 0, 1]),
        (["7.jpg", "7.png", "flipped7.png", "7_aug_0_4411.png", "8.png"], [0, 0, 0, 0, 1]),
        (["scan_crop_1.png", "scan_crop_2.png", "AMD (1).png", "AMD (2).png"], [0, 1, 2, 3]),
        ([f"image_jpg.rf.{n:032x}.jpg" for n in range(60)], list(range(60))),
    ],
)
def test_exporters_names_give_their_sources_away(names, sources):
    assert export_sources(pd.Series(names), pd.Series("ill", range(len(names)))).tolist() == sources
