"""What CUDA's kernels allocate while they run, and free again. Their meta kernels show none of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels import attention, delta_rule  # noqa: F401 - they register their operators
from torchtitan_ext.kernels.delta_workspace import DeltaWorkspace
from torchtitan_ext.kernels.flash_workspace import FlashBackward

_UNSORTED_EMBEDDING_TOKENS = 3072  # up to here, the gradient is summed in place
_TOKENS_PER_PARTIAL_SUM = 10


class Workspaces:
    def __init__(self, multiprocessors: int = 0) -> None:
        """The card's `multiprocessors` matter only in deterministic mode."""
        self._multiprocessors = multiprocessors
        self._formulas: dict[Any, Callable[..., int]] = {
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default: self._attention,
            torch.ops.torchtitan_ext.varlen_attention_backward.default: self._packed_attention,
            torch.ops.torchtitan_ext.chunked_delta_rule.default: _delta_rule,
            torch.ops.torchtitan_ext.chunked_delta_rule_backward.default: _delta_rule_backward,
            torch.ops.aten.embedding_dense_backward.default: _embedding,
        }

    def size_bytes(self, operator: Any, arguments: tuple[Any, ...]) -> int:
        formula = self._formulas.get(operator)
        return formula(*arguments) if formula and not arguments[0].is_cpu else 0

    def _attention(self, grad: Tensor, q: Tensor, k: Tensor, *_: Any) -> int:
        """A trace has the CPU's operator in place of CUDA's, which is flash attention unless the dtype is fp32."""
        sequences, heads, seq_len, head_dim = q.shape
        if q.dtype == torch.float32:  # the memory-efficient kernel has a sum for q, and a softmax term for each row
            return 4 * sequences * heads * seq_len * (head_dim + 1)
        return FlashBackward(heads, k.shape[1], head_dim, self._multiprocessors).plain_bytes(sequences, seq_len)

    def _packed_attention(self, grad: Tensor, q: Tensor, k: Tensor, *_: Any) -> int:
        sequences, seq_len, heads, head_dim = q.shape
        return FlashBackward(heads, k.shape[2], head_dim, self._multiprocessors).budget_bytes(sequences, seq_len)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> int:
    return DeltaWorkspace.of(k.shape, v.shape).forward_bytes()


def _delta_rule_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> int:
    return DeltaWorkspace.of(k.shape, v.shape).backward_bytes()


def _embedding(grad: Tensor, token_ids: Tensor, vocab_size: int, *_: Any) -> int:
    """The ids are sorted, and each one's rows are summed in fp32, a few at a time."""
    if (tokens := token_ids.numel()) <= _UNSORTED_EMBEDDING_TOKENS:
        return 0
    return 4 * grad.shape[-1] * (tokens // _TOKENS_PER_PARTIAL_SUM + min(tokens, vocab_size))
