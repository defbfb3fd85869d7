"""The first half of the build: the model on the meta device as the extensions rewrite it, and its spec."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torchtitan_ext.config.config import Config
from torchtitan_ext.distributed.world import World
from torchtitan_ext.errors import UserError, first_few
from torchtitan_ext.extension import (
    BUILD_STAGES,
    JobInfo,
    Policies,
    described_spec,
    extensions_of,
    import_path,
    is_fully_described,
    is_outside,
)
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.decoder import Decoder, meta_module
from torchtitan_ext.models.read_back import disagreements, read_spec, structure
from torchtitan_ext.models.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec
from torchtitan_ext.parallel.geometry import Geometry

logger = logging.getLogger(__name__)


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
    """Nothing is allocated yet."""
    compute_dtype = getattr(torch, config.training.mixed_precision_param)
    job = JobInfo(config, args, world.layout, world.mesh, world.device, compute_dtype, geometry.micro_batches, _notice)
    host_threads = int(min(world.gather(threads=torch.get_num_threads())["threads"]))
    job = replace(job, host_threads=host_threads, earlier_decisions=earlier_decisions)
    policies, outside_owners = _collect_policies(job)
    with ExitStack() as cleanup:
        for callback in policies.at_exit:
            cleanup.callback(callback)
        model = meta_module(args)
        rewrites = _apply_transforms(model, policies, outside_owners)
        spec = _spec_of(model, job)
        for wrap in () if spec.saves_base else policies.weight_sources:
            if id(wrap) in outside_owners:  # it may change the base's weights, which are not saved
                rewrites[""] = outside_owners[id(wrap)]
        if rewrites:
            spec = replace(spec, rewrites=rewrites, before_rewrites=described_spec(config, args, built_in_only=True))
        yield Rewritten(model, spec, job, policies)


def _notice(key: str, message: str) -> None:
    logger.warning("%s: %s", key, message)


def _collect_policies(job: JobInfo) -> tuple[Policies, dict[int, str]]:
    """With the outside extension that each transform, weight source and wrapper of the loss came from, by its id."""
    policies = Policies()
    outside_owners: dict[int, str] = {}

    def contributions() -> set[int]:
        return set(
            map(id, chain(*policies.transforms.values(), policies.weight_sources, policies.cross_entropy_wrappers))
        )

    if job.layout.tensor > 1:
        from torchtitan_ext.parallel.tensor import apply_tensor_parallel

        gather_logits = job.config.parallelism.disable_loss_parallel
        split = partial(apply_tensor_parallel, mesh=job.mesh["tensor"], gather_logits=gather_logits)
        policies.transforms["tensor_parallel"].append(split)
    for extension in extensions_of(job.config):
        before = contributions()
        extension.contribute(policies, job)
        if is_outside(extension):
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


def _apply_transforms(model: Decoder, policies: Policies, outside_owners: dict[int, str]) -> dict[str, str]:
    """Returns the modules that outside extensions have changed, as `ModelSpec.rewrites`."""
    rewrites: dict[str, str] = {}
    for transform in (each for stage in BUILD_STAGES for each in policies.transforms[stage]):
        if (owner := outside_owners.get(id(transform))) is None:
            transform(model)
            continue
        before = structure(model)
        transform(model)
        after = structure(model)
        rewrites |= {name: owner for name in before | after if before.get(name) != after.get(name)}
    return rewrites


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
        if each.block is None and name.partition(".")[0] not in (EMBEDDING, FINAL_NORM, HEAD)
    ]
    if outside_units:
        raise UserError(
            f"An extension adds {first_few(outside_units)} to the model as a whole, where nothing would allocate or "
            "train it. Add it to the embedding, a block, the final norm or the head."
        )
    if job.layout.tensor > 1 and (
        unsplit := [name for name, parameter in model.named_parameters() if not isinstance(parameter, DTensor)]
    ):
        raise UserError(
            f"Tensor parallel does not know how to split {first_few(unsplit)}. Make it a DTensor in a transform of the "
            "stage `tensor_parallel`, or use --parallelism.tensor_parallel_degree 1."
        )
    return spec
