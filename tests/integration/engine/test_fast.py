"""What offload moves, holds and overlaps, by the simulated device's counters and event log."""

import gc
import os
import resource
import threading
import time

import pytest
import torch

from tests import simdevice
from tests.support.ranks import on_ranks
from tests.support.settings import COMPACT, accumulating
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    STOCK,
    plain_model,
    reference,
    relative_error,
    tiny_config,
    tiny_trainer,
    train,
    train_each,
    train_on_rank,
)
from torchtitan_ext.engine.fast.unit_state import UnitState
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.device import take_memory_peaks
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.weights.random import _normal_quantiles
from torchtitan_ext.planner.checks.advice import explaining_out_of_memory

# Weights outweigh activations, and every size divides among two ranks.
WIDE = {"model.dim": 128, "model.ffn_dim": 512, "training.seq_len": 8, "activation_checkpoint.mode": "full"}


def _count_third_step(values):
    with tiny_trainer(values) as trainer:
        for _ in range(2):
            trainer.step()
        simdevice.reset_counters()
        trainer.step()
        return simdevice.counters(), sum(shard.box.numel for shard in trainer.engine.shards)


def third_step(values, ranks=1):
    """Rank 0's counters, and the number of its parameters."""
    return on_ranks(ranks, _count_third_step, WIDE | accumulating(1) | values, device="sim")[0]


def _peak_of_two_steps(values):
    with tiny_trainer(values) as trainer:
        for _ in range(2):
            trainer.step()
        return take_memory_peaks(trainer.world.device).allocated_bytes


def peak_bytes(values, device, ranks=1):
    return max(on_ranks(ranks, _peak_of_two_steps, WIDE | accumulating(1) | values, device=device))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_moves_four_bytes_in_and_two_out_and_blocks_on_none(ranks):
    counters, parameters = third_step(OFFLOAD, ranks)
    assert counters.bytes_to_device <= 4 * parameters
    assert counters.bytes_to_host - counters.blocking_bytes_to_host == 2 * parameters
    assert counters.blocking_bytes_to_device == 0
    assert counters.blocking_bytes_to_host == 16  # the loss and the norm

    stock, _ = third_step(STOCK, ranks)
    assert stock.bytes_to_device > 1.9 * counters.bytes_to_device
    assert stock.bytes_to_host >= 4 * parameters


def test_accumulation_adds_no_traffic_of_weights_or_gradients_and_no_synchronisation():
    one, parameters = third_step(OFFLOAD, 2)
    eight, _ = third_step(OFFLOAD | accumulating(8), 2)
    assert eight.bytes_to_device + eight.bytes_to_host <= 6 * parameters + 8 * 5 * 5 * (8 * 128 * 2)  # + activations
    assert eight.collective_bytes == one.collective_bytes
    assert eight.host_syncs == one.host_syncs
    stock, _ = third_step(STOCK | accumulating(8), 2)
    assert stock.bytes_to_device + stock.bytes_to_host > 80 * parameters


def test_resident_blocks_cost_no_traffic():
    counters, _ = third_step(OFFLOAD | {"offload.resident_layers": 4})
    ends = 2 * 320 * 128 + 128
    assert counters.bytes_to_host == 2 * ends + 16
    assert counters.bytes_to_device == 2 * ends + 2 * 8 * 8  # + tokens and labels


def test_weights_that_stay_cross_once_after_the_update():
    counters, parameters = third_step(OFFLOAD | {"offload.weights": False})
    assert counters.bytes_to_device == 2 * parameters + 2 * 8 * 8


def test_buffers_are_pinned_once():
    counters, _ = third_step(OFFLOAD | accumulating(4) | {"offload.activations": True})
    assert counters.pinned_allocations == 2 * 4  # only each micro-batch's tokens and labels


def _live_bytes():
    _normal_quantiles.cache_clear()
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor and not value.is_meta]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def _bytes_per_parameter(values):
    before = _live_bytes()
    with tiny_trainer(values) as trainer:
        trainer.step()
        trainer.engine.wait()
        if "offload.disk_path" in values:
            trainer.engine.close()  # its threads' buffers, which do not grow with the model, end with them
            vars(trainer.engine._file._thread).clear()
        return (_live_bytes() - before) / plain_spec(trainer.run.args).numel


