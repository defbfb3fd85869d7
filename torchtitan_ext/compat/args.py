"""What `ModelArgs` offered while it knew the families. Imports no torch."""

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import args_from_json, plain_spec
from torchtitan_ext.models.spec import name_in_block

from_json = staticmethod(args_from_json)


def block_linear_shapes(args: ModelArgs) -> dict[str, tuple[int, ...]]:
    return {name_in_block(each.module): each.shape for each in plain_spec(args).blocks[0] if each.is_block_matrix}


def weight_shapes(args: ModelArgs) -> dict[str, tuple[int, ...]]:
    return dict(plain_spec(args).shapes)


def parameter_count(args: ModelArgs) -> int:
    return plain_spec(args).numel


def flops_per_token(args: ModelArgs, seq_len: int) -> int:
    return plain_spec(args).flops_per_token(seq_len)


def mean_keys_seen(args: ModelArgs, seq_len: int) -> float:
    windows = [min(args.window(layer) or seq_len, seq_len) for layer in range(args.n_layers)]
    return sum(window - window**2 / (2 * seq_len) for window in windows) / args.n_layers
