"""What a run starts from: going back, another run's folder, seeds, LoRA's base, and torchtitan's checkpoints."""

import os
import pickle
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.checkpoint_fakes import (
    ARGS,
    FakeState,
    checkpointer,
    describe,
    flip_a_bit,
    folders_in,
    one_rank,
    progress_at,
    resume,
    save_steps,
    whole_tensor,
)
from torchtitan_ext.checkpoint.folder import read_newest
from torchtitan_ext.checkpoint.manifest import Progress
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.config.options import Notice, Refusal
from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.families import plain_spec

ADAPTERS = {"layers.0.attention.wq.lora_a": (2, 8), "layers.0.attention.wq.lora_b": (8, 2)}
BASE = {"kind": "huggingface", "location": "models/a", "fingerprint": "aaaa"}


@pytest.fixture(autouse=True, scope="module")
def process_group():
    with one_rank():
        yield


def lora(base=BASE, **keys):
    config = {"lora.enable": True, "lora.rank": 2, "lora.alpha": 4.0} | {f"lora.{k}": v for k, v in keys.items()}
    return describe(config=config, base_weights=base)


def gives_weights_of(source, step):
    return all(
        torch.equal(source.read(name, Box.whole(shape)), whole_tensor(name, "weight", shape, step))
        for name, shape in plain_spec(ARGS).shapes.items()
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"interval": 5, "export_dtype": "bfloat16", "last_save_model_only": True}, []),
        ({"load_step": 3}, [(Refusal, "load_step")]),
        ({"create_seed_checkpoint": True}, [(Refusal, "create_seed_checkpoint")]),
        ({"initial_load_model_only": False, "initial_load_in_hf": True}, [(Refusal, "initial_load_model_only")]),
        ({"enable": True}, []),
        ({"enable": True, "export_dtype": "bfloat16"}, [(Notice, "export_dtype")]),
        ({"enable": True, "exclude_from_loading": ["lr_scheduler"]}, [(Notice, "exclude_from_loading")]),
    ],
)
def test_options_that_cannot_take_effect_say_so(keys, expected):
    findings = CheckpointOptions(**keys).review(None)
    assert [(type(finding), finding.key.removeprefix("checkpoint.")) for finding in findings] == expected


# Going back


def test_going_back_keeps_the_later_steps_out_of_the_way(tmp_path):
    save_steps(tmp_path, [2, 4, 6])
    assert resume(tmp_path, load_step=2)[0].holds(2)
    assert folders_in(tmp_path) == ["set-aside-1", "step-2"]
    assert resume(tmp_path)[1].step == 2  # killed before its first save, and restarted without the flag
    save_steps(tmp_path, [4, 5], keep_latest_k=1)
    assert gives_weights_of(SavedCheckpoint(tmp_path / "checkpoint/set-aside-1/step-6"), 6)


def test_a_restart_with_the_same_load_step_does_not_go_back_again(tmp_path, caplog):
    save_steps(tmp_path, [2, 4])
    newest = save_steps(tmp_path, [3, 5], load_step=2)
    assert resume(tmp_path, load_step=2)[1].step == 5
    assert "already followed" in caplog.text
    assert resume(tmp_path, describe(config={"optimizer.lr": 0.1}), load_step=2, load_only=True)[1].step == 2
    flip_a_bit(newest / "__0_0.distcp")
    assert resume(tmp_path, load_step=2)[1].step == 2
    assert folders_in(tmp_path) == ["set-aside-1", "set-aside-2", "step-2"]


def test_an_option_that_a_later_release_adds_does_not_make_a_restart_go_back_again(tmp_path):
    save_steps(tmp_path, [2, 4])
    save_steps(tmp_path, [3, 5], load_step=2)
    assert resume(tmp_path, describe(config={"kernels.backend": "auto"}), load_step=2)[1].step == 5


