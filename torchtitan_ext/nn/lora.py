"""Linear layers for LoRA and QLoRA. They are made on the meta device; `weight` keeps its name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtitan_ext.nn import nf4
from torchtitan_ext.nn.mixin import mix_in


class NF4Linear(nn.Module):
    """A frozen linear layer in 4 bits. Both of its tensors have one row per output, so FSDP shards them as they are.

    The codes are held as fp32 words, eight to each, because torch 2.11 cannot shard integers.
    """

    STORED_LEAVES = ("weight_codes", "weight_scales")
    gathers_as_stored = True
    level_pairs: Tensor
    bias: nn.Parameter | None
    dequantized: Tensor | None = None  # set by `holding_dequantized`

    def __init__(
        self, in_features: int, out_features: int, level_pairs: Tensor, bias: nn.Parameter | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        blocks = nf4.blocks_per_row(in_features)
        codes = torch.empty(out_features, blocks * nf4.BLOCK_SIZE // 8, device="meta")
        self.weight_codes = nn.Parameter(codes, requires_grad=False)
        self.weight_scales = nn.Parameter(torch.empty(out_features, blocks, device="meta"), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("level_pairs", level_pairs, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.dequantized is not None:
            out = F.linear(x, self.dequantized)
        else:  # backward dequantises again; otherwise autograd would keep every layer's full weight
            out = checkpoint(self._project, x, use_reentrant=False, preserve_rng_state=False)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def _project(self, x: Tensor) -> Tensor:
        return F.linear(x, self.dequantize(x.dtype))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        codes = self.weight_codes.view(torch.uint8)
        return nf4.dequantize(codes, self.weight_scales, self.in_features, self.level_pairs, dtype)


@contextmanager
def holding_dequantized(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Dequantise its NF4 layers once for all uses inside. Those must be checkpointed, or they keep the weights."""
    layers = [layer for layer in module.modules() if isinstance(layer, NF4Linear)]
    try:
        for layer in layers:
            layer.dequantized = layer.dequantize(dtype)
        yield
    finally:
        for layer in layers:
            layer.dequantized = None


class LowRank(nn.Module):
    """Mixin for a linear layer: adds `scale` x B A x to its output."""

    lora_a: nn.Parameter
    lora_b: nn.Parameter
    lora_scale: float
    lora_dropout: float

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(F.dropout(x, self.lora_dropout, self.training), self.lora_a.to(x.dtype))
        return super().forward(x) + F.linear(low_rank * self.lora_scale, self.lora_b.to(x.dtype))


def add_adapter(linear: nn.Linear | NF4Linear, rank: int, alpha: float, dropout: float) -> None:
    mix_in(linear, LowRank, lora_scale=alpha / rank, lora_dropout=dropout)
    linear.lora_a = nn.Parameter(torch.empty(rank, linear.in_features, device="meta"))
    linear.lora_b = nn.Parameter(torch.empty(linear.out_features, rank, device="meta"))
