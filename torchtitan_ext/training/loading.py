"""Filling a built model: with its starting weights, a warm start and a checkpoint, in that order."""

import logging
from collections.abc import Callable, Iterable

from torchtitan_ext.checkpoint.checkpointer import Checkpointer, Progress
from torchtitan_ext.data.batch import Batch
from torchtitan_ext.data.feed import Feed
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.models.as_stored import quantization_summary
from torchtitan_ext.models.weights import WeightSource
from torchtitan_ext.training.build import Built
from torchtitan_ext.training.pitfalls import warn_of_untrained_tokens

logger = logging.getLogger(__name__)


def load_run(
    built: Built,
    checkpointer: Checkpointer,
    weights: WeightSource | None,
    feed: Feed,
    held_out: Iterable[Batch] | None,
    tokenizer: Tokenizer,
    check: Callable[[], None],
) -> Progress:
    """Returns where the run stands. On the way, the objective sees the model that training began from.

    `check` is called once, as soon as the model has weights.
    """
    objective, is_on_a_base = built.executor.objective, not built.spec.saves_base
    # The weights come in three layers: the base, a warm start, and the checkpoint. The objective sees one of them.
    asks_base = is_on_a_base and objective.prepares_on == "base"
    # A run that takes over another's place in the data keeps its reference too, unless it asks for the base.
    if (objective_state := checkpointer.objective_state(of_another_run=not asks_base)) is not None:
        objective.load_state(objective_state)
    all_data = (batch for batches in (feed.one_pass, lambda: held_out or ()) for batch in batches())
    saw_checkpoint, log_probs = checkpointer.objective_saw_checkpoint, built.executor.log_probs
    # A resumed run can make its starting model again, for data that is new, unless that model was a checkpoint's.
    makes_start_again = is_on_a_base and not asks_base and objective_state is not None and not saw_checkpoint

    loads_base = is_on_a_base or not checkpointer.resumes
    if weights and loads_base:
        logger.info(f"Weights: {weights.description}")
        if (summary := quantization_summary(built.spec)) and weights.origin["kind"] == "huggingface":
            logger.info(summary)
        built.load(weights, frozen_only=checkpointer.resumes and built.policies.objective.value is None)
        warn_of_untrained_tokens(feed.marker_token_ids, tokenizer, weights, built)
        check()
    if asks_base:
        objective.prepare(all_data, log_probs)
    if makes_start_again or not checkpointer.resumes:
        built.load_warm_start()
    if makes_start_again:
        objective.prepare(all_data, log_probs)
    start = checkpointer.load(built.engine)
    if not (weights and loads_base):
        check()
    if not (asks_base or makes_start_again):
        objective.prepare(all_data, log_probs if objective_state is None else None)
    checkpointer.keep_objective_state(objective.state, saw_checkpoint)
    if start.data_state is not None:
        feed.load_state_dict(start.data_state)
    return start
