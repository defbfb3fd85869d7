"""The settings that `fit` chooses among. None of them changes the maths or the global batch. Imports no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from itertools import product
from typing import Any

from torchtitan_ext.config.strategy import Strategy
from torchtitan_ext.errors import UserError
from torchtitan_ext.planner.workload import Workload

Values = dict[str, Any]  # by key
Choices = dict[str, Any]  # by field of the strategy

_MAX_CHUNKS = 64  # of one micro-batch; beyond it, activations dwarf a chunk
_LONG_TOKENS = 8192  # of one micro-batch; below it, all of attention is small beside a block's weights
_MAX_TILE_TOKENS = 8192  # enough for full speed
_SOME_MICRO_BATCHES = 8  # to a gather, for a host that cannot hold the activations of them all


class Level(IntEnum):
    """What leaves the device."""

    NOTHING = 0
    STATE = 1
    WEIGHTS = 2
    FROZEN = 3  # and the frozen weights leave the host too


@dataclass(frozen=True)
class Candidate:
    work: Workload  # with no resident or kept layers
    level: Level
    changes: int

    def is_ruled_out_by(self, failed: Candidate) -> bool:
        """Whether it must need at least the device memory of `failed`."""
        ours, theirs = self.work, failed.work
        our_way, their_way = ours.strategy, theirs.strategy
        recomputes_less = their_way.recompute == "full" or our_way.recompute == "none"
        recomputes_alike = _recomputation(our_way) == _recomputation(their_way)
        return (
            self.level <= failed.level
            and ours.micro_batch_tokens >= theirs.micro_batch_tokens
            and ours.offloads_activations == theirs.offloads_activations
            and (recomputes_less or recomputes_alike)
            and bool(our_way.tile_tokens) == bool(their_way.tile_tokens)  # tiles cost fp32 gradients, so may need more
            and (our_way.tile_tokens or 0) >= (their_way.tile_tokens or 0)
            and (our_way.tile_kv_heads or math.inf) >= (their_way.tile_kv_heads or math.inf)
            and ours.config.training.loss_chunk_tokens >= theirs.config.training.loss_chunk_tokens
        )


def _recomputation(strategy: Strategy) -> tuple[str, str]:
    return strategy.recompute, strategy.recompute_choice


def candidates(own: Workload) -> Iterator[Candidate]:
    training, settings = own.config.training, own.config.flat()
    sequences = training.local_batch_size * own.geometry.micro_batches
    tokens = own.geometry.layout.tokens_per_rank(training.seq_len)
    can_stream = own.strategy.trains_adapters and own.strategy.state_folder
    levels = [level for level in Level if level != Level.FROZEN or can_stream]
    for level, size in product(levels, (size for size in range(1, sequences + 1) if sequences % size == 0)):
        micro_batches = sequences // size
        common = own.config.settings_for(**_placement(level)) | {"training.local_batch_size": size}
        if training.global_batch_size != -1:  # which settles the count, and would give way to a flag for that
            common["training.gradient_accumulation_steps"] = None
        elif training.gradient_accumulation_steps is not None or micro_batches > 1:
            common["training.gradient_accumulation_steps"] = micro_batches
        if own.config.parallelism.reshard_after_forward == "never":
            common["parallelism.fsdp_reshard_after_forward"] = "default"
        for route, pieces in product(_routes(own, level, micro_batches), _pieces(own, size * tokens)):
            wanted = common | own.config.settings_for(**route) | pieces
            values = {key: value for key, value in wanted.items() if value != settings[key]}
            with suppress(UserError):  # such as a batch that the pipeline cannot cut
                yield Candidate(own.with_settings(values), level, len(values))


def _placement(level: Level) -> Choices:
    """What spare memory is spent on starts at nothing."""
    choices: Choices = {"resident_layers": 0, "kept_layers": 0, "keeps_attention": False}
    choices |= {"offloads": level != Level.NOTHING, "offloads_weights": level != Level.STATE}
    choices |= {"frozen_place": "disk" if level == Level.FROZEN else "host"}
    return choices if level == Level.NOTHING else {**choices, "engine": "fast"}


def _routes(own: Workload, level: Level, micro_batches: int) -> Iterator[Choices]:
    """What becomes of activations: kept, recomputed, or offloaded."""
    can_share_gathers = level != Level.NOTHING and micro_batches > 1 and own.geometry.layout.pipeline == 1
    one_by_one: Choices = {"offloads_activations": False} | ({"max_micro_batches": 1} if can_share_gathers else {})
    yield one_by_one | {"recompute": "none"}
    for choice in ("op", "2"):
        yield one_by_one | {"recompute": "selective", "recompute_choice": choice}
    full: Choices = {"recompute": "full"}
    yield one_by_one | full
    if can_share_gathers:
        is_capped = (own.strategy.max_micro_batches or micro_batches) < micro_batches
        yield full | ({"max_micro_batches": micro_batches} if is_capped else {})
        if micro_batches > _SOME_MICRO_BATCHES:
            yield full | {"max_micro_batches": _SOME_MICRO_BATCHES}
    elif own.geometry.layout.pipeline == 1:
        yield full | {"offloads_activations": True}


def _pieces(own: Workload, tokens: int) -> Iterator[Values]:
    """Into how many parts the loss, the MLP and attention cut a micro-batch."""
    chunk = min(own.config.training.loss_chunk_tokens, tokens) // 4
    smaller = {"training.loss_chunk_tokens": chunk} if chunk and tokens <= _MAX_CHUNKS * chunk else {}
    yield from ({}, smaller) if smaller else ({},)
    for parts, chunks in ((4, {}), (16, smaller)):
        if 16 <= tokens // parts < (own.strategy.tile_tokens or tokens):
            yield own.config.settings_for(tile_tokens=tokens // parts) | chunks
    if tokens * own.geometry.layout.context >= _LONG_TOKENS:
        tile_tokens = min(own.strategy.tile_tokens or tokens, tokens // 16, _MAX_TILE_TOKENS)
        yield own.config.settings_for(tile_tokens=tile_tokens, tile_kv_heads=1) | smaller


def with_shared_sequences(own: Workload) -> Iterator[Workload]:
    """Each higher context degree that works. Fewer ranks split the batch, so each takes more micro-batches."""
    layout, config = own.geometry.layout, own.config
    for degree in (degree for degree in range(layout.context + 1, layout.shard + 1) if layout.shard % degree == 0):
        values: Values = {"parallelism.context_parallel_degree": degree}
        if config.parallelism.shard_degree != -1:
            values["parallelism.data_parallel_shard_degree"] = layout.shard // degree
        if config.training.global_batch_size == -1:
            values["training.gradient_accumulation_steps"] = own.geometry.micro_batches * degree // layout.context
        elif config.training.gradient_accumulation_steps is not None:
            values["training.gradient_accumulation_steps"] = None
        with suppress(UserError):  # such as a degree that does not divide the heads
            if (work := own.with_settings(values)).geometry.global_batch_size == own.geometry.global_batch_size:
                yield work
