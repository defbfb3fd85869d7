"""Each twin's time beside its reference's and a peer's, at the widths of Llama 3 8B. `gpu.py` prints them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.engine.fast.unit_state import chunks
from torchtitan_ext.kernels.matmul import add_product
from torchtitan_ext.kernels.twins import TWINS, uses_twin, using_twins
from torchtitan_ext.machine.device import select_device, synchronize
from torchtitan_ext.nn import nf4
from torchtitan_ext.nn.attention import causal_attention
from torchtitan_ext.nn.cross_entropy import cross_entropy_in_place
from torchtitan_ext.nn.lora import add_adapter
from torchtitan_ext.nn.norm import add_and_normalize
from torchtitan_ext.nn.projection import project
from torchtitan_ext.nn.rope import rotate
from torchtitan_ext.nn.swiglu import swiglu
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.formats import Compact, Float32, Format, Split
from torchtitan_ext.training.selfcheck.cases import Sizes

FULL_SIZES = Sizes(4096, 14336, 32, 8, 128, 128256, sequences=1, tokens=8192)
TINY_SIZES = Sizes(64, 128, 2, 1, 16, 320, sequences=1, tokens=32)
REPEATS = 10
HEAD_STARTS = (4, 16, 64)  # in matmuls of the MLP, each of which takes a card a millisecond or more

Work = Callable[[], object]


@dataclass(frozen=True)
class Job:
    work: Work  # takes the twin or the reference, whichever is in use
    moved_bytes: int | None = None  # the least that it must read and write; None if arithmetic bounds it
    peer_module: str | None = None
    make_peer: Callable[[], Work] | None = None


def _random(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, dtype=torch.bfloat16))


def _with_backward(forward: Callable[[], Sequence[Tensor]], *inputs: Tensor) -> Work:
    output_grads = [torch.randn_like(output) for output in forward()]
    return lambda: torch.autograd.grad(forward(), inputs, output_grads)


def _copy(sizes: Sizes) -> Job:
    source, destination = (_random(sizes.tokens, sizes.ffn_dim).data for _ in range(2))
    return Job(lambda: destination.copy_(source), 2 * source.nbytes)


def _swiglu(sizes: Sizes) -> Job:
    gate, up = (_random(1, sizes.tokens, sizes.ffn_dim) for _ in range(2))

    def liger() -> Work:
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        return _with_backward(lambda: [LigerSiLUMulFunction.apply(gate, up)], gate, up)

    return Job(_with_backward(lambda: [swiglu(gate, up)], gate, up), 8 * gate.nbytes, "liger_kernel", liger)


def _heads(sizes: Sizes, *counts: int) -> list[Tensor]:
    return [_random(1, sizes.tokens, count, sizes.head_dim) for count in counts]


def _rope(sizes: Sizes) -> Job:
    q, k = _heads(sizes, sizes.n_heads, sizes.n_kv_heads)
    rope = nn.functional.normalize(torch.randn(sizes.tokens, sizes.head_dim // 2, 2), dim=-1)

    def liger() -> Work:
        from liger_kernel.ops.rope import LigerRopeFunction

        cos, sin = (half.repeat(1, 1, 2).bfloat16() for half in rope.unbind(-1))
        return _with_backward(lambda: LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin), q, k)

    ours = _with_backward(lambda: [rotate(q, rope), rotate(k, rope)], q, k)
    return Job(ours, 4 * (q.nbytes + k.nbytes), "liger_kernel", liger)


def _norm(sizes: Sizes) -> Job:
    x, branch = (_random(1, sizes.tokens, sizes.dim) for _ in range(2))
    norm = nn.RMSNorm(sizes.dim, 1e-5, dtype=torch.bfloat16)

    def liger() -> Work:
        from liger_kernel.transformers import LigerFusedAddRMSNorm

        theirs = LigerFusedAddRMSNorm(sizes.dim, 1e-5).bfloat16()
        return _with_backward(lambda: theirs(branch, x), x, branch, theirs.weight)

    ours = _with_backward(lambda: add_and_normalize(x, branch, norm), x, branch, norm.weight)
    return Job(ours, 8 * x.nbytes, "liger_kernel", liger)


def _loss(sizes: Sizes) -> Job:
    logits, scale = _random(sizes.tokens // 8, sizes.vocab_size), torch.ones(())
    labels = torch.arange(len(logits))

    def liger() -> Work:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        return _with_backward(lambda: [LigerCrossEntropyLoss()(logits, labels)], logits)

    return Job(
        lambda: cross_entropy_in_place(logits.data, labels, scale, None), 3 * logits.nbytes, "liger_kernel", liger
    )


def _nf4(sizes: Sizes) -> Job:
    weight = _random(sizes.ffn_dim, sizes.dim).data
    (codes, scales), pairs = nf4.quantize(weight), nf4.level_pairs(weight.device)

    def bitsandbytes() -> Work:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        quantized = quantize_4bit(weight, blocksize=nf4.BLOCK_SIZE, quant_type="nf4")
        return lambda: dequantize_4bit(*quantized)

    moved_bytes = codes.nbytes + scales.nbytes + weight.nbytes
    return Job(
        lambda: nf4.dequantize(codes, scales, sizes.dim, pairs, weight.dtype), moved_bytes, "bitsandbytes", bitsandbytes
    )


def _adam(sizes: Sizes, fused: Format, plain: Format, gradient_dtype: torch.dtype) -> Job:
    numel, step = 3 * sizes.dim * sizes.ffn_dim, AdamStep(OptimizerOptions(), 1, 1e-4, gradient_scale=0.5)
    gradient = torch.randn(numel, dtype=gradient_dtype)
    format = fused if uses_twin("adam", gradient.device) else plain
    weight = torch.zeros(numel, dtype=torch.float32 if type(format) is Float32 else torch.bfloat16)
    state = [torch.zeros(numel, dtype=dtype) for dtype in format.state_dtypes]

    def update() -> None:
        if uses_twin("adam", gradient.device):
            return format.update_with_twin(weight, gradient, state, step)
        for part in chunks(numel):
            format.update(weight[part], gradient[part], [array[part] for array in state], step, part.start)
        return None

    return Job(update, gradient.nbytes + 2 * sum(array.nbytes for array in (weight, *state)))


def _packed_attention(sizes: Sizes) -> Job:
    q, k, v = _heads(sizes, sizes.n_heads, sizes.n_kv_heads, sizes.n_kv_heads)
    positions = torch.arange(sizes.tokens, device="cpu").unsqueeze(0) % (sizes.tokens // 32 + 3)
    return Job(_with_backward(lambda: [causal_attention(q, k, v, positions)], q, k, v))


def _gradient_sum(sizes: Sizes) -> Job:
    grad, x = (_random(sizes.tokens // 4, width).data for width in (sizes.ffn_dim, sizes.dim))
    total = torch.zeros(sizes.ffn_dim, sizes.dim)
    if uses_twin("gradient_sum", total.device):
        return Job(lambda: add_product(total, grad.T, x, False))
    return Job(lambda: total.add_(grad.T @ x))


def _lora(sizes: Sizes) -> Job:
    x, layers = _random(1, sizes.tokens // 2, sizes.dim), []
    for heads in (sizes.n_heads, sizes.n_kv_heads, sizes.n_kv_heads):
        layer = nn.Linear(sizes.dim, heads * sizes.head_dim, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        add_adapter(layer, rank=16, alpha=32, dropout=0)
        layer.lora_a, layer.lora_b = _random(*layer.lora_a.shape), _random(*layer.lora_b.shape)
        layers.append(layer)
    adapters = [matrix for layer in layers for matrix in (layer.lora_a, layer.lora_b)]
    return Job(_with_backward(lambda: project(x, *layers), x, *adapters))


JOBS: dict[str, Callable[[Sizes], Job]] = {
    "A plain copy": _copy,
    "NF4 to bf16": _nf4,
    "SwiGLU": _swiglu,
    "The loss": _loss,
    "Add and norm": _norm,
    "RoPE": _rope,
    "Packed attention, 32 examples": _packed_attention,
    "LoRA on q, k and v": _lora,
    "A weight's gradient into its sum": _gradient_sum,
    "Adam, exact state": lambda sizes: _adam(sizes, Split(), Float32(), torch.float32),
    "Adam, compact state": lambda sizes: _adam(sizes, *[Compact(OptimizerOptions())] * 2, torch.bfloat16),
}


def _device_seconds(work: Work, sizes: Sizes, device: torch.device) -> tuple[float, bool]:
    """The device's time for the work, and whether the host had issued all of it before the device began.

    A small kernel ends sooner than Python issues the next. So the device is first given matmuls to be busy with.
    """
    with device:
        x, weight = _random(sizes.tokens, sizes.dim).data, _random(sizes.dim, sizes.ffn_dim).data
    work()
    for matmuls in HEAD_STARTS:
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        for _ in range(matmuls):
            x @ weight
        start.record()
        for _ in range(REPEATS):
            work()
        end.record()
        host_was_ahead = not start.query()
        synchronize(device)
        if host_was_ahead:
            break
    return start.elapsed_time(end) / 1e3 / REPEATS, host_was_ahead


def time_kernel(name: str, sizes: Sizes) -> dict[str, Any]:
    """Seconds for forward and backward, for each side that works. For one that does not, its error."""
    device = select_device("auto", 0)
    row: dict[str, Any] = {"kernel": name, "waited_for_host": []}
    for side, twins in (("ours", TWINS), ("reference", ()), ("peer", ())):
        try:
            with using_twins(twins, device):
                with device:
                    job = JOBS[name](sizes)
                    if side == "peer" and not (job.peer_module and find_spec(job.peer_module)):
                        continue
                    work = job.make_peer() if side == "peer" and job.make_peer else job.work
                row[side], host_was_ahead = _device_seconds(work, sizes, device)
                row["waited_for_host"] += [] if host_was_ahead else [side]
        except Exception as error:
            row[side] = f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        else:
            row |= {"moved_bytes": job.moved_bytes, "peer_module": job.peer_module} if side == "ours" else {}
    return row
