"""The deployed apps, with their messages handed over in this process, where they can be read."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Context, RecordDict

from eyelib.commands.predict import predict
from eyelib.data.catalogue import load_dataset
from eyelib.deployment.rehearsal import NAMES, TABLE, set_stage
from eyelib.deployment.server_app import Coordinator
from eyelib.deployment.site import Site
from eyelib.deployment.site_app import site_app
from eyelib.errors import EyelibError
from eyelib.experiments.federated_deit import train
from eyelib.federation.grid import InProcessGrid
from eyelib.runs import load_run

NODES = dict(zip(NAMES, (300, 200, 100), strict=True))


class Tapped(InProcessGrid):
    def __init__(self, stage, lose=lambda message: False):
        folders = {node: stage.root / name for name, node in NODES.items()}
        places = {
            n: {"folder": at, "data": at / TABLE, "device": "cpu"} for n, at in folders.items()
        }
        super().__init__(site_app(lambda context: places[context.node_id]), folders)
        self.stage, self.lose, self.seen, self.places = stage, lose, [], places

    def send_and_receive(self, messages, *, timeout=None):
        replies = super().send_and_receive(messages)
        self.seen += [*messages, *replies]
        return [one for asked, one in zip(messages, replies, strict=True) if not self.lose(asked)]

    def train(self, out):
        Coordinator(self, Context(1, 0, {}, RecordDict(), {}), self.stage.study, NODES).train(out)
        return load_run(out)

    def words(self):
        """All that was sent but the arrays' values."""
        records = [r for m in self.seen if m.has_content() for r in m.content.values()]
        errors = [message.error.reason for message in self.seen if message.has_error()]
        return str(
            [errors, [list(r) if hasattr(r, "to_numpy_ndarrays") else dict(r) for r in records]]
        )


@pytest.fixture(scope="module")
def own(clinic):
    manifest = load_dataset(clinic)
    manifest.table.pop("site")
    return manifest


@pytest.mark.parametrize(
    "named",
    [{"strategy": "fedadam"}, {"strategy": "fedprox", "loss": "focal"}, {"strategy": "exact_lora"}],
    ids=str,
)
def test_a_broken_run_resumes_to_the_simulations_weights_and_sends_nothing_private(
    own, tmp_path, named
):
    stage = set_stage(tmp_path, own, "smoke", {"precision": "float32", **named})
    for table in tmp_path.glob(f"*/{TABLE}"):
        rows = pd.read_csv(table, dtype=str, na_filter=False)
        rows.assign(patient="Zebedee" + rows["patient"]).to_csv(table, index=False)

    def second_round_of_site_2(message):
        config = message.content["config"]
        return (config["stage"], config["server-round"], message.metadata.dst_node_id) == (
            "student",
            2,
            200,
        )

    with pytest.raises(EyelibError, match="Round 2 stopped: site 2 didn't reply"):
        (first := Tapped(stage, second_round_of_site_2)).train(tmp_path / "run")
    run = (second := Tapped(stage)).train(tmp_path / "run")
    simulated = train(own, stage.study.settings_of(3).but(device="cpu"), tmp_path / "simulated")
    torch.testing.assert_close(run.weights(), load_run(tmp_path / "simulated").weights())
    for part in ("validation", "test"):
        for name in ("images", "accuracy", "macro_f1", "loss"):
            assert run.record["metrics"][part][name] == pytest.approx(simulated.scores(part)[name])

    messages = [message for message in first.seen + second.seen if message.has_content()]
    arrays = {n: tuple(a.shape) for m in messages for n, a in m.content.get("arrays", {}).items()}
    weights = {name: tuple(tensor.shape) for name, tensor in run.weights().items()}
    assert arrays == weights | {"1.weight": (3, 128), "1.bias": (3,)}  # and the teacher's head
    kept = "".join(path.read_text() for path in run.folder.glob("*.[cj]s*"))
    for private in ("Zebedee", tmp_path.name, own.root.name, ".jpg", own.checksums[0]):
        assert private not in first.words() + second.words() + kept
    assert run.predictions.empty
    tested = simulated.predictions("test").head(3)
    done = predict(run.folder, [str(own.root / name) for name in tested["id"]], tmp_path / "p.csv")
    np.testing.assert_allclose(done.table.filter(regex="^p_"), tested.filter(regex="^p_"), 1e-4)


