"""Follows the held-out loss, to keep the best step and to stop when there is no better one."""

import math
from dataclasses import replace

from torchtitan_ext.checkpoint.manifest import Best
from torchtitan_ext.config.sections.data import ValidationOptions


def after_validation(best: Best | None, step: int, loss: float, options: ValidationOptions) -> Best | None:
    if best is None:
        return Best(step, loss, loss) if math.isfinite(loss) else None
    if loss < best.loss_to_beat - options.early_stopping_threshold:
        return Best(step, loss, loss)
    best = replace(best, validations_since=best.validations_since + 1)
    best = replace(best, step=step, loss=loss, is_extra_save=False) if loss < best.loss else best
    return replace(best, has_stopped_the_run=is_out_of_patience(best, options))


def is_out_of_patience(best: Best | None, options: ValidationOptions) -> bool:
    patience = options.early_stopping_patience
    return best is not None and patience is not None and best.validations_since >= patience
