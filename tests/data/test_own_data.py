"""A user's tables and folders: the same result however they were saved, or a clear message."""

import unicodedata

import numpy as np
import openpyxl
import pytest

from eyelib.book.privacy import load_discreetly
from eyelib.data.boxes import EDGES
from eyelib.data.catalogue import load_dataset
from eyelib.data.groups import find_groups
from eyelib.data.images import picture
from eyelib.data.own import file_finder
from eyelib.data.own.reader import files_of
from eyelib.data.problems import DataError
from eyelib.errors import EyelibError

HEADER = ["image", "label", "patient", "site"]
ROWS = [
    ["a/1.png", "NO", "007", "Besançon"],
    ["a/2.png", "NA", "17", "Besançon"],
    ["b/é, 3.png", "None", "8", "Köln"],
]
CLEAN = 'image,label,patient,site\na/1.png,NO,007,Besançon\na/2.png,NA,17,Besançon\n"b/é, 3.png",None,8,Köln\n'  # noqa: E501


@pytest.fixture
def read(draw):
    root = draw(*(row[0] for row in ROWS), *(f"{n}.png" for n in range(9)))

    def load(text, description="", encoding="utf-8"):
        (root / "scans.csv").write_bytes(text.encode(encoding))
        (root / "scans.yml").write_text(description, encoding="utf-8")
        return load_dataset(root / "scans.csv")

    return load


def joined(separator, header=HEADER, end="\n"):
    return end.join(separator.join(row) for row in [header, *ROWS])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + joined(";", end="\r\n"),
        joined("\t", end="\r"),
        joined(" ; ", [" Image", "LABEL ", "Patient_ID", "Site"]),
        "sep=;\nScans, 2026;;\n\n" + joined(";", end="\n;;;\n\n"),
        joined(";", end=";;\n").replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("\na/", "\n./a/").replace("007", "007\u200b"),
    ],
)
def test_a_table_as_people_save_it(read, text):
    assert read(text).table[HEADER].to_numpy().tolist() == ROWS


