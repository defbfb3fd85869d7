"""A model that outside extensions have rewritten, built again for inference by those extensions."""

import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_ext.distributed.layout import Layout
from torchtitan_ext.distributed.world import World, process_group
from torchtitan_ext.engine.assembly import Assembly
from torchtitan_ext.engine.execution import ExecutionPlan
from torchtitan_ext.engine.fast.engine import EngineSettings
from torchtitan_ext.errors import UserError, first_few
from torchtitan_ext.extension import BUILD_STAGES, JobInfo, Policies, extensions_of
from torchtitan_ext.inference.trained import TrainedModel
from torchtitan_ext.models.adapters import freeze_and_adapt, store_as_in_the_files, store_in_nf4, train_token_rows
from torchtitan_ext.models.as_stored import kept_names
from torchtitan_ext.models.decoder import Decoder, meta_module
from torchtitan_ext.models.read_back import read_spec
from torchtitan_ext.models.spec import ModelSpec, ParameterSpec
from torchtitan_ext.models.weights import Overlay, WeightSource
from torchtitan_ext.models.weights.adapters import AdaptedWeights
from torchtitan_ext.models.weights.quantized import QuantizedWeights
from torchtitan_ext.nn import fp8


def rebuild(model: TrainedModel, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, TrainedModel]:
    """The module on the meta device, and its parameters just as it holds them: no adapter is merged."""
    spec, given = model.spec, model.spec.before_rewrites
    assert model.config is not None and given is not None
    policies, module = Policies(), meta_module(model.args)
    policies.transforms["quantize"].append(partial(store_in_nf4, spec=given, device=device))
    policies.transforms["quantize"].append(partial(store_as_in_the_files, spec=given))
    policies.transforms["adapt"].append(partial(freeze_and_adapt, spec=given))
    policies.transforms["adapt"].append(partial(train_token_rows, spec=given, device=device))
    with ExitStack() as stack:
        mesh: Any = None  # inside a run of several ranks, one rank cannot make a mesh by itself
        if not dist.is_initialized() or dist.get_world_size() == 1:
            stack.enter_context(process_group(device, timeout_seconds=60))
            mesh = World(device, Layout()).mesh
        job = JobInfo(model.config, model.args, Layout(), mesh, device, dtype, 1, lambda key, message: None)
        plan = ExecutionPlan.of(model.config.strategy, model.args.n_layers, "float32", has_adam_twin=False)
        policies.assembly = Assembly(EngineSettings(plan), device)  # a subclass of a built-in extension reads it
        for extension in extensions_of(model.config):
            extension.contribute(policies, job)
        for transform in (each for stage in BUILD_STAGES for each in policies.transforms[stage]):
            transform(module)
    for release in policies.at_exit:
        weakref.finalize(module, release)

    found = read_spec(module, spec).shapes
    if changed := [name for name in found | spec.shapes if found.get(name) != spec.shapes.get(name)]:
        raise UserError(
            f"{extension_names(spec)} no longer makes the model that was trained: it differs in {first_few(changed)}. "
            "Use the extension as it was in that run."
        )
    base: WeightSource = AdaptedWeights(model.weights, model.args, seed=0, kept=kept_names(given))
    if any(each.storage == "fp8" for each in given.parameters.values()) and model.args.quantization is None:
        base = QuantizedWeights(base, model.args, fp8.quantize)
    base = reduce(lambda inner, wrap: wrap(inner), policies.weight_sources, base)
    held = {
        name: spec.parameters.get(name) or ParameterSpec(name, tuple(parameter.shape))
        for name, parameter in module.named_parameters()
    }
    saved = {name for name in held if spec.saves_base or (name in spec.parameters and spec.is_saved(name))}
    unmerged = replace(spec, parameters=held, adapters={}, trained_rows={})
    return module, TrainedModel(unmerged, Overlay(base, saved, model.weights.read))


def extension_names(spec: ModelSpec) -> str:
    return f"The extension {' with '.join(dict.fromkeys(spec.rewrites.values()))}"
