"""Degrees, pipeline splits and batch sizes: what works, and what is refused before anything loads."""

import pytest

from tests.support.training import tiny_config
from torchtitan_ext.config.load import load_config
from torchtitan_ext.distributed.layout import Layout
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.models.source import architecture
from torchtitan_ext.parallel.geometry import Geometry

PP = {"pipeline_parallel_degree": 2}
INTERLEAVED = PP | {"pipeline_parallel_schedule": "interleaved_1f1b"}


def geometry(ranks, values):
    values = {key if "." in key else f"parallelism.{key}": value for key, value in values.items()}
    config = tiny_config({"training.global_batch_size": None, "model.n_layers": 8} | values)
    return Geometry.of(config, architecture(config.model, config.checkpoint), ranks)


def test_the_shard_degree_takes_the_ranks_that_are_left():
    found = geometry(24, PP | {"tensor_parallel_degree": 2, "data_parallel_replicate_degree": 2})
    assert found.layout == Layout(pipeline=2, replicate=2, shard=3, tensor=2)
    assert found.global_batch_size == 8 * 6


def test_context_ranks_shard_the_weights_and_share_a_batch():
    found = geometry(12, {"context_parallel_degree": 2, "data_parallel_replicate_degree": 2})
    assert (found.layout.shard, found.layout.gradient_ranks, found.layout.data_ranks) == (6, 12, 6)
    assert (str(found.layout), found.global_batch_size) == ("replicate 2 x FSDP 3 x CP 2", 8 * 6)


@pytest.mark.parametrize(
    "values, blocks",
    [
        (PP, [4, 4]),
        (PP | {"pipeline_parallel_last_stage_less_layers": 3}, [5, 3]),
        (PP | {"pipeline_parallel_split_points": ["layers.2"]}, [2, 6]),
        (INTERLEAVED, [2, 2, 3, 1]),
        (INTERLEAVED | {"pipeline_parallel_layers_per_stage": 3}, [2, 2, 3, 1]),
        (
            PP
            | {
                "module_fqns_per_model_part": [
                    ["tok_embeddings"],
                    [*(f"layers.{i}" for i in range(8)), "norm", "output"],
                ]
            },
            [0, 8],
        ),
    ],
)
def test_pipeline_splits(values, blocks):
    stages = geometry(2, values).stages
    assert [len(stage) for stage in stages] == blocks
    assert [layer for stage in stages for layer in stage] == list(range(8))


@pytest.mark.parametrize(
    "ranks, values, message",
    [
        (2, {"tensor_parallel_degree": 8}, r"does not fit 2 rank\(s\). Run with NGPU=8.* one of 1, 2"),
        (4, {"data_parallel_shard_degree": 2}, "does not fit 4 rank"),
        (6, {"tensor_parallel_degree": 3}, r"does not divide the query heads \(4\).* that work are 1, 2\."),
        (4, {"tensor_parallel_degree": 4}, r"key and value heads \(2\).* that work are 1, 2\."),
        (2, {"tensor_parallel_degree": 2, "training.seq_len": 33}, r"training.seq_len \(33\)"),
        (9, {"pipeline_parallel_degree": 9}, "at most 8"),
        (2, PP | {"model.tie_embeddings": True}, "share one matrix"),
        (2, PP | {"pipeline_parallel_split_points": ["layers.2", "layers.4"]}, "into 3 stages.* needs 2 stages"),
        (2, PP | {"pipeline_parallel_split_points": ["layers.8"]}, "from layers.0 to layers.7"),
        (2, PP | {"module_fqns_per_model_part": [["layers.0"], ["output"]]}, "once each and in order"),
        (2, PP | {"pipeline_parallel_microbatch_size": 8}, "that work are 1, 2, 4"),
        (2, PP | {"pipeline_parallel_microbatches": 3}, "that work are 2, 4, 8"),
        (2, PP | {"pipeline_parallel_schedule": "ZBVZeroBubble"}, "use one of 1F1B, GPipe, Interleaved1F1B"),
        (2, PP | {"offload.activations": True}, "does not work with pipeline parallel"),
        (6, {"context_parallel_degree": 3}, r"3 does not divide the query heads \(4\).* that work are 1, 2\."),
        (8, {"context_parallel_degree": 4, "tensor_parallel_degree": 2}, r"parallel rank has \(2\).* are 1, 2\."),
        (3, {"context_parallel_degree": 2}, r"context_parallel_degree 2 does not fit 3 rank\(s\). Run with NGPU=2"),
        (3, {"training.global_batch_size": 32}, "--training.global_batch_size 48"),
        (1, {"training.global_batch_size": 32, "training.gradient_accumulation_steps": 2}, "only one of the two"),
    ],
)
def test_refusals_give_what_works(ranks, values, message):
    with pytest.raises(UserError, match=message):
        geometry(ranks, values)


def test_a_flag_takes_the_place_of_its_alternative_in_the_file(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("[training]\nepochs = 3\nglobal_batch_size = 64\n[lr_scheduler]\nwarmup_steps = 9\n")
    flags = "--training.steps 5 --training.gradient_accumulation_steps 2 --lr_scheduler.warmup_ratio 0.2"
    config = load_config(path, flags.split(), BUILT_IN)
    assert (config.training.epochs, config.training.steps, config.training.micro_batches(1)) == (None, 5, 2)
    assert config.notices == ()
