import json
import os
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from tests import simdevice
from tests.support.ranks import on_ranks
from torchtitan_ext.cli.doctor import checks
from torchtitan_ext.distributed.world import probe_collectives
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.device import select_device
from torchtitan_ext.planner.rates import load_rates


def test_doctor_checks_the_machine_and_leaves_rates_for_the_planner(accelerator, tmp_path, monkeypatch):
    environment = dict(os.environ)
    ranks = []
    if accelerator() == "sim":
        simdevice.require()
        environment, ranks = simdevice.environment(2**30), ["--nproc", "2"]
        (tmp_path / "torchtitan-ext").mkdir()
        (tmp_path / "torchtitan-ext" / "simdevice").symlink_to(simdevice.build.cache_folder().parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-m", "torchtitan_ext", "doctor", "--json", *ranks]
    result = subprocess.run(
        command, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)["checks"]
    assert {"GPU 0", "cores", "host memory", "pinning", "bus", "matmul", "host update", "offload"} <= found.keys()
    assert not ranks or "over 2 ranks works" in found["collectives"]["finding"]
    assert load_rates().bus_bytes_per_second > 0


def _check_with_a_broken_update():
    from torchtitan_ext.engine.fast.unit_state import UnitState

    UnitState.update = lambda *_: None
    return checks._offload_equivalence(select_device("auto", 0))


def test_the_offload_check_can_fail():
    (check,) = on_ranks(1, _check_with_a_broken_update)
    assert not check.ok


def _probe_while_rank_1_is_stuck():
    if dist.get_rank() == 1:
        time.sleep(60)
    probe_collectives(select_device("auto", dist.get_rank()), timeout_seconds=1)


def test_a_collective_that_hangs_is_given_up_and_explained():
    with pytest.raises(UserError, match="NCCL_P2P_DISABLE=1"):
        on_ranks(2, _probe_while_rank_1_is_stuck, device="sim")
