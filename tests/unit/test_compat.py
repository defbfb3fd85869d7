"""What each release offered is still there. Its fixture has a line for each module: the names and their arguments."""

import functools
import importlib
import inspect
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support import FIXTURES
from torchtitan_ext.compat.aliases import ARGUMENTS, MODULES

RELEASED = defaultdict(list)
for fixture in sorted(FIXTURES.glob("released_*.txt")):
    for path, *entries in map(str.split, fixture.read_text().splitlines()):
        RELEASED[path] += entries
RENAMED = {(old, new) for renames in ARGUMENTS.values() for old, new in renames.items()}


@pytest.mark.parametrize("path", RELEASED)
def test_every_module_imports_with_its_names_and_their_arguments(path):
    module = importlib.import_module(path)
    for entry in RELEASED[path]:
        name, is_called, arguments = entry.removesuffix(")").partition("(")
        found = functools.reduce(getattr, name.split("."), module)
        if not is_called or isinstance(found, property):
            continue
        old = [argument for argument in arguments.split(",") if argument not in ("", "*")]
        now = [each for each in inspect.signature(found).parameters.values() if "VAR_" not in each.kind.name]
        assert all(each.default is not each.empty for each in now[len(old) :]), entry
        for argument, each in zip(old, now[: len(old)], strict=True):
            takes_the_old_name = hasattr(found.__init__ if isinstance(found, type) else found, "__wrapped__")
            assert argument in (each.name, "self") or ((argument, each.name) in RENAMED and takes_the_old_name), entry


def test_only_what_was_released_has_an_alias():
    assert {f"torchtitan_ext.{path}" for path in MODULES} < RELEASED.keys()


def test_a_moved_module_is_its_successor_and_loads_no_more_than_it_did():
    program = """
import sys
import torchtitan_ext.engine.execution, torchtitan_ext.models.chain
import torchtitan_ext.geometry, torchtitan_ext.preflight, torchtitan_ext.models.hf_layout
from torchtitan_ext import host, machine
print(host is machine.host, torchtitan_ext.geometry.Geometry.__module__, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "True torchtitan_ext.parallel.geometry False\n", done.stderr


def test_old_members_keywords_and_patches_take_effect():
    from torchtitan_ext import device
    from torchtitan_ext.distributed.shard import Box
    from torchtitan_ext.machine import device as successor

    box = Box.whole((4, 3))
    assert [box.flat_range(band=band) for band in box.bands(max_numel=6)] == [slice(0, 6), slice(6, 12)]
    with patch.object(device, "device_name", lambda _: "planted"):
        assert successor.device_name(None) == "planted"


def test_a_renamed_field_can_be_replaced_by_its_old_name():
    from torchtitan_ext.data.companions import Companions
    from torchtitan_ext.data.tokenizer import load_tokenizer

    files = Companions(model_settings={"model_type": "llama"})
    tokenizer = replace(load_tokenizer(None), companions=files)
    assert tokenizer.companions is tokenizer.side_files is files


def test_llamas_old_functions_give_what_they_gave():
    from torchtitan_ext.models.flavors import flavor_args
    from torchtitan_ext.models.hf_layout import BLOCK_LINEARS, hf_name, hf_rows

    from torchtitan_ext.config.sections.model import FLAVOR_NAMES, ModelOptions
    from torchtitan_ext.export.peft import peft_config, peft_name
    from torchtitan_ext.extensions.lora import LoRA

    assert hf_name("layers.10.ffn_norm.weight") == "model.layers.10.post_attention_layernorm.weight"
    assert (hf_name("output.weight"), BLOCK_LINEARS["feed_forward.w3"]) == ("lm_head.weight", "mlp.up_proj")
    assert hf_rows("layers.3.attention.wk.lora_b", range(8), 4) == [0, 2, 1, 3, 4, 6, 5, 7]
    assert hf_rows("layers.3.attention.wv.weight", range(8), 4) == range(8)
    assert peft_name("layers.2.attention.wo.lora_a") == "base_model.model.model.layers.2.self_attn.o_proj.lora_A.weight"
    assert LoRA(targets=["v_proj", "wq"]).adapted == ["attention.wq", "attention.wv"]

    options = ModelOptions(name="llama", flavor="3.2-1B")
    assert (options.family, options.size, options.unknown_flavor()) == ("llama3", "1B", None)
    assert "34B" in FLAVOR_NAMES["codellama"] and ModelOptions(flavor="2B").unknown_flavor().key == "model.flavor"
    settings = {"lora.rank": 2, "lora.alpha": 4.0, "lora.dropout": 0.0}
    config = peft_config(["layers.0.attention.wq.lora_a"], flavor_args(ModelOptions(n_layers=1)), settings, {})
    assert (config["target_modules"], config["r"], config["lora_alpha"]) == (["q_proj"], 2, 4)


def test_a_trained_model_is_made_from_its_old_parts():
    from torchtitan_ext.export.trained import TrainedModel
    from torchtitan_ext.models.flavors import FLAVORS
    from torchtitan_ext.models.random_weights import RandomWeights

    from torchtitan_ext.distributed.shard import Box

    args, layer = FLAVORS["llama3"]["debugmodel"], "layers.1.attention.wo"
    base, whole = RandomWeights(args, 0), Box.whole((args.dim, args.dim))
    adapters = {f"{layer}.lora_a": torch.ones(2, args.dim), f"{layer}.lora_b": torch.ones(args.dim, 2)}
    model = TrainedModel(args, base, adapters, adapter_scale=0.5, frozen_dtype=torch.bfloat16)
    expected = base.read(f"{layer}.weight", whole).bfloat16().float() + 1
    torch.testing.assert_close(model.rows(f"{layer}.weight", band=whole).merged(torch.float32), expected)
    assert (model.base, model.adapter_scale, model.frozen_dtype) == (base, 0.5, torch.bfloat16)
