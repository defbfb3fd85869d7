"""The machine that a job is planned for: detected, or described by the user. Imports no torch."""

from dataclasses import dataclass, replace
from functools import cached_property

from torchtitan_ext.errors import UserError
from torchtitan_ext.machine import host
from torchtitan_ext.machine.cards import Card, sizes_sold
from torchtitan_ext.machine.gpus import torch_is_cpu_build
from torchtitan_ext.machine.pcie import Link
from torchtitan_ext.machine.sizes import GIB, format_size
from torchtitan_ext.planner.gpu import GPU, described_gpu, detect_gpus
from torchtitan_ext.planner.rates import load_rates

# As benchmarks/host_peak.py measures them on the CPU.
_PROCESS_BYTES = 576 * 2**20  # Python, torch, numba, the data and the heap's slack in one rank
_GPU_BUILD_BYTES = 320 * 2**20  # the libraries that a GPU build of torch loads, even with no GPU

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
_GUESSED_LINK = Link(4, 16)
_UNKNOWN_CARD = Card("", 150e12, 0, 900e9, _GUESSED_LINK.bytes_per_second, link=_GUESSED_LINK)
_DESCRIBED_CORES = 16
_CPU_FLOPS_PER_CORE = 50e9
_CPU_MEMORY_BYTES_PER_SECOND = 30e9
_HOST_UPDATE_PER_CORE = 0.5e9  # parameters per second
_HOST_UPDATE_LIMIT = 2e9  # at which a desktop's memory is saturated


