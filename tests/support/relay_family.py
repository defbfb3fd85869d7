"""A family whose chain is not a Llama's.

Blocks are of two kinds and sizes. The first writes a memory, which every mixture block reads. A unit outside the blocks
looks up a hint for block 1. A mixture block holds a stack of experts, and reports the load of the busiest.
"""

from dataclasses import replace

import torch
from torch import nn

from torchtitan_ext.extension import Extension, ModelArgs, ParameterSpec
from torchtitan_ext.models.block import Block
from torchtitan_ext.models.chain import HIDDEN, Costs, UnitSpec
from torchtitan_ext.models.family import ModelFamily
from torchtitan_ext.models.standard import StandardFamily
from torchtitan_ext.models.units import BlockUnit, Unit

MEMORY_WIDTH, HINT_WIDTH, EXPERTS, TOP = 20, 12, 5, 2


def is_mixture(layer):
    return layer % 2 == 1


class Writer(Block):
    def __init__(self, args):
        super().__init__(args)
        self.remember = nn.Linear(args.dim, MEMORY_WIDTH, bias=False)

    def forward(self, x, rope, positions):
        x = super().forward(x, rope, positions)
        return x, self.remember(x)  # made last, so its gradient would come before the hidden state's


class Mixture(nn.Module):
    def __init__(self, args, width):
        super().__init__()
        self.norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.recall = nn.Linear(width, args.dim, bias=False)
        self.router = nn.Linear(args.dim, EXPERTS, bias=False)
        self.experts = nn.ParameterDict({"stack": torch.empty(EXPERTS, args.dim, args.dim)})

    def forward(self, x, *shared):
        normed = self.norm(x + self.recall(torch.cat(shared, dim=-1)))
        scores = self.router(normed).softmax(-1)
        is_chosen = scores >= scores.topk(TOP).values[..., -1:]
        outputs = (normed @ self.experts["stack"].flatten(0, 1).T).unflatten(-1, (EXPERTS, -1)).tanh()
        return x + (outputs * (scores * is_chosen).unsqueeze(-1)).sum(-2), is_chosen.float().mean((0, 1)).max()


class WriterUnit(BlockUnit):
    def propagate(self, bundle, context):
        return dict(zip((HIDDEN, "memory"), self.block(bundle[HIDDEN], *self.constants(context)), strict=True))


class MixtureUnit(BlockUnit):
    def propagate(self, bundle, context):
        hidden, load = self.block(*(bundle[name] for name in self.spec.reads))
        self.report(context, "busiest", load)
        return {HIDDEN: hidden}


class HintUnit(Unit):
    def __init__(self, model, spec):
        super().__init__(spec)
        self.hints = model.hints

    def propagate(self, bundle, context):
        return {"hint": self.hints(context.inputs)}


def read_width(layer):
    return MEMORY_WIDTH + HINT_WIDTH * (layer == 1)


class RelayFamily(ModelFamily):
    flavors = {"relay": {"small": ModelArgs(48, 6, 4, 2, 12, 100, 300)}}

    def block_sizes(self, args, layer):
        return replace(args, ffn_dim=2 * args.ffn_dim) if layer == 0 else args

    def block(self, args, layer):
        if is_mixture(layer):
            return Mixture(args, read_width(layer))
        return (Block if layer else Writer)(self.block_sizes(args, layer))

    def block_parameters(self, args, layer):
        if is_mixture(layer):
            yield ParameterSpec("norm.weight", (args.dim,), "norm", init_mean=1)
            yield ParameterSpec("recall.weight", (args.dim, read_width(layer)), "mlp", init_std=0.2)
            yield ParameterSpec("router.weight", (EXPERTS, args.dim), init_std=0.3)
            yield ParameterSpec("experts.stack", (EXPERTS, args.dim, args.dim), "mlp", init_std=0.1, used_per_token=TOP)
            return
        yield from StandardFamily().block_parameters(self.block_sizes(args, layer), layer)
        if layer == 0:
            yield ParameterSpec("remember.weight", (MEMORY_WIDTH, args.dim), "mlp", init_std=0.2)

    def module(self, args):
        model = super().module(args)
        model.hints = nn.Sequential(nn.Embedding(args.vocab_size, 8), nn.Linear(8, HINT_WIDTH, bias=False))
        return model

    def spec(self, args):
        table = ParameterSpec("hints.0.weight", (args.vocab_size, 8), "embedding", init_std=1)
        return (
            super().spec(args).with_parameters([table, ParameterSpec("hints.1.weight", (HINT_WIDTH, 8), init_std=0.3)])
        )

    def units(self, args):
        embedding, writer, *blocks, output = super().units(args)
        mixture = {"figures": ("busiest",), "costs": Costs(kept_outside_mlp=2 * args.dim)}
        blocks = [
            replace(each, reads=(HIDDEN, "memory", *["hint"] * (each.layer == 1)), **mixture)
            if is_mixture(each.layer)
            else each
            for each in blocks
        ]
        hints = UnitSpec("hints", ("hints",), reads=(), writes={"hint": HINT_WIDTH})
        return [embedding, replace(writer, writes={HIDDEN: args.dim, "memory": MEMORY_WIDTH}), hints, *blocks, output]

    def unit(self, model, spec):
        if spec.name == "hints":
            return HintUnit(model, spec)
        if spec.layer == 0 or spec.figures:
            return (MixtureUnit if spec.layer else WriterUnit)(model, spec.layer)
        return super().unit(model, spec)


class Relay(Extension):
    def families(self):
        return [RelayFamily]
