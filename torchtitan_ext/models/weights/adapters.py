"""Starting values for the parameters that LoRA and QLoRA add to a model."""

from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.weights import Derived, WeightSource
from torchtitan_ext.models.weights.random import random_stream
from torchtitan_ext.models.weights.stored_codes import codes_of
from torchtitan_ext.nn import nf4


class AdaptedWeights(Derived):
    """Like the model's own, these values do not depend on how it is split."""

    def __init__(
        self,
        base: WeightSource,
        args: ModelArgs,
        seed: int,
        trained_rows: Mapping[str, Sequence[int]] | None = None,
        kept: Container[str] = (),
    ) -> None:
        """`kept` names the weights whose codes and scales are the base's own."""
        super().__init__(base)
        self._kept = kept
        self._shapes, self._seed, self._trained_rows = plain_spec(args).shapes, seed, trained_rows or {}
        self._scales_of = ""  # the weight that was quantised last
        self._scales: dict[int, Tensor] = {}  # of its chunks, by their first rows

    def read(self, name: str, box: Box) -> Tensor:
        layer, _, kind = name.rpartition(".")
        match kind:
            case "lora_a":
                return self._uniform(name, box)
            case "lora_b":
                return torch.zeros(box.sizes)
            case "token_rows":
                ids, row = self._trained_rows[layer][box.slices[0]], Box((0, box.offsets[1]), (1, box.sizes[1]))
                return torch.cat([self._base.read(f"{layer}.weight", row.narrow(0, token, 1)) for token in ids])
            case "weight_codes" if f"{layer}.weight" in self._kept:
                return codes_of(self._base, f"{layer}.weight").codes(box).view(torch.float32)
            case "weight_scales" if f"{layer}.weight" in self._kept:
                return codes_of(self._base, f"{layer}.weight").scales(box)
            case "weight_codes" | "weight_scales":
                return self._quantized(f"{layer}.weight", box, kind)
            case _:
                return self._base.read(name, box)

    def _uniform(self, name: str, box: Box) -> Tensor:
        """Within one over the root of the input width, as PEFT starts."""
        rows, columns = box.slices[0].stop, box.sizes[1]
        values = np.random.Generator(random_stream(self._seed, name)).uniform(-1, 1, (rows, columns)) / columns**0.5
        return torch.from_numpy(values[box.slices]).float()

    def _quantized(self, name: str, box: Box, kind: str) -> Tensor:
        """Codes and scales come from one read of the base. The scales, an eighth of the bytes, wait for their turn."""
        rows = Box.whole(self._shapes[name]).narrow(0, box.offsets[0], box.sizes[0])
        if self._scales_of != name:
            self._scales_of, self._scales = name, {}
        if kind == "weight_scales" and (scales := self._known_scales(box.slices[0])) is not None:
            return scales
        # While the threads quantise one chunk, this one reads the next.
        with ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="quantize") as pool:
            chunks = rows.row_chunks(max(box.numel, 1 << 18))
            pending = [pool.submit(nf4.quantize, self._base.read(name, chunk)) for chunk in chunks]
        codes, scales = (torch.cat(parts) for parts in zip(*(chunk.result() for chunk in pending), strict=True))
        self._scales[box.offsets[0]] = scales
        return scales if kind == "weight_scales" else codes.view(torch.float32)  # as `NF4Linear` holds them

    def _known_scales(self, rows: slice) -> Tensor | None:
        parts, row = [], rows.start
        for first, scales in sorted(self._scales.items()):
            if first <= row < min(first + len(scales), rows.stop):
                parts.append(scales[row - first : rows.stop - first])
                row += len(parts[-1])
        return torch.cat(parts) if parts and row == rows.stop else None
