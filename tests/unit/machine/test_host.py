"""The limits of containers, Slurm jobs and two-socket machines, on made-up /proc and /sys trees."""

import os
import subprocess
import sys

import psutil
import pytest

from torchtitan_ext.machine import host

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def python_output(code, **options):
    return subprocess.run([sys.executable, "-c", code], text=True, stdout=subprocess.PIPE, check=True, **options).stdout


@pytest.fixture
def cores(monkeypatch):
    """The cores by process id (0 is this one) of a machine with 16, and no launcher's variables."""
    by_pid = {0: set(range(16)), os.getppid(): set(range(16))}
    monkeypatch.setattr(os, "sched_getaffinity", by_pid.__getitem__, raising=False)
    for name in ("OMP_NUM_THREADS", "TORCHELASTIC_RUN_ID", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    return by_pid


def test_without_cgroups_the_machine_is_the_limit(tmp_path, cores):
    assert host.memory_limit_bytes(tmp_path) == psutil.virtual_memory().total
    assert host.usable_cores(tmp_path) == 16


def test_cgroup_v2_takes_the_tightest_ancestor_and_counts_the_page_cache_as_free(tmp_path, cores):
    files = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/memory.max": 100 * MIB,
        "sys/fs/cgroup/job/memory.current": 90 * MIB,
        "sys/fs/cgroup/job/memory.stat": f"anon 1\nactive_file {20 * MIB}\ninactive_file {30 * MIB}",
        "sys/fs/cgroup/job/cpu.max": "250000 100000",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    }
    root = tree(tmp_path, files)
    assert host.memory_limit_bytes(root) == 100 * MIB
    assert host.available_memory_bytes(root) == 60 * MIB
    assert host.usable_cores(root) == 3


def test_cgroup_v1_in_a_container_that_sees_only_its_own_group(tmp_path, cores):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MIB}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 400000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    }
    root = tree(tmp_path, files)
    assert host.memory_limit_bytes(root) == 100 * MIB
    assert host.available_memory_bytes(root) == 40 * MIB
    assert host.threads_per_rank(2, root) == 2

    tree(root, {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1})
    assert host.memory_limit_bytes(root) == psutil.virtual_memory().total
    assert host.usable_cores(root) == 16


@linux_only
def test_the_peak_is_this_process_s_own_and_outlasts_the_memory():
    held_by_parent = b"x" * (300 * MIB)
    code = f"""
from torchtitan_ext.machine.host import peak_resident_bytes
print(peak_resident_bytes(), len(b"x" * {100 * MIB}), peak_resident_bytes())"""
    before, allocated, after = map(int, python_output(code).split())
    assert before < len(held_by_parent) / 3
    assert after - before == pytest.approx(allocated, rel=0.1)


@pytest.mark.parametrize(("ranks", "threads"), [(1, 16), (3, 5), (32, 1)])
def test_ranks_share_the_cores(tmp_path, cores, ranks, threads):
    assert host.threads_per_rank(ranks, tmp_path) == threads


def test_a_bound_rank_does_not_divide_its_share_again(tmp_path, cores, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    cores[0] = set(range(4))
    assert host.threads_per_rank(4, tmp_path) == 4


@linux_only
@pytest.mark.parametrize(("users_setting", "threads"), [(None, 8), ("1", 1), ("3", 3)])
def test_the_users_thread_count_decides_but_torchruns_does_not(tmp_path, cores, users_setting, threads):
    rank = f"""
import os, pathlib
from torchtitan_ext.machine.host import threads_per_rank
os.sched_getaffinity = lambda pid: set(range(16))
print(threads_per_rank(2, pathlib.Path({str(tmp_path)!r})))"""
    like_torchrun = f"""
import os, subprocess, sys
os.environ.setdefault("OMP_NUM_THREADS", "1")
subprocess.run([sys.executable, "-c", {rank!r}], env=os.environ | {{"TORCHELASTIC_RUN_ID": "none"}})"""
    setting = {"OMP_NUM_THREADS": users_setting} if users_setting else {}
    assert int(python_output(like_torchrun, env=os.environ | setting)) == threads


GPUS = ["0000:1a:00.0", "0000:3b:00.0", "0000:af:00.0"]


@pytest.fixture
def two_sockets(tmp_path):
    """Four cores of two threads on each node. Two GPUs hang on the first node, and one on the second."""
    files = {f"sys/bus/pci/devices/{gpu}/numa_node": node for gpu, node in zip(GPUS, [0, 0, 1], strict=True)}
    files["sys/bus/pci/devices/0000:00:05.0/numa_node"] = -1
    files["sys/devices/system/node/node0/cpulist"] = "0-3,8-11"
    files["sys/devices/system/node/node1/cpulist"] = "4-7,12-15"
    for cpu in range(16):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
    return tree(tmp_path, files)


def test_ranks_on_one_node_divide_its_physical_cores(two_sockets):
    shares = [host.numa_cores(gpu, GPUS, set(range(16)), two_sockets) for gpu in GPUS]
    assert shares == [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}]


def test_the_drivers_spelling_of_a_bus_id_is_understood(two_sockets):
    assert host.numa_cores("00000000:AF:00.0", [], {0, 4, 5}, two_sockets) == {4, 5}


@pytest.mark.parametrize(
    ("gpu", "allowed"),
    [("0000:00:05.0", range(16)), ("0000:ff:00.0", range(16)), (GPUS[0], range(4)), (GPUS[0], range(4, 8))],
    ids=["no node", "unknown device", "already on its node", "kept off its node"],
)
def test_nothing_is_bound_where_that_would_not_help(two_sockets, gpu, allowed):
    assert host.numa_cores(gpu, GPUS, set(allowed), two_sockets) is None


@linux_only
def test_binding_moves_threads_that_are_already_running(tmp_path):
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        pytest.skip("needs two cores")
    tree(tmp_path, {f"sys/bus/pci/devices/{GPUS[0]}/numa_node": 1, "sys/devices/system/node/node1/cpulist": first})
    code = f"""
import os, pathlib, threading
from torchtitan_ext.machine.host import bind_to_numa_node
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
bind_to_numa_node({GPUS[0]!r}, root=pathlib.Path({str(tmp_path)!r}))
print(os.sched_getaffinity(0), os.sched_getaffinity(thread.native_id))"""
    assert python_output(code).split() == [str({first})] * 2
