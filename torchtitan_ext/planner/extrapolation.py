"""A rank's timeline for the whole job, from traces of a few blocks and micro-batches. Imports no torch.

Blocks form runs that are treated alike: within one pipeline stage, and resident or not. A long run is traced as its
two ends, and again with one more block between them. Memory at each moment is linear in a run's length, so the
difference gives it for any length, and the peak is at one of the ends.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.schema import declared_options
from torchtitan_ext.planner.timeline import Job, Moment, Timeline, Usage, weighted_sum
from torchtitan_ext.planner.tracer import Tracer
from torchtitan_ext.planner.workload import Workload

_END_BLOCKS = 2  # the outermost differs, by what it prefetches and what stays gathered
_MICRO_BATCHES_TOGETHER = 3  # one that is computed, one that arrives and one that leaves
_GROUPS = 2  # the second finds the first one's gradients

# Sections that a trace does not read. Left out, they let more configs share one.
_UNREAD = ("metrics.", "profiling.", "lr_scheduler.", "comm.", "plan.", "offload.auto", "job.dump_folder")

Blocks = Sequence[int | None]  # for each traced block, the one that it stands for


def rank_timeline(
    tracer: Tracer,
    work: Workload,
    pipeline_rank: int,
    on_gpu: bool,
    has_float8: bool,
    failed_twins: frozenset[str] = frozenset(),
    has_bf16: bool = True,
) -> Timeline:
    geometry, layout, period = work.geometry, work.geometry.layout, work.recompute.every_nth
    together = min(work.together, _MICRO_BATCHES_TOGETHER)
    micro_batches = together * min(work.groups, _GROUPS)

    def trace(runs: Sequence[Blocks]) -> Timeline:
        starts = dict(zip((run.start for run in whole), accumulate(map(len, runs), initial=0), strict=False))
        starts[work.model.n_layers] = sum(map(len, runs))
        stages = [range(starts[stage.start], starts[stage.stop]) for stage in geometry.stages]
        job = Job(
            _settings(work.config, starts[work.resident_layers], together),
            replace(work.model, n_layers=starts[work.model.n_layers]),
            replace(geometry, stages=stages, micro_batches=micro_batches, global_batch_size=0),
            pipeline_rank * (layout.ranks // layout.pipeline),
            on_gpu,
            has_float8,
            failed_twins,
            has_bf16,
        )
        return _renumbered(tracer.trace(job), [block for run in runs for block in run])

    edges = {0, work.resident_layers, *(stage.stop for stage in geometry.stages)}
    whole = [range(start, stop) for start, stop in pairwise(sorted(edges))]
    own = {block for stage in geometry.stages[pipeline_rank :: layout.pipeline] for block in stage}
    short = [_ends(run, period) if run.start in own else [None] * (len(run) % period) for run in whole]
    base = trace(short)
    terms = [(1, base)]
    for index, (run, ends) in enumerate(zip(whole, short, strict=True)):
        if run.start in own and (missing := (len(run) - len(ends)) // period):
            longer = [*ends[: len(ends) // 2], *[None] * period, *ends[len(ends) // 2 :]]
            terms += [(missing, trace([*short[:index], longer, *short[index + 1 :]])), (-missing, base)]
    return _with_all_micro_batches(_combined(terms), work.together / together)


def _ends(run: range, period: int) -> Blocks:
    """Whole periods are cut out, so that each block that is left keeps its turn at being recomputed."""
    kept = 2 * max(_END_BLOCKS, period)
    kept += (len(run) - kept) % period
    return run if len(run) <= kept + period else [*run[: kept // 2], *run[kept // 2 - kept :]]


def _settings(config: Config, resident_layers: int, together: int) -> str:
    values = config.flat() | {
        "compile.enable": False,
        "training.global_batch_size": -1,
        "training.gradient_accumulation_steps": None,
    }
    if config["training.enable_cpu_offload"] and config["offload.engine"] == "fast":
        values |= {"offload.resident_layers": resident_layers, "offload.max_micro_batches": together}
    declared = declared_options(map(type, config.extensions))
    changed = {key: value for key, value in values.items() if value != declared[key].default}
    return json.dumps({key: value for key, value in changed.items() if not key.startswith(_UNREAD)})


def _renumbered(timeline: Timeline, blocks: Blocks) -> Timeline:
    def renumber(moments: dict[Moment, Usage]) -> dict[Moment, Usage]:
        return {
            replace(moment, unit=blocks[moment.unit]) if isinstance(moment.unit, int) else moment: usage
            for moment, usage in moments.items()
            if not isinstance(moment.unit, int) or blocks[moment.unit] is not None
        }

    return replace(timeline, device=renumber(timeline.device), host=renumber(timeline.host))


def _combined(terms: Sequence[tuple[int, Timeline]]) -> Timeline:
    moments = terms[0][1].device
    return Timeline(
        {moment: weighted_sum(*((weight, term.device[moment]) for weight, term in terms)) for moment in moments},
        {moment: weighted_sum(*((weight, term.host[moment]) for weight, term in terms)) for moment in moments},
        weighted_sum(*((weight, term.pinned) for weight, term in terms)),
        sum(weight * term.disk_bytes for weight, term in terms),
    )


def _with_all_micro_batches(timeline: Timeline, factor: float) -> Timeline:
    """Each further micro-batch adds its token ids to the device, and its activations to the host."""

    def scaled(usage: Usage, *kinds: str) -> Usage:
        return {kind: round(size * factor) if kind in kinds else size for kind, size in usage.items()}

    return Timeline(
        {moment: scaled(usage, "token ids") for moment, usage in timeline.device.items()},
        {moment: scaled(usage, "token ids", "activations") for moment, usage in timeline.host.items()},
        scaled(timeline.pinned, "token ids", "activations"),
        timeline.disk_bytes,
    )
