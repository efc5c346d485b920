"""The `eyelib` command. Each command imports what it needs, so `--help` is instant."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Sequence
from glob import glob
from pathlib import Path

from eyelib import __version__
from eyelib.errors import EyelibError, bullet_list


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    chosen = _parser().parse_args(arguments)
    try:
        chosen.run(chosen)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would flush, and fail again, on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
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

    fetch = commands.add_parser("fetch", help="download a public data set, or pretrained weights")
    fetch.add_argument("name", help="octdl, eye_disease, deepdrid, idrid, codras or weights")
    fetch.add_argument("--size", choices=["quick", "full"], default="quick", help="for weights")
    fetch.set_defaults(run=_fetch)

    audit = commands.add_parser("audit", help="report classes, patients, copies and leakage")
    audit.add_argument("dataset", help="a data set's name, phantom, or your own table or folder")
    form = audit.add_mutually_exclusive_group()
    form.add_argument("--pairs", action="store_true", help="also list every pair of copies")
    form.add_argument("--json", action="store_true", help="print the numbers as JSON")
    audit.add_argument("--all", action="store_true", help="list every place of each problem")
    audit.set_defaults(run=_audit)

    cache = commands.add_parser("cache", help="show what is cached, or clear it")
    cache.add_argument("--clear", action="store_true", help="remove all of it")
    cache.set_defaults(run=_cache)

    study = commands.add_parser("reproduce", help="list the studies, or run them into results/")
    study.add_argument("studies", nargs="*", metavar="STUDY", help="all, STUDY or STUDY/VARIANT")
    study.add_argument("--list", action="store_true", help="list their variants, and run nothing")
    study.add_argument("--into", type=Path, metavar="FOLDER", help="in place of this book's folder")
    study.add_argument("--fold", type=int, choices=range(5), action="append", help="only this one")
    study.add_argument("--size", choices=["full", "paper", "smoke"], default="full")
    study.add_argument("--jobs", type=int, default=1, help="folds to train at once")
    study.set_defaults(run=_reproduce)

    compare = commands.add_parser("compare", help="rank runs by a validation score")
    compare.add_argument("folders", nargs="+", metavar="RUN")
    compare.add_argument("--by", metavar="SCORE", help="default: kappa for grades, else macro_f1")
    compare.add_argument("--test", action="store_true", help="also show their test scores")
    compare.set_defaults(run=_compare)

    report = commands.add_parser("report", help="a run's test scores for each class and site")
    report.add_argument("folder", metavar="RUN")
    report.set_defaults(run=_report)

    predict = commands.add_parser("predict", help="apply a run to new images")
    predict.add_argument("folder", metavar="RUN", help="a run folder, octdl-demo or deepdrid-demo")
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="images, a folder or a table")
    predict.add_argument("--out", type=_path, metavar="FILE.csv", help="or else it prints")
    predict.add_argument("--maps", type=_path, metavar="FOLDER", help="also draw heat maps there")
    predict.add_argument("--calibrated", action="store_true", help="add risks and yes or no")
    predict.add_argument(
        "--answer-all", action="store_true", help="even if unlike the training images"
    )
    predict.add_argument("--checkpoint", type=_path, metavar="FILE", help="if the trunk has moved")
    predict.set_defaults(run=_predict)

    deploy = commands.add_parser("deploy", help="train with real sites, across machines")
    join = _add_deploy_steps(deploy)

    rehearse = commands.add_parser("rehearse", help="try a deployment on this machine alone")
    rehearse.add_argument("dataset", nargs="?", default="phantom", help="to deal among three sites")
    rehearse.add_argument("--out", type=_path, metavar="RUN", required=True)
    rehearse.add_argument("--size", choices=["quick", "full", "paper", "smoke"], default="quick")
    rehearse.add_argument("--set", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"))
    rehearse.set_defaults(run=_rehearse)

    for command in (compare, report):
        command.add_argument("--out", type=_path, metavar="FILE", help="also write .csv or .tex")
    for command in (compare, report, predict):
        command.add_argument("--replace", action="store_true", help="overwrite that file")
    for command in (study, predict, join):
        command.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    return parser


def _add_deploy_steps(deploy: argparse.ArgumentParser) -> argparse.ArgumentParser:
    steps = deploy.add_subparsers(required=True, metavar="STEP", dest="step")
    init = steps.add_parser("init", help="coordinator: make certificates and a study to edit")
    key = steps.add_parser("key", help="site: make a key pair")
    serve = steps.add_parser("serve", help="coordinator: run the study, or resume it")
    join = steps.add_parser("join", help="site: take part with your own data")
    for step in (init, key, serve, join):
        step.add_argument("folder", type=_path, help="your own, for keys and what a run must keep")
        step.set_defaults(run=_deploy)
    join.add_argument("data", type=_path, help="your table or folder")
    join.add_argument("--epsilon", type=float, help="refuse a study that is less private")
    for step in (init, join):
        step.add_argument("--address", metavar="HOST:PORT", required=True, help="the coordinator's")
    serve.add_argument("--out", type=_path, metavar="RUN", required=True)
    serve.add_argument("--listen", metavar="HOST", help="if the study's host isn't this machine's")
    return join


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _init(chosen: argparse.Namespace) -> None:
    from eyelib.book.project import copy_project

    copy_project(chosen.folder)
    print(f"The book is in {chosen.folder}. In that folder, run: jupyter-book build book/")


def _fetch(chosen: argparse.Namespace) -> None:
    from eyelib.data.public.download import SOURCES, fetch

    if chosen.name == "weights":
        return _fetch_weights(chosen.size)
    print(f"{chosen.name} is in {fetch(chosen.name)}\n{SOURCES[chosen.name].credit}")
    if SOURCES[chosen.name].checksum is None:
        print("No checksum is known for this archive, so it wasn't compared with one.")
    return None


def _fetch_weights(size: str) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    from eyelib.experiments.settings import settings_for
    from eyelib.experiments.two_view_settings import two_view_settings
    from eyelib.models.pretrained import weights_file

    quick, two_view = settings_for("quick"), two_view_settings(size)
    names = [quick.student, quick.teacher, settings_for(size).teacher, two_view.cnn, two_view.vit]
    names += [own(size, recipe="improved").trunk for own in (settings_for, two_view_settings)]
    for name in dict.fromkeys(names):
        print(f"{name}: {Path(weights_file(name)).stat().st_size / 1e6:,.0f} MB", flush=True)
    print(f"They are in {HF_HUB_CACHE}. The chapters now need no network at the size {size}.")


def _audit(chosen: argparse.Namespace) -> None:
    from eyelib.data.audit import audit
    from eyelib.data.catalogue import load_dataset
    from eyelib.data.problems import DataError

    most = sys.maxsize if chosen.all else 10
    try:
        manifest = load_dataset(chosen.dataset)
    except DataError as error:
        report = error.report(most=most)
        if report != error.report(most=sys.maxsize):
            report += "\n\n`--all` lists every place."
        raise EyelibError(report) from None
    findings = audit(manifest)
    heading = f"{manifest.name}: {manifest.root}\n\n"
    print(findings.to_json() if chosen.json else heading + findings.report(most))
    if chosen.pairs and len(findings.duplicates):
        print(f"\n{findings.duplicates.to_string(index=False)}")


def _cache(chosen: argparse.Namespace) -> None:
    from eyelib import cache
    from eyelib.commands.cache import cache_summary

    if chosen.clear:
        cache.clear()
    else:
        cache.trim()
    print(cache_summary())


def _deploy(chosen: argparse.Namespace) -> None:
    from eyelib.deployment import coordinator, node

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Flower's processes end too
    if chosen.step == "init":
        coordinator.init_coordinator(chosen.folder, chosen.address)
        print(f"In {chosen.folder}: edit study.yml, send ca.crt to each site, and fill sites/.")
    elif chosen.step == "key":
        print(f"Send {node.init_site(chosen.folder)} to the coordinator. Keep site.key secret.")
    elif chosen.step == "join":
        node.join(chosen.folder, chosen.data, chosen.address, chosen.device, chosen.epsilon)
    else:
        with coordinator.running_link(chosen.folder, chosen.listen) as link:
            print(f"Open to the sites at {link.study.address}.", flush=True)
            link.run(chosen.out)


def _rehearse(chosen: argparse.Namespace) -> None:
    from eyelib.data.catalogue import load_dataset
    from eyelib.deployment.rehearsal import rehearse

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    manifest = load_dataset(chosen.dataset, small_phantom=chosen.size == "smoke")
    rehearse(manifest, chosen.out, chosen.size, dict(chosen.set))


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
    from eyelib.reproduction.runner import Reproduction

    where = Reproduction(home, chosen.size, chosen.device)
    for line in where.run(chosen.studies, chosen.fold or (), chosen.jobs):
        print(line, flush=True)


def _compare(chosen: argparse.Namespace) -> None:
    from eyelib.commands.compare import compare
    from eyelib.commands.export import export

    # PowerShell leaves `runs/*` as it is.
    found = (sorted(glob(name)) if "*" in name else [] for name in chosen.folders)
    folders = [at for name, own in zip(chosen.folders, found, strict=True) for at in own or [name]]
    table, unfinished = compare(folders, chosen.by, chosen.test)
    if chosen.out:  # first, so that a closed pipe doesn't lose it
        export(chosen.out, table, table, chosen.replace)
    print(table.to_string(index=False, float_format="{:.3f}".format))
    if unfinished:
        print(f"\nUnfinished, and not ranked:{bullet_list(unfinished, len(unfinished))}")


def _report(chosen: argparse.Namespace) -> None:
    from eyelib.commands.cautions import no_better_than_commonest, what_intervals_assume
    from eyelib.commands.export import export
    from eyelib.commands.report import report
    from eyelib.diagnostic import in_brackets
    from eyelib.runs import load_run

    table = report(run := load_run(chosen.folder))
    if chosen.out:  # first, so that a closed pipe doesn't lose it
        export(chosen.out, table, in_brackets(table), chosen.replace)
    print(in_brackets(table).to_string(index=False))
    print("\nThresholds were fixed on the validation images. Intervals are 95%, over groups.")
    print(*filter(None, [what_intervals_assume(run), no_better_than_commonest(run)]), sep="\n")


def _predict(chosen: argparse.Namespace) -> None:
    from eyelib.commands.predict import as_text, predict

    options = chosen.out, chosen.maps, chosen.calibrated, chosen.device, chosen.replace
    done = predict(
        chosen.folder, chosen.inputs, *options, chosen.answer_all, checkpoint=chosen.checkpoint
    )
    if chosen.out:
        print(f"{len(done.table):,} rows are in {chosen.out}. They aren't diagnoses.")
    else:
        print(f"{as_text(done)}\n\nThis is no diagnosis, and eyelib is no medical device.")
    for note in done.notes:
        print(note)
    if done.scores:
        known = [name for name, score in done.scores.items() if not math.isnan(score)]
        shown = [name for name in ("accuracy", "macro_f1", "auc", "kappa") if name in known]
        scores = ", ".join(f"{name} {done.scores[name]:.3f}" for name in shown)
        print(f"On {done.scores['images']:,} with labels: {scores}")
    answered = done.table[done.table["predicted"].notna()]
    if doubtful := (answered["warning"] != "").sum():
        print(f"Answers with a `warning`: {doubtful:,}.")
    unanswered = {
        "These can't be read, so their rows have no answer. Mend them and predict again:": (
            done.unreadable
        ),
        "The model can't judge these, so their rows have no answer. If you have looked at them "
        "and disagree, add `--answer-all`:": done.refused,
    }
    if lists := [why + bullet_list(names) for why, names in unanswered.items() if names]:
        raise EyelibError("\n\n".join(lists))
