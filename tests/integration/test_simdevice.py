"""The simulated device itself. A process that installs it keeps it, so the cases run in subprocesses."""

import subprocess
import sys
import textwrap

import pytest

from tests import simdevice
from tests.simdevice.selftest import four_ranks, one_process, run_cases
from tests.support.ranks import on_ranks


@pytest.fixture(scope="module")
def one_process_outcomes(tmp_path_factory):
    return on_ranks(1, run_cases, one_process.__name__, tmp_path_factory.mktemp("cases"), device="sim")[0]


@pytest.fixture(scope="module")
def four_ranks_outcomes(tmp_path_factory):
    return on_ranks(four_ranks.RANKS, run_cases, four_ranks.__name__, tmp_path_factory.mktemp("cases"), device="sim")


@pytest.mark.parametrize("case", one_process.CASES)
def test_one_process(case, one_process_outcomes):
    if failure := one_process_outcomes[case]:
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("case", four_ranks.CASES)
def test_four_ranks(case, four_ranks_outcomes):
    for rank, outcomes in enumerate(four_ranks_outcomes):
        if failure := outcomes[case]:
            pytest.fail(f"Rank {rank}: {failure}", pytrace=False)


def test_command_reaches_spawned_ranks_and_reports_the_first(tmp_path, monkeypatch):
    simdevice.require()
    launcher = """
        import os, subprocess, sys

        if "RANK" in os.environ:
            import torch

            torch.empty(1000 + int(os.environ["RANK"]), dtype=torch.uint8, device="sim")
            print(torch.get_device_module().get_device_properties().total_memory, *sys.argv[1:])
        else:
            for rank in "01":
                subprocess.run([sys.executable, "-m", "launcher", *sys.argv[1:]], env={**os.environ, "RANK": rank})
            sys.exit(3)
    """
    (tmp_path / "launcher.py").write_text(textwrap.dedent(launcher))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = "-m tests.simdevice --capacity 1.5MiB --module launcher train --nproc 2"
    root = simdevice.__path__[0] + "/../.."
    result = subprocess.run([sys.executable, *command.split()], cwd=root, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (3, "1572864 train --nproc 2\n" * 2), result.stderr
    rows = [line.split() for line in result.stderr.splitlines()]
    assert [row for row in rows if row[:1] == ["peak_bytes"]] == [["peak_bytes", "1000"]]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_without_a_compiler_tests_skip_except_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="the simulated device needs") as raised:
        simdevice.require()
    assert raised.type is outcome
