"""Random starting weights that do not depend on how the model is split."""

import hashlib
import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.spec import ParameterSpec

_LEVEL_COUNT = 1 << 16
_VALUES_PER_DRAW = 4  # 16 bits for each value, from a draw of 64
_CHUNK_VALUES = 1 << 16  # small enough to stay in the CPU's cache


def random_stream(seed: int, name: str) -> np.random.PCG64:
    return np.random.PCG64(int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest(), "little"))


class RandomWeights:
    """A `WeightSource` with the distributions that the spec gives, in fp32.

    Each weight has its own random stream, keyed by the seed and its name, in which a reader jumps straight to the
    values that it needs. Sixteen random bits choose one of 65,536 equally likely quantiles of the distribution.
    """

    def __init__(self, args: ModelArgs, seed: int, remark: str = "") -> None:
        self._parameters, self._seed = plain_spec(args).parameters, seed
        self.description = f"random, from seed {seed}{remark}"

    @property
    def origin(self) -> dict[str, Any]:
        matrices = [each for each in self._parameters.values() if len(each.shape) == 2]
        first = next((each for each in matrices if each.block is not None), matrices[0])
        sample = self.read(first.name, Box((0, 0), (1, first.shape[1])))
        fingerprint = hashlib.sha256(sample.bfloat16().float().numpy().tobytes()).hexdigest()[:16]
        return {"kind": "random", "seed": self._seed, "fingerprint": fingerprint}

    def read(self, name: str, box: Box) -> Tensor:
        parameter = self._parameters[name]
        if not parameter.init_std:
            return torch.full(box.sizes, parameter.init_mean, dtype=torch.float32)
        if len(parameter.shape) == 2:
            return self._matrix(parameter, parameter.shape, box)
        rows = self._matrix(parameter, (parameter.shape[0], math.prod(parameter.shape[1:])), _as_rows(box, parameter))
        return rows.view(-1, *parameter.shape[1:])[(slice(None), *box.slices[1:])]

    def _matrix(self, parameter: ParameterSpec, shape: tuple[int, ...], box: Box) -> Tensor:
        levels = _normal_quantiles(parameter.init_mean, parameter.init_std, parameter.init_cutoff_stds or math.inf)
        stream, position = random_stream(self._seed, parameter.name), 0

        out = torch.empty(box.sizes, dtype=torch.float32)
        runs = out.numpy().reshape(1, box.numel) if box.sizes[1] == shape[1] else out.numpy()
        for row, run in enumerate(runs, box.offsets[0]):
            for start in range(0, len(run), _CHUNK_VALUES):
                chunk = run[start : start + _CHUNK_VALUES]
                first_draw, skipped = divmod(row * shape[1] + box.offsets[1] + start, _VALUES_PER_DRAW)
                stream.advance((first_draw - position) % 2**128)  # round the period, to step back to a shared draw
                draws = stream.random_raw(math.ceil((skipped + len(chunk)) / _VALUES_PER_DRAW))
                position = first_draw + len(draws)
                levels.take(draws.view(np.uint16)[skipped : skipped + len(chunk)], out=chunk, mode="wrap")
        return out


def _as_rows(box: Box, parameter: ParameterSpec) -> Box:
    return Box((box.offsets[0], 0), (box.sizes[0], math.prod(parameter.shape[1:])))


@lru_cache(maxsize=4)
def _normal_quantiles(mean: float, std: float, cutoff_stds: float) -> np.ndarray:
    midpoints = (2 * torch.arange(_LEVEL_COUNT, dtype=torch.float64) + 1) / _LEVEL_COUNT - 1
    return (torch.erfinv(midpoints * math.erf(cutoff_stds / math.sqrt(2))) * math.sqrt(2) * std + mean).float().numpy()
