"""An estimate of the step's time, from counts of arithmetic and of bytes moved. Imports no torch.

It ranks settings and finds the bottleneck. No step on a GPU has calibrated it.
"""

from dataclasses import dataclass

from torchtitan_ext.kernels.twins import wanted_twins
from torchtitan_ext.planner.machine import Machine, Speeds
from torchtitan_ext.planner.workload import Workload

_BETWEEN_MATMULS, _BETWEEN_MATMULS_FUSED = 1.3, 1.15  # norms, activations, the loss and launches
_IDLE_TOKENS = 128  # a matmul on few tokens is bound by reading its weight, as if it had this many more
_FLOAT32_SLOWDOWN = 4
_FLOAT8_SPEEDUP = 1.3
_NF4_TOKENS, _NF4_TOKENS_FUSED = 1500, 300  # dequantising a weight costs as much as multiplying so many tokens by it
_UNHIDDEN = 0.1  # of the work that overlaps the slowest part


@dataclass(frozen=True)
class StepTime:
    seconds: float
    parts: dict[str, float]  # the seconds that each resource is busy; they overlap

    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    def __str__(self) -> str:
        return f"{format_seconds(self.seconds)}, bound by {self.bottleneck}"


def format_seconds(seconds: float) -> str:
    """Two digits, which is more than the estimate deserves."""
    return f"{float(f'{seconds:.2g}'):g} s"


def estimate_step_time(work: Workload, machine: Machine, speeds: Speeds) -> StepTime:
    strategy, layout = work.strategy, work.geometry.layout
    updated = work.offloaded.trained * work.share * machine.local_ranks
    updated *= 1 if strategy.offloads_fast else 2  # the stock engine takes three passes
    parts = {
        "compute": _flops(work, machine) / speeds.matmul_flops,
        "bus": _bus_bytes(work) / speeds.bus_bytes_per_second if machine.gpu else 0,
        "collectives": _collective_bytes(work) / speeds.bus_bytes_per_second,  # as without NVLink
        "host update": updated / speeds.host_update_parameters_per_second,
        "disk": 2 * work.state.disk * machine.local_ranks / speeds.disk_bytes_per_second,
    }
    overlapping = [parts["compute"], parts["bus"], parts["collectives"]]
    passes = max(overlapping) + _UNHIDDEN * (sum(overlapping) - max(overlapping))
    passes *= 1 + (layout.pipeline - 1) / work.geometry.pipeline_parts / (len(work.geometry.stages) / layout.pipeline)
    update = max(parts["host update"], parts["disk"])
    overlaps = strategy.offloads_fast and strategy.overlaps_update and machine.gpu is not None
    hidden = min(update * (1 - _UNHIDDEN), passes / 4 / work.groups) if overlaps else 0  # behind the first forward
    return StepTime(passes + update - hidden, parts)


def _flops(work: Workload, machine: Machine) -> float:
    model, layout, training = work.model, work.geometry.layout, work.config.training
    tokens = work.micro_batch_tokens / work.geometry.pipeline_parts
    strategy, inventory = work.strategy, work.inventory
    twins = set(wanted_twins(work.config.kernels.backend, "cuda")) - machine.gpu.failed_twins if machine.gpu else set()
    padding: float = _IDLE_TOKENS
    if inventory.has_nf4:
        padding += (_NF4_TOKENS_FUSED if "nf4" in twins else _NF4_TOKENS) / work.together

    def matmul(parameters: float, at_once: float | None) -> float:
        return 2 * parameters * (1 + padding / min(tokens, at_once or tokens))

    mlp = matmul(inventory.mlp_numel / model.n_layers, strategy.tile_tokens)  # these are of the average block
    linear = mlp + matmul((inventory.matrix_numel - inventory.mlp_numel) / model.n_layers, None)
    if strategy.low_precision_matmuls and machine.gpu and machine.gpu.has_float8:
        linear /= _FLOAT8_SPEEDUP
    attention = 2 * model.n_heads * model.head_dim * training.seq_len
    if work.offloads_activations or strategy.recompute != "none":
        # Nothing reads the result of a block's last matmul, which is a third of the MLP.
        again = (linear + attention - mlp / 3) / (1 if work.offloads_activations else strategy.recompute_period)
        again = mlp * 2 / 3 if strategy.recomputes_per_op and not work.offloads_activations else again
    else:
        again = 0
    again += mlp if (strategy.tile_tokens or tokens) < tokens else 0
    passes = 2 + inventory.trained_matrix_numel / max(1, inventory.matrix_numel)  # a frozen weight needs no gradient
    output = (2 + inventory.spec.head.is_trained) * matmul(model.dim * model.vocab_size, training.loss_chunk_tokens)
    per_token = model.n_layers * (passes * linear + 3.5 * attention + again) + output
    slowdown = _BETWEEN_MATMULS_FUSED if twins >= {"swiglu", "rope", "norm", "loss"} else _BETWEEN_MATMULS
    slowdown *= _FLOAT32_SLOWDOWN if work.compute_bytes == 4 and machine.gpu and machine.gpu.has_bf16 else 1
    return per_token * _rank_tokens(work) / (layout.tensor * layout.pipeline) * slowdown


def _rank_tokens(work: Workload) -> int:
    return work.micro_batch_tokens * work.geometry.micro_batches


def _hidden_bytes(work: Workload) -> float:
    """Of all the blocks' inputs on one rank, in a step."""
    blocks = work.model.n_layers / work.geometry.layout.pipeline
    return _rank_tokens(work) * work.model.dim * work.compute_bytes * blocks


def _bus_bytes(work: Workload) -> float:
    on_host, backwards = work.offloaded, work.backwards
    updated = on_host.trained * work.offloaded_weight_bytes
    weights = 2 * backwards * (updated + on_host.frozen_bytes) if work.strategy.offloads_weights else updated
    gradients = on_host.trained * (work.offloaded_weight_bytes if backwards == 1 else 4 * (2 * backwards - 1))
    activations = _hidden_bytes(work) / work.geometry.layout.tensor * (2 if work.together == 1 else 4)
    return (weights + gradients) * work.share + activations * work.offloads_activations


def _collective_bytes(work: Workload) -> float:
    layout = work.geometry.layout
    gathered = 2 * (work.trained_parameters * work.compute_bytes + work.inventory.whole.frozen_bytes)
    gradients = 4 * work.trained_parameters
    per_backward = (gathered + gradients) * (layout.shard - 1) + 2 * gradients * (1 - 1 / layout.replicate)
    return per_backward * work.share * work.backwards + 8 * _hidden_bytes(work) * (1 - 1 / layout.tensor)
