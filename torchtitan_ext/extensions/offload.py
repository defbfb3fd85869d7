"""CPU offload, and the compact optimizer state that shares its engine."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.options import strategy_of
from torchtitan_ext.config.strategy import Lever
from torchtitan_ext.extension import (
    Extension,
    Finding,
    JobInfo,
    Notice,
    Policies,
    Refusal,
    option,
    outside_contributors,
)
from torchtitan_ext.kernels.twins import uses_twin

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config
    from torchtitan_ext.parallel.fsdp import Placement

_FAST_ENGINE_FIELDS = ("weights", "resident_layers", "max_micro_batches", "overlap_update", "disk_path")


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
            )
            policies.engine.claim(self, partial(FastEngine, settings=settings, host_memory=host_memory))
        if self.activations or together > 1:
            from torchtitan_ext.engine.fast.activation_offload import ActivationOffload
            from torchtitan_ext.engine.fast.layer_major import LayerMajor

            policies.route.claim(self, partial(LayerMajor, offload=ActivationOffload(job.device, host_memory)))
            policies.micro_batches_together = together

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
