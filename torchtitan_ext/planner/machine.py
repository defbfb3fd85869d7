"""The machine that a job is planned for: detected, or described by the user. Imports no torch."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

from torchtitan_ext.errors import UserError
from torchtitan_ext.kernels.twins import TWINS
from torchtitan_ext.machine import host
from torchtitan_ext.machine.cards import CARDS, PCIE_4, Card, find_card, has_bf16, has_float8
from torchtitan_ext.machine.gpus import refuse_unusable_gpus, torch_is_cpu_build
from torchtitan_ext.machine.sizes import GIB, format_size
from torchtitan_ext.planner.rates import load_rates

# As benchmarks/host_peak.py measures them on the CPU.
_PROCESS_BYTES = 576 * 2**20  # Python, torch, numba, the data and the heap's slack in one rank
_GPU_BUILD_BYTES = 320 * 2**20  # the libraries that a GPU build of torch loads, even with no GPU

_CUBLAS_BYTES, _LARGE_CUBLAS_BYTES = 8320 * 2**10, 32 * 2**20

# These are cautious guesses, and the plan states their sums. tests/cuda holds the GPU's to what the allocator reserves.
_CONTEXT_BYTES = 0.75 * GIB  # CUDA's context and its kernels
_NCCL_BYTES = 0.5 * GIB
_FRAGMENTATION = 0.03  # of the capacity, with expandable segments
_HOST_SYSTEM_BYTES = 1 * GIB  # the system and the launcher
_HOST_CUDA_BYTES = 1 * GIB  # CUDA's libraries, in each rank
_MAX_FIXED_SHARE = 1 / 8  # binds only on capacities that no real machine has

MATMUL_EFFICIENCY = 0.75  # of a data sheet's peak
_BUS_EFFICIENCY = 0.75
_MEMORY_EFFICIENCY = 0.8
_UNKNOWN_CARD = Card("", 150e12, 0, 900e9, PCIE_4)
_DESCRIBED_CORES = 16
_CPU_FLOPS_PER_CORE = 50e9
_CPU_MEMORY_BYTES_PER_SECOND = 30e9
_HOST_UPDATE_PER_CORE = 0.5e9  # parameters per second
_HOST_UPDATE_LIMIT = 2e9  # at which a desktop's memory is saturated

_SOLD_SHARE = 0.98  # of a card's nominal memory, which CUDA can use
_SOLD_SHARE_WITH_ECC = 0.93  # these keep their check bits in the same memory
_ECC_CARDS = ("T4", "A10", "A10G", "A40", "L4", "L40", "L40S")

# It has a process of its own, so that the launcher loads neither torch nor CUDA.
_PROBE = """
import importlib.util, json, os, sys, torch
from torchtitan_ext.machine.device import capacity_bytes, device_name, has_bf16_units, has_float8_matmul, select_device
from torchtitan_ext.machine.device import device_architecture, multiprocessor_count
from torchtitan_ext.kernels.twins import wanted_twins
device, failed = select_device(sys.argv[1], 0), []
if twins := wanted_twins("auto", device.type):
    from torchtitan_ext.training.selfcheck.choice import Sizes, find_faults
    failed = list(find_faults(twins, device, "bfloat16", Sizes()))
    # The twins of a delta net and of experts take minutes to try. They need Triton, as swiglu does.
    failed += ["short_conv", "experts"] if "swiglu" in failed else []
    if "swiglu" in failed or not importlib.util.find_spec("fla"):
        failed.append("gated_delta_rule")
