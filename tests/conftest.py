import os
from pathlib import Path

import pytest

from tests import stubcuda
from tests.support import exhaustive

INTEGRATION, ON_THE_STUB = Path(__file__).parent / "integration", Path(__file__).parent / "cuda"

# Tests run side by side, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="of the integration tests, run only those marked `quick`")
    parser.addoption("--exhaustive", action="store_true", help="run every case of the large tables")
    parser.addoption("--gpu", action="store_true", help="run the accelerator's tests on CUDA, not on the simulator")
    parser.addoption("--cuda-stub", action="store_true", help="run tests/cuda, on torch's CUDA build with no GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: an integration test that --quick runs too")
    config.addinivalue_line("markers", "exhaustive: only --exhaustive runs it, since other cases cover its features")
    config.addinivalue_line("markers", "exhaustive_cases(*ids): marks the test's cases with these ids `exhaustive`")
    config.addinivalue_line("markers", "gpu: uses the `accelerator` fixture, so --gpu runs it on real cards")
    if config.getoption("--gpu") and not _gpu_count():
        raise pytest.UsageError("--gpu needs a CUDA device, and torch finds none")
    if config.getoption("--cuda-stub") and not stubcuda.is_loaded():
        raise pytest.UsageError("--cuda-stub needs the stub driver. Use ./run_tests.sh --cuda-stub")
    os.environ["TESTS_ON_GPU"] = "1" if config.getoption("--gpu") or config.getoption("--cuda-stub") else "0"
    os.environ[exhaustive.VARIABLE] = "1" if config.getoption("--exhaustive") else "0"


def pytest_ignore_collect(collection_path, config):
    """The stub's tests run only on it, and no others do: they read values, which it does not compute."""
    if collection_path.name.startswith("test_"):
        return (ON_THE_STUB in collection_path.parents) != config.getoption("--cuda-stub") or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    cases = yield
    if isinstance(cases, list) and cases and (marker := cases[0].get_closest_marker("exhaustive_cases")):
        by_id = {case.callspec.id: case for case in cases}
        if unknown := set(marker.args) - by_id.keys():
            pytest.fail(f"{name} has no cases {sorted(unknown)}. It has {list(by_id)}", pytrace=False)
        if set(marker.args) == by_id.keys():
            pytest.fail(f"{name} has no case left for the default run", pytrace=False)
        for each in marker.args:
            by_id[each].add_marker("exhaustive")
    return cases


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("exhaustive") and not config.getoption("--exhaustive"):
            return False
        is_quick = INTEGRATION not in item.path.parents or item.get_closest_marker("quick")
        return is_quick or not config.getoption("--quick")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    for item in items:
        if "accelerator" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture
def accelerator(request):
    """Called with a number of ranks, it gives the device type for `on_ranks`, or skips if there are too few GPUs."""

    def device_for(ranks=1):
        if not request.config.getoption("--gpu"):
            return "sim"
        if ranks > _gpu_count():
            pytest.skip("needs more GPUs")
        return "cuda"

    return device_for


@pytest.fixture(scope="session")
def tracer():
    """One tracing process for all plans, since it takes seconds to start."""
    from torchtitan_ext.planner.memory.tracer import Tracer

    with Tracer() as tracer:
        yield tracer


@pytest.fixture(scope="session")
def hub_file():
    """The path of a public model's file. It skips where the hub cannot be reached."""
    from huggingface_hub import hf_hub_download

    def download(repository, name):
        try:
            return hf_hub_download(repository, name)
        except OSError as error:
            pytest.skip(f"{repository} is out of reach: {error}")

    return download


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--gpu"):
        return
    outcomes, rows = ("passed", "failed", "skipped"), {}
    for outcome in outcomes:
        for report in terminalreporter.stats.get(outcome, []):
            rows.setdefault(report.nodeid.partition("::")[2].partition("[")[0], []).append(outcome)
    terminalreporter.section(f"on {_gpu_count()} GPU(s)")
    terminalreporter.line(f"{'passed':>7} {'failed':>7} {'skipped':>7}")
    for name, results in sorted(rows.items()):
        terminalreporter.line(" ".join(f"{results.count(outcome):7}" for outcome in outcomes) + f"  {name}")


def _gpu_count():
    import torch

    return torch.cuda.device_count()
