"""Run a function on several ranks. They are forked from a process that has torch loaded, so they start at once."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import sys
import time
import traceback

from torchtitan_ext.errors import UserError

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def on_ranks(ranks, function, *args, device="cpu", timeout_seconds=600, environment=None, **kwargs):
    """The result of `function(*args, **kwargs)` from each of `ranks` new processes, which share a process group.

    `device` is "cpu", "sim" or "cuda"; a config's `job.device = "auto"` finds it. `function` must be importable.
    `environment` is added to each rank's before it uses the device.
    The first rank to fail ends the others, and its UserError is raised as such.
    """
    if device == "sim":
        from tests import simdevice

        simdevice.require()
    listener = socket.create_server(("127.0.0.1", 0))
    waiting, processes, results = {}, [], {}
    try:
        for rank in range(ranks):
            ours, theirs = _context.Pipe(duplex=False)
            arguments = (
                rank,
                ranks,
                listener,
                device,
                environment or {},
                theirs,
                pickle.dumps((function, args, kwargs)),
            )
            processes.append(_context.Process(target=_run_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        deadline = time.monotonic() + timeout_seconds
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} did not finish in {timeout_seconds} s"
            for connection in ready:
                rank = waiting.pop(connection)
                results[rank] = _receive(connection, rank)
        return [results[rank] for rank in range(ranks)]
    finally:
        listener.close()
        for process in processes:
            process.kill()
            process.join()


def _receive(connection, rank):
    try:
        outcome, value = pickle.loads(connection.recv_bytes())
    except EOFError:
        raise AssertionError(f"rank {rank} died without a word") from None
    if outcome == "refused":
        raise UserError(value)
    assert outcome == "returned", f"rank {rank} failed:\n{value}"
    return value


def _run_rank(rank, ranks, listener, device_type, environment, connection, call):
    faulthandler.enable()
    if sys.platform == "linux":  # or, on few cores, gloo's socket thread preempts the holder of a lock and spins on it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    address, port = listener.getsockname()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(environment)
    if device_type != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        import torch.distributed as dist

        from tests import simdevice
        from torchtitan_ext.distributed.world import process_group
        from torchtitan_ext.machine.device import select_device

        if device_type == "sim":
            simdevice.install()
        if rank == 0:
            _store = dist.TCPStore(
                address, port, None, True, wait_for_workers=False, master_listen_fd=listener.fileno()
            )
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # every rank is a client of that store
        function, args, kwargs = pickle.loads(call)
        with process_group(select_device(device_type, rank), 300):
            connection.send_bytes(pickle.dumps(("returned", function(*args, **kwargs))))
            _linger()
    except UserError as error:
        connection.send_bytes(pickle.dumps(("refused", str(error))))
    except BaseException:
        connection.send_bytes(pickle.dumps(("failed", traceback.format_exc())))
    _linger()


def _linger():
    """Until the test ends this rank: the others may still need its store and sockets."""
    multiprocessing.parent_process().join()
    os._exit(0)
