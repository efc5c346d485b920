"""The run folder: claim it, checkpoint into it, finish it, and read it back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import nn

from eyelib import lineage, migrations, run_checks
from eyelib.errors import EyelibError, bullet_list
from eyelib.rounds import Progress
from eyelib.storage import PARTIAL_SUFFIX, digest, make_private, run_folder_of, write_bytes
from eyelib.training import Weights, load_trainable

FORMAT_VERSION = 2
RECORD, PREDICTIONS, HISTORY = "run.json", "predictions.csv", "history.csv"
WEIGHTS, CHECKPOINT, LOCK = "weights.safetensors", "checkpoint.safetensors", ".lock"
COHORT, EXTERNAL, INHERITED = "cohort.csv", "external.csv", "inherited.csv"
FROZEN = "frozen.safetensors"  # the rest of a reader's own model, which no setting can rebuild
TEXT_COLUMNS = ["id", "label", "predicted", "site", "checksum", "patient"]
# A spreadsheet would run a cell that starts like this. A leading apostrophe keeps it as text.
FORMULA_START = r"^(?=[\t\r']|\s*[=+\-@])"


class Unfinished(EyelibError):
    """The run was interrupted, or is still going."""


@dataclass(frozen=True)
class Run:
    """A finished run folder, or a recorded run, which is one without its weights."""

    folder: Path
    record: dict[str, Any]
    history: pd.DataFrame
    predictions: pd.DataFrame

    def weights(self) -> Weights:
        """The trained weights by name, as they stood after the round that was kept."""
        with _reading(self.folder / WEIGHTS) as path:
            run_checks.check_checksum(path, self.record)
            weights = safetensors.torch.load(path.read_bytes())
            run_checks.check_weights(path, weights, self.record)
        return weights

    def load_into(self, model: nn.Module) -> None:
        """Give the run's weights to an untrained `model`, which must then answer as the run did."""
        weights, frozen = migrations.split_weights(self.record, self.weights())
        if FROZEN in self.record.get("checksums", {}):
            with _reading(self.folder / FROZEN) as path:
                frozen = safetensors.torch.load(path.read_bytes())
        try:
            load_trainable(model, weights)
            model.load_state_dict(frozen, strict=False)
        except (ValueError, RuntimeError):
            if self.record["passed"].get("model"):
                raise EyelibError(
                    f"`model` has other layers than the one in {self.folder}."
                ) from None
            fault = f"its weights don't fit the model that {RECORD} describes"
            raise run_checks.Damaged(self.folder / WEIGHTS, fault) from None
        run_checks.check_reference(self.folder, model, self.record)
        if (self.folder / COHORT).exists():
            lineage.mark(model, self.seen())

    def seen(self) -> lineage.Seen:
        """The images and patients that shaped this run's weights, or those it started from."""
        seen = lineage.seen_in(self.table(COHORT), self.record["data"]["name"])
        if INHERITED in self.record.get("checksums", {}):
            seen |= set(self.table(INHERITED).itertuples(index=False, name=None))
        return seen

    def table(self, name: str) -> pd.DataFrame:
        """Another of its tables: `COHORT`, `EXTERNAL` or `INHERITED`."""
        with _reading(self.folder / name) as path:
            table = _read_table(path)
            if name == COHORT:
                run_checks.check_cohort(path, table, self.record)
            elif name == EXTERNAL:
                run_checks.check_predictions(path, table, self.record, "external")
        return table


def load_run(folder: str | Path) -> Run:
    """Open a finished run, once its files have been checked against its record."""
    folder = run_folder_of(folder)
    record = read_record(folder)
    if record["status"] != "finished":
        raise Unfinished(f"The run in {folder} isn't finished. Run its command again to resume.")
    with _reading(folder / PREDICTIONS) as path:
        predictions = _read_table(path)
        listed = pd.concat(rows for _, rows in _by_fold(record, predictions))
        run_checks.check_predictions(path, listed, record, "test")
    with _reading(folder / HISTORY) as path:
        history = pd.read_csv(path)
        for own, rows in _by_fold(record, history):
            run_checks.check_history(path, rows, own)
    for name in (PREDICTIONS, HISTORY, COHORT, EXTERNAL, INHERITED, WEIGHTS, FROZEN):
        with _reading(folder / name) as path:
            if path.exists():  # a recorded run has only the first two
                run_checks.check_checksum(path, record)
    return Run(folder, record, history, predictions)


