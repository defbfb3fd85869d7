"""torchtitan's earlier spellings, and the features of its that are missing here."""

import shlex

import pytest

from torchtitan_ext.config.load import config_from_values, load_config
from torchtitan_ext.config.spellings import RENAMED
from torchtitan_ext.config.unsupported import UNSUPPORTED, Ignored, Refused
from torchtitan_ext.config.values import show
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN

FLOAT8 = "quantize.linear.float8"
SHARD, REPLICATE = "parallelism.data_parallel_shard_degree", "parallelism.data_parallel_replicate_degree"


@pytest.fixture
def load(tmp_path):
    def load(values, *overrides):
        path = tmp_path / "titan.toml"
        path.write_text("".join(f"{key} = {show(value)}\n" for key, value in values.items()))
        return load_config(path, overrides, BUILT_IN)

    return load


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"training.batch_size": 3}, {"training.local_batch_size": 3}),
        ({"training.warmup_steps": 3}, {"lr_scheduler.warmup_steps": 3}),
        ({"training.compile": True}, {"compile.enable": True}),
        ({"training.seed": 3}, {"debug.seed": 3}),
        ({"training.tensor_parallel_degree": 2}, {"parallelism.tensor_parallel_degree": 2}),
        ({"experimental.pipeline_parallel_degree": 2}, {"parallelism.pipeline_parallel_degree": 2}),
        ({"checkpoint.model_weights_only": True}, {"checkpoint.last_save_model_only": True}),
        ({"lr_scheduler.lr_min": 0.1}, {"lr_scheduler.min_lr_factor": 0.1}),
        ({"metrics.enable_color_printing": False}, {"metrics.disable_color_printing": True}),
        ({"metrics.rank_0_only": False}, {"metrics.save_for_all_ranks": True}),
        ({"training.enable_loss_parallel": False}, {"parallelism.disable_loss_parallel": True}),
        ({"optimizer.fused": False}, {"optimizer.implementation": "foreach"}),
        ({"model.name": "llama"}, {"model.name": "llama3"}),
        ({"training.data_parallel_degree": 4}, {SHARD: 4, REPLICATE: 1}),
        ({"training.data_parallel_type": "ddp", "training.data_parallel_degree": 4}, {SHARD: 1, REPLICATE: 4}),
        ({"float8.enable_float8_linear": False}, {"model.converters": [], f"{FLOAT8}.filter_fqns": []}),
        ({"float8.enable_float8_linear": True}, {"model.converters": [FLOAT8], f"{FLOAT8}.filter_fqns": ["output"]}),
        ({"training.enable_fp8_linear": True}, {"model.converters": [FLOAT8], f"{FLOAT8}.filter_fqns": ["output"]}),
        ({"float8.enable_float8_linear": True, "float8.filter_fqns": []}, {f"{FLOAT8}.filter_fqns": []}),
        ({"model.converters": "float8"}, {"model.converters": [FLOAT8], f"{FLOAT8}.filter_fqns": []}),
        ({"model.converters": ["quantize.dense.float8", "float8"]}, {"model.converters": [FLOAT8]}),
    ],
    ids=lambda values: next(iter(values)),
)
def test_an_earlier_spelling_is_translated(load, written, expected):
    flat = load(written).flat()
    assert {key: flat[key] for key in expected} == expected


def test_a_flag_in_any_spelling_overrides_a_file_in_any_other(load):
    assert load({"training.batch_size": 3}, "--training.local_batch_size", "5").training.local_batch_size == 5
    assert load({"training.local_batch_size": 3}, "--training.batch-size", "5").training.local_batch_size == 5
    assert load({"model.converters": ["float8"]}, "--float8.no_enable_float8_linear")["model.converters"] == []
    assert load({"training.data_parallel_degree": 4}, f"--{SHARD}", "2")[SHARD] == 2


def test_two_spellings_in_one_file_must_agree(load):
    assert load({"training.batch_size": 3, "training.local_batch_size": 3}).training.local_batch_size == 3
    with pytest.raises(UserError, match=r":2: training\.local_batch_size: contradicts training\.batch_size on line 1"):
        load({"training.batch_size": 3, "training.local_batch_size": 4})


def test_replication_over_an_unknown_number_of_ranks_is_refused_with_the_fix(load):
    written = {"training.data_parallel_degree": -1, "training.data_parallel_type": "ddp"}
    with pytest.raises(UserError, match=f"--{REPLICATE} N"):
        load(written)
    config = load(written, f"--{REPLICATE}", "2")
    assert (config[SHARD], config[REPLICATE]) == (1, 2)


def active_value(neutral):
    return {bool: not neutral, int: 7, float: 0.25, list: ["wq"]}.get(type(neutral), "other")


def unsupported(*, refused):
    """Each spelling of the keys that are refused, or of those that are not, with a value that asks for something."""
    rules = {key: UNSUPPORTED.get(RENAMED.get(key, key)) for key in (*UNSUPPORTED, *RENAMED)}
    return [
        (key, active_value(rule.neutral))
        for key, rule in rules.items()
        if rule and isinstance(rule, Refused) == refused
    ]


def test_neutral_values_pass_in_silence():
    config = config_from_values({key: rule.neutral for key, rule in UNSUPPORTED.items()}, BUILT_IN)
    assert config == config_from_values({}, BUILT_IN)
    assert config_from_values({"model.norm_type": "fused_rmsnorm", "comm.trace_buf_size": 0}, BUILT_IN) == config


@pytest.mark.parametrize(("key", "value"), unsupported(refused=False))
def test_a_key_without_effect_changes_nothing(load, key, value):
    config, canonical = load({key: value}), RENAMED.get(key, key)
    assert config.flat() == load({}).flat()
    assert [notice.key for notice in config.notices] == [canonical] * isinstance(UNSUPPORTED[canonical], Ignored)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *unsupported(refused=True),
        ("activation_checkpoint.mode", "memory_budget"),
        ("model.converters", "mx"),
        ("model.converters", ["float8", "quantize.grouped_mm.float8"]),
    ],
)
def test_a_refusal_gives_an_override_that_works_on_the_same_file(load, key, value):
    with pytest.raises(UserError, match=rf"titan\.toml:1: {key}: .* Use --") as caught:
        load({key: value})
    load({key: value}, *shlex.split(str(caught.value).rpartition(" Use ")[2]))


def test_bf16_storage_is_refused_in_favour_of_compact_state(load):
    with pytest.raises(UserError, match=r"--optimizer\.state compact"):
        load({"training.dtype": "bfloat16"})


@pytest.mark.parametrize("section", ["parallelism", "experimental"])
@pytest.mark.parametrize("method", ["allgather", "alltoall"])
def test_a_context_degree_takes_effect_and_its_way_to_rotate_gets_a_notice(load, section, method):
    config = load({f"{section}.context_parallel_degree": 2, f"{section}.context_parallel_rotate_method": method})
    assert config.parallelism.context_degree == 2
    assert [notice.key for notice in config.notices] == ["parallelism.context_parallel_rotate_method"]
