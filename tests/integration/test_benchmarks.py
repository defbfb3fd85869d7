"""The benchmarks still run. Their timings are not judged here."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import host_step
from benchmarks.replay_clock import Command, end_times
from tests import simdevice
from tests.support import REPOSITORY
from torchtitan_ext.engine.fast.unit_state import CHUNK_NUMEL
from torchtitan_ext.machine.device import host_zeros
from torchtitan_ext.optim.formats import Compact, Split

BENCHMARKS = REPOSITORY / "benchmarks"


def run(script, *arguments, environment=None):
    command = [sys.executable, BENCHMARKS / script, "--json", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("format", [Split(), Compact(host_step.OPTIONS)], ids=["exact", "compact"])
@pytest.mark.parametrize("ours", [host_step.ours, host_step.ours_early])
def test_the_host_step_that_is_timed_updates_every_parameter(ours, format, monkeypatch):
    arrays, numel = [], CHUNK_NUMEL + 1000

    def recorded_zeros(*form):
        arrays.append(host_zeros(*form))
        return arrays[-1]

    monkeypatch.setattr(host_step, "host_zeros", recorded_zeros)
    with ThreadPoolExecutor(1) as pool:
        work = ours(format, numel, pool)
        weights, *gradients = arrays
        weights.zero_()
        for gradient in gradients:
            gradient.fill_(1)
        work()
    assert len(weights) == numel and (weights < 0).all()


@pytest.mark.exhaustive
def test_host_step():
    result = run("host_step.py", "--parameters", "65536", "--repeats", "1")
    times = result["runs"][0]["ns_per_parameter"]
    for headline, ours in (("speedup_vs_fused", "exact"), ("compact_speedup_vs_fused", "compact")):
        assert result[headline] == pytest.approx((times["clip"] + times["fused"]) / times[ours])
    assert result["bytes_per_parameter"] == {"exact": 14, "compact": 8}


@pytest.mark.exhaustive
def test_every_arm_of_the_offload_benchmark_runs_on_the_simulated_device():
    simdevice.require()
    result = run("gpu_offload.py", "--tiny", environment=simdevice.environment(2**30))
    assert [row.get("error") for row in result["rows"]] == [None] * 9
    assert all(row["device_peak_bytes"] > 0 for row in result["rows"])
    assert len(result["ratios"]) == 3


def test_every_row_of_the_gpu_benchmark_runs_on_the_simulated_device():
    simdevice.require()
    result = run("gpu.py", "--tiny", environment=simdevice.environment(2**30))
    ran = [row for row in result["steps"] if not row.get("error", "").startswith("not installed")]
    assert len(ran) >= 10 and all(row["ours_over_this"] > 0 for row in ran)
    assert [row for row in result["kernels"] if {type(row["ours"]), type(row["reference"])} != {float}] == []


@pytest.mark.exhaustive
def test_the_gpu_benchmark_survives_a_row_that_raises_dies_or_hangs():
    program = """
import gpu, json, os, time
rows = [(60, int, "x"), (60, os._exit, 1), (1.5, time.sleep, 600), (60, abs, -2)]
print(json.dumps([gpu.attempt(seconds, time.monotonic() + 600, *call) for seconds, *call in rows]))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=BENCHMARKS, capture_output=True, text=True)
    *failures, last = json.loads(result.stdout)
    assert [failure.split(": ")[1] for failure in failures] == ["ValueError", "BrokenProcessPool", "TimeoutError"]
    assert last == 2


@pytest.mark.parametrize("blocks", ["extrapolated", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_the_steps_bytes_and_launches_are_within_their_budgets(blocks):
    if blocks == "all":
        rows = run("step_traffic.py")["rows"]
    else:  # each of the 32 adds the same
        two, rows = (run("step_traffic.py", "--layers", count)["rows"] for count in "23")
        for fewer, row in zip(two, rows, strict=True):
            row.update({name: row[name] + 29 * (row[name] - fewer[name]) for name in ("between_bytes", "launches")})
    assert len(rows) == 10
    for row in rows:  # a count that sees nothing would be within them too
        assert row["budget_bytes"] / 2 < row["between_bytes"] <= row["budget_bytes"], row
        assert row["budget_launches"] / 3 < row["launches"] <= row["budget_launches"], row


@pytest.mark.exhaustive
def test_overlap():
    rows = run("overlap.py", "--tiny", "--rounds", "1")["rows"]
    for row in rows:
        assert row["during_backward_early_share"] == pytest.approx(2 / 3, abs=0.03)
        assert row["after_backward_early_share"] == 0
    assert all(row[f"{mode}_backward_seconds"] >= row["device_seconds"] for row in rows for mode in ("during", "after"))


def test_the_replays_clock_serves_by_priority_and_then_in_order_of_arrival():
    running, first, second = (Command(server="bus", size=size) for size in (4, 2, 1))
    late = Command([Command(size=3)], "bus", size=8, priority=-1)
    two_of_three = Command(among=[first, second, late], enough=2)
    commands = [running, first, second, *late.after, late, two_of_three]

    def ends(*without_queue):
        found = end_times(commands, lambda command: command.size, without_queue)
        return [found[command] for command in (running, late, first, second, two_of_three)]

    assert ends() == [4, 12, 14, 15, 14]
    assert ends("bus") == [4, 11, 2, 1, 2]


def test_in_the_replay_no_copy_waits_long_and_the_plan_has_the_steps_time():
    """These are the clock of a model, and the same on every machine. Four blocks stand for all."""
    configs = ["llama3_8b_1x24gb", "llama3_70b_lora_2x24gb", "llama3_405b_qlora_1x24gb"]
    result = run("replay.py", "--layers", "4", "--only", "bus", *configs)
    assert (len(result["bus"]), len(result["plan"])) == (8, 3)
    assert all(1 <= row["seconds"] / row["other_seconds"] + 1e-9 <= 1.03 for row in result["bus"]), result
    assert all(row["seconds"] == pytest.approx(row["other_seconds"], rel=0.1) for row in result["plan"]), result


@pytest.mark.exhaustive
def test_the_plan_counts_the_waits_for_the_host_that_resident_blocks_cannot_hide():
    (row,) = run("replay.py", "--only", "llama2_7b_alpaca_1x80gb")["plan"]  # 22 of its 32 blocks are resident
    assert row["seconds"] == pytest.approx(row["other_seconds"], rel=0.1)


@pytest.mark.exhaustive
def test_loading():
    rates = run("loading.py", "--tiny")["bytes_per_second"]
    assert list(rates) == ["A plain read", "Loading for LoRA", "Loading for QLoRA"]
