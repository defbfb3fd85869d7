"""Parameter groups, against torch's AdamW with the same groups."""

import pytest

from tests.support.settings import COMPACT, EARLY
from tests.support.training import (
    FP32,
    OFFLOAD,
    STOCK,
    TRITON,
    assert_matches_in_fp32,
    plain_model,
    relative_error,
    tiny_config,
    train,
    train_each,
    train_plainly,
)
from torchtitan_ext.errors import UserError

GROUPS = [
    {"match": ["*norm*"], "weight_decay": 0.0, "lr": 1e-2},
    {"match": ["*.q_proj.weight", "layers.1.*"], "weight_decay": 5.0},
    {"match": ["lm_head.weight"], "lr": 0.0},
]
RUN = {"optimizer.groups": GROUPS, "model.n_layers": 3, "training.global_batch_size": 8, "training.local_batch_size": 4}


@pytest.fixture(scope="module")
def plain():
    config = tiny_config(RUN)
    model = plain_model(config)
    groups = [{"params": [], "weight_decay": 0, "lr": 1e-2}, {"params": [], "weight_decay": 5}, {"params": [], "lr": 0}]
    groups.append({"params": []})
    for name, parameter in model.named_parameters():
        tests = ["norm" in name, ".wq." in name or name.startswith("layers.1."), name == "output.weight", True]
        groups[tests.index(True)]["params"].append(parameter)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    return start, train_plainly(config, model, lambda batch: model(batch.inputs, batch.positions), groups)


def assert_moved_alike(ours, start, theirs, within):
    for name, weight in theirs.weights.items():
        assert (ours.weights[name] - weight).norm() <= within * (weight - start[name]).norm(), name


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_engine_in_fp32(plain, ranks, tmp_path):
    on_disk = {"offload.disk_path": str(tmp_path)}
    settings = [{}, STOCK, OFFLOAD | {"offload.resident_layers": 2}, OFFLOAD | on_disk]
    for outcome in train_each([RUN | FP32 | more for more in settings], ranks):
        assert_matches_in_fp32(outcome, plain[1])
        assert_moved_alike(outcome, *plain, within=1e-3)


def test_the_other_updates_in_bf16(plain, accelerator):
    """There, Adam turns the gradients' rounding into some percents of a step. A wrong group is off by far more."""
    pytest.importorskip("triton")
    small = {"training.global_batch_size": 4}
    runs = [RUN | more for more in (STOCK, EARLY, EARLY | COMPACT)] + [RUN | small | more for more in (STOCK, TRITON)]
    stock, early, compact, small_stock, on_twins = train_each(runs, 1, accelerator())
    for ours, theirs in ((early, stock), (compact, stock), (on_twins, small_stock)):
        assert relative_error(ours.losses, theirs.losses) < 3e-3
        start = plain[0] | {"output.weight": ours.weights["output.weight"]}
        theirs.weights.pop("output.weight", None)
        assert_moved_alike(ours, start, theirs, within=0.15)
        assert relative_error(ours.weights["output.weight"], plain[0]["output.weight"]) < 1e-5, "its rate is 0"


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(UserError, match=r"table 1, norm matches no parameter. A pattern covers a whole name"):
        train({"optimizer.groups": [{"match": ["norm"], "lr": 1e-3}]})
