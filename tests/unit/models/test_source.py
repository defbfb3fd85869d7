"""Flavors, the choice of tokenizer, and random weights."""

import logging
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.hf_models import build_llama
from torchtitan_ext.config.load import load_config
from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.source import architecture, tokenizer_location
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.models.weights.starting import starting_weights

FRESH = CheckpointOptions()
DEBUG = architecture(ModelOptions(), FRESH)


@pytest.mark.parametrize(
    ("name", "flavor", "parameters", "theta", "scaling"),
    [
        ("llama3", "debugmodel", 6_163_712, 5e5, 8),
        ("llama3", "1B", 1_235_814_400, 5e5, 32),
        ("llama3", "3.2-3B", 3_212_749_824, 5e5, 32),
        ("llama", "8B", 8_030_261_248, 5e5, 8),
        ("llama3", "3.1-8B", 8_030_261_248, 5e5, 8),
        ("llama3", "3.0-8B", 8_030_261_248, 5e5, None),
        ("llama3", "70B", 70_553_706_496, 5e5, 8),
        ("llama3", "3.0-70B", 70_553_706_496, 5e5, None),
        ("llama3", "405B", 405_853_388_800, 5e5, 8),
        ("llama2", "7B", 6_738_415_616, 1e4, None),
        ("llama2", "13B", 13_015_864_320, 1e4, None),
        ("llama2", "70B", 68_976_648_192, 1e4, None),
        ("codellama", "34B", 33_743_970_304, 1e6, None),
    ],
)
def test_flavors_are_the_published_models(name, flavor, parameters, theta, scaling):
    args = architecture(ModelOptions(name=name, flavor=flavor), FRESH)
    assert (plain_spec(args).numel, args.rope_theta) == (parameters, theta)
    assert (args.rope_scaling and args.rope_scaling.factor) == scaling


def test_the_architecture_needs_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1,'
        '"intermediate_size": 8, "vocab_size": 8}'
    )
    code = (
        "import sys; from torchtitan_ext.models.source import *\n"
        "for path in (None, sys.argv[1]): architecture(ModelOptions(pretrained=path), CheckpointOptions())\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dim": 64}, (16, 16, 4)),
        ({"n_heads": 4}, (4, 4, 64)),
        ({"n_heads": 32}, (32, 32, 8)),
        ({"n_heads": 8, "n_kv_heads": 2}, (8, 2, 32)),
        ({"flavor": "8B", "n_heads": 4}, (4, 4, 1024)),
        ({"flavor": "3B", "n_heads": 12}, (12, 4, 256)),
    ],
)
def test_heads_follow_the_overrides(options, expected):
    args = architecture(ModelOptions(**options), FRESH)
    assert (args.n_heads, args.n_kv_heads, args.head_dim) == expected


def test_only_the_debug_model_grows_to_its_tokenizer():
    assert [architecture(ModelOptions(), FRESH, size).vocab_size for size in (258, 2256)] == [2048, 2256]
    with pytest.raises(UserError, match=r"128,256 tokens.*32,000.*--model.vocab_size 128256"):
        architecture(ModelOptions(name="llama2", flavor="7B"), FRESH, 128_256)
    with pytest.raises(UserError, match="258 tokens"):
        architecture(ModelOptions(vocab_size=100), FRESH, 258)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_heads": 6}, "multiple of twice"), ({"n_kv_heads": 3}, "must divide"), ({"flavor": "9B"}, "1B, 3B")],
)
def test_impossible_sizes_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        architecture(ModelOptions(**options), FRESH)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('model.name = "deepseek_v3"', "llama3, llama2, codellama, qwen2, qwen3"),
        ('model.flavor = "9B"', "1B, 3B, 8B"),
        ('model.flavor = "7B"', "--model.name llama2"),
        ('model.flavor = "8B_flex"', "--model.flavor 8B"),
        ('model.pretrained = "./a"\nmodel.dim = 64', "fix the model's sizes"),
        ("checkpoint.initial_load_in_hf = true", "Set model.pretrained"),
        ('model.pretrained = "./a"\n[checkpoint]\ninitial_load_in_hf = true\ninitial_load_path = "./b"', "Keep one"),
    ],
)
def test_the_config_refuses_a_bad_model(tmp_path, toml, message):
    (tmp_path / "job.toml").write_text(toml)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "job.toml"), [], ())


