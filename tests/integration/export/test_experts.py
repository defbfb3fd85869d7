"""Experts in folders: fused or a tensor for each, quantised or not, and their adapters in PEFT's layout."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny_models import load_model, save_tiny_model
from tests.integration.export.test_transformers import TOKENS, assert_same_logits, trained_logits
from tests.support.adapters import LORA, QLORA
from tests.support.hf_models import save_tokenizer
from tests.support.mixtures import EXPERTS, mixture, skewed, with_an_adapter_of_pefts
from tests.support.planning import workload
from tests.support.quantised import bitsandbytes_settings, fp8_settings, in_four_bits, in_fp8, write_folder
from tests.support.ranks import on_ranks
from tests.support.runs import final_state, run
from tests.support.training import FP32, OFFLOAD, train_each
from torchtitan_ext import export
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.errors import UserError
from torchtitan_ext.inference.placement import place
from torchtitan_ext.inference.trained import trained_model
from torchtitan_ext.nn import nf4


def tuning(base, folder):
    settings = {"job.dump_folder": str(folder), "checkpoint.enable": True, "optimizer.lr": 1e-2}
    return mixture("qwen3_moe") | FP32 | OFFLOAD | settings | {"model.pretrained": str(base)}


def fused_copy(source, folder):
    save_file(load_model(source).state_dict(), shutil.copytree(source, folder) / "model.safetensors")
    return folder


def test_fused_experts_and_single_ones_train_alike_and_are_exported_as_they_came(tmp_path):
    bases = {"single": skewed("qwen3_moe"), "fused": fused_copy(skewed("qwen3_moe"), tmp_path / "base")}
    single, fused = on_ranks(1, trained_logits, [tuning(base, tmp_path / name) for name, base in bases.items()])[0]
    assert torch.equal(single, fused)
    for name, base in bases.items():
        exported = export(tmp_path / name, tmp_path / f"{name} model")
        before, after = (load_file(folder / "model.safetensors") for folder in (base, exported))
        assert {key: each.shape for key, each in before.items()} == {key: each.shape for key, each in after.items()}
        assert ("model.layers.0.mlp.experts.5.up_proj.weight" in after) == (name == "single")
        assert_same_logits(load_model(exported), single)


@pytest.mark.parametrize("values", [{"lora.expert_rank": 3, "lora.dropout": 0.1}, {"lora.targets": ["gate_up_proj"]}])
def test_an_adapter_goes_to_peft_and_comes_back(values, tmp_path):
    from peft import PeftModel

    base = skewed("gpt_oss")
    on_ranks(1, trained_logits, [tuning(base, tmp_path / "run") | LORA | values])
    adapter = export(tmp_path / "run", tmp_path / "adapter", dtype="float32")
    again = tuning(base, tmp_path / "again") | LORA | {"lora.init_adapter": str(adapter), "optimizer.lr": 1e-12}
    ((logits,),) = on_ranks(1, trained_logits, [again])
    assert_same_logits(PeftModel.from_pretrained(load_model(base), adapter), logits)
    assert_same_logits(load_model(export(tmp_path / "run", tmp_path / "merged", merge=True)), logits)
    assert not torch.allclose(load_model(base)(input_ids=TOKENS).logits, logits, atol=1e-2)


def test_adapters_that_cannot_be_read_or_written_are_refused(tmp_path):
    values = with_an_adapter_of_pefts("qwen3_moe")
    adapter = shutil.copytree(values["lora.init_adapter"], tmp_path / "adapter")
    values = values | {"lora.init_adapter": str(adapter)}
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"target_parameters": ["mlp.gate.weight"]}))
    with pytest.raises(UserError, match=r"mlp\.gate\.weight, which is no stack of this model's experts"):
        workload(values)
    old = {"base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight": torch.ones(2, 48)}
    save_file(old, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match="an adapter of its own for each expert"):
        workload(values)

    whole = tuning(skewed("qwen3_moe"), tmp_path / "run") | LORA | {"lora.modules_to_save": ["experts"]}
    ((logits,),) = on_ranks(1, trained_logits, [whole])
    with pytest.raises(UserError, match=r"no module in PEFT\. Add --merge"):
        export(tmp_path / "run", tmp_path / "its adapter")
    assert_same_logits(load_model(export(tmp_path / "run", tmp_path / "merged", merge=True)), logits)


def _in_mxfp4(name, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (experts, inputs, outputs), generator = weight.shape, torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
    values = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def _in_our_nf4(name, weight):
    return {name: weight}, nf4.dequantize(*nf4.quantize(weight), weight.shape[1]).contiguous()


_WIDE = {"num_hidden_layers": 2, "hidden_size": 64}
_QWEN = "qwen3_moe", _WIDE | {"moe_intermediate_size": 64}
FORMATS = {  # the model, how a tensor is quantised, config.json's settings for it, and the run's storage
    "FP8, a tensor for each": (*_QWEN, lambda *each: in_fp8(*each, block=(24, 128)), fp8_settings((24, 128)), "fp8"),
    "FP8, fused": (*_QWEN, lambda *each: in_fp8(*each, block=(24, 128)), fp8_settings((24, 128)), "fp8"),
    "bitsandbytes": (*_QWEN, in_four_bits, bitsandbytes_settings(), "nf4"),
    "MXFP4": ("gpt_oss", _WIDE | {"intermediate_size": 96}, _in_mxfp4, {"quant_method": "mxfp4"}, "mxfp4"),
    "QLoRA": (*_QWEN, _in_our_nf4, None, "nf4"),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.exhaustive_cases("FP8, fused", "bitsandbytes")
def test_quantised_experts_stay_as_they_are_stored_and_train_as_their_values_do(name, tmp_path, accelerator):
    model_type, sizes, quantize, settings, storage = FORMATS[name]
    source = save_tokenizer(save_tiny_model(model_type, tmp_path / "source", **sizes))
    source = fused_copy(source, tmp_path / "fused") if "fused" in name else source
    config, stored, plain = json.loads((source / "config.json").read_text()), {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        is_quantised = "_proj" in key and "bias" not in key and ("experts" in key or name == "QLoRA")
        tensors, plain[key] = quantize(key, weight) if is_quantised else ({key: weight}, weight)
        stored |= tensors
    quantised = write_folder(shutil.copytree(source, tmp_path / "quantised"), stored, settings, config)
    dequantised = write_folder(shutil.copytree(source, tmp_path / "dequantised"), plain, None, config)

    on_disk = {"offload.frozen": "disk", "offload.disk_path": str(tmp_path / "frozen")}
    ours = tuning(quantised, tmp_path / "run") | (QLORA if name == "QLoRA" else LORA) | on_disk
    found, expected = train_each([ours, tuning(dequantised, tmp_path / "plain") | LORA], 3, accelerator(3))
    assert (found.losses, found.norms) == (expected.losses, expected.norms)

    ((logits,),) = on_ranks(1, trained_logits, [ours | {"job.dump_folder": str(tmp_path / "saved")}])
    saved = SavedCheckpoint(tmp_path / "saved/checkpoint/step-2")
    assert [each.storage for each in saved.spec.expert_stacks] == [storage] * 4
    assert_same_logits(load_model(export(tmp_path / "saved", tmp_path / "merged", merge=True, dtype="float32")), logits)
    compact, places = place(trained_model(saved), torch.device("cpu"), torch.float32, host_bytes=1e9)
    assert places["host"] > EXPERTS
    torch.testing.assert_close(compact(TOKENS), logits, rtol=1e-4, atol=1e-4)


def _run(folder, values, stop_after=None):
    run(folder, values, stop_after)


def test_adapters_on_experts_resume_under_another_layout(tmp_path):
    values = mixture("qwen3_moe") | FP32 | OFFLOAD | QLORA | {"training.steps": 6, "moe.aux_loss_coef": 0.1}
    on_ranks(1, _run, tmp_path / "unbroken", values)
    on_ranks(3, _run, tmp_path / "resumed", values, 2)
    on_ranks(1, _run, tmp_path / "resumed", values)
    torch.testing.assert_close(
        final_state(tmp_path / "resumed"), final_state(tmp_path / "unbroken"), rtol=1e-3, atol=1e-4
    )
