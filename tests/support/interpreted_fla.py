"""fla's kernels for the gated delta rule, made to run in Triton's interpreter, against our reference.

    python -m tests.support.interpreted_fla float32 32    # the dtype and the heads' width; prints the errors as JSON

It shows that we call them rightly, and how much they round. The interpreter cannot multiply in bf16, but float16 rounds
at the same places, an eighth as much.
"""

import json
import os
import sys
import warnings
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from torchtitan_ext.models.kernel_sizes import DeltaNetSizes, Sizes
from torchtitan_ext.nn import delta_rule
from torchtitan_ext.training.selfcheck.comparison import measure_errors


def import_fla():
    construct = Autotuner.__init__

    def with_one_config(tuner, *arguments, **options):
        construct(tuner, *arguments, **options)
        tuner.configs = tuner.configs[:1]  # nothing can be timed

    with patch.object(Autotuner, "__init__", with_one_config), warnings.catch_warnings(action="ignore"):
        import fla.ops.gated_delta_rule  # noqa: F401
        from fla.ops.common import chunk_delta_h
    # Its loops call a method of their counter, which in the interpreter is Python's int.
    chunk_delta_h.range = lambda *bounds: (tl.full([], count, tl.int32) for count in range(*bounds))


def main(dtype, width):
    import_fla()
    sizes = Sizes(tokens=3, delta_net=DeltaNetSizes(1, width, 2, width))
    with patch.object(delta_rule, "fla_takes", lambda *_: True):
        errors = measure_errors("gated_delta_rule", torch.device("cpu"), dtype, sizes)
    print(json.dumps({name: error.twin for name, error in errors.items()}))


if __name__ == "__main__":
    main(getattr(torch, sys.argv[1]), int(sys.argv[2]))
