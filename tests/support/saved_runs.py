"""Checkpoints as a run would leave them, made without training, beside the model that each one stands for."""

from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.checkpoint_fakes import checkpointer, describe, one_rank, progress_at
from tests.support.hf_models import TOKENIZER_SIZE, build_llama
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.models.hf.config import read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles
from torchtitan_ext.models.weights.pretrained import HuggingFaceWeights
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.nn import nf4

TOKENS = torch.randint(TOKENIZER_SIZE, (2, 48), generator=torch.Generator().manual_seed(0))
RANK, ALPHA = 4, 6.0


def save_run(dump_folder, base, *, lora=False, targets=("layers.",), config=None, args=None, weights=None, noise=0.03):
    """`base` is a Hugging Face folder. `weights` replaces its weights, with a source or with "random"."""
    files = ModelFiles(str(base))
    args = args or read_architecture(files)
    source = RandomWeights(args, 5) if weights == "random" else weights or HuggingFaceWeights(files, args)
    settings = {"training.mixed_precision_param": "float32", "lora.enable": lora, "lora.rank": RANK}
    settings |= {"lora.alpha": ALPHA, "lora.dropout": 0.0, "lora.quantize_base": "none"} | (config or {})

    model = build_llama(args, source).requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        if lora:
            tensors = _adapt(model, targets, settings)
        else:
            tensors = {name: p.add_(noise * torch.randn_like(p)) for name, p in model.named_parameters()}

    state = SimpleNamespace(
        shards=[Shard(name, tuple(t.shape), Box.whole(t.shape), True, True) for name, t in tensors.items()],
        read=lambda shard, field, chunk: tensors[shard.name][chunk.slices].clone(),
        updates_done=1,
    )
    run = describe(
        architecture=args,
        config=settings,
        base_weights=source.origin if lora else None,
        save_tokenizer=load_tokenizer(Path(base)).save_pretrained,
    )
    export_dtype = settings.get("checkpoint.export_dtype", "float32")
    with one_rank(), checkpointer(dump_folder, run, last_save_model_only=True, export_dtype=export_dtype) as saver:
        step_folder = saver.save(state, progress_at(1), last=True)
    return SimpleNamespace(dump_folder=dump_folder, step_folder=step_folder, model=model)


def _adapt(model, targets, settings):
    """Freeze as training does, and add each adapter as a branch of its own, unmerged."""
    adapters = {}
    for name, weight in model.named_parameters():
        is_block_linear = name.startswith("layers.") and weight.dim() == 2
        if is_block_linear and settings["lora.quantize_base"] == "nf4":
            weight.copy_(nf4.dequantize(*nf4.quantize(weight), weight.shape[1]))
        else:
            weight.copy_(weight.to(getattr(torch, settings["training.mixed_precision_param"])))
        if is_block_linear and any(target in name for target in targets):
            module = name.removesuffix(".weight")
            a = adapters[f"{module}.lora_a"] = 0.1 * torch.randn(RANK, weight.shape[1])
            b = adapters[f"{module}.lora_b"] = 0.1 * torch.randn(weight.shape[0], RANK)
            model.get_submodule(module).register_forward_hook(
                lambda _, inputs, output, a=a, b=b: output + inputs[0] @ a.T @ b.T * (ALPHA / RANK)
            )
    return adapters
