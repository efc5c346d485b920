"""Each paper's claims, and the recorded evidence that bears on each."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from eyelib.models.baselines import BASELINES
from eyelib.recorded import recorded_folds
from eyelib.reproduction.stated import (
    GRADING,
    JOINT_GAINS,
    LADDER,
    NAMES,
    OCTDL_IMAGES,
    TEST_AUC,
    TEST_SCORES,
)
from eyelib.reproduction.verdicts import (
    INCONCLUSIVE,
    NOT_CHECKABLE,
    NOT_RUN,
    NOT_SUPPORTED,
    SUPPORTED,
    Finding,
    judge_cost,
    judge_f1,
    judge_gain,
    judge_score,
)

Claim = tuple[str, str, Finding, str]  # what, the paper's figure, our finding, how ours differs
ON_DEEPDRID, ON_IDRID = "DeepDRiD at 384 px", "IDRiD at 384 px"
RUNGS = {
    "A second view (M2)": "M2 over M1",
    "Cross-attention (M3)": "M3 over M2",
    "PSO (M4, against M3 on the same eyes)": "M4 over M3 on the same eyes",
}


def claim_table(claims: Iterator[Claim]) -> pd.DataFrame:
    """A row for each claim."""
    rows = [(what, theirs, found.ours, how, found.verdict) for what, theirs, found, how in claims]
    return pd.DataFrame(rows, columns=["Claim", "The paper", "Ours", "How ours differs", "Verdict"])


def deit_scores(results: Path) -> Iterator[Claim]:
    """Paper 1's headline figures."""
    for data, run, by_image in [
        ("OCTDL", "octdl/federated", "split/by_image"),
        ("Eye Disease", "eye_disease/federated", "eye_disease/by_image"),
    ]:
        f1, auc = TEST_SCORES[data]["f1"]["proposed"], TEST_AUC[data]
        how = "ViT-Tiny at 224 px, split by group"
        yield f"{data} test F1", f"{f1}", judge_score(results, run, "weighted_f1", f1), how
        yield f"{data} test AUC", f"{auc}", judge_score(results, run, "auc", auc), how
        found = judge_score(results, by_image, "weighted_f1", f1)
        how = f"ViT-Tiny at {128 if data == 'OCTDL' else 224} px"
        yield f"{data} test F1, split by image", f"{f1}", found, how


def deit_statements() -> Iterator[Claim]:
    """What arithmetic, a data sheet or paper 1's own algorithm can check."""
    for data, printed in TEST_SCORES.items():
        f1 = printed["f1"]["proposed"]
        fits = {name: judge_f1(**row) for name, row in printed.to_dict("index").items()}
        how = "Arithmetic, if all three are averaged alike"
        yield f"Its F1 on {data} fits its precision and recall", f"{f1}", fits.pop("proposed"), how
        misfits = sum(found.verdict == NOT_SUPPORTED for found in fits.values())
        found = Finding(f"{misfits} of {len(fits)} don't", NOT_SUPPORTED if misfits else SUPPORTED)
        yield f"Each baseline's F1 on {data} does too", "", found, how
    share = sum(sorted(OCTDL_IMAGES)[-5:]) / sum(OCTDL_IMAGES)
    guess = Finding(f"a guess gets {share:.2f}", INCONCLUSIVE)
    how = "The guess always names the five commonest of OCTDL's seven classes"
    yield "Top-5 accuracy shows robustness", "1.00", guess, how
    listed = Finding("500 are published", NOT_SUPPORTED)
    yield "Eye Disease has this many images of myopia", "507", listed, "By the data set's listing"
    how = "Algorithm 1 has no encryption and no noise, so it gives no guarantee"
    yield "Federated averaging makes it secure", "no test", Finding("", NOT_SUPPORTED), how


def deit_gains(results: Path) -> Iterator[Claim]:
    """The claims that each part of paper 1 helps. It has no ablation, so it states no sizes."""
    for part in ("the second scale", "weighted sampling", "distillation", "LoRA"):
        found = judge_gain(results, "parts", part, "macro_f1")
        yield f"A gain from {part}", "no figure", found, "Macro-F1 on OCTDL at 128 px"


