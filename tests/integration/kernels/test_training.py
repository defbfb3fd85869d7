"""Training on the twins: the same maths as on the references, and the work that they are meant to save."""

import pytest
import torch
from torch import nn

from tests.support.adapters import LORA, QLORA, chats, plain_lora
from tests.support.counting import kernels_of_a_step
from tests.support.exhaustive import fewer_steps
from tests.support.ranks import on_ranks
from tests.support.settings import COMPACT, COMPILE, TIED, TILES, accumulating, pipeline, recompute, tensor
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    REFERENCE,
    TINY,
    TRITON,
    assert_matches_in_fp32,
    reference,
    relative_error,
    tiny_trainer,
    train_each,
)
from torchtitan_ext.extension import Extension
from torchtitan_ext.nn.mixin import mix_in

SMALL = {"model.n_layers": 2, "training.global_batch_size": 6, "training.local_batch_size": 2}
TWO_TOGETHER = OFFLOAD | {"training.local_batch_size": 3}
TEXT = {"training.dataset": None, "training.dataset_path": None}

# Packed examples, unless a case says otherwise.
CASES = {
    "no offload, whole sequences": (1, recompute("2") | TEXT | {"training.local_batch_size": 6}),
    "QLoRA, offload": (1, QLORA | TWO_TOGETHER),
    "LoRA, per-op, compiled": (1, LORA | recompute("op") | COMPILE | {"training.local_batch_size": 6}),
    "FSDP 3, tied, tiles": (3, TIED | TILES | OFFLOAD | {"offload.resident_layers": 1, "training.local_batch_size": 1}),
    "TP 2": (2, tensor(2) | recompute("full") | {"training.local_batch_size": 6}),
    "PP 2": (2, pipeline("1F1B") | recompute("op") | {"training.local_batch_size": 6}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_cases("TP 2", "PP 2")
def test_a_model_on_triton_is_exact_in_fp32_and_as_near_as_the_reference_in_bf16(name, accelerator, tmp_path):
    pytest.importorskip("triton")
    ranks, values = CASES[name]
    values = chats(tmp_path) | SMALL | {"training.seq_len": 96, "training.loss_chunk_tokens": 512} | values
    values |= fewer_steps(3 if "lora.enable" in values else 2)  # an adapter's first matrix moves from the second on
    one_step = {"training.steps": 1}
    runs = [values | TRITON | FP32, values | TRITON | one_step, values | REFERENCE | one_step]
    in_fp32, on_twins, on_references = train_each(runs, ranks, accelerator(ranks))
    exact = plain_lora(values) if "lora.enable" in values else reference(values)
    assert_matches_in_fp32(in_fp32, exact, (TINY | values)["training.max_norm"])
    errors = [relative_error(outcome.gradients, exact.gradients) for outcome in (on_twins, on_references)]
    assert errors[0] <= 1.1 * errors[1]
    assert errors[0] != errors[1], "the twins must have run"


@pytest.mark.parametrize("more", [FLOAT8, COMPACT], ids=["float8", "compact"])
def test_options_that_change_the_maths_do_so_alike_on_triton(more, accelerator):
    pytest.importorskip("triton")
    values = SMALL | more | {"training.local_batch_size": 6} | fewer_steps(3)
    on_twins, on_references = train_each([values | TRITON, values | REFERENCE], 1, accelerator())
    exact = reference(SMALL | fewer_steps(3))
    for part in ("gradients", "weights"):
        errors = [relative_error(getattr(run, part), getattr(exact, part)) for run in (on_twins, on_references)]
        assert errors[0] <= 1.1 * errors[1] and errors[0] != errors[1], part


def kernels_of_a_block(*runs):
    counted = kernels_of_a_step(*(values | {"model.n_layers": layers} for values in runs for layers in (2, 3)))
    return [three - two for (two, _), (three, _) in zip(counted[::2], counted[1::2], strict=True)]


def matmuls(kernels):
    return kernels["mm"] + kernels["addmm"] + kernels["addmm_"]


def test_a_recomputed_block_skips_its_last_matmul():
    kept, checkpointed, offloaded = kernels_of_a_block({}, recompute("full"), OFFLOAD | {"offload.activations": True})
    assert matmuls(kept) == 3 * 7
    assert matmuls(checkpointed) == matmuls(offloaded) == 3 * 7 + 6


def test_weight_gradients_go_into_their_sums_with_no_pass_of_their_own():
    one, three = kernels_of_a_block(OFFLOAD, OFFLOAD | accumulating(3))
    assert (one["addmm"], three["addmm"]) == (7, 3 * 7)
    assert (one["add_"], three["add_"]) == (0, 2 * 2)  # the two norms'
    assert one["zero_"] == one["fill_"] == 0


def test_adapters_with_one_input_share_their_first_matmul():
    shared, with_dropout = kernels_of_a_block(LORA, LORA | {"lora.dropout": 0.1})
    per_layer, per_input = 5, 3  # W and B forward, and three in backward; A forward, and two in backward
    assert matmuls(shared) == 7 * per_layer + 4 * per_input
    assert matmuls(with_dropout) == 7 * (per_layer + per_input)  # each draws a mask of its own, as in PEFT


def test_with_offload_nf4_is_dequantised_once_in_each_direction_for_all_micro_batches():
    offloaded, not_offloaded = kernels_of_a_block(
        QLORA | OFFLOAD | accumulating(4) | recompute("full"), QLORA | accumulating(4)
    )
    assert (offloaded["dequantize_nf4"], not_offloaded["dequantize_nf4"]) == (2 * 7, 4 * 2 * 7)


def test_state_on_the_device_is_updated_in_one_kernel_for_each_unit():
    resident = OFFLOAD | {"offload.resident_layers": 2}
    stock = {"offload.engine": "stock"}
    counted = kernels_of_a_step({}, COMPACT, resident, resident | COMPACT, stock)
    assert [(kernels["adam_exact"], kernels["adam_compact"]) for kernels, _ in counted] == [
        (6, 0), (0, 6), (2, 0), (0, 2), (0, 0),
    ]  # fmt: skip


def test_packed_examples_take_one_attention_call_and_the_step_still_reads_the_device_once(tmp_path):
    values = chats(tmp_path) | accumulating(2, size=2) | {"offload.max_micro_batches": 1} | OFFLOAD
    (kernels, counters), (per_op, _), (in_fp32, _) = kernels_of_a_step(values, values | recompute("op"), values | FP32)
    for counted in (kernels, per_op):
        assert counted["_flash_attention_forward"] == 2 * 4
        assert counted["_flash_attention_backward"] == 2 * 2 * 4  # examples this short take two, to bound the workspace
        assert not any("scaled_dot_product" in name for name in counted)
    assert (counters.blocking_copies_to_host, counters.blocking_copies_to_device) == (1, 0)
    assert counters.host_syncs == 1  # for the last gradient to land
    assert in_fp32["_flash_attention_forward"] == 0, "flash attention takes no fp32"


def _graphs_by_step(values):
    from torch._dynamo.utils import counters

    with tiny_trainer(values) as trainer:
        return [(trainer.step(), counters["stats"]["unique_graphs"])[1] for _ in range(3)]


def test_examples_of_other_lengths_compile_nothing_anew(accelerator, tmp_path):
    values = chats(tmp_path) | QLORA | OFFLOAD | COMPILE | accumulating(2) | {"model.n_layers": 2}
    assert on_ranks(1, _graphs_by_step, values, device=accelerator()) == [[1, 1, 1]]


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * super().forward(x)


class HalvedMLP(nn.Module):
    def mlp(self, x):
        return super().mlp(x) / 2


class Squashed(nn.Module):
    def forward(self, *inputs):
        return super().forward(*inputs).tanh()  # its backward reads the block's last matmul


class Meddling(Extension):
    """Changes the model in each way that a twin could pass over."""

    def contribute(self, policies, job):
        policies.transforms["adapt"].append(self._change)
        policies.cross_entropy_wrappers.append(self._with_penalty)

    def _change(self, model):
        first, second, third, fourth = model.layers
        first.attention.wk.register_forward_hook(lambda layer, inputs, output: -output)
        first.ffn_norm.register_forward_pre_hook(lambda norm, inputs: inputs[0] + 1)
        mix_in(second.feed_forward.w3, Doubled)
        mix_in(second.attention_norm, Doubled)
        mix_in(third, HalvedMLP)
        mix_in(fourth, Squashed)
        fourth.attention.wo.forward = lambda x: nn.Linear.forward(fourth.attention.wo, x).flip(-1)

    def _with_penalty(self, cross_entropy):
        def penalized(logits, labels, scale, group):
            loss, gradient = cross_entropy(logits, labels, scale, group)
            return loss + scale * logits.square().sum() / 200, gradient + scale * logits / 100

        return penalized


def test_what_an_extension_changes_is_not_passed_over(accelerator):
    values = FP32 | OFFLOAD | {"job.extensions": [f"{__name__}:Meddling"], "training.steps": 2}
    on_twins, on_references = train_each([values, values | REFERENCE], 1, accelerator())
    assert_matches_in_fp32(on_twins, on_references)
    assert relative_error(on_twins.gradients, reference({}).gradients) > 0.5


class ReadsTheWeights(Extension):
    def contribute(self, policies, job):
        def check(model):
            assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}

        policies.after_step.append(check)


def _engines(runs):
    names = []
    for values in runs:
        with tiny_trainer(values) as trainer:
            trainer.step()
            names.append(type(trainer.engine).__name__)
    return names


def test_without_offload_the_stock_engine_stays_for_those_who_count_on_it(accelerator):
    outside = {"job.extensions": [f"{__name__}:ReadsTheWeights"]}
    runs = [{}, REFERENCE, {"offload.engine": "stock"}, {"optimizer.implementation": "foreach"}, outside]
    (names,) = on_ranks(1, _engines, [accumulating(1) | values for values in runs], device=accelerator())
    assert names == ["FastEngine"] + ["StockEngine"] * 4
