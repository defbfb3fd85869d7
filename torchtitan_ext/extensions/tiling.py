"""Tiles, for long sequences."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchtitan_ext.config.strategy import Lever
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension, JobInfo, Policies, option

if TYPE_CHECKING:
    from torchtitan_ext.models.decoder import Decoder


class Tiling(Extension):
    """Run the MLP and the norms on part of the sequence at a time."""

    tile_tokens: int | None = option(
        "training.tile_tokens",
        None,
        "Run MLP and norms on this many tokens at a time, and again in backward.",
        gt=0,
        lever=Lever("tile_tokens", "the MLP holds one tile's temporaries at a time"),
    )

    def contribute(self, policies: Policies, job: JobInfo) -> None:
        if self.tile_tokens is not None:
            policies.transforms["checkpoint"].append(self._tile)
            policies.reuses_block_weights = True

    def _tile(self, model: Decoder) -> None:
        from torchtitan_ext.nn.mixin import mix_in
        from torchtitan_ext.nn.recompute import Tiled, TiledMLP

        for block in model.blocks:
            if not callable(getattr(type(block), "mlp", None)):
                raise UserError(
                    f"training.tile_tokens needs blocks that have a method `mlp`, and {type(block).__name__} has none. "
                    "Use --training.tile_tokens none."
                )
            for name in getattr(block, "per_token_modules", ()):
                mix_in(block.get_submodule(name), Tiled, tile_tokens=self.tile_tokens)
            mix_in(block, TiledMLP, tile_tokens=self.tile_tokens)
