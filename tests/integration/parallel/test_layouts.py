"""One table of layouts and memory options. It runs on the simulated device, and with --gpu on NCCL."""

from dataclasses import dataclass

import pytest

from tests.support.exhaustive import fewer_steps, if_exhaustive, is_exhaustive
from tests.support.settings import COMPILE, TIED, TILES, pipeline, recompute, replicate, tensor
from tests.support.training import (
    FP32,
    OFFLOAD,
    STOCK,
    TINY,
    assert_matches_in_bf16,
    assert_matches_in_fp32,
    reference,
    relative_error,
    train,
    train_each,
)


@dataclass(frozen=True)
class Case:
    ranks: int
    layout: dict  # what the stock engine shares
    fast: dict | None = None  # what only the fast engine does

    def values(self, micro_batches):
        """The same global batch, in that many micro-batches on each rank."""
        pipeline_ranks = self.layout.get("parallelism.pipeline_parallel_degree", 1)
        data_ranks = self.ranks // pipeline_ranks // self.layout.get("parallelism.tensor_parallel_degree", 1)
        parts = self.layout.get("parallelism.pipeline_parallel_microbatches", 1)
        size = TINY["training.global_batch_size"] // data_ranks // micro_batches // parts * parts or parts
        return self.layout | {
            "training.local_batch_size": size,
            "training.global_batch_size": size * data_ranks * micro_batches,
        }


CASES = {
    "one rank": Case(1, {}),
    "one rank, tied": Case(1, TIED | recompute("2")),
    "one rank, per-op recompute": Case(1, recompute("op")),
    "one rank, tiles": Case(1, TILES | recompute("full")),
    "one rank, compiled": Case(1, COMPILE | recompute("op")),
    "FSDP 2": Case(2, recompute("2")),
    "FSDP 3": Case(3, recompute("op")),
    "FSDP 3, tied": Case(3, TIED | recompute("full")),
    "FSDP 2, never resharded": Case(2, {"parallelism.fsdp_reshard_after_forward": "never"}),
    "replicate 2": Case(2, replicate(2)),
    "HSDP 2 x 2": Case(4, replicate(2) | recompute("full")),
    "TP 2": Case(2, tensor(2)),
    "TP 2, tied, tiles": Case(2, tensor(2) | TIED | TILES),
    "TP 2, whole logits": Case(2, tensor(2) | {"parallelism.disable_loss_parallel": True} | recompute("full")),
    "TP 2, compiled": Case(2, tensor(2) | COMPILE | recompute("full")),
    "FSDP 3 x TP 2": Case(6, tensor(2) | recompute("op")),
    "PP 2, 1F1B": Case(2, pipeline("1F1B", 3) | recompute("2")),
    "PP 2, GPipe": Case(2, pipeline("GPipe") | {"parallelism.pipeline_parallel_split_points": ["layers.1"]}),
    "PP 2, interleaved": Case(2, pipeline("Interleaved1F1B")),
    "PP 2 x replicate 2": Case(4, pipeline("GPipe") | replicate(2)),
    "PP 2 x FSDP 2 x TP 2": Case(8, pipeline("1F1B") | tensor(2) | recompute("full")),
    "one rank, resident blocks": Case(1, {}, {"offload.resident_layers": 2}),
    "one rank, weights stay": Case(1, {}, {"offload.weights": False}),
    "one rank, activations": Case(1, {}, {"offload.activations": True}),
    "one rank, groups of three, pageable": Case(1, {}, {"offload.max_micro_batches": 3, "offload.pin_memory": False}),
    "one rank, disk": Case(1, {}, {"offload.disk_path": True}),
    "FSDP 3, one by one": Case(3, recompute("op"), {"offload.max_micro_batches": 1}),
    "FSDP 3, every option": Case(
        3,
        TIED | TILES,
        {
            "offload.resident_layers": 1,
            "offload.weights": False,
            "offload.activations": True,
            "offload.disk_path": True,
        },
    ),
    "HSDP 2 x TP 2, every option": Case(
        4,
        replicate(2) | tensor(2),
        {"offload.resident_layers": 1, "offload.activations": True, "offload.disk_path": True},
    ),
    "PP 2, weights stay, disk": Case(
        2, pipeline("1F1B"), {"offload.resident_layers": 1, "offload.weights": False, "offload.disk_path": True}
    ),
}


