"""Which blocks each pipeline stage has. Imports no torch."""

import math
import re
from itertools import accumulate, pairwise

from torchtitan_ext.config.sections.parallelism import ParallelismOptions
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.chain import BLOCKS, EMBEDDING, FINAL_NORM, HEAD
from torchtitan_ext.models.spec import block_of


def stage_layers(options: ParallelismOptions, n_layers: int) -> list[range]:
    """The blocks of each stage. The first stage also has the embedding, and the last the output."""
    degree = options.pipeline_degree
    if degree == 1:
        return [range(n_layers)]
    if degree > n_layers:
        raise UserError(
            f"parallelism.pipeline_parallel_degree {degree} is more than the model's {n_layers} block(s). "
            f"Use a degree of at most {n_layers}."
        )
    interleaved = options.schedule_name == "Interleaved1F1B"
    starts = _given_starts(options, n_layers) or _balanced_starts(
        options, n_layers, 2 * degree if interleaved else degree
    )
    if len(starts) % degree or (len(starts) > degree) != interleaved:
        wanted = f"a multiple of {degree} stages, at least {2 * degree}" if interleaved else f"{degree} stages"
        raise UserError(
            f"The pipeline is split into {len(starts)} stages, but {options.schedule_name} with "
            f"parallelism.pipeline_parallel_degree {degree} needs {wanted}. Change the split, or leave it unset."
        )
    return [range(start, stop) for start, stop in pairwise([*starts, n_layers])]


def _given_starts(options: ParallelismOptions, n_layers: int) -> list[int] | None:
    if parts := options.pipeline_stage_modules:
        in_order = [EMBEDDING, *(f"{BLOCKS}.{layer}" for layer in range(n_layers)), FINAL_NORM, HEAD]
        if [name for part in parts for name in part] != in_order or not all(parts) or FINAL_NORM not in parts[-1]:
            raise UserError(
                f"parallelism.module_fqns_per_model_part must list {EMBEDDING}, {in_order[1]} to {in_order[-3]}, "
                f"{FINAL_NORM} and {HEAD} once each and in order, with the last two together in the last part."
            )
        return [0, *accumulate(sum(block_of(name) is not None for name in part) for part in parts[:-1])]
    if points := options.pipeline_split_points:
        starts = [int(found[1]) for point in points if (found := re.fullmatch(rf"{BLOCKS}\.(\d+)", point.strip()))]
        if len(starts) != len(points) or starts != sorted(set(starts)) or starts[-1] >= n_layers:
            raise UserError(
                f"parallelism.pipeline_parallel_split_points is {points}, but must name blocks from {BLOCKS}.0 to "
                f"{BLOCKS}.{n_layers - 1} in rising order."
            )
        return [0, *starts]
    return None


def _balanced_starts(options: ParallelismOptions, n_layers: int, default_stages: int) -> list[int]:
    embedding, output = options.pipeline_first_stage_less_layers, options.pipeline_last_stage_less_layers
    load = embedding + n_layers + output
    per_stage = options.pipeline_layers_per_stage
    stages = math.ceil(load / per_stage) if per_stage else default_stages
    if load // stages < max(1, embedding, output):
        raise UserError(
            f"{n_layers} blocks are too few for {stages} pipeline stages. Lower parallelism.pipeline_parallel_degree, "
            "or parallelism.pipeline_parallel_first_stage_less_layers and pipeline_parallel_last_stage_less_layers."
        )
    return [0, *(math.ceil(stage * load / stages) - embedding for stage in range(1, stages))]
