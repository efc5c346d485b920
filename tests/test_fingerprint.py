import os
import shutil
import subprocess
import sys

import pytest
import torch

from eyelib import fit
from eyelib.data import framing, fundus, views
from eyelib.errors import EyelibError
from eyelib.fingerprint import Fingerprint, fingerprint

CELL = """
SCALE = {scale}
def helper(x):
    return x {sign} 1  {comment}
def loss(x):
    return SCALE * helper(x).real
"""
IN_A_NEW_PROCESS = """
import sys, eyelib
from eyelib.experiments import {first}, federated_deit, two_view
from eyelib.fingerprint import Fingerprint, fingerprint
code = Fingerprint(eyelib.fit, federated_deit.FederatedDeiT, two_view.TwoView)
print(code.digest, code.own, flush=True)
if sys.argv[1:]:
    open(eyelib.losses.__file__, "a").write("# edited")
    code.refuse_stale()
"""


def defined(scale=2, sign="+", comment=""):
    exec(CELL.format(scale=scale, sign=sign, comment=comment), namespace := {})
    return namespace["loss"]


def test_a_digest_follows_helpers_and_globals_but_not_comments():
    assert fingerprint(defined()) == fingerprint(defined(comment="# a remark"))
    assert len({fingerprint(one) for one in (defined(), defined(scale=3), defined(sign="-"))}) == 3
    (loss := defined()).__globals__["real"] = "a variable that only shares an attribute's name"
    assert fingerprint(loss) == fingerprint(defined())
    assert Fingerprint(defined()).own == {"loss", "helper"}


def test_a_digest_follows_closures_weights_and_options_but_not_the_mode():
    def scaled(factor):
        return lambda x: factor * x

    assert fingerprint(scaled(1)) == fingerprint(scaled(1)) != fingerprint(scaled(2))
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.1))
    digests = [fingerprint(model.train())]
    assert fingerprint(model.eval()) == digests[0]
    for edit in (model[0].bias.data.zero_, lambda: setattr(model[1], "p", 0.2), model.double):
        edit()
        digests.append(fingerprint(model))
    assert len(set(digests)) == 4


def test_eyelibs_digest_is_the_same_in_any_process_and_an_edit_needs_a_restart(
    repository, tmp_path
):
    shutil.copytree(repository / "eyelib", tmp_path / "eyelib")
    results = [
        subprocess.run(
            [sys.executable, "-c", IN_A_NEW_PROCESS.format(first=first), *edit],
            cwd=folder,
            env=os.environ | {"PYTHONHASHSEED": str(len(first))},
            capture_output=True,
            text=True,
        )
        for first, folder, edit in [("private", repository, []), ("cohort", tmp_path, ["edit"])]
    ]
    assert results[0].stdout == results[1].stdout
    assert results[0].stdout.endswith(" set()\n")
    assert "losses.py has changed since it was imported" in results[1].stderr


def test_a_patch_that_would_be_missed_is_refused(phantom, smoke, monkeypatch):
    monkeypatch.setattr("eyelib.models.teacher.teacher_head", lambda *_: None)
    with pytest.raises(EyelibError, match="Replace eyelib.experiments.teaching.teacher_head too"):
        fit(phantom, smoke)


def test_decoded_views_follow_a_patch(eyes, monkeypatch):
    few = type(eyes)(eyes.name, eyes.root, eyes.table[:2], fundus=True)
    assert views.load_views(few, 32, "none").images.any()
    for module in (fundus, framing):
        monkeypatch.setattr(module, "enhance", lambda image, how: image.point(lambda _: 0))
    assert not views.load_views(few, 32, "none").images.any()
