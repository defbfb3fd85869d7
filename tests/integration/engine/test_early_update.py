"""The update during backward: against torch's AdamW on the same gradients, and in whole runs."""

import json
import logging
import math
import threading
import time
from unittest.mock import patch

import pytest
import torch

from tests import simdevice
from tests.support.exhaustive import fewer_steps, is_exhaustive
from tests.support.outside_extensions import using
from tests.support.ranks import on_ranks
from tests.support.runs import STEPS, final_state, logged, run
from tests.support.settings import COMPACT, EARLY, TIED, accumulating, pipeline, recompute, replicate, tensor
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    STOCK,
    assert_matches_in_bf16,
    plain_model,
    read_shards,
    relative_error,
    tiny_config,
    tiny_trainer,
    train,
    train_each,
)
from torchtitan_ext.engine.fast.host_update import SPARE_GRADIENTS
from torchtitan_ext.engine.fast.unit_state import UnitState
from torchtitan_ext.errors import UserError
from torchtitan_ext.optim.state import FIELDS

SERIAL = OFFLOAD | {"offload.update": "after_backward"}
EIGHT_BLOCKS = {"model.n_layers": 8, "training.seq_len": 8} | accumulating(1)


def _flat(engine, field):
    return torch.cat([values.flatten() for values in read_shards(engine, field).values()])


def _hundred_steps_of_given_gradients(values):
    """What the engine makes of them, what torch's AdamW does, and the start. The norm wanders, and spikes once."""
    generator = torch.Generator().manual_seed(0)
    with tiny_trainer(values) as trainer:
        engine, options, host = trainer.engine, trainer.config.optimizer, trainer.engine.host
        start = read_shards(engine, "weight")
        plain = {shard.name: weight.clone() for shard, weight in start.items()}
        adamw = torch.optim.AdamW(plain.values(), 0, (options.beta1, options.beta2), options.eps, options.weight_decay)
        drift = [torch.randn(state.numel, generator=generator) for state in engine.states]
        for step in range(100):
            size = (30 if step == 60 else 1) * math.exp(0.15 * torch.randn((), generator=generator))
            lr = adamw.param_groups[0]["lr"] = 3e-4 * min(1, (step + 1) / 10)
            engine.begin_step(lr, may_guess=True)
            host.await_all()  # as forward does, unit by unit
            for state, mean in reversed(list(zip(engine.states, drift, strict=True))):
                gradient = (size * (0.3 * mean + torch.randn(state.numel, generator=generator))).bfloat16()
                host.make_room(state)
                state.gradient.copy_(gradient)
                host.on_its_way(state, torch.cpu.Event())
                for name, first in state.starts.items():
                    plain[name].grad = gradient[first:][: plain[name].numel()].view_as(plain[name]).float()
            norm = torch.nn.utils.clip_grad_norm_(plain.values(), 1.0).item()
            assert norm > 1
            engine.update(lr, 1 / (norm + 1e-6))
            adamw.step()
        moments = {
            field: torch.cat([adamw.state[weight][field].flatten() for weight in plain.values()])
            for field in FIELDS[1:]
        }
        theirs = {"weight": torch.cat([weight.flatten() for weight in plain.values()])} | moments
        start = torch.cat([weight.flatten() for weight in start.values()])
        return {field: _flat(engine, field) for field in FIELDS}, theirs, start


def test_given_the_same_gradients_the_settled_state_is_that_of_adamw():
    for values, bound in ((EARLY, 1e-4), (EARLY | COMPACT, 0.03)):  # compact state has 8 bits for the first moment
        ((ours, theirs, start),) = on_ranks(1, _hundred_steps_of_given_gradients, EIGHT_BLOCKS | values)
        errors = {field: relative_error(ours[field], theirs[field]) for field in FIELDS[1:]}
        errors["weight"] = relative_error(ours["weight"] - start, theirs["weight"] - start)
        assert max(errors.values()) < bound, errors


CASES = {
    "one rank": [
        {},
        {"offload.weights": False},
        {"offload.resident_layers": 1} | TIED | recompute("full"),
        {"offload.disk_path": True, "offload.overlap_update": False},
        {"training.local_batch_size": 3} | recompute("full"),
        {"lora.enable": True, "lora.quantize_base": "nf4"},
    ],
    "FSDP 3": [
        {"training.local_batch_size": 1 if is_exhaustive() else 4, "offload.weights": False, "offload.disk_path": True}
        | recompute("op")
    ],
    "HSDP 2 x TP 2": [replicate(2) | tensor(2) | {"model.n_layers": 3, "training.local_batch_size": 12}],
}


