"""The trained models that come with eyelib."""

import numpy as np
import pytest
from PIL import Image

from eyelib import load_dataset, load_run, predict
from eyelib.cli import main
from eyelib.errors import EyelibError
from eyelib.models import pretrained
from eyelib.reproduction.demos import CARD, model_card
from eyelib.storage import DEMO_FOLDER, DEMOS


@pytest.fixture(scope="module")
def photographs(own_folders):
    try:
        pretrained.weights_file(load_run("deepdrid-demo").record["settings"]["trunk"])
    except EyelibError:
        pytest.skip("The pretrained weights can't be had")
    eyes = load_dataset("phantom", True, "deepdrid")
    return [str(eyes.root / name) for name in eyes.table.loc[0, eyes.views]]


def test_they_are_small_and_their_cards_give_their_own_scores():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.rglob("*")) < 10e6
    for name in DEMOS:
        run = load_run(name)
        assert (run.folder / CARD).read_text(encoding="utf-8") == model_card(run)


def test_a_scan_gets_a_printed_answer_and_a_map_with_no_download(
    phantom, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(pretrained.hub, "try_to_load_from_cache", None)
    scan = phantom.paths[phantom.table["label"].eq("NO").idxmax()]
    assert main(["predict", "octdl-demo", str(scan), "--maps", str(tmp_path / "heat")]) == 0
    answer = predict("octdl-demo", scan).table["predicted"][0]
    assert f"{scan}: {answer}\n" in capsys.readouterr().out
    width, height = Image.open(scan).size
    assert Image.open(tmp_path / "heat/000001.png").size == (width, 2 * height)


def test_two_photographs_need_no_table_and_no_order(photographs):
    one, other = (
        predict("deepdrid-demo", files).table for files in (photographs, photographs[::-1])
    )
    assert len(one) == 1
    assert one["predicted"].notna().all()
    np.testing.assert_allclose(one.filter(regex="^p_"), other.filter(regex="^p_"), atol=1e-4)
    with pytest.raises(EyelibError, match="Name one eye's two files"):
        predict("deepdrid-demo", photographs[0])


def test_an_image_unlike_the_training_data_gets_a_warning(phantom, photographs, draw):
    noise = draw("noise.png") / "noise.png"
    for demo, files in [
        ("octdl-demo", [noise, photographs[0]]),
        ("deepdrid-demo", phantom.paths[:2]),
    ]:
        table = predict(demo, files).table
        assert table["warning"].str.contains("unlike this model's training images").all()
        assert table["predicted"].isna().all()