def _by_fold(record: dict[str, Any], table: pd.DataFrame) -> list[tuple[dict, pd.DataFrame]]:
    """Each fold's record and rows in a recorded run. Any other run is one fold."""
    if "folds" not in record:
        return [(record, table)]
    return [(own, rows_of_fold(own, table)) for own in record["folds"]]


def rows_of_fold(record: dict[str, Any], table: pd.DataFrame) -> pd.DataFrame:
    """Those rows of a recorded run's table that belong to the fold and seed of `record`."""
    for name in table.filter(["fold", "seed"]):
        table = table[table[name] == record["settings"][name]]
    return table


def record_run(folder: str | Path, destination: str | Path) -> None:
    """Copy a finished run, without its weights, to a folder such as `results/octdl/federated`."""
    source, destination = load_run(folder).folder, Path(destination)
    if destination.exists():
        raise EyelibError(f"{destination} exists. Remove it first if you mean to replace it.")
    destination.mkdir(parents=True)
    for name in (PREDICTIONS, HISTORY, RECORD):
        write_bytes(destination / name, (source / name).read_bytes())


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `as_csv` of a table."""
    write_bytes(path, as_csv(table))


def as_csv(table: pd.DataFrame, header: bool = True) -> bytes:
    """CSV in which no name can become a spreadsheet's formula."""
    text = table.select_dtypes(exclude="number").replace(FORMULA_START, "'", regex=True)
    return table.assign(**text).to_csv(index=False, header=header, lineterminator="\n").encode()


def _read_table(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, str), na_filter=False)
    return table.assign(**table.filter(TEXT_COLUMNS).replace("^'", "", regex=True))