@pytest.mark.parametrize(("name", "ranks"), [("one rank", 1), ("FSDP 3", 3), ("HSDP 2 x TP 2", 4)])
def test_whole_runs_match_the_stock_engine(name, ranks, accelerator, tmp_path):
    runs = []
    for case in CASES[name]:
        case = {"training.local_batch_size": 24} | case | fewer_steps(3)
        fast = {key: str(tmp_path) if key == "offload.disk_path" else value for key, value in case.items()}
        runs += [EARLY | fast, STOCK | {key: value for key, value in case.items() if not key.startswith("offload.")}]
    outcomes = train_each(runs, ranks, accelerator(ranks))
    for ours, stock in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert_matches_in_bf16(ours, stock)


def test_compact_state_and_float8_train_as_they_do_after_backward(accelerator):
    start = {name: weight.detach() for name, weight in plain_model(tiny_config({})).named_parameters()}
    runs = [EARLY | COMPACT, SERIAL, EARLY | FLOAT8, SERIAL | FLOAT8]
    compact, exact, early_float8, serial_float8 = train_each(runs, 1, accelerator())
    assert relative_error(compact.losses, exact.losses) < 1e-3
    assert relative_error(compact.weights, exact.weights) < 0.05 * relative_error(start, exact.weights)
    assert relative_error(early_float8.losses, serial_float8.losses) < 3e-3


def _hold_backward_until_an_update_has_run(values):
    updated, update = threading.Event(), UnitState.update_early

    def marking(*arguments):
        update(*arguments)
        simdevice.mark("update")
        updated.set()

    def hold(_):
        torch.accelerator.synchronize()  # the simulated device runs only when it is waited for
        assert updated.wait(20), "no update ran during backward"
        simdevice.mark("backward reaches the embedding")

    with tiny_trainer(values) as trainer:
        trainer.step()
        embedding = trainer.run.built.units[0].module
        embedding.register_forward_hook(lambda module, inputs, output: output.register_hook(hold) and None)
        with patch.object(UnitState, "update_early", marking), simdevice.event_log() as log:
            trainer.step()
        assert simdevice.counters().races == []
    return [entry.name for entry in log if entry.kind in ("mark", "kernel")]


def test_updates_run_before_backward_ends():
    (names,) = on_ranks(1, _hold_backward_until_an_update_has_run, EIGHT_BLOCKS | EARLY, device="sim")
    last_kernel_of_backward = max(index for index, name in enumerate(names) if "embedding_dense_backward" in name)
    assert names.index("update") < names.index("backward reaches the embedding") < last_kernel_of_backward


def _with_a_slow_host(values, delay_seconds):
    update = UnitState.update_early
    slow = patch.object(UnitState, "update_early", lambda *arguments: (time.sleep(delay_seconds), update(*arguments)))
    with slow, tiny_trainer(values) as trainer:
        states, buffers = trainer.engine.states, set()
        losses = []
        for _ in range(5):
            losses.append(trainer.step().loss)
            buffers |= {state.gradient.data_ptr() for state in states}
        return losses, _flat(trainer.engine, "weight"), len(buffers) - len(states)


def test_timing_changes_nothing_and_memory_grows_by_a_few_gradients(accelerator):
    (quick,), (slow,) = (
        on_ranks(1, _with_a_slow_host, EIGHT_BLOCKS | EARLY | COMPACT, delay, device=accelerator())
        for delay in (0, 0.02)
    )
    assert quick[0] == slow[0] and torch.equal(quick[1], slow[1])
    assert 0 < slow[2] <= SPARE_GRADIENTS


