"""The simulated device's kernels for the operators that only a GPU has: torch's, and the product's Triton ones.

Like every kernel of this device they are given host views, and only their results take device memory. Triton's
interpreter is too slow for every test, so unless TRITON_INTERPRET=1, plain formulas stand in for the Triton kernels.
"""

import functools
import os
import warnings
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

from tests.simdevice.build import load

aten = torch.ops.aten
_libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "torchtitan_ext")}


def _cuda_only(name):
    return lambda kernel: _libraries["aten"].impl(name, kernel, "CPU")


def _multiply_add(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    assert total.dtype == out.dtype == out_dtype == torch.float32 and a.dtype == b.dtype == torch.bfloat16
    product = alpha * (a.float() @ b.float())
    return out.copy_(product + beta * total if beta else product)


_cuda_only("addmm.dtype_out")(_multiply_add)
_cuda_only("baddbmm.dtype_out")(_multiply_add)


def _scaled_mm(a, b, a_scale, b_scale, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    if b.shape[0] % 16 or b.shape[1] % 16:
        raise RuntimeError(f"_scaled_mm: both sizes of the second matrix must divide by 16, and are {list(b.shape)}")
    assert bias is None and scale_result is None
    return ((a.float() * a_scale) @ (b.float() * b_scale)).to(out_dtype or a.dtype)


def _histc(values, bins=100, min=0, max=0):
    """CUDA's takes integers too, and mixtures of experts count on that."""
    return torch.histc(values.double(), bins, min, max, out=torch.empty(bins, dtype=torch.float64)).to(values.dtype)


with warnings.catch_warnings(action="ignore"):  # that the CPU's own kernels are replaced
    _cuda_only("_scaled_mm")(_scaled_mm)
    _cuda_only("histc")(_histc)


def _convolution_backward(grad, x, weight, stride, padding, dilation, transposed, output_padding, groups, mask):
    sizes = [len(weight)], stride, padding, dilation, transposed, output_padding, groups
    found = aten.convolution_backward(grad, x, weight, *sizes, mask)
    return tuple(grad.new_empty(0) if each is None else each for each in found)


# torch sends a convolution on a device that it does not know to these two.
_cuda_only("convolution_overrideable")(aten.convolution.default)
_cuda_only("convolution_backward_overrideable")(_convolution_backward)
for _name in ("convolution_overrideable", "convolution_backward_overrideable"):
    with warnings.catch_warnings(action="ignore"):
        load().run_with_cpu_kernel(f"aten::{_name}")


def _examples(q, starts, key_starts, longest, longest_key):
    """With the demands of CUDA's flash attention."""
    assert q.dtype == torch.bfloat16 and q.shape[2] % 8 == 0 and starts.dtype == torch.int32
    assert torch.equal(starts, key_starts) and starts[0] == 0 and starts[-1] == len(q)
    assert starts.diff().max() <= min(longest, longest_key)
    return [slice(start, stop) for start, stop in pairwise(starts.tolist())]


def _as_batch(example, *tensors):
    return [x[example].transpose(0, 1).unsqueeze(0) for x in tensors]


def _joined(examples):
    return torch.cat([x[0].transpose(0, 1) for x in examples]).contiguous()


def _visibility(example, is_causal, window_size_left=None, window_size_right=None):
    """As the CPU's kernel takes it. A window reaches so many tokens to each side of the query's own."""
    if window_size_left is None:
        return {"is_causal": is_causal}
    is_seen = torch.ones(2 * [example.stop - example.start], dtype=torch.bool).triu(-window_size_left)
    is_seen = is_seen.tril(0 if is_causal else window_size_right)
    return {"is_causal": False, "attn_mask": torch.where(is_seen, 0, -torch.inf).bfloat16()}


@_cuda_only("_flash_attention_forward")
def _flash_forward(q, k, v, starts, key_starts, longest, longest_key, dropout_p, is_causal, _, scale=None, **window):
    results = [
        aten._scaled_dot_product_flash_attention_for_cpu(
            *_as_batch(example, q, k, v), dropout_p, scale=scale, **_visibility(example, is_causal, **window)
        )
        for example in _examples(q, starts, key_starts, longest, longest_key)
    ]
    out, logsumexp = map(_joined, zip(*results, strict=True))
    return out, logsumexp.T.contiguous(), torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


@_cuda_only("_flash_attention_backward")
def _flash_backward(
    grad, q, k, v, out, logsumexp, starts, key_starts, longest, longest_key, dropout_p, is_causal, *_,
    scale=None, **window,
):  # fmt: skip
    gradients = [
        aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_as_batch(example, grad, q, k, v, out, logsumexp.T.contiguous()),
            dropout_p,
            scale=scale,
            **_visibility(example, is_causal, **window),
        )
        for example in _examples(q, starts, key_starts, longest, longest_key)
    ]
    return tuple(map(_joined, zip(*gradients, strict=True)))


FORMULAS = {}  # a test may plant a wrong one


def _stands_in(formula, is_interpretable=True):
    name = formula.__name__
    FORMULAS[name] = formula

    def kernel(*arguments):
        if os.environ.get("TRITON_INTERPRET") != "1" or not is_interpretable:
            return FORMULAS[name](*arguments)
        from torchtitan_ext.kernels.operators import BODIES

        return BODIES[getattr(torch.ops.torchtitan_ext, name).default](*arguments)

    _libraries["torchtitan_ext"].impl(name, kernel, "CPU")
    load().run_with_cpu_kernel(f"torchtitan_ext::{name}")
    return formula


def _like(original, values):
    return values.to(original.dtype).contiguous()


def _activated(gate, is_gelu):
    return F.gelu(gate.float(), approximate="tanh") if is_gelu else F.silu(gate.float())


@_stands_in
def swiglu(gate, up, is_gelu):
    return _like(gate, _activated(gate, is_gelu) * up)


@_stands_in
def swiglu_backward(grad, gate, up, is_gelu):
    backward = functools.partial(aten.gelu_backward, approximate="tanh") if is_gelu else aten.silu_backward
    return _like(gate, backward(grad.float() * up, gate.float())), _like(up, _activated(gate, is_gelu) * grad)


@_stands_in
def rotate(x, rope, backwards):
    (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), rope.unsqueeze(-3).unbind(-1)
    sin = -sin if backwards else sin
    return _like(x, torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2))


