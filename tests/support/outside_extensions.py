"""Extensions as a user would write them. Most only rewrite the module."""

from dataclasses import replace

from torchtitan_ext.extension import Extension, ParameterSpec, option


def using(*names):
    return {"job.extensions": [f"{__name__}:{name}" for name in names]}


class Rewriting(Extension):
    def contribute(self, policies, job):
        policies.transforms["adapt"].append(self.rewrite)


class Freeze(Rewriting):
    numbers: list[int] = option("freeze.numbers", [0])

    def rewrite(self, model):
        for number in self.numbers:
            model.layers[number].requires_grad_(False)


class Unfreeze(Rewriting):
    names: list[str] = option("unfreeze.names", ["norm", "layers.1.ffn_norm"])

    def rewrite(self, model):
        for name in self.names:
            model.get_submodule(name).requires_grad_(True)


class Halves:
    """Starting values for the parameters whose names end in `leaf`."""

    def __init__(self, inner, leaf):
        self.inner, self.leaf, self.description, self.origin = inner, leaf, inner.description, inner.origin

    def read(self, name, box):
        import torch

        return torch.full(box.sizes, 0.5) if name.endswith(self.leaf) else self.inner.read(name, box)


class Mix(Rewriting):
    """Adds a matrix to each odd block's MLP, through which its output takes in the token before."""

    is_trained: bool = option("mix.is_trained", True)
    has_values: bool = option("mix.has_values", True)

    def contribute(self, policies, job):
        super().contribute(policies, job)
        if self.has_values:
            policies.weight_sources.append(lambda inner: Halves(inner, ".mix"))

    def rewrite(self, model):
        import torch

        def mix(mlp, inputs, out):
            return out + torch.nn.functional.pad(out, (0, 0, 1, -1)) @ mlp.mix.to(out.dtype) / len(mlp.mix)

        for block in model.layers[1::2]:
            empty = torch.empty(model.args.dim, model.args.dim, device="meta")
            block.feed_forward.mix = torch.nn.Parameter(empty, self.is_trained)
            block.feed_forward.register_forward_hook(mix)


class DescribedMix(Mix):
    error: int = option("mix.error", 0)

    def describe(self, spec, config):
        shape, layers = (spec.args.dim, spec.args.dim + self.error), range(1, spec.args.n_layers, 2)
        mixes = (ParameterSpec(f"layers.{layer}.feed_forward.mix", shape, is_added=True) for layer in layers)
        return replace(spec.with_parameters(mixes), settings={**spec.settings, "mix.error": self.error})


class Scale(Rewriting):
    """A hook, which with the factor 1 only watches."""

    factor: float = option("scale.factor", 1.0)

    def rewrite(self, model):
        model.layers[0].attention.register_forward_hook(lambda module, inputs, out: out * self.factor)


class Watch(Extension):
    """Is shown the model after each step."""

    def contribute(self, policies, job):
        policies.after_step.append(lambda model: None)


class OtherBase(Extension):
    """Starts some norms from values of its own."""

    def contribute(self, policies, job):
        policies.weight_sources.append(lambda inner: Halves(inner, "ffn_norm.weight"))


class AdaptHead(Rewriting):
    def rewrite(self, model):
        from torchtitan_ext.nn.lora import add_adapter

        add_adapter(model.output, rank=3, alpha=7, dropout=0)


class RecomputeSome(Extension):
    """Changes what some blocks keep, and none of their parameters."""

    def contribute(self, policies, job):
        from torchtitan_ext.nn.mixin import mix_in
        from torchtitan_ext.nn.recompute import Checkpointed

        def recompute(model):
            for block in model.layers[4:9]:
                mix_in(block, Checkpointed, checkpoint_arguments={})

        policies.transforms["checkpoint"].append(recompute)


class Stray(Rewriting):
    def rewrite(self, model):
        import torch

        model.temperature = torch.nn.Parameter(torch.empty(1, device="meta"))


class OffloadSome(Extension):
    def contribute(self, policies, job):
        from torch.distributed.fsdp import CPUOffloadPolicy

        from torchtitan_ext.parallel.fsdp import Placement

        on_host = Placement(CPUOffloadPolicy())
        policies.placement.claim(self, lambda layer: on_host if layer in range(5, 14) else Placement())
