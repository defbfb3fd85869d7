"""An estimate of the step's time, from counts of arithmetic and of bytes moved. Imports no torch.

It ranks settings and finds the bottleneck. No step on a GPU has calibrated it.
"""

from dataclasses import dataclass

from torchtitan_ext.kernels.twins import wanted_twins
from torchtitan_ext.planner.machine import Machine, Speeds
from torchtitan_ext.planner.workload import Workload

WORTHWHILE = 0.98  # of a plan's time. A smaller gain is not worth a change, nor memory that allowances only guess at

_BETWEEN_MATMULS, _BETWEEN_MATMULS_FUSED = 1.3, 1.15  # norms, activations, the loss and launches
_IDLE_TOKENS = 128  # a matmul on few tokens is bound by reading its weight, as if it had this many more
_FLOAT32_SLOWDOWN = 4
_FLOAT8_SPEEDUP = 1.3
_NF4_TOKENS, _NF4_TOKENS_FUSED = 1500, 300  # dequantising a weight costs as much as multiplying so many tokens by it
_UNHIDDEN = 0.1  # of the work that overlaps the slowest part
_EARLY_UPDATE_COST = 1.15  # as a whole, with enough cores to be bound by memory: it moves 28 bytes in place of 26
_COSTLY_WIDTHS = 4  # what "op" keeps of a block, in attention's outputs

_RESOURCES = {"compute": "GPU", "bus": "bus", "collectives": "bus", "host update": "host", "disk": "disk"}


@dataclass(frozen=True)
class StepTime:
    seconds: float
    parts: dict[str, float]  # the seconds that each resource is busy; they overlap
    on_gpu: bool = True

    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def bound_by(self) -> str:
        """The GPU, the bus, the host or the disk."""
        resource = _RESOURCES[self.bottleneck]
        return resource if self.on_gpu or resource == "disk" else "host"

    def __str__(self) -> str:
        return f"{format_seconds(self.seconds)}, bound by the {self.bound_by}"


def format_seconds(seconds: float) -> str:
    return f"{two_digits(seconds)} s"


def format_duration(seconds: float) -> str:
    for unit, size_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size_seconds:
            return f"{two_digits(seconds / size_seconds)} {unit}"
    return format_seconds(seconds)


def two_digits(number: float) -> str:
    """That is more than an estimate deserves."""
    return f"{float(f'{number:.2g}'):,.12g}"


def estimate_step_time(work: Workload, machine: Machine, speeds: Speeds) -> StepTime:
    strategy, layout = work.strategy, work.geometry.layout
    updated = work.offloaded.trained * work.share * machine.local_ranks
    updated *= 1 if strategy.offloads_fast else 2  # the stock engine takes three passes
    updated *= _EARLY_UPDATE_COST if work.updates_early else 1
    disk_bytes_per_second = speeds.disk_bytes_per_second / machine.local_ranks
    state_on_disk = 2 * work.state.disk / disk_bytes_per_second
    base_on_disk = 2 * work.backwards * work.streamed_bytes / disk_bytes_per_second
    parts = {
        "compute": _flops(work, machine) / speeds.matmul_flops,
        "bus": _bus_bytes(work) / speeds.bus_bytes_per_second if machine.gpu else 0,
        "collectives": _collective_bytes(work) / speeds.bus_bytes_per_second,  # as without NVLink
        "host update": updated / speeds.host_update_parameters_per_second,
        "disk": state_on_disk + base_on_disk,
    }
    # Forward is a quarter to a half of the work and half of the reads, so each direction has its own slowest part.
    forward_share = 1 / 3 if strategy.trains_adapters else 1 / 4
    overlapping = _side_by_side(parts["compute"], parts["bus"], parts["collectives"])
    passes = sum(_side_by_side(share * overlapping, base_on_disk / 2) for share in (forward_share, 1 - forward_share))
    passes *= 1 + (layout.pipeline - 1) / work.geometry.pipeline_parts / (len(work.geometry.stages) / layout.pipeline)

    update, hiding = max(parts["host update"], state_on_disk), 0.0
    if strategy.offloads_fast and machine.gpu is not None:
        hiding += passes * forward_share / work.groups * strategy.overlaps_update  # the first forward
        hiding += passes * (1 - forward_share) * work.updates_early
    hidden = min(update, hiding) * (1 - _UNHIDDEN)
    return StepTime(passes + update - hidden, parts, on_gpu=machine.gpu is not None)


def _side_by_side(*seconds: float) -> float:
    return max(seconds) + _UNHIDDEN * (sum(seconds) - max(seconds))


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
    attention = 4 * model.n_heads * model.head_dim * model.mean_keys_seen(training.seq_len)
    skipped = 0 if model.branch_norms else mlp / 3  # a block's last matmul, unless a norm's backward reads its result
    recomputed = {"input": linear + attention - skipped, "attention": linear - skipped, "costly": mlp * 2 / 3}
    again = sum(recomputed.get(keep, 0) * blocks for keep, blocks in work.blocks_keeping.items()) / model.n_layers
    again += mlp if (strategy.tile_tokens or tokens) < tokens else 0
    passes = 2 + inventory.trained_matrix_numel / max(1, inventory.matrix_numel)  # a frozen weight needs no gradient
    head_passes = 2 + inventory.spec.head.is_trained + work.config.data.has_pairs  # a pair is judged before backward
    output = head_passes * matmul(model.dim * model.vocab_size, training.loss_chunk_tokens)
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
    model, keeping = work.model, work.blocks_keeping
    kept = (keeping["attention"] + _COSTLY_WIDTHS * keeping["costly"]) / model.n_layers
    widths = (2 if work.together == 1 else 4) + 2 * kept * model.n_heads * model.head_dim / model.dim
    activations = _hidden_bytes(work) / work.geometry.layout.tensor * widths
    return (weights + gradients) * work.share + activations * work.offloads_activations


def _collective_bytes(work: Workload) -> float:
    layout = work.geometry.layout
    gathered = 2 * (work.trained_parameters * work.compute_bytes + work.inventory.whole.frozen_bytes)
    gradients = 4 * work.trained_parameters
    per_backward = (gathered + gradients) * (layout.shard - 1) + 2 * gradients * (1 - 1 / layout.replicate)
    return per_backward * work.share * work.backwards + 8 * _hidden_bytes(work) * (1 - 1 / layout.tensor)
