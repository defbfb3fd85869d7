"""The folder that holds a run's checkpoints: finding, locking, publishing and removing them. Imports no torch."""

import fcntl
import itertools
import json
import logging
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from torchtitan_ext.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

MANIFEST_FILE = "manifest.json"
CHECKSUMS_FILE = "checksums.json"
OBJECTIVE_FILE = "objective.bin"

_STEP_NAME = re.compile(r"step-(0|[1-9][0-9]*)")
_UNFINISHED_NAME = re.compile(r"\.unfinished-(step-[0-9]+|trial)")


class DamagedCheckpoint(UserError):
    def __init__(self, checkpoint: Path, fault: str) -> None:
        step = step_of(checkpoint) or 0
        earlier = [other for other in list_steps(checkpoint.parent) if other < step]
        fix = (
            f"Go back to step-{earlier[-1]}, the one before; to resume, add --checkpoint.load_step {earlier[-1]}."
            if earlier
            else "There is no earlier one. Restore it from a copy, or move it away to start again."
        )
        super().__init__(f"The checkpoint {checkpoint} is damaged: {fault}. {fix}")


def step_of(checkpoint: Path) -> int | None:
    match = _STEP_NAME.fullmatch(checkpoint.name)
    return int(match[1]) if match else None


def list_steps(folder: Path) -> dict[int, Path]:
    """Every `step-N` in the folder, whoever wrote it, oldest first."""
    steps = ((step_of(path), path) for path in folder.glob("step-*") if path.is_dir())
    return dict(sorted((step, path) for step, path in steps if step is not None))


def is_ours(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST_FILE).exists() or (checkpoint / CHECKSUMS_FILE).exists()


def newest_checkpoint(dump_folder: Path, step: int | None = None) -> Path:
    """The newest step folder, or that of `step`, given a dump folder, a checkpoint folder or a step folder."""
    path = Path(dump_folder).expanduser()
    if not path.is_dir():
        raise UserError(f"There is no checkpoint in {path}: no such folder.")
    if is_ours(path) or (path / ".metadata").exists() or (step_of(path) is not None and not list_steps(path)):
        if step not in (None, step_of(path)):
            raise UserError(f"{path} is not the checkpoint of step {step}. Name the folder that holds all the steps.")
        return path
    folder = path if list_steps(path) else path / _configured_folder(path)
    steps = list_steps(folder)
    if not steps:
        raise UserError(f"There is no checkpoint in {path}. A run saves them only with --checkpoint.enable.")
    if step is not None and step not in steps:
        raise UserError(f"{folder} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    return steps[max(steps) if step is None else step]


def read_newest(dump_folder: Path, step: int | None, read: Callable[[Path], T]) -> T:
    """Call `read` on the newest checkpoint. If a running job prunes it meanwhile, try the one that replaced it."""
    path = newest_checkpoint(dump_folder, step)
    while True:
        try:
            with kept_from_pruning(path):
                return read(path)
        except (UserError, OSError):
            if path.exists():
                raise
        path = newest_checkpoint(dump_folder, step)


@contextmanager
def kept_from_pruning(checkpoint: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # it is gone or is not ours, or the file system has no locks
            fcntl.flock(stack.enter_context((checkpoint / MANIFEST_FILE).open("rb")), fcntl.LOCK_SH)
        yield


def _configured_folder(dump_folder: Path) -> Path:
    # job.save_config_file can give the effective config another name.
    for path in [dump_folder / "config.json", *sorted(dump_folder.glob("*.json"))]:
        try:
            return Path(json.loads(path.read_bytes())["checkpoint.folder"]).expanduser()
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return Path("checkpoint")


@contextmanager
def hold_folder(path: Path, lock_name: str = ".lock") -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The kernel frees the lock however the process ends."""
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path / lock_name).open("a+b", buffering=0))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                raise UserError(
                    f"Another run ({lock.read().decode(errors='replace') or 'just starting'}) is writing to {path}. "
                    "Stop it, or give this run its own job.dump_folder and checkpoint.folder."
                ) from None
            except OSError as error:  # some network file systems have no locks
                logger.warning(f"{path} cannot be locked ({error.strerror}): take care that only one run writes to it")
            lock.truncate(0)
            lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:
            raise UserError(
                f"Cannot write to {path}: {error.strerror}. "
                "Mend that, or choose another job.dump_folder or checkpoint.folder."
            ) from None
        yield


def unfinished(path: Path) -> Path:
    """The name that a folder has while it is being written or deleted, so that it is never taken for whole."""
    return path.with_name(f".unfinished-{path.name}")


def clear_unfinished(folder: Path) -> None:
    for path in folder.iterdir():
        if _UNFINISHED_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)


def publish(checkpoint: Path) -> None:
    """Give the unfinished folder its name, once all of it is on the disk."""
    draft = unfinished(checkpoint)
    for path in [*draft.rglob("*"), draft]:
        _sync(path)
    draft.rename(checkpoint)
    _sync(checkpoint.parent)


def prune(folder: Path, keep: int, best: int | None = None, earlier_bests: Sequence[int] = ()) -> None:
    """Delete all but the best and the newest `keep` resumable checkpoints. Any other folder neither counts nor goes."""
    resumable = [path for path in list_steps(folder).values() if _is_prunable(path)]
    for path in resumable[:-keep]:
        if step_of(path) not in (best, *earlier_bests):
            remove_step(path)


def remove_step(path: Path) -> None:
    """Delete a checkpoint, unless it has been changed since it was saved, or is being read."""
    if not _is_prunable(path):
        return
    try:
        with (path / MANIFEST_FILE).open("r+b") as manifest:
            if not _try_to_lock(manifest.fileno()):
                return
            path.rename(unfinished(path))
        shutil.rmtree(unfinished(path))
    except OSError as error:
        logger.warning(f"Could not delete the old checkpoint {path}: {error.strerror}")


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # where there are no locks, nobody holds one
    return True


def _is_prunable(checkpoint: Path) -> bool:
    """Whether it is a resumable checkpoint as we wrote it: not renamed, linked to, or added to."""
    try:
        manifest = json.loads((checkpoint / MANIFEST_FILE).read_bytes())
        written = {CHECKSUMS_FILE, *json.loads((checkpoint / CHECKSUMS_FILE).read_bytes())}
        is_resumable = manifest["step"] == step_of(checkpoint) and not manifest["weights_only"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return is_resumable and not checkpoint.is_symlink() and set(list_files(checkpoint)) == written


def list_files(checkpoint: Path) -> list[str]:
    return sorted(path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if not path.is_dir())


def set_aside(checkpoints: Sequence[Path]) -> Path:
    """Move checkpoints into a new folder beside them, where they are neither resumed nor pruned."""
    folder = checkpoints[0].parent
    aside = next(path for n in itertools.count(1) if not (path := folder / f"set-aside-{n}").exists())
    aside.mkdir()
    for path in checkpoints:
        path.rename(aside / path.name)
    _sync(aside)
    _sync(folder)
    return aside


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
