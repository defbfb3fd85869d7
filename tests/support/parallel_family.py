"""A family from outside the package: attention and a GELU MLP side by side, on one norm, with a bias."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

from torchtitan_ext.extension import Extension, ModelArgs, ModelFamily, ParameterSpec
from torchtitan_ext.nn.attention import CausalAttention
from torchtitan_ext.nn.rope import rotate


@dataclass(frozen=True)
class ParallelArgs(ModelArgs):
    mlp_scale: float = 1.0


class ParallelBlock(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.shared_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.qkv = nn.Linear(args.dim, 3 * args.dim, bias=False)
        self.attend = CausalAttention()
        self.merge = nn.Linear(args.dim, args.dim, bias=False)
        self.up = nn.Linear(args.dim, args.ffn_dim)
        self.down = nn.Linear(args.ffn_dim, args.dim, bias=False)

    def forward(self, x, rope, positions):
        normed = self.shared_norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, -1, self.args.head_dim)).unbind(2)
        attended = self.attend(rotate(q, rope), rotate(k, rope), v, positions).flatten(2)
        return x + self.merge(attended) + self.args.mlp_scale * self.down(F.gelu(self.up(normed)))


class ParallelFamily(ModelFamily):
    flavors = {"parallel": {"small": ParallelArgs(48, 9, 4, 4, 12, 100, 300, mlp_scale=0.5)}}
    args_type = ParallelArgs

    def block(self, args, layer):
        return ParallelBlock(args)

    def block_parameters(self, args, layer):
        yield ParameterSpec("shared_norm.weight", (args.dim,), "norm", init_mean=1)
        yield ParameterSpec("qkv.weight", (3 * args.dim, args.dim), "attention", init_std=0.2)
        yield ParameterSpec("merge.weight", (args.dim, args.dim), "attention", init_std=0.2)
        yield ParameterSpec("up.weight", (args.ffn_dim, args.dim), "mlp", init_std=0.1)
        yield ParameterSpec("up.bias", (args.ffn_dim,), "mlp", init_std=0.1)
        yield ParameterSpec("down.weight", (args.dim, args.ffn_dim), "mlp", init_std=0.1)


class Parallel(Extension):
    def families(self):
        return [ParallelFamily]
