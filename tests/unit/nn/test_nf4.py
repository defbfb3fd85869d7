"""Quantising at the start: the same codes as ever, from one read of the source."""

import hashlib
import threading
from collections import Counter

import pytest
import torch

from tests.support.adapters import QLORA
from tests.support.ranks import on_ranks
from tests.support.training import tiny_trainer
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.weights import read_ahead
from torchtitan_ext.models.weights.adapters import AdaptedWeights
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.nn import nf4


def hard_weights():
    generator = torch.Generator().manual_seed(0)
    levels = torch.tensor(nf4.LEVELS)
    midpoints = (levels[1:] + levels[:-1]) / 2
    beside = torch.cat([midpoints, midpoints.nextafter(levels[1:]), midpoints.nextafter(levels[:-1]), levels])
    scales = torch.cat([torch.ones(1, 1), 10 ** (80 * torch.rand(500, 1, generator=generator) - 43)])
    every_bf16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    yield beside * scales  # from subnormal to huge, on each side of each boundary
    yield every_bf16.view(-1, 64)
    yield every_bf16[torch.randperm(2**16, generator=generator)].view(-1, 128)  # with NaN and infinity among them
    yield torch.randn(150, 67, generator=generator).T
    yield torch.zeros(3, 1)
    yield torch.zeros(0, 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16, torch.float64])
def test_the_host_kernel_gives_the_specifications_bits(dtype):
    for weight in hard_weights():
        weight = weight.to(dtype)
        (codes, scales), (expected_codes, expected_scales) = nf4.quantize(weight), nf4.quantize_with_torch(weight)
        assert torch.equal(codes, expected_codes)
        torch.testing.assert_close(scales, expected_scales, rtol=0, atol=0, equal_nan=True)


def test_the_codes_are_those_that_saved_adapters_were_trained_on():
    weight = (torch.arange(300 * 150) * 7919 % 2003 - 1001).view(300, 150) / 1024
    digest = hashlib.sha256(b"".join(part.numpy().tobytes() for part in nf4.quantize(weight.bfloat16())))
    assert digest.hexdigest()[:16] == "4041fe75e956c2c0"  # from commit 09c6894


class CountedWeights(RandomWeights):
    def __init__(self, args):
        super().__init__(args, seed=0)
        self.values_read = Counter()

    def read(self, name, box):
        self.values_read[name] += box.numel
        return super().read(name, box)


def _values_read_by_loading(values):
    with tiny_trainer(values) as trainer:
        source = CountedWeights(trainer.run.args)
        trainer.run.built.load(source)
        return source.values_read, plain_spec(trainer.run.args).shapes


def test_the_ranks_read_each_value_once():
    values = QLORA | {"model.dim": 256, "model.ffn_dim": 13000, "model.n_layers": 1, "training.local_batch_size": 4}
    counts, (shapes, *_) = zip(*on_ranks(3, _values_read_by_loading, values), strict=True)
    assert sum(counts, Counter()) == {name: torch.Size(shape).numel() for name, shape in shapes.items()}


def test_scales_are_right_whichever_codes_were_read_before():
    args, name = ModelArgs(130, 1, 2, 2, 8, 50, 99), "layers.0.feed_forward.w1.weight"
    source = AdaptedWeights(RandomWeights(args, 0), args, 0)
    expected = nf4.scales_of(RandomWeights(args, 0).read(name, Box.whole((50, 130))))
    for first, rows in ((0, 10), (10, 7), (30, 5)):
        source.read(f"{name}_codes", Box((first, 0), (rows, 24)))
    for first, rows in ((3, 12), (12, 20), (30, 2), (49, 1), (0, 50)):
        assert torch.equal(source.read(f"{name}_scales", Box((first, 0), (rows, 3))), expected[first : first + rows])


def test_the_next_part_is_read_while_this_one_is_used_and_its_error_arrives_in_turn():
    second_is_read = threading.Event()

    class Source:
        def read(self, name, box):
            if name == "second":
                second_is_read.set()
                raise UserError("cut short")
            return name

    parts = read_ahead(Source(), [("first", None), ("second", None)])
    assert next(parts) == "first"
    assert second_is_read.wait(20)
    with pytest.raises(UserError, match="cut short"):
        next(parts)
