"""A quantised folder reads as the weights that transformers or bitsandbytes dequantises."""

import json
import math
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.quantised import (
    as_bytes,
    bitsandbytes_settings,
    fp8_settings,
    in_four_bits,
    in_fp8,
    write_folder,
)
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.as_stored import keep_as_stored, kept_names
from torchtitan_ext.models.families import args_from_json, family_named, plain_spec
from torchtitan_ext.models.hf.folder import open_weights
from torchtitan_ext.models.hf.hub import ModelFiles
from torchtitan_ext.models.hf.quantised.settings import read_quantization, without_quantization
from torchtitan_ext.models.hf.tensor_files import read_whole
from torchtitan_ext.nn import fp8, nf4

NAME, EXPERTS = "layer.weight", "experts.down_proj"
MXFP4 = {"quant_method": "mxfp4"}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def only_tensor(folder, tensors, settings, name=NAME):
    view = open_weights(ModelFiles(str(write_folder(folder, tensors, settings)))).tensors
    assert list(view) == [name]
    return view[name]


def assert_reads_as(tensor, expected):
    """Whole, by slices in any order, and from the codes that a frozen layer would hold."""
    assert (tensor.shape, tensor.dtype, tensor.stored_dtype) == (expected.shape, expected.dtype, expected.dtype)
    assert torch.equal(read_whole(tensor), expected)
    matrix = expected.flatten(1)
    height, width = matrix.shape
    for rows in (range(1, height - 1), [height - 1, 0], [2, 1], range(0)):
        for columns in (range(width), range(3, width - 2)):
            assert torch.equal(tensor.read(rows, columns), matrix[list(rows), columns.start : columns.stop])
        if tensor.storage and rows:
            dequantize = {"nf4": nf4.dequantize, "fp8": fp8.dequantize}[tensor.storage]
            for dtype in (torch.float32, torch.bfloat16):
                held = dequantize(tensor.codes(rows), tensor.scales(rows), width, dtype=dtype)
                assert torch.equal(held, matrix[list(rows)].to(dtype))


