"""Installs the device in this process, or in every process that inherits an environment."""

import atexit
import dataclasses
import importlib
import os
import sys
from pathlib import Path

from tests.simdevice.build import build, load, unavailable_reason
from tests.simdevice.ledger import counters, set_capacity

DEVICE_TYPE = "sim"
COLLECTIVE_BACKEND = "simccl"
CAPACITY_VARIABLE = "SIMDEVICE_CAPACITY_BYTES"
REPORT_VARIABLE = "SIMDEVICE_REPORT"


def require() -> None:
    """Skip the calling test if the device cannot be built, or fail it in CI, where these tests must run."""
    import pytest

    if reason := unavailable_reason():
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def install(capacity_bytes: int | None = None) -> None:
    """Make `sim` this process's accelerator, for good. Call it before the first backward pass.

    Calling it again only sets the capacity, if one is given.
    """
    import torch

    if not hasattr(torch, DEVICE_TYPE):
        from tests.simdevice import device_module
        from torchtitan_ext.nn.cpu_matmul import speed_up_bf16_matmuls

        load()
        speed_up_bf16_matmuls()  # the device computes with the CPU's kernels
        torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
        torch._register_device_module(DEVICE_TYPE, device_module)
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        torch.distributed.Backend.register_backend(COLLECTIVE_BACKEND, _collective_backend, devices=[DEVICE_TYPE])
        importlib.import_module("tests.simdevice.cuda_operators")
    if capacity_bytes is not None:
        set_capacity(capacity_bytes)


def environment(capacity_bytes: int | None = None, *, report: bool = False) -> dict[str, str]:
    """This process's environment, changed so that `import torch` installs the device.

    With `report`, rank 0 prints its counters when it exits.
    """
    build()  # here, so that no rank's timeout has to allow for the compiler
    package = Path(__file__).resolve().parent
    paths = [str(package / "autoload"), str(package.parents[1]), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        CAPACITY_VARIABLE: "" if capacity_bytes is None else str(capacity_bytes),
        REPORT_VARIABLE: "1" if report else "",
    }


def install_from_environment() -> None:
    """The `torch.backends` entry point that `autoload/` declares."""
    capacity = os.environ.get(CAPACITY_VARIABLE)
    install(int(capacity) if capacity else None)
    if os.environ.get(REPORT_VARIABLE):
        atexit.register(_report)


def _report() -> None:
    totals = counters()
    # A launcher has no rank either, but it never uses the device.
    if os.environ.get("RANK", "0") == "0" and totals.peak_bytes > 0:
        rows = (f"  {name:<26} {value}" for name, value in dataclasses.asdict(totals).items())
        print("Simulated device, rank 0:", *rows, sep="\n", file=sys.stderr)


def _collective_backend(store, rank, size, timeout):
    from torch.distributed import ProcessGroupGloo

    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    options._threads = 1
    return load().collective_backend(ProcessGroupGloo(store, rank, size, options))
