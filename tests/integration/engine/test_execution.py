"""The planner, the trainer and `offload_model` read one plan of execution, and the engine allocates what it says."""

import contextlib
import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support import REPOSITORY
from tests.support.planning import machine, workload
from tests.support.ranks import on_ranks
from tests.support.settings import COMPACT, EARLY, accumulating, recompute
from tests.support.training import FP32, OFFLOAD, REFERENCE, STOCK, plain_model, tiny_config, tiny_trainer
from torchtitan_ext import offload_model
from torchtitan_ext.engine.execution import ExecutionPlan
from torchtitan_ext.engine.fast import update_mode
from torchtitan_ext.engine.fast.engine import FastEngine
from torchtitan_ext.engine.fast.state_store import InMemory
from torchtitan_ext.engine.storage import Held
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, Needs
from torchtitan_ext.nn.rerun import Rerun
from torchtitan_ext.planner.memory.extrapolation import as_built

ONE_PASS = accumulating(1) | {"model.n_layers": 6}
RESIDENT = OFFLOAD | {"offload.resident_layers": 2}


def allocated(engine):
    """By layer: the bytes for each trained parameter, from the engine's own arrays."""
    found = {}
    for state in engine.states:
        arrays = [state.weights, state.gradient, *([] if state.device_copy is None else [state.device_copy])]
        held = Held(device=4 * state.gradient_is_sum)  # such a gradient has memory only from backward to the update
        if isinstance(state._store, InMemory):
            arrays += state._store._arrays
        else:
            held += Held(disk=sum(dtype.itemsize for dtype, _ in state._store._arrays))
        for array in arrays:
            held += Held(**{"host" if array.is_cpu else "device": array.nbytes / state.numel})
        found[state.unit.layer] = held
    return found


def early_layers(engine):
    return [state.unit.layer for state in engine.host.early]


def _of_trainer(values):
    with tiny_trainer(values) as trainer:
        return trainer.run.built.execution, allocated(trainer.engine), early_layers(trainer.engine)


def _of_offload_model(values, arguments):
    engines, make = [], FastEngine.__init__
    with patch.object(FastEngine, "__init__", lambda self, *a, **k: (engines.append(self), make(self, *a, **k))[1]):
        offload_model(plain_model(tiny_config(values)), **arguments)
    return engines[0].plan, allocated(engines[0]), early_layers(engines[0])


def planned(values):
    work = workload(values).on(machine())
    return work, {layer: work.execution.storage(layer).held(1) for layer in (None, *range(work.model.n_layers))}


def cases(folder):
    """A config, what it takes for a trained parameter in the last block, and `offload_model`'s form of it."""
    return [
        ({}, Held(device=16), None),
        (COMPACT, Held(device=8), None),
        (OFFLOAD, Held(host=14), {}),
        (OFFLOAD | FP32, Held(host=16), {"dtype": torch.float32}),
        (RESIDENT | REFERENCE, Held(host=14), {"resident_blocks": 2}),
        (RESIDENT | COMPACT, Held(host=8), {"resident_blocks": 2, "state": "compact"}),
        (RESIDENT | {"offload.disk_path": folder}, Held(host=4, disk=10), {"resident_blocks": 2, "disk_path": folder}),
        (OFFLOAD | {"offload.weights": False}, Held(device=2, host=14), None),
        (OFFLOAD | accumulating(2) | {"offload.max_micro_batches": 1}, Held(host=16), None),
        (EARLY | {"offload.resident_layers": 1}, Held(host=14), None),
    ]


def _of_each(table):
    return [
        (_of_trainer(ONE_PASS | values), arguments is not None and _of_offload_model(ONE_PASS, arguments))
        for values, _, arguments in table
    ]


def test_all_three_agree_on_each_units_bytes_and_update(tmp_path, accelerator):
    table = cases(str(tmp_path))
    (results,) = on_ranks(1, _of_each, table, device=accelerator())
    for (values, last_block, _), (trainer, library) in zip(table, results, strict=True):
        work, bytes_by_layer = planned(ONE_PASS | values)
        assert bytes_by_layer[5] == last_block
        assert replace(trainer[0], update_reason="") == replace(work.execution, update_reason=""), values
        for plan, found, early in filter(None, (trainer, library)):
            assert found == bytes_by_layer, values
            assert plan.update == work.execution.update
            assert sum(work.inventory.blocks[layer].trained for layer in early) == work.updated_early
            assert bool(early) == (values.get("offload.update") == "during_backward")


