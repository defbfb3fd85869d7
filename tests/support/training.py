"""Tiny runs of the trainer, and the plain process that they are compared with."""

import contextlib
import functools
import logging
import os
import tempfile
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.support.ranks import on_ranks
from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.data.feed import open_feed
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.launch.training import PlannedTrainer
from torchtitan_ext.models.families import family_named
from torchtitan_ext.models.source import architecture, tokenizer_location
from torchtitan_ext.models.weights.starting import starting_weights
from torchtitan_ext.training.run import open_run
from torchtitan_ext.training.selfcheck import choice

# No size divides by three, the loss takes several chunks, and every step is clipped.
TINY = {
    "model.dim": 64,
    "model.n_layers": 4,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.ffn_dim": 160,
    "model.vocab_size": 320,
    "training.seq_len": 32,
    "training.global_batch_size": 24,
    "training.loss_chunk_tokens": 176,
    "training.steps": 5,
    "training.max_norm": 0.1,
    "optimizer.lr": 1e-3,
    "lr_scheduler.warmup_steps": 0,
    "activation_checkpoint.mode": "none",
}
FP32 = {"training.mixed_precision_param": "float32"}
OFFLOAD = {"training.enable_cpu_offload": True}
STOCK = OFFLOAD | {"offload.engine": "stock"}
REFERENCE = {"kernels.backend": "reference"}
TRITON = {"kernels.backend": "triton"}
FLOAT8 = {"model.converters": ["quantize.linear.float8"], "quantize.linear.float8.emulate": True}


def tiny_config(values):
    """TINY with `values` on top; None drops a key."""
    merged = {key: value for key, value in (TINY | values).items() if value is not None}
    return config_from_values(merged, BUILT_IN)


def triton_enabled():
    """Inside `on_ranks`: the Triton kernels themselves run, in the interpreter unless the tests are on a GPU."""
    return patch.dict(os.environ, {} if os.environ.get("TESTS_ON_GPU") == "1" else {"TRITON_INTERPRET": "1"})


@contextlib.contextmanager
def tiny_trainer(values, checks_twins=False):
    """Inside `on_ranks`. The check of the twins takes as long as a tiny run, and has tests of its own."""
    skips_check = not checks_twins and os.environ.get("TESTS_ON_GPU") != "1"
    with (
        patch.object(choice, "find_faults", lambda *_: {}) if skips_check else contextlib.nullcontext(),
        triton_enabled() if TRITON.items() <= values.items() else contextlib.nullcontext(),
        tempfile.TemporaryDirectory() as folder,
        open_run(tiny_config({"job.dump_folder": folder} | values)) as run,
    ):
        yield PlannedTrainer(run)


@dataclass
class Outcome:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: dict = field(default_factory=dict)  # of the first step, before clipping
    weights: dict = field(default_factory=dict)  # after the last step
    val_loss: float | None = None
    figures: list = field(default_factory=list)  # the objective's, of each step
    notices: list = field(default_factory=list)


def train(values, ranks=1, device="cpu"):
    """Run the trainer, and put the ranks' shards together."""
    return train_each([values], ranks, device)[0]


def train_each(runs, ranks=1, device="cpu"):
    """As `train`, for several configs in one launch of the ranks."""
    return [
        _merge(outcomes) for outcomes in zip(*on_ranks(ranks, _train_each_on_rank, runs, device=device), strict=True)
    ]


def _train_each_on_rank(runs):
    return [train_on_rank(values) for values in runs]


def _merge(outcomes):
    whole = outcomes[0]
    assert all(outcome.losses == whole.losses and outcome.norms == whole.norms for outcome in outcomes)
    whole.gradients = assemble(outcome.gradients for outcome in outcomes)
    whole.weights = assemble(outcome.weights for outcome in outcomes)
    return whole


def read_shards(engine, name):
    return {shard: engine.read(shard, name, shard.box) for shard in engine.shards if shard.trainable}


def assemble(shards_by_rank):
    tensors = {}
    for shards in shards_by_rank:
        for shard, values in shards.items():
            part = tensors.setdefault(shard.name, torch.full(shard.full_shape, torch.nan))[shard.box.slices]
            assert part.isnan().all() or torch.equal(part, values), f"the replicas of {shard.name} differ"
            part.copy_(values)
    return tensors


