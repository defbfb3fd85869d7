from types import SimpleNamespace

import pytest
import torch

from torchtitan_ext.engine.fast.gradient_sums import UnitSum


@pytest.mark.parametrize(("numel", "allocated_numel"), [(1420, 1462), (1462, 1462), (700, 700), (5000, 5000)])
def test_units_of_nearly_one_size_allocate_alike_and_reduce_only_their_own(numel, allocated_numel):
    state = SimpleNamespace(numel=numel, starts={}, trained=[])
    total = UnitSum(state, 2, torch.device("cpu"), [700, 1420, 1462, 5000])
    values, _ = total.claim("weight")
    assert values.untyped_storage().nbytes() == 2 * 4 * allocated_numel
    assert values.shape == (2, numel) and total.take().shape == (2 * numel,)
