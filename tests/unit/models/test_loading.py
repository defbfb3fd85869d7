"""Hugging Face folders and hub models, against transformers."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from tests.support.hf_models import LLAMA3_ROPE, build_llama, load_llama, save_llama
from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.source import architecture, tokenizer_location
from torchtitan_ext.models.weights.starting import starting_weights

FRESH = CheckpointOptions()
TOKENS = torch.randint(384, (2, 96), generator=torch.Generator().manual_seed(0))
UP_PROJ = "model.layers.1.mlp.up_proj.weight"


def open_model(location, **options):
    options = ModelOptions(pretrained=str(location), **options)
    args = architecture(options, FRESH)
    return args, starting_weights(options, FRESH, args, seed=0)


def assert_logits_match(location, reference):
    ours = build_llama(*open_model(location))(TOKENS)
    torch.testing.assert_close(ours, load_llama(reference)(TOKENS).logits, atol=2e-5, rtol=0)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def edit_weights(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def to_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "llama"))


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"num_key_value_heads": 4, "rms_norm_eps": 1e-2},
        {"tie_word_embeddings": True},
        {"rope_parameters": LLAMA3_ROPE},
        {"head_dim": 24},
        {"max_shard_size": "50KB", "dtype": torch.bfloat16},
        {"dtype": torch.float16},
    ],
    ids=lambda variant: next(iter(variant), "grouped"),
)
def test_logits_match_transformers(tmp_path, variant):
    assert_logits_match(save_llama(tmp_path, **variant), tmp_path)


def test_both_spellings_of_rope_read_the_same(folder):
    edit_config(folder, rope_parameters=LLAMA3_ROPE)
    newer = open_model(folder)[0]
    scaling = dict(LLAMA3_ROPE)
    edit_config(folder, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert open_model(folder)[0] == newer
    assert (newer.rope_theta, newer.rope_scaling.original_seq_len) == (500, 32)


@pytest.mark.parametrize("checkpoint_key", [False, True])
def test_torchtitans_keys_load_the_same_weights(original, checkpoint_key):
    model = ModelOptions(flavor="8B", hf_assets_path=None if checkpoint_key else str(original))
    checkpoint = CheckpointOptions(initial_load_in_hf=True, initial_load_path=str(original) if checkpoint_key else None)
    args = architecture(model, checkpoint)
    assert starting_weights(model, checkpoint, args, 0).origin == open_model(original)[1].origin


@pytest.mark.parametrize("convert", [Path, to_pickle])
def test_any_box_is_a_slice_of_the_whole(folder, original, convert):
    args, source = open_model(convert(folder))
    reference = open_model(original)[1]
    for name, shape in plain_spec(args).shapes.items():
        whole = reference.read(name, Box.whole(shape))
        for dim in range(len(shape)):
            boxes = [Box.whole(shape).chunk(dim, 3, i // 5).chunk(0, 5, i % 5) for i in (0, 1, 7, 14)]
            for box in [*boxes, Box.whole(shape).narrow(dim, shape[dim], 0)]:
                assert torch.equal(source.read(name, box), whole[box.slices]), (name, box)


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs the count of bytes read")
def test_a_read_touches_only_its_box(original):
    source, process = open_model(original)[1], psutil.Process()
    for name in ("layers.0.attention.wq.weight", "layers.0.attention.wo.weight"):
        before = process.io_counters().read_chars
        source.read(name, Box((5, 16), (30, 16)))
        assert 0 <= process.io_counters().read_chars - before - 30 * 16 * 4 < 400  # the counters' own file


@pytest.mark.parametrize("convert", [Path, to_pickle])
def test_the_file_does_not_stay_in_memory(folder, convert):
    shape = (200_000, 64)  # 49 MiB
    edit_weights(folder, {"model.embed_tokens.weight": torch.ones(shape), "lm_head.weight": None})
    edit_config(folder, vocab_size=shape[0], tie_word_embeddings=True)
    source = open_model(convert(folder))[1]
    before = psutil.Process().memory_info().rss
    for chunk in Box.whole(shape).row_chunks(1 << 18):
        source.read("tok_embeddings.weight", chunk)
    assert psutil.Process().memory_info().rss - before < 12 * 2**20


def test_a_tied_matrix_is_found_under_either_name(tmp_path):
    reference = save_llama(tmp_path / "reference", tie_word_embeddings=True)
    folder = Path(shutil.copytree(reference, tmp_path / "copy"))
    embedding = load_file(reference / "model.safetensors")["model.embed_tokens.weight"]
    for changes in ({"lm_head.weight": embedding}, {"model.embed_tokens.weight": None}):
        edit_weights(folder, changes)
        assert_logits_match(folder, reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "phi3"}, "model_type is 'phi3'. The native families are .* llama, qwen2, qwen3"),
        (
            {"model_type": "qwen3_moe", "num_experts": 8},
            "'qwen3_moe', a mixture of experts. The native families are dense",
        ),
        ({"attention_bias": True}, "sets attention_bias to true"),
        ({"hidden_act": "gelu"}, 'sets hidden_act to "gelu"'),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type to "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type to "longrope"'),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_size": None}, "lacks the key 'hidden_size'"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers is '2'"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight and 8 more"),
        ({"intermediate_size": 128}, r"gate_proj.weight .* has shape \(160, 64\)"),
        ({"tie_word_embeddings": True}, "Set tie_word_embeddings to false"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        open_model(folder, implementation="native")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP_PROJ: None}, f"lacks {UP_PROJ}"),
        ({"lm_head.weight": None}, "set tie_word_embeddings to true"),
        ({UP_PROJ: torch.zeros(160, 64, dtype=torch.int8)}, "is quantised"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)}, "no biases"),
    ],
)
def test_weights_that_are_not_llamas_are_refused(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(UserError, match=message):
        open_model(folder)


def test_a_tokenizer_must_fit_the_vocabulary(original):
    with pytest.raises(UserError, match=r"385 tokens.*has 384"):
        architecture(ModelOptions(pretrained=str(original)), FRESH, 385)


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_file_is_named(folder, name, kept_bytes):
    path = (to_pickle(folder) if name.endswith(".bin") else folder) / name
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=f"{name} is truncated"):
        open_model(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save_llama(tmp_path, max_shard_size="200KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        open_model(tmp_path)


def test_a_pickle_with_more_than_tensors_is_not_run(folder):
    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    torch.save({"weight": Trap()}, to_pickle(folder) / "pytorch_model.bin")
    with pytest.raises(UserError, match="cannot be loaded safely"):
        open_model(folder)
    assert not (folder / "ran").exists()


def test_metas_format_gets_the_command_that_converts_it(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(UserError, match=f"convert_llama_weights_to_hf.py --input_dir {tmp_path}"):
        open_model(tmp_path)


def hub_error(kind, status=None):
    error = kind.__new__(kind)  # the constructors differ between versions of the library
    error.args, error.response = ("no answer",), SimpleNamespace(status_code=status)
    return error


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub, where `some/model` is a sharded Llama."""
    hub = SimpleNamespace(fetched=[], revisions=[], error=None, absent=hub_error(errors.HfHubHTTPError, 404))
    hub.snapshot = save_llama(tmp_path / "snapshots" / "0123456789abcdef", max_shard_size="200KB")

    def download(repo_id, name, revision):
        if hub.error or not (hub.snapshot / name).exists():
            raise hub.error or hub.absent
        hub.fetched.append(name)
        hub.revisions.append(revision)
        return str(hub.snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **kwargs: None)
    return hub


