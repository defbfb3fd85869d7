"""Imported once by the process that test ranks are forked from. It must start no thread and touch no device."""

import gc
import importlib
import os
from contextlib import suppress
from unittest.mock import patch

# Triton decides as it is imported whether it interprets, and torch._dynamo imports it.
if os.environ.get("TESTS_ON_GPU") != "1":
    with suppress(ImportError), patch.dict(os.environ, TRITON_INTERPRET="1"):
        from torchtitan_ext.kernels.triton import adam, loss, nf4, norm, rope, short_conv, swiglu  # noqa: F401

import torch
import torch._dynamo
import torch.distributed.pipelining

import torchtitan_ext.engine.fast.engine
import torchtitan_ext.training.trainer  # noqa: F401
from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.data.text import windows
from torchtitan_ext.extensions.float8 import _import_torchao_quietly
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.formats import Split

torch.set_num_threads(1)
if os.environ.get("TESTS_ON_GPU") != "1":  # it counts the GPUs, after which a forked process can use none
    _import_torchao_quietly()
    # Seconds in each rank that compiles, or that has a model of transformers.
    for _name in ("torch._inductor.compile_fx", "transformers.models.llama.modeling_llama", "peft"):
        with suppress(ImportError):
            importlib.import_module(_name)
windows._CHARS_PER_CALL = 4096  # a tiny run would tokenize thirty times the text that it reads

# Numba's first call takes a second.
_weight, *_state = (torch.zeros(1, dtype=dtype) for dtype in (torch.bfloat16, *Split.state_dtypes))
Split().update(_weight, _weight.clone(), _state, AdamStep(OptimizerOptions(), 1, 0.0), 0)

gc.set_threshold(100_000)
gc.freeze()  # or each rank's first collection would copy every page that it shares with this process
