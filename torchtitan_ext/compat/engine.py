"""The fast engine's settings in the form that they had before there was a plan of execution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_ext.engine.execution import ExecutionPlan
from torchtitan_ext.engine.fast.gradients import GradientReducer
from torchtitan_ext.engine.storage import UnitStorage
from torchtitan_ext.parallel.fsdp import ShardedUnit


@dataclass(frozen=True)
class FastSettings:
    resident: frozenset[int | None]  # the layers whose state stays on the device; None is embedding and output
    compact: bool
    one_backward_per_step: bool  # as a rule; otherwise the host keeps gradients in fp32
    disk_path: Path | None
    overlap_update: bool
    disk_setting: str = "the folder"  # what messages call `disk_path`
    updates_during_backward: bool = False
    is_streamed: Callable[[str], bool] | None = None  # which frozen parameters of an offloaded block are on the disk
    base_settings: Mapping[str, Any] = field(default_factory=dict)  # that bear on their values, beside their source
    threads: int | None = None  # for the update, if not torch's number
    ranks_may_differ: bool = False  # in which parameters get a gradient, as under a mixture of experts

    make_reducer = GradientReducer

    @property
    def plan(self) -> ExecutionPlan:
        """Only what holds for the whole model. `storage` has the rest."""
        return ExecutionPlan(
            engine="fast",
            resident_layers=0,
            resident=UnitStorage(is_resident=True),
            offloaded=UnitStorage(is_resident=False),
            keeps=(),
            micro_batches_per_gather=1,
            backward_passes=1,
            is_layer_major=False,
            overlaps_update=self.overlap_update,
            state_folder=None if self.disk_path is None else str(self.disk_path),
            update="during_backward" if self.updates_during_backward else "after_backward",
        )

    def storage(self, unit: ShardedUnit) -> UnitStorage:
        is_resident, has_disk = unit.layer in self.resident, self.disk_path is not None
        return UnitStorage(
            is_resident,
            unit.placement.on_host,
            str(unit.placement.dtype).removeprefix("torch."),
            self.compact,
            self.one_backward_per_step,
            state_on_disk=has_disk and not is_resident,
            frozen_on_disk=has_disk and unit.layer is not None and unit.placement.on_host,
        )