@dataclass(frozen=True)
class Speeds:
    """The rates of one rank, but for the host's update and the disk, which a machine's ranks share."""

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
    pcie: Link | None = None  # the slot of each GPU, if the user said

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
        """This machine with just enough more memory to hold these peaks. The allowances grow with it."""
        device, host = max(0, device_peak_bytes - self.device_budget_bytes), host_peak_bytes - self.host_budget_bytes
        if not device and host <= 0:
            return self
        gpu = self.gpu and replace(self.gpu, memory_bytes=self.gpu.memory_bytes + device)
        larger = replace(self, gpu=gpu, host_bytes=self.host_bytes + max(0, host))
        return larger.enlarged_for(device_peak_bytes, host_peak_bytes)

    @property
    def link(self) -> Link | None:
        """The lesser of the card's link and its slot's. None without a GPU, or where NVLink takes its place."""
        if self.gpu is None:
            return None
        slot, card = self.pcie or self.gpu.link, self.gpu.card
        if card is None:
            return slot or _GUESSED_LINK
        return card.link.limited_by(slot) if card.link and slot else card.link

    def speeds(self) -> Speeds:
        """The user's figures come first, then those that `doctor` measured here, then the card's data sheet."""
        gpu, rates = self.gpu, load_rates() if self.is_this_one and self.cores is None else None
        if rates and rates.device_name != (gpu.name if gpu else None):
            rates = None
        cores = self.cores or (host.usable_cores() if self.is_this_one else _DESCRIBED_CORES)
        update = min(cores * _HOST_UPDATE_PER_CORE, _HOST_UPDATE_LIMIT * max(1, self.local_ranks / 2))
        update = rates.host_update_parameters_per_second if rates else update
        card, link = (gpu and gpu.card) or _UNKNOWN_CARD, self.link
        measured_bus = rates.bus_bytes_per_second if rates and self.pcie is None else None
        bus = measured_bus or (link.bytes_per_second if link else card.bus_bytes_per_second) * _BUS_EFFICIENCY
        if gpu is None:
            flops = rates.matmul_flops if rates else cores * _CPU_FLOPS_PER_CORE
            source = "doctor's rates" if rates else "guessed rates; doctor measures them"
            return Speeds(flops / self.local_ranks, bus, update, source)
        flops = (gpu.peak_flops or card.peak_flops) * MATMUL_EFFICIENCY
        flops = rates.matmul_flops if rates and gpu.peak_flops is None else flops
        memory = (gpu.memory_bytes_per_second or card.memory_bytes_per_second) * _MEMORY_EFFICIENCY
        source = _source_of_rates(gpu, is_measured=rates is not None)
        source += "" if measured_bus else f", over {self._source_of_link(card)}"
        return Speeds(flops, bus, update, source, memory_bytes_per_second=memory)

    def _source_of_link(self, card: Card) -> str:
        if self.gpu is None or (link := self.link) is None:
            return "NVLink"
        if slot := self.pcie or self.gpu.link:
            return str(link) if link == slot else f"{link}, which is all that the card can use of {slot}"
        is_for_desktops = card is _UNKNOWN_CARD or card.name.startswith("RTX")
        if is_for_desktops and self.local_ranks > 1:
            return (
                f"{link} for each card (assumed: a desktop gives them 8 or 4 lanes each, so give --pcie, such as 4x8)"
            )
        return f"{link} (assumed; --pcie gives the slot's)"

    def __str__(self) -> str:
        ranks = f"{self.local_ranks} rank(s) on the CPU"
        if (gpu := self.gpu) is not None:
            ranks = f"{self.local_ranks} x {gpu.name or 'GPU'} of {format_size(gpu.memory_bytes)}"
            sizes = sizes_sold(gpu.card.name) if gpu.card and not self.is_this_one else []
            if len(sizes) > 1 and gpu.card == sizes[0]:  # a name with no size in it may have meant the other
                ranks += f' (the other size is "{sizes[1].name}")'
            if self.link and (self.pcie or gpu.link):
                ranks += f" on {self.link}"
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
    *,
    gpu_tflops: float | None = None,
    gpu_bandwidth: float | None = None,
    gpu_arch: str | None = None,
    pcie: str | None = None,
) -> Machine:
    """What is not given is that of this machine, except that a described GPU is a single one, with 16 cores.

    `card` or `gpu_bytes` describes a GPU. The keywords amend that one, or the one here. `gpu_bandwidth` is in GB/s.
    """
    peak_flops = _in_range("--gpu-tflops", gpu_tflops, 1, "the dense bf16 peak in TFLOPS, such as 88") * 1e12
    bandwidth = _in_range("--gpu-bandwidth", gpu_bandwidth, 10, "the memory's bandwidth in GB/s, such as 448") * 1e9
    slot = None if pcie is None else Link.parse(str(pcie))
    is_described = card is not None or gpu_bytes is not None
    if gpu_arch is not None and not is_described:
        raise UserError("--gpu-arch is for a GPU that you describe. Add --gpu-memory SIZE, or leave it out.")
    found, gpu = (1, described_gpu(card, gpu_bytes, gpu_arch)) if is_described else detect_gpus(device, gpus)
    if gpu is not None:
        gpu = replace(gpu, peak_flops=peak_flops or None, memory_bytes_per_second=bandwidth or None)
    elif peak_flops or bandwidth or slot:
        flag = "--pcie" if slot else "--gpu-tflops" if peak_flops else "--gpu-bandwidth"
        raise UserError(f"{flag} is for a GPU, and this run would use none. Add --gpu NAME or --gpu-memory SIZE.")
    if slot and gpu and gpu.card and gpu.card.link is None:
        raise UserError(f"The {gpu.card.name} is joined to its host by NVLink. Leave out --pcie.")
    host_bytes, cores = host_bytes or host.memory_limit_bytes(), cores or (_DESCRIBED_CORES if is_described else None)
    return Machine(gpus or found or 1, gpu, host_bytes, nodes, not is_described, cores=cores, pcie=slot)


def _in_range(flag: str, number: float | None, least: float, meaning: str) -> float:
    """The number, or 0 if it was not given. The limits catch a figure in another unit."""
    if number is not None and not (isinstance(number, int | float) and least <= number < 100_000):
        raise UserError(f"{flag} is {number!r}. It must be {meaning}.")
    return number or 0


def _source_of_rates(gpu: GPU, is_measured: bool) -> str:
    card = gpu.card or _UNKNOWN_CARD
    figures = {
        "--gpu-tflops": (gpu.peak_flops, f"{(gpu.peak_flops or card.peak_flops) / 1e12:g} TFLOPS"),
        "--gpu-bandwidth": (
            gpu.memory_bytes_per_second,
            f"{(gpu.memory_bytes_per_second or card.memory_bytes_per_second) / 1e9:g} GB/s of memory bandwidth",
        ),
    }
    given = [text for value, text in figures.values() if value]
    missing = {flag: text for flag, (value, text) in figures.items() if not value}
    sources = [f"your {' and '.join(given)}"] if given else []
    if is_measured:
        sources.append("doctor's rates")
    elif missing and gpu.card:
        sources.append(f"the data sheet of the {gpu.card.name}")
    elif missing:
        sources.append(f"a guess of {' and '.join(missing.values())} (give yours with {' and '.join(missing)})")
    return " and ".join(sources)
