"""Tables in the forms that public data sets publish, and all that a reading passes over."""

import numpy as np
import openpyxl
import pytest

from eyelib.book.chapter import start
from eyelib.cli import main
from eyelib.data.audit import audit
from eyelib.data.catalogue import load_dataset
from eyelib.errors import EyelibError

N = range(12)


@pytest.fixture
def read(draw, tmp_path):
    def load(files, header, rows, description="", name="labels.csv", encoding="utf-8"):
        draw(*(file for file in files if not (tmp_path / file).exists()))
        (table := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        table.write_text("\n".join(lines), encoding=encoding)
        table.with_suffix(".yml").write_text(description, encoding="utf-8")
        return load_dataset(table)

    return load


def test_aptos_has_bare_ids_and_its_images_in_a_subfolder(read):
    files = [f"train_images/{n + 0xA1:012x}.png" for n in N]
    rows = [(f"{n + 0xA1:012x}", n % 2) for n in N]
    stated = "columns: {image: id_code, label: diagnosis}"
    found = read([*files, "test_images/0.png"], "id_code,diagnosis", rows, stated)
    assert (found.ids.tolist(), found.labels.tolist()) == (files, [0, 1] * 6)


def test_idrid_repeats_its_names_in_two_folders_beside_the_tables(read):
    files = [f"Images/{part}/IDRiD_{n:03d}.jpg" for part in ("a. Train", "b. Test") for n in N]
    table = "Image name,Retinopathy grade,Risk of macular edema ,,,"
    given = files, table, [(f"IDRiD_{n:03d}", n % 2, n % 3, "", "", "") for n in N]
    stated = "columns: {image: Image name, label: Retinopathy grade}\n"
    with pytest.raises(EyelibError, match=r"images: \.\./Images/a\. Train"):
        read(*given, stated, "Truths/a.csv")
    with pytest.raises(EyelibError, match="(?s)fit several files.*row 2"):
        read(*given, stated + "images: ../Images", "Truths/a.csv")
    found = read(*given, stated + "images: ../Images/a. Train", "Truths/a.csv")
    assert found.ids.tolist() == [f"../{name}" for name in files[:12]]


def test_a_missing_file_is_never_replaced_by_a_namesake(read):
    files = [f"{n}.png" for n in N if n != 3] + ["masks/3.png"]
    with pytest.raises(EyelibError, match="(?s)missing.*row 5: 3"):
        read(files, "image,label", [(n, n % 2) for n in N])


def test_messidor_has_capitals_in_extensions_and_blank_grades(read):
    given = [f"IM{n:06d}.JPG" for n in N], "image_id,grade"
    rows = [(f"IM{n:06d}.jpg", n % 2 if n else "") for n in N]
    with pytest.raises(EyelibError, match=r'leave_out: \[""\]'):
        read(*given, rows, "columns: {label: grade}")
    found = read(*given, rows, 'columns: {label: grade}\nleave_out: [""]')
    assert (found.ids.tolist(), found.left_out) == (given[0][1:], 1)


def test_brsets_macula_is_a_finding_once_the_image_is_stated(read):
    rows = [(f"img{n}", n // 2, 1 + n % 2, n // 2 % 2) for n in N]
    given = [f"photos/img{n}.jpg" for n in N], "image_id,patient_id,macula,DR", rows
    with pytest.raises(EyelibError, match='macula: ""'):
        read(*given, "columns: {label: DR}")
    for stated in ("image: image_id", 'macula: ""'):
        assert read(*given, f"columns: {{{stated}, label: DR}}").table["patient"].nunique() == 6


def test_drtid_has_two_bare_views_far_from_its_table(read):
    files = [f"Original Images/{n}_{view}.jpg" for n in N for view in (1, 2)]
    rows = [(n, n % 2, f"{n}_1", f"{n}_2", "LR"[n % 2]) for n in N]
    stated = "images: ../../Original Images\n"
    stated += 'columns: {label: Grade, disc: Optic disc, patient: ""}'
    found = read(files, "ID,Grade,Macula,Optic disc,LR", rows, stated, "Truths/DR/a.csv")
    assert found.table["disc"].tolist() == found.table["macula"].str.replace("_1.", "_2.").tolist()


def test_odir_has_both_eyes_in_a_row(read):
    files = [f"{n}_{side}.jpg" for n in N for side in ("left", "right")]
    rows = [(n, 50 + n, *files[2 * n : 2 * n + 2], "ab"[n % 2], "ab"[n // 6]) for n in N]
    given = files, "ID,Patient Age,Left-Fundus,Right-Fundus,Left-Dx,Right-Dx", rows
    left = "columns: {image: Left-Fundus, label: Left-Dx, patient: ID}\n"
    with pytest.raises(EyelibError, match="'Right-Fundus' names images too"):
        read(*given, left)
    assert "(12 in all)" in str(audit(read(*given, left + "ignore: Right-Fundus")))
    both = "image: [Left-Fundus, Right-Fundus], label: [Left-Dx, Right-Dx]"
    with pytest.raises(EyelibError, match="'ID' may give the patient"):
        read(*given, f"columns: {{{both}}}")
    found = read(*given, f'columns: {{{both}, patient: ""}}')
    table = found.table.set_index("image").loc[files]
    assert table["label"].tolist() == [label for row in rows for label in row[-2:]]
    assert table["patient"].factorize()[0].tolist() == np.repeat(N, 2).tolist()


def test_two_visits_of_both_eyes_are_one_patients(read):
    files = [[f"{100 + n // 2}_v{n % 2}_{side}.jpg" for side in ("left", "right")] for n in N]
    rows = [(*own, n // 6) for n, own in enumerate(files)]
    found = read(np.ravel(files), "L,R,label", rows, "columns: {image: [L, R]}")
    assert found.table["patient"].value_counts().tolist() == [4] * 6


def test_deepdrids_paths_name_a_folder_that_is_not_there(read):
    files = [f"Images/{n // 2}/{n // 2}_{'lr'[n % 2]}1.jpg" for n in N]
    rows = [
        (name.replace("Images", "/training").replace("/", "\\"), n % 2)
        for n, name in enumerate(files)
    ]
    assert read(files, "image,label", rows).ids.tolist() == files


def test_one_hot_columns_give_one_label(read):
    files = [f"Training/{n}.png" for n in N]
    rows = [(n, f" {n % 2}", f" {1 - n % 2}") for n in N]
    found = read(files, "filename, ill, well", rows, "columns: {image: filename}")
    assert found.table.set_index("image")["label"][files].tolist() == ["well", "ill"] * 6
    given = files, "ID,Disease_Risk,DR,MH", [(n, 1, n % 2, int(n % 2 == 0 or n == 1)) for n in N]
    with pytest.raises(EyelibError, match="one_hot: "):
        read(*given, "columns: {image: ID}")
    with pytest.raises(EyelibError, match=r"(?s)leave_out: \[several\].*row 3"):
        read(*given, "columns: {image: ID}\none_hot: [DR, MH]")
    found = read(*given, "columns: {image: ID}\none_hot: [DR, MH]\nleave_out: [several]")
    assert found.table["label"].value_counts().to_dict() == {"MH": 6, "DR": 5}


def test_octdls_own_table_names_bare_files_in_class_folders(read):
    rows = [
        (f"{c.lower()}_{n // 2}_{n}", c, n // 2, 1100 + n)
        for n in N
        for c in [["AMD", "NO"][n // 6]]
    ]
    files = [f"OCTDL/{row[1]}/{row[0]}.jpg" for row in rows]
    stated = "columns: {image: file_name, label: disease}"
    found = read(files, "file_name,disease,patient_id,image_width", rows, stated)
    assert (len(found), found.table["patient"].nunique()) == (12, 6)


@pytest.mark.parametrize(
    ("header", "value", "asks"),
    [
        ("Kennung", lambda n: f"K{n // 2:04d}", True),
        ("x", lambda n: 90210 + 7 * (n // 3), True),
        ("who", lambda n: f"Zebedee {'abcdef'[n // 2]}", True),
        ("", lambda n: f"K{n // 2}", True),
        ("hosp #", lambda n: f"2010010{1 + n // 2}", True),
        ("code", lambda n: f"{1000 + 3 * (n // 2)}.0", True),
        ("Screening year ID", lambda n: f"S{n // 2}", True),
        ("x", lambda n: f"20/{20 + 10 * n}", False),
        ("", lambda n: n, False),
        ("Age", lambda n: 50 + n // 2, False),
        ("x", lambda n: 0.37 * n, False),
        ("x", lambda n: f"2024-01-{10 + n // 2}", False),
        ("x", lambda n: ("Canon", "Nikon")[n % 2], False),
    ],
)
def test_an_unread_column_of_ids_is_asked_about_whatever_its_header(read, header, value, asks):
    given = [f"{n}.png" for n in N], f"image,label,{header}", [(n, n % 2, value(n)) for n in N]
    if asks:
        with pytest.raises(EyelibError, match="may give the patient"):
            read(*given)
    assert len(read(*given, 'columns: {patient: ""}' * asks)) == 12


def test_similar_ids_need_an_answer(read):
    rows = [(n, n % 2, ["007", "7", "8OD", "8OS"][n] if n < 4 else 10 * n) for n in N]
    given = [f"{n}.png" for n in N], "image,label,patient", rows
    with pytest.raises(EyelibError, match="(?s)similar_ids.*007, 7.*8OD, 8OS"):
        read(*given)
    assert read(*given, "similar_ids: same person").table["patient"].nunique() == 10
    assert read(*given, "similar_ids: different people").table["patient"].nunique() == 12


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#NAME?", "#DIV/0!", "#WERT!", "Err:502"])
@pytest.mark.parametrize("column", [1, 2])
def test_a_spreadsheets_error_is_no_class_and_no_patient(read, error, column):
    rows = [[n, n % 2, f"#{n}"] for n in N]
    rows[4][column] = error
    with pytest.raises(EyelibError, match="spreadsheet's error") as caught:
        read([f"{n}.png" for n in N], "image,label,patient", rows)
    assert [problem.where for problem in caught.value.problems if error in problem.kind] == [
        "row 6"
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_an_encoding_can_be_stated(read, encoding):
    rows = [(n, ["sain", "œdème"][n % 2]) for n in N]
    given = [f"{n}.png" for n in N], "image,label", rows, f"encoding: {encoding}"
    assert read(*given, encoding=encoding).classes == ["sain", "œdème"]


@pytest.mark.parametrize(
    "name", ["labels.yml.txt", "labels.csv.yml", "label.yaml", "labels.txt", "description.yml"]
)
def test_a_nearly_named_description_is_noticed(read, tmp_path, name):
    read([f"{n}.png" for n in N], "image,label", [(n, n % 3) for n in N], "leave_out: [2]")
    (tmp_path / "labels.yml").rename(tmp_path / name)
    with pytest.raises(EyelibError, match=f"{name}, for labels.yml"):
        load_dataset(tmp_path / "labels.csv")
    (tmp_path / name).rename(tmp_path / "another.yml")
    (tmp_path / "another.csv").touch()
    assert len(load_dataset(tmp_path / "labels.csv")) == 12


def test_thousands_of_problems_are_summed_up(tmp_path, capsys):
    (tmp_path / "t.csv").write_text(
        "image,label\n" + "".join(f"x{n},{n % 2}\n" for n in range(3000))
    )
    assert main(["audit", str(tmp_path / "t.csv")]) == 1
    said = capsys.readouterr().err
    assert "(3,000 in all)" in said
    assert len(said.splitlines()) < 25
    main(["audit", str(tmp_path / "t.csv"), "--all"])
    assert "row 3001: x2999" in capsys.readouterr().err


def test_other_sheets_are_named(draw, tmp_path):
    draw(*(f"{n}.png" for n in N))
    book = openpyxl.Workbook()
    for row in [("image", "label"), *((n, n % 2) for n in N)]:
        book.active.append(row)
    book.create_sheet("Valley").append(["File", "Diagnosis"])
    book.create_sheet("Empty")
    book.save(tmp_path / "book.xlsx")
    assert [note.detail for note in load_dataset(tmp_path / "book.xlsx").notes] == ["Valley"]


def test_images_are_known_by_content_and_other_files_are_counted(draw, tmp_path, capsys):
    root = draw(*(f"{'ab'[n % 2]}/s{n}.jpg" for n in range(40)), root=tmp_path / "scans")
    for n, ending in enumerate([".jpe", ".001", "", ".img"]):
        (path := root / f"{'ab'[n % 2]}/s{n}.jpg").rename(path.with_suffix(ending))
    for name in ("a/Zebedee.pdf", "b/Zebedee.zip", "a/.DS_Store", "a/._s4.jpg"):
        (root / name).write_text("no image")
    manifest = start({"dataset": root, "size": "smoke"})[0]
    assert (len(manifest), [note.detail for note in manifest.notes]) == (
        40,
        ["a/Zebedee.pdf", "b/Zebedee.zip"],
    )
    banner = capsys.readouterr().out
    assert "passed over. (2 in all)" in banner
    assert "Zebedee" not in banner
