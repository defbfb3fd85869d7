"""Tensor parallel with sequence parallel. Between layers, each rank holds a plain tensor of its part of the tokens."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.models.llama import Llama
from torchtitan_ext.nn.fused_projection import Layer, fused_projection, gradient_sum_of
from torchtitan_ext.nn.mixin import mix_in
from torchtitan_ext.nn.norm import SequenceParallel


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, gather_logits: bool) -> None:
    for block in model.layers:
        plan = {
            "attention": PrepareModuleInput(
                input_layouts=(Shard(1), None, None), desired_input_layouts=(Replicate(), None, None)
            ),
            **{f"attention.{name}": ColwiseParallel() for name in ("wq", "wk", "wv")},
            "attention.wo": RowwiseParallel(output_layouts=Shard(1)),
            "feed_forward": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            **{f"feed_forward.{name}": ColwiseParallel() for name in ("w1", "w3")},
            "feed_forward.w2": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, plan, src_data_rank=None)

    # The loss feeds the output layer flat chunks of (tokens, dim).
    output = ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate() if gather_logits else Shard(1))
    parallelize_module(model.output, mesh, output, src_data_rank=None)

    embedding = model.tok_embeddings
    mix_in(embedding, VocabParallel)
    if model.args.tie_embeddings:
        embedding.weight = model.output.weight
    else:
        embedding.weight = nn.Parameter(distribute_tensor(embedding.weight, mesh, [Shard(0)], src_data_rank=None))

    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            mix_in(module, SequenceParallel)
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Replicate()], src_data_rank=None))
        elif type(module) is nn.Linear and isinstance(module.weight, DTensor) and module.bias is None:
            mix_in(module, LocalProjection)


class VocabParallel(nn.Module):
    """Mixin for an embedding. DTensor's own lookup keeps one mask per shape, which pipelining would overwrite."""

    weight: DTensor

    def forward(self, tokens: Tensor) -> Tensor:
        mesh, rows = self.weight.device_mesh, self.weight.to_local()
        index = tokens - mesh.get_local_rank() * len(rows)
        is_mine = (index >= 0) & (index < len(rows))
        found = F.embedding(index * is_mine, rows) * is_mine.unsqueeze(-1)
        summed = DTensor.from_local(found, mesh, [Partial()]).redistribute(placements=[Shard(1)])
        return summed.to_local().clone()  # FSDP hooks a module's output, which should not be a view


class LocalProjection(nn.Module):
    """Mixin for a split linear layer. It multiplies this rank's part itself, so that the gradient goes into its sum."""

    weight: DTensor

    def forward(self, x: DTensor) -> DTensor:
        weight_sum = gradient_sum_of(self.weight)
        if weight_sum is None or not (uses_twin("projection", x.device) and x.requires_grad):
            return super().forward(x)
        splits_outputs = self.weight.placements[0].is_shard(0)
        local_x = x.to_local(grad_placements=[Partial()] if splits_outputs else None)
        (out,) = fused_projection(local_x, [Layer(self.weight.to_local().detach(), weight_sum=weight_sum)])
        return DTensor.from_local(out, x.device_mesh, [Shard(out.ndim - 1) if splits_outputs else Partial()])
