"""Run the folds that `results/` lacks, and record each one as it ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from filelock import FileLock
from joblib import Parallel, delayed

from eyelib.box_metrics import box_outcomes
from eyelib.data.catalogue import load_dataset
from eyelib.data.groups import find_groups
from eyelib.data.manifest import Manifest
from eyelib.errors import EyelibError, bullet_list
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.common_settings import CommonSettings
from eyelib.experiments.fitting import fit
from eyelib.experiments.map_study import record_map_scores
from eyelib.experiments.method import method_for
from eyelib.experiments.settings import Settings
from eyelib.experiments.two_view import TrainedTwoView
from eyelib.recorded import add_fold, recorded_folds
from eyelib.reproduction.cost import measure_costs
from eyelib.reproduction.demos import pack_demo, record_demo_maps
from eyelib.reproduction.listing import EVERYTHING, EXTRAS, variants_of, without_data
from eyelib.reproduction.rate_search import search_rate
from eyelib.reproduction.steps import record_steps
from eyelib.reproduction.studies import STUDIES
from eyelib.reproduction.times import measure_times
from eyelib.runs import WEIGHTS, load_run, write_table
from eyelib.storage import DEMOS, cache_folder, digest

SEARCH = "search.csv"
MAY_DIFFER = {"fold", "seed", "device", "precision"}  # between the folds of one recorded run


@dataclass(frozen=True)
class Reproduction:
    """Where studies go: numbers to `home/results`, and run folders to `home/runs/reproduce`."""

    home: Path
    size: str = "full"
    device: str = "auto"

    def run(self, names: Sequence[str], folds: Sequence[int] = (), jobs: int = 1) -> Iterator[str]:
        """Run the studies, with a line for each fold. One that can't run doesn't stop the rest."""
        work = [
            (name, fold, seed)
            for name, variant in variants_of(names).items()
            for seed in variant.seeds
            for fold in variant.folds
            if not folds or fold in folds
        ]
        for name in without_data() if EVERYTHING in names else []:
            yield f"{name}: not run, because the data folder has no {STUDIES[name].dataset}"
        if {"cost", EVERYTHING} & set(names):
            yield measure_costs(self.home / "results", self.size, self.device)
        elif not (work or set(names) & set(EXTRAS)):
            raise EyelibError("That run has only fold 0. Leave `--fold` out.")
        if "steps" in names:
            yield from record_steps(self.home / "results", self.size, self.device)
        if "times" in names:
            yield measure_times(self.home / "results")
        if "demos" in names:
            yield from map(self.make_demo, DEMOS)
        failures: dict[str, list[str]] = {}  # by their cause
        # joblib shares the cores among the jobs, and runs a single job in this process.
        parallel = Parallel(jobs, batch_size=1, return_as="generator")
        lines = parallel(delayed(self._attempt)(*one) for one in work)
        for (name, fold, _), line in zip(work, lines, strict=True):
            if isinstance(line, EyelibError):
                failures.setdefault(str(line), []).append(name)
                line = f"{name}, fold {fold}: not run"
            yield line
        if failures:
            causes = (f"{', '.join(dict.fromkeys(own))}: {why}" for why, own in failures.items())
            raise EyelibError("\n\n".join(["Some runs weren't made.", *causes]))

    def _attempt(self, name: str, fold: int, seed: int) -> str | EyelibError:
        try:
            return self.run_fold(name, fold, seed)
        except EyelibError as error:
            return error
        except RuntimeError as error:  # such as a GPU that is too small for one of the networks
            return EyelibError(f"{type(error).__name__}: {error}")

    def run_fold(self, name: str, fold: int, seed: int | None = None) -> str:
        """Bring one fold of the recorded run `name` ("study/variant") to its end."""
        study_name, variant = name.split("/")
        study, recorded = STUDIES[study_name], self.home / "results" / name
        manifest = load_dataset(study.dataset)
        settings = self._settings(name, manifest)
        first, seed = settings.seed, settings.seed if seed is None else seed
        title = f"{name}, fold {fold}" + (f", seed {seed}" if seed != first else "")
        if study.variants[variant].searches_rate and isinstance(settings, Settings):
            settings = settings.but(learning_rate=_searched_rate(manifest, settings, recorded))
        settings = settings.but(fold=fold, seed=seed, learning_rate=settings.peak_rate)
        _refuse_a_mixture(recorded, manifest, settings)
        if fold in recorded_folds(recorded, seed):
            return f"{title}: recorded already"
        _refuse_other_folds(recorded, manifest, settings)
        folder = self.home / "runs" / "reproduce" / name / f"fold-{fold}"
        folder = folder if seed == first else folder.with_name(f"{folder.name}-seed-{seed}")
        trained, boxes = fit(manifest, settings, folder), None
        if isinstance(trained, TrainedTwoView) and manifest.boxes is not None:
            boxes = box_outcomes(trained.found_boxes("test"), trained.true_boxes("test"))
        if study.variants[variant].maps:
            record_map_scores(trained, manifest, recorded)
        run = load_run(folder)
        if settings.split_by == "image":  # its intervals must still draw whole groups
            groups = run.predictions["id"].map(pd.Series(find_groups(manifest), manifest.ids))
            run = replace(run, predictions=run.predictions.assign(group=groups))
        with _lock(recorded):
            if fold not in recorded_folds(recorded, seed):
                add_fold(recorded, run, boxes)
        measure = "kappa" if trained.graded else "macro_f1"
        score = run.record["metrics"]["validation"][measure]
        return f"{title}: validation {measure} {score or 0:.3f}"

    def make_demo(self, demo: str) -> str:
        """Pack the first fold of a demo's study into `runs/demos`, and record its maps' scores."""
        manifest = load_dataset(STUDIES[DEMOS[demo].split("/")[0]].dataset)
        fold = self.home / "runs/reproduce" / DEMOS[demo] / "fold-0"
        packed = self.home / "runs/demos"
        if not (fold / WEIGHTS).exists():
            fit(manifest, self._settings(DEMOS[demo], manifest), fold)
        pack_demo(fold, manifest, packed / demo)
        record_demo_maps(packed / demo, manifest, self.home / "results/demos" / demo, self.device)
        return f"{demo}: made in {packed / demo}"

    def _settings(self, name: str, manifest: Manifest) -> CommonSettings:
        study, variant = name.split("/")
        settings = STUDIES[study].settings(variant, self.size).but(device=self.device)
        return settings.for_data(method_for(settings).select(manifest))


def _searched_rate(manifest: Manifest, settings: Settings, recorded: Path) -> float:
    """The rate of the folds that are recorded already, or else that of a search on fold 0."""
    with _lock(recorded / SEARCH):
        for run in recorded_folds(recorded).values():
            return float(run.record["settings"]["learning_rate"])
        tried = search_rate(manifest, settings)
        recorded.mkdir(parents=True, exist_ok=True)
        write_table(recorded / SEARCH, tried.reset_index())
        return float(tried.idxmax())


def _refuse_a_mixture(recorded: Path, manifest: Manifest, settings: CommonSettings) -> None:
    wanted = settings.model_dump(mode="json", exclude=MAY_DIFFER)
    for run in recorded_folds(recorded).values():
        had = run.record["settings"]
        differences = [
            f"`{name}`: {had.get(name)!r} there, {value!r} here"
            for name, value in wanted.items()
            if had.get(name) != value
        ]
        if run.record["data"]["fingerprint"] != manifest.fingerprint:
            differences.append(f"it ran on another copy of {manifest.name}")
        if differences:
            raise EyelibError(
                f"{recorded} holds a different run, and was left as it is. Add `--into FOLDER` to "
                f"record yours beside it. To replace it, delete it and its runs in runs/reproduce."
                + bullet_list(differences)
            )


def _refuse_other_folds(recorded: Path, manifest: Manifest, settings: CommonSettings) -> None:
    """Folds of two different splits would test some images twice, and others never."""
    cohort = cohort_table(manifest, settings)
    for fold, run in recorded_folds(recorded).items():
        if set(run.predictions["id"]) != set(cohort["id"][cohort["fold"] == fold]):
            raise EyelibError(
                f"{recorded} holds folds of an earlier split of {manifest.name}, and was left as "
                "it is. Add `--into FOLDER` to record all five anew."
            )


def _lock(path: Path) -> FileLock:
    return FileLock(cache_folder("locks") / digest(str(path.resolve())))