count = 0 if device.type == "cpu" else torch.accelerator.device_count()
facts = device_name(device), capacity_bytes(device), has_float8_matmul(device), failed, has_bf16_units(device)
print(json.dumps([count, *facts, device_architecture(device), multiprocessor_count(device)]), flush=True)
os._exit(0)  # autograd's thread may still be letting go of its tensors, and would abort a shutdown
"""


@dataclass(frozen=True)
class GPU:
    memory_bytes: int
    name: str | None = None
    has_float8: bool = True
    failed_twins: frozenset[str] = frozenset()  # of a GPU that is here, or too old for them
    has_bf16: bool = True
    architecture: str = ""
    multiprocessors: int | None = None

    @classmethod
    def named(cls, name: str) -> "GPU":
        card = find_card(name) or find_card(f"RTX {name}")
        if card is None:
            names = [card.name for card in CARDS]
            nearest = get_close_matches(name.upper(), names, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(names)}."
            raise UserError(f"--gpu: the card {name!r} is not known. {advice} Any card can be given by --gpu-memory.")
        share = _SOLD_SHARE_WITH_ECC if card.name in _ECC_CARDS else _SOLD_SHARE
        is_recent = has_bf16(card.architecture)
        failed_twins = frozenset(() if is_recent else TWINS) - {"projection"}  # that one is plain matmuls
        abilities = has_float8(card.architecture), failed_twins, is_recent
        return cls(int(card.memory_gb * share * GIB), card.name, *abilities, card.architecture, card.multiprocessors)

    def cublas_bytes(self, is_deterministic: bool) -> int:
        """torch keeps a workspace for the thread of forward, and one for backward's. 0 if the card is not known."""
        if not self.architecture.startswith("sm_"):
            return 0
        is_large = is_deterministic or int(self.architecture.removeprefix("sm_")) >= 90
        return 2 * (_LARGE_CUBLAS_BYTES if is_large else _CUBLAS_BYTES)


@dataclass(frozen=True)
class Speeds:
    """Of one rank, but for the host's update and the disk, which a machine's ranks share."""

    matmul_flops: float
    bus_bytes_per_second: float
    host_update_parameters_per_second: float
    source: str
    disk_bytes_per_second: float = 2e9
    memory_bytes_per_second: float = _CPU_MEMORY_BYTES_PER_SECOND  # that the kernels get


