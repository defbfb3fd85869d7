"""Who is watching a computation. torch says so only through private calls; a test fails by name when it moves one."""

import torch


def operators_are_watched() -> bool:
    """By torch.compile, or by a dispatch mode such as selective checkpointing's or the planner's."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def saved_tensors_are_watched() -> bool:
    """By torch.compile, or by hooks on what autograd saves, such as checkpointing's."""
    return torch.compiler.is_compiling() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
