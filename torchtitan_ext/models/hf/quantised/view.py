"""A quantised folder's tensors, as an unquantised folder would have them."""

from torchtitan_ext.errors import UserError
from torchtitan_ext.models.hf.hub import ModelFiles, read_json
from torchtitan_ext.models.hf.quantised.bitsandbytes import bitsandbytes_view
from torchtitan_ext.models.hf.quantised.fp8 import fp8_view
from torchtitan_ext.models.hf.quantised.mxfp4 import mxfp4_view
from torchtitan_ext.models.hf.quantised.settings import read_quantization
from torchtitan_ext.models.hf.tensor_files import StoredTensor


def plain_view(stored: dict[str, StoredTensor], files: ModelFiles) -> dict[str, StoredTensor]:
    """Each quantised weight has its plain name and shape, and its scales are gone. Its parts may be in any file."""
    config = read_json(path) if (path := files.find("config.json")) else {}
    try:
        quantization = read_quantization(config)
    except UserError as reason:
        raise UserError(f"{files.location} cannot be loaded: {reason}.") from None
    if quantization is None:
        return stored
    try:
        if quantization.format == "fp8":
            return fp8_view(stored, quantization.block)
        return mxfp4_view(stored) if quantization.format == "mxfp4" else bitsandbytes_view(stored)
    except UserError as fault:
        raise UserError(
            f"{files.location} cannot be dequantised: {fault}. Download it again, with the config.json that belongs "
            "to these weights."
        ) from None
