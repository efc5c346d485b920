"""The `eyelib` command. Each command imports what it needs, so `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from eyelib import __version__
from eyelib.errors import EyelibError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    chosen = _parser().parse_args(arguments)
    try:
        chosen.run(chosen)
    except EyelibError as error:
        print(f"eyelib: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("eyelib: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="eyelib",
        description="Helpers for the eyelib book.",
        epilog="Teaching and research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"eyelib {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="copy the book into a new folder")
    init.add_argument("folder", type=Path)
    init.set_defaults(run=_init)

    fetch = commands.add_parser("fetch", help="download a public data set into EYELIB_DATA")
    fetch.add_argument("name", help="octdl, eye_disease, deepdrid, idrid or codras")
    fetch.set_defaults(run=_fetch)

    audit = commands.add_parser("audit", help="report classes, patients, copies and leakage")
    audit.add_argument("dataset", help="a data set's name, phantom, or a folder of class folders")
    form = audit.add_mutually_exclusive_group()
    form.add_argument("--pairs", action="store_true", help="also list every pair of copies")
    form.add_argument("--json", action="store_true", help="print the numbers as JSON")
    audit.set_defaults(run=_audit)

    study = commands.add_parser("reproduce", help="list the studies, or run them into results/")
    study.add_argument("studies", nargs="*", metavar="STUDY", help="all, STUDY or STUDY/VARIANT")
    study.add_argument("--list", action="store_true", help="list their variants, and run nothing")
    study.add_argument("--into", type=Path, metavar="FOLDER", help="in place of this book's folder")
    study.add_argument("--fold", type=int, choices=range(5), action="append", help="only this one")
    study.add_argument("--size", choices=["full", "paper", "smoke"], default="full")
    study.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    study.add_argument("--jobs", type=int, default=1, help="folds to train at once")
    study.set_defaults(run=_reproduce)
    return parser


def _init(chosen: argparse.Namespace) -> None:
    from eyelib.book.project import copy_project

    copy_project(chosen.folder)
    print(f"The book is in {chosen.folder}. In that folder, run: jupyter-book build book/")


def _fetch(chosen: argparse.Namespace) -> None:
    from eyelib.data.download import SOURCES, fetch

    print(f"{chosen.name} is in {fetch(chosen.name)}\n{SOURCES[chosen.name].credit}")
    if SOURCES[chosen.name].checksum is None:
        print("No checksum is known for this archive, so it wasn't compared with one.")


def _audit(chosen: argparse.Namespace) -> None:
    from eyelib.data.audit import audit
    from eyelib.data.catalogue import load_dataset

    manifest = load_dataset(chosen.dataset)
    findings = audit(manifest)
    print(findings.to_json() if chosen.json else f"{manifest.name}: {manifest.root}\n\n{findings}")
    if chosen.pairs and len(findings.duplicates):
        print(f"\n{findings.duplicates.to_string(index=False)}")


def _reproduce(chosen: argparse.Namespace) -> None:
    from eyelib.book.project import book_here, results_folder
    from eyelib.reproduction.listing import listing

    home = chosen.into.expanduser().resolve() if chosen.into else book_here()
    if chosen.list or not chosen.studies:
        print(listing(home / "results" if home else results_folder(), chosen.studies))
        return
    if home is None:
        raise EyelibError("This folder isn't in a book. Go to one, or add `--into FOLDER`.")
    if chosen.size != "full" and not chosen.into:
        raise EyelibError("A book's results are at the size full. Add `--into FOLDER`.")
    if chosen.jobs < 1:
        raise EyelibError(f"`--jobs` can't be {chosen.jobs}. Give 1 or more.")
    from eyelib.reproduction.running import Reproduction

    where = Reproduction(home, chosen.size, chosen.device)
    for line in where.run(chosen.studies, chosen.fold or (), chosen.jobs):
        print(line, flush=True)