def _inverse_rms(x, eps):
    return (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


@_stands_in
def rms_norm(x, weight, eps):
    return _like(x, x * _inverse_rms(x, eps) * weight)


@_stands_in
def add_rms_norm(x, branch, weight, eps):
    total = _like(x, x + branch)
    return total, rms_norm(total, weight, eps)


@_stands_in
def rms_norm_backward(grad, residual_grad, x, weight, eps, trains_weight):
    from torchtitan_ext.kernels.norm import ROWS_PER_PARTIAL_SUM

    inverse_rms = _inverse_rms(x, eps)
    unit, unit_grad = x * inverse_rms, grad.float() * weight
    x_grad = inverse_rms * (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True))
    rows = (grad * unit).flatten(0, -2)[: None if trains_weight else 0]
    rows = F.pad(rows, (0, 0, 0, -len(rows) % ROWS_PER_PARTIAL_SUM))
    partial_sums = rows.view(-1, ROWS_PER_PARTIAL_SUM, x.shape[-1]).sum(1)
    return _like(x, x_grad if residual_grad is None else x_grad + residual_grad), partial_sums


def _one_hot(logits, labels, first_id):
    return torch.arange(logits.shape[1]) == labels.unsqueeze(1) - first_id


@_stands_in
def logit_statistics(logits, labels, first_id):
    return logits.float().logsumexp(1), (logits * _one_hot(logits, labels, first_id)).sum(1, dtype=torch.float32)


@_stands_in
def logits_to_gradient(logits, labels, first_id, log_normalizer, scale):
    gradient = (logits - log_normalizer.unsqueeze(1)).exp() - _one_hot(logits, labels, first_id).float()
    logits.copy_(gradient * scale * (labels >= 0).unsqueeze(1))


@_stands_in
def dequantize_nf4(codes, scales, level_pairs, columns, dtype):
    blocks = level_pairs[codes.int()].view(*scales.shape, -1) * scales.unsqueeze(-1)
    return blocks.flatten(1)[:, :columns].to(dtype).contiguous()


