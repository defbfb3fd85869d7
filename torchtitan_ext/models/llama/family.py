"""Llama is the shared block as it comes. Imports no torch."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from torchtitan_ext.models.args import ModelArgs, RopeScaling, Scaling
from torchtitan_ext.models.hf.settings import Settings
from torchtitan_ext.models.llama import flavors
from torchtitan_ext.models.standard import StandardFamily

if TYPE_CHECKING:
    from torchtitan_ext.models.decoder import Decoder

logger = logging.getLogger(__name__)


class LlamaFamily(StandardFamily):
    flavor_name, published = staticmethod(flavors.flavor_name), staticmethod(flavors.published)
    flavors = flavors.FLAVORS
    model_types, hf_class = ("llama",), "LlamaForCausalLM"
    hf_defaults = {"max_position_embeddings": 2048}
    hf_required = {key: allowed for key, allowed in StandardFamily.hf_required.items() if key != "attention_dropout"}
    reads_torchtitan_checkpoints = True

    def module(self, args: ModelArgs) -> Decoder:
        from torchtitan_ext.models.llama.model import Llama

        return Llama(args)

    def rope_scaling(self, args: ModelArgs, factor: float) -> Scaling:
        return RopeScaling(factor)

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        """Saved runs must resume as they began: without attention's dropout, and training the padding token's row."""
        if dropout := settings.get("attention_dropout"):
            logger.warning("config.json sets attention_dropout to %s, which is not applied.", dropout)
        return replace(args, padding_id=None)
