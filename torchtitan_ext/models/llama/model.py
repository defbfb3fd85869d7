"""Llama's module."""

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.block import Block
from torchtitan_ext.models.decoder import Decoder


class Llama(Decoder):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args, (Block(args, layer) for layer in range(args.n_layers)))