def test_a_failed_way_back_moves_nothing(tmp_path):
    folder = save_steps(tmp_path, [2, 4]).parent
    with pytest.raises(UserError, match=r"load_step is 3, .* It has: 2, 4"):
        resume(tmp_path, load_step=3)
    flip_a_bit(folder / "step-2/__0_0.distcp")
    with pytest.raises(UserError, match="damaged"):
        resume(tmp_path, load_step=2)
    assert folders_in(tmp_path) == ["step-2", "step-4"]


def test_a_finished_run_with_a_weights_only_last_save(tmp_path, caplog):
    save_steps(tmp_path, [50, 100], last=True, last_save_model_only=True)
    assert resume(tmp_path, last_save_model_only=True)[1].step == 100
    assert "has finished" in caplog.text

    longer = describe(config={"training.steps": 200})
    with pytest.raises(UserError, match=r"holds only weights.*load_step 50.*exclude_from_loading optimizer"):
        resume(tmp_path, longer)
    state, progress = resume(tmp_path, longer, exclude_from_loading=["optimizer"])
    assert state.holds(100, ["weight"]) and (state.updates_done, progress) == (0, progress_at(100))


# Another run's folder


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (describe(architecture=replace(ARGS, n_layers=3)), "another model: n_layers was 1 and is now 3"),
        (describe(architecture=replace(ARGS, rope_theta=1e4)), "rope_theta was 500000.0 and is now 10000.0"),
        (lora(), "lora.enable was null and is now true"),
        (describe(data_identity={"dataset": "builtin", "seq_len": 8}), "other data: seq_len was 16 and is now 8"),
    ],
)
def test_another_runs_folder_says_what_differs(tmp_path, run, message):
    save_steps(tmp_path, [1])
    with pytest.raises(UserError, match=rf"{message}.*another job\.dump_folder"), checkpointer(tmp_path, run):
        pass


def test_other_settings_are_taken_from_the_config_and_listed(tmp_path, caplog):
    save_steps(tmp_path, [1], describe(config={"optimizer.lr": 0.1}))
    assert resume(tmp_path, describe(config={"optimizer.lr": 0.2}))[1].step == 1
    assert "optimizer.lr was 0.1 and is now 0.2" in caplog.text


def test_state_is_left_out_once_and_not_at_every_restart(tmp_path):
    save_steps(tmp_path, [1])
    run, keys = describe(data_identity={"dataset": "sft"}), {"exclude_from_loading": ["dataloader", "optimizer"]}
    state, progress = resume(tmp_path, run, **keys)
    assert progress == Progress(1, 1000, None)
    assert state.holds(1, ["weight"]) and not state.holds(1, ["exp_avg"]) and state.updates_done == 0

    save_steps(tmp_path, [2], run, **keys)
    state, progress = resume(tmp_path, run, **keys)
    assert state.holds(2) and progress == progress_at(2)


def test_the_step_count_cannot_restart_in_the_same_folder(tmp_path):
    save_steps(tmp_path, [1])
    with pytest.raises(UserError, match=r"train_state.*initial_load_path"):
        resume(tmp_path, exclude_from_loading=["train_state"])


# Starting points


def test_initial_weights_serve_only_a_new_run(tmp_path):
    save_steps(tmp_path / "old", [3])
    keys = {"initial_load_path": str(tmp_path / "old")}
    with checkpointer(tmp_path, enable=False, **keys) as new:
        assert not new.resumes and gives_weights_of(new.initial_weights(), 3)
        assert new.load(FakeState()) == Progress()
    save_steps(tmp_path, [1], **keys)
    shutil.rmtree(tmp_path / "old")
    with checkpointer(tmp_path, **keys) as restarted:
        assert restarted.resumes and restarted.initial_weights() is None
    with pytest.raises(UserError, match=r"initial_load_path: .*no such folder"):
        resume(tmp_path / "other", **keys)


