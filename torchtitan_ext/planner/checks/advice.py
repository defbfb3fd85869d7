"""What to tell a user whose run is out of memory."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from torchtitan_ext.config.config import Config
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import described_spec
from torchtitan_ext.machine import host
from torchtitan_ext.machine.sizes import format_size
from torchtitan_ext.planner.checks.commands import fit_command
from torchtitan_ext.planner.checks.forecast import BackgroundPlan
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.planner.memory.timeline import peak

_PATIENCE_SECONDS = 60


@contextmanager
def explaining_out_of_memory(config: Config, phase: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        cause: BaseException | None = error
        while cause is not None and not (isinstance(cause, torch.OutOfMemoryError) or _is_host_full(cause)):
            cause = cause.__cause__  # a pipeline stage wraps it
        if cause is None:
            raise
        when = _which_pass(error) if phase == "forward and backward" else phase
        if _is_host_full(cause):
            limit = format_size(host.memory_limit_bytes())
            lines = [f"The host ran out of memory during {when}. It allows this job {limit}."]
            remedies = list(_host_remedies(config))
        else:
            lines = [f"The device ran out of memory during {when}.", *_figures(config)]
            remedies = list(_device_remedies(config, when))
        lines += ["Try, in this order:", *(f"  {n}. {remedy}" for n, remedy in enumerate(remedies, 1))] * bool(remedies)
        command = fit_command(config, ["--gpus", str(host.local_rank_count())])
        lines.append(f"This finds the fastest settings that fit:\n  {command}")
        raise UserError("\n".join(lines)) from cause


def _is_host_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def _which_pass(error: BaseException) -> str:
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    if "_run_chunk" in functions:  # it runs a backward of its own
        return "the loss"
    return "backward" if functions & {"backward", "backward_one_chunk"} else "forward"


def _figures(config: Config) -> Iterator[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return
    with BackgroundPlan(config, torch.device(accelerator.type, torch.accelerator.current_device_index())) as background:
        plan = background.wait(_PATIENCE_SECONDS)
    if plan is None:
        return
    moment, usage = peak(plan.device.moments)
    largest = sorted((kind for kind in usage if usage[kind] > plan.device.peak_bytes / 100), key=lambda k: -usage[k])
    yield (
        f"It has {format_size(plan.device.capacity_bytes)}. The predicted peak is {format_size(plan.device.peak_bytes)}"
        f" during {moment}: {', '.join(f'{kind} {format_size(usage[kind])}' for kind in largest)}."
    )
    if plan.device.spare_bytes >= 0:
        yield "That should fit, so see whether another process is using the GPU (nvidia-smi)."


def _device_remedies(config: Config, when: str) -> Iterator[str]:
    """The remedies that cost the least time come first, and those that change the maths last."""
    training, strategy, flags = config.training, config.strategy, config.flags_for
    if when == "validation" and (config.validation.local_batch_size or training.local_batch_size) > 1:
        yield "--validation.local_batch_size 1"
    if strategy.offloads and strategy.resident_layers:
        yield f"{flags(resident_layers=strategy.resident_layers // 2)}, or fewer"
    if when == "the loss" and (chunk := min(training.loss_chunk_tokens, training.seq_len) // 4):
        yield f"--training.loss_chunk_tokens {chunk}"
    holds_activations = when in ("forward", "backward", "the loss")
    if holds_activations and strategy.kept_layers:
        yield f"{flags(kept_layers=strategy.kept_layers // 2)}, or fewer"
    if holds_activations and strategy.recompute != "full" and not strategy.offloads_activations:
        yield flags(recompute="full")
    is_pipelined = config.parallelism.pipeline_degree > 1
    if holds_activations and training.local_batch_size > 1 and not is_pipelined:
        smaller = "--training.local_batch_size 1"
        if training.global_batch_size == -1 or training.gradient_accumulation_steps:
            count = training.local_batch_size * (training.gradient_accumulation_steps or 1)
            smaller += f" --training.gradient_accumulation_steps {count}"
        yield f"{smaller}, which keeps the global batch"
    if not strategy.offloads:
        yield flags(offloads=True)
    elif not strategy.offloads_weights:
        yield f"{flags(offloads_weights=True)} true"
    if holds_activations and not strategy.offloads_activations and not is_pipelined:
        yield flags(offloads_activations=True)
    if holds_activations and strategy.tile_tokens is None:
        yield flags(tile_tokens=max(1, training.seq_len // 4))
    elif holds_activations and strategy.tile_kv_heads is None and not strategy.compiles:
        yield flags(tile_kv_heads=1)
    yield from _adapters(config)


def _host_remedies(config: Config) -> Iterator[str]:
    strategy, flags = config.strategy, config.flags_for
    if config.checkpoint.enable and config.checkpoint.async_mode != "disabled":
        yield "--checkpoint.async_mode disabled"
    if strategy.offloads and strategy.engine == "stock":
        yield flags(engine="fast")
    if strategy.offloads_fast and strategy.update == "during_backward":
        yield flags(update="after_backward")
    if strategy.keeps_attention or (strategy.offloads_fast and strategy.recomputes_per_op):
        yield flags(recompute="full", keeps_attention=False)
    if strategy.offloads:
        yield f"{flags(resident_layers=strategy.resident_layers + 1)} or more, if the GPU has room"
    if strategy.offloads_activations:
        yield flags(offloads_activations=False)
    if not strategy.state_folder and not strategy.trains_adapters:
        yield flags(state_folder="FOLDER") if strategy.offloads else flags(offloads=True, state_folder="FOLDER")
    if strategy.offloads and strategy.trains_adapters and strategy.frozen_place == "host":
        yield flags(frozen_place="disk", state_folder=strategy.state_folder or "FOLDER")
    if strategy.state_format == "exact" and not strategy.trains_adapters:
        yield f"{flags(state_format='compact')}, which changes the maths slightly"
    yield from _adapters(config)


def _adapters(config: Config) -> Iterator[str]:
    if not config.strategy.trains_adapters:
        yield f"{config.flags_for(trains_adapters=True)}, which trains only adapters"
    elif config.strategy.frozen_format == "none" and not (
        config.strategy.low_precision_matmuls or _has_4_bit_base(config)
    ):
        yield f"{config.flags_for(frozen_format='nf4')}, which changes the maths"


def _has_4_bit_base(config: Config) -> bool:
    """Whether most of the frozen blocks are kept in the 4 bits that their files have, so that NF4 would gain little."""
    with suppress(UserError, OSError, MemoryError):  # the advice is needed all the same
        weights = [each for block in described_spec(config, model_to_plan(config)).blocks for each in block]
        small_bytes = sum(each.stored_bytes for each in weights if each.storage in ("nf4", "mxfp4"))
        return small_bytes > sum(each.stored_bytes for each in weights if not each.is_trained) / 2
    return False
