"""The coordinator's side: its folder, its SuperLink, and a run from start to end."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from eyelib.deployment.gate import open_gate
from eyelib.deployment.keys import (
    CERTIFICATE,
    LOOPBACK,
    SERVER_KEY,
    check_certificate,
    make_key_folder,
    write_certificates,
)
from eyelib.deployment.processes import free_port, last_lines, started
from eyelib.deployment.study import CA, SITES, STUDY, TEMPLATE, Study, read_study
from eyelib.errors import EyelibError
from eyelib.storage import write_bytes

JOB = "EYELIB_JOB"  # names the folder through which the ServerApp gets its orders and reports
ORDERS, NEWS, OUTCOME = "orders.json", "news.txt", "outcome.txt"
CONNECTION = "eyelib"
START_WITHIN = 120  # seconds
# Each message gets a new process, whose imports the usual garbage collection slows by a third.
STUB = "import gc\ngc.set_threshold(100_000)\nfrom eyelib.deployment import {0}\napp = {0}.app\n"
# Flower sends this to the sites. It only names the apps in their own installed eyelib.
APP = {
    "pyproject.toml": """\
[project]
name = "eyelib-study"
version = "1.0.0"
[tool.flwr.app]
publisher = "eyelib"
[tool.flwr.app.components]
serverapp = "server:app"
clientapp = "client:app"
""",
    "server.py": STUB.format("server_app"),
    "client.py": STUB.format("site_app"),
}


def init_coordinator(folder: Path, address: str) -> None:
    """Write certificates, a study to edit, and a folder for the sites' public keys."""
    try:
        Study(address=address, classes=["a", "b"], modality="other")
    except ValidationError:
        raise EyelibError(f"The address can't be '{address}'. Write HOST:PORT, in ASCII.") from None
    make_key_folder(folder)
    (folder / SITES).mkdir()
    write_certificates(folder, address.rpartition(":")[0])
    write_bytes(folder / STUDY, TEMPLATE.format(address=address).encode())


@dataclass(frozen=True)
class Link:
    """A running SuperLink, with every site's key registered."""

    home: Path
    process: "subprocess.Popen[bytes]"
    study: Study
    nodes: dict[str, int]

    def run(self, out: Path, watch: Callable[[], None] = lambda: None) -> None:
        """Train into `out`, or resume there, and print the news. `watch` is called meanwhile."""
        orders = {"study": self.study.model_dump(), "nodes": self.nodes, "out": str(out.resolve())}
        write_bytes(self.home / ORDERS, json.dumps(orders).encode())
        write_bytes(self.home / NEWS, b"")
        (self.home / OUTCOME).unlink(missing_ok=True)
        log, command = self.home / "run.log", ["flwr", "run", self.home / "app", CONNECTION]
        with (
            started([*command, "--stream"], self.home, log) as streaming,
            (self.home / NEWS).open(encoding="utf-8") as news,
        ):
            # `flwr run` exits with 0 even if the run fails, so the ServerApp leaves word itself.
            while not (self.home / OUTCOME).exists():
                if streaming.poll() is not None or self.process.poll() is not None:
                    break
                print(news.read(), end="", flush=True)
                watch()
                time.sleep(0.5)
            print(news.read(), end="", flush=True)
        if not (self.home / OUTCOME).exists():
            raise EyelibError(f"Flower stopped. Run this again to resume.{last_lines(log)}")
        if error := (self.home / OUTCOME).read_text(encoding="utf-8"):
            raise EyelibError(error)


@contextmanager
def running_link(folder: Path, listen: str | None = None) -> Iterator[Link]:
    """Open the study in `folder` to its sites, with TLS, and to their keys alone."""
    folder = folder.resolve()
    study, keys = read_study(folder), sorted((folder / SITES).glob("[!.]*.pub"))
    if not keys:
        raise EyelibError(f"{folder / SITES} has no key. Put each site's there, as NAME.pub.")
    if missing := [name for name in (CA, CERTIFICATE, SERVER_KEY) if not (folder / name).exists()]:
        raise EyelibError(f"{folder} lacks {missing[0]}. Begin again with `eyelib deploy init`.")
    host, _, public = study.address.rpartition(":")
    check_certificate(folder, host)
    study.settings_of(len(keys))  # a bad setting should stop this before any site joins
    with ExitStack() as stack:
        home, port = Path(stack.enter_context(TemporaryDirectory())), free_port()
        _write_flowers_files(home, port, folder / CA)
        command = [
            *("flower-superlink", "--host", LOOPBACK, "--port", port, "--enable-supernode-auth"),
            *("--ssl-ca-certfile", folder / CA, "--ssl-certfile", folder / CERTIFICATE),
            *("--ssl-keyfile", folder / SERVER_KEY, "--disable-runtime-dependency-installation"),
        ]
        log = folder / "superlink.log"
        process = stack.enter_context(started(command, home, log, **{JOB: str(home)}))
        _await_port(port, process, log)
        nodes = {key.stem: _register(key, home) for key in sorted(keys, key=lambda key: key.stem)}
        stack.enter_context(open_gate(folder, listen or host, int(public), port))
        yield Link(home, process, study, nodes)


def _write_flowers_files(home: Path, port: int, authority: Path) -> None:
    (home / "app").mkdir()
    for name, text in APP.items():
        write_bytes(home / "app" / name, text.encode())
    path = json.dumps(str(authority), ensure_ascii=False)
    config = (
        f'[superlink.{CONNECTION}]\naddress = "{LOOPBACK}:{port}"\nroot-certificates = {path}\n'
    )
    write_bytes(home / "config.toml", config.encode())


def _await_port(port: int, process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + START_WITHIN
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((LOOPBACK, port), 1):
            return
        time.sleep(0.2)
    raise EyelibError(f"Flower's SuperLink didn't start. See {log}:{last_lines(log)}")


def _register(key: Path, home: Path) -> int:
    log = home / "register.log"
    command = ["flwr", "supernode", "register", key, CONNECTION, "--format", "json"]
    with started(command, home, log) as process:
        process.wait(START_WITHIN)
    try:
        return int(json.loads(log.read_bytes())["node-id"])
    except (ValueError, KeyError):
        raise EyelibError(
            f"Flower refused {key}. It must be one site's `site.pub`, unlike any other site's."
            + last_lines(log)
        ) from None
