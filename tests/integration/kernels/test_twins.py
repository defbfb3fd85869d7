"""Each twin against its reference: in Triton's interpreter, and with --gpu on CUDA."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.support import REPOSITORY
from tests.support.optimizer import Stored, gradients, starting_weights
from tests.support.ranks import on_ranks
from tests.support.training import relative_error, triton_enabled
from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.kernels import adam, loss, norm, rope, swiglu
from torchtitan_ext.kernels.nf4 import dequantize_nf4
from torchtitan_ext.kernels.operators import BODIES
from torchtitan_ext.kernels.twins import TWINS, using_twins
from torchtitan_ext.machine.device import select_device
from torchtitan_ext.nn import nf4
from torchtitan_ext.nn.cross_entropy import cross_entropy_and_gradient, cross_entropy_in_place
from torchtitan_ext.nn.fp8 import FP8Linear
from torchtitan_ext.nn.projection import Float8Linear
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.formats import Compact, Float32, Split
from torchtitan_ext.training.selfcheck import comparison
from torchtitan_ext.training.selfcheck.cases import CASES, COARSE_RESULT, Draw, Sizes

pytest.importorskip("triton")

CPU = torch.device("cpu")
AWKWARD = {"dim": 75, "ffn_dim": 2101, "n_heads": 3, "n_kv_heads": 3, "head_dim": 10, "vocab_size": 8201}


def _in_triton(function, *args):
    """With a GPU's tiles, so that a test's small tensors span several."""
    from torchtitan_ext.kernels.triton import tiles

    with triton_enabled(), patch.object(tiles, "TILE_NUMEL", 2048):
        return function(select_device("auto", 0), *args)


def in_triton(function, *args, device="cpu"):
    return on_ranks(1, _in_triton, function, *args, device=device)[0]


class Strided(Draw):
    """Every input is a transposed part of a larger tensor, at an odd offset."""

    def __call__(self, *shape, std=1.0):
        values = super().__call__(*shape, std=std)
        if values.ndim == 1:
            return values
        larger = torch.full([size + 3 for size in reversed(shape)], torch.nan, dtype=self.dtype, device=self.device)
        return larger[(slice(1, -2),) * values.ndim].permute(*reversed(range(values.ndim))).copy_(values)


def _errors(device, twin):
    sizes = Sizes(
        **AWKWARD | ({"head_dim": 24, "n_kv_heads": 1} if "attention" in twin else {}), sequences=3, tokens=13
    )
    # The reference's complex numbers, and a sum of matmuls, have layouts of their own.
    draws = [Draw] if twin in ("rope", "gradient_sum") else [Draw, Strided]
    errors = {}
    for draw in draws:
        for dtype in (torch.float32, torch.bfloat16):
            with patch.object(comparison, "Draw", draw):
                errors[dtype, draw.__name__] = comparison.measure_errors(twin, device, dtype, sizes)
    return errors


@pytest.mark.parametrize("twin", TWINS)
def test_a_twin_matches_its_reference_forward_and_backward(twin, accelerator):
    measured = in_triton(_errors, twin, device=accelerator())
    for (dtype, layout), errors in measured.items():
        for name, error in errors.items():
            # The values are the same in each layout. On strided ones torch's attention would compute in fp32, and its
            # linear rounds once more before it adds a bias.
            of_reference = max(error.reference, measured[dtype, "Draw"][name].reference)
            bound = 1e-5 if dtype == torch.float32 else max(1.1 * of_reference, 1e-5)
            if name != COARSE_RESULT:  # compared bit by bit below
                assert error.twin <= bound, (name, dtype, layout, error)


def _rotations_of_strided_heads(device):
    draw = Strided(device, torch.bfloat16)
    x, turn = draw(2, 5, 3, 10), Strided(device, torch.float32)(2, 5, 5, 2)
    return [rope.Rotate.apply(*inputs).cpu() for inputs in ((x, turn), (x.contiguous(), turn.contiguous()))]


def test_rope_reads_strided_inputs(accelerator):
    assert torch.equal(*in_triton(_rotations_of_strided_heads, device=accelerator()))


def _losses_of_hard_rows(device):
    logits = torch.randn(4, 9000, generator=torch.Generator().manual_seed(0))
    logits[0] += 3e4
    logits[1, :8500] = -torch.inf  # more than the first pass of the loop sees
    logits[2] = torch.nan
    labels, scale = torch.tensor([5, 8999, -100, 0]), torch.ones((), device=device)
    trained = labels >= 0
    exact = logits[trained].double().requires_grad_()
    expected = F.cross_entropy(exact, labels[trained], reduction="sum")
    expected.backward()
    with using_twins(["loss"], device):
        logits, labels = logits.to(device), labels.to(device)
        kept = logits.clone()
        cross_entropy_and_gradient(kept, labels, scale, None)
        assert torch.equal(kept.nan_to_num(), logits.nan_to_num()), "a wrapper of the loss may read the logits again"
        value, gradient = cross_entropy_in_place(logits, labels, scale, None)
    assert gradient.data_ptr() == logits.data_ptr()
    return value.item(), expected.item(), gradient.cpu(), exact.grad


def test_the_loss_leaves_its_gradient_in_the_logits_whatever_their_size(accelerator):
    value, expected, gradient, exact = in_triton(_losses_of_hard_rows, device=accelerator())
    assert value == pytest.approx(expected, abs=2**-8)  # fp32's spacing at 3e4
    assert relative_error(gradient[[1, 3]], exact[1:]) < 1e-5 and relative_error(gradient[0], exact[0]) < 1e-3
    assert not gradient[2].any()


def _dequantized_both_ways(device):
    results = []
    for columns in (64, 150, 1, 4160):
        parts = [part.to(device) for part in nf4.quantize(torch.randn(37, columns))]
        for dtype in (torch.float32, torch.bfloat16):
            with using_twins(["nf4"], device):
                ours = nf4.dequantize(*parts, columns, dtype=dtype)
            results.append((ours.cpu(), nf4.dequantize(*parts, columns, dtype=dtype).cpu()))
    return results


def test_nf4_is_dequantised_bit_for_bit(accelerator):
    assert all(torch.equal(*pair) for pair in in_triton(_dequantized_both_ways, device=accelerator()))


def _one_update_by_the_twin_and_by_the_host(device):
    results = []
    for name in ("AdamW", "Adam"):
        options = OptimizerOptions(name=name)
        for format in (Float32(), Split(), Compact(options)):
            stored = Stored(format, starting_weights())
            for number, gradient in enumerate(gradients(9), 1):
                stored.update(gradient.float(), AdamStep(options, number, 1e-3, 0.5))
            weight, *state = (array.to(device, copy=True) for array in (stored.weight, *stored.state))
            step = AdamStep(options, 11, 1e-3, 0.7)  # its seed has the top bit set
            gradient = gradient.float() if type(format) is Float32 else gradient
            stored.update(gradient, step)
            format.update_with_twin(weight, gradient.to(device), state, step)
            results.append((stored, weight.cpu(), [array.cpu() for array in state]))
    return results


def test_adam_on_the_device_follows_the_hosts_kernel(accelerator):
    for on_host, weight, state in in_triton(_one_update_by_the_twin_and_by_the_host, device=accelerator()):
        assert relative_error(on_host.format.read("weight", weight, state), on_host["weight"]) < 2e-6
        if isinstance(on_host.format, Compact):  # with the same noise, only a last bit on a boundary can differ
            assert (state[0] != on_host.state[0]).float().mean() < 0.01
        else:
            assert max(map(relative_error, state[-2:], on_host.state[-2:])) < 1e-6


def _ends_of_huge_and_small(device):
    """Each operator on more than 2^31 values, and on their last rows alone. The pages before are never touched."""
    from triton.runtime import interpreter

    width, last_rows, bf16 = 2048, 8, torch.bfloat16
    rows = 2**31 // (width // 2) + 2 * last_rows  # NF4's bytes pass the limit too
    ends = {}

    def matrices(rows):
        def make(name, columns=width, dtype=bf16):
            whole = torch.empty(rows, columns, dtype=dtype)
            whole[-last_rows:] = ends.setdefault(name, torch.rand(last_rows, columns) * 100)
            return whole

        return make

    def updated(operator, *arrays_and_numbers):
        operator(*(a.view(-1) if isinstance(a, torch.Tensor) else a for a in arrays_and_numbers))
        return arrays_and_numbers[0]

    def gradient_of(logits, labels):
        loss._logits_to_gradient(logits, labels, 0, loss._logit_statistics(logits, labels, 0)[0], torch.ones(()))
        return logits

    weight, turn, numbers = torch.rand(width).to(bf16), torch.rand(last_rows, 32, 2), [0.5] * 8
    operators = {
        "swiglu": lambda m: swiglu._swiglu(m("a"), m("b"), False),
        "swiglu backward": lambda m: swiglu._swiglu_backward(m("c"), m("a"), m("b"), False)[0],
        "rope": lambda m: rope._rotate(m("a").view(-1, last_rows, 32, 64), turn, False).view(-1, width),
        "norm": lambda m: norm._add_rms_norm(m("a"), m("b"), weight, 1e-5)[1],
        "norm backward": lambda m: norm._rms_norm_backward(m("c"), m("b"), m("a"), weight, 1e-5, True)[0],
        "loss": lambda m: gradient_of(m("a"), m("labels", 1, torch.int64).view(-1)),
        "nf4": lambda m: dequantize_nf4(
            m("codes", width // 2, torch.uint8), m("scales", 32, torch.float32), nf4.level_pairs(CPU), width, bf16
        ),
        "adam": lambda m: updated(adam.adam_exact, m("a"), m("b"), m("r", dtype=torch.int16), m("c"), m("d"), numbers),
    }
    expected = {name: run(matrices(last_rows)) for name, run in operators.items()}

    start, builder, skipped = interpreter.GridExecutor.__init__, interpreter.interpreter_builder, [0]

    def only_the_last_programs(executor, function, names, grid, *more):
        skipped[0] = grid[0] - last_rows
        start(executor, function, names, (last_rows, *grid[1:]), *more)

    interpreter.GridExecutor.__init__ = only_the_last_programs
    builder.set_grid_idx = lambda x, y, z: setattr(builder, "grid_idx", (skipped[0] + x, y, z))
    return {name: (run(matrices(rows))[-last_rows:].clone(), expected[name]) for name, run in operators.items()}


def test_offsets_hold_past_two_to_the_31st():
    for name, (huge, small) in in_triton(_ends_of_huge_and_small).items():
        assert small.any() and torch.equal(huge, small), name


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles_for_a_gpu_and_only_once_for_any_number_of_tokens(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_compiler", str(capability)]
    result = subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    for sizes in ("8B", "awkward"):
        assert {kernel["name"] for kernel in report[sizes] if kernel["cubin_bytes"]} == set(report["kernels"])
    assert all(kernel["is_vectorised"] for kernel in report["8B"])
    assert report["other token counts"] == []


def _call_the_operators_that_have_no_twin(device):
    with using_twins([], device):
        CASES["experts"](Draw(device, torch.bfloat16), Sizes())
    FP8Linear(200, 3).to_empty(device=device).dequantize(torch.bfloat16)
    x = torch.ones(5, 200, dtype=torch.bfloat16, device=device, requires_grad=True)
    Float8Linear(200, 3, None, "emulated").to_empty(device=device)(x).sum().backward()


def _mismatched_fakes(device):
    """The planner and torch.compile believe an operator's fake form."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only

    seen, mismatched = set(), []

    def forms(results):
        return [(x.shape, x.stride(), x.dtype) for x in tree_leaves(results) if x is not None]

    class Comparing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            results = operator(*args, **kwargs or {})
            if operator in BODIES:
                seen.add(operator)
                if forms(operator(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args))) != forms(results):
                    mismatched.append(operator.name())
            return results

    with Comparing(), using_twins(TWINS, device):
        for case in CASES.values():
            case(Draw(device, torch.bfloat16), Sizes(vocab_size=99))
        _call_the_operators_that_have_no_twin(device)
    return mismatched + [operator.name() for operator in BODIES.keys() - seen]


def test_each_operators_fake_form_has_its_shapes_and_strides(accelerator):
    assert in_triton(_mismatched_fakes, device=accelerator()) == []
