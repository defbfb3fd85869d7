"""`offload_model`: check everything, and only then take the model apart."""

import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from torchtitan_ext.any_model.blocks import choose_blocks
from torchtitan_ext.any_model.internals import has_accumulation_hooks
from torchtitan_ext.any_model.mistakes import is_offloaded
from torchtitan_ext.any_model.model_state import ModelState
from torchtitan_ext.any_model.optimizer import OffloadedAdamW, adam_options, members_of
from torchtitan_ext.any_model.parameters import no_accumulation_hooks
from torchtitan_ext.any_model.reducer import EditableReducer
from torchtitan_ext.any_model.weights import move_in, originals_of, serve_state_dict, share_buffers
from torchtitan_ext.any_model.wiring import wire_blocks, wire_forward, wire_methods
from torchtitan_ext.config.strategy import Strategy
from torchtitan_ext.distributed.internals import notice_of_untested_torch
from torchtitan_ext.distributed.layout import Layout
from torchtitan_ext.distributed.world import World, join_process_group
from torchtitan_ext.engine.assembly import placement_of
from torchtitan_ext.engine.execution import ExecutionPlan
from torchtitan_ext.engine.fast.engine import EngineSettings, FastEngine
from torchtitan_ext.engine.fast.host_memory import HostMemory
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.device import select_device
from torchtitan_ext.machine.gpus import refuse_unusable_gpus
from torchtitan_ext.machine.host import local_rank_count, threads_per_rank
from torchtitan_ext.machine.state_file import StateFile
from torchtitan_ext.nn.cpu_matmul import speed_up_bf16_matmuls
from torchtitan_ext.parallel.fsdp import shard_unit

_JOIN_SECONDS = 1800  # rank 0 may still be loading its model


def offload_model(
    model: nn.Module,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    max_norm: float | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    groups: Iterable[Mapping[str, Any]] = (),
    blocks: Iterable[nn.Module] | None = None,
    state: Literal["exact", "compact"] = "exact",
    resident_blocks: int = 0,
    disk_path: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    pin_memory: bool = True,
    average_over_ranks: bool = True,
) -> OffloadedAdamW:
    """Keep `model`'s weights, gradients and AdamW state on the host, and return its optimizer.

    The model changes in place, and its blocks go to the device one at a time.

    Args:
        lr, betas, eps, weight_decay: As for `torch.optim.AdamW`.
        max_norm: The step clips the gradients to this norm, in place of `clip_grad_norm_`.
        dtype: What the model computes in: bfloat16 or float32. The master weights are fp32 either way.
        groups: Parameter groups, as torch takes them. They come after a first group, which has the rest.
        blocks: The modules that go to the device one at a time, in forward order. By default, the repeated ones.
        state: "compact" takes 8 bytes a parameter and not 14, and changes the maths slightly.
        resident_blocks: So many of the first blocks stay on the device, with their state.
        disk_path: A folder to keep the optimizer's state in, in place of memory.
        device: By default this rank's GPU, or the CPU if there is none.
        pin_memory: Page-lock what crosses the bus, so that copies overlap with compute.
        average_over_ranks: Whether the ranks' gradients are averaged, as under DDP, or added up.
    """
    defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    options, own_groups = adam_options(defaults), [{**group, "params": members_of(group)} for group in groups]
    _check_settings(dtype, state, max_norm, resident_blocks)
    _check_model(model)
    _check_groups(model, own_groups, defaults)
    blocks = choose_blocks(model, blocks)
    own_class, block_classes = type(model), {block: type(block) for block in blocks}
    world = _join_ranks(device)
    if world.rank == 0 and (notice := notice_of_untested_torch()):
        warnings.warn(notice, stacklevel=2)
    strategy = Strategy(
        offloads=True,
        resident_layers=resident_blocks,
        pins_memory=pin_memory,
        state_format=state,
        state_folder=None if disk_path is None else str(Path(disk_path)),
        recompute="none",  # that is the model's own affair
    )
    plan = ExecutionPlan.of(strategy, len(blocks), str(dtype).removeprefix("torch."), has_adam_twin=False)
    placement = partial(placement_of, plan, world.device)
    layer_of = {id(parameter): layer for layer, block in enumerate(blocks) for parameter in block.parameters()}
    _check_disk(plan, model, layer_of, world)

    if any(parameter.grad is not None for parameter in model.parameters()):
        warnings.warn("offload_model drops the gradients that the model has. Call zero_grad() before it.", stacklevel=2)
    originals = originals_of(model)
    for original in originals.values():
        parameter = original.parameter
        original.replace_by_meta(placement(layer_of.get(id(parameter))).dtype if parameter.requires_grad else dtype)
    share_buffers(model, world, dtype)
    units = [shard_unit(block, model, n, placement(n), dtype, True, world) for n, block in enumerate(blocks)]
    root = shard_unit(model, model, None, placement(None), dtype, False, world)

    memory, filled = HostMemory(world.device, pin_memory), [unit for unit in (root, *units) if unit.parameters]
    settings = EngineSettings(
        plan,
        disk_setting="disk_path",
        threads=threads_per_rank(local_rank_count()),
        ranks_may_differ=True,
        make_reducer=partial(EditableReducer, memory),
    )
    engine = FastEngine(filled, options, world, settings, memory, fill=partial(move_in, originals, world))
    weakref.finalize(engine, memory.close)
    weakref.finalize(engine, engine.host.threads.close)

    root.group.make_root()
    model_state = ModelState(model, originals, engine, world, average_over_ranks)
    optimizer = OffloadedAdamW(model, originals, engine, world, defaults, max_norm, average_over_ranks, model_state)
    for group in own_groups:
        optimizer.add_param_group(group)
    wire_methods(model, own_class, engine, world.device, optimizer.zero_grad)
    wire_blocks(block_classes)
    wire_forward(root, units, dtype, model_state.before_forward)
    for sharded in chain.from_iterable(unit.parameters for unit in filled):
        serve_state_dict(sharded, originals[sharded.shard.name], engine, world.layout.ranks)
    return optimizer


