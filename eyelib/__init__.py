"""Helpers for the eyelib book: eye-disease recognition, built from two papers' equations."""

import os

__version__ = "0.7.0"

# Flower and the model hub read these when they are imported, so they are set before anything else.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