def fast_values(case, tmp_path):
    values = OFFLOAD | (case.fast or {})
    return values | ({"offload.disk_path": str(tmp_path)} if "offload.disk_path" in values else {})


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_cases(
    "TP 2, compiled",
    "FSDP 3",
    "one rank",
    "one rank, per-op recompute",
    "FSDP 2",
    "FSDP 3, tied",
    "HSDP 2 x 2",
    "TP 2",
    "FSDP 3 x TP 2",
    "PP 2, 1F1B",
    "one rank, resident blocks",
    "one rank, weights stay",
    "one rank, activations",
    "one rank, disk",
    "FSDP 3, one by one",
)
def test_matches(name, accelerator, tmp_path):
    check(CASES[name], accelerator(CASES[name].ranks), tmp_path)


@pytest.mark.parametrize("name", ["one rank, tied", "FSDP 2", "FSDP 3", "TP 2", "PP 2, 1F1B"])
@pytest.mark.exhaustive_cases("one rank, tied", "FSDP 3", "TP 2")
def test_matches_on_the_cpu(name, tmp_path):
    check(CASES[name], "cpu", tmp_path)


def check(case, device, tmp_path):
    """In fp32 each engine matches one plain process, and in bf16 the fast engine matches the stock one."""
    fast = fast_values(case, tmp_path)
    if case.fast is not None:
        in_fp32 = [case.values(4) | fast]
    elif case.ranks > 4:  # slow, and each axis also accumulates in a smaller case
        in_fp32 = [case.values(1) | fast, case.values(1)]
    elif case.layout.keys() & (tensor(2) | COMPILE).keys():  # each new shape is slow to trace
        in_fp32 = [case.values(2) | fast, case.values(2)]
    else:
        in_fp32 = [*if_exhaustive(case.values(1) | fast), case.values(2) | fast, case.values(2)]
    # With a second step, a wrong update shows too.
    in_bf16 = [case.values(1) | {"training.steps": 2}, case.values(8 if is_exhaustive() else 4) | {"training.steps": 1}]
    is_slow = case.ranks > 3 or case.layout.keys() & {"parallelism.tensor_parallel_degree", *COMPILE, *TILES}
    in_fp32 = [values | fewer_steps(2 if is_slow else 3) for values in in_fp32]
    if is_slow and not is_exhaustive():
        in_bf16 = [case.values(1 if case.ranks > 4 else 2) | {"training.steps": 2}]
    runs = [values | FP32 for values in in_fp32] + [values | engine for values in in_bf16 for engine in (fast, STOCK)]
    outcomes = iter(train_each(runs, case.ranks, device))
    for values in in_fp32:
        assert_matches_in_fp32(next(outcomes), reference(values))
    for values in in_bf16:
        ours, stock = next(outcomes), next(outcomes)
        assert_matches_in_bf16(ours, stock)
        # A fault that both engines share would pass that. bf16 itself costs about 1%.
        assert relative_error(stock.gradients, reference(values).gradients) < 0.03


@pytest.mark.parametrize("engine", [{}, OFFLOAD], ids=["no offload", "fast"])
def test_adam_adds_the_decay_to_the_gradient(engine, accelerator):
    values = Case(1, {"optimizer.name": "Adam"}).values(1) | FP32
    ours, plain = train(values | engine, 1, accelerator()), reference(values)
    assert relative_error(ours.losses, plain.losses) < 1e-5
    assert relative_error(ours.weights, plain.weights) < 1e-5


@pytest.mark.parametrize("name", ["FSDP 3, tied", "TP 2", "PP 2, interleaved", "one rank, weights stay"])
def test_validation_changes_nothing_and_agrees_across_layouts(name, accelerator, tmp_path):
    case = CASES[name]
    held_out = tmp_path / "held_out.txt"
    held_out.write_text("The quick brown fox jumps over the lazy dog. " * 9)
    validation = {"validation.enable": True, "validation.dataset_path": str(held_out), "validation.seq_len": 48}
    values = case.values(2) | FP32 | validation | {"validation.local_batch_size": 2} | fewer_steps(2)
    ours = train(values | fast_values(case, tmp_path), case.ranks, accelerator(case.ranks))
    assert_matches_in_fp32(ours, reference(values))
    alone = train({key: value for key, value in values.items() if not key.startswith("parallelism.")})
    assert ours.val_loss == pytest.approx(alone.val_loss, rel=1e-5)
