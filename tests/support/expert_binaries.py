"""Compiles, with no GPU, each tile of the experts' kernels that a shipped config may use.

python -m tests.support.expert_binaries 86 [CONFIG ...]    # prints what each binary needs, as JSON
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton

from tests.support import REPOSITORY
from tests.support.triton_compiler import compile_in_place_of_launching
from torchtitan_ext.config.load import find_config, load_config
from torchtitan_ext.extension import described_spec
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.kernels.triton import grouped_matmul
from torchtitan_ext.kernels.twins import using_twins
from torchtitan_ext.models.families import family_named
from torchtitan_ext.models.kernel_sizes import Sizes, with_stacks_of
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.training.selfcheck.cases import CASES, Draw

CPU = torch.device("cpu")


class _Zeros(Draw):
    def on_host(self, *shape, std=1.0):
        return torch.zeros(shape, dtype=self.dtype).float()


def _try_each(problem, tiles, device, trial):
    for tile in tiles:
        trial()(tile)
    return tiles[0]


def _needs(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    needs = {"registers": registers, "stack_bytes": stack_bytes, "shared_bytes": binary.metadata.shared}
    return needs | {
        "uses_tensor_cores": "mma" in binary.asm["ptx"],
        "constants": list(binary.src.constants.values())[-10:],
    }


def main(capability, names):
    binaries, report = compile_in_place_of_launching(capability), []
    for name in names or sorted(path.stem for path in (REPOSITORY / "train_configs").glob("*.toml")):
        config = load_config(find_config(name), [], BUILT_IN)
        model = model_to_plan(config)
        if not (experts := family_named(model.family).kernel_sizes(model, 1, 1)[0].experts):
            continue
        sizes = Sizes(sequences=1, tokens=1, experts=with_stacks_of(described_spec(config, model), experts))
        binaries.clear()
        with using_twins(["experts"], CPU), patch.multiple(grouped_matmul, quickest=_try_each, _TRIAL_EXPERTS=1):
            CASES["experts"](_Zeros(CPU, torch.bfloat16), sizes)
        report += [{"config": name, "name": kernel, **_needs(binary)} for kernel, binary in binaries.values()]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
