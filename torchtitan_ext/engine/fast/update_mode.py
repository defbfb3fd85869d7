"""When the host updates: after backward, or during it. The planner asks too, so this imports no torch."""

from collections.abc import Sequence

from torchtitan_ext.config.config import Config
from torchtitan_ext.errors import UserError

# The pass costs more than the serial one and leaves a core to launch kernels. With these it fills the memory bus.
_THREADS_PER_RANK, _THREADS_PER_MACHINE = 4, 6
_SHARE_AFTER_BACKWARD = 1 / 3  # of the parameters, which an early update leaves to the plain one


def obstacle_to_early_update(config: Config, micro_batches: int = 1) -> str | None:
    """What the update during backward does not work with, and the flag that removes it."""
    optimizer, strategy = config.optimizer, config.strategy
    if config.training.mixed_precision_param != "bfloat16":
        return (
            "fp32 compute, where the next step would see the guessed clip scale. "
            "Use --training.mixed_precision_param bfloat16"
        )
    if optimizer.name == "Adam" and (optimizer.weight_decay or any(each.weight_decay for each in optimizer.groups)):
        return "Adam's weight decay, which joins the gradient. Use --optimizer.name AdamW"
    if config.job.deterministic:
        return "debug.deterministic, since its rounding depends on when a run saves. Use --debug.deterministic false"
    if config.parallelism.pipeline_degree > 1:
        return "a pipeline, whose gradients are whole only at its end. Use --parallelism.pipeline_parallel_degree 1"
    if strategy.micro_batches_per_gather(micro_batches, pipelined=False) < micro_batches:
        return f"several backward passes in a step. Use {config.flags_for(max_micro_batches=None)}"
    return None


def refuse_obstacle(config: Config, micro_batches: int) -> None:
    """The config's own review cannot know the micro-batches, which depend on the number of ranks."""
    if config.strategy.update == "during_backward" and (obstacle := obstacle_to_early_update(config, micro_batches)):
        (key,) = config.settings_for(update="auto")
        raise UserError(f'{key}: "during_backward" does not work with {obstacle}, or --{key} auto.')


def gains_from_early_update(config: Config, threads_per_rank: int, local_ranks: int) -> bool:
    """Whether a run on a GPU does. Adapters are too small for their update to take any time."""
    has_cores = threads_per_rank >= _THREADS_PER_RANK and threads_per_rank * local_ranks >= _THREADS_PER_MACHINE
    return has_cores and config.strategy.overlaps_update and not config.strategy.trains_adapters


def early_units(on_host: Sequence[tuple[int | None, int]]) -> list[int]:
    """The layers to update early, of units that are given by their layer and their number of trained parameters.

    They are blocks of one size, so that any buffer serves any of them.
    """
    numel = max((own for layer, own in on_host if layer is not None), default=0)
    blocks = [layer for layer, own in on_host if layer is not None and own == numel > 0]
    if not blocks:
        return []
    whole = sum(own for _, own in on_host)
    late_count = max(0, round((_SHARE_AFTER_BACKWARD * whole - (whole - numel * len(blocks))) / numel))
    late = {index * len(blocks) // late_count for index in range(late_count)}  # the first, which lands last, is one
    return [layer for index, layer in enumerate(blocks) if index not in late]
