"""Extensions as they were written for commit 6fd6a03, with its names, still give the results of a plain process."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.utils.checkpoint import checkpoint
from torchtitan_ext.engine.units import BlockUnit, EmbeddingUnit, LossUnit

from tests.support.training import (
    FP32,
    OFFLOAD,
    assert_matches_in_fp32,
    descend_plainly,
    plain_model,
    reference,
    tiny_config,
    train_each,
    whole_batches,
)
from torchtitan_ext.engine.fast.engine import FastEngine, FastSettings
from torchtitan_ext.engine.fast.host_memory import HostMemory
from torchtitan_ext.engine.stock import StockEngine
from torchtitan_ext.extension import Extension, Objective
from torchtitan_ext.extensions.dpo.objective import PreferenceLoss
from torchtitan_ext.parallel.fsdp import Placement

SMALL = FP32 | {"model.n_layers": 2, "training.local_batch_size": 12}


class InPairs:
    """A route that takes two micro-batches through each unit, as one tensor between the units."""

    def __init__(self, batches):
        self.batches = batches

    def run(self, unit, hidden):
        if isinstance(unit, EmbeddingUnit):
            return torch.stack([unit.compute(None, batch) for batch in self.batches])
        if isinstance(unit, LossUnit):
            assert unit.head.weight.shape[1] == len(unit.norm.weight)
            return sum(unit.compute(x, batch) for x, batch in zip(hidden, self.batches, strict=True))
        assert isinstance(unit, BlockUnit) and unit.layer is not None
        pairs = zip(hidden, self.batches, strict=True)
        return torch.stack([checkpoint(unit.compute, x, batch, use_reentrant=False) for x, batch in pairs])


class OwnRoute(Extension):
    def contribute(self, policies, job):
        policies.route.claim(self, InPairs)
        policies.micro_batches_together = 2


class OwnEngine(Extension):
    def contribute(self, policies, job):
        policies.engine.claim(self, StockEngine)


class OwnFastEngine(Extension):
    def contribute(self, policies, job):
        memory, settings = HostMemory(job.device, True), FastSettings(frozenset({0}), False, False, None, True)
        policies.at_exit.append(memory.close)
        on_host = Placement(CPUOffloadPolicy(pin_memory=False))
        policies.placement.claim(self, lambda layer: Placement() if layer == 0 else on_host)
        policies.engine.claim(self, partial(FastEngine, settings=settings, host_memory=memory))


class Squared(Objective):
    def judge(self, log_probs, annotations):
        return [log_probs.square().sum()]


class OwnObjective(Extension):
    def contribute(self, policies, job):
        policies.objective.claim(self, Squared())


@pytest.mark.quick
def test_extensions_that_claim_the_route_the_engine_or_the_objective(accelerator):
    names = ("OwnRoute", "OwnEngine", "OwnFastEngine", "OwnObjective")
    runs = [SMALL | {"job.extensions": [f"{__name__}:{name}"]} for name in names]
    offloaded = runs[0] | OFFLOAD | {"offload.max_micro_batches": 1}
    *plain_losses, squared = train_each([offloaded, *runs], device=accelerator())
    for outcome in plain_losses:
        assert_matches_in_fp32(outcome, reference(SMALL))

    model = plain_model(config := tiny_config(SMALL))

    def loss_of(batch):
        losses = F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.labels.flatten(), reduction="none")
        return losses.square().mean()

    assert_matches_in_fp32(squared, descend_plainly(config, model, loss_of, whole_batches(config)))


def test_an_override_under_the_old_name_takes_effect_and_may_call_its_parent():
    class Wrapped(PreferenceLoss):
        def judge(self, log_probs, pairs):
            return "wrapped", super().judge.__name__

    plain = Objective()
    assert (plain.compute_loss, Wrapped(0.1).compute_loss(None, None)) == (None, ("wrapped", "compute_loss"))
    plain.judge = max
    assert plain.compute_loss is max
