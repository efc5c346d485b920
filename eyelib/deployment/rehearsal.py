"""A whole deployment on loopback: real processes, throw-away keys, and three sites."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from eyelib.data.manifest import Manifest
from eyelib.data.survey import modality_of
from eyelib.deployment.coordinator import init_coordinator, running_link
from eyelib.deployment.keys import LOOPBACK
from eyelib.deployment.node import LOG, init_site, running_node
from eyelib.deployment.processes import free_port, last_lines
from eyelib.deployment.study import CA, SITES, STUDY, Study, read_study
from eyelib.errors import EyelibError
from eyelib.experiments.cohort import cohort_table
from eyelib.storage import refuse_filled, write_bytes

NAMES = ("site 1", "site 2", "site 3")
TABLE = "images.csv"


@dataclass(frozen=True)
class Stage:
    """A coordinator's folder and each site's, all under `root`."""

    root: Path
    study: Study

    @property
    def coordinator(self) -> Path:
        return self.root / "coordinator"

    @contextmanager
    def node(self, name: str) -> Iterator["subprocess.Popen[bytes]"]:
        """One site's SuperNode."""
        with running_node(self.root / name, self.root / name / TABLE, self.study.address) as node:
            yield node


def set_stage(root: Path, manifest: Manifest, size: str, settings: dict[str, str]) -> Stage:
    """Deal `manifest` as chapter 6 would among three sites, each with a table and a key."""
    stated = {
        "address": f"{LOOPBACK}:{free_port()}",
        "grades" if manifest.grades else "classes": manifest.classes,
        "modality": modality_of(manifest),
        "size": size,
        "settings": settings,
    }
    init_coordinator(root / "coordinator", str(stated["address"]))
    write_bytes(root / "coordinator" / STUDY, yaml.safe_dump(stated).encode())
    stage = Stage(root, read_study(root / "coordinator"))
    unsited = replace(manifest, table=manifest.table.drop(columns="site", errors="ignore"))
    cohort = cohort_table(unsited, stage.study.settings_of(len(NAMES)))
    tested = cohort["group"].where(cohort["part"] == "test").rank(method="dense")
    sites = (tested % len(NAMES) + 1).fillna(cohort["site"])
    table = cohort.assign(image=manifest.paths, patient=cohort["group"], split=cohort["part"])
    for number, name in enumerate(NAMES, 1):
        shutil.copy(init_site(root / name), stage.coordinator / SITES / f"{name}.pub")
        shutil.copy(stage.coordinator / CA, root / name)
        own = table[sites == number][["image", "label", "patient", "split"]]
        write_bytes(root / name / TABLE, own.to_csv(index=False).encode())
        about = f"modality: {stage.study.modality}\nbits: {manifest.bits}\nsurround: any\n"
        write_bytes((root / name / TABLE).with_suffix(".yml"), about.encode())
    return stage


def rehearse(manifest: Manifest, out: Path, size: str, settings: dict[str, str]) -> None:
    """Train into the new folder `out`. The sites' memory is thrown away, so it can't resume."""
    refuse_filled(out, "A rehearsal needs a new `--out`.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // len(NAMES))))
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        stage = set_stage(root, manifest.photographs, size, settings)
        link = stack.enter_context(running_link(stage.coordinator))
        nodes = {name: stack.enter_context(stage.node(name)) for name in NAMES}

        def watch() -> None:
            for name, node in nodes.items():
                if node.poll() is not None:
                    raise EyelibError(f"The SuperNode of {name} ended.")

        try:
            link.run(out, watch)
        except EyelibError as error:  # the logs are about to be deleted
            logs = (f"\n\n{name}:{last_lines(root / name / LOG)}" for name in NAMES)
            raise EyelibError(f"The rehearsal failed. {error}{''.join(logs)}") from None
