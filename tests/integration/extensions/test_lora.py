"""LoRA and QLoRA, against PEFT and against a plain process."""

import pytest
import torch

from tests import simdevice
from tests.support.adapters import LORA, QLORA, SIZES, chats, first_adapter, plain_lora
from tests.support.exhaustive import fewer_steps, if_exhaustive
from tests.support.hf_models import load_llama, save_llama
from tests.support.planning import workload
from tests.support.process import added_peak_bytes
from tests.support.ranks import on_ranks
from tests.support.settings import COMPILE, TILES, recompute, tensor
from tests.support.training import (
    FP32,
    OFFLOAD,
    STOCK,
    assert_matches_in_bf16,
    assert_matches_in_fp32,
    plain_model,
    relative_error,
    tiny_config,
    tiny_trainer,
    train,
    train_each,
    train_plainly,
)
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.bus import ALIGNMENT_BYTES
from torchtitan_ext.machine.device import take_memory_peaks
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.hf.names import hf_layer
from torchtitan_ext.models.weights.starting import starting_weights
from torchtitan_ext.nn import nf4

CASES = {
    "one rank": (1, {}),
    "stock": (2, STOCK),
    "three ranks": (3, {"activation_checkpoint.mode": "full"}),
    "offload, one rank": (1, OFFLOAD | {"training.local_batch_size": 24}),
    "offload, three ranks, tied": (3, OFFLOAD | {"model.tie_embeddings": True, "training.local_batch_size": 4}),
    "offload, HSDP": (4, OFFLOAD | {"parallelism.data_parallel_replicate_degree": 2, "training.local_batch_size": 6}),
    "offload, PP": (2, OFFLOAD | {"parallelism.pipeline_parallel_degree": 2, "training.local_batch_size": 24,
                                  "parallelism.pipeline_parallel_microbatches": 2}),
    "every option": (2, OFFLOAD | {"offload.resident_layers": 1, "offload.weights": False, "offload.activations": True,
                                   "training.tile_tokens": 64, "training.local_batch_size": 6}),
    "compiled, per-op": (1, OFFLOAD | {"compile.enable": True, "activation_checkpoint.mode": "selective",
                                       "activation_checkpoint.selective_ac_option": "op",
                                       "training.local_batch_size": 24}),
}  # fmt: skip


