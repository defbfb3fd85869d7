"""torch.compile, and the asynchronous tensor parallel that is built on it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.strategy import Lever
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, Finding, JobInfo, Notice, Policies, option
from torchtitan_ext.kernels.twins import uses_twin

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config
    from torchtitan_ext.models.decoder import Decoder

ASYNC_TP = "parallelism.enable_async_tensor_parallel"


class Compile(Extension):
    """Compile each block, and the loss."""

    enable: bool = option("compile.enable", False, "Use torch.compile.", lever=Lever("compiles"))
    components: list[Literal["model", "loss"]] = option("compile.components", ["model", "loss"], "What to compile.")
    backend: str = option("compile.backend", "inductor", "torch.compile's backend.")
    async_tensor_parallel: bool = option(ASYNC_TP, False, "Overlap tensor parallel's collectives with its matmuls.")

    @property
    def _uses_inductor_on_blocks(self) -> bool:
        return self.enable and "model" in self.components and self.backend == "inductor"

    def review(self, config: Config) -> Iterator[Finding]:
        if self.async_tensor_parallel and config.parallelism.tensor_degree == 1:
            yield Notice(ASYNC_TP, "has no effect without tensor parallel")
        elif self.async_tensor_parallel and not self._uses_inductor_on_blocks:
            yield Notice(ASYNC_TP, "has no effect unless the model is compiled with inductor: --compile.enable")

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        if not self.enable:
            return
        import torch

        from torchtitan_ext.distributed.internals import overlap_tensor_parallel_collectives
        from torchtitan_ext.machine.device import has_symmetric_memory
        from torchtitan_ext.machine.resources import resources

        if self.backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise UserError(f"compile.backend {self.backend!r} is not known. Use one of {', '.join(known)}.")
        backend = self.backend
        if backend == "inductor" and (obstacle := obstacle_to_inductor(job.device.type)):
            backend = "aot_eager"
            job.notice("compile.backend", f"{obstacle}, so {backend} is used")
        if "model" in self.components:
            policies.transforms["compile"].append(partial(self._compile_blocks, backend=backend))
        if "loss" in self.components and not uses_twin("loss", job.device):  # which leaves nothing to fuse
            policies.cross_entropy_wrappers.append(partial(resources().compiled, backend=backend))
        if self.async_tensor_parallel and job.layout.tensor > 1 and self._uses_inductor_on_blocks:
            if has_symmetric_memory(job.device):
                overlap_tensor_parallel_collectives(job.mesh.get_group("tensor"))
            else:
                job.notice(ASYNC_TP, "needs CUDA GPUs with peer-to-peer access, so plain tensor parallel is used")

    def _compile_blocks(self, model: Decoder, backend: str) -> None:
        from torchtitan_ext.machine.resources import resources

        # It warns of in-place operators under per-op checkpointing, whether or not there are any.
        logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in str(record.msg))
        for block in model.blocks:  # they are alike, so one graph serves them all
            resources().compiled(block, backend)


def obstacle_to_inductor(device_type: str) -> str | None:
    import torch

    if device_type not in ("cpu", "cuda", "xpu"):
        return f"inductor has no code for {device_type} devices"
    if device_type == "cpu" and " " in torch.__file__ and torch.__version__ < "2.14":
        return "before torch 2.14, inductor cannot build for the CPU from an install whose path has a space"
    return None
