"""A way from each built page to Google Colab, once `_config.yml` gives the repository's address."""

import re
from pathlib import Path

import yaml

from eyelib.errors import EyelibError

# Pinning what is there makes pip stop, and not swap Colab's build of PyTorch for another.
INSTALL = """\
from importlib.metadata import version
keep = f"torch=={version('torch')} torchvision=={version('torchvision')}"
%pip install -q git+ADDRESS {keep}\
"""
NOTE = """\
<details>
<summary>Run this chapter on Colab</summary>

[Open it]({link}), and run this in a new first cell. Restart the session if Colab asks.

```python
{install}
```

</details>"""


def repository_address(project: Path) -> str:
    """`repository: url` in the book's `_config.yml`, which may be empty."""
    config = yaml.safe_load((project / "_config.yml").read_bytes())
    address = str((config.get("repository") or {}).get("url") or "").rstrip("/")
    if address and not re.fullmatch(r"https://github\.com/[\w.-]+/[\w.-]+", address):
        raise EyelibError(
            f"`repository: url` in _config.yml is '{address}'. Colab needs one like "
            "https://github.com/OWNER/NAME. Correct it, or leave it empty."
        )
    return address.removesuffix(".git")


def colab_note(address: str, notebook: str) -> str:
    """Markdown for the top of a chapter's page."""
    home = address.replace("github.com", "colab.research.google.com/github")
    link = f"{home}/blob/main/notebooks/{notebook}"
    return NOTE.format(link=link, install=INSTALL.replace("ADDRESS", address))
