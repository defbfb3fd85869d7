"""CPU offload, and the compact optimizer state that shares its engine."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.options import strategy_of
from torchtitan_ext.config.strategy import Lever
from torchtitan_ext.engine.fast.update_mode import gains_from_early_update, obstacle_to_early_update, refuse_obstacle
from torchtitan_ext.extension import (
    Extension,
    Finding,
    JobInfo,
    Notice,
    Policies,
    Refusal,
    import_path,
    option,
    outside_contributors,
)
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.models.families import plain_spec

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config
    from torchtitan_ext.parallel.fsdp import Placement

_FAST_ENGINE_FIELDS = ("weights", "resident_layers", "max_micro_batches", "overlap_update", "disk_path", "frozen")
_UPDATE = "offload.update"

logger = logging.getLogger(__name__)


class CPUOffload(Extension):
    """Keep parameters, gradients and optimizer state in host memory."""

    enable: bool = option(
        "training.enable_cpu_offload",
        False,
        "Keep weights, gradients and optimizer state in host memory.",
        lever=Lever("offloads", ("the training state moves to host memory", "the training state fits the GPUs")),
    )
    engine: Literal["fast", "stock"] = option(
        "offload.engine",
        "fast",
        "`stock` is plain FSDP2 with torch's AdamW: the oracle and the baseline.",
        lever=Lever("engine", "the fast engine needs less host memory and moves fewer bytes"),
    )
    weights: bool = option(
        "offload.weights",
        True,
        "If false, only gradients and optimizer state leave the device.",
        lever=Lever(
            "offloads_weights",
            ("the weights leave the GPU too", "the weights fit the GPU, so they cross the bus only once"),
        ),
    )
    resident_layers: int = option(
        "offload.resident_layers",
        0,
        "How many blocks stay on the device, with their optimizer state.",
        ge=0,
        lever=Lever("resident_layers", "the GPU has room for this many blocks, which spares the bus and the host"),
    )
    activations: bool = option(
        "offload.activations",
        False,
        "Keep each block's input on the host until backward, which recomputes the block.",
        lever=Lever("offloads_activations", ("each block's input waits on the host", "the blocks' inputs fit the GPU")),
    )
    max_micro_batches: int | None = option(
        "offload.max_micro_batches",
        None,
        "How many micro-batches share one gather of a block. If unset: all.",
        gt=0,
        lever=Lever("max_micro_batches", "this many micro-batches share one gather of a block, and wait on the host"),
    )
    overlap_update: bool = option(
        "offload.overlap_update",
        True,
        "Begin the next forward while the host still updates later blocks.",
        lever=Lever("overlaps_update"),
    )
    update: Literal["auto", "after_backward", "during_backward"] = option(
        _UPDATE,
        "auto",
        "When the host updates. `auto` takes `during_backward` where that applies and there are the cores for it.",
        lever=Lever(
            "update",
            {
                "during_backward": "the host updates while backward runs",
                "after_backward": "the host updates after backward, in less memory and with less arithmetic",
            },
        ),
    )
    frozen: Literal["host", "disk"] = option(
        "offload.frozen",
        "host",
        "Where the blocks' frozen base waits. `disk` keeps it in `offload.disk_path`, from one run to the next.",
        lever=Lever(
            "frozen_place",
            {
                "disk": "the frozen blocks are read from the disk as they are needed",
                "host": "the frozen blocks fit RAM",
            },
        ),
    )
    disk_path: str | None = option(
        "offload.disk_path", None, "Keep the optimizer state in this folder, not in RAM.", lever=Lever("state_folder")
    )
    pin_memory: bool = option(
        "offload.pin_memory",
        True,
        "Page-lock what crosses the bus, so that copies overlap.",
        lever=Lever("pins_memory"),
    )
    state: Literal["exact", "compact"] = option(
        "optimizer.state",
        "exact",
        "`compact` takes 8 bytes per parameter in all, and changes the maths slightly.",
        lever=Lever("state_format", "8 bytes per parameter; allowed, and it changes the maths"),
    )

    @property
    def offloads_fast(self) -> bool:
        return strategy_of(self).offloads_fast

    @property
    def uses_fast_engine(self) -> bool:
        return self.offloads_fast or self.state == "compact"

    def micro_batches_together(self, micro_batches: int, pipelined: bool) -> int:
        return strategy_of(self).micro_batches_together(micro_batches, pipelined)

    def review(self, config: Config) -> Iterator[Finding]:
        fields = type(self).model_fields
        for name in _FAST_ENGINE_FIELDS:
            if getattr(self, name) != fields[name].default and not self.offloads_fast:
                if self.enable:
                    yield Refusal(f"offload.{name}", "needs the fast engine. Use --offload.engine fast")
                else:
                    yield Notice(f"offload.{name}", "has no effect without --training.enable_cpu_offload")
        if self.engine == "stock" and self.state == "compact":
            yield Refusal("optimizer.state", '"compact" needs the fast engine. Use --offload.engine fast')
        if config.parallelism.pipeline_degree > 1:
            if self.activations:
                yield Refusal(
                    "offload.activations",
                    "does not work with pipeline parallel. Use --offload.activations false, or "
                    "--parallelism.pipeline_parallel_degree 1",
                )
            if self.max_micro_batches not in (None, 1) and self.offloads_fast:
                yield Notice("offload.max_micro_batches", "has no effect: a pipeline runs micro-batches one by one")
        if self.uses_fast_engine and config.optimizer.implementation != "fused":
            yield Notice("optimizer.implementation", "has no effect: the fast engine has its own one-pass update")
        yield from self._review_update(config)
        if self.frozen == "disk" and self.offloads_fast:
            yield from self._review_frozen_on_disk(config)

    def _review_update(self, config: Config) -> Iterator[Finding]:
        if self.update != "during_backward":
            return
        if not self.enable:
            yield Notice(_UPDATE, "has no effect without --training.enable_cpu_offload")
        elif self.engine == "stock":
            yield Refusal(_UPDATE, '"during_backward" needs the fast engine. Use --offload.engine fast')
        elif obstacle := obstacle_to_early_update(config):
            yield Refusal(_UPDATE, f'"during_backward" does not work with {obstacle}, or --{_UPDATE} auto')

    def _review_frozen_on_disk(self, config: Config) -> Iterator[Finding]:
        if not self.disk_path:
            yield Refusal("offload.frozen", '"disk" needs a folder. Use --offload.disk_path FOLDER')
        if not config.strategy.trains_adapters:
            flag = config.flags_for(trains_adapters=True)
            yield Refusal("offload.frozen", f'"disk" is for the base of adapters. Use {flag}, or --offload.frozen host')
        if not self.weights:
            yield Refusal("offload.frozen", '"disk" needs the weights offloaded. Use --offload.weights true')

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        from torchtitan_ext.engine.fast.host_memory import HostMemory

        host_memory = HostMemory(job.device, self.pin_memory)
        policies.at_exit.append(host_memory.close)
        together = self.micro_batches_together(job.micro_batches, pipelined=job.layout.pipeline > 1)
        resident = self._resident(job)
        is_fast = self.uses_fast_engine or self._gains_without_offload(job)
        if self.enable or is_fast:
            policies.placement.claim(self, lambda layer: self._placement(layer in resident, is_fast, job))
        if is_fast:
            from torchtitan_ext.engine.fast.engine import FastEngine, FastSettings

            settings = FastSettings(
                resident,
                compact=self.state == "compact",
                one_backward_per_step=together == job.micro_batches and job.layout.pipeline == 1,
                disk_path=Path(self.disk_path).expanduser() if self.disk_path and self.enable else None,
                overlap_update=self.overlap_update,
                disk_setting="offload.disk_path",
                updates_during_backward=self.offloads_fast and self._decide_update(policies, job),
                is_streamed=_is_of_the_base(job) if self.offloads_fast and self.frozen == "disk" else None,
                base_settings={
                    import_path(each): each.model_dump(mode="json") for each in outside_contributors(job.config)
                },
            )
            policies.engine.claim(self, partial(FastEngine, settings=settings, host_memory=host_memory))
        if self.activations or together > 1:
            from torchtitan_ext.engine.fast.activation_offload import ActivationOffload
            from torchtitan_ext.engine.fast.layer_major import LayerMajor

            keeps = job.config.strategy.keeps(job.model.n_layers, together)
            if job.config.strategy.compiles:  # a compiled block then recomputes by itself
                keeps = ["input" if keep == "input" else "everything" for keep in keeps]
            offload = ActivationOffload(job.device, host_memory)
            policies.route.claim(self, partial(LayerMajor, offload=offload, keeps=keeps))
            policies.micro_batches_together = together

    def _decide_update(self, policies: Policies, job: JobInfo) -> bool:
        """Whether it is during backward. A resumed run keeps what `auto` came to, on any machine."""
        obstacle = obstacle_to_early_update(job.config, job.micro_batches)
        refuse_obstacle(job.config, job.micro_batches)
        if self.update != "auto":
            is_early, why = self.update == "during_backward", "as set"
        elif obstacle:
            is_early, why = False, f"since during_backward does not work with {obstacle.partition('. Use')[0]}"
        elif job.earlier_decisions is not None:
            is_early, why = job.earlier_decisions.get(_UPDATE) == "during_backward", "as the run began"
        else:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            is_early = job.device.type != "cpu" and gains_from_early_update(job.config, job.host_threads, local_ranks)
            is_early &= not outside_contributors(job.config)  # whose hooks would have each step settled
            why = f"chosen for this job and {job.host_threads} thread(s) a rank"
        policies.decisions[_UPDATE] = "during_backward" if is_early else "after_backward"
        logger.info(f"Update: {policies.decisions[_UPDATE]}, {why}")
        return is_early

    def _gains_without_offload(self, job: JobInfo) -> bool:
        """With its twin the fast engine is the faster one on the device too, unless the stock one is asked for.

        An outside extension may count on that one, which leaves fp32 weights and gradients on the model's parameters.
        """
        wants_stock = self.engine == "stock" or job.config.optimizer.implementation != "fused"
        return uses_twin("adam", job.device) and not (wants_stock or outside_contributors(job.config))

    def _resident(self, job: JobInfo) -> frozenset[int | None]:
        """The first blocks: the device computes them while the host is still updating the others."""
        n_layers = job.model.n_layers
        if not self.enable:
            return frozenset([None, *range(n_layers)])
        if self.resident_layers > n_layers:
            job.notice("offload.resident_layers", f"is more than the model has, so all {n_layers} blocks stay")
        return frozenset(range(self.resident_layers))

    def _placement(self, is_resident: bool, is_fast: bool, job: JobInfo) -> Placement:
        import torch
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

        from torchtitan_ext.parallel.fsdp import Placement

        if not is_fast:
            return Placement(CPUOffloadPolicy(pin_memory=self.pin_memory and job.device.type != "cpu"))
        # The fast engine pins its own buffers.
        policy = CPUOffloadPolicy(pin_memory=False) if self.weights and not is_resident else OffloadPolicy()
        if self.state == "compact":
            return Placement(policy, torch.bfloat16)
        # torch's AdamW needs whole fp32 weights. Ours keep them in halves, so a gather has nothing to cast.
        needs_torch = is_resident and not uses_twin("adam", job.device)
        return Placement(policy, torch.float32 if needs_torch else job.compute_dtype)


def _is_of_the_base(job: JobInfo) -> Callable[[str], bool]:
    from torchtitan_ext.nn.lora import NF4Linear

    return lambda name: name in plain_spec(job.model).parameters or name.endswith(NF4Linear.STORED_LEAVES)
