"""Starting values for the rows of new tokens."""

import functools

import torch
from torch import Tensor

from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.spec import EMBEDDING_WEIGHT, HEAD_WEIGHT
from torchtitan_ext.models.weights import Overlay, WeightSource


def with_new_rows(base: WeightSource, args: ModelArgs) -> WeightSource:
    """`base` has the weights of `args.base`. A new row is the mean of the old, so that the logits hardly change."""
    if not args.new_token_ids:
        return base
    base_rows, new_ids = args.base.vocab_size, torch.tensor(args.new_token_ids)

    @functools.cache
    def mean(name: str) -> Tensor:
        # Not of the spare rows, which were never trained.
        old_rows = Box.whole((args.new_token_ids[0], plain_spec(args).shapes[name][1]))
        sums = [base.read(name, chunk).sum(0, dtype=torch.float64) for chunk in old_rows.row_chunks()]
        return (torch.stack(sums).sum(0) / old_rows.sizes[0]).float()

    def read(name: str, box: Box) -> Tensor:
        rows, columns = box.slices
        values, stored = torch.empty(box.sizes), min(rows.stop, base_rows) - rows.start
        if stored > 0:
            values[:stored] = base.read(name, box.narrow(0, 0, stored))
        if len(own_new := new_ids[(new_ids >= rows.start) & (new_ids < rows.stop)]):
            values[own_new - rows.start] = mean(name)[columns]
        return values

    return Overlay(base, (EMBEDDING_WEIGHT, HEAD_WEIGHT), read)
