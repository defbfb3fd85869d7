"""The families' sizes, and what they refuse."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from tests.support.families import PARTICULARS, SIZES
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.families import all_families, args_from_json, plain_spec
from torchtitan_ext.models.hf.config import hf_config, read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles
from torchtitan_ext.planner.known_models import _published

# As their makers' files have them. Gemma's are of the text half.
PUBLISHED = {
    "Qwen/Qwen2.5-0.5B": 494_032_768,
    "Qwen/Qwen2.5-1.5B-Instruct": 1_543_714_304,
    "Qwen/Qwen2.5-3B": 3_085_938_688,
    "Qwen/Qwen2.5-Coder-7B-Instruct": 7_615_616_512,
    "Qwen/Qwen2.5-14B": 14_770_033_664,
    "Qwen/Qwen2.5-32B": 32_763_876_352,
    "Qwen/Qwen2-72B": 72_706_203_648,
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-1.7B-Base": 1_720_574_976,
    "Qwen/Qwen3-4B-Instruct-2507": 4_022_468_096,
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-14B": 14_768_307_200,
    "Qwen/Qwen3-32B": 32_762_123_264,
    "mistralai/Mistral-7B-v0.1": 7_241_732_096,
    "mistralai/Mistral-7B-Instruct-v0.2": 7_241_732_096,
    "mistralai/Mistral-7B-Instruct-v0.3": 7_248_023_552,
    "mistralai/Mistral-Nemo-Base-2407": 12_247_782_400,
    "mistralai/Mistral-Small-24B-Instruct-2501": 23_572_403_200,
    "HuggingFaceTB/SmolLM3-3B": 3_075_098_624,
    "google/gemma-3-270m": 268_098_176,
    "google/gemma-3-1b-it": 999_885_952,
    "google/gemma-3-4b-pt": 3_880_263_168,
    "google/gemma-3-12b-it": 11_766_034_176,
    "google/gemma-3-27b-it": 27_009_346_304,
}


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_architecture(ModelFiles(str(folder)), implementation="native")


@pytest.mark.parametrize("hub_id", PUBLISHED)
def test_a_well_known_size_has_the_parameters_that_transformers_gives_it(hub_id, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    args = _published(hub_id, [], "auto")
    assert read(tmp_path, hf_config(args, "bfloat16")) == args == args_from_json(json.loads(json.dumps(asdict(args))))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    ours = {each.hf_name: each.shape for each in plain_spec(args).parameters.values()}
    assert ours == {name: parameter.shape for name, parameter in theirs.named_parameters()}
    assert plain_spec(args).numel == PUBLISHED[hub_id]


@pytest.mark.parametrize("hub_id", ["Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-8B-AWQ", "Qwen/Qwen2.5-VL-7B", "a/gemma-3-9b"])
def test_a_name_that_only_resembles_one_is_not_guessed_at(hub_id):
    assert _published(hub_id, [], "native") is None


@pytest.mark.parametrize("model_type", PARTICULARS)
def test_what_a_config_leaves_out_is_as_transformers_assumes(model_type, tmp_path):
    from transformers import AutoConfig

    sizes = {"hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 30, "num_attention_heads": 32}
    sparse = sizes | {"vocab_size": 130_000}
    filled = AutoConfig.for_model(model_type, **sparse).to_dict()
    assert read(tmp_path, sparse | {"model_type": model_type}) == read(tmp_path, filled)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen2", {"attention_dropout": 0.1}, "sets attention_dropout to 0.1"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic"}}, 'sets rope_type to "dynamic"'),
        ("qwen3", {"attention_bias": True}, "sets attention_bias to true"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, 'sets layer_types to "linear_attention"'),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types does not list each of the 3 layers"),
        ("mistral", {"partial_rotary_factor": 0.5}, "sets partial_rotary_factor to 0.5"),
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("smollm3", {"mlp_bias": True}, "sets mlp_bias to true"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping to 30.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention to true"),
        ("gemma3_text", {"quantization_config": {"bits": 4}}, "quantised.*QLoRA"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(model_type, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, SIZES | PARTICULARS[model_type] | {"model_type": model_type} | changes)


def test_each_debug_model_survives_its_own_config(tmp_path):
    for name, family in all_families().items():
        args = replace(next(iter(family.flavors.values()))["debugmodel"], family=name)
        assert read(tmp_path, hf_config(args, "float32")) == args
