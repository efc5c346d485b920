import hashlib
import io
import zipfile
from http.server import BaseHTTPRequestHandler

import pytest
from filelock import FileLock

from eyelib.cli import main
from eyelib.data.public import download
from eyelib.data.public.download import Source, fetch
from eyelib.errors import EyelibError


@pytest.fixture
def publisher(serve, tmp_path, monkeypatch):
    """A loopback server in OCTDL's place. Set its `fault` to make it misbehave."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("OCTDL/AMD/amd_1_1.jpg", b"scan" * 50_000)
    content = buffer.getvalue()

    class Publisher(BaseHTTPRequestHandler):
        fault, requests = None, 0

        def do_GET(self):
            Publisher.requests += 1
            self.send_response(404 if self.fault == "gone" else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            bodies = {"cut": content[:1000], "altered": content[::-1], "gone": b""}
            self.wfile.write(bodies.get(self.fault, content))

    checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
    source = Source(f"{serve(Publisher)}/OCTDL.zip", checksum, "its home page", "Cite it.")
    monkeypatch.setattr(download, "SOURCES", {"octdl": source})
    monkeypatch.setenv("EYELIB_DATA", str(tmp_path))
    return Publisher


def kept(folder):
    return [path.name for path in folder.iterdir() if path.suffix != ".lock"]


def test_fetch_unpacks_once_with_a_progress_bar_and_the_credit(publisher, tmp_path, capsys):
    assert main(["fetch", "octdl"]) == main(["fetch", "octdl"]) == 0
    assert (tmp_path / "octdl/OCTDL/AMD/amd_1_1.jpg").read_bytes() == b"scan" * 50_000
    assert (publisher.requests, kept(tmp_path)) == (1, ["octdl"])
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert "Cite it." in printed.out


@pytest.mark.parametrize("fault", ["cut", "altered", "gone"])
def test_a_failed_download_leaves_nothing_and_can_be_repeated(publisher, tmp_path, fault):
    publisher.fault = fault
    with pytest.raises(EyelibError, match=r"(?s)Nothing was kept.*its home page"):
        fetch("octdl")
    assert kept(tmp_path) == []
    publisher.fault = None
    assert (fetch("octdl") / "OCTDL/AMD").is_dir()


def test_ctrl_c_while_unpacking_leaves_no_folder(publisher, tmp_path, monkeypatch):
    def unpack_a_little(archive, folder):
        (folder / "OCTDL").mkdir(parents=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(zipfile.ZipFile, "extractall", unpack_a_little)
    assert main(["fetch", "octdl"]) == 130
    assert kept(tmp_path) == []


def test_what_a_killed_download_left_is_cleared(publisher, tmp_path):
    (tmp_path / ".octdl.partial/unpacked/stale").mkdir(parents=True)
    assert kept(fetch("octdl")) == ["OCTDL"]
    assert kept(tmp_path) == ["octdl"]


def test_a_second_fetch_at_once_is_refused(publisher, tmp_path):
    with FileLock(tmp_path / ".octdl.lock"), pytest.raises(EyelibError, match="Another process"):
        fetch("octdl")