@_stands_in
def copy_to_rows(x, places):
    return x[places.flatten().argsort() // places.shape[1]]


@_stands_in
def sum_rows(rows, places, weights):
    return _like(rows, (rows[places].float() * (1 if weights is None else weights.unsqueeze(-1))).sum(1))


@_stands_in
def sum_rows_backward(grad, rows, places, weights):
    grad = grad.float().unsqueeze(1)
    rows_grad = (grad * weights.unsqueeze(-1)).flatten(0, 1)[places.flatten().argsort()]
    return _like(rows, rows_grad), _like(weights, (grad * rows[places]).sum(-1))


def _gated(both, is_interleaved, is_gelu, slope, limit, shift):
    """Its two factors, and the slope of each by its own half."""
    gate, up = both.float().unflatten(1, (-1, 2)).unbind(2) if is_interleaved else both.float().chunk(2, 1)
    backward = functools.partial(aten.gelu_backward, approximate="tanh") if is_gelu else aten.silu_backward
    steep = slope * gate.clamp(max=limit)
    factors = _activated(steep, is_gelu) / slope, up.clamp(-limit, limit) + shift
    return *factors, backward((gate <= limit).float(), steep), up.abs() <= limit


@_stands_in
def gate_rows(both, *gating):
    gate, up, _, _ = _gated(both, *gating)
    return _like(both, gate * up)


@_stands_in
def gate_rows_backward(grad, both, *gating):
    gate, up, gate_slope, up_slope = _gated(both, *gating)
    halves = torch.stack([gate_slope * up * grad, up_slope * gate * grad], dim=2 if gating[0] else 1)
    return _like(both, halves.flatten(1))


def _by_expert(stack, bounds):
    return stack.float().unflatten(0, (len(bounds) - 1, -1))


@_stands_in
def grouped_matmul(x, stack, bounds, inputs, is_transposed, scales, levels, bias, low_rank, adapter):
    from torchtitan_ext.nn.grouped_linear import _dequantized

    def product(rows, stack):
        pairs = zip(rows.float().split(bounds.diff().tolist()), _by_expert(stack, bounds), strict=True)
        return torch.cat([own @ (matrix if is_transposed else matrix.T) for own, matrix in pairs])

    out = product(x, stack if scales is None else _dequantized(stack, scales, levels, inputs, x.dtype))
    out += 0 if adapter is None else product(low_rank, adapter)
    out += 0 if bias is None else _by_expert(bias, bounds).repeat_interleave(bounds.diff(), 0)
    return _like(x, out)


@_stands_in
def add_grouped_product(total, output_grad, x, bounds, overwrite):
    pairs = zip(*(each.float().split(bounds.diff().tolist()) for each in (output_grad, x)), strict=True)
    gradient = torch.cat([grad.T @ own for grad, own in pairs]).flatten()
    for shard, part in zip(total, gradient.split(total.shape[1]), strict=False):
        shard[: len(part)] = part if overwrite else shard[: len(part)] + part


# Below a dispatch mode, `torch.func.vjp` works only with the dispatcher's keys put back as they are here.
_with_autograd = functools.partial(
    torch._C._ForceDispatchKeyGuard,
    torch._C._dispatch_tls_local_include_set(),
    torch._C._dispatch_tls_local_exclude_set(),
)


def _earlier_rows(x, taps, positions):
    """(batch, tokens, channels, taps): what each token sees, with zeros for another example's."""
    places = torch.arange(x.shape[1]).expand(x.shape[:2])
    starts = 0 if positions is None else torch.where(positions == 0, places, 0).cummax(1).values
    is_seen = torch.arange(taps - 1, -1, -1) <= (places - starts)[..., None, None]
    return torch.where(is_seen, F.pad(x, (0, 0, taps - 1, 0)).unfold(1, taps, 1), 0)


@_stands_in
def short_conv(x, weight, positions):
    return _like(x, F.silu((_earlier_rows(x.float(), weight.shape[1], positions) * weight).sum(-1)))


@_stands_in
def short_conv_backward(grad, x, weight, positions, trains_weight):
    from torchtitan_ext.kernels.short_conv import ROWS_PER_PARTIAL_SUM

    with _with_autograd():
        seen, pull_back = torch.func.vjp(lambda x: _earlier_rows(x, weight.shape[1], positions), x.float())
        total_grad = aten.silu_backward(grad.float(), (seen * weight).sum(-1)).unsqueeze(-1)
        (x_grad,) = pull_back(total_grad * weight)
    rows = (total_grad * seen).mT.flatten(0, 1)[: None if trains_weight else 0]
    rows = F.pad(rows, (0, 0, 0, 0, 0, -len(rows) % ROWS_PER_PARTIAL_SUM))
    partial_sums = rows.reshape(-1, ROWS_PER_PARTIAL_SUM, *rows.shape[1:]).sum(1)
    return _like(x, x_grad), partial_sums.contiguous()


@functools.partial(_stands_in, is_interpretable=False)
def chunked_delta_rule(q, k, v, log_decay, beta, positions):
    """Only backward reads the second and third results, so the decay goes to it as it came."""
    from torchtitan_ext.nn.delta_rule import CHUNK_TOKENS, plain_forward

    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and log_decay.dtype == torch.float32
    out = plain_forward(q, k, v, log_decay, beta, positions)
    return out, log_decay.clone(memory_format=torch.contiguous_format), k.new_zeros(*beta.shape, CHUNK_TOKENS)


@functools.partial(_stands_in, is_interpretable=False)
def chunked_delta_rule_backward(q, k, v, log_decay, beta, inverses, grad, positions):
    from torchtitan_ext.nn.delta_rule import plain_backward

    with _with_autograd():
        return plain_backward(q, k, v, log_decay, beta, grad, positions)


@functools.cache
def _host_kernels():
    from torchtitan_ext.kernels.host import as_arrays
    from torchtitan_ext.optim import kernels
    from torchtitan_ext.optim.adam import Coefficients

    return kernels, as_arrays, lambda numbers: Coefficients(*map(np.float32, numbers))


@_stands_in
def adam_exact(weights, gradients, remainders, ms, vs, coefficients):
    kernels, as_arrays, as_coefficients = _host_kernels()
    if remainders is None:
        kernels.update_float32(*as_arrays(weights, gradients, ms, vs), as_coefficients(coefficients))
    else:
        kernels.update_split(*as_arrays(weights, gradients, remainders, ms, vs), as_coefficients(coefficients))


@_stands_in
def adam_compact(weights, gradients, words, coefficients, ratio_unit, seed):
    kernels, as_arrays, as_coefficients = _host_kernels()
    arrays = as_arrays(weights, gradients, words)
    kernels.update_compact(*arrays, as_coefficients(coefficients), np.float32(ratio_unit), np.uint32(seed))
