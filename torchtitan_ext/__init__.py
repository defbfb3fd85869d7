"""Train and fine-tune language models on GPUs that are too small for them. docs/python.md describes these names."""

from pkgutil import resolve_name as _resolve_name
from typing import TYPE_CHECKING, Any

from torchtitan_ext.compat import importer as _importer
from torchtitan_ext.errors import UserError

if TYPE_CHECKING:
    from torchtitan_ext.any_model.offload import offload_model
    from torchtitan_ext.any_model.optimizer import OffloadedAdamW
    from torchtitan_ext.export import export_run as export
    from torchtitan_ext.launch.api import TrainResult, plan, train
    from torchtitan_ext.planner.plan import Plan
    from torchtitan_ext.training.callbacks import Callback
    from torchtitan_ext.training.trainer import Trainer

__all__ = [
    "Callback",
    "OffloadedAdamW",
    "Plan",
    "TrainResult",
    "Trainer",
    "UserError",
    "export",
    "offload_model",
    "plan",
    "train",
]

# Each is imported at its first use, since most need torch.
_HOMES = {
    "Callback": "training.callbacks:Callback",
    "OffloadedAdamW": "any_model.optimizer:OffloadedAdamW",
    "Plan": "planner.plan:Plan",
    "TrainResult": "launch.api:TrainResult",
    "Trainer": "training.trainer:Trainer",
    "export": "export:",
    "offload_model": "any_model.offload:offload_model",
    "plan": "launch.api:plan",
    "train": "launch.api:train",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _resolve_name(f"{__name__}.{_HOMES[name]}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_importer.install()
