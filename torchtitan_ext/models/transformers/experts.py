"""Our experts layer, behind transformers' interface for it. The router and the activation stay the model's."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from torchtitan_ext.kernels.gating import Gating
from torchtitan_ext.models.transformers.interfaces import OURS
from torchtitan_ext.models.transformers.probes import is_close, once
from torchtitan_ext.nn.experts import ExpertStack, Routing, gate_rows, gate_with_torch


@dataclass(frozen=True)
class ExpertsUse:
    """How one module calls its experts. The survey fills it in."""

    experts: int
    top_k: int


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def stack_parameter(module: nn.Module, leaf: str) -> str | None:
    """Our name, within the module, for one of transformers' parameters of its experts."""
    if not hasattr(module, "experts_use") or leaf.removesuffix("_bias") not in stack_names(module):
        return None
    return leaf.replace("_bias", ".bias") if leaf.endswith("_bias") else f"{leaf}.weight"


def stack_by_rows(module: Any, gating: Gating | None) -> None:
    """Each stack becomes a module, which can then be quantised, adapted and sharded as a linear layer is."""
    module.gating = gating
    for name in stack_names(module):
        experts, *sides = module._parameters.pop(name).shape
        outputs, inputs = sides[::-1] if module.is_transposed else sides
        has_bias = module._parameters.pop(f"{name}_bias", None) is not None
        module.add_module(name, ExpertStack(experts, inputs, experts * outputs, has_bias))


def probe_gating(module: Any) -> Gating | None:
    return once(_probe_gating, module) if module.has_gate else None


def _probe_gating(module: Any) -> Gating | None:
    both = torch.randn(48, 12, generator=torch.Generator()) * torch.tensor([0.1, 2, 1000]).repeat(16).unsqueeze(1)
    try:
        found = module._apply_gate(both.clone())
    except Exception:  # it may have weights of its own, which are on the meta device
        return None
    numbers = [float(each) for each in vars(module).values() if type(each) in (int, float) and each > 0]
    known = product((False, True), (False, True), (1.0, *numbers), (math.inf, *numbers), (0.0, 1.0))
    gatings = (gating for gating in map(Gating._make, known) if gating.slope == 1 or not gating.is_gelu)
    return next((gating for gating in gatings if is_close(found, gate_with_torch(both, gating))), None)


def _experts(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if "down_proj" in module._parameters:  # in the survey, which needs only to see what depends on what
        module.experts_use = ExpertsUse(len(module.down_proj), top_k_index.shape[-1])
        factors = top_k_weights.sum(-1, keepdim=True) + sum(each.sum() for each in module.parameters())
        return hidden * factors.to(hidden.dtype)
    first, last = (module._modules[name] for name in stack_names(module))
    routing = Routing.of(top_k_index, first.experts)
    module.packing.expert_bounds.append(routing.bounds)
    rows = first(routing.to_rows(hidden), routing)
    if module.gating is not None:
        rows = gate_rows(rows, module.gating)
    else:
        rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = last(rows, routing)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, routing.experts)
    return routing.to_tokens(rows, top_k_weights).to(hidden.dtype)


ExpertsInterface.register(OURS, _experts)
