"""Choose the device and the precision, and make what runs on them repeatable."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from eyelib.errors import EyelibError

# cuBLAS repeats its results only if this is set before its first call.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# Otherwise repeatable mode fills each new tensor first, which small steps on a GPU pay for.
torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def pick_device(requested: str) -> str:
    """`auto` is CUDA, else Apple's MPS, else the CPU. A named device that is absent is an error."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if requested == "auto":
        return next(name for name, found in present.items() if found)
    if not present[requested]:
        raise EyelibError(
            f"`device` is '{requested}', but PyTorch {torch.__version__} finds no such device. "
            "Use 'auto' or 'cpu', or install a build of PyTorch that supports it."
        )
    return requested


def pick_precision(requested: str, device: str) -> str:
    """`auto` is mixed precision on CUDA and on a CPU with bfloat16 of its own, else float32."""
    if requested != "auto":
        return requested
    if device == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    found = torch.cpu.get_capabilities() if device == "cpu" else {}
    return "bfloat16" if found.get("avx512_bf16") or found.get("amx_bf16") else "float32"


def mixed_precision(device: str, precision: str) -> torch.autocast:
    """Inside, matrix products use `precision`, while weights and losses stay in float32."""
    enabled = precision != "float32"
    return torch.autocast(device, getattr(torch, precision) if enabled else None, enabled)


def describe_hardware(device: str) -> str:
    """The device in words, with nothing that identifies the machine or its user."""
    if device == "cuda":
        return torch.cuda.get_device_name()
    processor = f"{platform.system()} {platform.machine()}"
    threads = f"{torch.get_num_threads()} CPU thread{'s' * (torch.get_num_threads() > 1)}"
    return f"{processor}, {'MPS' if device == 'mps' else threads}"


@contextmanager
def seeded(*key: int) -> Iterator[np.random.Generator]:
    """Inside, random numbers depend on `key` alone. The caller's state is put back afterwards.

    Each epoch of each site has its own key, so a resumed run has no random state to restore.
    """
    random = np.random.default_rng(key)
    strict = torch.are_deterministic_algorithms_enabled()
    seed, cuda = int(random.integers(2**63)), torch.cuda.is_initialized()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if cuda else []):
        torch.default_generator.manual_seed(seed)
        if cuda:  # for dropout: models are built and images augmented with the CPU's generator
            torch.cuda.manual_seed(seed)
        torch.use_deterministic_algorithms(strict or cuda)
        try:
            yield random
        finally:
            torch.use_deterministic_algorithms(strict)
