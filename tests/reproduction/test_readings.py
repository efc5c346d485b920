"""Chapters 7, 11 and 15 say in words what `results/` shows. Reword them if one of these fails."""

from pathlib import Path

from eyelib.book.evidence import rival_costs
from eyelib.reproduction import claims
from eyelib.reproduction.stated import TEST_SCORES
from eyelib.reproduction.studies import STUDIES
from eyelib.reproduction.tables import contrast, contrast_rows, finished, usual_tests
from eyelib.resampling import observed

RESULTS = Path(__file__).parents[2] / "results"


def signs_beyond_noise(gains):
    return (gains.query("low > 0 or high < 0")["mean"] > 0).map({True: "+", False: "-"}).to_dict()


def beyond_noise(study, measure):
    return list(signs_beyond_noise(contrast_rows(RESULTS, study, measure)))


def test_only_how_much_of_paper_1_adapts_has_a_clear_effect():
    gains = contrast_rows(RESULTS, "parts", "macro_f1")
    assert signs_beyond_noise(gains) == {
        "LoRA": "+",
        "the whole method over heads only": "+",
        "LoRA over full fine-tuning": "-",
    }
    assert (gains["mean"][["the second scale", "weighted sampling", "distillation"]] > 0).all()
    assert gains["mean"].idxmax() == "the whole method over heads only"


def test_federating_beats_a_lone_site_and_freezing_a_doesnt_help():
    gains = contrast_rows(RESULTS, "sites", "macro_f1")
    assert signs_beyond_noise(gains) == {
        "iid: federated over alone": "+",
        "skewed: federated over alone": "+",
        "skewed: pooled over federated": "+",
        "skewed: frozen A over averaged A": "-",
    }
    assert gains["mean"].idxmax() == "skewed: federated over alone"
    assert gains["mean"]["iid: frozen A over averaged A"] < 0


def test_paper_1s_model_beats_no_baseline_and_two_larger_ones_beat_it():
    gains = contrast_rows(RESULTS, "baselines", "macro_f1")
    assert signs_beyond_noise(gains) == {"over dinov2": "-", "over swin": "-"}
    assert gains["high"]["over swin"] < -0.03 < -0.01 < gains["high"]["over dinov2"]
    assert gains["mean"]["over resnet"] < 0 < gains["mean"]["over vit"]
    assert abs(gains["mean"]["without its teacher, over vit"]) < 0.01
    costs = rival_costs(RESULTS).astype(float)
    assert list(costs.index) == ["proposed", "untaught", "vit", "resnet", "dinov2", "swin"]
    assert costs.loc["resnet", "million weights"] == 11.2  # ResNet-18's 11.7, less ImageNet's head
    assert (costs.loc["resnet":] > costs.loc["proposed"]).iloc[:, :2].all(axis=None)
    assert costs["million that train"].idxmin() == "vit"


def test_a_larger_trunk_doesnt_close_the_gap_to_the_paper():
    for measure in STUDIES["trunk"].measures:
        gains = contrast_rows(RESULTS, "trunk", measure)
        assert not signs_beyond_noise(gains)
        assert gains["mean"].between(0, 0.01).tolist() == [True, True]
        tiny = observed(finished(RESULTS, "octdl/federated")[0], measure)
        assert 0.2 < gains["high"].max() / (TEST_SCORES["OCTDL"]["f1"]["proposed"] - tiny) < 0.3
    sizes = rival_costs(RESULTS, "trunk")["million weights"].astype(float)
    assert sizes["vit_base"] > sizes["vit_small"] > 3 * sizes["octdl/federated"]


def test_a_split_by_image_doesnt_close_the_gap_to_the_paper():
    gain = contrast(RESULTS, "split", "by image over by group", "macro_f1")
    assert gain["low"] < 0 < gain["mean"]
    by_group = observed(finished(RESULTS, "parts/whole")[0], "macro_f1")
    assert by_group + gain["high"] < TEST_SCORES["OCTDL"]["f1"]["proposed"] - 0.1


def test_the_seed_moves_grading_about_as_far_as_paper_2s_steps():
    for measure in ("kappa", "accuracy"):
        gains = contrast_rows(RESULTS, "deepdrid", measure)
        steps = gains["mean"][list(claims.RUNGS.values())]
        seed = gains["mean"]["nothing: one seed over another"]
        assert steps.abs().max() < 1.5 * abs(seed)
        assert (steps[["M2 over M1", "M3 over M2"]] > 0).all()
        assert not signs_beyond_noise(gains)
    twins = (finished(RESULTS, f"deepdrid/{name}")[0] for name in ("m3", "other_seed"))
    assert usual_tests(*twins, "kappa")["t-interval, low"] > 0


def test_the_second_view_finds_more_lesions_and_outlines_them_no_better():
    steps = set(claims.RUNGS.values())
    assert steps & set(beyond_noise("lesions", "iou_all")) == {"M2 over M1"}
    assert beyond_noise("lesions", "iou_matched") == beyond_noise("lesions", "ap50") == []


def test_two_crops_give_better_boxes_and_no_better_grades():
    for measure in ("iou_all", "ap50"):
        assert (contrast_rows(RESULTS, "crops", measure)["low"] > 0).all()
    assert (contrast_rows(RESULTS, "crops", "kappa")["mean"] < 0).all()


def test_joint_training_leans_towards_better_grades_and_gives_slightly_worse_boxes():
    for measure in STUDIES["joint_grades"].measures:
        (gain,) = contrast_rows(RESULTS, "joint_grades", measure).itertuples()
        assert gain.low < 0 < gain.mean
    for measure in STUDIES["joint_boxes"].measures:
        (gain,) = contrast_rows(RESULTS, "joint_boxes", measure).itertuples()
        assert -0.005 < gain.high < 0


def test_paper_2s_other_gains_in_iou_are_less_than_stated_and_those_in_grading_are_open():
    table = claims.claim_table(claims.mvcavit_gains(RESULTS)).set_index("Claim")
    assert table.loc["A second view (M2) raises IoU", "Verdict"] == "supported"
    others = table.drop("A second view (M2) raises IoU")
    assert others.loc["Joint training raises IoU", "Verdict"] == "not supported"
    assert set(others["Verdict"].drop("Joint training raises IoU")) == {"inconclusive"}
    ruled_out = others["Ours"].str.contains("less than stated|the other way")
    assert list(ruled_out) == list(others.index.str.endswith("IoU"))
    assert list(others.index[others["Ours"].str.endswith("way")]) == ["Joint training raises IoU"]
