"""Real training through run_train.sh and through torchrun: what is printed, how it stops, and how it fails."""

import json
import math
import re

import pytest

from tests.support.launch_jobs import REPOSITORY, Job, run_on_two_nodes

CONFIG = """
[job]
dump_folder = "out"
device = "cpu"

[training]
steps = 5
seq_len = 16
local_batch_size = 1
mixed_precision_param = "float32"

[lr_scheduler]
warmup_steps = 1

[metrics]
log_freq = 1
"""
LOG_LINE = re.compile(r"\[titan\] \d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} - [\w.]+ - INFO - (.*)")
PROGRESS_LINE = re.compile(r".*: [\d,]+(/[\d,]+ \(\d+%\))?")
WITH_A_NOTICE = ("--metrics.save_for_all_ranks",)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my runs"
    folder.mkdir()
    (folder / "tiny.toml").write_text(CONFIG)
    return folder


def train(folder, *overrides, ranks=2):
    return Job([REPOSITORY / "run_train.sh", *overrides], folder, CONFIG_FILE="tiny.toml", NGPU=str(ranks))


def train_on_two_nodes(folder, *overrides):
    return run_on_two_nodes(folder, "torchtitan_ext", "train", "tiny.toml", *overrides)


def fault(kind):
    return "--job.extensions", "tests.support.launch_faults:Fault", "--fault.kind", kind


def rows(folder, dump_folder="out"):
    return [json.loads(line) for line in (folder / dump_folder / "metrics.jsonl").read_text().splitlines()]


def test_a_normal_run_says_each_thing_once_and_two_nodes_train_as_one_does(folder):
    with train(folder, "--profiling.enable_profiling", "--profiling.profile_freq=5", *WITH_A_NOTICE) as job:
        assert job.finish() == 0, job.output
    notice, *lines = (line for line in job.output.splitlines() if not PROGRESS_LINE.fullmatch(line))
    assert notice.startswith("Notice: metrics.save_for_all_ranks")
    assert all(map(LOG_LINE.fullmatch, lines)), job.output
    messages = [LOG_LINE.fullmatch(line)[1] for line in lines]
    assert len(messages) == len(set(messages))
    assert len(list(folder.glob("out/profile_traces/iteration_5/rank?_trace.json"))) == 2

    statuses, output = train_on_two_nodes(folder, "--job.dump_folder=nodes", *WITH_A_NOTICE)
    assert statuses == [0, 0], output
    assert (output.count("Notice:"), output.count("step:  5")) == (1, 1)
    for name in ("step", "loss", "grad_norm"):
        expected = [row[name] for row in rows(folder)]
        assert [row[name] for row in rows(folder, "nodes")] == pytest.approx(expected, rel=1e-5)


def test_sigterm_and_ctrl_c_finish_the_step_and_save(folder):
    stopped_at = 0
    for stop in (lambda job: job.process.terminate(), Job.press_ctrl_c):
        with train(folder, "--training.steps=100000", "--checkpoint.enable") as job:
            job.wait_for("grad_norm:")
            stop(job)
            assert job.finish() == 0, job.output
        steps = [row["step"] for row in rows(folder)]
        assert steps == list(range(1, len(steps) + 1))
        assert steps[-1] > stopped_at
        stopped_at = steps[-1]
        assert (folder / "out" / "checkpoint" / f"step-{stopped_at}").is_dir()


def test_a_crash_shows_the_error_of_the_rank_that_does_not_log(folder):
    with train(folder, *fault("crash")) as job:
        assert job.finish() == 1
    assert "Rank 1 crashed" in job.output
    assert job.output.endswith("ZeroDivisionError: planted in the last rank\n")
    assert job.output.count("Traceback") == 1


def test_a_crash_on_one_node_ends_both_and_is_shown_once(folder):
    statuses, output = train_on_two_nodes(folder, *fault("crash"))
    assert statuses == [1, 1]
    assert output.count("Error: Rank ") == 1, output
    assert output.count("ZeroDivisionError: planted in the last rank") == 1


def test_a_mistake_in_the_config_is_shown_once_on_two_nodes(folder):
    statuses, output = train_on_two_nodes(folder, "--training.stepz=3")
    assert statuses == [1, 1]
    assert output.count("training.stepz") == 1, output


def test_a_killed_rank_is_explained_as_host_memory(folder):
    with train(folder, *fault("kill")) as job:
        assert job.finish() == 1
    assert "Rank 1 was killed" in job.output
    assert "host memory" in job.output
    assert "Traceback" not in job.output


def test_a_nan_on_one_rank_stops_all_and_names_the_step_once(folder):
    with train(folder, *fault("nan"), "--checkpoint.enable", "--checkpoint.interval=1") as job:
        assert job.finish() == 1
    _, error = job.output.split("Error: ")
    assert "step 3" in error.lower()
    assert "training.skip_non_finite_steps" in error
    assert "Traceback" not in job.output
    assert sorted(path.name for path in folder.glob("out/checkpoint/step-*")) == ["step-1", "step-2"]


def test_a_nan_on_one_rank_is_skipped_by_all_if_asked(folder):
    with train(folder, *fault("nan"), "--training.skip_non_finite_steps", "--training.enable_cpu_offload") as job:
        assert job.finish() == 0, job.output
    assert re.search(r"(?i)skip.*step 3|step 3.*skip", job.output)
    later = [row for row in rows(folder) if row["step"] > 3]
    assert len(later) == 2
    assert all(math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"]) for row in later)


@pytest.mark.parametrize(
    ("overrides", "ranks", "named"), [(["--training.stepz=3"], 2, "training.stepz"), ([], "two", "NGPU")]
)
def test_a_mistake_is_one_message(folder, overrides, ranks, named):
    with train(folder, *overrides, ranks=ranks) as job:
        assert job.finish() == 1
    assert job.output.startswith("Error: ")
    assert job.output.count(named) == 1
    assert "Traceback" not in job.output
