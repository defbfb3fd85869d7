"""However a run ends between two steps, its last good step is on the disk, and resumes as if nothing had happened."""

import json
import os
import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support.data_fixtures import write_rows
from tests.support.ranks import on_ranks
from tests.support.runs import RUN, STEPS, final_state, logged, run
from tests.support.training import OFFLOAD, tiny_config
from torchtitan_ext.checkpoint import checkpointer
from torchtitan_ext.checkpoint.folder import list_steps
from torchtitan_ext.data import opening
from torchtitan_ext.data.storage import hub
from torchtitan_ext.data.text import windows
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension
from torchtitan_ext.launch.stopping import StopSignals
from torchtitan_ext.launch.training import train
from torchtitan_ext.metrics.reporter import Reporter
from torchtitan_ext.training import trainer
from torchtitan_ext.training.executor import Executor

# A step takes 396 tokens, so these two files last for a little more than two steps each.
ROWS = [[{"text": f"{name} {number:02} " * 4} for number in range(25)] for name in ("early", "later")]

hooks = []  # what the extension does after each step
stream_faults = []


def _stream(path):
    def rows():
        for number, row in enumerate((*ROWS[0], *ROWS[1])):
            if number == 30 and stream_faults:
                raise stream_faults[0]
            yield row["text"]

    return hub._through_outages("some/text", rows)


class Planted(Extension):
    def contribute(self, policies, job):
        policies.after_step.append(lambda model: [hook() for hook in hooks])

    def datasets(self):
        return {"stream": _stream}


def at_call(count, action):
    calls = iter(range(1, count + 1))
    return lambda: action() if next(calls, None) == count else None


def throw(error):
    raise error


def failing(owner, name, count, error):
    original, check = getattr(owner, name), at_call(count, lambda: throw(error))
    return patch.object(owner, name, lambda *args, **kwargs: (check(), original(*args, **kwargs))[1])


def spoilt_loss():
    original, factors = Executor.forward_backward, iter([1, 1])
    return patch.object(Executor, "forward_backward", lambda *args: original(*args) * next(factors, torch.nan))


def ways_to_end(data):
    """Each is a hook or a patch for the last rank, with the ranks that it is for, and what the user is told."""
    later, mine = data / "1.jsonl", dist.get_rank() == dist.get_world_size() - 1
    broken = "".join(json.dumps(row) + "\n" for row in ROWS[1][:9]) + '{"text": oops}\n'

    def after(step, action):
        return patch(f"{__name__}.hooks", [at_call(step, action)] * mine)

    def on_last_rank(planted):
        return planted if mine else ExitStack()

    def edit(text):
        if mine:
            later.write_text(text)
        dist.barrier()
        return ExitStack()

    def outage():
        return after(1, lambda: stream_faults.append(ConnectionResetError()))

    signals = {number.name: number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)}
    return {
        **{name: (lambda n=n: after(2, lambda: os.kill(os.getpid(), n)), None) for name, n in signals.items()},
        "a broken row": (lambda: edit(broken), "1.jsonl:10: this row is not valid JSON"),
        "a deleted file": (lambda: after(1, later.unlink), "Cannot read"),
        "a replaced file": (lambda: after(1, lambda: later.write_text('{"text": "new"}')), "has changed during"),
        "an outage": (outage, "has an outage"),
        "a hook that crashes": (lambda: after(2, lambda: 1 / 0), "ZeroDivisionError"),
        "a hook that exits": (lambda: after(2, lambda: throw(SystemExit(3))), "SystemExit"),
        "a dashboard": (lambda: on_last_rank(failing(Reporter, "report", 2, KeyError("planted"))), "planted"),
        "a loss that is not finite": (lambda: on_last_rank(spoilt_loss()), "Step 3 is not finite"),
        "the host's memory": (lambda: failing(Executor, "forward_backward", 3, MemoryError()), "ran out of memory"),
        "validation": (lambda: failing(Executor, "summed_loss", 2, RuntimeError("planted")), "planted"),
        "a save": (lambda: failing(checkpointer, "write_pieces", 1, OSError(5, "planted")), "planted"),
    }


