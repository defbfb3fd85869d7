"""The plugin API, through the examples of docs/extensions.md as they stand there."""

import contextlib
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.support import REPOSITORY
from tests.support.planning import workload
from tests.support.ranks import on_ranks
from tests.support.training import (
    FP32,
    OFFLOAD,
    assert_matches_in_fp32,
    descend_plainly,
    plain_model,
    tiny_config,
    tiny_trainer,
    train,
    train_plainly,
    whole_batches,
)
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.engine.routes import Direct
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension
from torchtitan_ext.launch import training

PAGE = (REPOSITORY / "docs" / "extensions.md").read_text()


@pytest.fixture
def examples(tmp_path, monkeypatch):
    (tmp_path / "my_extensions.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)))
    (tmp_path / "mine.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize("engine", [{}, OFFLOAD], ids=["no offload", "fast"])
def test_the_example_feature_freezes_blocks(examples, engine):
    values = FP32 | {"job.extensions": ["my_extensions:FreezeBlocks"], "freeze.blocks": 3}
    config = tiny_config(values)
    model = plain_model(config)
    model.layers[:3].requires_grad_(False)
    plain = train_plainly(config, model, lambda batch: model(batch.inputs))
    assert_matches_in_fp32(train(values | engine | {"training.local_batch_size": 6}, 2), plain)
    with pytest.raises(UserError, match=r"freeze\.blocks.* does not work with LoRA"):
        tiny_config(values | {"lora.enable": True})


def test_the_example_objective_is_the_focal_loss(examples):
    values = FP32 | {"job.extensions": ["my_extensions:FocalLoss"]}
    config = tiny_config(values)
    model = plain_model(config)

    def focal_loss(batch):
        losses = F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.labels.flatten(), reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    assert_matches_in_fp32(train(values | OFFLOAD), descend_plainly(config, model, focal_loss, whole_batches(config)))


def test_the_example_description_is_what_is_trained(examples):
    values = {"job.extensions": ["my_extensions:FreezeFirstBlock"], "training.steps": 1}
    trained = train(values).weights
    assert sum(weight.numel() for weight in trained.values()) == workload(values).trained_parameters
    assert "layers.0.ffn_norm.weight" not in trained


def test_weights_that_an_extension_froze_are_saved_and_resumed(examples):
    values = {"job.extensions": ["my_extensions:FreezeBlocks"], "freeze.blocks": 3, "checkpoint.enable": True}
    values |= {"job.dump_folder": str(examples / "run")}
    for steps in (1, 2):
        on_ranks(1, train_to_the_end, values | {"training.steps": steps})
    saved, start = SavedCheckpoint(examples / "run/checkpoint/step-2"), plain_model(tiny_config({})).state_dict()
    unchanged = {
        name for name, weight in start.items() if torch.equal(saved.read(name, Box.whole(weight.shape)), weight)
    }
    assert unchanged == {name for name in start if re.match(r"layers\.[012]\.", name)}


def train_to_the_end(values):
    training.train(tiny_config(values))


def test_the_example_data_set_is_learned_from_the_command_line(examples):
    flags = "--training.dataset arithmetic --freeze.blocks 1 --model.dim 32 --model.n_heads 2 --model.n_layers 2"
    flags += " --training.seq_len 32 --training.steps 30 --optimizer.lr 0.02 --lr_scheduler.warmup_steps 1"
    command = [sys.executable, "-m", "torchtitan_ext", "train", "mine.toml", *flags.split()]
    result = subprocess.run(command, cwd=examples, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    last = json.loads((examples / "outputs" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["loss"] < torch.tensor(15.0).log(), "it has only 15 different tokens"


class Watcher(Extension):
    def contribute(self, policies, job):
        @contextlib.contextmanager
        def around():
            CALLS.append("enter")
            yield
            CALLS.append("leave")

        policies.forward_contexts.append(around)
        policies.after_step.append(lambda model: CALLS.append("after"))
        policies.at_exit.append(lambda: CALLS.append("exit"))


class SecondEngine(Extension):
    def contribute(self, policies, job):
        policies.engine.claim(self, object)


CALLS = []


def _calls(values):
    with tiny_trainer(values) as running:
        running.step()
    return CALLS


def test_hooks_run_in_order():
    assert on_ranks(1, _calls, {"job.extensions": [f"{__name__}:Watcher"]}) == [["enter", "leave", "after", "exit"]]


def test_two_owners_of_a_slot_are_named():
    with pytest.raises(UserError, match="CPUOffload and SecondEngine both set the optimizer"):
        train(OFFLOAD | {"job.extensions": [f"{__name__}:SecondEngine"]})


class OwnRoute(Extension):
    def contribute(self, policies, job):
        policies.route.claim(self, Direct)


def test_a_route_is_refused_under_a_pipeline():
    values = {"job.extensions": [f"{__name__}:OwnRoute"], "parallelism.pipeline_parallel_degree": 2}
    with pytest.raises(UserError, match=r"OwnRoute sets the route.*pipeline_parallel_degree 1"):
        train(values, 2)
