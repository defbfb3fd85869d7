"""Compiles, with no GPU, every kernel that the twins launch.

    python -m tests.support.triton_compiler 86    # prints them as JSON

Launches take Triton's own path as far as the finished binary, so what it specialises on is what it would on a GPU.
"""

import importlib
import json
import pkgutil
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from torchtitan_ext.kernels import triton as sources
from torchtitan_ext.kernels.twins import TWINS, using_twins, wanted_twins
from torchtitan_ext.training.selfcheck.cases import CASES, Draw, Sizes

LLAMA_8B = {"dim": 4096, "ffn_dim": 14336, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128, "vocab_size": 128256}
AWKWARD = {"dim": 33, "ffn_dim": 33, "n_heads": 1, "n_kv_heads": 1, "head_dim": 6, "vocab_size": 8201}
GEMMA = {"is_gelu": True, "qk_norm": True, "zero_centered_norms": True}


def compile_in_place_of_launching(capability):
    """Returns the names and binaries by their hashes, as they come."""
    target, binaries = GPUTarget("cuda", capability, 32), {}
    answers = {"get_current_device": 0, "get_current_stream": 0, "get_current_target": target}
    driver = types.SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()})
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            binaries[binary.hash] = f"{kernel.fn.__module__.rpartition('.')[2]}.{binary.name}", binary

        return launch

    KernelInterface.__getitem__ = compile_only
    return binaries


def main(capability):
    binaries = compile_in_place_of_launching(capability)

    def compiled_by(dtype, **sizes):
        known, cpu = set(binaries), torch.device("cpu")
        for twin in wanted_twins("triton", "cpu", TWINS):
            with using_twins([twin], cpu):
                CASES[twin](Draw(cpu, dtype), Sizes(**sizes))
        return [
            {"name": name, "cubin_bytes": len(binary.asm["cubin"]), "is_vectorised": ".v4.b32" in binary.asm["ptx"]}
            for key, (name, binary) in binaries.items()
            if key not in known
        ]

    counts = [{"sequences": 1, "tokens": 2}, {"sequences": 1, "tokens": 16}, {"sequences": 3, "tokens": 7}]
    report = {
        "8B": compiled_by(torch.bfloat16, **LLAMA_8B),
        "other token counts": [new for count in counts for new in compiled_by(torch.bfloat16, **LLAMA_8B, **count)],
        "awkward": compiled_by(torch.float32, **AWKWARD) + compiled_by(torch.bfloat16, **AWKWARD, **GEMMA),
    }
    # What is launched has constants among its arguments, and nothing to return.
    report["kernels"] = [
        f"{module}.{name}"
        for _, module, _ in pkgutil.iter_modules(sources.__path__)
        for name, value in vars(importlib.import_module(f"{sources.__name__}.{module}")).items()
        if isinstance(value, triton.JITFunction) and any(parameter.is_constexpr for parameter in value.params)
        if value.signature.return_annotation is None
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
