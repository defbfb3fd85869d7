"""The names under which the state is stored. They are those of torchtitan 0.2."""

import re

STEP = "train_state.step"
TOKENS_SEEN = "train_state.ntokens_seen"

_NOT_A_WEIGHT = re.compile(r"(optimizer|lr_scheduler|dataloader|train_state)\b.*|(.*\.)?(freqs_cis|rope\.cache)")


def state_key(name: str, field: str) -> str:
    """The key of a parameter's `weight`, `exp_avg`, `exp_avg_sq` or `step`."""
    return name if field == "weight" else f"optimizer.state.{name}.{field}"


def is_weight(key: str) -> bool:
    return not _NOT_A_WEIGHT.fullmatch(key)
