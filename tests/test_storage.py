import os

import pytest

from eyelib.errors import EyelibError
from eyelib.storage import write_bytes


def test_a_file_that_windows_holds_open_is_fine_only_if_it_is_the_same(tmp_path, monkeypatch):
    def in_use(*paths):
        raise PermissionError(13, "Access is denied")

    write_bytes(tmp_path / "cached", b"same")
    monkeypatch.setattr(os, "replace", in_use)
    write_bytes(tmp_path / "cached", b"same")
    with pytest.raises(EyelibError, match="Access is denied"):
        write_bytes(tmp_path / "cached", b"else")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"same"]
