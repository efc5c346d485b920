"""Make the trained models that ship with eyelib: run folders of a few megabytes."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import safetensors.torch

from eyelib import runs
from eyelib.calibration import calibrate, questions
from eyelib.data.catalogue import load_dataset
from eyelib.data.manifest import Manifest
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.map_study import record_map_scores
from eyelib.experiments.method import method_for
from eyelib.experiments.reopen import method_of, open_run
from eyelib.metrics import labels_and_chances
from eyelib.run_checks import file_checksum, reference_logits
from eyelib.storage import write_bytes
from eyelib.training import trainable_weights

CARD = "README.md"
LIMITS = {
    "octdl": """\
- It knows seven classes, and puts any other disease into one of them: age-related macular
  degeneration (AMD), diabetic macular oedema (DME), epiretinal membrane (ERM), normal (NO), retinal
  artery occlusion (RAO), retinal vein occlusion (RVO) and vitreomacular interface disease (VID).
- It learnt from one data set's scans through the fovea, and no other's have tested it.
- It saw very few patients with RAO, and often confuses RVO with DME.""",
    "deepdrid": """\
- It grades diabetic retinopathy from 0 (none) to 4 (proliferative), and sees no other disease.
- It needs two photographs of one eye: one centred on the macula, and one on the optic disc.
- It learnt from one data set, and no other has tested its grades.
- It often gives proliferative disease a lower grade.""",
}
CREDITS = {
    "octdl": "OCTDL (Kulyabin et al., *Scientific Data* 11:365, 2024), under CC BY 4.0",
    "deepdrid": "DeepDRiD (Liu et al., *Patterns*, 2022), under CC BY-SA 4.0",
}


def pack_demo(source: Path, manifest: Manifest, destination: Path) -> None:
    """Copy the run in `source` with a tuned trunk in float16, and score that copy afresh."""
    trained, record = open_run(source, manifest, "cpu"), runs.load_run(source).record
    learnt = trainable_weights(trained.model)
    # The head's statistics span too many powers of ten for float16.
    small = {n: w if n.startswith("head.") else w.half() for n, w in learnt.items()}
    trained.model.load_state_dict(small, strict=False)
    destination.mkdir(parents=True, exist_ok=True)
    write_bytes(destination / runs.WEIGHTS, safetensors.torch.save(small))
    if all(one.requires_grad for one in trained.model.parameters()):  # it needs no download
        record["holds_trunk"] = True
    answers = {part: trained.predictions(part) for part in ("validation", "test")}
    runs.write_table(destination / runs.PREDICTIONS, answers["test"])
    for file in (runs.HISTORY, runs.COHORT):
        shutil.copyfile(source / file, destination / file)
    asked, shape = questions(trained.classes, trained.graded), record["reference"]["shape"]
    record |= {
        "calibration": asdict(calibrate(*labels_and_chances(answers["validation"]), asked)),
        "metrics": {part: trained.scores_of(own, part) for part, own in answers.items()},
        "reference": {"shape": shape, "logits": reference_logits(trained.model, shape)},
        "checksums": {file: file_checksum(destination / file) for file in record["checksums"]},
    }
    runs.write_record(destination, record)
    write_bytes(destination / CARD, model_card(runs.load_run(destination)).encode())


def record_demo_maps(demo: Path, manifest: Manifest, destination: Path, device: str) -> None:
    """Score a demo's heat maps on its test fold, or on IDRiD's, where lesions are marked."""
    trained = open_run(demo, manifest, device)
    if trained.graded:  # the same eyes as chapter 12's other model of eyes
        manifest = load_dataset("idrid")
        method = method_of(runs.load_run(demo), device)
        method = method_for(method.settings.but(views=1))
        trained.model.views = 1  # type: ignore[assignment]
        cohort = cohort_table(manifest, method.settings)
        trained = method.untrained(trained.model, manifest, cohort, None)
    record_map_scores(trained, manifest, destination)


def model_card(run: runs.Run) -> str:
    """A demo's data, held-out scores and limits, in Markdown."""
    data, settings, test = run.record["data"], run.record["settings"], run.record["metrics"]["test"]
    unit, answers = "eyes" if settings["eyes"] else "scans", run.predictions
    named = {"accuracy": "accuracy", "macro_f1": "macro-F1", "kappa": "kappa", "auc": "AUC"}
    scores = ", ".join(f"{title} {test[name]:.3f}" for name, title in named.items() if name in test)
    counts = pd.crosstab(answers["label"], answers["label"] == answers["predicted"])
    rows = [f"| {label} | {own.get(True, 0)} of {own.sum()} |" for label, own in counts.iterrows()]
    table = "\n".join(["| Class | Named correctly |", "|---|---|", *rows])
    whole = run.record.get("holds_trunk")
    download = "It needs no download." if whole else "Its first use downloads that trunk."
    return f"""\
# {data["name"]}-demo

**This is a teaching model, and no medical device.** Don't use it to diagnose anyone.

It is eyelib's improved recipe on timm's `{settings["trunk"]}` (Apache 2.0).
{download}
It trained on {data["images"]["train"]:,} {unit} from a reduced copy of \
{CREDITS[data["name"]]}, and keeps that licence.
`eyelib reproduce demos` makes it again.

## Held-out scores

On the {test["images"]} {unit} of test fold {settings["fold"]}, whose patients it never saw: \
{scores}.

{table}

## Limits

{LIMITS[data["name"]]}
- Its training varied contrast, blur and noise, but expect lower scores on another device.
- `eyelib predict` gives a `warning` for another kind of image, but not for another disease.
"""
