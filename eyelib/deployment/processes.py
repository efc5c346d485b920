"""Start Flower's programs, and leave none of their processes behind."""

import os
import socket
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from eyelib.deployment.keys import LOOPBACK

SCRIPTS = Path(sysconfig.get_path("scripts"))
GRACE = 3  # seconds between asking a process to end and killing it


@contextmanager
def started(
    command: Sequence[object], home: Path, log: Path, **variables: str
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a program with its output in `log`, and Flower's own files in `home`."""
    environment = os.environ | variables
    environment |= {
        "FLWR_HOME": str(home),
        "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}",  # they start each other by name
        "no_proxy": f"{LOOPBACK},{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }
    arguments = [str(SCRIPTS / str(command[0])), *map(str, command[1:])]
    with log.open("wb") as file:
        process = subprocess.Popen(
            arguments, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            _end(psutil.Process(process.pid))
        process.wait()


def free_port() -> int:
    """A port that nothing on loopback uses now."""
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def last_lines(log: Path, count: int = 8) -> str:
    """The end of a log, for an error message."""
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return "".join(f"\n    {line}" for line in lines[-count:])


def _end(process: psutil.Process) -> None:
    family = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    for signal in (psutil.Process.terminate, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                signal(member)
        family = psutil.wait_procs(family, GRACE)[1]
