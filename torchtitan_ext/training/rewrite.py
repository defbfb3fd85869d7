"""The first half of the build: the model on the meta device as the extensions rewrite it, and its spec."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.strategy import Needs
from torchtitan_ext.distributed.world import World
from torchtitan_ext.engine.assembly import Assembly
from torchtitan_ext.engine.execution import Hardware, plan_execution
from torchtitan_ext.engine.fast.engine import EngineSettings
from torchtitan_ext.errors import UserError, first_few
from torchtitan_ext.extension import (
    BUILD_STAGES,
    JobInfo,
    Policies,
    declared_needs,
    described_spec,
    extensions_of,
    import_path,
    is_fully_described,
    is_outside,
    outside_contributors,
)
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.machine.host import local_rank_count
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.decoder import Decoder, meta_module
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.read_back import disagreements, read_spec, structure
from torchtitan_ext.models.spec import ModelSpec
from torchtitan_ext.nn.quantized_linear import QuantizedLinear
from torchtitan_ext.parallel.geometry import Geometry

logger = logging.getLogger(__name__)

# What an outside extension that declares no needs is taken to need, by the policies that it uses.
_IMPLIED_NEEDS = {
    "hooks": Needs(plain_parameters=True, settled_steps=True, forward_graph=True),  # they may read or change anything
    "late transforms": Needs(forward_graph=True),  # they come after recomputation is set up, and may hook its blocks
}


@dataclass(frozen=True)
class Rewritten:
    model: Decoder
    spec: ModelSpec
    job: JobInfo
    policies: Policies


@contextmanager
def rewrite(
    config: Config,
    args: ModelArgs,
    geometry: Geometry,
    world: World,
    earlier_decisions: Mapping[str, Any] | None = None,
) -> Iterator[Rewritten]:
    """Make the model on the meta device, and apply the extensions' transforms. Nothing is allocated yet."""
    compute_dtype = getattr(torch, config.training.mixed_precision_param)
    job = JobInfo(config, args, world.layout, world.mesh, world.device, compute_dtype, geometry.micro_batches, _notice)
    host_threads = int(min(world.gather(threads=torch.get_num_threads())["threads"]))
    job = replace(job, host_threads=host_threads, earlier_decisions=earlier_decisions)
    policies, outside_owners = _collect_policies(job, geometry)
    with ExitStack() as cleanup:
        for callback in policies.at_exit:
            cleanup.callback(callback)
        policies.assembly = cleanup.enter_context(closing(_assemble(job, geometry, policies)))
        model, rewrites = meta_module(args), policies.rewrites
        _apply_transforms(model, policies, outside_owners)
        if world.context_group is not None:
            model.split_sequences(world.context_group)
        spec = _spec_of(model, job)
        for wrap in () if spec.saves_base else policies.weight_sources:
            if id(wrap) in outside_owners:  # it may change the base's weights, which are not saved
                rewrites[""] = outside_owners[id(wrap)]
        if rewrites:
            spec = replace(spec, rewrites=rewrites, before_rewrites=described_spec(config, args, built_in_only=True))
        yield Rewritten(model, spec, job, policies)


def _notice(key: str, message: str) -> None:
    logger.warning("%s: %s", key, message)


def _collect_policies(job: JobInfo, geometry: Geometry) -> tuple[Policies, dict[int, str]]:
    """The policies; and by the id of a transform, weight source or loss wrapper, the outside extension that gave it."""
    policies = Policies()
    policies.needs = declared_needs(job.config)
    policies.assembly = _assemble(job, geometry, policies)  # for now: what they contribute may imply further needs
    outside_owners: dict[int, str] = {}

    def contributions() -> set[int]:
        given = chain(*policies.transforms.values(), policies.weight_sources, policies.cross_entropy_wrappers)
        return set(map(id, given))

    if job.layout.tensor > 1:
        from torchtitan_ext.parallel.tensor import apply_tensor_parallel

        gather_logits = job.config.parallelism.disable_loss_parallel
        split = partial(apply_tensor_parallel, mesh=job.mesh["tensor"], gather_logits=gather_logits)
        policies.transforms["tensor_parallel"].append(split)
    for extension in extensions_of(job.config):
        before, uses_before = contributions(), _uses_that_imply_needs(policies)
        extension.contribute(policies, job)
        if is_outside(extension):
            declares_needs = extension.needs(job.config) is not None
            for kind, uses in _uses_that_imply_needs(policies).items():
                if uses != uses_before[kind] and not declares_needs:
                    policies.needs |= _IMPLIED_NEEDS[kind]
            outside_owners |= dict.fromkeys(contributions() - before, import_path(extension))
        if job.layout.pipeline > 1 and policies.route.value is not None:
            raise UserError(
                f"The extension {type(extension).__name__} sets the route of the micro-batches, which under a pipeline "
                "is the schedule's to set. Remove it, or use --parallelism.pipeline_parallel_degree 1."
            )
    wrappers = [outside_owners[id(wrap)] for wrap in policies.cross_entropy_wrappers if id(wrap) in outside_owners]
    if wrappers and (owner := policies.objective.owner):
        raise UserError(
            f"The extension {wrappers[0]} wraps the tokens' cross-entropy, but the loss is {type(owner).__name__}'s, "
            "which has no such term. Remove that extension from job.extensions."
        )
    if job.config.optimizer.groups and (owner := policies.engine.owner) and is_outside(owner):
        _notice("optimizer.groups", f"holds only if the optimizer of the extension {type(owner).__name__} reads it")
    return policies, outside_owners