def train_on_rank(values, checks_twins=False):
    torch.compiler.reset()
    outcome = Outcome()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: outcome.notices.append(record.getMessage())
    logging.getLogger("torchtitan_ext").addHandler(handler)
    with tiny_trainer(values, checks_twins) as trainer:
        config = trainer.config
        for step in range(config.training.steps):
            result = trainer.step()
            outcome.losses.append(result.loss)
            outcome.norms.append(result.grad_norm)
            outcome.figures.append(result.figures)
            if step == 0:  # Adam's first moment is then the clipped gradient, scaled
                scale = (1 - config.optimizer.beta1) * min(1, config.training.max_norm / (result.grad_norm + 1e-6))
                outcome.gradients = {shard: m / scale for shard, m in read_shards(trainer.engine, "exp_avg").items()}
            if trainer.run.held_out is not None:
                outcome.val_loss = trainer.validate()
        outcome.weights = read_shards(trainer.engine, "weight")
        if trainer.world.device.type == "sim":
            from tests import simdevice

            assert simdevice.counters().races == []
    logging.getLogger("torchtitan_ext").removeHandler(handler)
    return outcome


def plain_model(config):
    tokenizer = load_tokenizer(tokenizer_location(config.model, config.checkpoint))
    args = architecture(config.model, config.checkpoint, tokenizer.vocab_size)
    model = family_named(args.family).module(args)
    source = starting_weights(config.model, config.checkpoint, args, config.job.seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(source.read(name, Box.whole(parameter.shape)))
    return model


def whole_batches(config):
    tokenizer = load_tokenizer(tokenizer_location(config.model, config.checkpoint))
    sizes = {"seq_len": config.training.seq_len, "global_batch_size": config.training.global_batch_size}
    feed = open_feed(
        config.data, tokenizer, **sizes, rank=0, ranks=1, seed=config.job.seed, validation=config.validation
    )
    return [feed.next_batch() for _ in range(config.training.steps)]


def train_plainly(config, model, logits_of, groups=None):
    """The oracle: fp32, the whole batch at once, torch's loss, clipping and AdamW, and a linear decay."""

    def loss_of(batch):
        return F.cross_entropy(logits_of(batch).flatten(0, 1), batch.labels.flatten())

    return descend_plainly(config, model, loss_of, whole_batches(config), groups)


def descend_plainly(config, model, loss_of, batches, groups=None):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    options, steps = config.optimizer, config.training.steps
    optimizer = getattr(torch.optim, options.name)(
        groups or trained.values(), options.lr, (options.beta1, options.beta2), options.eps, options.weight_decay
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    outcome = Outcome()
    for batch in batches:
        loss = loss_of(batch)
        loss.backward()
        outcome.gradients = outcome.gradients or {name: parameter.grad.clone() for name, parameter in trained.items()}
        outcome.norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), config.training.max_norm).item())
        outcome.losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    outcome.weights = {name: parameter.detach() for name, parameter in trained.items()}
    return outcome


def reference(values):
    """What one plain process makes of the same model and data."""
    relevant = ("model.", "data.", "training.dataset", "training.seq_len", "training.global", "optimizer.name")
    relevant += ("training.steps",)
    return _reference(tuple(sorted((k, v) for k, v in values.items() if k.startswith(relevant))))


@functools.cache
def _reference(items):
    config = tiny_config(dict(items))
    model = plain_model(config)
    return train_plainly(config, model, lambda batch: model(batch.inputs, batch.positions))


def relative_error(ours, theirs):
    """In the L2 norm, of two lists of numbers or two dicts of tensors."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = (torch.cat([tensors[name].flatten() for name in theirs]) for tensors in (ours, theirs))
    ours, theirs = (torch.as_tensor(values, dtype=torch.float64) for values in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_matches_in_fp32(ours, plain, max_norm=TINY["training.max_norm"]):
    assert min(plain.norms) > max_norm, "clipping must be active"
    errors = {
        name: relative_error(getattr(ours, name), getattr(plain, name)) for name in ("gradients", "losses", "norms")
    }
    assert max(errors.values()) < 1e-5, errors
    # A small tensor, such as a norm's weight, could hide in the error of the whole.
    for name, gradient in plain.gradients.items():
        assert (ours.gradients[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


def assert_matches_in_bf16(ours, stock):
    assert relative_error(ours.gradients, stock.gradients) < 3e-3
    assert relative_error(ours.norms, stock.norms) < 3e-3
    assert relative_error(ours.losses, stock.losses) < 3e-3