@dataclass(frozen=True)
class Machine:
    local_ranks: int
    gpu: GPU | None  # without one, the ranks compute on the CPU and keep everything in host memory
    host_bytes: int
    nodes: int = 1
    is_this_one: bool = False
    headroom_bytes: int = 0  # that the user wants left free on each GPU, or on the host if there is none
    cores: int | None = None  # of one machine

    @property
    def ranks(self) -> int:
        return self.local_ranks * self.nodes

    @cached_property
    def threads_per_rank(self) -> int:
        if self.cores is None:
            return host.threads_per_rank(self.local_ranks) if self.is_this_one else 1
        return max(1, self.cores // self.local_ranks)

    @cached_property
    def process_bytes(self) -> int:
        """What each rank holds besides its tensors. With a GPU, its libraries are in the allowance."""
        return _PROCESS_BYTES + (0 if self.gpu or torch_is_cpu_build() else _GPU_BUILD_BYTES)

    @property
    def device_allowance_bytes(self) -> int:
        if self.gpu is None:
            return 0
        fixed = _CONTEXT_BYTES + (_NCCL_BYTES if self.ranks > 1 else 0)
        guessed = min(fixed, _MAX_FIXED_SHARE * self.gpu.memory_bytes) + _FRAGMENTATION * self.gpu.memory_bytes
        return int(guessed) + self.headroom_bytes

    @property
    def host_allowance_bytes(self) -> int:
        fixed = _HOST_SYSTEM_BYTES + (_HOST_CUDA_BYTES * self.local_ranks if self.gpu else 0)
        return int(min(fixed, _MAX_FIXED_SHARE * self.host_bytes)) + (0 if self.gpu else self.headroom_bytes)

    @property
    def device_budget_bytes(self) -> int:
        return self.gpu.memory_bytes - self.device_allowance_bytes if self.gpu else 0

    @property
    def host_budget_bytes(self) -> int:
        return self.host_bytes - self.host_allowance_bytes

    def enlarged_for(self, device_peak_bytes: int, host_peak_bytes: int) -> "Machine":
        """The least of it that holds these peaks. The allowances grow with it."""
        device, host = max(0, device_peak_bytes - self.device_budget_bytes), host_peak_bytes - self.host_budget_bytes
        if not device and host <= 0:
            return self
        gpu = self.gpu and replace(self.gpu, memory_bytes=self.gpu.memory_bytes + device)
        larger = replace(self, gpu=gpu, host_bytes=self.host_bytes + max(0, host))
        return larger.enlarged_for(device_peak_bytes, host_peak_bytes)

    def speeds(self) -> Speeds:
        if self.gpu is None:
            return self._speeds()
        card = find_card(self.gpu.name) or _UNKNOWN_CARD
        return replace(self._speeds(), memory_bytes_per_second=card.memory_bytes_per_second * _MEMORY_EFFICIENCY)

    def _speeds(self) -> Speeds:
        name = self.gpu.name if self.gpu else None
        rates = load_rates() if self.is_this_one else None
        card = find_card(name) or _UNKNOWN_CARD
        bus, cpu_sharers = card.bus_bytes_per_second * _BUS_EFFICIENCY, 1 if self.gpu else self.local_ranks
        if rates is not None and rates.device_name == name and self.cores is None:
            update = rates.host_update_parameters_per_second
            return Speeds(rates.matmul_flops / cpu_sharers, rates.bus_bytes_per_second or bus, update, "doctor's rates")
        cores = self.cores or (host.usable_cores() if self.is_this_one else _DESCRIBED_CORES)
        update = min(cores * _HOST_UPDATE_PER_CORE, _HOST_UPDATE_LIMIT * max(1, self.local_ranks / 2))
        if self.gpu is None:
            return Speeds(cores * _CPU_FLOPS_PER_CORE / cpu_sharers, bus, update, "guessed rates; doctor measures them")
        source = f"the data sheet of the {card.name}" if card.name else "a mid-range card's rates; --gpu names yours"
        return Speeds(card.peak_flops * MATMUL_EFFICIENCY, bus, update, source)

    def __str__(self) -> str:
        ranks = f"{self.local_ranks} rank(s) on the CPU"
        if self.gpu is not None:
            ranks = f"{self.local_ranks} x {self.gpu.name or 'GPU'} of {format_size(self.gpu.memory_bytes)}"
        nodes = f"{self.nodes} nodes, each with " if self.nodes > 1 else ""
        return f"{nodes}{ranks} and {format_size(self.host_bytes)} of host memory"


def describe_machine(
    device: str,
    gpus: int | None = None,
    card: str | None = None,
    gpu_bytes: int | None = None,
    host_bytes: int | None = None,
    nodes: int = 1,
    cores: int | None = None,
) -> Machine:
    """What is not given is that of this machine, except that a described GPU is a single one, with 16 cores."""
    is_described = card is not None or gpu_bytes is not None
    found, gpu = (1, GPU.named(card) if card else GPU(0)) if is_described else _detect_gpus(device)
    if gpu is not None and gpu_bytes is not None:
        gpu = replace(gpu, memory_bytes=gpu_bytes)
    host_bytes, cores = host_bytes or host.memory_limit_bytes(), cores or (_DESCRIBED_CORES if is_described else None)
    return Machine(gpus or found or 1, gpu, host_bytes, nodes, not is_described, cores=cores)


def _detect_gpus(device: str) -> tuple[int, GPU | None]:
    if device == "cpu":
        return 0, None
    refuse_unusable_gpus(device)
    probe = subprocess.run([sys.executable, "-c", _PROBE, device], capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2].removeprefix("torchtitan_ext.errors.UserError: ")
        raise UserError(
            f"Cannot detect the GPUs: {cause} To plan for others, describe them with --gpu or --gpu-memory."
        )
    count, name, memory_bytes, float8, failed_twins, *others = json.loads(probe.stdout.splitlines()[-1])
    return count, GPU(memory_bytes, name, float8, frozenset(failed_twins), *others) if count else None
