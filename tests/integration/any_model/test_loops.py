"""Random sequences of what loops do, beside the same on torch's AdamW."""

import random

import pytest
import torch

from tests import simdevice
from tests.support.any_model_loops import ACTIONS, MAX_NORM, assert_alike
from tests.support.exhaustive import is_exhaustive
from tests.support.ranks import on_ranks

# In bf16 the plain side still computes in fp32, so it shows only a gradient that is lost, kept or scaled wrongly.
BF16 = {"dtype": torch.bfloat16, "tolerance": 5e-2}
OPTIONS = [{}, {"max_norm": MAX_NORM}, {"resident_blocks": 1}, {"resident_blocks": 2, "max_norm": MAX_NORM}, BF16]


def _run_sequences(seeds):
    for seed in seeds if is_exhaustive() else seeds[: len(OPTIONS)]:
        actions = ACTIONS + ["backward", "step"] * 4
        random.Random(seed).shuffle(actions)
        assert_alike([*actions, "step"], seed, **OPTIONS[seed % len(OPTIONS)])
    # The upload of a block that the forward pass never reached must end before the update begins.
    assert_alike(["backward", "read_a_norm", "evaluate_a_part", "step"] * 6, resident_blocks=1)
    if getattr(torch.accelerator.current_accelerator(), "type", None) == "sim":
        assert simdevice.counters().races == []


def test_on_the_cpu():
    on_ranks(1, _run_sequences, range(20))


@pytest.mark.parametrize(("ranks", "seeds"), [(1, range(100, 110)), (2, range(200, 205))])
def test_on_an_accelerator(accelerator, ranks, seeds):
    on_ranks(ranks, _run_sequences, seeds, device=accelerator(ranks))