def _state_around_a_broken_step(values, poison):
    def state_after(breaks):
        with tiny_trainer(values) as trainer:
            for _ in range(3):
                trainer.step()
            if breaks:  # the last blocks have been updated by the time that backward meets it
                norm = trainer.run.built.model.layers[3].attention_norm
                norm.register_forward_hook(lambda module, inputs, out: out.register_hook(lambda g: g * poison) and None)
                with pytest.raises(UserError, match="not finite"):
                    trainer.step()
            return {field: _flat(trainer.engine, field) for field in FIELDS}

    return state_after(breaks=False), state_after(breaks=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
@pytest.mark.exhaustive_cases("inf")
def test_a_step_that_is_not_finite_leaves_no_trace(poison):
    ((before, after),) = on_ranks(1, _state_around_a_broken_step, EIGHT_BLOCKS | EARLY, poison)
    assert torch.equal(after["exp_avg"], before["exp_avg"]) and torch.equal(after["exp_avg_sq"], before["exp_avg_sq"])
    # The guess is subtracted again, which rounds. A step that stayed would be some 1e-3.
    torch.testing.assert_close(after["weight"], before["weight"], rtol=4e-7, atol=1e-9)


def _what_readers_see(values):
    with tiny_trainer(values) as trainer:
        seen = []
        trainer.run.built.policies.after_step.append(
            lambda model: seen.append(model.layers[5].attention.wq.weight.to_local().clone())
        )
        for _ in range(3):
            trainer.step()
        (shard,) = (shard for shard in trainer.engine.shards if shard.name == "layers.5.attention.wq.weight")
        master = trainer.engine.read(shard, "weight", shard.box)
        trainer.run.built.policies.after_step.clear()
        trainer.step()
        first_validation = trainer.validate()
        trainer.engine.read(shard, "weight", shard.box)
        return seen[-1], master, first_validation, trainer.validate()


def test_hooks_and_validation_see_settled_weights():
    values = EIGHT_BLOCKS | EARLY | {"validation.enable": True, "validation.steps": 1}
    ((seen, master, *val_losses),) = on_ranks(1, _what_readers_see, values)
    assert torch.equal(seen.view(torch.int16), ((master.view(torch.int32) + 0x8000) >> 16).short())
    assert val_losses[0] == val_losses[1]


def _broken_and_moved(folder):
    values = EARLY | {"model.n_layers": 4, "checkpoint.interval": 3}
    run(folder / "unbroken", values)
    run(folder / "broken", values, crash_after=4)
    run(folder / "broken", values)
    run(folder / "serial", values | SERIAL)
    for name, first, then in (("to serial", EARLY, SERIAL), ("to early", SERIAL, EARLY)):
        run(folder / name, values | first, stop_after=3)
        run(folder / name, values | then)


def test_a_checkpoint_resumes_exactly_and_moves_between_the_modes(tmp_path):
    on_ranks(2, _broken_and_moved, tmp_path)
    torch.testing.assert_close(final_state(tmp_path / "broken"), final_state(tmp_path / "unbroken"), rtol=0, atol=0)
    for name in ("unbroken", "to serial", "to early"):
        assert final_state(tmp_path / name).keys() == final_state(tmp_path / "serial").keys()
        assert relative_error(logged(tmp_path / name, "loss"), logged(tmp_path / "serial", "loss")) < 3e-4


def _decisions(folder, runs):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("torchtitan_ext.training.run")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    for name, threads, values in runs:
        with patch("torch.get_num_threads", return_value=threads):
            run(folder / name, OFFLOAD | values, stop_after=2)
    return [line for line in lines if line.startswith("Update:")]


def test_auto_goes_by_the_cores_and_a_resumed_run_keeps_its_choice(tmp_path):
    runs = [
        ("many", 8, {}),
        ("many", 1, {}),
        ("few", 2, {}),
        ("few", 8, {}),
        ("fp32", 8, FP32),
        ("adapters", 8, {"lora.enable": True}),
        ("reads the weights", 8, using("Watch")),
        ("needs nothing", 8, using("Scale")),
    ]
    (lines,) = on_ranks(1, _decisions, tmp_path, runs, device="sim")
    assert [line.split()[1].partition("_")[0] for line in lines] == ["during"] * 2 + ["after"] * 5 + ["during"]
    assert "as the run began" in lines[1] and "fp32 compute" in lines[4]
    manifest = json.loads((tmp_path / "many/checkpoint/step-4/manifest.json").read_text())
    assert manifest["decisions"] == {"offload.update": "during_backward"} and manifest["step"] < STEPS


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (FP32, "fp32 compute"),
        ({"optimizer.name": "Adam"}, "Adam's weight decay"),
        ({"debug.deterministic": True}, "debug.deterministic"),
        (pipeline("1F1B"), "a pipeline"),
        ({"offload.engine": "stock"}, "the fast engine"),
        (accumulating(4) | {"offload.max_micro_batches": 2}, "several backward passes.*offload.max_micro_batches"),
    ],
)
def test_what_it_cannot_work_with_is_refused_by_name(values, cause):
    with pytest.raises(UserError, match=f"offload.update.*during_backward.*{cause}"):
        train(EARLY | values)