@pytest.mark.parametrize(
    "values, expected",
    [
        (OFFLOAD, 14),
        (OFFLOAD | FP32, 16),
        (OFFLOAD | COMPACT, 8),
        (COMPACT, 8),
        (OFFLOAD | {"offload.disk_path": "."}, 4),
    ],
    ids=["exact", "fp32", "compact", "compact on the device", "disk"],
)
def test_bytes_per_parameter_in_all_live_tensors(values, expected, tmp_path):
    values = WIDE | accumulating(1) | values | ({"offload.disk_path": str(tmp_path)} if expected == 4 else {})
    (measured,) = on_ranks(1, _bytes_per_parameter, values, device="sim")
    assert measured == pytest.approx(expected, abs=0.01)


def _losses_under(capacity_bytes, values):
    simdevice.set_capacity(capacity_bytes)
    with explaining_out_of_memory(tiny_config(values), "loading"), tiny_trainer(values) as trainer:
        return [trainer.step().loss for _ in range(3)]


def test_a_model_that_runs_out_of_memory_trains_with_offload_to_the_same_losses():
    values, capacity = WIDE | accumulating(1) | FP32 | {"model.n_layers": 8}, 10 * 2**20
    with pytest.raises(UserError, match=r"(?s)The device ran out of memory during.*--training\.enable_cpu_offload"):
        on_ranks(1, _losses_under, capacity, values, device="sim")
    (offloaded,) = on_ranks(1, _losses_under, capacity, values | OFFLOAD, device="sim")
    (uncapped,) = on_ranks(1, _losses_under, None, values, device="sim")
    assert relative_error(offloaded, uncapped) < 1e-5


@pytest.mark.parametrize(
    "ranks, layout",
    [
        (1, {}),
        (2, {"parallelism.data_parallel_replicate_degree": 2}),
        (4, {"parallelism.data_parallel_replicate_degree": 2}),
    ],
    ids=["one rank", "replicate", "HSDP"],
)
@pytest.mark.exhaustive_cases("replicate")
def test_the_device_peak_does_not_grow_with_depth(ranks, layout, accelerator):
    values = OFFLOAD | layout | {"offload.activations": True, "training.seq_len": 64}
    shallow, deep = (peak_bytes(values | {"model.n_layers": n}, accelerator(ranks), ranks) for n in (8, 32))
    assert deep == pytest.approx(shallow, rel=0.02)


def test_the_device_peak_does_not_grow_with_accumulation(accelerator):
    values = OFFLOAD | {"training.seq_len": 64, "model.n_layers": 8}
    one, two, sixteen = (peak_bytes(values | accumulating(count), accelerator()) for count in (1, 2, 16))
    assert sixteen == pytest.approx(two, rel=0.02)
    assert sixteen <= 1.02 * one


def test_offload_lowers_the_peak_of_a_pipeline_to_a_few_blocks(accelerator):
    values = {"parallelism.pipeline_parallel_degree": 2, "training.local_batch_size": 4}
    plain, offloaded, deeper = (
        peak_bytes(values | more, accelerator(2), 2)
        for more in ({"model.n_layers": 16}, OFFLOAD | {"model.n_layers": 16}, OFFLOAD | {"model.n_layers": 32})
    )
    assert offloaded < 0.3 * plain
    assert deeper < 1.05 * offloaded


