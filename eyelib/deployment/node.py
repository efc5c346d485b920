"""A site's side: its folder with its key, and its SuperNode."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from eyelib.data.catalogue import load_dataset
from eyelib.deployment.keys import LOOPBACK, PUBLIC_KEY, SITE_KEY, make_key_folder, write_key_pair
from eyelib.deployment.processes import free_port, last_lines, started
from eyelib.deployment.study import CA
from eyelib.errors import EyelibError

SITE = "EYELIB_SITE"  # tells the ClientApp where its data is, outside any of Flower's messages
LOG, SPOKEN, CONNECTED = "supernode.log", "eyelib: ", "SuperNode ID"
STOPPED, GAVE_UP = "This site stopped", "Giving up reconnection"
GIVE_UP_AFTER = 60  # seconds with no coordinator


def init_site(folder: Path) -> Path:
    """Write a key pair, and return the public half's path."""
    make_key_folder(folder)
    write_key_pair(folder)
    return folder / PUBLIC_KEY


@contextmanager
def running_node(
    folder: Path, data: Path, address: str, device: str = "auto", epsilon: float | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """A SuperNode that trains on `data` for the coordinator whose `ca.crt` is in `folder`."""
    folder = folder.resolve()
    if not (folder / SITE_KEY).exists():
        raise EyelibError(f"{folder} has no {SITE_KEY}. Make one with `eyelib deploy key`.")
    if not (folder / CA).exists():
        raise EyelibError(f"{folder} has no {CA}. Get it from the coordinator, and put it there.")
    if epsilon is not None and not epsilon > 0:
        raise EyelibError(f"`--epsilon` can't be {epsilon}. Give a number above 0.")
    load_dataset(data.resolve())  # its problems should show here, with their names
    command = [
        *("flower-supernode", "--superlink", address, "--root-certificates", folder / CA),
        *("--auth-supernode-private-key", folder / SITE_KEY, "--max-wait-time", GIVE_UP_AFTER),
        *("--host", LOOPBACK, "--port", free_port()),
    ]
    place = {"folder": str(folder), "data": str(data.resolve())}
    site = json.dumps(place | {"device": device, "epsilon": epsilon})
    with (
        TemporaryDirectory() as home,
        started(command, Path(home), folder / LOG, **{SITE: site}) as process,
    ):
        yield process


def join(
    folder: Path, data: Path, address: str, device: str = "auto", epsilon: float | None = None
) -> None:
    """Take part until the coordinator has gone, and print what this site does."""
    with (
        running_node(folder, data, address, device, epsilon) as process,
        (folder / LOG).open(encoding="utf-8", errors="replace") as log,
    ):
        connected, stopped, running = False, False, True
        while running:
            time.sleep(0.5)
            running = process.poll() is None
            stopped |= (process.returncode or 0) < 0  # killed
            for line in log.readlines():
                stopped |= STOPPED in line
                running &= GAVE_UP not in line  # Flower then lingers for minutes
                if CONNECTED in line:
                    connected, line = True, f"{SPOKEN}Connected to {address}.\n"
                if line.startswith(SPOKEN):
                    print(line.removeprefix(SPOKEN), end="", flush=True)
    if not connected:
        raise EyelibError(
            f"Couldn't join {address}. The coordinator must be serving there, with this site's "
            f"{PUBLIC_KEY}, and {CA} must be theirs. Flower said:{last_lines(folder / LOG)}"
        )
    if stopped:
        raise EyelibError(
            f"{STOPPED} the run. See above, or {folder / LOG}. Mend it and join again."
        )
    print("Contact has ended. Ask the coordinator whether the run finished, or you should rejoin.")
