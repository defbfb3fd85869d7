"""A frozen base that is streamed from a disk."""

import errno
import json
import logging
import os
import shutil
import signal
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests import simdevice
from tests.support.exhaustive import if_exhaustive
from tests.support.hf_models import save_llama
from tests.support.ranks import on_ranks
from tests.support.runs import final_state, run
from tests.support.settings import COMPILE, EARLY, TIED, accumulating, pipeline, recompute, replicate
from tests.support.training import OFFLOAD, TINY, tiny_config, tiny_trainer, train, train_each, train_on_rank
from torchtitan_ext.engine.fast import prepared_file
from torchtitan_ext.engine.fast.disk_base import BUFFERS
from torchtitan_ext.engine.fast.prepared_file import PreparedFile
from torchtitan_ext.errors import UserError
from torchtitan_ext.nn import nf4

LORA = OFFLOAD | {"lora.enable": True, "model.n_layers": 7, "training.steps": 3} | accumulating(1, size=4)
QLORA = LORA | {"lora.quantize_base": "nf4"}


def on_disk(folder):
    return {"offload.frozen": "disk", "offload.disk_path": str(folder)}


def assert_identical(ours, theirs):
    assert ours.losses == theirs.losses and ours.norms == theirs.norms and ours.val_loss == theirs.val_loss
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)


