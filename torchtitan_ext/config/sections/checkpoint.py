"""Options for saving and resuming."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.options import Finding, Notice, Options, Refusal, option

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config


class CheckpointOptions(Options):
    """Checkpoints."""

    enable: bool = option("checkpoint.enable", False, "Save checkpoints, and resume from the newest.")
    folder: str = option("checkpoint.folder", "checkpoint", "Where they go: inside the dump folder, unless absolute.")
    interval: int = option("checkpoint.interval", 500, "Steps or seconds between saves.", gt=0)
    interval_type: Literal["steps", "seconds"] = option("checkpoint.interval_type", "steps", "Unit of the interval.")
    enable_first_step_checkpoint: bool = option(
        "checkpoint.enable_first_step_checkpoint", False, "Also save after step 1, to see early that saving works."
    )
    keep_latest_k: int = option(
        "checkpoint.keep_latest_k", 0, "How many resumable checkpoints to keep; 0 keeps them all.", ge=0
    )
    keep_best: bool = option(
        "checkpoint.keep_best", False, "Also save the step with the lowest held-out loss, and keep it from pruning."
    )
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = option(
        "checkpoint.async_mode", "disabled", "Write a copy of the state while training goes on, if host memory allows."
    )
    last_save_model_only: bool = option(
        "checkpoint.last_save_model_only", False, "The last save holds only weights, so it cannot be resumed."
    )
    last_save_in_hf: bool = option(
        "checkpoint.last_save_in_hf", False, "Also export the last save in Hugging Face's format."
    )
    export_dtype: Literal["float32", "bfloat16", "float16"] = option(
        "checkpoint.export_dtype", "float32", "The dtype of a last save that is weights-only or for Hugging Face."
    )
    create_seed_checkpoint: bool = option(
        "checkpoint.create_seed_checkpoint", False, "Save the starting weights as `step-0`, and exit."
    )

    load_step: int = option("checkpoint.load_step", -1, "The step to resume from; -1 for the newest.", ge=-1)
    load_only: bool = option("checkpoint.load_only", False, "Resume, but never save.")
    exclude_from_loading: list[Literal["optimizer", "dataloader", "lr_scheduler", "train_state"]] = option(
        "checkpoint.exclude_from_loading", [], "Parts of the state that start afresh instead of being resumed."
    )
    initial_load_path: str | None = option("checkpoint.initial_load_path", None, "Where a new run's weights come from.")
    initial_load_in_hf: bool = option("checkpoint.initial_load_in_hf", False, "Those are Hugging Face safetensors.")
    initial_load_model_only: bool = option(
        "checkpoint.initial_load_model_only", True, "Take only the weights from there, not the optimizer and the step."
    )

    def review(self, config: Config) -> Iterator[Finding]:
        if not self.initial_load_model_only:
            key = "checkpoint.initial_load_model_only"
            if self.initial_load_in_hf:
                yield Refusal(key, "must be true with checkpoint.initial_load_in_hf: those files hold only weights")
            elif not self.initial_load_path:
                yield Notice(key, "has no effect without checkpoint.initial_load_path")
        yield from self._review_enabled() if self.enable else self._review_disabled()

    def _review_disabled(self) -> Iterator[Finding]:
        # Keys that only tune saving pass unremarked: torchtitan's own files set them beside `enable = false`.
        asked = {
            "create_seed_checkpoint": self.create_seed_checkpoint,
            "load_step": self.load_step != -1,
            "load_only": self.load_only,
            "keep_best": self.keep_best,
        }
        for name in filter(asked.get, asked):
            yield Refusal(f"checkpoint.{name}", "needs checkpoints to be on. Add --checkpoint.enable")
        if self.last_save_in_hf:
            yield Notice("checkpoint.last_save_in_hf", "has no effect, because checkpoint.enable is false")

    def _review_enabled(self) -> Iterator[Finding]:
        if self.load_only and self.create_seed_checkpoint:
            yield Refusal(
                "checkpoint.create_seed_checkpoint", "cannot save with checkpoint.load_only. Drop one of them"
            )
        if self.load_only and self.keep_best:
            yield Notice("checkpoint.keep_best", "has no effect, because checkpoint.load_only saves nothing")
        if self.load_only and self.last_save_in_hf:
            yield Notice("checkpoint.last_save_in_hf", "has no effect, because checkpoint.load_only saves nothing")
        if self.export_dtype != "float32" and not (self.last_save_model_only or self.last_save_in_hf):
            yield Notice(
                "checkpoint.export_dtype",
                "applies only to the export command: the last save holds fp32 weights, so that it can be resumed, "
                "unless checkpoint.last_save_model_only is set",
            )
        if self.async_mode == "async_with_pinned_mem":
            yield Notice(
                "checkpoint.async_mode", "works as `async`: the copy goes from host memory to disk, so is not pinned"
            )
        if "lr_scheduler" in self.exclude_from_loading:
            yield Notice(
                "checkpoint.exclude_from_loading",
                "need not name lr_scheduler: the learning rate always follows from the step and this config",
            )