def _end_in_each_way(folder, ways):
    windows._CHARS_PER_CALL, opening._SURVEYED_DOCUMENTS, hub.RETRY_SECONDS = 1, 1, (0,)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    data, outcomes = folder / "data", {}
    values = OFFLOAD | {"training.dataset": "text", "training.dataset_path": str(data), "model.n_layers": 1}
    values |= {"job.extensions": [f"{__name__}:Planted"], "validation.enable": True, "validation.freq": 2}
    values |= {"validation.dataset": "builtin", "validation.steps": 1, "checkpoint.interval": 4}
    values |= {"training.local_batch_size": 6}

    def restore_data():
        stream_faults.clear()
        dist.barrier()
        if dist.get_rank() == 0:
            data.mkdir(exist_ok=True)
            for index, rows in enumerate(ROWS):
                write_rows(data / f"{index}.jsonl", rows)
        dist.barrier()

    restore_data()
    run(folder / "unbroken", values)
    for name, (plant, expected) in ways_to_end(data).items():
        if ways and name not in ways:
            continue
        own = values | ({"training.dataset": "stream"} if name == "an outage" else {})
        stop, said = StopSignals(abort=lambda: None), ""
        stop.listen()
        try:
            with plant():
                train(tiny_config(RUN | own | {"job.dump_folder": str(folder / name)}), lambda s=stop: s.requested)
        except BaseException as error:
            said = f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"
        dist.barrier()
        saved = list(list_steps(folder / name / "checkpoint"))
        assert (expected or "") in said and bool(expected) == bool(said), (name, said)
        assert not expected or f"Step {saved[-1]} is saved" in said, (name, said)
        outcomes[name] = saved, logged(folder / name, "step")[-1]
        restore_data()
        run(folder / name, own)
    return outcomes


@pytest.mark.parametrize(
    ("ranks", "ways"),
    [(1, None), (2, ["a broken row", "an outage", "a hook that crashes", "a dashboard", "a loss that is not finite"])],
    ids=["every way", "on one rank of two"],
)
def test_the_last_good_step_is_saved_and_resumes(tmp_path, ranks, ways):
    outcomes = on_ranks(ranks, _end_in_each_way, tmp_path, ways)[0]
    assert len(outcomes) == (len(ways) if ways else 15)
    for name, (saved, last_logged) in outcomes.items():
        assert 2 <= saved[-1] < STEPS and saved[-1] - last_logged in (0, 1), name  # a step is logged after its hooks
        torch.testing.assert_close(final_state(tmp_path / name), final_state(tmp_path / "unbroken"), rtol=0, atol=0)


def _break_and_resume(folder, edits):
    windows._CHARS_PER_CALL = 1
    path, refusals = folder / "a.jsonl", []
    values = {"training.dataset": "text", "training.dataset_path": str(path), "checkpoint.interval": 2}
    values |= {"checkpoint.keep_latest_k": 1, "model.n_layers": 1}
    for rows in edits:
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        try:
            run(folder / "out", values)
        except UserError as error:
            refusals.append((str(error), list(list_steps(folder / "out/checkpoint"))))
    return refusals


def test_only_what_follows_the_stop_may_be_mended(tmp_path):
    before, after = (*ROWS[0], *ROWS[1][:9]), ROWS[1][9:]
    edits = [[*before, "oops", *after], [{"text": "another"}, *before[1:], *after], [*before, *after]]
    (broken, saved), (edited_too_early, _) = on_ranks(1, _break_and_resume, tmp_path, edits)[0]
    assert "Step 3 is saved" in broken and saved == [2, 3], "such a save prunes nothing"
    assert "other data" in edited_too_early
    assert logged(tmp_path / "out", "step") == list(range(1, STEPS + 1))


def _stop_during_an_outage(folder):
    windows._CHARS_PER_CALL, opening._SURVEYED_DOCUMENTS, trainer._STOP_POLL_SECONDS = 1, 1, 0.1
    is_waiting = threading.Event()
    hooks.append(lambda: stream_faults.append(ConnectionResetError()))
    values = {"job.extensions": [f"{__name__}:Planted"], "training.dataset": "stream", "job.dump_folder": str(folder)}
    hub.RETRY_SECONDS = (3600,)
    with (
        patch.object(hub.logger, "warning", lambda *_: threading.Timer(2, is_waiting.set).start()),
        patch("torchtitan_ext.data.feed._PATIENCE_SECONDS", 0),
        pytest.raises(UserError, match=r"(?s)stopped while it waited.*Step 2 is saved"),
    ):
        train(tiny_config(RUN | values), is_waiting.is_set)
    for thread in threading.enumerate():
        if thread.name.startswith("feed"):
            thread.join(10)
            assert not thread.is_alive(), "it would hold up the end of the process"


def test_a_stop_does_not_wait_for_an_outage_to_end(tmp_path: Path):
    on_ranks(1, _stop_during_an_outage, tmp_path)