CASES = {
    "one rank": (
        1,
        [
            LORA | TIED | {"validation.enable": True, "validation.steps": 2},
            QLORA | accumulating(3) | recompute("full") | {"offload.resident_layers": 2},
            QLORA | accumulating(3) | EARLY | {"model.n_layers": 2},
            LORA | accumulating(3) | {"offload.max_micro_batches": 2, "training.mixed_precision_param": "float32"},
            LORA | {"parallelism.fsdp_reshard_after_forward": "never"},
            LORA | {"offload.resident_layers": 7},
        ],
    ),
    "compiled": (1, [LORA | COMPILE | {"model.n_layers": 4}]),
    "FSDP 3": (3, [QLORA | accumulating(2) | recompute("full"), *if_exhaustive(LORA | recompute("2"))]),
    "replicas and stages": (2, [QLORA | replicate(2), LORA | pipeline("Interleaved1F1B") | {"model.n_layers": 12}]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_cases("one rank")
def test_it_trains_bit_for_bit_as_with_the_base_in_memory(name, accelerator, tmp_path):
    ranks, cases = CASES[name]
    runs = [values | more for values in cases for more in ({}, on_disk(tmp_path), on_disk(tmp_path))]
    outcomes = train_each(runs, ranks, accelerator(ranks))
    for in_memory, prepared, reused in zip(outcomes[::3], outcomes[1::3], outcomes[2::3], strict=True):
        assert_identical(prepared, in_memory)
        assert_identical(reused, in_memory)


def _read_and_pinned_bytes(values):
    with tiny_trainer(values) as trainer:
        trainer.step()
        with patch.object(PreparedFile, "read", autospec=True, side_effect=PreparedFile.read) as read:
            trainer.step()
        return sum(len(call.args[1]) for call in read.call_args_list), simdevice.counters().pinned_live_bytes


def test_a_step_reads_each_block_at_most_twice_into_a_few_buffers(tmp_path):
    values = LORA | on_disk(tmp_path) | recompute("full") | {"model.dim": 256, "model.ffn_dim": 1024, "lora.rank": 1}
    (one, shallow), (four, _), (_, deep) = (
        on_ranks(1, _read_and_pinned_bytes, values | accumulating(count) | {"model.n_layers": n}, device="sim")[0]
        for count, n in ((1, 8), (4, 8), (1, 16))
    )
    block_bytes = min(path.stat().st_size for path in tmp_path.glob("*.base")) / 8
    assert one == four == 2 * (8 - BUFFERS) * block_bytes
    assert deep - shallow < block_bytes


def _starts(runs):
    """For each run: its outcome, what it said of the file, and whether it quantised anything."""
    lines, handler, results = [], logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    prepared_file.logger.addHandler(handler)
    prepared_file.logger.setLevel(logging.INFO)
    for values in runs:
        with patch.object(nf4, "quantize", side_effect=nf4.quantize) as quantize:
            outcome = train_on_rank(values)
        results.append(SimpleNamespace(outcome=outcome, said=" ".join(lines), quantised=quantize.called))
        lines.clear()
    return results


def starts(*runs):
    return on_ranks(1, _starts, runs)[0]


@pytest.fixture
def pretrained(tmp_path):
    save_llama(tmp_path / "model", num_hidden_layers=4)
    sizes = dict.fromkeys(key for key in TINY if key.startswith("model."))
    return QLORA | sizes | {"model.pretrained": str(tmp_path / "model"), "training.steps": 2}


def test_the_next_start_does_not_quantise_unless_the_source_has_changed(pretrained, tmp_path):
    values = pretrained | on_disk(tmp_path / "disk")
    first, second, other_rank = starts(values, values, values | {"lora.rank": 2})
    assert first.quantised and "preparing" in first.said
    assert not second.quantised and not other_rank.quantised and "as prepared before" in second.said

    save_llama(tmp_path / "model", num_hidden_layers=4, seed=1)
    changed, in_memory = starts(values, pretrained)
    assert "its source has changed" in changed.said and changed.outcome.losses != first.outcome.losses
    assert_identical(changed.outcome, in_memory.outcome)
    assert len(list((tmp_path / "disk").glob("*.base"))) == 1


def _killed_while_preparing(values):
    with patch.object(PreparedFile, "_publish", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        train_on_rank(values)


def test_a_file_that_is_unfinished_or_altered_is_never_trusted(pretrained, tmp_path):
    values = pretrained | on_disk(tmp_path / "disk")
    with pytest.raises(AssertionError, match="died"):
        on_ranks(1, _killed_while_preparing, values)
    (path,) = (tmp_path / "disk").glob("*.base")
    after_the_kill, in_memory = starts(values, pretrained)
    assert "left unfinished" in after_the_kill.said
    assert_identical(after_the_kill.outcome, in_memory.outcome)

    os.truncate(path, 1000)
    assert "the file has changed" in starts(values)[0].said
    path.with_suffix(".json").write_text(json.dumps([]))
    assert "left unfinished" in starts(values)[0].said

    status, rotten = path.stat(), bytearray(path.read_bytes())
    rotten[len(rotten) // 2] ^= 1
    path.write_bytes(rotten)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UserError, match=r"\.base is damaged\. Run the same command again"):
        starts(values)
    assert_identical(starts(values)[0].outcome, in_memory.outcome)


def _on_a_full_disk(values, is_known_before):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    usage = shutil.disk_usage(values["offload.disk_path"])._replace(free=10_000)
    known, sudden = patch("shutil.disk_usage", return_value=usage), patch.object(prepared_file, "transfer")
    with known if is_known_before else sudden as mock:
        mock.side_effect = None if is_known_before else full
        train_on_rank(values)


@pytest.mark.parametrize(
    ("is_known_before", "message"), [(True, "free, but the frozen weights need"), (False, "No space left on device")]
)
def test_a_full_disk_is_one_error_and_leaves_nothing(is_known_before, message, tmp_path):
    values = LORA | on_disk(tmp_path) | {"lora.rank": 1, "model.n_layers": 1, "lora.targets": ["wq"]}
    with pytest.raises(UserError, match=rf"offload\.disk_path.*{message}"):
        on_ranks(1, _on_a_full_disk, values, is_known_before)
    assert not [path for path in tmp_path.iterdir() if path.stat().st_size]


def _resumed_elsewhere(folder):
    values = QLORA | {"training.steps": 6, "training.gradient_accumulation_steps": None}
    run(folder / "unbroken", values)
    run(folder / "broken", values, stop_after=1)
    for _ in range(2):
        run(folder / "broken", values | on_disk(folder / "disk"), stop_after=2)
    run(folder / "broken", values)


def test_a_run_resumes_with_its_base_in_either_place(tmp_path):
    on_ranks(2, _resumed_elsewhere, tmp_path)
    torch.testing.assert_close(final_state(tmp_path / "broken"), final_state(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        ({"offload.disk_path": None}, "--offload.disk_path FOLDER"),
        ({"lora.enable": False}, "--lora.enable"),
        ({"offload.weights": False}, "--offload.weights true"),
        ({"offload.engine": "stock"}, "--offload.engine fast"),
    ],
)
def test_what_it_needs_is_named(values, fix):
    with pytest.raises(UserError, match=f"offload.frozen.*{fix}"):
        tiny_config(LORA | on_disk("folder") | values)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"offload\.disk_path \(.*file/disk\)"):
        train(LORA | on_disk(tmp_path / "file" / "disk"))
