"""The experts' twins in Triton's interpreter, and with --gpu on CUDA: each storage, activation and kind of routing."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.integration.kernels.test_twins import in_triton
from tests.support import REPOSITORY
from tests.support.exhaustive import if_exhaustive
from tests.support.training import relative_error
from torchtitan_ext.kernels.gating import Gating
from torchtitan_ext.kernels.grouped_matmul import add_grouped_product, grouped_matmul
from torchtitan_ext.models.kernel_sizes import ExpertSizes, Sizes, StackSizes
from torchtitan_ext.nn import fp8, mxfp4, nf4
from torchtitan_ext.nn.experts import Routing
from torchtitan_ext.training.selfcheck.comparison import measure_errors

pytest.importorskip("triton")


def _layer(gating, top_k=3, dim=160, width=96, **how):
    return ExpertSizes(top_k, gating, (StackSizes(dim, 2 * width, **how), StackSizes(width, dim, **how)))


LAYERS = {
    "in full, at awkward sizes": _layer(Gating(is_gelu=True), dim=75, width=21, has_bias=True),
    "as gpt-oss": _layer(Gating(True, False, 1.702, 1.5, 1.0), codes="mxfp4", is_trained=False, has_bias=True, rank=20),
    "FP8": _layer(Gating(limit=2.0), top_k=1, codes="fp8", is_trained=False),
    "frozen, with no gate": _layer(None, is_trained=False, rank=9),
}


def _errors(device, experts):
    sizes = Sizes(sequences=1, tokens=13, experts=experts)
    return {dtype: measure_errors("experts", device, dtype, sizes) for dtype in (torch.float32, torch.bfloat16)}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_matches_its_reference(name, accelerator):
    for dtype, errors in in_triton(_errors, LAYERS[name], device=accelerator()).items():
        for result, error in errors.items():
            assert error.twin <= (1e-5 if dtype == torch.float32 else 1.1 * error.reference), (result, dtype, error)


def _weights_as_the_matmul_reads_them(device):
    """The product with an identity is the weight itself. Each byte is in it as a code, but for FP8's NaNs."""
    codes = (torch.arange(6 * 128) * 7 % 256).to(torch.uint8).view(6, 128)
    finite, scales = codes.where(codes % 128 != 127, 0), torch.randn(6, 4)
    exponents, bounds = torch.randint(100, 150, (6, 8), dtype=torch.uint8), torch.tensor([0, 3, 6], dtype=torch.int32)
    formats = [
        (nf4.dequantize(codes, scales, 250), codes, scales, torch.tensor(nf4.LEVELS)),
        (mxfp4.dequantize(codes, exponents), codes, exponents, None),
        (fp8.dequantize(finite, scales[:, :1], 120), finite, scales[:, :1], None),
    ]
    pairs = []
    for expected, *stored in formats:
        stack, *scaling = (each if each is None else each.to(device) for each in stored)
        x = torch.eye(3, dtype=torch.bfloat16, device=device).repeat(2, 1)
        found = grouped_matmul(x, stack, bounds.to(device), expected.shape[1], True, *scaling, None, None, None)
        pairs.append((found.cpu(), expected.bfloat16()))
    return pairs


def test_codes_are_dequantised_bit_for_bit(accelerator):
    assert all(torch.equal(*pair) for pair in in_triton(_weights_as_the_matmul_reads_them, device=accelerator()))


def _products(device, loads, shards):
    generator, outputs, inputs = torch.Generator().manual_seed(0), 5, 7
    owners = torch.arange(len(loads)).repeat_interleave(torch.tensor(loads))
    x, grad = (torch.randn(len(owners), width, generator=generator) for width in (inputs, outputs))
    stack = torch.randn(len(loads), outputs, inputs, generator=generator)
    bounds = Routing.of(owners.view(-1, 1).to(device), len(loads)).bounds
    found = grouped_matmul(x.to(device), stack.flatten(0, 1).to(device), bounds, inputs, False, *[None] * 5)
    yield found.cpu(), torch.einsum("roi,ri->ro", stack[owners], x)

    shard_numel = -(-len(loads) * outputs // shards) * inputs
    memory = torch.full((shards, 3 + shard_numel), torch.nan, device=device)
    for overwrite in (True, False):
        add_grouped_product(memory[:, 3:], grad.to(device), x.to(device), bounds, overwrite)
    assert memory[:, :3].isnan().all() and memory[:, 3:].flatten()[stack.numel() :].isnan().all()
    expected = torch.zeros_like(stack).index_add_(0, owners, grad[:, :, None] * x[:, None])
    yield memory[:, 3:].flatten()[: stack.numel()].cpu(), 2 * expected.flatten()


def _all_products(device, routings):
    return [pair for loads, shards in routings for pair in _products(device, loads, shards)]


def test_any_routing_is_multiplied_and_summed_into_any_shards(accelerator):
    routings = [([0, 0, 200], 2), ([64, 0, 128, 1, 0], 3), ([1], 1), ([63, 2, 63, 65], 1)]
    routings += if_exhaustive(([0] * 255 + [70, 3, 0, 65], 4))  # more experts than a program looks at in one go
    for found, expected in in_triton(_all_products, routings, device=accelerator()):
        assert relative_error(found, expected) < 1e-6


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [86, 89, 90, 120])
def test_every_tile_compiles_without_spills_at_the_shipped_configs_shapes(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.expert_binaries", str(capability)]
    result = subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    binaries = json.loads(result.stdout)
    assert len({each["config"] for each in binaries}) == 6
    assert [each for each in binaries if each["stack_bytes"] or each["shared_bytes"] > 99 * 1024] == []
    assert all(each["uses_tensor_cores"] for each in binaries if each["name"].startswith("grouped_matmul"))
