"""LoRA runs, and the plain process that they are compared with."""

import json

import torch

from tests.support.training import (
    plain_model,
    tiny_config,
    train_plainly,
)
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.source import architecture
from torchtitan_ext.models.weights.adapters import AdaptedWeights
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.nn import nf4

LORA = {"lora.enable": True, "lora.rank": 4, "training.max_norm": 0.01, "optimizer.lr": 3e-3}
QLORA = LORA | {"lora.quantize_base": "nf4"}
SIZES = dict.fromkeys(f"model.{size}" for size in ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "vocab_size"))


def first_adapter(config, name, in_features):
    args = architecture(config.model, config.checkpoint)
    source = AdaptedWeights(RandomWeights(args, 0), args, config.job.seed)
    return source.read(name, Box.whole((config["lora.rank"], in_features)))


def plain_lora(values, change=lambda name, linear: None):
    """The adapters as forward hooks on an ordinary model, whose weights are dequantised for QLoRA."""
    config = tiny_config(values)
    model = plain_model(config).requires_grad_(False)
    for name, linear in model.layers.named_modules(prefix="layers"):
        if isinstance(linear, torch.nn.Linear):
            if config["lora.quantize_base"] == "nf4":
                linear.weight.copy_(nf4.dequantize(*nf4.quantize(linear.weight), linear.in_features))
            change(name, linear)
            linear.lora_a = torch.nn.Parameter(first_adapter(config, f"{name}.lora_a", linear.in_features))
            linear.lora_b = torch.nn.Parameter(torch.zeros(linear.out_features, 4))
            linear.register_forward_hook(lambda m, x, out: out + 16 / 4 * x[0] @ m.lora_a.T @ m.lora_b.T)
    return train_plainly(config, model, lambda batch: model(batch.inputs, batch.positions))


def chats(folder):
    rows = [{"prompt": "Count to " + str(n), "completion": " ".join(map(str, range(n)))} for n in range(1, 13)]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"training.dataset": "sft", "training.dataset_path": str(folder / "chats.jsonl"), "training.seq_len": 192}
