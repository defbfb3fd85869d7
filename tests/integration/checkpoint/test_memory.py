"""How much memory saving and loading take, in a real trainer."""

import sys

import psutil
import pytest
import torch

from tests.support.process import added_peak_bytes
from tests.support.ranks import on_ranks
from tests.support.training import OFFLOAD, STOCK, tiny_config, tiny_trainer
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.launch.training import train
from torchtitan_ext.models.families import plain_spec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads and resets the peak through /proc")

MIB = 2**20
WIDE = {
    "model.dim": 512,
    "model.ffn_dim": 2048,
    "model.vocab_size": 8192,
    "training.global_batch_size": 1,
    "training.local_batch_size": 1,
    "checkpoint.enable": True,
}
LARGEST_TENSOR_BYTES = 8192 * 512 * 4


def measure_a_save_and_a_load(values):
    with tiny_trainer(WIDE | values) as trainer:
        trainer.step()
        trainer.engine.wait()
        before = psutil.Process().memory_info().rss
        save = added_peak_bytes(lambda: (trainer.save(), trainer.run.checkpointer.wait()))
        assert psutil.Process().memory_info().rss < before + 2 * LARGEST_TENSOR_BYTES, "the save kept its memory"
        load = added_peak_bytes(lambda: SavedCheckpoint(trainer.save()).restore(trainer.engine, with_optimizer=True))
        return save, load, 12 * plain_spec(trainer.run.args).numel


@pytest.mark.parametrize(
    "values", [OFFLOAD, STOCK, OFFLOAD | {"optimizer.state": "compact"}], ids=["fast", "stock", "compact"]
)
def test_a_save_or_a_load_adds_less_than_two_of_the_largest_tensor(values):
    [(save, load, state_bytes)] = on_ranks(1, measure_a_save_and_a_load, values)
    print(f"state {state_bytes / MIB:.0f} MiB; a save adds {save / MIB:.1f} MiB, a load {load / MIB:.1f} MiB")
    assert state_bytes > 16 * LARGEST_TENSOR_BYTES
    assert max(save, load) < 2 * LARGEST_TENSOR_BYTES


def test_an_async_save_adds_one_copy_of_the_state():
    [(save, _, state_bytes)] = on_ranks(1, measure_a_save_and_a_load, OFFLOAD | {"checkpoint.async_mode": "async"})
    print(f"an async save adds {save / MIB:.1f} MiB")
    assert 0.9 * state_bytes < save < state_bytes + 2 * LARGEST_TENSOR_BYTES


def sample_a_long_run(values):
    samples = []

    def sample_instead_of_stopping():
        module = torch.get_device_module()
        samples.append((psutil.Process().memory_info().rss, module.memory_allocated(), psutil.Process().num_fds()))
        return False

    train(tiny_config(values), sample_instead_of_stopping)
    return samples


@pytest.mark.exhaustive
def test_memory_stays_flat_over_500_steps_and_20_saves(tmp_path, accelerator):
    values = {
        "job.dump_folder": str(tmp_path),
        "model.n_layers": 1,
        "training.steps": 500,
        "training.seq_len": 8,
        "training.global_batch_size": 1,
        "training.local_batch_size": 1,
        "checkpoint.enable": True,
        "checkpoint.interval": 25,
        "plan.compare": False,  # the trace holds two files open, for a time that depends on the machine's load
        "checkpoint.async_mode": "async",
    }
    [samples] = on_ranks(1, sample_a_long_run, OFFLOAD | values, device=accelerator())
    assert len(list(tmp_path.glob("checkpoint/step-*"))) == 20
    host_bytes, device_bytes, open_files = zip(*samples, strict=True)
    early, late = slice(100, 200), slice(400, 500)
    print(
        f"host {max(host_bytes[early]) / MIB:.1f} -> {max(host_bytes[late]) / MIB:.1f} MiB; device {set(device_bytes)}"
    )
    assert 0 < max(device_bytes[late]) == max(device_bytes[early])
    assert max(host_bytes[late]) - max(host_bytes[early]) < 4 * MIB  # one leaked snapshot a save would be 12 MiB
    assert min(open_files[late]) == min(open_files[early])
