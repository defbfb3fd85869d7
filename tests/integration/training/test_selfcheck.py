"""The check of the twins at the start of a run, with faults planted in the simulated device's kernels."""

import os
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support.planning import machine, workload
from tests.support.ranks import on_ranks
from tests.support.training import (
    FP32,
    REFERENCE,
    TRITON,
    reference,
    relative_error,
    tiny_config,
    tiny_trainer,
    train_on_rank,
)
from torchtitan_ext.cli.doctor import checks
from torchtitan_ext.errors import UserError
from torchtitan_ext.kernels.twins import COMMON_TWINS, TWINS, uses_twin, using_twins
from torchtitan_ext.machine.device import select_device
from torchtitan_ext.planner.machine import GPU, Machine
from torchtitan_ext.planner.plan import make_plan
from torchtitan_ext.training.run import open_run
from torchtitan_ext.training.selfcheck import comparison
from torchtitan_ext.training.selfcheck.cases import Sizes
from torchtitan_ext.training.selfcheck.choice import find_faults


def plant_a_wrong_swiglu():
    from tests.simdevice.cuda_operators import FORMULAS

    right = FORMULAS["swiglu_backward"]
    FORMULAS["swiglu_backward"] = lambda *arguments: (right(*arguments)[0] * 1.02, right(*arguments)[1])


def _train_with_a_wrong_twin_on_the_last_rank(values):
    if dist.get_rank() == dist.get_world_size() - 1:
        plant_a_wrong_swiglu()
    with tiny_trainer(values, checks_twins=True) as trainer:
        unused = [twin for twin in COMMON_TWINS if not uses_twin(twin, trainer.world.device)]
    return unused, train_on_rank(values, checks_twins=True)


def test_a_twin_that_is_wrong_on_one_rank_gives_way_on_all_and_the_run_goes_on():
    values = FP32 | {"training.local_batch_size": 12}
    for unused, outcome in on_ranks(2, _train_with_a_wrong_twin_on_the_last_rank, values, device="sim"):
        (notice,) = outcome.notices
        assert unused == ["swiglu"]
        assert "the kernel for swiglu is wrong (the gradient of gate is off by 2e-02" in notice
        assert relative_error(outcome.norms, reference(values).norms) < 1e-5


def _open_on_triton(folder):
    with open_run(tiny_config(TRITON | {"job.dump_folder": folder})):
        pass


def _open_on_triton_with_a_wrong_twin(folder):
    plant_a_wrong_swiglu()
    _open_on_triton(folder)


def test_under_triton_a_wrong_twin_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"swiglu is wrong.*use --kernels.backend auto"):
        on_ranks(1, _open_on_triton_with_a_wrong_twin, str(tmp_path), device="sim")


def test_triton_on_the_cpu_needs_the_interpreter(tmp_path):
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        on_ranks(1, _open_on_triton, str(tmp_path))


def _train_without_triton(values):
    os.environ["TRITON_INTERPRET"] = "1"  # so that the device runs the product's own operators
    ours = [name for name in sys.modules if name.startswith("torchtitan_ext.kernels.triton.")]
    with patch.dict(sys.modules, {"triton": None}):
        for name in ours:
            del sys.modules[name]
        return train_on_rank(values, checks_twins=True)


def test_without_triton_there_is_one_notice_and_the_run_goes_on():
    (outcome,) = on_ranks(1, _train_without_triton, FP32, device="sim")
    (notice,) = outcome.notices
    assert "swiglu, rope, norm, loss, nf4, adam cannot run (ModuleNotFoundError" in notice
    assert "pip install triton" in notice
    assert relative_error(outcome.losses, reference({}).losses) < 1e-5


def _faults_with_each_kernel_spoilt():
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from torchtitan_ext.kernels.operators import BODIES

    class Spoiling(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            results = operator(*args, **kwargs or {})
            if operator is spoilt:
                (args if results is None else tree_leaves(results))[0].mul_(1.03)
            return results

    @contextmanager
    def using_spoilt_twins(twins, device):
        with using_twins(twins, device), Spoiling() if twins else nullcontext():
            yield

    device, found = select_device("auto", 0), {}
    # These are plain PyTorch on every device, and so have no twin to check.
    references = ("looped_matmul", "add_looped_product", "dequantize_fp8")
    references += ("float8_input", "float8_linear_with_adapter", "float8_input_gradient")
    of_twins = [each for each in BODIES if each.name().partition("::")[2] not in references]
    for spoilt in (None, *of_twins):
        with patch.object(comparison, "using_twins", using_spoilt_twins):
            found[spoilt and spoilt.name()] = list(find_faults(list(TWINS), device, "bfloat16", Sizes(vocab_size=99)))
    return found


def test_an_error_of_three_percent_in_any_operator_is_caught_and_blamed_on_one_twin():
    (found,) = on_ranks(1, _faults_with_each_kernel_spoilt, device="sim")
    assert found.pop(None) == []
    assert all(len(twins) == 1 for twins in found.values()), found
    assert {twins[0] for twins in found.values()} == set(TWINS)


def _doctor_before_and_after_a_fault():
    device = select_device("auto", 0)
    before = checks._kernels(device)
    plant_a_wrong_swiglu()
    return before, checks._kernels(device)


def test_doctor_shows_the_result():
    ((before, after),) = on_ranks(1, _doctor_before_and_after_a_fault, device="sim")
    assert before.ok and before.finding == f"{', '.join(COMMON_TWINS)} match their references"
    assert not after.ok and after.finding.startswith("rope, norm") and "swiglu is wrong" in after.finding


def test_the_plan_is_for_the_kernels_that_work(tracer):
    values = {"training.seq_len": 256, "model.n_layers": 2}
    without_any = Machine(1, GPU(2**34, failed_twins=frozenset(TWINS)), 2**36)
    fused, plain, failed = (
        make_plan(tracer, workload(values | more), where)
        for more, where in (({}, machine()), (REFERENCE, machine()), ({}, without_any))
    )
    assert fused.device.peak_bytes < 0.8 * plain.device.peak_bytes
    assert failed.device.peak_bytes == plain.device.peak_bytes
    assert any("planned as plain PyTorch" in note for note in failed.notes)


def _random_state_is_kept():
    before = torch.get_rng_state(), torch.sim.get_rng_state()
    find_faults(list(TWINS), select_device("auto", 0), "bfloat16", Sizes(vocab_size=99))
    return list(map(torch.equal, before, (torch.get_rng_state(), torch.sim.get_rng_state())))


def test_the_check_draws_none_of_the_runs_random_numbers():
    assert on_ranks(1, _random_state_is_kept, device="sim") == [[True, True]]