def _with_another_plan():
    """A plan that no settings give: compact state in the resident blocks alone."""
    usual = ExecutionPlan.of

    def unusual(*args, **kwargs):
        plan = usual(*args, **kwargs)
        return replace(
            plan, resident_layers=3, resident=replace(plan.resident, is_compact=True, weight_dtype="bfloat16")
        )

    with patch.object(ExecutionPlan, "of", unusual):
        return planned(ONE_PASS | OFFLOAD)[1], _of_trainer(ONE_PASS | OFFLOAD)[1], _of_offload_model(ONE_PASS, {})[1]


def test_a_change_of_the_plan_alone_changes_all_three(accelerator):
    ((planner, trainer, library),) = on_ranks(1, _with_another_plan, device=accelerator())
    assert planner == trainer == library
    assert (planner[2], planner[3]) == (Held(device=8), Held(host=14))


class Hooks(Extension):
    def contribute(self, policies, job):
        policies.after_step.append(lambda model: None)


class HarmlessHooks(Hooks):
    def needs(self, config):
        return Needs()


class Demanding(Extension):
    def needs(self, config):
        return Needs(plain_parameters=True, settled_steps=True, forward_graph=True)


class WatchesBlock(Extension):
    def contribute(self, policies, job):
        policies.transforms["adapt"].append(lambda model: model.layers[1].attention.register_forward_hook(print))


@contextlib.contextmanager
def enough_cores():
    with patch.multiple(update_mode, _THREADS_PER_RANK=1, _THREADS_PER_MACHINE=1):
        yield


def _paths(runs):
    """For each run: the engine, the update, and which blocks are recomputed with no first graph."""
    found = []
    for values in runs:
        with enough_cores(), tiny_trainer(ONE_PASS | recompute("full") | {"model.n_layers": 3} | values) as trainer:
            built = trainer.run.built
            reruns = [isinstance(block, Rerun) for block in built.model.blocks]
            found.append((type(built.engine).__name__, built.execution.update, reruns))
    return found


def using(name):
    return {"job.extensions": [name if ":" in name else f"{__name__}:{name}"]}


def test_the_manuals_loss_runs_on_the_same_engine_and_update_as_no_extension(tmp_path, monkeypatch, accelerator):
    page = (REPOSITORY / "docs" / "extensions.md").read_text()
    (tmp_path / "manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    focal = using("manual:FocalLoss")
    (found,) = on_ranks(1, _paths, [{}, OFFLOAD, focal, focal | OFFLOAD], device=accelerator())
    assert found == [("FastEngine", "after_backward", [True] * 3), ("FastEngine", "during_backward", [True] * 3)] * 2
    with enough_cores():
        assert planned(ONE_PASS | OFFLOAD | focal)[0].updates_early


def test_only_a_need_rules_out_a_fast_path(accelerator):
    runs = [using("Hooks"), using("Hooks") | OFFLOAD, using("Demanding"), using("HarmlessHooks") | OFFLOAD]
    assert on_ranks(1, _paths, [*runs, using("WatchesBlock")], device=accelerator())[0] == [
        ("StockEngine", "after_backward", [False] * 3),
        ("FastEngine", "after_backward", [False] * 3),
        ("StockEngine", "after_backward", [False] * 3),
        ("FastEngine", "during_backward", [True] * 3),
        ("FastEngine", "after_backward", [True, False, True]),
    ]


def test_the_planner_knows_the_needs_that_only_a_build_shows(tracer):
    with enough_cores():
        work = workload(ONE_PASS | OFFLOAD | using("Hooks"))
        assert not as_built(tracer, work).on(machine()).updates_early


def test_a_setting_that_goes_against_a_declared_need_is_refused():
    with pytest.raises(UserError, match=r"Demanding needs plain parameters.*--offload\.engine[ =]stock"):
        workload(OFFLOAD | using("Demanding"))
    assert workload(STOCK | using("Demanding")).execution.engine == "stock"
    with (
        patch.object(Demanding, "needs", lambda *_: Needs(settled_steps=True)),
        pytest.raises(UserError, match=r"Demanding needs each step's update.*--offload\.update[ =]after_backward"),
    ):
        workload(EARLY | using("Demanding"))


def test_the_plan_reads_as_one_line():
    plan = workload(RESIDENT | accumulating(3) | recompute("2")).execution
    assert str(plan) == (
        "fast engine; bytes for each trained parameter: 14 on the host; 2 resident block(s); layer-major, "
        "3 micro-batch(es) to a gather; of the blocks, 2 keep everything and 2 keep their input"
    )
