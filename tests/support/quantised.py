"""Quantised weights and folders, written from the formats' definitions, each with the values that it stands for."""

import json
import math
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from torchtitan_ext.nn import nf4

FP4_LEVELS = [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


def fp8_settings(block=(128, 128), **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block and list(block), **more}


def bitsandbytes_settings(kind="nf4", **more):
    return {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind, **more}


def in_fp8(name, weight, block=(128, 128)):
    """The tensors that a folder has in the weight's place, and their values in fp32."""
    (rows, columns), (height, width) = weight.shape[-2:], block
    codes, values = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(*weight.shape[:-2], math.ceil(rows / height), math.ceil(columns / width))
    for i in range(scales.shape[-2]):
        for j in range(scales.shape[-1]):
            place = ..., slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
            scale = weight[place].abs().amax((-2, -1), keepdim=True) / 448
            codes[place], scales[..., i : i + 1, j : j + 1] = weight[place] / scale, scale
            values[place] = codes[place].float() * scale
    return {name: codes, f"{name}_scale_inv": scales}, values


def in_four_bits(name, weight, kind="nf4", block=64, nested=False):
    """As `in_fp8`, in bitsandbytes' format."""
    levels = torch.tensor(nf4.LEVELS if kind == "nf4" else FP4_LEVELS)
    state = {"quant_type": kind, "blocksize": block, "dtype": "float32", "shape": list(weight.shape)}
    codes, absmax = _nearest(weight.flatten(), levels, block)
    pairs = F.pad(codes, (0, len(codes) % 2)).view(-1, 2)
    tensors = {name: (16 * pairs[:, :1] + pairs[:, 1:]).byte(), f"{name}.absmax": absmax, f"{name}.quant_map": levels}
    if nested:
        offset, fine_levels = absmax.mean().item(), torch.linspace(-1, 1, 256) ** 3
        bytes_, scales = _nearest(absmax - offset, fine_levels, 256)
        absmax = fine_levels[bytes_] * scales.repeat_interleave(256)[: len(bytes_)] + offset
        parts = {"absmax": bytes_.byte(), "nested_absmax": scales, "nested_quant_map": fine_levels}
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
    tensors[f"{name}.quant_state.bitsandbytes__{kind}"] = as_bytes(json.dumps(state))
    return tensors, (levels[codes] * absmax.repeat_interleave(block)[: len(codes)]).view(weight.shape)


def _nearest(values, levels, block):
    scales = torch.stack([each.abs().max() for each in values.split(block)])
    normalized = values / scales.repeat_interleave(block)[: len(values)]
    return (normalized[:, None] - levels).abs().argmin(1), scales


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def write_folder(folder, tensors, settings, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps((config or {}) | quantization))
    return folder


def quantised_copy(source, folder, quantize, settings, left_alone=()):
    """A copy of a model with its blocks' matrices quantised, and one with the values that those stand for."""
    config, stored, plain = json.loads((source / "config.json").read_text()), {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        is_quantised = name.endswith("_proj.weight") and not any(part in name for part in left_alone)
        tensors, plain[name] = quantize(name, weight) if is_quantised else ({name: weight}, weight)
        stored |= tensors
    return (
        write_folder(shutil.copytree(source, folder / "quantised"), stored, settings, config),
        write_folder(shutil.copytree(source, folder / "dequantised"), plain, None, config),
    )