def deit_leads(results: Path, data: str = "OCTDL") -> Iterator[Claim]:
    """Paper 1's lead in F1 over each baseline, on OCTDL or on Eye Disease."""
    study, f1 = "baselines" if data == "OCTDL" else "eye_baselines", TEST_SCORES[data]["f1"]
    for name, title in NAMES.items():
        lead = f1["proposed"] - f1[name]
        found, how = Finding("", NOT_CHECKABLE), "It is never defined"
        if name != "deit_x":
            found = judge_gain(results, study, f"over {name}", "macro_f1", lead)
            how = "Macro-F1, pooled, at 128 px"
            if side := BASELINES[name].side:
                how += f", which it enlarges to {side}"
            how += _sizes(results / study, name)
        yield f"Beats {title} on {data}", f"{lead:+.3f}", found, how


def _sizes(study: Path, rival: str) -> str:
    """A rival may be the larger model, which a reader must know to weigh the verdict."""
    ours, theirs = (recorded_folds(study / name).get(0) for name in ("proposed", rival))
    if not (ours and theirs):
        return ""
    sizes = (run.record["parameters"]["total"] / 1e6 for run in (ours, theirs))
    return "; {:.1f} million weights against its {:.1f}".format(*sizes)


def mvcavit_scores(results: Path) -> Iterator[Claim]:
    """Paper 2's headline figures."""
    for name, stated in GRADING.items():
        measure = name if name == "accuracy" else f"weighted_{name}"
        found, how = judge_score(results, "drtid/m4", measure, stated), "Guessed networks"
        if found.verdict == NOT_RUN:
            found, how = judge_score(results, "deepdrid/m4", measure, None), ON_DEEPDRID
        yield name.capitalize(), f"{stated}", found, how
    found = judge_score(results, "lesions/m4", "iou_matched", None)
    how = f"Its boxes aren't public. Ours is iou_matched, on {ON_IDRID}."
    yield "IoU", f"{LADDER['IoU'][-1]}", found, how
    yield "IoU in every class", "over 0.85", Finding("", NOT_CHECKABLE), "No public boxes"


def mvcavit_statements(results: Path) -> Iterator[Claim]:
    """What paper 2 says of its data and its costs."""
    listed = Finding("3,100 images, with no boxes", NOT_SUPPORTED)
    yield "DRTiD's contents", "3,100 pairs, with boxes", listed, "By its publisher's description"
    found = judge_cost(results, ["million parameters", "GFLOPs for an eye"], INCONCLUSIVE)
    how = "The networks aren't named. We chose ours to fit the first figure."
    yield "Size", "34.2 million parameters; 22.6 GFLOPs", found, how
    found = judge_cost(results, ["MB to predict", "ms to predict"], NOT_CHECKABLE)
    how = "Not its RTX 2060: chapter 11 names our device. We count only tensors."
    yield "Memory and speed", "3,400 MB; 115 ms", found, how
    found = Finding("", NOT_CHECKABLE)
    yield "Training time scales well with size", "a chart", found, "It doesn't say what was timed"


def mvcavit_gains(results: Path) -> Iterator[Claim]:
    """Each step from M1 to M4, and training both tasks together."""
    for step, (rung, name) in enumerate(RUNGS.items()):
        gain = LADDER["accuracy"][step + 1] - LADDER["accuracy"][step]
        found, how = judge_gain(results, "drtid", name, "accuracy", gain), "Guessed networks"
        if found.verdict == NOT_RUN:
            found, how = judge_gain(results, "deepdrid", name, "accuracy", gain), ON_DEEPDRID
        yield f"{rung} raises accuracy", f"{gain:+.3f}", found, how
        gain = LADDER["IoU"][step + 1] - LADDER["IoU"][step]
        found = judge_gain(results, "lesions", name, "iou_all", gain)
        yield f"{rung} raises IoU", f"{gain:+.3f}", found, ON_IDRID
    for task, measure, title in [("grades", "macro_f1", "F1"), ("boxes", "iou_all", "IoU")]:
        gain = JOINT_GAINS[title]
        found = judge_gain(results, f"joint_{task}", f"joint over {task} alone", measure, gain)
        yield f"Joint training raises {title}", f"{gain:+.3f}", found, "IDRiD at 128 px"
