"""What Flower runs at the coordinator: chapter 6's ServerApp, into an ordinary run folder."""

import json
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

import eyelib
from eyelib.deployment.coordinator import JOB, NEWS, ORDERS, OUTCOME
from eyelib.deployment.site_work import CLOSED_FORM, TEACHER_HEAD
from eyelib.deployment.study import Study
from eyelib.errors import EyelibError
from eyelib.experiments import records
from eyelib.experiments.improved import Improved
from eyelib.experiments.learners import epoch_share, strategy_for
from eyelib.experiments.method import method_for
from eyelib.federation.apps import pack, run_server, server_app, unpack
from eyelib.federation.strategy import SiteError, StrictFedAvg
from eyelib.fingerprint import Fingerprint
from eyelib.metrics import Tally
from eyelib.models.linear_heads import Sums
from eyelib.models.pretrained import load_vit
from eyelib.models.teacher import teacher_head
from eyelib.rounds import Progress
from eyelib.runs import CHECKPOINT, PREDICTIONS, RunWriter, claim, own_record, write_record
from eyelib.storage import digest, make_private, write_bytes
from eyelib.training import Weights, load_trainable, trainable_weights

PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class Coordinator:
    """`nodes` gives Flower's id for each site's name, in the order of the names."""

    grid: Grid
    context: Context
    study: Study
    nodes: dict[str, int]
    say: Callable[[str], None] = print

    @property
    def settings(self) -> Any:  # noqa: ANN401
        return self.study.settings_of(len(self.nodes))

    def train(self, out: Path) -> None:
        """Run the study into `out`, or resume it there."""
        settings, method = self.settings, method_for(self.settings)
        identity = records.identity(method, {}, {}, Fingerprint(type(method)))
        # Before any site is asked: resuming a private run without `epsilon` would draw out counts.
        own_record(out, identity)
        self._await_sites()
        about = [dict(reply["about"]) for reply in self._fedavg("hello").ask(self.grid, "Joining")]
        with claim(out, identity | {"data": self._describe_data(about)}) as writer:
            if writer.record["status"] == "finished":
                return self.say(f"The run in {out} was finished already.")
            run = {"run": writer.record.setdefault("id", secrets.token_hex(8))}
            write_record(writer.folder, writer.record)
            if settings.has_teacher:
                self._fit_teacher(writer.folder / ".teacher", run)
            held = writer.record["data"]["images"].get("train", 1)
            fedavg = self._fedavg("student", **run, **{"epoch-share": epoch_share(settings, held)})
            fedavg.rule, model = strategy_for(settings), method.model(len(self.study.labels))
            facts = {}
            if isinstance(method, Improved) and method.awaits_closed_form(model):
                facts = method.fit_head(model, self._sums(model, run))
            progress = method.progress(trainable_weights(model), bool(self.study.grades))
            self._rounds(fedavg, progress, writer)
            load_trainable(model, progress.best_weights)
            facts |= method.facts(model, [])
            facts = records.training_facts(model, settings.shape, progress, facts)
            facts |= (
                self._scores(fedavg, progress.best_weights)
                if progress.validates
                else {"metrics": {}}
            )
            columns = ["id", "group", "fold", "label", "predicted"]
            nobody = pd.DataFrame(columns=columns + [f"p_{name}" for name in self.study.labels])
            writer.finish(model, progress, {PREDICTIONS: nobody}, facts | self._about_the_model())
            (writer.folder / ".teacher" / CHECKPOINT).unlink(missing_ok=True)
        return self.say(f"The run is in {out}.")

    def _await_sites(self) -> None:
        deadline = time.monotonic() + 60 * self.study.join_minutes
        before: list[str] = []
        while True:
            online = set(self.grid.get_node_ids())
            if not (absent := [name for name, node in self.nodes.items() if node not in online]):
                return
            if time.monotonic() > deadline:
                raise SiteError(
                    f"{', '.join(absent)} didn't join in {self.study.join_minutes:g} minutes. Run "
                    "this again, and have each site run `eyelib deploy join`."
                )
            if absent != before:
                self.say(f"Waiting for {', '.join(before := absent)}.")
            time.sleep(1)

    def _fedavg(self, stage: str, **more: str | float) -> StrictFedAvg:
        sites = {node: name for name, node in self.nodes.items()}
        fedavg = StrictFedAvg(sites, len(self.study.labels), private=bool(self.settings.epsilon))
        fedavg.timeout = 60 * self.study.round_minutes
        fedavg.config = more | {
            "version": eyelib.__version__,
            "study": self.study.model_dump_json(),
            "nodes": list(map(str, sites)),
            "stage": stage,
        }
        return fedavg

    def _describe_data(self, about: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "name": "deployment",
            "fingerprint": digest(*self.nodes, *(one.get("fingerprint", "") for one in about)),
            "sites": list(self.nodes),
            "classes": self.study.labels,
            "images": {part: sum(one[part] for one in about) for part in PARTS if about[0]},
        }

    def _about_the_model(self) -> dict[str, Any]:
        fundus, graded = self.study.modality == "fundus", bool(self.study.grades)
        read = {"fundus": fundus, "bits": 16, "graded": graded, "views": "one image", "lesions": []}
        stated = self.study.modality
        read["image_kinds"] = ["oct", "fundus", "other"] if stated == "other" else [stated]
        return {"input": read, "hardware": f"{len(self.nodes)} sites' own"}

    def _fit_teacher(self, folder: Path, run: dict[str, str]) -> None:
        settings = self.settings
        with torch.device("meta"):  # only its width is needed here
            width = 2 * load_vit(settings.teacher, settings.teacher_image_size, False).embed_dim
        head = trainable_weights(teacher_head(width, len(self.study.labels)))
        progress = Progress(settings.teacher_rounds, head)
        make_private(folder)
        self._rounds(self._fedavg("teacher", **run), progress, RunWriter(folder, {}))
        self._fedavg(TEACHER_HEAD, **run).ask(self.grid, "Teaching", pack(progress.best_weights))

    def _sums(self, model: torch.nn.Module, run: dict[str, str]) -> list[Sums]:
        """Each site's sums of its features, checked as its weights would be."""
        width, fedavg = len(model.get_buffer("head.running_mean")), self._fedavg(CLOSED_FORM, **run)
        none = Sums.of(torch.zeros(1, width), torch.zeros(1).long(), len(self.study.labels))
        replies = fedavg.ask(self.grid, "The closed form", answer_like=pack(none._asdict()))
        return [Sums(**unpack(reply, "arrays")) for reply in replies]

    def _rounds(self, fedavg: StrictFedAvg, progress: Progress, writer: RunWriter) -> None:
        def end_of_round() -> None:
            writer.checkpoint(progress)
            score = progress.history[-1].get("validation_macro_f1")
            done = f"The {fedavg.config['stage']}'s round {len(progress.history)} is kept"
            self.say(f"{done}." if score is None else f"{done}: validation macro-F1 {score:.3f}.")

        writer.resume(progress)
        server = server_app(fedavg, progress, end_of_round)
        run_server(server, self.grid, self.context, progress, self.say)

    def _scores(self, fedavg: StrictFedAvg, weights: Weights) -> dict[str, Any]:
        replies = fedavg.ask(self.grid, "Scoring", pack(weights))
        confusions = np.array([reply["metrics"]["validation-confusion"] for reply in replies])
        return {
            "metrics": {part: self._scores_of(part, replies) for part in PARTS[1:]},
            "validation_counts": confusions.sum(0)
            .reshape(len(self.study.labels), -1)
            .sum(1)
            .tolist(),
        }

    def _scores_of(self, part: str, replies: list[RecordDict]) -> dict[str, float]:
        counts: list[Any] = [reply["metrics"] for reply in replies]
        confusions = np.array([one[f"{part}-confusion"] for one in counts])
        total = confusions.sum(axis=0).reshape(len(self.study.labels), -1)
        tally = Tally(total, sum(one[f"{part}-loss-sum"] for one in counts))
        # Ranking across sites would need each image's probability, so AUC is a mean within sites.
        aucs = np.array([one[f"{part}-auc"] for one in counts])
        known = confusions.sum(axis=1) * (aucs >= 0)
        auc = float(np.average(aucs, weights=known)) if known.any() else np.nan
        kappa = {"kappa": tally.kappa()} if self.study.grades else {}
        return {"images": int(total.sum()), **tally.scores(), "auc": auc, **kappa}


app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Take orders from the coordinator's command, and leave it word of how the run ended."""
    job = Path(os.environ[JOB])
    orders, failure = json.loads((job / ORDERS).read_bytes()), ""
    with (job / NEWS).open("a", encoding="utf-8", buffering=1) as news:
        study, out = Study(**orders["study"]), Path(orders["out"])
        try:
            Coordinator(grid, context, study, orders["nodes"], partial(print, file=news)).train(out)
        except EyelibError as error:
            failure = str(error)
    write_bytes(job / OUTCOME, failure.encode())
