"""Activation checkpointing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torchtitan_ext.config.options import strategy_of
from torchtitan_ext.config.strategy import Lever
from torchtitan_ext.extension import Extension, Finding, JobInfo, Policies, Refusal, option

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config
    from torchtitan_ext.models.decoder import Decoder

_REASONS = {
    "none": "there is room for all activations, so none is recomputed",
    "selective": "some activations are recomputed, and the rest fit",
    "full": "only each block's input is kept; backward recomputes the rest",
}


class ActivationCheckpoint(Extension):
    """Recompute activations in backward instead of keeping them."""

    mode: Literal["none", "selective", "full"] = option(
        "activation_checkpoint.mode",
        "selective",
        "`full` keeps only each block's input.",
        lever=Lever("recompute", _REASONS),
    )
    selective_option: str = option(
        "activation_checkpoint.selective_ac_option",
        "2",
        "A number n recomputes every n-th block; `op` keeps attention and narrow matmuls, and recomputes the rest.",
        lever=Lever("recompute_choice", "the least recomputation that fits"),
    )
    preserve_rng_state: bool = option(
        "activation_checkpoint.preserve_rng_state", True, "Draw the same dropout masks when recomputing."
    )
    determinism_check: Literal["default", "none"] = option(
        "activation_checkpoint.determinism_check", "default", "Compare the shapes of recomputed tensors."
    )
    early_stop: bool = option(
        "activation_checkpoint.early_stop", True, "Stop recomputing once backward has all it needs."
    )
    debug: bool = option("activation_checkpoint.debug", False, "List the operators if a recomputation differs.")

    @property
    def per_op(self) -> bool:
        return strategy_of(self).recomputes_per_op

    @property
    def every_nth(self) -> int:
        return strategy_of(self).recompute_period

    def review(self, config: Config) -> Iterator[Finding]:
        choice = self.selective_option
        is_count = choice.isascii() and choice.isdecimal() and len(choice) < 10 and int(choice) > 0
        if self.mode == "selective" and not (self.per_op or is_count):
            yield Refusal("activation_checkpoint.selective_ac_option", f'is {choice!r}, but must be "op", or 1 or more')
        if self.debug and self.per_op:
            yield Refusal(
                "activation_checkpoint.debug", 'does not work with "op". Use --activation_checkpoint.debug false'
            )
        has_dropout = config.strategy.trains_adapters and config.strategy.adapter_dropout
        if not self.preserve_rng_state and self.mode != "none" and has_dropout:
            yield Refusal(
                "activation_checkpoint.preserve_rng_state",
                "must be true with dropout, or the gradients are wrong. Use --activation_checkpoint.preserve_rng_state",
            )

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        policies.transforms["checkpoint"].append(partial(self._apply, policies=policies, job=job))

    def _apply(self, model: Decoder, policies: Policies, job: JobInfo) -> None:
        from torchtitan_ext.nn.mixin import mix_in
        from torchtitan_ext.nn.recompute import Checkpointed, CheckpointedPerOp

        if policies.route.value is not None:
            if self.mode != "full":
                job.notice(
                    "activation_checkpoint.mode",
                    'works as "full", because activations wait on the host. To keep it, use '
                    + job.config.flags_for(max_micro_batches=1, offloads_activations=False),
                )
            return
        if self.mode == "none":
            return
        arguments: dict[str, Any] = self.model_dump(
            include={"preserve_rng_state", "determinism_check", "early_stop", "debug"}
        )
        for block in model.blocks[self.every_nth - 1 :: self.every_nth]:
            mix_in(block, CheckpointedPerOp if self.per_op else Checkpointed, checkpoint_arguments=arguments)
