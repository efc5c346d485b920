"""Tests use their own cache and data folders, drawn images, and servers of their own."""

import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from eyelib.data.batches import Examples
from eyelib.data.catalogue import load_dataset
from eyelib.experiments.settings import settings_for
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.runs import RunWriter
from eyelib.training import Task, trainable_weights


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("EYELIB_CACHE", "EYELIB_DATA"):
            patch.setenv(variable, str(tmp_path_factory.mktemp(variable.lower())))
        patch.setenv("MPLBACKEND", "agg")
        yield


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def phantom(own_folders):
    return load_dataset("phantom", small_phantom=True)


@pytest.fixture(scope="session")
def smoke():
    return settings_for("smoke", device="cpu", clients=3)


@pytest.fixture(scope="session")
def eyes(own_folders):
    return load_dataset("phantom", small_phantom=True, real="idrid")


@pytest.fixture(scope="session")
def smoke_two_view():
    return two_view_settings("smoke", device="cpu", precision="float32", clients=2)


@pytest.fixture(scope="session")
def save_dicom():
    def save(path, pixels, kind="MONOCHROME2", bits=8, **tags):
        file = pydicom.Dataset()
        file.SOPClassUID = pydicom.uid.OphthalmicTomographyImageStorage
        file.set_pixel_data(np.ascontiguousarray(pixels), kind, bits)
        file.update(tags)
        file.save_as(path, enforce_file_format=True)

    return save


@pytest.fixture(scope="session")
def clinic(phantom, save_dicom, tmp_path_factory):
    """A user's table of scans, with the name Zebedee in file names, ids, EXIF and DICOM tags."""
    root, lines = tmp_path_factory.mktemp("clinic é"), ["Image;Label;Patient;Site"]
    exif = Image.Exif()
    exif[0x013B] = "Zebedee"
    for row, scan in phantom.table.iterrows():
        name = f"Zebedee {row}.{'jpg' if row % 4 else 'dcm'}"
        with Image.open(phantom.paths[row]) as image:
            if row % 4:
                image.save(root / name, exif=exif, quality=95)
            else:
                save_dicom(root / name, np.asarray(image), PatientName="Zebedee")
        label = {"NO": "NA", "DME": "=1+1"}.get(scan["label"], "AMD & co")
        lines.append(f"{name};{label};Zebedee-{scan['patient']};{scan['site']}")
    (root / "scans.csv").write_text("\n".join(lines), encoding="utf-8")
    return root / "scans.csv"


@pytest.fixture(scope="session")
def eye_clinic(eyes, tmp_path_factory):
    """A user's table of two views and YOLO boxes, with three grades out of the alphabet's order."""
    root, lines = tmp_path_factory.mktemp("eye-clinic"), ["macula,disc,label,patient,boxes"]
    for row, eye in eyes.table.iterrows():
        names = [f"Zebedee {row} {view}.jpg" for view in eyes.views]
        for name, view in zip(names, eyes.views, strict=True):
            (root / name).write_bytes((eyes.root / eye[view]).read_bytes())
        own = eyes.boxes[eyes.boxes["id"] == eye["macula"]].to_numpy()[:, 1:]
        own = own[((own[:, 1:] > 0) & (own[:, 1:] < 1)).all(axis=1)]  # in the macula's view
        marks = [f"{k} {(a + c) / 2} {(b + d) / 2} {c - a} {d - b}" for k, a, b, c, d in own]
        (root / f"Zebedee {row}.txt").write_text("\n".join(marks))
        grade = ["none", "mild", "mild", "bad", "bad"][int(eye["label"])]
        boxes = f"Zebedee {row}.txt" * eye["annotated"]
        lines.append(",".join([*names, grade, f"Zebedee-{eye['patient']}", boxes]))
    (root / "eyes.csv").write_text("\n".join(lines))
    (root / "eyes.yml").write_text("grades: [none, mild, bad]\nlesions: [yellow, red]")
    return root / "eyes.csv"


@pytest.fixture(scope="session")
def same_bits():
    def compare(first, second):
        ours, theirs = trainable_weights(first.model), trainable_weights(second.model)
        return all(torch.equal(ours[name], theirs[name]) for name in ours | theirs)

    return compare


@pytest.fixture(scope="session")
def interrupt():
    """Call a function that trains, and stop it once its first round is saved."""

    def call(function, *arguments, **options):
        def save_and_stop(*given, save=RunWriter.checkpoint):
            save(*given)
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunWriter, "checkpoint", save_and_stop)
            with pytest.raises(KeyboardInterrupt):
                function(*arguments, **options)

    return call


@pytest.fixture
def draw(tmp_path):
    """Save a different picture of noise under each name, and return the folder."""
    random = np.random.default_rng(0)

    def save(*names, root=tmp_path):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (40, 48, 3), dtype=np.uint8)).save(root / name)
        return root

    return save


@pytest.fixture
def linear_task():
    """Make a task of 60 points in three classes, which a linear model can learn."""

    def make():
        random = np.random.default_rng(0)
        labels = np.arange(60) % 3
        points = torch.tensor(3 * np.eye(3)[labels] + random.normal(size=(60, 3))).float()
        model = torch.nn.Linear(3, 3)
        for weights in model.parameters():
            torch.nn.init.zeros_(weights)
        return Task(model, Examples(points, labels), lambda z, y: cross_entropy(z, y.labels))

    return make


@pytest.fixture
def serve(monkeypatch):
    """Serve a request handler on loopback, and return its address."""
    servers = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(handler):
        handler.log_message = lambda *arguments: None
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.02], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