@pytest.mark.parametrize("method", [LORA, QLORA], ids=["LoRA", "QLoRA"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_cases(
    "one rank-LoRA",
    "stock-QLoRA",
    "three ranks-LoRA",
    "three ranks-QLoRA",
    "offload, one rank-QLoRA",
    "offload, three ranks, tied-LoRA",
    "offload, HSDP-LoRA",
    "offload, HSDP-QLoRA",
    "offload, PP-LoRA",
    "every option-LoRA",
    "compiled, per-op-LoRA",
)
def test_adapters_match_one_process(name, method, accelerator):
    ranks, values = CASES[name]
    values = method | FP32 | {"training.local_batch_size": 4} | values | fewer_steps(3)
    ours = train(values, ranks, accelerator(ranks))
    assert_matches_in_fp32(ours, plain_lora(values), max_norm=LORA["training.max_norm"])


@pytest.mark.parametrize("ranks", [2, pytest.param(6, marks=pytest.mark.exhaustive)])
def test_adapters_under_tensor_parallel_match_one_process(ranks, accelerator, tmp_path):
    whole_blocks = {"model.dim": 128, "model.ffn_dim": 256}  # of NF4, on each rank
    on_disk = OFFLOAD | {"offload.frozen": "disk", "offload.disk_path": str(tmp_path)}
    ways = [
        LORA | {"model.name": "qwen2", "model.tie_embeddings": True},
        QLORA | whole_blocks | on_disk,
        QLORA | STOCK | recompute("full"),
        *if_exhaustive(LORA | OFFLOAD | TILES, QLORA | whole_blocks | COMPILE | {"compile.backend": "aot_eager"}),
    ]
    batch = {"training.global_batch_size": 12, "training.local_batch_size": 6 // (ranks // 2)}
    jobs = [FP32 | tensor(2) | batch | fewer_steps(2) | way for way in ways]
    outcomes = train_each(jobs, ranks, accelerator(ranks))
    for values, ours in zip(jobs, outcomes, strict=True):
        plain = plain_lora(values)
        assert_matches_in_fp32(ours, plain, max_norm=LORA["training.max_norm"])
        assert relative_error(ours.weights, plain.weights) < 1e-3  # A has no gradient in the first step
    assert not outcomes[1].notices and "all of attention.wo, feed_forward.w2" in outcomes[2].notices[0]


def test_tensor_parallel_refuses_to_train_single_rows():
    with pytest.raises(UserError, match=r"cannot train single rows.*modules_to_save"):
        workload(LORA | tensor(2) | {"lora.trainable_token_indices": [5]}, 2)


@pytest.mark.parametrize("method", [LORA, QLORA], ids=["LoRA", "QLoRA"])
def test_adapters_match_the_stock_engine_in_bf16(method, accelerator):
    values = method | {"training.local_batch_size": 3, "training.steps": 2}
    assert_matches_in_bf16(*(train(values | engine, 1, accelerator()) for engine in (OFFLOAD, STOCK)))


def test_losses_follow_peft_from_the_same_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "k_proj", "v_proj", "down_proj"]
    values = LORA | FP32 | SIZES | {"model.pretrained": str(save_llama(tmp_path)), "lora.targets": targets}
    values["training.steps"] = 10
    ours, config = train(values | OFFLOAD, 3), tiny_config(values)
    peft = get_peft_model(load_llama(tmp_path), LoraConfig(r=4, lora_alpha=16, target_modules=targets))
    for name, adapter in ours.weights.items():
        if name.endswith("lora_a"):
            module = peft.base_model.model.get_submodule(hf_layer(workload(values).model.spec, name.rpartition(".")[0]))
            module.lora_A["default"].weight.data = first_adapter(config, name, adapter.shape[1])
    theirs = train_plainly(config, peft, lambda batch: peft(batch.inputs).logits)
    assert len(ours.weights) == len(theirs.weights)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-4)
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-4)


def test_dropout_is_replayed_when_blocks_are_recomputed(accelerator):
    values = LORA | FP32 | {"lora.dropout": 0.3, "training.local_batch_size": 24, "training.steps": 1}
    kept, checkpointed, parked, without = (
        train(values | more, 1, accelerator())
        for more in ({}, {"activation_checkpoint.mode": "full"}, {"offload.activations": True}, {"lora.dropout": 0})
    )
    assert relative_error(checkpointed.gradients, kept.gradients) < 1e-5
    assert relative_error(parked.gradients, kept.gradients) < 1e-5
    assert relative_error(without.gradients, kept.gradients) > 0.05


def _pinned_and_returned_bytes(values):
    with tiny_trainer(values) as trainer:
        held = simdevice.counters().pinned_live_bytes
        simdevice.reset_counters()
        trainer.step()
        trained = sum(shard.box.numel for shard in trainer.engine.shards if shard.trainable)
        return held - 4 * trained, simdevice.counters().bytes_to_host - 2 * trained, trainer.run.args


@pytest.mark.parametrize("method, limit", [(LORA, 2), (QLORA, 0.57)], ids=["LoRA", "QLoRA"])
def test_frozen_weights_are_small_and_never_come_back(method, limit):
    values = method | OFFLOAD | {"model.ffn_dim": 192, "training.local_batch_size": 24}
    ((frozen_bytes, returned_bytes, args),) = on_ranks(1, _pinned_and_returned_bytes, values, device="sim")
    in_linears = sum(each.numel for each in plain_spec(args).parameters.values() if each.is_block_matrix)
    gaps_after_norms = (2 * args.n_layers + 1) * (ALIGNMENT_BYTES - 2 * args.dim)
    assert 0.5 < (frozen_bytes - gaps_after_norms - 2 * (plain_spec(args).numel - in_linears)) / in_linears <= limit
    assert returned_bytes == 16  # the loss and the norm


