import shutil

import numpy as np
import pytest

from eyelib.cli import main
from eyelib.data.catalogue import load_dataset
from eyelib.data.public.idrid import TABLE_OF_FOLDER
from eyelib.errors import EyelibError

SAVED_AS = {
    "with a byte-order mark": lambda text: "\ufeff" + text,
    "with semicolons": lambda text: text.replace(",", ";"),
    "with Windows line ends and empty rows": lambda text: (text + ",,,,\n\n").replace("\n", "\r\n"),
    "with a lower-case header": lambda text: text[:20].lower() + text[20:],
}


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EYELIB_DATA", str(tmp_path))


@pytest.fixture
def deepdrid(tmp_path, draw):
    """Patient n's left eye has the grade n % 5, and the right eye 0."""
    for part, patients in {"training": [1, 2, 3, 56], "validation": [4]}.items():
        folder = tmp_path / f"deepdrid/wrapper/regular_fundus_images/regular-fundus-{part}"
        lines = ["patient_id,image_id,image_path,left_eye_DR_Level,right_eye_DR_Level"]
        for n in patients:
            for photo in ("l1", "l2", "r1", "r2"):
                draw(f"Images/{n}/{n}_{photo}.jpg", root=folder)
                grades = f"{n % 5}.0," if photo[0] == "l" else ",0"
                lines.append(rf"{n},{n}_{photo},\{folder.name}\{n}\{n}_{photo}.jpg,{grades}")
        table = write(folder / f"{folder.name}.csv", lines)
    return table


@pytest.fixture
def idrid(tmp_path, draw):
    """Both parts use the same file names. CODRAS knows three of the first part's."""
    grading = tmp_path / "idrid/B. Disease Grading"
    for folder, table in TABLE_OF_FOLDER.items():
        draw(*(f"IDRiD_00{n}.jpg" for n in range(5)), root=grading / "1. Original Images" / folder)
        rows = [f"IDRiD_00{n},{n},0,," for n in range(5)]
        header = "Image name,Retinopathy grade,Risk of macular edema ,,"
        write(grading / "2. Groundtruths" / table, [header, *rows])
    codras = draw("0900.jpg", root=tmp_path / "codras/images")
    write(codras / "0900.txt", ["1 0.5 0.5 0.2 0.2"])  # from another data set
    for n in range(3):
        source = grading / f"1. Original Images/a. Training Set/IDRiD_00{n}.jpg"
        shutil.copy(source, codras / f"000{9 - n}.jpg")
    write(codras / "0009.txt", ["0 0.8 0.5 0.1 0.1"])
    return write(codras / "0007.txt", ["2 0.5 0.4 0.2 0.1", "0 0.2 0.6 0.1 0.1"])


def test_deepdrid_gives_each_eye_its_own_sides_grade_and_views(deepdrid):
    table = load_dataset("deepdrid").table
    assert table["label"].tolist() == list("10203040")
    assert table["patient"].tolist() == list("11223344")
    assert table["macula"][0] == "regular-fundus-training/Images/1/1_l2.jpg"
    assert table["disc"][0] == "regular-fundus-training/Images/1/1_l1.jpg"


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_resaved_table_reads_the_same(deepdrid, saved):
    clean = load_dataset("deepdrid").fingerprint
    deepdrid.write_bytes(SAVED_AS[saved](deepdrid.read_text(encoding="utf-8")).encode())
    assert load_dataset("deepdrid").fingerprint == clean


def test_a_missing_view_and_a_bad_grade_are_named_together(deepdrid):
    (deepdrid.parent / "Images/4/4_r1.jpg").unlink()
    deepdrid.write_text(deepdrid.read_text().replace("4.0,", "5,"))
    with pytest.raises(EyelibError, match=r"(?s)4_l2.jpg: its grade is '5'.*4_r1.jpg: is missing"):
        load_dataset("deepdrid")


def test_idrid_joins_boxes_by_content_and_tells_unannotated_from_healthy(idrid):
    manifest = load_dataset("idrid")
    assert manifest.table["annotated"].tolist() == [True, False, True] + [False] * 7
    assert manifest.table["disc_x"][[0, 2]].tolist() == [0.8, 0.2]
    (box,) = manifest.boxes.itertuples(index=False)  # the optic discs aren't lesions
    assert box[:2] == ("a. Training Set/IDRiD_002.jpg", 1)
    np.testing.assert_allclose(box[2:], [0.4, 0.35, 0.6, 0.45])


@pytest.mark.parametrize("line", ["1 120 80 30 30", "1 0.5 0.5", "7 0.5 0.5 0.1 0.1"])
def test_a_bad_box_file_is_named(idrid, line):
    write(idrid, [line])
    with pytest.raises(EyelibError, match=r"0007\.txt"):
        load_dataset("idrid")


def test_idrid_without_its_boxes_says_how_to_get_them(idrid, tmp_path):
    shutil.rmtree(tmp_path / "codras")
    with pytest.raises(EyelibError, match="eyelib fetch codras"):
        load_dataset("idrid")


def test_drtid_takes_its_views_from_the_table(tmp_path, draw):
    for name, ids in {"a. DR_grade_Training.csv": "012", "b. DR_grade_Testing.csv": "34"}.items():
        draw(
            *(f"00{n}_{v}.jpg" for n in ids for v in "12"), root=tmp_path / "drtid/Original Images"
        )
        rows = [f"00{n},{n},00{n}_1,00{n}_2,L" for n in ids]
        write(
            tmp_path / "drtid/Ground Truths/DR_grade" / name,
            ["ID,Grade,Macula,Optic disc,LR", *rows],
        )
    table = load_dataset("drtid").table
    assert table.iloc[4].to_dict() == {"macula": "004_1.jpg", "disc": "004_2.jpg", "label": "4"}
    assert len(table) == 5


def test_drtid_is_never_downloaded(capsys):
    assert main(["fetch", "drtid"]) == 1
    assert "Apply for it" in capsys.readouterr().err
    with pytest.raises(EyelibError, match="Apply for it"):
        load_dataset("drtid")
