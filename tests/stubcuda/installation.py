"""Compiles the stub on first use, and makes the environment in which a process loads it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.stubcuda.cards import CARDS, Card

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = "libcuda.so.1"
OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")


def build() -> Path:
    """The folder that has the library."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *sorted(SOURCES.iterdir())]))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "torchtitan-ext" / "stubcuda" / digest.hexdigest()[:16]
    if (folder / LIBRARY).exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"  # CUDA's own, with no toolkit
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-isystem{headers}", f"-Wl,-soname,{LIBRARY}"]
        output = Path(scratch) / LIBRARY
        subprocess.run([os.environ.get("CXX", "g++"), *flags, *SOURCES.glob("*.cpp"), "-o", output], check=True)
        for name in OTHER_NAMES:
            (Path(scratch) / name).symlink_to(LIBRARY)
            (Path(scratch) / name).replace(folder / name)
        output.replace(folder / LIBRARY)  # last, since it marks the folder as complete
    return folder


def environment(card: Card = CARDS["RTX 4090"], count: int = 1) -> dict[str, str]:
    """This process's environment, changed so that a program finds so many such cards."""
    folder = build()
    return {
        **os.environ,
        **card.environment(),
        "STUB_CUDA_COUNT": str(count),
        "LD_PRELOAD": str(folder / LIBRARY),  # ahead of the real runtime, cuBLAS and NCCL
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN does not run here
        "GLOO_SOCKET_IFNAME": "lo",
    }


def is_loaded() -> bool:
    return hasattr(ctypes.CDLL(None), "stub_cuda_counters")
