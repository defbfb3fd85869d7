"""Options that say how the model is split over the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.options import Finding, Options, Refusal, option

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config

PIPELINE_SCHEDULES = ("1F1B", "GPipe", "Interleaved1F1B")


class ParallelismOptions(Options):
    """The parallel layout."""

    replicate_degree: int = option("parallelism.data_parallel_replicate_degree", 1, "Copies of the model.", gt=0)
    shard_degree: int = option(
        "parallelism.data_parallel_shard_degree", -1, "Ranks that FSDP shards over; -1 for all that are left.", ge=-1
    )
    reshard_after_forward: Literal["default", "always", "never"] = option(
        "parallelism.fsdp_reshard_after_forward", "default", "`never` keeps every block gathered until its backward."
    )
    context_degree: int = option(
        "parallelism.context_parallel_degree", 1, "Ranks that share each sequence. FSDP shards over them too.", gt=0
    )
    tensor_degree: int = option("parallelism.tensor_parallel_degree", 1, "Ranks that share each layer.", gt=0)
    disable_loss_parallel: bool = option(
        "parallelism.disable_loss_parallel", False, "Gather the logits under tensor parallel."
    )
    pipeline_degree: int = option("parallelism.pipeline_parallel_degree", 1, "Ranks along the pipeline.", gt=0)
    pipeline_schedule: str = option(
        "parallelism.pipeline_parallel_schedule", "1F1B", "`1F1B`, `GPipe` or `Interleaved1F1B`."
    )
    pipeline_microbatch_size: int = option(
        "parallelism.pipeline_parallel_microbatch_size", 1, "Sequences in one pipeline micro-batch.", gt=0
    )
    pipeline_microbatches: int | None = option(
        "parallelism.pipeline_parallel_microbatches", None, "Their number per local batch, in place of a size.", gt=0
    )
    pipeline_split_points: list[str] = option(
        "parallelism.pipeline_parallel_split_points", [], "The blocks at which stages begin, such as `layers.4`."
    )
    pipeline_stage_modules: list[list[str]] | None = option(
        "parallelism.module_fqns_per_model_part", None, "The modules of each stage, in full."
    )
    pipeline_layers_per_stage: int | None = option(
        "parallelism.pipeline_parallel_layers_per_stage", None, "Blocks per stage; sets the number of stages.", gt=0
    )
    pipeline_first_stage_less_layers: int = option(
        "parallelism.pipeline_parallel_first_stage_less_layers", 1, "The embedding counts as this many blocks.", ge=0
    )
    pipeline_last_stage_less_layers: int = option(
        "parallelism.pipeline_parallel_last_stage_less_layers", 1, "The output counts as this many blocks.", ge=0
    )

    @property
    def schedule_name(self) -> str | None:
        """The schedule in its canonical spelling, or None if it is not one of ours."""
        spelled = self.pipeline_schedule.replace("_", "").lower()
        return next((name for name in PIPELINE_SCHEDULES if name.lower() == spelled), None)

    def review(self, config: Config) -> Iterator[Finding]:
        if self.shard_degree == 0:
            yield Refusal("parallelism.data_parallel_shard_degree", "must be positive, or -1 for all ranks left")
        if self.pipeline_degree > 1 and self.schedule_name is None:
            yield Refusal(
                "parallelism.pipeline_parallel_schedule",
                f"{self.pipeline_schedule!r} is not supported; use one of {', '.join(PIPELINE_SCHEDULES)}",
            )