class RunWriter:
    """The one writer of a run folder. `claim` makes it."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self.record = folder, record

    def checkpoint(self, progress: Progress) -> None:
        """Save the end of a round in one file, so that it is there whole or not at all."""
        parts = {"current": progress.weights, "best": progress.best_weights}
        parts |= {f"optimiser {site}": state for site, state in progress.optimisers.items()}
        tensors = {
            f"{part}|{name}": tensor.clone()  # safetensors refuses tensors that share memory
            for part, weights in parts.items()
            for name, tensor in weights.items()
        }
        notes = {"history": json.dumps(progress.history), "seconds": str(progress.seconds)}
        notes["checksum"] = _checkpoint_checksum(tensors, notes["history"])
        write_bytes(self.folder / CHECKPOINT, safetensors.torch.save(tensors, notes))

    def resume(self, progress: Progress) -> None:
        """Bring `progress` up to the last checkpoint, if there is one."""
        if not (self.folder / CHECKPOINT).exists():
            return
        with _reading(self.folder / CHECKPOINT) as path, safe_open(path, "pt") as file:
            notes = file.metadata()
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            checksum = _checkpoint_checksum(tensors, notes["history"])
            if notes.get("checksum", checksum) != checksum:
                raise run_checks.Damaged(path, "its weights have changed")
            parts: dict[str, Weights] = {}
            for key, tensor in tensors.items():
                part, name = key.rsplit("|", 1)
                parts.setdefault(part, {})[name] = tensor
            current, best = (
                migrations.split_weights(self.record, parts.pop(n))[0] for n in ("current", "best")
            )
            # In the model's order, which a strategy may rely on, and not the file's.
            progress.weights, progress.best_weights = progress.weights | current, best
            progress.optimisers = {part.removeprefix("optimiser "): parts[part] for part in parts}
            progress.history = json.loads(notes["history"])
            progress.began -= float(notes["seconds"])

    def finish(
        self,
        model: nn.Module,
        progress: Progress,
        tables: dict[str, pd.DataFrame],
        facts: dict[str, Any],
    ) -> None:
        """Write the results. `run.json` goes last, so "finished" means that all is there."""
        write_bytes(self.folder / WEIGHTS, safetensors.torch.save(progress.best_weights))
        for name, table in (tables | {HISTORY: pd.DataFrame(progress.history)}).items():
            write_table(self.folder / name, table)
        written = [WEIGHTS, HISTORY, *tables]
        if self.record["passed"].get("model"):
            rest = {n: w for n, w in model.state_dict().items() if n not in progress.weights}
            rest = {name: weights.cpu().contiguous().clone() for name, weights in rest.items()}
            write_bytes(self.folder / FROZEN, safetensors.torch.save(rest))
            written.append(FROZEN)
        checksums = {name: run_checks.file_checksum(self.folder / name) for name in written}
        self.record |= {**facts, "checksums": checksums, "status": "finished"}
        self.record["format_version"] = FORMAT_VERSION
        write_record(self.folder, self.record)
        (self.folder / CHECKPOINT).unlink(missing_ok=True)


def _checkpoint_checksum(tensors: Weights, history: str) -> str:
    return digest(history, *(tensors[name].numpy().tobytes() for name in sorted(tensors)))


@contextmanager
def claim(folder: str | Path, identity: dict[str, Any]) -> Iterator[RunWriter]:
    """Lock `folder` for the run whose settings, data and code are `identity`.

    The folder must be new, empty, or that same run's. Any other is refused and left as it is.
    """
    folder = Path(folder).expanduser()
    own_record(folder, identity)  # before the lock, which would leave a file in a foreign folder
    make_private(folder, "Mend that, or choose another `out`.")
    lock = FileLock(folder / LOCK, timeout=0, mode=0o600)
    try:
        lock.acquire()
    except Timeout as error:
        raise EyelibError(
            f"Another process is writing to {folder}. Wait for it, or choose another `out`."
        ) from error
    except OSError as error:
        raise EyelibError(
            f"Can't write to {folder}: {error.strerror}. Mend that, or choose another `out`."
        ) from error
    try:
        if (record := own_record(folder, identity)) is None:
            record = {"format_version": FORMAT_VERSION, "status": "unfinished", **identity}
            write_record(folder, record)
        elif _release(record) != _release(identity):
            print(
                f"The run in {folder} began under another release of eyelib or Python. "
                "To train with this one alone, use a new `out`."
            )
            record |= identity | {"code": identity["code"] | {"began_as": record["code"]}}
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):  # from a writer that was killed
            leftover.unlink()
        yield RunWriter(folder, record)
    finally:
        lock.release()


def own_record(folder: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """This run's record if it has begun in `folder`, or None if the folder is free."""
    if not (folder / RECORD).exists():
        # papermill may be writing its executed notebook there.
        others = [path.name for path in folder.glob("[!.]*") if path.suffix != ".ipynb"]
        others += [path.name for path in folder.glob(".git")]  # git must not come to ignore it all
        if folder.is_file() or others:
            raise EyelibError(
                f"{folder} is in use and isn't a run folder. Choose another `out`."
                + bullet_list(sorted(others), most=3)
            )
        return None
    record = read_record(folder)
    differences = [
        f"{section} `{name}`: {record[section].get(name)!r} there, {value!r} here"
        for section in ("settings", "data", "passed", "trunks")
        for name, value in identity.get(section, {}).items()
        if section in record and record[section].get(name) != value
    ]
    if differences and all(line.startswith("data") for line in differences):
        differences.append(
            "If the files are the same, their patients or copies were read otherwise"
        )
    if any(line.startswith("passed `model`") for line in differences):
        differences.append("A model's digest covers its starting weights: seed it as you build it")
    if (
        _release(record) == _release(identity)
        and record["code"]["source"] != identity["code"]["source"]
    ):
        differences.append(
            "eyelib's training code has been changed. `open_run` opens a finished run"
        )
    if differences:
        raise EyelibError(
            f"{folder} holds a run with other settings, data or code, and was left as it is. "
            f"Choose another `out`, or match that run:{bullet_list(differences)}"
        )
    return record


def _release(record: dict[str, Any]) -> list[str | None]:
    """Digests of code compare only within one release of eyelib and of Python."""
    return [record["code"].get(name) for name in ("eyelib", "python")]


def read_record(folder: Path) -> dict[str, Any]:
    """A run's `run.json`, checked, with all that an earlier release didn't write filled in."""
    with _reading(folder / RECORD) as path:
        record: dict[str, Any] = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise EyelibError(f"{path} was written by a newer eyelib. Upgrade eyelib to open it.")
        for own in [record, *record.get("folds", [])]:
            migrations.update_record(own)
            run_checks.check_record(path, own)
    return record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write `run.json`."""
    # An undefined score becomes null, because NaN isn't JSON.
    portable = json.loads(json.dumps(record), parse_constant=lambda _: None)
    write_bytes(folder / RECORD, (json.dumps(portable, indent=2) + "\n").encode())


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise EyelibError(
            f"Can't read {path} as part of a run ({type(error).__name__}: {error}). "
            "Check the path, restore the file, or train again with another `out`."
        ) from error
