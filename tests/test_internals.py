"""The private names that distributed/internals.py relies on. A failure here says which one torch has moved."""

import operator
from datetime import timedelta

import pytest
import torch

from tests.ranks import on_ranks
from tests.training import tiny_trainer
from torchtitan_ext.distributed import internals

GROUP = """
    fsdp_params unshard wait_for_unshard post_backward device device_handle _all_gather_result
    _wait_all_gather_streams_on_event
"""
PARAMETER = """
    sharded_param unsharded_param sharded_size padded_sharded_param_size to_sharded_dtensor
    _sharded_local_tensor _sharded_param_data _setattr_on_modules shard_mesh_from_root
    _unsharded_param all_gather_outputs init_all_gather_outputs alloc_all_gather_outputs init_unsharded_param
    to_unsharded
"""


def _missing_from_fsdp():
    with tiny_trainer({}) as trainer:
        trainer.step()
        group = trainer.run.built.units[0].module._get_fsdp_state()._fsdp_param_group
        owners = ((group, GROUP), (group.fsdp_params[0], PARAMETER))
        return [name for owner, names in owners for name in names.split() if not hasattr(owner, name)]


def test_fsdp_has_what_we_reach_for():
    assert on_ranks(1, _missing_from_fsdp) == [[]]


@pytest.mark.parametrize(
    "name",
    [
        "cuda.memory._record_memory_history",
        "cuda.memory._dump_snapshot",
    ],
)
def test_torch_has(name):
    assert operator.attrgetter(name)(torch) is not None


def _ask_for_asynchronous_tensor_parallel():
    from torch.distributed._symmetric_memory import is_symm_mem_enabled_for_group

    group = torch.distributed.group.WORLD
    internals.set_timeout(group, timedelta(seconds=9))
    internals.overlap_tensor_parallel_collectives(group)
    return torch._inductor.config._micro_pipeline_tp, is_symm_mem_enabled_for_group(group.group_name)


def test_inductors_conditions_for_asynchronous_tensor_parallel_are_met():
    assert on_ranks(1, _ask_for_asynchronous_tensor_parallel) == [(True, True)]


def test_the_hub_client_has_its_marker_of_a_missing_file():
    import huggingface_hub

    assert hasattr(huggingface_hub, "_CACHED_NO_EXIST")