def test_the_whole_state_can_come_from_another_folder(tmp_path):
    keys = {"initial_load_path": str(save_steps(tmp_path / "old", [3])), "initial_load_model_only": False}
    state, progress = resume(tmp_path, **keys)
    assert state.holds(3) and progress == progress_at(3)
    state, progress = resume(tmp_path, exclude_from_loading=["train_state", "dataloader"], **keys)
    assert state.holds(3) and progress == Progress()

    keys["initial_load_path"] = str(save_steps(tmp_path / "seed", [0]))
    with pytest.raises(UserError, match="has no optimizer state"):
        resume(tmp_path, **keys)


def test_initial_weights_with_the_same_shapes_but_other_heads_are_refused(tmp_path):
    path = str(save_steps(tmp_path / "old", [3]))
    with pytest.raises(UserError, match="n_heads was 2 and is now 4"):
        resume(
            tmp_path, describe(architecture=replace(ARGS, n_heads=4, n_kv_heads=2, head_dim=2)), initial_load_path=path
        )


def test_a_seed_gives_weights_and_nothing_else(tmp_path):
    assert not SavedCheckpoint(save_steps(tmp_path, [0], create_seed_checkpoint=True)).has_optimizer
    with checkpointer(tmp_path, describe(data_identity={"dataset": "other"})) as run:
        assert gives_weights_of(run.initial_weights(), 0) and run.load(FakeState()) == Progress()
    with pytest.raises(UserError, match="already has step-0"):
        resume(tmp_path, create_seed_checkpoint=True)


# LoRA


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lora(alpha=8.0), "lora.alpha was 4.0 and is now 8.0"),
        (lora(BASE | {"location": "models/b", "fingerprint": "bbbb"}), 'other base weights: .*location was "models/a"'),
        (describe(), "lora.enable was true"),
    ],
)
def test_adapters_need_their_settings_and_their_base(tmp_path, run, message):
    save_steps(tmp_path, [1], lora(), FakeState(ADAPTERS))
    with pytest.raises(UserError, match=message):
        resume(tmp_path, run, FakeState(ADAPTERS))
    assert resume(tmp_path, lora(BASE | {"location": "moved"}, dropout=0.1), FakeState(ADAPTERS))[0].holds(1)


def test_a_checkpoint_as_the_frozen_base_is_found_again(tmp_path):
    base = save_steps(tmp_path / "base", [3])
    adapters = save_steps(tmp_path / "lora", [1], lora(), FakeState(ADAPTERS), initial_load_path=str(base))
    assert SavedCheckpoint(adapters).manifest.base_weights == SavedCheckpoint(base).origin
    for folder, step, path in [("lora", 1, base), ("lora", 1, None), ("further", 0, adapters)]:
        with checkpointer(tmp_path / folder, lora(), initial_load_path=path and str(path)) as run:
            assert run.resumes and gives_weights_of(run.initial_weights(), 3)
            assert run.load(state := FakeState(ADAPTERS)).step == step and state.holds(1, ["weight"])

    with pytest.raises(UserError, match="other base weights"):
        resume(tmp_path / "lora", lora(), initial_load_path=str(save_steps(tmp_path / "base", [4])))
    with pytest.raises(UserError, match=r"only LoRA adapters.*--merge"):
        resume(tmp_path / "full", initial_load_path=str(adapters))


def test_a_full_run_of_format_1_knows_its_base_only_by_name(tmp_path, caplog):
    def named(location, base=BASE):
        return describe(config={"model.pretrained": str(location)}, base_weights=base)

    (tmp_path / "a").mkdir()
    save_steps(tmp_path, [1], named(tmp_path / "a", base=None))
    assert resume(tmp_path, named(tmp_path / "a"))[1].step == 1
    with pytest.raises(UserError, match="other base weights"):
        resume(tmp_path, named(tmp_path / "b"))
    (tmp_path / "a").rename(tmp_path / "b")
    assert resume(tmp_path, named(tmp_path / "b"))[1].step == 1 and "all the same" in caplog.text


