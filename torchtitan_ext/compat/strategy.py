"""Methods whose names had "together" for the micro-batches that share a gather. Imports no torch."""

from torchtitan_ext.config.options import Options, strategy_of


def micro_batches_together(self: Options, micro_batches: int, pipelined: bool) -> int:
    return strategy_of(self).micro_batches_per_gather(micro_batches, pipelined)