def test_each_memory_option_lowers_the_peak_of_long_sequences(accelerator):
    values = OFFLOAD | {"training.seq_len": 512, "training.loss_chunk_tokens": 64, "model.n_layers": 6}
    options = [
        {"activation_checkpoint.mode": "none"},
        {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "2"},
        {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"},
        {},
        {"offload.activations": True},
        {"offload.activations": True, "training.tile_tokens": 128},
    ]
    peaks = [peak_bytes(values | more, accelerator()) for more in options]
    assert peaks == sorted(set(peaks), reverse=True)


def test_the_loss_never_holds_tokens_by_vocabulary(accelerator):
    values = OFFLOAD | {"model.dim": 32, "model.ffn_dim": 64, "model.vocab_size": 16384, "training.seq_len": 2048}
    assert peak_bytes(values | {"training.loss_chunk_tokens": 64}, accelerator()) < 2048 * 16384 * 2 / 2


def _log_of_a_step(values):
    with tiny_trainer(values) as trainer:
        trainer.step()
        blocks = [unit for unit in trainer.run.built.units if unit.layer is not None]
        for unit in blocks:
            unit.module.block.register_forward_pre_hook(lambda *_, layer=unit.layer: simdevice.mark(f"block {layer}"))
        addresses = [unit.parameters[0].fsdp.sharded.to_local().data_ptr() for unit in blocks]
        with simdevice.event_log() as log:
            trainer.step()
    return log, addresses


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_block_is_on_its_way_before_the_previous_one_computes(ranks):
    log, addresses = on_ranks(ranks, _log_of_a_step, WIDE | accumulating(2) | OFFLOAD, device="sim")[0]
    marks = {
        entry.name: (index, entry.stream) for index, entry in reversed(list(enumerate(log))) if entry.kind == "mark"
    }
    compute_stream = next(entry.stream for entry in log if entry.name == "aten::mm")
    for layer in (1, 2, 3):
        index, copy = next(
            (i, e) for i, e in enumerate(log) if e.kind == "copy_issued" and e.host_address == addresses[layer]
        )
        assert index < marks[f"block {layer - 1}"][0]
        assert copy.stream != compute_stream


def _hold_the_last_update_until_forward_begins(values):
    began, update = threading.Event(), UnitState.update

    def held(state, *arguments):
        is_last = "output.weight" in state.starts
        assert not is_last or began.wait(20), "forward waited for the last update"
        update(state, *arguments)
        if is_last:
            simdevice.mark("last update ends")

    with tiny_trainer(values) as trainer, simdevice.event_log() as log:
        UnitState.update = held
        trainer.step()
        first_block = trainer.run.built.model.layers[0]
        first_block.register_forward_hook(lambda *_: (simdevice.mark("forward"), began.set())[1])
        trainer.step()
    return [entry.name for entry in log if entry.kind == "mark"]


def test_forward_begins_before_the_last_update_ends():
    (marks,) = on_ranks(1, _hold_the_last_update_until_forward_begins, WIDE | accumulating(1) | OFFLOAD, device="sim")
    assert marks[:2] == ["forward", "last update ends"]


def _slowly_updated(values):
    update = UnitState.update
    UnitState.update = lambda *arguments: (time.sleep(0.03), update(*arguments))
    with tiny_trainer(values) as trainer:
        losses = [trainer.step().loss for _ in range(3)] + [trainer.validate(), trainer.step().loss]
        weights = [trainer.engine.read(shard, "weight", shard.box) for shard in reversed(trainer.engine.shards)]
        return losses, weights, trainer.engine.waited_seconds


@pytest.mark.parametrize("more", [{}, {"offload.weights": False}, COMPACT], ids=["exact", "weights stay", "compact"])
def test_the_overlapped_update_equals_the_serial_one_bit_for_bit(more, accelerator):
    values = WIDE | accumulating(2) | OFFLOAD | more | {"validation.enable": True, "validation.steps": 1}
    overlapped, serial = (
        on_ranks(1, _slowly_updated, values | {"offload.overlap_update": overlap}, device=accelerator())[0]
        for overlap in (True, False)
    )
    assert overlapped[0] == serial[0]
    assert all(map(torch.equal, overlapped[1], serial[1]))
    assert overlapped[2] > 0


def _fail_the_update_on_disk(values):
    with tiny_trainer(values) as trainer:
        assert os.listdir(values["offload.disk_path"]) == [], "the state file must have no name"  # noqa: PTH208
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        trainer.step()
        errors = []
        for attempt in (trainer.step, lambda: trainer.engine.read(trainer.engine.shards[0], "weight", None)):
            with pytest.raises(UserError) as caught:
                attempt()
            errors.append(str(caught.value))
        return errors


def test_an_error_in_the_background_stops_the_next_step_and_any_save(tmp_path):
    values = WIDE | accumulating(1) | OFFLOAD | {"offload.disk_path": str(tmp_path)}
    (errors,) = on_ranks(1, _fail_the_update_on_disk, values)
    assert all("Could not write in offload.disk_path" in error for error in errors)


def test_disk_space_is_checked_before_anything_is_allocated(tmp_path):
    huge = {"model.dim": 65536, "model.ffn_dim": 1 << 22, "model.n_layers": 8, "offload.disk_path": str(tmp_path)}
    with pytest.raises(UserError, match=r"offload\.disk_path .* free, but the optimizer state needs"):
        train(OFFLOAD | huge)


def _train_with_little_pinned_memory(values):
    simdevice.set_pinned_limit(200_000)
    return train_on_rank(values)


def test_pinning_that_fails_falls_back_with_one_warning():
    values = FP32 | {"activation_checkpoint.mode": "full"}
    (outcome,) = on_ranks(1, _train_with_little_pinned_memory, values | OFFLOAD, device="sim")
    (warning,) = outcome.notices
    assert "pageable" in warning and "container" in warning and "ulimit" not in warning
    assert relative_error(outcome.losses, reference(values).losses) < 1e-5


def test_32_micro_batches_sum_as_exactly_as_stock_rounded_once(accelerator):
    values = {"training.global_batch_size": 32, "training.local_batch_size": 1, "training.steps": 1}
    ours, stock = (train(values | engine, 1, accelerator()).gradients for engine in (OFFLOAD, STOCK))
    exact, rounded = reference(values).gradients, {name: gradient.bfloat16() for name, gradient in stock.items()}
    assert relative_error(ours, exact) <= 1.2 * relative_error(rounded, exact)


@pytest.mark.parametrize(
    "more",
    [{}, OFFLOAD, OFFLOAD | {"offload.resident_layers": 2, "offload.weights": False, "offload.disk_path": True}],
    ids=["on the device", "on the host", "mixed"],
)
@pytest.mark.exhaustive_cases("on the host")
def test_compact_state_trains_like_exact_state(more, accelerator, tmp_path):
    more = more | ({"offload.disk_path": str(tmp_path)} if "offload.disk_path" in more else {})
    start = {name: weight.detach() for name, weight in plain_model(tiny_config({})).named_parameters()}
    compact, exact = train_each([more | COMPACT, STOCK], 1, accelerator())
    assert relative_error(compact.losses, exact.losses) < 1e-3
    assert relative_error(compact.weights, exact.weights) < 0.05 * relative_error(start, exact.weights)


@pytest.mark.parametrize(
    "ranks, more",
    [
        (2, {"parallelism.tensor_parallel_degree": 2}),
        (2, {"parallelism.pipeline_parallel_degree": 2, "parallelism.pipeline_parallel_microbatches": 2}),
        (2, FLOAT8 | {"quantize.linear.float8.enable_fsdp_float8_all_gather": True}),
        (1, {"lora.enable": True, "lora.quantize_base": "nf4", "offload.activations": True}),
    ],
    ids=["TP", "PP", "float8", "QLoRA"],
)
def test_compact_state_on_disk_combines_with(ranks, more, accelerator, tmp_path):
    values = OFFLOAD | more | accumulating(1, size=4) | {"model.n_layers": 2, "training.steps": 3}
    ours = values | COMPACT | {"offload.disk_path": str(tmp_path), "offload.resident_layers": 1}
    compact, exact = train_each([ours, values], ranks, accelerator(ranks))
    assert relative_error(compact.losses, exact.losses) < 1e-3
    assert relative_error(compact.norms, exact.norms) < 1e-2


def _graphs_by_step(values):
    from torch._dynamo.utils import counters

    with tiny_trainer(values) as trainer:
        return [(trainer.step(), counters["stats"]["unique_graphs"])[1] for _ in range(4)]


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.exhaustive_cases("1")
def test_blocks_share_their_graphs_and_nothing_recompiles(micro_batches, accelerator):
    values = WIDE | accumulating(micro_batches) | OFFLOAD | {"compile.enable": True, "model.n_layers": 10}
    (graphs,) = on_ranks(1, _graphs_by_step, values, device=accelerator())
    assert graphs == [1] * 4  # the block; the loss is a kernel already