def test_sites_with_other_labels_or_lost_files_are_refused_by_name(own, tmp_path, capsys):
    stage = set_stage(tmp_path, own, "smoke", {})
    for name, (old, new) in {"site 1": (".jpg", ".gone"), "site 3": (",NA,", ",Zebedee,")}.items():
        table = tmp_path / name / TABLE
        table.write_text(table.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(EyelibError, match=r"(?s)site 1 failed \(DataError.*site 3 .*labels aren't"):
        (grid := Tapped(stage)).train(tmp_path / "run")
    assert "Zebedee" not in grid.words()
    assert "add them to `leave_out`: Zebedee" in capsys.readouterr().out


def test_a_private_deployment_sends_no_count_and_each_site_keeps_its_ledger(own, tmp_path):
    stage = set_stage(tmp_path, own, "smoke", {"epsilon": "3", "local_epochs": "1"})
    run = (grid := Tapped(stage)).train(tmp_path / "run")
    replies = [m.content for m in grid.seen if m.metadata.src_node_id in NODES.values()]
    said = [dict(own) for reply in replies for name, own in reply.items() if name != "arrays"]
    assert said == [{}] * 3 + [{"num-examples": 1}] * 6
    assert (run.record["metrics"], run.record["data"]["images"]) == ({}, {})
    assert 2.9 < run.record["privacy"]["epsilon"] <= 3
    ledgers = [json.loads(path.read_bytes()) for path in tmp_path.glob("site*/runs/*/ledger*")]
    assert ledgers == [{"steps": 8}] * 3

    careless = Tapped(replace(stage, study=stage.study.model_copy(update={"settings": {}})))
    with pytest.raises(EyelibError, match="`epsilon`: 3.0 there"):
        careless.train(tmp_path / "run")
    assert careless.seen == []
    careless.places[200]["epsilon"] = 5
    with pytest.raises(EyelibError, match="site 2 .* only with an `epsilon` of 5"):
        careless.train(tmp_path / "another")


def test_a_site_splits_by_patient_and_trains_on_a_class_too_rare_to_split(own, tmp_path):
    stage = set_stage(tmp_path, own, "smoke", {})
    table = own.table.assign(image=own.paths)
    rare = table["patient"] == table["patient"][table["label"] == "=1+1"].iloc[0]
    table[rare | (table["label"] == "AMD & co")].to_csv(tmp_path / "own.csv", index=False)
    site = Site(tmp_path, tmp_path / "own.csv", stage.study, stage.study.settings_of(3))
    rows = site.manifest.table.assign(part=site.parts)
    assert site.manifest.classes == own.classes
    assert (rows.groupby("patient")["part"].nunique() == 1).all()
    assert pd.crosstab(rows["label"], rows["part"]).gt(0).sum(axis=1).tolist() == [1, 3]


@pytest.mark.parametrize("data", ["scans", "photographs"])
def test_the_improved_recipe_deploys_as_it_simulates_and_sends_only_sums_more(own, tmp_path, data):
    if data == "photographs":
        own = load_dataset("phantom", True, "deepdrid").photographs
    stage = set_stage(tmp_path, own, "smoke", {"recipe": "improved", "precision": "float32"})
    run = (grid := Tapped(stage)).train(tmp_path / "run")
    train(own, stage.study.settings_of(3).but(device="cpu"), tmp_path / "simulated")
    simulated = load_run(tmp_path / "simulated")
    torch.testing.assert_close(run.weights(), simulated.weights(), atol=1e-4, rtol=1e-3)
    assert run.record["bytes"]["closed form"] == simulated.record["bytes"]["closed form"]
    sent = {name for m in grid.seen if m.has_content() for name in m.content.get("arrays", {})}
    assert sent - set(run.weights()) == {"counts", "totals", "products"}
    done = predict(run.folder, own.root / simulated.predictions["id"][0], answer_all=True)
    expected = simulated.predictions.filter(regex="^p_")[:1]
    np.testing.assert_allclose(done.table.filter(regex="^p_"), expected, atol=1e-3)
