"""float8, emulated so that it runs anywhere."""

from unittest.mock import patch

import pytest
import torch

from tests import simdevice
from tests.support import FIXTURES
from tests.support.ranks import on_ranks
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    STOCK,
    relative_error,
    tiny_trainer,
    train,
    train_each,
    train_on_rank,
)
from torchtitan_ext.config.load import load_config
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.extensions.float8 import ALL_GATHER, CONVERTER, PRECOMPUTE

SHORT = FLOAT8 | {"training.steps": 2, "training.local_batch_size": 2, "training.global_batch_size": 12}
SHORT |= {"model.n_layers": 2}
TWO_GPU = FIXTURES / "two_gpu_float8.toml"


@pytest.mark.parametrize(
    "ranks, values",
    [
        (2, FP32),
        (2, FP32 | {PRECOMPUTE: True}),
        (2, FP32 | STOCK),
        (2, OFFLOAD | {PRECOMPUTE: True}),
        (2, OFFLOAD | {"offload.max_micro_batches": 1, "offload.weights": False}),
        (2, OFFLOAD | FP32 | {"offload.resident_layers": 1, "training.tile_tokens": 32}),
        (3, OFFLOAD | {"model.ffn_dim": 192}),
        (4, OFFLOAD | {"parallelism.tensor_parallel_degree": 2, "training.global_batch_size": 4}),
        (4, OFFLOAD | {"parallelism.pipeline_parallel_degree": 2, "model.n_layers": 4}),
    ],
    ids=["fp32", "precomputed", "stock", "fast", "weights stay", "resident, tiles", "uneven", "TP", "PP"],
)
@pytest.mark.exhaustive_cases("fp32", "weights stay")
def test_gathering_in_float8_changes_nothing(ranks, values, accelerator):
    values = {"training.global_batch_size": 12 if ranks == 3 else 8} | values  # two micro-batches
    on, off = train_each([SHORT | values | {ALL_GATHER: gather} for gather in (True, False)], ranks, accelerator(ranks))
    assert (on.losses, on.norms) == (off.losses, off.norms)
    assert all(torch.equal(on.weights[name], weight) for name, weight in off.weights.items())
    assert any("do not divide among 3 ranks" in notice for notice in on.notices) == (ranks == 3)


def test_gathering_in_float8_works_over_gloo():
    on, off = train_each([SHORT | OFFLOAD | {ALL_GATHER: gather} for gather in (True, False)], 2)
    assert on.losses == off.losses


def _gathered(values):
    with tiny_trainer(values) as trainer:
        dtypes = set()
        wq = trainer.run.built.model.layers[0].attention.wq
        wq.register_forward_pre_hook(lambda linear, _: dtypes.add(getattr(linear.weight, "_data", linear.weight).dtype))
        trainer.step()
        sizes = simdevice.counters().collective_bytes
        return dtypes, sum(size for (kind, _), size in sizes.items() if kind == "all_gather")


def test_float8_bytes_are_what_is_gathered():
    values = SHORT | OFFLOAD | {"model.n_layers": 8, "training.global_batch_size": 4}
    on, off = (on_ranks(2, _gathered, values | {ALL_GATHER: gather}, device="sim")[0] for gather in (True, False))
    assert (on[0], off[0]) == ({torch.float8_e4m3fn}, {torch.bfloat16})
    assert on[1] / off[1] == pytest.approx(0.5, abs=0.02)  # the embedding and the norms stay in bf16


@pytest.mark.parametrize(
    "ranks, layout",
    [
        (1, {}),
        (1, {f"{CONVERTER}.recipe_name": "rowwise"}),
        (1, {f"{CONVERTER}.recipe_name": "rowwise_with_gw_hp", "model.tie_embeddings": True}),
        (2, {"parallelism.tensor_parallel_degree": 2}),
    ],
    ids=["tensorwise", "rowwise", "rowwise_with_gw_hp, tied", "TP"],
)
@pytest.mark.exhaustive_cases("TP", "tensorwise")
def test_float8_follows_the_stock_engine_over_20_steps(ranks, layout, accelerator):
    values = layout | {"training.steps": 20, "model.n_layers": 2, "training.global_batch_size": 4}
    ours = train(values | FLOAT8 | OFFLOAD | {"training.local_batch_size": 4}, ranks, accelerator(ranks))
    alone = values | {"parallelism.tensor_parallel_degree": 1}
    first_step = {"training.local_batch_size": 4, "training.steps": 1}  # whose gradients are compared
    stock, bf16 = train_each([alone | FLOAT8 | STOCK | {"training.local_batch_size": 2}, alone | first_step])
    assert relative_error(ours.losses, stock.losses) < 0.02
    assert 0.02 < relative_error(ours.gradients, bf16.gradients) < 0.2, "float8's rounding must show"