def _uses_that_imply_needs(policies: Policies) -> dict[str, object]:
    """For each key of `_IMPLIED_NEEDS`, a value that changes when an extension uses such a policy."""
    return {
        "hooks": (*policies.after_step, *policies.forward_contexts),
        "late transforms": (*policies.transforms["checkpoint"], *policies.transforms["compile"]),
    }


def _assemble(job: JobInfo, geometry: Geometry, policies: Policies) -> Assembly:
    config, device = job.config, job.device
    hardware = Hardware(device.type != "cpu", uses_twin("adam", device), job.host_threads, local_rank_count())
    # An engine from outside gets plain shards, and a placement from outside gets the stock engine.
    has_own_storage = any(slot.owner and is_outside(slot.owner) for slot in (policies.engine, policies.placement))
    policies.needs |= Needs(plain_parameters=has_own_storage)
    plan = plan_execution(config, job.model.n_layers, geometry, hardware, policies.needs, job.earlier_decisions)
    if plan.update_reason:
        policies.decisions |= config.settings_for(update=plan.update)
    base = plain_spec(job.model).parameters

    def is_of_the_base(name: str) -> bool:
        return name in base or name.endswith(QuantizedLinear.STORED_LEAVES)

    settings = EngineSettings(
        plan,
        disk_setting=next(iter(config.settings_for(state_folder=None)), "the folder"),
        is_streamed=is_of_the_base if plan.offloaded.frozen_on_disk else None,
        base_settings={import_path(each): each.model_dump(mode="json") for each in outside_contributors(config)},
    )
    return Assembly(settings, device, config.strategy.compiles)


def _apply_transforms(model: Decoder, policies: Policies, outside_owners: dict[int, str]) -> None:
    """The modules that outside extensions change are noted in `policies.rewrites`."""
    for transform in (each for stage in BUILD_STAGES for each in policies.transforms[stage]):
        if (owner := outside_owners.get(id(transform))) is None:
            transform(model)
            continue
        before = structure(model)
        transform(model)
        after = structure(model)
        policies.rewrites |= {name: owner for name in before | after if before.get(name) != after.get(name)}


def _spec_of(model: Decoder, job: JobInfo) -> ModelSpec:
    described = described_spec(job.config, job.model)
    spec = read_spec(model, described)
    if is_fully_described(job.config) and (found := list(disagreements(described, spec))):
        raise UserError(
            f"The model is not as its family and the extensions describe it: {first_few(found, 3)}. Mend the family's "
            "`block_parameters`, or the extension's `describe`. An extension may also leave that out."
        )
    outside_units = [
        name
        for name, each in spec.parameters.items()
        if each.block is None and not any(unit.holds(name) for unit in spec.chain.units)
    ]
    if outside_units:
        raise UserError(
            f"An extension adds {first_few(outside_units)} to the model as a whole, where nothing would allocate or "
            "train it. Add it to the embedding, a block, the final norm or the head."
        )
    unsplit = [name for name, parameter in model.named_parameters() if not isinstance(parameter, DTensor)]
    if job.layout.tensor > 1 and unsplit:
        raise UserError(
            f"Tensor parallel does not know how to split {first_few(unsplit)}. Make it a DTensor in a transform of the "
            "stage `tensor_parallel`, or use --parallelism.tensor_parallel_degree 1."
        )
    return spec