def test_the_hub_is_asked_for_no_more_than_is_needed(hub):
    options = ModelOptions(pretrained="some/model")
    architecture(options, FRESH)
    assert hub.fetched == ["config.json"]
    assert tokenizer_location(options, FRESH) == hub.snapshot
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} < set(hub.fetched)
    assert not any("safetensors" in name for name in hub.fetched)

    assert_logits_match("some/model", hub.snapshot)
    assert hub.revisions[-1] == open_model("some/model")[1].origin["revision"] == "0123456789abcdef"


def test_a_cached_model_loads_offline(hub):
    hub.absent = hub_error(errors.LocalEntryNotFoundError)
    assert tokenizer_location(ModelOptions(pretrained="some/model"), FRESH) == hub.snapshot
    assert_logits_match("some/model", hub.snapshot)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_error(errors.GatedRepoError, 401), "gated. Accept its licence.*hf auth login"),
        (hub_error(errors.RepositoryNotFoundError, 404), "neither a folder here nor a model"),
        (hub_error(errors.LocalEntryNotFoundError), "Check the network"),
        (ConnectionResetError("reset"), "Check the network"),
    ],
)
def test_hub_errors_name_the_fix(hub, error, message):
    hub.error = error
    with pytest.raises(UserError, match=message):
        open_model("some/model")
