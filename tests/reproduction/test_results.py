"""What `results/` holds, and what the manual says of it."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk

from eyelib.recorded import recorded_folds, recorded_outcomes, recorded_seeds
from eyelib.reproduction.claims import RUNGS
from eyelib.reproduction.listing import VARIANTS
from eyelib.reproduction.studies import STUDIES
from eyelib.reproduction.tables import contrast, finished
from eyelib.reproduction.verdicts import judge_f1, on_a_gain, on_a_score
from eyelib.resampling import BOX_MEASURES, Outcomes, interval, observed
from eyelib.runs import load_run

RESULTS = Path(__file__).parents[2] / "results"
RECORDED = sorted(at.parent.relative_to(RESULTS).as_posix() for at in RESULTS.glob("*/*/run.json"))


def by_sklearn(table, graded):
    truth, said, chances = table["label"], table["predicted"], table.filter(regex="^p_")
    classes = [name.removeprefix("p_") for name in chances]
    of_truth = chances.to_numpy()[range(len(table)), [classes.index(name) for name in truth]]
    scores = {
        "images": len(table),
        "accuracy": sk.accuracy_score(truth, said),
        "auc": np.mean([sk.roc_auc_score(truth == c, table[f"p_{c}"]) for c in set(truth)]),
        "loss": -np.log(of_truth.clip(1e-12)).mean(),
        "entropy": -(chances * np.log2(chances.clip(1e-300))).sum(axis=1).mean(),
        "top5_accuracy": ((chances.to_numpy() > of_truth[:, None]).sum(axis=1) < 5).mean(),
    }
    for average in ("macro", "weighted"):
        three = sk.precision_recall_fscore_support(truth, said, average=average, zero_division=0)
        scores |= {f"{average}_{k}": three[n] for n, k in enumerate(["precision", "recall", "f1"])}
    for ask, lowest in {"disease": 1, "referable": 2}.items() if graded else []:
        ill, chance = truth.astype(int) >= lowest, chances.iloc[:, lowest:].sum(axis=1)
        scores[f"{ask}_auc"] = sk.roc_auc_score(ill, chance)
        scores[f"{ask}_sensitivity"] = sk.recall_score(ill, chance >= 0.5)
        scores[f"{ask}_specificity"] = sk.recall_score(~ill, chance < 0.5)
        scores["kappa"] = sk.cohen_kappa_score(truth, said, weights="quadratic")
    if graded:
        recalls = sk.recall_score(truth, said, labels=classes, average=None, zero_division=np.nan)
        scores |= {f"grade_{grade}_recall": recall for grade, recall in enumerate(recalls)}
        false, true, _ = sk.roc_curve(ill, chance, drop_intermediate=False)
        scores["screening_sensitivity"] = true[false <= 0.15 + 1e-9].max()
    return scores


@pytest.mark.parametrize("name", RECORDED)
def test_each_recorded_test_score_follows_from_the_predictions(name):
    boxes, seeds = recorded_outcomes(RESULTS / name).boxes, recorded_seeds(RESULTS / name)
    for run in [load_run(RESULTS / name), *(run for own in seeds.values() for run in own.values())]:
        table, recorded = run.predictions, run.record["metrics"]["test"]
        scores = by_sklearn(table, run.record["input"]["graded"])
        if boxes is not None:
            own = Outcomes(table, boxes[boxes["id"].isin(table["id"])])
            scores |= {measure: observed(own, measure) for measure in BOX_MEASURES}
        assert set(recorded) - set(scores) <= {"true_boxes", "blind_ap50", *BOX_MEASURES}
        for measure in set(recorded) & set(scores):
            stored = np.nan if recorded[measure] is None else recorded[measure]
            assert stored == pytest.approx(scores[measure], abs=5e-4, nan_ok=True), measure
        assert not table.filter(["id", "seed"]).duplicated().any()
        if run.record["settings"]["split_by"] == "group":
            assert (table.groupby("group")["fold"].nunique() == 1).all()


@pytest.mark.parametrize("name", RECORDED)
def test_each_recorded_run_has_its_studys_settings(name):
    study, variant = STUDIES[name.split("/")[0]], name.split("/")[1]
    settings = study.settings(variant)
    if settings.recipe == "improved":
        kind = {"octdl": "oct", "deepdrid": "fundus", "idrid": "boxes"}[study.dataset]
        settings = settings.for_kind(kind, kind != "oct", 1 if kind == "boxes" else 2)
    assert list(recorded_seeds(RESULTS / name)) == list(VARIANTS[name].seeds)
    free = {
        "fold",
        "device",
        "precision",
        *(["learning_rate"] if VARIANTS[name].searches_rate else []),
    }
    wanted = settings.but(learning_rate=settings.peak_rate).model_dump(mode="json", exclude=free)
    for fold, run in recorded_folds(RESULTS / name).items():
        assert fold in VARIANTS[name].folds
        assert wanted.items() <= run.record["settings"].items()


@pytest.fixture
def readme(repository):
    return (repository / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "measures"),
    {
        "octdl/federated": ["accuracy", "macro_f1"],
        "deepdrid/m3": ["accuracy", "kappa"],
        "lesions/m3": ["accuracy", "ap50"],
        "octdl/improved": ["accuracy", "macro_f1"],
        "deepdrid/improved": ["accuracy", "kappa"],
        "lesions/improved": ["accuracy", "ap50"],
        "parts/whole": ["macro_f1"],
        "parts/heads_only": ["macro_f1"],
        "privacy/epsilon_8": ["macro_f1"],
    }.items(),
)
def test_the_readme_repeats_the_five_fold_scores(readme, name, measures):
    for measure in measures:
        found = interval(finished(RESULTS, name), measure)
        assert "{mean:.3f} ({low:.3f} to {high:.3f})".format(**found) in readme


def test_the_readme_repeats_the_validation_scores(readme):
    scans, eyes = (
        load_run(RESULTS / name).record["metrics"]["validation"]
        for name in ("octdl/improved", "deepdrid/improved")
    )
    assert "accuracy {accuracy:.3f} and macro-F1 {macro_f1:.3f} against".format(**scans) in readme
    assert "kappa {kappa:.3f} against".format(**eyes) in readme


@pytest.mark.parametrize(
    ("row", "study", "name"),
    [
        ("LoRA", "parts", "LoRA"),
        ("The second scale", "parts", "the second scale"),
        ("Weighted sampling", "parts", "weighted sampling"),
        ("Distillation", "parts", "distillation"),
        ("LoRA, over fine-tuning every weight", "parts", "LoRA over full fine-tuning"),
        ("A split by image, over one by patient", "split", "by image over by group"),
        ("Five like sites federated, over each alone", "sites", "iid: federated over alone"),
        ("Pooling their images, over federating", "sites", "iid: pooled over federated"),
        ("The model, pooled, over a plain ViT with LoRA", "baselines", "over vit"),
        ("The model, pooled, over ResNet-18", "baselines", "over resnet"),
        ("The model, pooled, over a larger, fine-tuned DINOv2", "baselines", "over dinov2"),
        ("The model, pooled, over a larger, fine-tuned Swin", "baselines", "over swin"),
    ],
)
def test_the_readme_repeats_paper_1s_gains(readme, row, study, name):
    gain = contrast(RESULTS, study, name, "macro_f1")
    assert "| {} | {mean:+.3f} ({low:+.3f} to {high:+.3f}) |".format(row, **gain) in readme


@pytest.mark.parametrize(("step", "name"), RUNGS.items())
def test_the_readme_repeats_the_gains_from_m1_to_m4(readme, step, name):
    asked = {"deepdrid": "accuracy", "lesions": "iou_all"}
    found = [contrast(RESULTS, study, name, measure) for study, measure in asked.items()]
    row = " | ".join("{mean:+.3f} ({low:+.3f} to {high:+.3f})".format(**one) for one in found)
    assert f"| {step} | {row} |" in readme


def test_the_results_stay_small():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*")) < 20e6


def test_the_rule():
    assert [on_a_score(low, 0.99) for low in (0.981, 0.979)] == ["supported", "inconclusive"]
    gains = [(0.001, 0.01), (-0.01, 0.05), (-0.02, -0.01)]
    verdicts = ["supported", "inconclusive", "not supported"]
    assert [on_a_gain(*gain) for gain in gains] == verdicts
    assert [judge_f1(0.9, 0.7, f1).verdict for f1 in (0.79, 0.81)] == ["supported", "not supported"]


def test_every_equation_leads_to_code_and_a_test_that_exist(repository):
    page = (repository / "book/manual/equations.md").read_text(encoding="utf-8")
    for section, last in zip(page.split("\n## ")[1:], (20, 16), strict=True):
        numbers = []
        for row in [line for line in section.splitlines() if "`" in line]:
            ranges = re.findall(r"(\d+)(?:-(\d+))?", row.split("|")[1].replace("Algorithm 1", ""))
            numbers += [n for a, b in ranges for n in range(int(a), int(b or a) + 1)]
            places = re.findall(r"`([\w/]+\.py)`: `(\w+)`", row)
            for folder, (file, name) in zip(("eyelib", "tests"), places, strict=True):
                source = (repository / folder / file).read_text(encoding="utf-8")
                assert re.search(rf"(def|class) {name}\b", source), row
        assert sorted(numbers) == list(range(1, last + 1))


def test_the_manual_names_every_study(repository):
    page = (repository / "book/manual/studies.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in page for name in STUDIES)
