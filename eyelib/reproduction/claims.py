"""Each paper's claims, with its own figures, and the recorded evidence that bears on each."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from eyelib.reproduction.studies import PARTS
from eyelib.reproduction.verdicts import (
    INCONCLUSIVE,
    NOT_CHECKABLE,
    NOT_SUPPORTED,
    Finding,
    judge_cost,
    judge_f1,
    judge_gain,
    judge_score,
)

Claim = tuple[str, str, Finding, str]  # what, the paper's figure, our finding, how ours differs

# Borno et al. (2025), Tables 2 and 3: test scores.
PROPOSED = {
    "OCTDL": {"precision": 0.9912, "recall": 0.9903, "f1": 0.9918, "auc": 0.9924},
    "Eye Disease": {"precision": 0.9819, "recall": 0.9322, "f1": 0.9799, "auc": 0.9854},
}
BASELINE_F1 = {  # on OCTDL, then on Eye Disease
    "vit": ("ViT", 0.8498, 0.8012),
    "dinov2": ("DINOv2", 0.8198, 0.7946),
    "deit": ("DeiT", 0.9121, 0.8096),
    "vit_mae": ("ViT-MAE", 0.6434, 0.5299),
    "regnet": ("RegNet", 0.5973, 0.5120),
    "convnext_v2": ("ConvNeXt V2", 0.6606, 0.5152),
    "swin": ("Swin", 0.8927, 0.8487),
    "efficientformer": ("EfficientFormer", 0.8574, 0.8437),
    "cvt": ("CvT", 0.6179, 0.4105),
    "segformer": ("SegFormer", 0.6553, 0.5254),
}
# Vijayalakshmi et al. (2025), Table 1: accuracy and IoU of M1 to M4.
LADDER = [(0.934, 0.821), (0.957, 0.845), (0.972, 0.864), (0.989, 0.887)]
RUNGS = ["A second view (M2)", "Cross-attention (M3)", "PSO (M4)"]


def claim_table(claims: Iterator[Claim]) -> pd.DataFrame:
    """A row for each claim."""
    rows = [(what, theirs, found.ours, how, found.verdict) for what, theirs, found, how in claims]
    return pd.DataFrame(rows, columns=["Claim", "The paper", "Ours", "How ours differs", "Verdict"])


def deit_scores(results: Path) -> Iterator[Claim]:
    """Paper 1's headline figures, and the statements that arithmetic or a data sheet can check."""
    for data, run in {"OCTDL": "octdl/federated", "Eye Disease": "eye_disease/federated"}.items():
        stated = PROPOSED[data]
        for title, key, measure in [("F1", "f1", "weighted_f1"), ("AUC", "auc", "auc")]:
            found = judge_score(results, run, measure, stated[key])
            how = "A tiny trunk and a split by group." + " Weighted F1." * (key == "f1")
            yield f"{data} test {title}", f"{stated[key]}", found, how
        found = judge_f1(stated["precision"], stated["recall"], stated["f1"])
        printed = "F1 {f1}, precision {precision}, recall {recall}".format(**stated)
        how = "Arithmetic on the paper's own row. Different averages could explain it."
        yield f"{data} F1 fits its precision and recall", printed, found, how
    guess = Finding(f"a guess gets {5 / 7:.2f}", INCONCLUSIVE)
    yield "Top-5 accuracy shows robustness", "1.00", guess, "Five answers, of seven classes"
    listed = Finding("500 are published", NOT_SUPPORTED)
    yield "Myopia's images in Eye Disease", "507", listed, "By the data set's listing"
    yield (
        "Federated averaging makes it secure",
        "no test",
        Finding("", NOT_SUPPORTED),
        "Algorithm 1 has no encryption and no noise, so it gives no guarantee",
    )


def deit_gains(results: Path) -> Iterator[Claim]:
    """That each part helps. The paper has no ablation, so it states no sizes."""
    for part in PARTS:
        found = judge_gain(results, "parts", part, "macro_f1")
        yield f"A gain from {part}", "no figure", found, "Macro-F1 on OCTDL at 128 px"


def deit_leads(results: Path, data: str = "OCTDL") -> Iterator[Claim]:
    """Its lead in F1 over each baseline, on OCTDL or on Eye Disease."""
    study, column = {"OCTDL": ("baselines", 0), "Eye Disease": ("eye_baselines", 1)}[data]
    for name, (title, *scores) in BASELINE_F1.items():
        lead = PROPOSED[data]["f1"] - scores[column]
        found = judge_gain(results, study, f"over {name}", "macro_f1", lead)
        yield f"Beats {title} on {data}", f"{lead:+.3f}", found, "Macro-F1, pooled, small models"
    yield f"Beats DeiT-x on {data}", "", Finding("", NOT_CHECKABLE), "DeiT-x is never defined"


def mvcavit_scores(results: Path) -> Iterator[Claim]:
    """Paper 2's headline figures and costs."""
    for measure, stated in [
        ("accuracy", 0.989),
        ("weighted_precision", 0.988),
        ("weighted_recall", 0.987),
        ("weighted_f1", 0.988),
    ]:
        what = measure.removeprefix("weighted_").capitalize()
        if (found := judge_score(results, "drtid/m4", measure, stated)).ours:
            yield what, f"{stated}", found, "A guess at the networks, and a split by group"
        else:
            found = judge_score(results, "deepdrid/m3", measure, None)
            yield what, f"{stated}", found, "M3 on DeepDRiD. DRTiD is given out on application."
    found = judge_score(results, "idrid/m3", "iou_matched", None)
    how = "Matched boxes of M3 on IDRiD. The paper's boxes aren't public."
    yield "IoU", "0.887", found, how
    yield "IoU in every class", "over 0.85", Finding("", NOT_CHECKABLE), "Likewise"
    listed = Finding("3,100 images, with no boxes", NOT_SUPPORTED)
    yield "DRTiD's contents", "3,100 pairs, with boxes", listed, "By its publisher's description"
    found = judge_cost(results, ["million parameters", "GFLOPs for an eye"], INCONCLUSIVE)
    how = "The networks aren't named. We chose ours to fit the first figure."
    yield "Size", "34.2 million parameters; 22.6 GFLOPs", found, how
    found = judge_cost(results, ["MB to predict", "ms to predict"], NOT_CHECKABLE)
    yield "Memory and speed", "3,400 MB; 115 ms", found, "No RTX 2060. We count only tensors."
    found = judge_cost(results, ["ms to learn"], NOT_CHECKABLE)
    yield "Training time scales well with size", "a chart", found, "It doesn't say what was timed"


def mvcavit_gains(results: Path) -> Iterator[Claim]:
    """Each step from M1 to M4, and training both tasks together."""
    for step, rung in enumerate(RUNGS):
        name = f"M{step + 2} over M{step + 1}"
        for column, (study, measure, title, how) in enumerate(
            [
                ("deepdrid", "accuracy", "accuracy", "DeepDRiD"),
                ("lesions", "iou_all", "IoU", "All true boxes of IDRiD, at 256 px"),
            ]
        ):
            gain = LADDER[step + 1][column] - LADDER[step][column]
            found = judge_gain(results, study, name, measure, gain)
            yield f"{rung} raises {title}", f"{gain:+.3f}", found, how
    for study, name, measure, title, gain in [
        ("joint_grades", "joint over grades alone", "macro_f1", "F1", 0.016),
        ("joint_boxes", "joint over boxes alone", "iou_all", "IoU", 0.023),
    ]:
        found = judge_gain(results, study, name, measure, gain)
        yield f"Joint training raises {title}", f"{gain:+.3f}", found, "IDRiD, at 256 px"
