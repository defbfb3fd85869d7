"""How many steps `training.epochs` comes to, from a survey of the data. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torchtitan_ext.config.config import Config
from torchtitan_ext.data.datasets import hub_name
from torchtitan_ext.data.opening import training_purpose
from torchtitan_ext.data.survey import RowSurvey, Survey, survey
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import outside_datasets
from torchtitan_ext.planner.plan import Plan
from torchtitan_ext.training.inheritance import open_tokenizer


def with_run_length(plan: Plan) -> Plan:
    """The plan with its number of steps, if that depends on data that is here. Otherwise a note may say why not."""
    config = plan.work.config
    if config.training.epochs is None:
        return plan
    outside = outside_datasets(config)
    if any(hub_name(part, outside) for part in config.data.parts.values()):
        return plan
    try:
        tokenizer = open_tokenizer(config, warns=False)[0]
        steps = steps_in_epochs(config, surveys_of(config, tokenizer), tokenizer, plan.work.geometry.global_batch_size)
        problem = "There is too much data to count in a few seconds."
    except UserError as error:  # a plan is of use before the data or the tokenizer is here
        steps, problem = None, str(error)
    notes = plan.notes if steps else [*plan.notes, f"The number of steps is not known. {problem}"]
    return replace(plan, steps_in_epochs=steps, notes=notes)


def surveys_of(config: Config, tokenizer: Tokenizer) -> list[Survey]:
    """One for each part of the training data."""
    purpose = training_purpose(config.validation)
    return [survey(part, tokenizer, outside_datasets(config), purpose) for part in config.data.parts.values()]


def steps_in_epochs(config: Config, surveys: Sequence[Survey], tokenizer: Tokenizer, batch_size: int) -> int | None:
    if config.training.epochs is None or not all(each.is_whole for each in surveys):
        return None
    weights = [entry.weight for entry in config.data.mix] or [1]
    parts = zip(surveys, config.data.parts.values(), weights, strict=True)
    seq_len, held_out = config.training.seq_len, config.validation.share_split_off(config.data)
    sequences = sum(each.sequences(tokenizer, part, seq_len, held_out) for each, part, weight in parts if weight)
    steps = sequences / batch_size
    ends_steps_with_epochs = not config.data.mix and isinstance(surveys[0], RowSurvey)
    return max(1, math.ceil(config.training.epochs * (math.ceil(steps) if ends_steps_with_epochs else steps)))
