"""Helpers for the eyelib book: eye-disease recognition, built from two papers' equations."""

import os
from importlib import import_module

__version__ = "0.9.0"

# Flower and the model hub read these when they are imported, so they are set before anything else.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Each name's module is imported on first use, because PyTorch takes seconds to load.
_MODULES = {
    "load_dataset": "data.catalogue",
    "settings_for": "experiments.settings",
    "two_view_settings": "experiments.two_view_settings",
    "build_model": "experiments.method",
    "fit": "experiments.fitting",
    "train": "experiments.federated_deit",
    "train_two_view": "experiments.two_view",
    "difference": "resampling",
    "open_run": "experiments.reopen",
    "load_run": "runs",
    "predict": "commands.predict",
    "grad_cam": "explain.gradcam",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'eyelib' has no attribute '{name}'")
    return getattr(import_module(f"eyelib.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
