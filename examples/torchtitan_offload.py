"""The fast engine inside torchtitan 0.2.2, as a train spec of its own. Run it from this folder, on any config:

torchrun --standalone --nproc-per-node 1 -m torchtitan.train --job.config_file llama3_8b.toml \\
    --experimental.custom_import torchtitan_offload --model.name llama3_offloaded --training.enable_cpu_offload

The model, the data, the schedule, the log and the checkpoints stay torchtitan's. The ranks are all data parallel.
"""

import dataclasses
import warnings

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

from torchtitan_ext import offload_model

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def prepare(model, parallel_dims, job_config):
    """In place of torchtitan's sharding. It then gives the model its first values, on the CPU."""
    unsupported = {
        "--training.no-enable_cpu_offload": not job_config.training.enable_cpu_offload,
        "parallelism other than data_parallel_shard_degree": parallel_dims.dp_shard != parallel_dims.world_size,
        "compile.enable": job_config.compile.enable,
        "model.converters": job_config.model.converters,
        "an optimizer other than AdamW": job_config.optimizer.name != "AdamW",
        "optimizer.early_step_in_backward": job_config.optimizer.early_step_in_backward,
    }
    if found := [name for name, is_set in unsupported.items() if is_set]:
        raise ValueError(f"llama3_offloaded does not work with {' or '.join(found)}.")
    if job_config.activation_checkpoint.mode != "none":
        apply_ac(model, job_config.activation_checkpoint)
    model.training_config = job_config.training  # the optimizer's builder is given only its own section
    return model


class Optimizers(list):
    """What torchtitan asks of its container of optimizers."""

    def __init__(self, model_parts, config, *_):
        (self.model,) = model_parts
        optimizer = offload_model(
            self.model,
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            max_norm=self.model.training_config.max_norm,
            dtype=getattr(torch, self.model.training_config.mixed_precision_param),
            average_over_ranks=False,  # torchtitan divides the loss by the tokens of all ranks
        )
        super().__init__([optimizer])
        self.step, self.zero_grad, self.wait = optimizer.step, optimizer.zero_grad, optimizer.wait
        self.register_step_post_hook = optimizer.register_step_post_hook
        warnings.filterwarnings("ignore", "clip_grad_norm_")  # torchtitan calls it, and logs the norm that it gives

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self[0], options=FLAT)

    def load_state_dict(self, state_dict):
        set_optimizer_state_dict(self.model, self[0], state_dict, options=FLAT)


def build_lr_schedulers(optimizers, config, steps):
    """torchtitan's last checkpoint may hold only the weights, which it reads without asking. So the last step waits."""
    schedulers = LLAMA3.build_lr_schedulers_fn(optimizers, config, steps)
    (schedule,) = schedulers
    optimizers.register_step_post_hook(lambda *_: optimizers.wait() if schedule.last_epoch + 1 == steps else None)
    return schedulers


LLAMA3 = get_train_spec("llama3")
register_train_spec(
    "llama3_offloaded",
    dataclasses.replace(
        LLAMA3,
        parallelize_fn=prepare,
        pipelining_fn=None,
        build_optimizers_fn=Optimizers,
        build_lr_schedulers_fn=build_lr_schedulers,
    ),
)
