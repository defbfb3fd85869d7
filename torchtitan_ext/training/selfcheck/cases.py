"""For each twin, a small computation through the functions that training calls. It gives its results by name."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.kernels.matmul import add_product
from torchtitan_ext.kernels.twins import Twin, uses_twin
from torchtitan_ext.models.kernel_sizes import DeltaNetSizes, ExpertSizes, Sizes, StackSizes
from torchtitan_ext.nn import nf4
from torchtitan_ext.nn.attention import causal_attention
from torchtitan_ext.nn.cross_entropy import cross_entropy_in_place
from torchtitan_ext.nn.delta_rule import gated_delta_rule
from torchtitan_ext.nn.experts import ExpertStack, Routing, gate_rows
from torchtitan_ext.nn.lora import NF4Linear, add_adapter
from torchtitan_ext.nn.norm import ZeroCenteredRMSNorm, add_and_normalize, normalize
from torchtitan_ext.nn.projection import project
from torchtitan_ext.nn.rope import rotate
from torchtitan_ext.nn.short_conv import short_conv
from torchtitan_ext.nn.swiglu import swiglu
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.formats import Compact, Float32, Format, Split

Results = dict[str, Tensor]


class Draw:
    """Random inputs that are the same each time, and that bf16 holds exactly, so that both dtypes see the same."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, std: float = 1.0) -> Tensor:
        return self.on_host(*shape, std=std).to(self.device, self.dtype)

    def on_host(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator).mul_(std).bfloat16().float()

    def words(self, *shape: int, bytes_in: range) -> Tensor:
        """Random bytes, held as fp32."""
        drawn = torch.randint(
            bytes_in.start, bytes_in.stop, (*shape[:-1], 4 * shape[-1]), generator=self._generator, dtype=torch.uint8
        )
        return drawn.view(torch.float32).to(self.device)

    def leaf(self, *shape: int, std: float = 1.0) -> nn.Parameter:
        return nn.Parameter(self(*shape, std=std))

    def with_gradients(self, outputs: Sequence[Tensor], **inputs: Tensor) -> Results:
        gradients = torch.autograd.grad(outputs, list(inputs.values()), [self(*output.shape) for output in outputs])
        results = {f"output {number}": output.detach() for number, output in enumerate(outputs, 1)}
        return results | {f"the gradient of {name}": grad for name, grad in zip(inputs, gradients, strict=True)}


def _swiglu(draw: Draw, sizes: Sizes) -> Results:
    gate, up = (draw.leaf(sizes.sequences, sizes.tokens, sizes.ffn_dim, std=2) for _ in range(2))
    return draw.with_gradients([swiglu(gate, up, sizes.is_gelu)], gate=gate, up=up)


def _heads(draw: Draw, sizes: Sizes, count: int) -> Tensor:
    return draw.leaf(sizes.sequences, sizes.tokens, count, sizes.head_dim)