def test_a_command_to_paste_has_its_paths_quoted(tmp_path):
    folder = tmp_path / "it's a run"
    adapters = save_steps(folder, [1], lora())
    for run, keys in (
        (lora(), {"exclude_from_loading": ["train_state"]}),
        (describe(), {"initial_load_path": str(adapters)}),
    ):
        with pytest.raises(UserError) as refusal:
            resume(folder if run.adapters_only else tmp_path, run, **keys)
        assert shlex.quote(str(adapters)) in str(refusal.value)


# Beside a run that prunes


def test_a_checkpoint_that_is_being_read_is_not_pruned(tmp_path):
    save_steps(tmp_path, [1])

    def read(path):
        save_steps(tmp_path, [2, 3], keep_latest_k=1)
        return gives_weights_of(SavedCheckpoint(path), 1)

    assert read_newest(tmp_path, None, read)
    save_steps(tmp_path, [4], keep_latest_k=1)
    assert folders_in(tmp_path) == ["step-4"]


def test_if_it_goes_all_the_same_the_newer_one_is_taken(tmp_path):
    def replace_by_next(step):
        save_steps(tmp_path, [step + 1])
        shutil.rmtree(tmp_path / f"checkpoint/step-{step}")

    def read(path):
        saved = SavedCheckpoint(path)
        if saved.step == 1:
            replace_by_next(1)
        return gives_weights_of(saved, 2)

    save_steps(tmp_path, [1])
    assert read_newest(tmp_path, None, read)
    with checkpointer(tmp_path, load_only=True) as reader:
        replace_by_next(2)
        state = FakeState()
        assert reader.load(state).step == 3 and state.holds(3)


# torchtitan's checkpoints, written by the stock writer in each release's layout


def weights_at(step, field="weight"):
    return {name: whole_tensor(name, field, shape, step) for name, shape in plain_spec(ARGS).shapes.items()}


def titan_state(release, step=5):
    def stored(name):
        if release != "0.3":
            return name
        for layer in ("wq", "wk", "wv"):
            name = name.replace(f"attention.{layer}", f"attention.qkv_linear.{layer}")
        return name.replace("output", "lm_head")

    weights = {stored(name): tensor for name, tensor in weights_at(step).items()}
    optimizer = {f"param_groups.{name}.lr": 1e-3 for name in weights}
    optimizer |= {f"state.{name}.step": torch.tensor(float(step)) for name in weights}
    for field in ("exp_avg", "exp_avg_sq"):
        optimizer |= {f"state.{stored(name)}.{field}": tensor for name, tensor in weights_at(step, field).items()}
    rest = {"optimizer": optimizer, "lr_scheduler": {"last_epoch": step}, "dataloader": {"dp_rank_0": b"pickled"}}
    if release == "0.1":
        model = weights | {"freqs_cis": torch.ones(4, 2, dtype=torch.complex64)}
        return {"model": model, "train_state": {"step": torch.tensor(step, dtype=torch.int32)}, **rest}
    return {**weights, "train_state": {"step": step, "ntokens_seen": 777}, **rest}


def save_as_titan(state, path):
    dcp.save(state, checkpoint_id=path)
    return str(path)


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_torchtitans_checkpoint_is_a_starting_point(tmp_path, release):
    path = save_as_titan(titan_state(release), tmp_path / "titan/step-5")
    with checkpointer(tmp_path, initial_load_path=path) as run:
        assert gives_weights_of(run.initial_weights(), 5)
        assert run.initial_weights().origin["path"] == path
    state, progress = resume(tmp_path, initial_load_path=path, initial_load_model_only=False)
    assert state.holds(5) and state.updates_done == 5
    assert progress == Progress(5, 0 if release == "0.1" else 777, None)


