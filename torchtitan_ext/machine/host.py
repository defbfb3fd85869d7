"""The memory and cores that this process may use. Containers and Slurm allow less than the machine has."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def memory_limit_bytes(root: Path = ROOT) -> int:
    """The machine's memory, or the tightest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_cgroups(root))])


def available_memory_bytes(root: Path = ROOT) -> int:
    """What can still be allocated without swapping or being killed."""
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_cgroups(root))])


def peak_resident_bytes() -> int:
    """The most memory that this process has held."""
    # Not `ru_maxrss` where there is a choice: on Linux it starts at the peak of the parent.
    if peak_kib := _counter(ROOT / "proc/self/status", "VmHWM:"):
        return peak_kib * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_large_blocks_when_freed() -> None:
    """glibc would keep freed tensors of up to 32 MiB in a heap that fragments, by hundreds of MiB for each rank."""
    trim_threshold, mmap_threshold = -1, -3  # the numbers of `mallopt`'s settings
    with suppress(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 4 * 2**20)
        libc.mallopt(trim_threshold, 32 * 2**20)
    return_freed_memory()


def return_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(root: Path = ROOT) -> int:
    """The cores that this process may run on, or its cgroup's quota if that is less."""
    return min([len(_affinity()), *_core_quotas(root)])


def rank_counts() -> tuple[int, int]:
    """The job's ranks, and those on this machine, as the launcher gave them. A process with no launcher is alone."""
    return int(os.environ.get("WORLD_SIZE", 1)), local_rank_count()


def local_rank_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def threads_per_rank(local_ranks: int, root: Path = ROOT) -> int:
    """The user's `OMP_NUM_THREADS`, or else an equal share of the cores. Holds after `bind_to_numa_node` too."""
    if chosen := _threads_chosen_by_user():
        return chosen
    own = _affinity()
    # A bound rank sees only its share, while its launcher still sees the whole job's cores.
    job = own | _affinity(os.getppid()) if "LOCAL_RANK" in os.environ else own
    return max(1, min(len(own), min([len(job), *_core_quotas(root)]) // local_ranks))


def bind_to_numa_node(pci_bus_id: str, local_pci_bus_ids: Sequence[str] = (), root: Path = ROOT) -> set[int] | None:
    """Run this process on its share of the cores next to its GPU, and return them; None if nothing was changed.

    `local_pci_bus_ids` are the GPUs of all ranks on this machine, written like `0000:3b:00.0`. Memory follows: Linux
    takes pages from the node of the thread that first touches them, and from other nodes once that one is full.
    So call this before allocating.
    """
    cores = numa_cores(pci_bus_id, local_pci_bus_ids, _affinity(), root)
    if cores:
        _bind_all_threads(cores)
    return cores


@contextmanager
def keeping_affinity() -> Iterator[None]:
    """Undo a `bind_to_numa_node` that is made in here."""
    cores = _affinity()
    try:
        yield
    finally:
        if _affinity() != cores:
            _bind_all_threads(cores)


def _bind_all_threads(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def numa_cores(
    pci_bus_id: str, local_pci_bus_ids: Sequence[str], allowed: set[int], root: Path = ROOT
) -> set[int] | None:
    """This GPU's share of the `allowed` cores of its NUMA node; None where binding would gain nothing."""

    def node_of(bus_id: str) -> str:
        return read_attribute(root / "sys/bus/pci/devices" / bus_id.lower()[-len("0000:00:00.0") :] / "numa_node")

    def physical_core(cpu: int) -> tuple[int, int]:
        siblings = _cpu_list(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return min(siblings, default=cpu), cpu

    node = node_of(pci_bus_id)
    nearby = _cpu_list(root / f"sys/devices/system/node/node{node}/cpulist") & allowed
    sharers = sorted(bus_id for bus_id in {pci_bus_id, *local_pci_bus_ids} if node_of(bus_id) == node)
    if nearby == allowed or len(nearby) < len(sharers):
        return None
    cpus = sorted(nearby, key=physical_core)  # the two threads of one core go to the same rank
    index = sharers.index(pci_bus_id)
    return set(cpus[index * len(cpus) // len(sharers) : (index + 1) * len(cpus) // len(sharers)])


def _threads_chosen_by_user() -> int | None:
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if value == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        # This is torchrun's default, unless torchrun itself was started with it.
        with suppress(psutil.Error):
            return 1 if "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ() else None
        return None
    return int(value) if value.isdecimal() else None


def _affinity(pid: int = 0) -> set[int]:
    with suppress(AttributeError, OSError):  # macOS has no affinity
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def _memory_cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use, in bytes, of each cgroup that limits this process."""
    versions = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    for folder in _cgroup_folders("memory", root):
        for limit_file, use_file, prefix in versions:
            if (limit := read_attribute(folder / limit_file)).isdecimal():
                # The use includes the page cache, which the kernel gives up before it kills anything.
                cache = sum(_counter(folder / "memory.stat", f"{prefix}{age}_file") for age in ("active", "inactive"))
                yield int(limit), max(0, int(read_attribute(folder / use_file) or 0) - cache)


def _core_quotas(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders("cpu", root):
        version_1 = f"{read_attribute(folder / 'cpu.cfs_quota_us')} {read_attribute(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (read_attribute(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            yield math.ceil(int(quota) / int(period))


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 and 2. A container may see only some of them."""
    for line in read_attribute(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _cpu_list(path: Path) -> set[int]:
    spans = (span.split("-") for span in read_attribute(path).split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _counter(path: Path, name: str) -> int:
    rows = (line.split() for line in read_attribute(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def read_attribute(path: Path) -> str:
    """The text of a file in /sys or /proc, or nothing if this system lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
