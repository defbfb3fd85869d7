"""CPU offload, and the compact optimizer state that shares its engine."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.extension import Extension, Finding, JobInfo, Notice, Policies, Refusal, extensions_of, option
from torchtitan_ext.kernels.twins import uses_twin

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config
    from torchtitan_ext.runtime.sharding import Placement

_FAST_ENGINE_FIELDS = ("weights", "resident_layers", "max_micro_batches", "overlap_update", "disk_path")


class CPUOffload(Extension):
    """Keep parameters, gradients and optimizer state in host memory."""

    enable: bool = option(
        "training.enable_cpu_offload", False, "Keep weights, gradients and optimizer state in host memory."
    )
    engine: Literal["fast", "stock"] = option(
        "offload.engine", "fast", "`stock` is plain FSDP2 with torch's AdamW: the oracle and the baseline."
    )
    weights: bool = option("offload.weights", True, "If false, only gradients and optimizer state leave the device.")
    resident_layers: int = option(
        "offload.resident_layers", 0, "How many blocks stay on the device, with their optimizer state.", ge=0
    )
    activations: bool = option(
        "offload.activations", False, "Keep each block's input on the host until backward, which recomputes the block."
    )
    max_micro_batches: int | None = option(
        "offload.max_micro_batches", None, "How many micro-batches share one gather of a block. If unset: all.", gt=0
    )
    overlap_update: bool = option(
        "offload.overlap_update", True, "Begin the next forward while the host still updates later blocks."
    )
    disk_path: str | None = option("offload.disk_path", None, "Keep the optimizer state in this folder, not in RAM.")
    pin_memory: bool = option("offload.pin_memory", True, "Page-lock what crosses the bus, so that copies overlap.")
    state: Literal["exact", "compact"] = option(
        "optimizer.state", "exact", "`compact` takes 8 bytes per parameter in all, and changes the maths slightly."
    )

    @property
    def offloads_fast(self) -> bool:
        return self.enable and self.engine == "fast"

    @property
    def uses_fast_engine(self) -> bool:
        return self.offloads_fast or self.state == "compact"

    def micro_batches_together(self, micro_batches: int, pipelined: bool) -> int:
        return (
            min(micro_batches, self.max_micro_batches or micro_batches) if self.offloads_fast and not pipelined else 1
        )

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
        from torchtitan_ext.offload.host_memory import HostMemory

        host_memory = HostMemory(job.device, self.pin_memory)
        policies.at_exit.append(host_memory.close)
        together = self.micro_batches_together(job.micro_batches, pipelined=job.layout.pipeline > 1)
        resident = self._resident(job)
        is_fast = self.uses_fast_engine or self._gains_without_offload(job)
        if self.enable or is_fast:
            policies.placement.claim(self, lambda layer: self._placement(layer in resident, is_fast, job))
        if is_fast:
            from torchtitan_ext.offload.engine import FastEngine, FastSettings

            settings = FastSettings(
                resident,
                compact=self.state == "compact",
                one_backward_per_step=together == job.micro_batches and job.layout.pipeline == 1,
                disk_path=Path(self.disk_path).expanduser() if self.disk_path and self.enable else None,
                overlap_update=self.overlap_update,
            )
            policies.engine.claim(self, partial(FastEngine, settings=settings, host_memory=host_memory))
        if self.activations or together > 1:
            from torchtitan_ext.offload.parking import Parking
            from torchtitan_ext.offload.sweep import Sweep

            policies.route.claim(self, partial(Sweep, parking=Parking(job.device, host_memory)))
            policies.micro_batches_together = together

    def _gains_without_offload(self, job: JobInfo) -> bool:
        """With its twin the fast engine is the faster one on the device too, unless the stock one is asked for.

        An outside extension may count on that one, which leaves fp32 weights and gradients on the model's parameters.
        """
        is_changed_from_outside = any(
            type(extension).contribute is not Extension.contribute
            and not type(extension).__module__.startswith(f"{__package__}.")
            for extension in extensions_of(job.config)
        )
        wants_stock = self.engine == "stock" or job.config.optimizer.implementation != "fused"
        return uses_twin("adam", job.device) and not (wants_stock or is_changed_from_outside)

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

        from torchtitan_ext.runtime.sharding import Placement

        if not is_fast:
            return Placement(CPUOffloadPolicy(pin_memory=self.pin_memory and job.device.type != "cpu"))
        # The fast engine pins its own buffers.
        policy = CPUOffloadPolicy(pin_memory=False) if self.weights and not is_resident else OffloadPolicy()
        if self.state == "compact":
            return Placement(policy, torch.bfloat16)
        # torch's AdamW needs whole fp32 weights. Ours keep them in halves, so a gather has nothing to cast.
        needs_torch = is_resident and not uses_twin("adam", job.device)
        return Placement(policy, torch.float32 if needs_torch else job.compute_dtype)
