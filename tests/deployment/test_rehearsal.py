"""A whole deployment, in real processes on loopback."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import torch

from eyelib.experiments.federated_deit import train
from eyelib.runs import load_run

EYELIB = [sys.executable, "-c", "import sys, eyelib.cli; sys.exit(eyelib.cli.main())"]


def test_a_rehearsal_gives_the_simulations_bits_and_leaves_no_process(phantom, smoke, tmp_path):
    changes = ["--set", "rounds", "1", "--set", "alpha", "1"]
    command = [*EYELIB, "rehearse", "--size", "smoke", "--out", tmp_path / "run", *changes]
    marked = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=os.environ | marked | {"REHEARSAL": str(tmp_path)}, check=True)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            assert process.environ().get("REHEARSAL") != str(tmp_path)
    train(phantom, smoke.but(rounds=1, alpha=1), tmp_path / "simulated")
    deployed, simulated = (load_run(tmp_path / name).weights() for name in ("run", "simulated"))
    torch.testing.assert_close(deployed, simulated, rtol=0, atol=0)
