"""From a config to a sharded model and its engine: the one place that knows the order."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import torch

from torchtitan_ext.config.config import Config
from torchtitan_ext.distributed.world import World
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import BUILD_STAGES, JobInfo, Policies, extensions_of
from torchtitan_ext.geometry import Geometry
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.llama import Llama
from torchtitan_ext.models.rope import rope_angles
from torchtitan_ext.models.weights import WeightSource, read_ahead
from torchtitan_ext.nn.cross_entropy import cross_entropy_and_gradient, cross_entropy_in_place
from torchtitan_ext.optim.state import band_numel
from torchtitan_ext.progress import track
from torchtitan_ext.runtime.engine import Engine
from torchtitan_ext.runtime.runner import Runner
from torchtitan_ext.runtime.sharding import Placement, ShardedUnit, shard_stage
from torchtitan_ext.runtime.stock_engine import StockEngine
from torchtitan_ext.runtime.units import BlockUnit, CrossEntropy, Direct, EmbeddingUnit, LossUnit, Stage, Unit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    model: Llama  # under a pipeline, the other ranks' parts stay on the meta device
    units: list[ShardedUnit]
    engine: Engine
    runner: Runner
    policies: Policies

    def load(self, source: WeightSource, frozen_only: bool = False) -> None:
        """Fill this rank's shards, a few rows at a time."""
        source = reduce(lambda inner, wrap: wrap(inner), self.policies.weight_sources, source)
        shards = [shard for shard in self.engine.shards if shard.box.numel and not (frozen_only and shard.trainable)]
        max_numel = band_numel(self.engine)
        bands = [(shard, band) for shard in shards for band in shard.box.bands(max_numel)]
        with closing(read_ahead(source, [(shard.name, band) for shard, band in bands])) as values:
            for shard, band in track(bands, "Loading weights"):
                self.engine.write(shard, "weight", band, next(values))


@contextmanager
def build(config: Config, args: ModelArgs, geometry: Geometry, world: World) -> Iterator[Built]:
    """Everything is allocated, and zero: weights come from `Built.load` or from a checkpoint."""
    compute_dtype = getattr(torch, config.training.mixed_precision_param)
    job = JobInfo(config, args, world.layout, world.mesh, world.device, compute_dtype, geometry.micro_batches, _notice)
    policies = _collect_policies(job)

    with torch.device("meta"):
        model = Llama(args)
    for build_stage in BUILD_STAGES:
        for transform in policies.transforms[build_stage]:
            transform(model)

    own_stages = range(world.index("pipeline"), len(geometry.stages), world.layout.pipeline)
    stages = [_cut_stage(model, index, geometry, config, world, policies) for index in own_stages]
    place, reshard = policies.placement.value or (lambda _: Placement()), config.parallelism.reshard_after_forward
    units = [unit for stage in stages for unit in shard_stage(stage, model, world, place, compute_dtype, reshard)]
    if policies.reuses_block_weights:
        for unit in units:
            unit.sum_gradients_in_fp32()

    with ExitStack() as cleanup:
        for callback in policies.at_exit:
            cleanup.callback(callback)
        engine = (policies.engine.value or StockEngine)(units, config.optimizer, world)
        cleanup.callback(engine.close)
        yield Built(model, units, engine, _make_runner(stages, job, geometry, world, policies), policies)


def _notice(key: str, message: str) -> None:
    logger.warning("%s: %s", key, message)


def _collect_policies(job: JobInfo) -> Policies:
    policies = Policies()
    if job.layout.tensor > 1:
        from torchtitan_ext.runtime.tensor_parallel import apply_tensor_parallel

        gather_logits = job.config.parallelism.disable_loss_parallel
        split = partial(apply_tensor_parallel, mesh=job.mesh["tensor"], gather_logits=gather_logits)
        policies.transforms["tensor_parallel"].append(split)
    for extension in extensions_of(job.config):
        extension.contribute(policies, job)
        if job.layout.pipeline > 1 and policies.route.value is not None:
            raise UserError(
                f"The extension {type(extension).__name__} sets the route of the micro-batches, which under a pipeline "
                "is the schedule's to set. Remove it, or use --parallelism.pipeline_parallel_degree 1."
            )
    return policies


def _cut_stage(model: Llama, index: int, geometry: Geometry, config: Config, world: World, policies: Policies) -> Stage:
    units: list[Unit] = [BlockUnit(model, layer) for layer in geometry.stages[index]]
    if index == 0:
        units.insert(0, EmbeddingUnit(model))
    if index == len(geometry.stages) - 1:
        # A wrapper may read the logits after the loss.
        cross_entropy: CrossEntropy = (
            cross_entropy_and_gradient if policies.cross_entropy_wrappers else cross_entropy_in_place
        )
        for wrap in policies.cross_entropy_wrappers:
            cross_entropy = wrap(cross_entropy)
        chunk_tokens, gather_logits = config.training.loss_chunk_tokens, config.parallelism.disable_loss_parallel
        units.append(LossUnit(model, cross_entropy, chunk_tokens, world.group("tensor"), gather_logits))
    return Stage(units, index)


def _make_runner(stages: list[Stage], job: JobInfo, geometry: Geometry, world: World, policies: Policies) -> Runner:
    training, validation = job.config.training, job.config.validation
    longest = max(training.seq_len, (validation.enable and validation.seq_len) or 0)
    rope = rope_angles(job.model, longest).to(world.device)
    if world.layout.pipeline == 1:
        route = policies.route.value or Direct
        return Runner(stages, rope, training.local_batch_size, policies.micro_batches_together, route)

    from torchtitan_ext.runtime.pipeline import PipelineRunner

    shape = (
        training.local_batch_size // geometry.pipeline_parts,
        training.seq_len // world.layout.tensor,
        job.model.dim,
    )
    hidden = torch.empty(shape, dtype=job.compute_dtype, device="meta")
    schedule = job.config.parallelism.schedule_name
    assert schedule is not None
    return PipelineRunner(stages, rope, hidden, geometry.pipeline_parts, schedule, world)
