"""The package's imports run one way."""

import re
import subprocess
import sys

import eyelib

# A module may import from its own layer and from those before it.
LAYERS = [
    "__init__ errors storage cache fingerprint threads devices",
    "data models",
    "losses box_losses metrics box_metrics intervals resampling fold_tests calibration diagnostic",
    "swarm explain",
    "training rounds privacy",
    "federation lineage migrations run_checks runs recorded",
    "experiments",
    "deployment reproduction",
    "plots",
    "commands book",
    "cli",
]
ONLY_USERS = {
    "peft": {"models/lora.py"},
    "pyswarms": {"swarm.py"},
    "pytorch_grad_cam": {"explain/gradcam.py"},
    "opacus": {"privacy.py"},
    "pydicom": {"data/dicom.py"},
    "transformers": {"models/baselines.py"},
}


def sources(repository):
    package = repository / "eyelib"
    files = package.rglob("*.py")
    return {at.relative_to(package).as_posix(): at.read_text(encoding="utf-8") for at in files}


def test_no_module_imports_from_a_later_layer(repository):
    layer = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for name, source in sources(repository).items():
        own = layer[re.split("[/.]", name)[0]]
        for other in re.findall(r"from eyelib(?:\.| import )([a-z]\w*)", source):
            assert layer[other] <= own, f"{name} imports {other}"


def test_each_special_library_is_imported_in_one_place(repository):
    files = sources(repository)
    for library, expected in ONLY_USERS.items():
        pattern = rf"(?m)^ *(from|import) {library}\b"
        assert {name for name, source in files.items() if re.search(pattern, source)} == expected


def test_importing_eyelib_offers_its_main_names_and_loads_nothing_heavy():
    code = "import sys, eyelib; print(*{'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
    assert [getattr(eyelib, name).__name__ for name in eyelib.__all__] == eyelib.__all__
