"""The spec, against the module that it describes."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from tests.support.adapters import LORA, QLORA
from tests.support.planning import workload
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.adapters import freeze_and_adapt, store_in_nf4
from torchtitan_ext.models.decoder import meta_module
from torchtitan_ext.models.families import args_from_json, plain_spec
from torchtitan_ext.models.read_back import read_spec, structure
from torchtitan_ext.models.spec import ModelSpec

JOBS = [{}, {"model.tie_embeddings": True}, LORA | {"lora.targets": ["k_proj", "mlp"], "lora.dropout": 0.1}, QLORA]


@pytest.mark.parametrize("values", JOBS)
def test_a_module_that_is_made_from_a_spec_reads_back_as_it(values):
    spec = workload(values).inventory.spec
    module = meta_module(spec.args)
    store_in_nf4(module, spec, torch.device("cpu"))
    freeze_and_adapt(module, spec)
    found = read_spec(module, plain_spec(spec.args))
    assert (found.parameters, found.adapters) == (spec.parameters, spec.adapters)


@pytest.mark.parametrize("values", JOBS)
def test_it_comes_back_from_json(values):
    spec = workload(values).inventory.spec
    spec = replace(spec, rewrites={"norm": "some:Extension"}, before_rewrites=plain_spec(spec.args))
    args, recorded = json.loads(json.dumps([asdict(spec.args), spec.as_json()], allow_nan=False))
    assert ModelSpec.from_json(args_from_json(args), recorded) == spec


def test_a_recorded_family_is_not_imported_or_called():
    recorded = asdict(workload({}).model)
    for family, message in (("this:Family", "not known"), ("os:abort", "not a subclass")):
        with pytest.raises(UserError, match=message):
            args_from_json(recorded | {"family": family})


@pytest.mark.parametrize(
    ("change", "is_rewrite"),
    [
        (lambda model: model.norm.requires_grad_(False), False),
        (lambda model: model.norm.eval(), False),
        (lambda model: setattr(model.norm, "eps", 0.1), True),
        (lambda model: setattr(model.norm, "forward", lambda x: x), True),
        (lambda model: model.norm.register_forward_pre_hook(print), True),
        (lambda model: model.norm.register_buffer("mean", torch.zeros(1)), True),
        (lambda model: setattr(model, "norm", torch.nn.RMSNorm(64, 1e-5, device="meta")), True),
    ],
)
def test_any_change_but_freezing_shows_in_the_structure(change, is_rewrite):
    model = meta_module(workload({}).model)
    before = structure(model)
    change(model)
    assert [name for name, now in structure(model).items() if now != before[name]] == ["norm"] * is_rewrite