def _check_settings(dtype: torch.dtype, state: str, max_norm: float | None, resident_blocks: int) -> None:
    if dtype not in (torch.bfloat16, torch.float32):
        raise UserError(f"dtype is {dtype!r}. Use torch.bfloat16 or torch.float32.")
    if state not in ("exact", "compact"):
        raise UserError(f'state is {state!r}. Use "exact" or "compact".')
    if max_norm is not None and not max_norm >= 0:
        raise UserError(f"max_norm is {max_norm}. Give a norm above 0, or None for no clipping.")
    if not isinstance(resident_blocks, int) or resident_blocks < 0:
        raise UserError(f"resident_blocks is {resident_blocks!r}. Give the number of blocks that stay on the device.")


def _check_model(model: nn.Module) -> None:
    if any(map(is_offloaded, model.parameters())):
        raise UserError("This model is offloaded already. Use the optimizer from then, or load the model again.")
    wrappers = (FSDPModule, nn.DataParallel, nn.parallel.DistributedDataParallel)
    if any(isinstance(module, wrappers) or hasattr(module, "_hf_hook") for module in model.modules()):
        raise UserError(
            "The model is already spread over devices by FSDP, DDP or a device_map. Give offload_model the plain model."
        )
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point() or parameter.itemsize < 2:
            raise UserError(
                f"{name} is a {type(parameter).__name__} of {parameter.dtype}, and offload_model takes only plain "
                "floating-point weights. Load the model unquantised. For QLoRA, use torchtitan-ext's own trainer."
            )
        if has_accumulation_hooks(parameter):
            raise no_accumulation_hooks(name)
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta and rank == 0:
            raise UserError(f"{name} is on the meta device, so it has no values. Load the model on the CPU first.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("No parameter of the model requires a gradient. Unfreeze those that are to be trained.")


def _check_groups(model: nn.Module, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
    free = set(model.parameters())
    for number, group in enumerate(groups):
        adam_options(defaults | group)
        if not free.issuperset(group["params"]):
            raise UserError(
                f"groups[{number}] has a tensor that is in an earlier group, or not in the model. Remove it."
            )
        free.difference_update(group["params"])


def _check_disk(plan: ExecutionPlan, model: nn.Module, layer_of: Mapping[int, int], world: World) -> None:
    """The engine checks too, but by then the model has been taken apart."""
    if plan.state_folder is None:
        return
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    disk_bytes = sum(plan.storage(layer_of.get(id(each))).held(each.numel()).disk for each in trained)
    local_share = local_rank_count() / world.layout.ranks
    with closing(StateFile(Path(plan.state_folder).expanduser(), "disk_path")) as file:
        file.check_space(int(disk_bytes * local_share))


def _join_ranks(requested: str | torch.device | None) -> World:
    named = None if requested is None else torch.device(requested)
    kind, index = ("auto", None) if named is None else (named.type, named.index)
    if index is None and "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"])
    if index is None and kind != "cpu" and torch.accelerator.is_available():
        index = torch.accelerator.current_device_index()
    device = select_device(kind, index or 0)
    refuse_unusable_gpus(kind, torch_sees_none=device.type == "cpu")
    if device.type == "cpu":
        speed_up_bf16_matmuls()
    join_process_group(device, _JOIN_SECONDS)
    return World(device, Layout(shard=dist.get_world_size()))
