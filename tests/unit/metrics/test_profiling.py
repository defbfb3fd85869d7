"""Profiler traces and memory snapshots."""

import json

import pytest
import torch

from tests.support.process import files_limited_to
from torchtitan_ext.config.sections.metrics import ProfilingOptions
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine import device
from torchtitan_ext.metrics.profiling import Profiler


def run(folder, steps, **options):
    with Profiler(ProfilingOptions(**options), folder, rank=1, first_step=steps[0]) as profiler:
        for step in steps:
            with torch.profiler.record_function(f"step {step}"):
                torch.ones(2).sum()
            profiler.step(step)


def traced_steps(path):
    names = {event.get("name", "") for event in json.loads(path.read_text())["traceEvents"]}
    return sorted(int(name.split()[1]) for name in names if name.startswith("step "))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (range(1, 13), {"profile_freq": 5}, {5: [5], 10: [10]}),
        (range(5, 10), {"profile_freq": 5, "profiler_active": 2}, {5: [5]}),
        (range(1, 5), {"profile_freq": 2, "profiler_active": 3}, {2: [1, 2], 4: [3, 4]}),
    ],
    ids=["ends in a warm-up", "resumes and ends inside a trace", "no room for a warm-up"],
)
def test_traces_hold_the_steps_that_they_are_named_for(tmp_path, steps, options, expected):
    run(tmp_path, steps, enable_profiling=True, **options)
    traces = {path.parent.name: traced_steps(path) for path in tmp_path.glob("profile_traces/*/rank1_trace.json")}
    assert traces == {f"iteration_{step}": traced for step, traced in expected.items()}


def test_a_trace_that_the_disk_has_no_room_for_gets_one_true_warning(tmp_path, caplog):
    caplog.set_level("INFO")
    with files_limited_to(200):
        run(tmp_path, range(1, 5), enable_profiling=True, profile_freq=2)
    (message,) = caplog.messages
    assert "Cannot write a profiler trace" in message and not list(tmp_path.glob("*/*/*"))


def test_a_device_without_snapshots_gets_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(device, "record_memory_history", lambda on: False)
    run(tmp_path, range(1, 11), enable_memory_snapshot=True)
    assert "enable_memory_snapshot has no effect" in caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("cause", "extra"), [(torch.OutOfMemoryError(), ["iteration_3_exit"]), (ValueError(), [])])
def test_snapshots_come_at_intervals_and_on_out_of_memory(tmp_path, monkeypatch, cause, extra):
    switches = []
    monkeypatch.setattr(device, "record_memory_history", lambda on: switches.append(on) or True)
    monkeypatch.setattr(device, "dump_memory_snapshot", lambda path: path.touch())
    options = ProfilingOptions(enable_memory_snapshot=True, profile_freq=2)
    with pytest.raises(UserError), Profiler(options, tmp_path, rank=0, first_step=1) as profiler:
        profiler.step(1)
        profiler.step(2)
        raise UserError("advice") from cause
    assert sorted(path.parent.name for path in tmp_path.glob("memory_snapshot/*/*.pickle")) == ["iteration_2", *extra]
    assert switches == [True, False]