def test_a_workbook_reads_as_it_is_shown(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("scans")
    for row in [["Scans"], [], HEADER, *ROWS]:
        sheet.append(row)
    sheet["C4"], sheet["C5"], sheet["C6"] = 7, 17, 8.0
    sheet["C4"].number_format = "000"
    book.save(tmp_path / "book.XLSX")
    assert load_dataset(tmp_path / "book.XLSX").fingerprint == read(CLEAN).fingerprint
    book.copy_worksheet(sheet)
    book.save(tmp_path / "book.XLSX")
    with pytest.raises(EyelibError, match="several sheets"):
        load_dataset(tmp_path / "book.XLSX")


def test_a_description_may_lie_elsewhere_and_keeps_its_words_as_text(read, tmp_path):
    read(CLEAN.replace("label", "Diagnosis"), "columns: {label: diagnosis}")
    (tmp_path / "mine").mkdir()
    (stated := tmp_path / "mine/study.yml").write_text(
        "data: ../scans.csv\ngrades: [None, NO]\nleave_out: NA\ncolumns: {label: Diagnosis}"
    )
    found = load_dataset(stated)
    assert (found.classes, found.labels.tolist(), found.left_out) == (["None", "NO"], [1, 0], 1)
    assert {stated, tmp_path / "scans.csv", tmp_path / "a/1.png"} <= set(files_of(stated))


def test_numbers_are_not_taken_for_an_order(read):
    assert read("image,label\n0.png,0\n1.png,1\n2.png,2").grades == ()


@pytest.mark.parametrize(
    ("text", "description", "message"),
    [
        (CLEAN.replace("patient", "Subject no"), "", "'Subject no' may give the patient"),
        (CLEAN.replace("site", "Hospital"), "", "'Hospital' may give the site"),
        (CLEAN.replace("site", "Patient ID"), "", "Two columns give the patient"),
        (CLEAN.replace("label", "Diagnosis"), "", "needs the column `label`"),
        (CLEAN.replace('"', ""), "", "(?s)more cells.*row 4"),
        (CLEAN.replace("NA", "no"), "", "(?s)several ways.*row 2, row 3: NO, no"),
        (CLEAN.replace("007", "17.0"), "", "(?s)`patient` seems.*17.0, 17"),
        (CLEAN.replace("007", "1.2E+11"), "", "(?s)rounded.*row 2"),
        (CLEAN.replace("007", ""), "", "(?s)`patient` is empty.*row 2"),
        (CLEAN.replace("a/2", "a/1"), "", "(?s)more than once.*row 2.*row 3"),
        (CLEAN, "grades: [NO, NA]", "(?s)aren't among.*row 4: None"),
        (CLEAN, "grades: [NO, NA, None, worst]", "No image has the grade 'worst'"),
        (CLEAN, "leave_out: none", "some labels are 'None'"),
        (CLEAN, "leave_out: Nonne", "some labels are 'None'"),
        (CLEAN, "leave_out: NO\nleave_out: NA", "`leave_out` twice"),
        ('image,label,notes\n0.png,a,\n1.png,b,"dim\n2.png,a,', "", "(?s)A quote opens.*row 3"),
        ("macula,disc,label\n0.png,1.png,a\n1.png,2.png,b", "", "(?s)more than once.*1.png"),
        (CLEAN, "modalty: oct", "Did you mean 'modality'"),
        (CLEAN, "modality:oct", "a space after the colon"),
        (CLEAN, "columns: {split: Set}", "names a column 'Set'"),
        ("image,label\n", "", "lists no images"),
        ("", "", "names the column `image`"),
    ],
)
def test_an_ambiguity_is_named(read, text, description, message):
    with pytest.raises(EyelibError, match=message):
        read(text, description)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(read, encoding):
    with pytest.raises(EyelibError, match="CSV UTF-8"):
        read(CLEAN, encoding=encoding)


def test_too_many_rows_are_refused_before_any_file_is_sought(read, monkeypatch):
    monkeypatch.setattr(file_finder, "is_file", lambda path: pytest.fail("looked for a file"))
    with pytest.raises(EyelibError, match="over 100,000 rows"):
        read("image,label\n" + "x.png,a\n" * 100_001)


def test_all_problems_come_together_by_row_and_a_notebook_gets_no_names(read, tmp_path):
    (tmp_path / "Zebedee.png").write_text("not an image")
    rows = [
        "macula,disc,label,patient,split",
        "0.png,1.png,a,Zebedee,train",
        "2.png,3.png,a,Zebedee,Test",
        "4.png,,b,2,train",
        "5.png,Zebedee gone.png,b,3,train",
        "6.png,Zebedee.png,b,4,train",
    ]
    with pytest.raises(DataError) as caught:
        read("\n".join(rows))
    found = {(kind.split(".")[0], where) for kind, where, _ in caught.value.problems}
    assert found == {
        ("The split puts one patient on both sides", "row 2, row 3"),
        ("The `disc` is empty", "row 4"),
        ("These files are missing", "row 5"),
        ("These images can't be read", "row 6"),
    }
    assert str(caught.value).count("Zebedee") >= 3
    assert "Zebedee" not in str(caught.value.without_names())
    assert "row 6" in str(caught.value.without_names())


def test_a_small_class_is_reported_beside_other_problems(read):
    rows = [f"{n}.png,{'a' if n < 4 else 'b'}" for n in range(6)]
    with pytest.raises(EyelibError, match=r"(?s)missing.*row 8.*have under 3.*row 6, row 7: b"):
        read("\n".join(["image,label", *rows, "gone.png,a"]))


def test_folders_of_patients_put_no_name_in_a_notebook(draw):
    root = draw(*(f"Zebedee {n}/1.png" for n in range(4)))
    with pytest.raises(EyelibError, match="If they are patients") as caught:
        load_discreetly(root, "smoke", "octdl", "false")
    assert "Zebedee" not in str(caught.value)


def test_one_id_at_two_sites_needs_an_answer(read):
    text = CLEAN.replace(",8,", ",17,")
    with pytest.raises(EyelibError, match=r"(?s)shared_ids.*row 3, row 4: 17"):
        read(text)
    assert find_groups(read(text, "shared_ids: same person")).tolist() == [0, 1, 1]
    assert find_groups(read(text, "shared_ids: different people")).tolist() == [0, 1, 2]


def test_folders_of_a_split_are_kept_unless_a_copy_crosses_it(draw, save_dicom):
    root = draw(*(f"{part}/{c}/1.PNG" for part in ("Train", "val", "test") for c in "ab"))
    save_dicom(root / "test/b/IM0001", np.eye(40, dtype=np.uint8))
    for stray in (".DS_Store", "test/b/._1.PNG", "test/b/Thumbs.db", "test/b/notes.txt"):
        (root / stray).write_text("stray")
    parts = load_dataset(root).table["split"].tolist()
    assert parts == ["train"] * 2 + ["test"] * 3 + ["validation"] * 2
    (root / "test/a/1.PNG").write_bytes((root / "Train/a/1.PNG").read_bytes())
    with pytest.raises(EyelibError, match=r"(?s)copies of one.*Train/a/1.PNG, test/a/1.PNG"):
        load_dataset(root)


def test_fundus_photographs_need_their_modality_and_then_lose_their_text(eyes, tmp_path):
    lettered = [eyes.paths[4], eyes.paths[6]]  # the first has an id in its corner
    (tmp_path / "one.csv").write_text(f"image,label\n{lettered[0]},a\n{lettered[1]},b")
    with pytest.raises(EyelibError, match="modality: fundus"):
        load_dataset(tmp_path / "one.csv")
    brightest = {}
    for modality in ("other", "fundus"):
        (tmp_path / "one.yml").write_text(f"modality: {modality}")
        brightest[modality] = np.asarray(picture(load_dataset(tmp_path / "one.csv"), 0))[:16, :16]
    assert brightest["other"].max() > 200
    assert brightest["fundus"].max() == 0


def test_yolo_boxes_land_where_the_lesions_were_drawn(eyes, eye_clinic):
    found = load_dataset(eye_clinic)
    assert (found.classes, found.kinds) == (["none", "mild", "bad"], ("yellow", "red"))
    assert found.table["annotated"].sum() == eyes.table["annotated"].sum() < len(eyes)
    ours = found.boxes[found.boxes["id"] == "Zebedee 2 macula.jpg"][["kind", *EDGES]]
    drawn = eyes.boxes[eyes.boxes["id"] == eyes.ids[2]][["kind", *EDGES]]
    drawn = drawn[((drawn[EDGES] > 0) & (drawn[EDGES] < 1)).all(axis=1)]
    assert len(drawn)
    np.testing.assert_allclose(ours, drawn)