def _peak(values):
    with tiny_trainer(values) as trainer:
        trainer.step()
        return take_memory_peaks(trainer.world.device).allocated_bytes


@pytest.mark.parametrize("compiled", [False, True])
def test_dequantised_weights_are_not_kept_for_backward(compiled, accelerator):
    values = (
        QLORA | OFFLOAD | {"model.dim": 256, "model.ffn_dim": 1024, "training.seq_len": 2, "compile.enable": compiled}
    )
    values |= {"training.local_batch_size": 1, "training.global_batch_size": 1}
    shallow, deep = (on_ranks(1, _peak, values | {"model.n_layers": n}, device=accelerator())[0] for n in (3, 6))
    assert deep - shallow < 256 * 1024 * 2  # three more blocks, and less than one more matrix


def _added_while_loading(values):
    with tiny_trainer(values) as trainer:
        config = trainer.config
        source = starting_weights(config.model, config.checkpoint, trainer.run.args, 0)
        return added_peak_bytes(lambda: trainer.run.built.load(source))


@pytest.mark.parametrize("method", [OFFLOAD, QLORA | OFFLOAD], ids=["full", "QLoRA"])
def test_loading_adds_less_than_two_of_the_largest_tensor_to_the_shard(method, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "vocab_size": 8192, "num_hidden_layers": 1}
    values = method | SIZES | {"model.pretrained": str(save_llama(tmp_path, dtype=torch.bfloat16, **sizes))}
    assert max(on_ranks(3, _added_while_loading, values)) < 2 * 8192 * 512 * 2


def test_nf4_picks_the_nearest_level_of_each_block():
    weight = torch.randn(5, 150, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    restored = nf4.dequantize(*nf4.quantize(weight), 150)
    for block, ours in zip(weight.split(64, 1), restored.split(64, 1), strict=True):
        levels = block.abs().amax(1, keepdim=True) * torch.tensor(nf4.LEVELS)
        assert torch.equal(ours, levels.gather(1, (block[..., None] - levels[:, None]).abs().argmin(-1)))


def test_nf4_has_torchaos_levels():
    from torchao import dtypes, quantization

    to_nf4 = getattr(quantization, "to_nf4", None) or dtypes.to_nf4  # it moved in torchao 0.18
    theirs = to_nf4(torch.ones(256, 64)).nf4
    assert theirs.tolist() == pytest.approx(nf4.LEVELS, abs=1e-4)


@pytest.mark.parametrize(
    "values, message",
    [
        ({"lora.targets": ["q_proj", "qkv"]}, "'qkv' matches no layer"),
        ({"lora.targets": []}, "matches no layer"),
        (QLORA | {"model.converters": ["float8"]}, "does not work with float8"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(UserError, match=message):
        tiny_config(LORA | values)


@pytest.mark.parametrize(
    "ranks, more",
    [
        (1, {}),
        (3, OFFLOAD),
        (1, OFFLOAD | {"compile.enable": True}),
        (1, {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}),
        (2, {"parallelism.tensor_parallel_degree": 2}),
        (2, {"parallelism.pipeline_parallel_degree": 2}),
    ],
    ids=["one rank", "offload", "compiled", "per-op", "TP", "PP"],
)
@pytest.mark.exhaustive_cases("one rank", "per-op")
def test_packed_examples_train_as_unpacked_ones_do(ranks, more, accelerator, tmp_path):
    values = chats(tmp_path) | FP32 | {"training.global_batch_size": 12, "training.steps": 3, "model.n_layers": 2}
    packed = train(values | more | {"training.local_batch_size": 2}, ranks, accelerator(ranks))
    config = tiny_config(values | {"data.packing": False})
    model = plain_model(config)
    assert_matches_in_fp32(packed, train_plainly(config, model, lambda batch: model(batch.inputs)))
