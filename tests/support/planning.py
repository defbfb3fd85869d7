"""Jobs to plan, and what they really take."""

import gc
import random

import torch

from tests.support.ranks import on_ranks
from tests.support.training import tiny_config, tiny_trainer
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.planner.machine import GPU, Machine
from torchtitan_ext.planner.workload import Workload


def workload(values, ranks=1):
    config = tiny_config(values)
    return Workload(config, model_to_plan(config), ranks)


def machine(ranks=1, gpu_bytes=24 * GIB, host_bytes=64 * GIB):
    return Machine(ranks, GPU(gpu_bytes, has_float8=False), host_bytes)


def random_job(seed):
    """A model and a batch, with enough blocks that most plans have to extrapolate."""
    draw = random.Random(seed)
    heads = draw.choice([2, 4, 6])
    return {
        "model.dim": heads * draw.choice([16, 24]),
        "model.n_heads": heads,
        "model.n_kv_heads": draw.choice([2, heads]),
        "model.n_layers": draw.randint(3, 12),
        "model.ffn_dim": draw.randint(20, 120) * 2,
        "model.vocab_size": draw.randint(140, 700) * 2,
        "model.tie_embeddings": draw.random() < 0.3,
        "training.seq_len": draw.choice([16, 32, 80]),
        "training.global_batch_size": None,
        "training.local_batch_size": draw.choice([1, 2, 4]),
        "training.gradient_accumulation_steps": draw.choice([1, 1, 2, 5]),
    }


def measured_device_peaks(values, ranks, device):
    """Each rank's, over loading, two steps, and whatever else the config asks for."""
    return on_ranks(ranks, _device_peak, values, device=device)


def _device_peak(values):
    gc.disable()  # as the training loop does
    with tiny_trainer(values) as trainer:
        for _ in range(2):
            trainer.step()
            if trainer.run.held_out is not None:
                trainer.validate()
        trainer.save()
        return torch.accelerator.max_memory_allocated()
