"""Chapters 11 and 15 say in words what `results/` shows. Reword them if one of these fails."""

from pathlib import Path

from eyelib.reproduction import claims
from eyelib.reproduction.stated import TEST_SCORES
from eyelib.reproduction.studies import STUDIES
from eyelib.reproduction.tables import contrast, contrast_rows, finished
from eyelib.resampling import observed

RESULTS = Path(__file__).parents[2] / "results"


def beyond_noise(study, measure):
    return list(contrast_rows(RESULTS, study, measure).query("low > 0 or high < 0").index)


def test_lora_is_the_one_part_of_paper_1_with_a_clear_gain():
    assert beyond_noise("parts", "macro_f1") == ["LoRA"]
    gains = contrast_rows(RESULTS, "parts", "macro_f1")["mean"]
    assert (gains[["LoRA", "the second scale", "weighted sampling", "distillation"]] > 0).all()


def test_a_split_by_image_doesnt_close_the_gap_to_the_paper():
    gain = contrast(RESULTS, "split", "by image over by group", "macro_f1")
    assert gain["low"] < 0 < gain["mean"]
    by_group = observed(finished(RESULTS, "parts/whole")[0], "macro_f1")
    assert by_group + gain["high"] < TEST_SCORES["OCTDL"]["f1"]["proposed"] - 0.1


def test_the_seed_moves_kappa_further_than_paper_2s_parts():
    gaps = contrast_rows(RESULTS, "deepdrid", "kappa")["mean"].abs()
    parts = [*claims.RUNGS.values(), "M3 over the CNN alone", "M3 over the ViT alone"]
    assert gaps[parts].max() < gaps["nothing: one seed over another"]


def test_the_second_view_finds_more_lesions_and_outlines_them_no_better():
    steps = set(claims.RUNGS.values())
    assert steps & set(beyond_noise("lesions", "iou_all")) == {"M2 over M1"}
    assert "M2 over M1" not in beyond_noise("lesions", "iou_matched")


def test_neither_task_gains_from_the_other():
    for study in ("joint_grades", "joint_boxes"):
        for measure in STUDIES[study].measures:
            (gain,) = contrast_rows(RESULTS, study, measure).itertuples()
            assert gain.low < 0
            assert study == "joint_grades" or gain.mean < 0


def test_paper_2s_other_gains_in_iou_are_less_than_stated_and_those_in_grading_are_open():
    table = claims.claim_table(claims.mvcavit_gains(RESULTS)).set_index("Claim")
    assert table.loc["A second view (M2) raises IoU", "Verdict"] == "supported"
    others = table.drop("A second view (M2) raises IoU")
    assert set(others["Verdict"]) == {"inconclusive"}
    assert list(others["Ours"].str.contains("less than")) == list(others.index.str.endswith("IoU"))
