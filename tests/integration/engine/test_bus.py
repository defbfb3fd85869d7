"""Large copies are cut into slices, and large gradients are rounded in pieces. Neither changes a bit."""

from unittest.mock import patch

import torch

from tests.support.adapters import QLORA
from tests.support.ranks import on_ranks
from tests.support.settings import accumulating
from tests.support.training import OFFLOAD, train_on_rank
from torchtitan_ext.engine.fast import gradients
from torchtitan_ext.machine import bus

SHORT = OFFLOAD | {"model.n_layers": 2, "training.steps": 2}
RUNS = [SHORT | accumulating(5), SHORT | QLORA, SHORT | accumulating(3) | {"offload.max_micro_batches": 1}]


def _whole_and_cut():
    whole = [train_on_rank(values) for values in RUNS]
    with patch.object(bus, "SLICE_BYTES", 4096), patch.object(gradients, "_PIECE_NUMEL", 5000):
        return whole, [train_on_rank(values) for values in RUNS]


def test_slices_change_nothing(accelerator):
    for whole, cut in zip(*on_ranks(1, _whole_and_cut, device=accelerator())[0], strict=True):
        assert (cut.losses, cut.norms) == (whole.losses, whole.norms)
        assert all(torch.equal(cut.weights[shard], values) for shard, values in whole.weights.items())


def test_neighbours_on_the_host_cross_together_and_stay_aligned():
    memory = torch.arange(2000, dtype=torch.int16)
    on_host = [memory[:64], memory[64:67], memory[67:100], torch.ones(5), memory[1000:1008]]
    mirror = bus.DeviceMirror(on_host, torch.device("cpu"))
    mirror.allocate()
    mirror.upload()
    assert len(mirror._copies) == 4
    assert all(torch.equal(there, here) for there, here in zip(mirror.tensors, on_host, strict=True))
    assert all(tensor.data_ptr() % 16 == 0 for tensor in mirror.tensors)
