"""A stranger, a killed site and bad input, against Flower's real processes on loopback."""

import shutil
import ssl
import time
from http.client import HTTPSConnection

import psutil
import pytest

from eyelib.cli import main
from eyelib.deployment import rehearsal
from eyelib.deployment.coordinator import NEWS, running_link
from eyelib.deployment.node import LOG, join
from eyelib.deployment.rehearsal import TABLE, set_stage
from eyelib.errors import EyelibError
from eyelib.runs import load_run


def test_a_stranger_is_refused_and_a_killed_site_stops_a_run_that_then_resumes(phantom, tmp_path):
    # Private rounds have one message each, which keeps this short.
    stage = set_stage(tmp_path, phantom, "smoke", {"epsilon": "8", "local_epochs": "1"})
    for unregistered in ("site 2", "site 3"):
        (stage.coordinator / "sites" / f"{unregistered}.pub").unlink()
    killed = []

    def kill_in_round_2():
        if not killed and (tmp_path / "site 1" / LOG).read_text().count("Receiving: train") == 2:
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(True)]:
                process.kill()
            killed.append(time.monotonic())
        assert not killed or time.monotonic() - killed[0] < 300, "it would wait for hours"

    with running_link(stage.coordinator) as link, stage.node("site 1") as node:
        with pytest.raises(EyelibError, match="Couldn't join"):
            join(tmp_path / "site 2", tmp_path / "site 2" / TABLE, stage.study.address)
        trusting = ssl.create_default_context(cafile=stage.coordinator / "ca.crt")
        gate = HTTPSConnection(stage.study.address, context=trusting)
        gate.request("POST", "/v1/control/list-runs")
        assert gate.getresponse().status == 403
        with pytest.raises(EyelibError, match="Round 2 stopped: site 1 (didn't reply|failed)"):
            link.run(tmp_path / "run", kill_in_round_2)
    with running_link(stage.coordinator) as link, stage.node("site 1"):
        link.run(tmp_path / "run")
        news = (link.home / NEWS).read_text()
    assert ("round 1" in news, "round 2" in news) == (False, True)
    assert load_run(tmp_path / "run").history["round"].tolist() == [1, 2]


def test_a_site_gives_up_when_no_coordinator_is_there(phantom, tmp_path, monkeypatch):
    monkeypatch.setattr("eyelib.deployment.node.GIVE_UP_AFTER", 1)
    address = set_stage(tmp_path, phantom, "smoke", {}).study.address
    with pytest.raises(EyelibError, match="Couldn't join"):
        join(tmp_path / "site 1", tmp_path / "site 1" / TABLE, address)


def test_keys_are_never_replaced_and_a_bad_study_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    hub, site, out = (str(tmp_path / name) for name in ("hub", "site", "run"))
    for expected in (0, 1):
        assert main(["deploy", "init", hub, "--address", "localhost:9"]) == expected
        assert main(["deploy", "key", site]) == expected
    assert main(["deploy", "serve", hub, "--out", out]) == 1
    assert "has no key" in capsys.readouterr().err
    shutil.copy(tmp_path / "site/site.pub", tmp_path / "hub/sites/North.pub")
    with (tmp_path / "hub/study.yml").open("a") as study:
        study.write("  ruonds: 3\n")
    assert main(["deploy", "serve", hub, "--out", out]) == 1
    assert "Did you mean 'rounds'" in capsys.readouterr().err


def test_a_rehearsal_that_fails_exits_with_1_and_leaves_no_process(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(rehearsal, "NAMES", ("site 1",))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before, out = psutil.Process().children(recursive=True), tmp_path / "run"
    (out / ".git").mkdir(parents=True)  # which only the ServerApp objects to
    assert main(["rehearse", "--size", "smoke", "--out", str(out)]) == 1
    assert "isn't a run folder" in capsys.readouterr().err
    assert psutil.Process().children(recursive=True) == before
