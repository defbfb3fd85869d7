"""The launcher by itself, with real processes and signals, and ranks that only pretend to train."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.launch_jobs import Job, run_on_two_nodes, wait_until
from torchtitan_ext.errors import UserError
from torchtitan_ext.launch.environment import allocator_defaults
from torchtitan_ext.launch.failure import GRACE_SECONDS, Failure
from torchtitan_ext.launch.logs import logging_ranks
from torchtitan_ext.launch.stopping import SAME_KEYPRESS_SECONDS


def launch(folder, behaviour, ranks=2, **options):
    return Job([sys.executable, "-m", "tests.support.launch_ranks", behaviour, str(ranks)], folder, **options)


def test_chosen_ranks_log_and_all_listen_on_loopback_only(tmp_path):
    with launch(tmp_path, "describe", ranks=3, LOG_RANK="1,2") as job:
        assert job.finish() == 0, job.output
    lines = sorted(job.output.splitlines())
    assert [(line[:15], line[-21:]) for line in lines] == [
        (f"[rank{rank}]:[titan]", f"INFO - this is rank {rank}") for rank in (1, 2)
    ]
    for rank in range(3):
        facts = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert set(facts["listening"]) == {"127.0.0.1"}
        assert facts["allocator"] == "expandable_segments:True"


def test_ctrl_z_pauses_the_ranks_and_ctrl_c_waits_for_a_slow_save(tmp_path):
    with launch(tmp_path, "save_when_allowed", LOG_RANK="0,1") as job:
        job.wait_for("ready", times=2)
        ranks = psutil.Process(job.process.pid).children()
        job.process.send_signal(signal.SIGTSTP)
        everyone = [*ranks, psutil.Process(job.process.pid)]
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in everyone))
        job.process.send_signal(signal.SIGCONT)

        job.press_ctrl_c()
        job.wait_for("saving", times=2)
        job.process.terminate()  # schedulers repeat themselves; only a second Ctrl-C gives up on the save
        time.sleep(GRACE_SECONDS + 0.5)
        (tmp_path / "allowed").touch()
        assert job.finish() == 0, job.output
    assert len(list(tmp_path.glob("saved*"))) == 2
    assert job.output.count("Stopping after this step") == 1


def test_a_signal_during_start_up_and_a_closed_log_do_not_prevent_the_save(tmp_path):
    (tmp_path / "allowed").touch()
    with launch(tmp_path, "save_when_allowed", stdout=subprocess.PIPE) as job:
        job.process.stdout.close()
        wait_until(psutil.Process(job.process.pid).children)
        job.process.terminate()
        assert (job.finish(), job.output) == (0, "")
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_second_ctrl_c_ends_at_once(tmp_path):
    with launch(tmp_path, "save_when_allowed") as job:
        job.wait_for("ready")
        job.press_ctrl_c()
        job.wait_for("saving")
        time.sleep(2 * SAME_KEYPRESS_SECONDS)
        job.press_ctrl_c()
        assert job.finish() == 130
    assert not list(tmp_path.glob("saved*"))


def test_ranks_and_their_helpers_die_with_the_launcher(tmp_path):
    with launch(tmp_path, "save_when_allowed", LOG_RANK="0,1") as job:
        job.wait_for("ready", times=2)
        job.process.kill()
        assert job.finish() == -signal.SIGKILL
    assert len(job.descendants) >= 2


def test_the_cause_is_shown_even_if_a_broken_connection_is_reported_first(tmp_path):
    with launch(tmp_path, "fail_after_the_others_noticed") as job:
        assert job.finish() == 1
    assert job.output.startswith("Rank 1 crashed")
    assert job.output.endswith("ValueError: the real cause\n")
    assert job.output.count("Traceback") == 1


def test_a_rank_that_hangs_is_explained_when_another_times_out(tmp_path):
    with launch(tmp_path, "hang_on_one_rank") as job:
        assert job.finish() == 1
    assert job.output.startswith("Rank 0 lost contact with another rank")
    assert "--comm.train_timeout_seconds" in job.output


def test_a_native_crash_shows_the_output_of_a_rank_that_does_not_log(tmp_path):
    with launch(tmp_path, "segfault_while_the_others_hang") as job:
        assert job.finish() == 1
    assert job.output.startswith("Rank 1 ended with signal 11")
    assert "last words" in job.output
    assert "in segfault_while_the_others_hang" in job.output


def test_one_ranks_user_error_ends_the_others_and_has_no_traceback(tmp_path):
    with launch(tmp_path, "refuse_while_the_others_hang") as job:
        assert (job.finish(), job.output) == (1, "mend this\n")


def test_under_torchrun_a_failure_ends_a_waiting_rank_on_another_node(tmp_path):
    statuses, output = run_on_two_nodes(tmp_path, "tests.support.launch_ranks", "refuse_while_the_others_hang")
    assert (statuses, output.count("Error: mend this")) == ([1, 1], 1)


@pytest.mark.parametrize(("value", "ranks"), [("", {0}), ("1", {1}), ("0, 1", {0, 1}), ("0,1,2,3", {0, 1})])
def test_log_rank(monkeypatch, value, ranks):
    monkeypatch.setenv("LOG_RANK", value)
    assert logging_ranks(2) == ranks


@pytest.mark.parametrize("value", ["all", "-1", "2", "0,x", ","])
def test_a_log_rank_that_names_no_rank_is_refused(monkeypatch, value):
    monkeypatch.setenv("LOG_RANK", value)
    with pytest.raises(UserError, match="LOG_RANK"):
        logging_ranks(2)


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_allocator_settings_are_left_alone(name):
    assert allocator_defaults({name: "max_split_size_mb:128"}) == {}


def test_expandable_segments_are_off_under_wsl(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert allocator_defaults({}) == {}


def test_an_abort_by_nccls_watchdog_is_explained():
    output = "[PG ID 0 Rank 1] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE) ran for 600 s"
    hidden, shown = (Failure.from_exit(1, -signal.SIGABRT, unseen) for unseen in (output, ""))
    assert "NCCL aborted it" in hidden.message and not hidden.is_cause
    assert all("--comm.train_timeout_seconds" in failure.message for failure in (hidden, shown))
