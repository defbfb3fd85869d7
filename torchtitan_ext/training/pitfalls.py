"""Warnings about a fine-tune that would run, and learn less than it should."""

import logging
from collections.abc import Iterable, Sequence

import torch

from torchtitan_ext.config.config import Config
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.spec import EMBEDDING_WEIGHT
from torchtitan_ext.models.weights import WeightSource
from torchtitan_ext.training.build import Built

logger = logging.getLogger(__name__)


def warn_of_pretraining_defaults(config: Config, total_steps: int) -> None:
    """The default rate and warm-up are torchtitan's, for a long run from random weights."""
    if not (config.model.weights_location(config.checkpoint) or config.checkpoint.initial_load_path):
        return
    if "optimizer.lr" not in config.given_keys:
        if config.strategy.trains_adapters:
            usual = "5e-6 to 5e-5 for DPO with adapters" if config.data.has_pairs else "1e-4 to 1e-3 for adapters"
        else:
            usual = f"{'5e-7 to 5e-6 for DPO on' if config.data.has_pairs else '1e-5 to 2e-5 for tuning'} every weight"
        logger.warning(
            f"optimizer.lr is not set, and its default of {config.optimizer.lr:g} is meant for pretraining. "
            f"Usual values are {usual}."
        )
    schedule = config.schedule
    is_set = "lr_scheduler.warmup_steps" in config.given_keys or schedule.warmup_ratio is not None
    if not is_set and 5 * schedule.warmup_steps > (schedule.total_steps or total_steps):
        logger.warning(
            f"lr_scheduler.warmup_steps is not set, and its default of {schedule.warmup_steps} is long for a run of "
            f"{total_steps:,} steps. A usual warm-up is --lr_scheduler.warmup_ratio 0.03 to 0.1."
        )


def warn_of_untrained_tokens(ids: Sequence[int], tokenizer: Tokenizer, weights: WeightSource, built: Built) -> None:
    """A base model may never have seen its chat tokens. Their embeddings are then near zero, or all alike."""
    args, advise = built.spec.args, built.policies.advice_on_untrained_tokens
    if not (ids := [token for token in ids if token not in args.new_token_ids]):
        return
    table = Box.whole(built.spec.shapes[EMBEDDING_WEIGHT])

    def rows(numbers: Iterable[int]) -> torch.Tensor:
        return torch.cat([weights.read(EMBEDDING_WEIGHT, table.narrow(0, row, 1)) for row in numbers]).float()

    markers = rows(ids)
    typical_norm = rows(range(0, args.vocab_size, max(1, args.vocab_size // 64))).norm(dim=1).median()
    to_nearest = torch.cdist(markers, markers).fill_diagonal_(torch.inf).amin(1)
    is_untrained = torch.minimum(markers.norm(dim=1), to_nearest) < 0.05 * typical_norm
    untrained = [token for token, flag in zip(ids, is_untrained, strict=True) if flag]
    advice = advise(untrained) if advise else "They must be learnt from scratch, which takes many steps."
    if untrained and advice:
        logger.warning(
            f"The chat template uses {', '.join(tokenizer.decode([token]) for token in untrained)}, whose embeddings "
            f"look untrained in this model. {advice} Or start from the instruct model, or use "
            "--data.chat_template plain."
        )