def _float8_layers(values):
    from torchao.float8.float8_linear import Float8Linear

    with tiny_trainer(values) as trainer:
        modules = trainer.run.built.model.named_modules()
        return {name.rpartition(".")[2] for name, module in modules if isinstance(module, Float8Linear)}


def test_filtered_and_unaligned_layers_are_left_alone():
    values = SHORT | {f"{CONVERTER}.filter_fqns": ["output", "wk"], "model.ffn_dim": 168}
    assert on_ranks(1, _float8_layers, values) == [{"wq", "wv", "wo"}]


def test_a_device_without_float8_gets_a_notice_and_bf16():
    values = SHORT | {f"{CONVERTER}.emulate": False}
    asked, plain = train(values), train(values | {"model.converters": []})
    assert asked.losses == plain.losses
    assert "needs a GPU of SM 8.9" in asked.notices[0]


def test_real_float8_matmuls_follow_the_emulated_ones(accelerator):
    if accelerator() != "cuda" or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs --gpu and SM 8.9")
    real, emulated = (train(SHORT | OFFLOAD | {f"{CONVERTER}.emulate": flag}, 1, "cuda") for flag in (False, True))
    assert relative_error(real.losses, emulated.losses) < 0.02


def _losses_with_real_matmuls(values, pads):
    from torchtitan_ext.extensions import float8

    with (
        patch("torchtitan_ext.machine.device.has_float8_matmul", lambda device: True),
        patch.object(float8, "_needs_padding", float8._needs_padding if pads else lambda job: False),
    ):
        return [train_on_rank(values | {f"{CONVERTER}.emulate": flag}).losses for flag in (False, True)]


@pytest.mark.parametrize(
    "values",
    [
        {"training.local_batch_size": 3, "training.tile_tokens": 32},
        {"training.seq_len": 20},
        {"training.loss_chunk_tokens": 24},
    ],
    ids=["tiles", "sequences", "chunks"],
)
def test_a_count_of_tokens_that_the_real_matmul_refuses_is_padded(values):
    values = SHORT | {"training.global_batch_size": 6, "model.n_layers": 1} | values
    assert relative_error(*on_ranks(1, _losses_with_real_matmuls, values, True, device="sim")[0]) < 1e-3
    with pytest.raises(AssertionError, match="must divide by 16"):
        on_ranks(1, _losses_with_real_matmuls, values, False, device="sim")


def _run_the_two_gpu_config(folder):
    from torchtitan_ext.training.run import open_run
    from torchtitan_ext.training.trainer import Trainer

    casts = []

    def counting(graph, inputs):
        """aot_eager, noting the casts to float8 in each graph that runs."""
        from torch._dynamo.backends.common import aot_autograd

        def compile(module, _):
            count = sum(node.kwargs.get("dtype") == torch.float8_e4m3fn for node in module.graph.nodes)
            return torch._functorch.aot_autograd.make_boxed_func(lambda *args: (casts.append(count), module(*args))[1])

        partition = torch._functorch.partitioners.min_cut_rematerialization_partition
        return aot_autograd(fw_compiler=compile, partition_fn=partition)(graph, inputs)

    torch._dynamo.register_backend(counting)
    overrides = ["--job.dump_folder", folder, "--compile.backend", "counting"]
    with open_run(load_config(TWO_GPU, overrides, BUILT_IN)) as run:
        trainer = Trainer(run)
        return [trainer.step().loss for _ in range(run.total_steps)], max(casts)


def test_tp_compile_per_op_checkpointing_float8_and_offload_train_together(accelerator, tmp_path):
    losses, casts_in_a_block = on_ranks(2, _run_the_two_gpu_config, str(tmp_path), device=accelerator(2))[0]
    assert casts_in_a_block >= 7 + 4  # the weights, and at least each distinct input
    assert losses[-1] < losses[0] - 0.2
