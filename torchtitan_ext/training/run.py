"""Opening a run on one rank: the device, the data, the checkpoint folder and the model, cheapest check first."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchtitan_ext.checkpoint.checkpointer import Checkpointer, Progress, RunDescription
from torchtitan_ext.checkpoint.folder import hold_folder
from torchtitan_ext.config.config import Config
from torchtitan_ext.data.batch import Batch
from torchtitan_ext.data.chats.format import template_for, with_template
from torchtitan_ext.data.feed import Feed, HeldOut, open_feed, open_validation
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.distributed.internals import notice_of_untested_torch
from torchtitan_ext.distributed.layout import Layout
from torchtitan_ext.distributed.world import World, process_group
from torchtitan_ext.errors import UserError
from torchtitan_ext.export.faithful import check_parameters
from torchtitan_ext.extension import Objective, Policies, Slot, is_outside, outside_datasets
from torchtitan_ext.kernels.twins import using_twins
from torchtitan_ext.machine import host
from torchtitan_ext.machine.device import device_name, has_bf16_units, pci_bus_id, select_device
from torchtitan_ext.machine.gpus import refuse_unusable_gpus
from torchtitan_ext.machine.host import local_rank_count
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.hf.config import holds_a_model
from torchtitan_ext.models.source import model_files
from torchtitan_ext.models.spec import ModelSpec
from torchtitan_ext.models.weights.pretrained import load_buffers
from torchtitan_ext.nn.cpu_matmul import speed_up_bf16_matmuls
from torchtitan_ext.parallel.geometry import Geometry
from torchtitan_ext.training.build import Built, allocate
from torchtitan_ext.training.loading import load_run
from torchtitan_ext.training.pitfalls import warn_of_pretraining_defaults
from torchtitan_ext.training.rewrite import rewrite
from torchtitan_ext.training.selfcheck.choice import choose_twins
from torchtitan_ext.training.sources import Sources

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: Config
    world: World
    args: ModelArgs
    geometry: Geometry
    feed: Feed
    held_out: Iterable[Batch] | None
    total_steps: int
    checkpointer: Checkpointer
    built: Built
    start: Progress
    tokenizer: Tokenizer | None = None


@contextmanager
def open_run(config: Config, check: Callable[[ModelSpec], None] | None = None) -> Iterator[Run]:
    """`check` may refuse the model, before its weights are fetched or allocated."""
    with ExitStack() as stack:
        world = stack.enter_context(_join_ranks(config))
        dump_folder = Path(config.job.dump_folder).expanduser()
        if holds_a_model(dump_folder):
            raise UserError(f"{dump_folder} holds a model, whose config.json a run would replace. Set job.dump_folder.")
        if world.rank == 0:
            stack.enter_context(hold_folder(dump_folder))

        sources = Sources.open(config)
        tokenizer, args = sources.tokenizer, sources.args
        geometry = Geometry.of(config, args, world.layout.ranks)
        feed, held_out = _open_data(sources.config, tokenizer, geometry, world)
        stack.enter_context(closing(feed))
        epochs = config.training.epochs
        total_steps = config.training.steps if epochs is None else feed.steps_for_epochs(epochs)
        warn_of_pretraining_defaults(config, total_steps)

        if feed.has_chats and config.data.apply_chat_template:  # what is saved must speak as the model was taught to
            tokenizer = tokenizer.with_template_variables(config.data.chat_template_kwargs)
            tokenizer = with_template(tokenizer, template_for(tokenizer, config.data))

        logger.info(
            f"Model: {plain_spec(args).numel:,} parameters; {world.layout} on {device_name(world.device) or 'the CPU'}"
        )
        logger.info(f"Data: {feed.description}")

        sources = sources.with_stored_formats()  # this may download the base, so the data has been checked first
        args = sources.args
        stack.enter_context(using_twins(choose_twins(config, args, world), world.device))
        rewritten = stack.enter_context(rewrite(config, args, geometry, world, sources.earlier_decisions))
        if check is not None:
            check(rewritten.spec)
        if config.checkpoint.enable and config.checkpoint.last_save_in_hf:
            _check_exportable(rewritten.spec)

        _log_execution(rewritten.policies)
        weights = sources.starting_weights(rewritten.spec)
        description = RunDescription(
            architecture=args,
            config=config.flat(),
            data_identity=feed.identity(),
            base_weights=weights.origin if weights else None,
            save_tokenizer=tokenizer.save_pretrained,
            data_source=sources.data_source,
            was_mended_after=feed.was_mended_after,
            spec=rewritten.spec,
            decisions=rewritten.policies.decisions,
            held_out=_held_out_fingerprint(config, held_out, rewritten.policies.objective.value),
        )
        checkpointer = stack.enter_context(Checkpointer(config.checkpoint, dump_folder, description))
        if world.rank == 0:
            _record_config(config, dump_folder)
        built = stack.enter_context(allocate(rewritten, geometry, world))
        if config.model.print_after_conversion:
            logger.info(built.model)
        checkpointer.check_space(built.engine)
        if built.model.stored_buffers():  # no checkpoint has them, since they are never trained
            load_buffers(built.model, model_files(sources.config.model, config.checkpoint))
        weights, check_units = checkpointer.initial_weights() or weights, partial(_check_units, built, config, world)
        start = load_run(built, checkpointer, weights, feed, held_out, tokenizer, check_units)
        del weights
        host.return_large_blocks_when_freed()  # not before: loading is quicker when it reuses them

        batch = f"{geometry.global_batch_size} x {config.training.seq_len} tokens"
        logger.info(f"Steps: {total_steps:,} of {batch}, in {geometry.micro_batches} micro-batch(es) on each rank")
        yield Run(config, world, args, geometry, feed, held_out, total_steps, checkpointer, built, start, tokenizer)


def _check_units(built: Built, config: Config, world: World) -> None:
    started = time.perf_counter()
    if packing := built.check(world, getattr(torch, config.training.mixed_precision_param)):
        logger.info(f"Checked against the model's own forward in {time.perf_counter() - started:.1f} s")
        if config.data.packs_examples:
            logger.info(f"Packing: {packing}")


def _log_execution(policies: Policies) -> None:
    plan = policies.assembly.plan
    slots: dict[str, Slot[Any]] = {"engine": policies.engine, "placement": policies.placement, "route": policies.route}
    claimed = [
        f"the {name} is {type(slot.owner).__name__}'s"
        for name, slot in slots.items()
        if slot.owner and is_outside(slot.owner)
    ]
    logger.info(f"Execution: {', '.join(claimed) or plan}")
    if plan.update_reason:
        logger.info(f"Update: {plan.update}, {plan.update_reason}")


def _held_out_fingerprint(config: Config, held_out: HeldOut | None, objective: Objective | None) -> str | None:
    if held_out is None or not config.checkpoint.enable:
        return None
    return held_out.fingerprint() + (json.dumps(dict(objective.loss_settings), sort_keys=True) if objective else "")


@contextmanager
def _join_ranks(config: Config) -> Iterator[World]:
    local_ranks = local_rank_count()
    device = select_device(config.job.device, int(os.environ.get("LOCAL_RANK", 0)))
    refuse_unusable_gpus(config.job.device, torch_sees_none=device.type == "cpu")
    _warn_of_the_machine(config, device)
    if bus_id := pci_bus_id(device):
        neighbours = (pci_bus_id(torch.device(device.type, index)) for index in range(local_ranks))
        host.bind_to_numa_node(bus_id, list(filter(None, neighbours)))
    torch.set_num_threads(host.threads_per_rank(local_ranks))
    if device.type == "cpu":
        speed_up_bf16_matmuls()
    if config.job.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=config.job.deterministic_warn_only)
    with process_group(device, config.comm.init_timeout_seconds):
        world = World(device, Layout.for_ranks(config.parallelism, torch.distributed.get_world_size()))
        world.set_timeout(config.comm.init_timeout_seconds)  # the mesh's groups begin with torch's default
        yield world


def _warn_of_the_machine(config: Config, device: torch.device) -> None:
    if notice := notice_of_untested_torch():
        logger.warning(notice)
    if config.training.mixed_precision_param == "bfloat16" and not has_bf16_units(device):
        logger.warning(
            f"The {device_name(device)} is older than SM 8.0, and has no units for bf16. bf16 still saves memory, but "
            "its matmuls are slow, and attention is computed in fp32. If there is room, "
            "--training.mixed_precision_param float32 is as fast or faster."
        )


def _open_data(config: Config, tokenizer: Tokenizer, geometry: Geometry, world: World) -> tuple[Feed, HeldOut | None]:
    training, validation = config.training, config.validation
    rank, ranks, seed, datasets = world.data_rank, world.layout.data_ranks, config.job.seed, outside_datasets(config)
    feed = open_feed(
        config.data,
        tokenizer,
        seq_len=training.seq_len,
        global_batch_size=geometry.global_batch_size,
        rank=rank,
        ranks=ranks,
        seed=seed,
        datasets=datasets,
        validation=validation,
    )
    if not validation.enable:
        return feed, None
    return feed, open_validation(
        validation,
        config.data,
        tokenizer,
        seq_len=validation.seq_len or training.seq_len,
        local_batch_size=validation.local_batch_size or training.local_batch_size,
        rank=rank,
        ranks=ranks,
        seed=seed,
        datasets=datasets,
    )


def _check_exportable(spec: ModelSpec) -> None:
    try:
        check_parameters(spec)
    except UserError as error:
        raise UserError(f"checkpoint.last_save_in_hf: {error} Use --checkpoint.last_save_in_hf false.") from None


def _record_config(config: Config, dump_folder: Path) -> None:
    if config.job.description:
        logger.info(f"Job: {config.job.description}")
    text = json.dumps(config.flat(), indent=2)
    if config.job.print_config:
        logger.info(text)
    for name in {"config.json", config.job.save_config_file or "config.json"}:
        try:
            (dump_folder / name).parent.mkdir(parents=True, exist_ok=True)
            (dump_folder / name).write_text(text + "\n")
        except OSError as error:
            raise UserError(
                f"Cannot write {dump_folder / name}: {error.strerror}. Choose another folder with --job.dump_folder."
            ) from None