@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_matrices_that_torchtitan_stores_together_are_taken_apart(tmp_path, release):
    """0.3 does so only in the optimizer's state."""
    args, state = replace(ARGS, dim=12, n_heads=6, n_kv_heads=2, head_dim=2), {"train_state": {"step": 5}}
    for field in ("weight", "exp_avg", "exp_avg_sq"):
        tensors = {name: whole_tensor(name, field, shape, 5) for name, shape in plain_spec(args).shapes.items()}
        if release == "0.4" or field != "weight":
            by_group = [tensors.pop(f"layers.0.attention.w{x}.weight").view(2, -1, 12) for x in "qkv"]
            tensors["layers.0.attention.qkv_linear.wqkv.weight"] = torch.cat(by_group, dim=1).flatten(0, 1)
        if release == "0.4":
            pair = [tensors.pop(f"layers.0.feed_forward.w{x}.weight") for x in "13"]
            tensors["layers.0.feed_forward.w13.weight"] = torch.stack(pair)
        state |= tensors if field == "weight" else {f"optimizer.state.{n}.{field}": t for n, t in tensors.items()}
    state |= {f"optimizer.state.{name}.step": torch.tensor(5.0) for name in tensors}
    keys = {"initial_load_path": save_as_titan(state, tmp_path / "titan"), "initial_load_model_only": False}
    rows = Shard("layers.0.attention.wq.weight", (12, 12), Box((5, 2), (6, 7)), True, True)  # across two groups
    loaded = FakeState(shards=[rows, *FakeState(plain_spec(args).shapes).shards])
    with checkpointer(tmp_path, describe(architecture=args), **keys) as run:
        run.load(loaded)
    assert loaded.holds(5) and loaded.updates_done == 5


def test_torchtitans_folder_is_not_resumed_but_its_seed_is_used(tmp_path):
    save_as_titan(weights_at(0), tmp_path / "checkpoint/step-0")
    with checkpointer(tmp_path) as run:
        assert gives_weights_of(run.initial_weights(), 0)
    save_as_titan(titan_state("0.2"), tmp_path / "checkpoint/step-5")
    with pytest.raises(UserError, match=r"not a checkpoint of torchtitan-ext.*initial_load_path"):
        resume(tmp_path)


def test_missing_extra_and_misshapen_tensors_are_named(tmp_path):
    weights = weights_at(0) | {"norm.weight": torch.ones(9), "layers.0.attention.wq.bias": torch.ones(8)}
    del weights["output.weight"]
    message = r"lacks output.weight; the model has no .*wq.bias; it holds norm.weight as \[9\] instead of \[8\]"
    with pytest.raises(UserError, match=message):
        resume(tmp_path, initial_load_path=save_as_titan(weights, tmp_path / "titan"))


def test_a_tied_model_takes_an_output_matrix_only_if_it_is_the_embedding(tmp_path):
    tied, weights = describe(architecture=replace(ARGS, tie_embeddings=True)), weights_at(0)
    with pytest.raises(UserError, match=r"the model has no output\.weight"):
        resume(tmp_path, tied, initial_load_path=save_as_titan(weights, tmp_path / "untied"))
    weights["output.weight"] = weights["tok_embeddings.weight"]
    with checkpointer(tmp_path, tied, initial_load_path=save_as_titan(weights, tmp_path / "tied")) as run:
        assert run.initial_weights() is not None


def test_damage_to_torchtitans_checkpoint_is_found(tmp_path):
    path, weights = tmp_path / "titan", weights_at(0)
    save_as_titan(weights, path)
    data = path / "__0_0.distcp"
    flip_a_bit(data, data.read_bytes().index(weights["norm.weight"].numpy().tobytes()))
    with checkpointer(tmp_path, initial_load_path=str(path)) as run:
        with pytest.raises(UserError, match=r"corrupted where it holds norm\.weight"):
            gives_weights_of(run.initial_weights(), 0)
        os.truncate(data, 100)
        with pytest.raises(UserError, match="truncated"):
            gives_weights_of(run.initial_weights(), 0)


def test_metadata_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "titan").mkdir()
    (tmp_path / "titan/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match=r"names \w+\.mkdir"):
        resume(tmp_path, initial_load_path=str(tmp_path / "titan"))
    assert not (tmp_path / "ran").exists()
