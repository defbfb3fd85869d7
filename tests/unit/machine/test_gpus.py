"""GPUs that torch cannot use, and cards that lack something. The driver is a stand-in."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.launch_jobs import REPOSITORY
from tests.support.planning import workload
from tests.support.ranks import on_ranks
from tests.support.training import FP32, assemble, reference, relative_error, train_on_rank
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine import device, gpus
from torchtitan_ext.planner.machine import GPU, Machine
from torchtitan_ext.planner.plan import make_plan


@pytest.fixture
def install(monkeypatch):
    """Four GPUs, their driver, and a build of torch."""

    def install(build="2.13.0+cu130", driver_cuda=13000, capability=(8, 9), status=0):
        def answering(answer):
            return lambda pointer, *arguments: setattr(pointer._obj, "value", answer(*arguments))

        driver = SimpleNamespace(
            cuInit=lambda flags: status,
            cuDeviceGetCount=answering(lambda: 4),
            cuDriverGetVersion=answering(lambda: driver_cuda),
            cuDeviceTotalMem_v2=answering(lambda index: 24 * 2**30),
            cuDeviceGetAttribute=answering(lambda key, index: capability[key - 75]),
        )
        monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: driver)
        monkeypatch.setattr(gpus, "version", lambda name: build)

    return install


def test_each_gpu_gets_a_rank_and_no_more(install):
    install()
    assert gpus.choose_local_ranks(None, "auto") == 4
    assert gpus.choose_local_ranks(2, "cuda") == 2
    with pytest.raises(UserError, match="NGPU=4"):
        gpus.choose_local_ranks(8, "auto")
    assert [gpus.choose_local_ranks(asked, "cpu") for asked in (None, 8)] == [1, 8]


def test_the_driver_gives_the_memory_of_a_gpu_that_the_job_will_use(install):
    install()
    assert [gpus.gpu_memory_bytes(device) for device in ("auto", "cpu", "xpu")] == [24 * 2**30, 0, float("inf")]


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"driver_cuda": 12020}, r"driver 580 or later(?s:.*)pip install torch==2\.13\.0\+cu126 --index-url \S*/cu126"),
        ({"driver_cuda": 12020, "build": "2.15.1+cu132"}, r"torch==2\.14\.0\+cu126"),
        ({"capability": (7, 0)}, r"no kernels for SM 7\.0(?s:.*)\+cu126"),
        ({"capability": (12, 0), "build": "2.13.0+cu126"}, r"no kernels for SM 12\.0(?s:.*)\+cu130"),
        ({"capability": (12, 0), "driver_cuda": 12080}, "Update the driver to 580"),
        ({"driver_cuda": 11080}, "Update the driver to 580"),
        ({"build": "2.13.0+cpu"}, r"for the CPU only(?s:.*)\+cu130"),
        ({"status": 803}, r"does not start \(CUDA error 803\)"),
    ],
)
def test_gpus_that_torch_cannot_use_are_an_error_with_what_would_do(install, machine, message):
    install(**machine)
    with pytest.raises(UserError, match=rf"{message}(?s:.*)--job\.device cpu"):
        gpus.choose_local_ranks(None, "auto")
    assert gpus.choose_local_ranks(None, "cpu") == 1


@pytest.mark.parametrize(
    ("machine", "ranks"), [({"status": 100}, 1), ({"build": "2.13.0+cu126", "driver_cuda": 12000}, 4)]
)
def test_a_machine_with_no_gpu_or_a_suitable_torch_is_not(install, machine, ranks):
    install(**machine)
    assert gpus.choose_local_ranks(None, "auto") == ranks


def test_so_is_any_other_reason_for_which_torch_sees_none(install):
    install()
    with pytest.raises(UserError, match=r"torch cannot use it.*torch\.cuda\.init"):
        gpus.refuse_unusable_gpus("auto", torch_sees_none=True)


OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
"""


def test_the_install_scripts_ask_a_real_library_with_no_package_installed(tmp_path):
    compiler = [os.environ.get("CXX", "g++"), "-x", "c", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    bare_python = f'bare() {{ {sys.executable} -S "$@"; }}; python=bare'
    script = f"source scripts/environment.sh; repository=$PWD; {bare_python}; check_gpus"

    def check(**variables):
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)} | variables
        return subprocess.run(["bash", "-c", script], cwd=REPOSITORY, env=environment, capture_output=True, text=True)

    assert check().returncode == 1 and "torch==2.13.0+cu126" in check().stderr
    assert check(on_cpu="1").returncode == 0


@pytest.mark.parametrize(
    ("name", "hip_architecture", "capability", "has_float8"),
    [("MI250", "gfx90a:sramecc+:xnack-", (9, 0), False), ("MI300X", "gfx942", (9, 4), True), ("L4", None, (8, 9), True),
     ("A100", None, (8, 0), False), ("RTX 5090", None, (12, 0), True)],
)  # fmt: skip
def test_the_plan_and_the_run_agree_on_float8(monkeypatch, name, hip_architecture, capability, has_float8):
    monkeypatch.setattr(torch.version, "hip", hip_architecture and "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=hip_architecture))
    assert device.has_float8_matmul(torch.device("cuda")) == GPU.named(name).has_float8 == has_float8


def _train_without_bf16_units(values):
    from torchtitan_ext.nn import attention
    from torchtitan_ext.training import run

    dtypes, attend = set(), torch.nn.functional.scaled_dot_product_attention
    with (
        patch.object(run, "has_bf16_units", lambda _: False),
        patch.object(attention, "has_bf16_units", lambda _: False),
        patch.object(
            attention.F, "scaled_dot_product_attention", lambda *x, **k: dtypes.add(x[0].dtype) or attend(*x, **k)
        ),
    ):
        return train_on_rank(values), dtypes, train_on_rank(values | FP32).notices


def test_a_card_without_bf16_gets_a_notice_and_attention_in_fp32():
    values = {"model.n_layers": 2, "training.steps": 1, "training.local_batch_size": 24}
    ((outcome, dtypes, notices_in_fp32),) = on_ranks(1, _train_without_bf16_units, values)
    assert dtypes == {torch.float32}, "in which such a card has a kernel that needs no tokens x tokens matrix"
    assert "older than SM 8.0" in outcome.notices[0] and notices_in_fp32 == []
    assert relative_error(assemble([outcome.gradients]), reference(values).gradients) < 2e-2


@pytest.mark.parametrize("name", ["T4", "V100"])
def test_the_plan_knows_such_cards(tracer, name):
    work = workload({"kernels.backend": "reference", "model.n_layers": 2})
    old, new = (make_plan(tracer, work, Machine(1, GPU.named(card), 2**36)) for card in (name, "L4"))
    assert old.device.peak_bytes > new.device.peak_bytes and "older than SM 8.0" in old.notes[0]