def test_which_tokenizer_is_chosen(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name in ("own", "pretrained", "assets", "initial"):
        (tmp_path / name).mkdir()
    in_hf = CheckpointOptions(initial_load_in_hf=True, initial_load_path="initial")

    def chosen(checkpoint=FRESH, **options):
        return str(tokenizer_location(ModelOptions(**options), checkpoint))

    assert chosen() == "None"
    assert chosen(tokenizer_path="own", pretrained="pretrained") == "own"
    assert chosen(hf_assets_path="assets", pretrained="pretrained") == "pretrained"
    assert chosen(in_hf, hf_assets_path="assets") == "assets"
    assert chosen(in_hf) == "initial"
    assert chosen(tokenizer_path="./test/assets/test_tiktoken.model", pretrained="pretrained") == "pretrained"
    with caplog.at_level(logging.WARNING):
        assert chosen(hf_assets_path="./tests/assets/tokenizer") == "None"
    assert "byte-level" in caplog.text
    for key in ("tokenizer_path", "hf_assets_path", "pretrained"):
        with pytest.raises(UserError, match=rf"model\.{key}.*does not exist"):
            chosen(**{key: "./assets/hf/Llama-3.1-8B"})


def test_weights_that_are_not_asked_for_are_pointed_out(tmp_path):
    model = ModelOptions(hf_assets_path=str(tmp_path))
    assert starting_weights(model, FRESH, DEBUG, 7).description == "random, from seed 7"
    (tmp_path / "model.safetensors").touch()
    assert f"random, from seed 7; NOT those of {tmp_path}" in starting_weights(model, FRESH, DEBUG, 7).description


ODD = replace(DEBUG, dim=301, vocab_size=499)  # rows end inside a draw, and the whole spans several chunks
ODD_EMBEDDING = RandomWeights(ODD, 3).read("tok_embeddings.weight", Box.whole((499, 301)))


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted) | st.just([0, size])


@given(spans(499), spans(301))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_any_random_box_is_a_slice_of_the_whole(rows, columns):
    box = Box((rows[0], columns[0]), (rows[1] - rows[0], columns[1] - columns[0]))
    assert torch.equal(RandomWeights(ODD, 3).read("tok_embeddings.weight", box), ODD_EMBEDDING[box.slices])


def test_a_random_box_costs_only_itself():
    terabytes = replace(DEBUG, dim=1 << 20, vocab_size=1 << 24)
    corner = RandomWeights(terabytes, 0).read("tok_embeddings.weight", Box((16_000_000, 1_000_000), (30, 100)))
    assert corner.std().item() == pytest.approx(1, rel=0.05)


def test_random_weights_are_initialised_as_in_torchtitan():
    def read(name, seed=0):
        return RandomWeights(DEBUG, seed).read(f"{name}.weight", Box.whole(plain_spec(DEBUG).shapes[f"{name}.weight"]))

    stds = {"tok_embeddings": 1, "output": 0.9866 / 16}  # a cut at three deviations narrows it a little
    stds |= {f"layers.3.{name}": 0.02 for name in ("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1")}
    stds |= {f"layers.3.{name}": 0.02 / 8**0.5 for name in ("attention.wo", "feed_forward.w2", "feed_forward.w3")}
    for name, std in stds.items():
        assert read(name).std().item() == pytest.approx(std, rel=0.01), name
        assert abs(read(name).mean()) < 0.02 * std
    assert read("output").abs().max() <= 3 / 16
    assert torch.equal(read("layers.0.ffn_norm"), torch.ones(256))

    wq = read("layers.0.attention.wq")
    others = [read("layers.0.attention.wq", seed=1), read("layers.0.attention.wk"), wq.roll(1, 0), wq.roll(1, 1)]
    assert torch.corrcoef(torch.stack([wq, *others]).flatten(1))[0, 1:].abs().max() < 0.02


@pytest.mark.parametrize("tied", [False, True])
def test_the_first_loss_is_near_chance(tied):
    args = replace(DEBUG, tie_embeddings=tied, n_layers=2)
    tokens = torch.randint(args.vocab_size, (257,), generator=torch.Generator().manual_seed(0))
    loss = F.cross_entropy(build_llama(args, RandomWeights(args, 0))(tokens[None, :-1])[0], tokens[1:])
    assert loss.item() == pytest.approx(math.log(args.vocab_size), abs=0.7)


def test_ropes_scaling_factor_can_be_set():
    scalings = [
        architecture(ModelOptions(flavor="1B", rope_scaling_factor=x), FRESH).rope_scaling for x in (None, 8, 1)
    ]
    assert [scaling and scaling.factor for scaling in scalings] == [32, 8, None]


def test_the_arithmetic_of_a_token_is_that_which_is_done():
    from torch.utils.flop_counter import FlopCounterMode

    from torchtitan_ext.models.llama.model import Llama
    from torchtitan_ext.models.read_back import read_spec
    from torchtitan_ext.nn.lora import add_adapter

    args = replace(DEBUG, n_layers=2)
    with torch.device("meta"):
        model = Llama(args)
    for is_lora in (False, True):
        if is_lora:
            model.requires_grad_(False).tok_embeddings.requires_grad_(True)  # so that the first block has a backward
            for linear in (module for module in model.layers.modules() if isinstance(module, torch.nn.Linear)):
                add_adapter(linear, rank=8, alpha=8, dropout=0)
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 1, dtype=torch.int64, device="meta")).sum().backward()
        assert read_spec(model, plain_spec(args)).flops_per_token(1) == pytest.approx(
            counter.get_total_flops(), rel=2e-3
        )