def _rope(draw: Draw, sizes: Sizes) -> Results:
    q, k = _heads(draw, sizes, sizes.n_heads), _heads(draw, sizes, sizes.n_kv_heads)
    angles = draw.on_host(sizes.sequences, sizes.tokens, sizes.head_dim // 2, std=3)
    packed = torch.stack([angles.cos(), angles.sin()], dim=-1).to(draw.device)
    return draw.with_gradients([rotate(q, packed), rotate(k, packed[0])], q=q, k=k)


def _norm(draw: Draw, sizes: Sizes) -> Results:
    def trained_and_frozen(width: int) -> list[nn.RMSNorm]:
        kind = ZeroCenteredRMSNorm if sizes.zero_centered_norms else nn.RMSNorm
        norms = [kind(width, 1e-2, device="meta") for _ in range(2)]
        norms[0].weight, norms[1].weight = draw.leaf(width), draw.leaf(width)
        norms[1].requires_grad_(False)
        return norms

    x, branch = (draw.leaf(sizes.sequences, sizes.tokens, sizes.dim) for _ in range(2))
    norms = trained_and_frozen(sizes.dim)
    inputs: Results = {"x": x, "branch": branch, "weight": norms[0].weight}
    outputs = [
        output
        for norm in norms
        for output in (normalize(x, norm), *add_and_normalize(x, None, norm), *add_and_normalize(x, branch, norm))
    ]
    if sizes.qk_norm:
        heads, norms = _heads(draw, sizes, sizes.n_kv_heads), trained_and_frozen(sizes.head_dim)
        inputs |= {"the heads": heads, "the heads' weight": norms[0].weight}
        outputs += [normalize(heads, norm) for norm in norms]
    return draw.with_gradients(outputs, **inputs)


def _loss(draw: Draw, sizes: Sizes) -> Results:
    labels = torch.linspace(0, sizes.vocab_size - 1, sizes.tokens).long()
    labels[1::4] = -100
    logits, scale = draw(sizes.tokens, sizes.vocab_size, std=3), torch.full((), 0.3, device=draw.device)
    loss, gradient = cross_entropy_in_place(logits, labels.to(draw.device), scale, None)
    return {"the loss": loss, "the gradient": gradient}


def _quantized(draw: Draw, rows: int, columns: int) -> list[Tensor]:
    return [part.to(draw.device) for part in nf4.quantize_with_torch(draw.on_host(rows, columns, std=0.1))]


def _nf4(draw: Draw, sizes: Sizes) -> Results:
    results = {}
    for columns in (sizes.dim, sizes.ffn_dim, sizes.n_heads * sizes.head_dim):
        codes, scales = _quantized(draw, sizes.tokens, columns)
        results[f"a weight of {columns} columns"] = nf4.dequantize(codes, scales, columns, dtype=draw.dtype)
    return results


def _adam(draw: Draw, sizes: Sizes) -> Results:
    options, numel = OptimizerOptions(), sizes.tokens * 208
    start, has_twin = draw.on_host(numel, std=0.02).to(draw.device), uses_twin("adam", draw.device)

    def movement(format: Format, gradient_dtype: torch.dtype) -> Tensor:
        weight = torch.zeros_like(start, dtype=torch.float32 if type(format) is Float32 else torch.bfloat16)
        state = [torch.zeros_like(start, dtype=dtype) for dtype in format.state_dtypes]
        format.write("weight", weight, state, start)
        for number in (1, 2, 3):
            gradient, step = draw(numel).to(gradient_dtype), AdamStep(options, number, 1e-2, gradient_scale=0.5)
            if has_twin:
                format.update_with_twin(weight, gradient, state, step)
            else:
                format.update(weight, gradient, state, step, 0)
        return format.read("weight", weight, state) - start

    exact = Split() if has_twin and draw.dtype == torch.bfloat16 else Float32()
    return {"exact state": movement(exact, torch.float32), COARSE_RESULT: movement(Compact(options), draw.dtype)}


# Its moments have 8 bits, and a difference in fp32's last bit now and then rounds one the other way.
COARSE_RESULT = "compact state"


def _projection(draw: Draw, sizes: Sizes) -> Results:
    """Nothing of ours is compiled for a matmul's shape, so these are small whatever the model."""
    columns, rank = 72, 32  # with fewer values, the error of an adapter's gradient is mostly chance
    trained, adapted = (nn.Linear(columns, rows, bias=False, device="meta") for rows in (24, 136))
    trained.weight, adapted.weight = draw.leaf(24, columns), draw.leaf(136, columns).requires_grad_(False)
    quantized = NF4Linear(columns, 112, nf4.level_pairs(draw.device))
    codes, scales = _quantized(draw, 112, columns)
    quantized.weight_codes = nn.Parameter(codes.view(torch.float32), requires_grad=False)
    quantized.weight_scales = nn.Parameter(scales, requires_grad=False)
    x = draw.leaf(sizes.sequences, sizes.tokens, columns)
    trained.bias = draw.leaf(24)
    inputs: Results = {"x": x, "the weight": trained.weight, "the bias": trained.bias}
    for name, layer in (("LoRA", adapted), ("QLoRA", quantized)):
        add_adapter(layer, rank, alpha=12, dropout=0)
        layer.lora_a = inputs[f"{name}'s A"] = draw.leaf(rank, columns, std=0.2)
        layer.lora_b = inputs[f"{name}'s B"] = draw.leaf(layer.out_features, rank)
    return draw.with_gradients(project(x, adapted, trained, quantized), **inputs)


def _gradient_sum(draw: Draw, sizes: Sizes) -> Results:
    """Laid out as for two ranks. Its reference is the exact sum, since one that is rounded on the way has failed."""
    rows, columns = 24, 40
    memory = torch.full((2, 8 + rows * columns), torch.nan, device=draw.device)
    results = {}
    for name, shards in (("one shard", 0), ("several shards", slice(None))):
        total = memory[:, 8:].unflatten(1, (rows, columns))[shards]
        for is_first in (True, False):
            a = draw(sizes.tokens, 2 * rows).T.unflatten(0, (2, rows))[shards]
            b = draw(sizes.tokens, columns).expand(2, -1, -1)[shards]
            if uses_twin("gradient_sum", draw.device):
                add_product(total, a, b, is_first)
            else:
                total = a.float() @ b.float() + (0 if is_first else total)
        results[name] = total.clone()
    return results


def _packed_positions(sequences: int, tokens: int) -> Tensor:
    longest = tokens - 1 - 3 * torch.arange(sequences).unsqueeze(1) % (tokens - 1)
    return torch.arange(tokens) % longest


def _packed_attention(draw: Draw, sizes: Sizes) -> Results:
    q, k, v = (_heads(draw, sizes, count) for count in (sizes.n_heads, sizes.n_kv_heads, sizes.n_kv_heads))
    positions = _packed_positions(sizes.sequences, sizes.tokens)
    forms = [(positions, None), (positions, 4), (None, 4)] if sizes.has_window else [(positions, None)]
    return draw.with_gradients(
        [causal_attention(q, k, v, *form, sizes.attention_scale) for form in forms], q=q, k=k, v=v
    )


def _short_conv(draw: Draw, sizes: Sizes) -> Results:
    net, tokens = sizes.delta_net or DeltaNetSizes(), 3 * sizes.tokens  # so that rows see those of another tile
    channels, positions = 2 * net.key_width + net.value_width, _packed_positions(sizes.sequences, tokens)
    x, weight = draw.leaf(sizes.sequences, tokens, channels), draw.leaf(channels, net.conv_taps)
    return draw.with_gradients([short_conv(x, weight, positions), short_conv(x, weight.detach())], x=x, weight=weight)


def _gated_delta_rule(draw: Draw, sizes: Sizes) -> Results:
    """On many chunks, which pass a state on. fla tunes its kernels on their first call, which is this one."""
    net, shape = sizes.delta_net or DeltaNetSizes(), (sizes.sequences, 47 * sizes.tokens)
    q, k = (draw.leaf(*shape, net.key_heads, net.key_dim) for _ in range(2))
    v = draw.leaf(*shape, net.value_heads, net.value_dim)
    decay, beta = (draw.leaf(*shape, net.value_heads) for _ in range(2))
    log_decay = -0.02 * decay.float().exp()  # slow enough that a state outlasts its chunk
    out = gated_delta_rule(q, k, v, log_decay, beta.sigmoid(), _packed_positions(*shape))
    return draw.with_gradients([out], q=q, k=k, v=v, decay=decay, beta=beta)


_EXPERTS = 3


def _stack(draw: Draw, sizes: StackSizes) -> ExpertStack:
    """Any bytes are codes. Of FP8's it draws those below 2, and the scales give them signs."""
    stack, std = ExpertStack(_EXPERTS, sizes.inputs, _EXPERTS * sizes.outputs, sizes.has_bias), sizes.inputs**-0.5
    stack.requires_grad_(sizes.is_trained)
    if sizes.codes:
        stack.store_as(sizes.codes, draw.device)
    if sizes.rank:
        stack.add_adapter(sizes.rank, alpha=1.5 * sizes.rank)
    for name, empty in list(stack.named_parameters()):
        if name == "weight_codes":
            values = draw.words(*empty.shape, bytes_in=range(64 if sizes.codes == "fp8" else 256))
        elif name == "weight_scales" and sizes.codes == "mxfp4":
            values = draw.words(*empty.shape, bytes_in=range(least := 124 + round(math.log2(std)), least + 3))
        elif name == "weight_scales":
            values = draw.on_host(*empty.shape, std=2 * std).to(draw.device)
        else:
            values = draw(*empty.shape, std=empty.shape[1] ** -0.5 if empty.ndim > 1 else 1)
        stack.register_parameter(name, nn.Parameter(values, empty.requires_grad))
    return stack


def _experts(draw: Draw, sizes: Sizes) -> Results:
    """The first expert has several tiles of rows, and the second has none."""
    experts, tokens = sizes.experts or ExpertSizes(), 4 * sizes.sequences * sizes.tokens
    first, last = (_stack(draw, each) for each in experts.stacks)
    x, weights = draw.leaf(tokens, first.in_features, std=2), draw.leaf(tokens, experts.top_k)
    routing = Routing.of(2 * (draw.on_host(tokens, experts.top_k) > 1).long().to(draw.device), _EXPERTS)
    rows = first(routing.to_rows(x), routing)
    rows = rows[:, : last.in_features] if experts.gating is None else gate_rows(rows, experts.gating)
    stacks = nn.ModuleDict({"the first stack": first, "the last stack": last})
    trained: Results = {name: each for name, each in stacks.named_parameters() if each.requires_grad}
    return draw.with_gradients([routing.to_tokens(last(rows, routing), weights)], x=x, weights=weights, **trained)


CASES: dict[Twin, Callable[[Draw, Sizes], Results]] = {
    "swiglu": _swiglu,
    "rope": _rope,
    "norm": _norm,
    "loss": _loss,
    "nf4": _nf4,
    "adam": _adam,
    "projection": _projection,
    "gradient_sum": _gradient_sum,
    "packed_attention": _packed_attention,
    "short_conv": _short_conv,
    "gated_delta_rule": _gated_delta_rule,
    "experts": _experts,
}
