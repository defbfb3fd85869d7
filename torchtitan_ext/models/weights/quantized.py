"""The codes and scales of frozen weights that are quantised while they are read."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.weights import Derived, WeightSource


class QuantizedWeights(Derived):
    """`quantize` takes whole rows, so the values do not depend on how the model is split."""

    def __init__(
        self, base: WeightSource, args: ModelArgs, quantize: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__(base)
        self._shapes, self._quantize = plain_spec(args).shapes, quantize
        self._scales_of = ""  # the weight that was quantised last
        self._scales: dict[int, Tensor] = {}  # of its chunks, by their first rows

    def read(self, name: str, box: Box) -> Tensor:
        layer, _, kind = name.rpartition(".")
        if kind not in ("weight_codes", "weight_scales"):
            return self._base.read(name, box)
        return self._quantized(f"{layer}.weight", box, kind)[:, box.slices[1]]

    def _quantized(self, name: str, box: Box, kind: str) -> Tensor:
        """Codes and scales come from one read of the base. The scales, which are small, wait for their turn."""
        rows = Box.whole(self._shapes[name]).narrow(0, box.offsets[0], box.sizes[0])
        if self._scales_of != name:
            self._scales_of, self._scales = name, {}
        if kind == "weight_scales" and (scales := self._known_scales(box.slices[0])) is not None:
            return scales
        # While the threads quantise one chunk, this one reads the next.
        with ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="quantize") as pool:
            chunks = rows.row_chunks(max(box.numel, 1 << 18))
            pending = [pool.submit(self._quantize, self._base.read(name, chunk)) for chunk in chunks]
        codes, scales = (torch.cat(parts) for parts in zip(*(chunk.result() for chunk in pending), strict=True))
        self._scales[box.offsets[0]] = scales
        return scales if kind == "weight_scales" else codes.view(torch.float32)  # as the layers hold them

    def _known_scales(self, rows: slice) -> Tensor | None:
        parts, row = [], rows.start
        for first, scales in sorted(self._scales.items()):
            if first <= row < min(first + len(scales), rows.stop):
                parts.append(scales[row - first : rows.stop - first])
                row += len(parts[-1])
        return torch.cat(parts) if parts and row == rows.stop else None