def transformers_fp8(codes, scales, block):
    """It takes only whole blocks, so the edges are padded."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rows, columns = codes.shape[-2:]
    padded = F.pad(codes.view(torch.uint8), (0, -columns % block[1], 0, -rows % block[0])).view(codes.dtype)
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[..., :rows, :columns]


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize(
    ("shape", "block", "storage"),
    [
        ((131, 261), (128, 128), "fp8"),
        ((7, 515), (2, 256), "fp8"),
        ((7, 150), (1, 32), None),
        ((3, 21, 37), (8, 16), None),
    ],
)
def test_fp8_is_what_transformers_dequantises(tmp_path, shape, block, storage, scale_dtype):
    codes, scales = in_fp8(NAME, random(*shape), block)[0].values()
    scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8) if scale_dtype == torch.uint8 else scales.to(scale_dtype)
    tensor = only_tensor(tmp_path, {NAME: codes, f"{NAME}_scale_inv": scales}, fp8_settings(block))
    assert tensor.storage == storage
    assert_reads_as(tensor, transformers_fp8(codes, scales, block))


def test_fp8_may_have_one_scale_for_a_matrix(tmp_path):
    codes, scale = random(5, 300).to(torch.float8_e4m3fn), torch.tensor(0.37)
    tensors = {NAME: codes, f"{NAME}_scale_inv": scale, "layer.activation_scale": torch.tensor(2.0)}
    assert_reads_as(only_tensor(tmp_path, tensors, fp8_settings(None)), transformers_fp8(codes, scale, (1, 1)))


def compressed_tensors(**changes):
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "symmetric": True, "block_structure": [4, 128]}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | changes}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def test_compressed_tensors_names_its_scales_otherwise(tmp_path):
    tensors, values = in_fp8(NAME, random(9, 130), (4, 128))
    tensors[f"{NAME}_scale"] = tensors.pop(f"{NAME}_scale_inv")
    assert_reads_as(only_tensor(tmp_path, tensors, compressed_tensors()), values)


def in_mxfp4():
    return {
        f"{EXPERTS}_blocks": random_bytes(0, 256, 3, 5, 3, 16),
        f"{EXPERTS}_scales": random_bytes(100, 140, 3, 5, 3),
    }


def test_mxfp4_is_what_transformers_dequantises(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = in_mxfp4()
    assert_reads_as(only_tensor(tmp_path, tensors, MXFP4, EXPERTS), convert_moe_packed_tensors(*tensors.values()))


FOUR_BIT_SIZES = [((131, 192), 64), ((5, 192), 128), ((5, 128), 32), ((7, 37), 64), ((3, 5, 38), 64)]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "block"), FOUR_BIT_SIZES)
def test_four_bits_follow_their_definition(tmp_path, shape, block, kind, nested):
    tensors, values = in_four_bits(NAME, random(*shape), kind, block, nested)
    tensor = only_tensor(tmp_path, tensors, bitsandbytes_settings(kind))
    assert tensor.storage == ("nf4" if kind == "nf4" and shape[-1] == 192 else None)
    assert_reads_as(tensor, values)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "block"), FOUR_BIT_SIZES)
def test_four_bits_are_what_bitsandbytes_dequantises(tmp_path, shape, block, kind, nested):
    library = pytest.importorskip("bitsandbytes.functional")
    container = torch.bfloat16 if math.prod(shape) % 4 == 0 else torch.uint8
    packed, state = library.quantize_4bit(
        random(*shape), blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=container
    )
    tensors = {NAME: packed} | {f"{NAME}.{key}": part for key, part in state.as_dict(packed=True).items()}
    expected = library.dequantize_4bit(packed, state).view(shape)
    assert_reads_as(only_tensor(tmp_path, tensors, bitsandbytes_settings(kind)), expected)


@pytest.mark.parametrize(("quantize", "settings"), [(in_fp8, fp8_settings()), (in_four_bits, bitsandbytes_settings())])
def test_the_parts_of_a_weight_may_be_in_several_files_and_pickled(tmp_path, quantize, settings):
    tensors, values = quantize(NAME, random(5, 192))
    files = {name: f"part-{index}.bin" for index, name in enumerate(tensors)}
    for name, file in files.items():
        torch.save({name: tensors[name]}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": settings}}))
    assert_reads_as(open_weights(ModelFiles(str(tmp_path))).tensors[NAME], values)


STATE = f"{NAME}.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("fp8", {f"{NAME}_scale_inv": None}, f"lacks {NAME}_scale_inv"),
        ("fp8", {f"{NAME}_scale_inv": torch.ones(2, 2)}, r"blocks of 128 x 128 need \(1, 2\)"),
        ("fp8", {f"{NAME}_scale_inv": torch.ones(1, 2, dtype=torch.int32)}, "is in int32"),
        ("fp8", {NAME: torch.ones(5, 192)}, "is not in FP8"),
        ("mxfp4", {f"{EXPERTS}_scales": None}, "lacks experts.down_proj_scales"),
        ("mxfp4", {f"{EXPERTS}_blocks": None}, "lacks experts.down_proj_blocks"),
        ("mxfp4", {f"{EXPERTS}_blocks": random_bytes(0, 9, 3, 5, 48)}, "where MXFP4 has"),
        ("mxfp4", {f"{EXPERTS}_scales": random_bytes(0, 9, 3, 5, 2)}, r"needs \(3, 5, 3\)"),
        ("nf4", {STATE: None}, f"lacks {STATE}"),
        ("nf4", {STATE: as_bytes('{"quant_type": "nf')}, "does not describe"),
        ("nf4", {STATE: as_bytes("[]")}, "does not describe"),
        ("nf4", {NAME: None}, f"lacks {NAME}. "),
        ("nf4", {NAME: random_bytes(0, 9, 479, 1)}, "a column of 480 bytes"),
        ("nf4", {f"{NAME}.absmax": random_bytes(0, 9, 14)}, r"needs \(15,\)"),
        ("nf4", {f"{NAME}.nested_absmax": None}, f"lacks {NAME}.nested_absmax"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(tmp_path, format, changes, message):
    tensors, settings = {
        "fp8": (in_fp8(NAME, random(5, 192))[0], fp8_settings()),
        "mxfp4": (in_mxfp4(), MXFP4),
        "nf4": (in_four_bits(NAME, random(5, 192), nested=True)[0], bitsandbytes_settings()),
    }[format]
    with pytest.raises(UserError, match=f"{message}.*Download it again"):
        only_tensor(tmp_path, {name: each for name, each in (tensors | changes).items() if each is not None}, settings)


@pytest.mark.parametrize(
    ("config", "how"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, 'with "gptq"'),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, 'with "awq"'),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "in 8 bits"),
        ({"quantization_config": compressed_tensors(strategy="channel")}, "other than plain block FP8"),
        ({"quantization_config": compressed_tensors(type="int")}, "other than plain block FP8"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "other than plain block FP8"),
        ({"quantization_config": fp8_settings(expert_dtype="fp4")}, 'experts in "fp4"'),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "for MLX"),
    ],
)
def test_other_formats_are_refused_with_those_that_load(config, how):
    with pytest.raises(UserError, match=f"{how}.*FP8, MXFP4 and bitsandbytes"):
        read_quantization(config)
    assert read_quantization(without_quantization(config)) is None


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("fp8", "quantization_config"),
        (fp8_settings((128, 0)), "weight_block_size"),
        (fp8_settings(modules_to_not_convert="lm_head"), "modules_to_not_convert"),
        (bitsandbytes_settings("int4"), "bnb_4bit_quant_type"),
    ],
)
def test_a_bad_setting_is_named(settings, key):
    with pytest.raises(UserError, match=f"sets {key} to .* should be"):
        read_quantization({"quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        (fp8_settings(), 14),
        (fp8_settings((1, 32)), 0),
        (fp8_settings(modules_to_not_convert=["lm_head", "model.layers.1", "mlp.gate", "*.o_proj"]), 6),
        (compressed_tensors() | {"ignore": ["re:.*self_attn.*"]}, 6),
        (bitsandbytes_settings(), 12),  # a row of down_proj is not whole blocks
        (bitsandbytes_settings(llm_int8_skip_modules=["language_model.model.layers.0.mlp"]), 10),
        (bitsandbytes_settings("fp4"), 0),
        (MXFP4, 0),
    ],
)
def test_the_config_alone_tells_which_layers_stay_as_stored(settings, count):
    sizes = family_named("llama").flavors["llama3"]["debugmodel"]
    args = replace(sizes, n_layers=2, ffn_dim=160, quantization=read_quantization({"quantization_config": settings}))
    assert args_from_json(json.loads(json.dumps(asdict(args)))) == args
    spec = plain_spec(args)
    assert not kept_names(keep_as_stored(spec)), "a trained weight is dequantised"
    assert len(kept_names(keep_as_stored(spec.frozen(spec.parameters)))) == count
