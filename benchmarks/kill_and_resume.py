"""Kill a training job with SIGKILL at random moments, restart it, and compare it with a run that was left alone.

    python benchmarks/kill_and_resume.py --kills 30 [--section.key value ...]

After each kill, every checkpoint on the disk must equal the unbroken run's of that step. After the last restart, so
must the final one, and `metrics.jsonl` must hold each step once. Exits with 1 if anything differs.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp

from torchtitan_ext.checkpoint.folder import list_steps

STEPS, INTERVAL = 12, 2
JOB = f"""
    debug_model.toml --model.dim 64 --model.n_layers 4 --model.n_heads 4 --training.seq_len 32
    --training.local_batch_size 2 --training.steps {STEPS} --training.enable_cpu_offload --metrics.log_freq 1
    --checkpoint.enable --checkpoint.interval {INTERVAL}
""".split()


def stored_tensors(checkpoint: Path) -> dict[str, torch.Tensor]:
    """Weights, optimizer state and progress, through torch's own reader."""
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors


class Job:
    def __init__(self, dump_folder: Path, arguments: list[str]) -> None:
        self.dump_folder, self.folder = dump_folder, dump_folder / "checkpoint"
        self._command = [sys.executable, "-m", "torchtitan_ext", "train", *JOB, *arguments]
        self._command += ["--job.dump_folder", str(dump_folder)]
        self._log = dump_folder.with_suffix(".log")

    def start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)

    def wait_until(self, condition: Callable[[], bool]) -> float:
        while self._process.poll() is None and not condition():
            time.sleep(0.002)
        if self._process.returncode:
            raise RuntimeError(f"The job failed:\n{self._log.read_text()[-4000:]}")
        return time.monotonic()

    def wait_for_save(self, step: int) -> float:
        """Until that save has begun."""
        names = (f".unfinished-step-{step}", f"step-{step}")
        return self.wait_until(lambda: any((self.folder / name).exists() for name in names))

    def finish(self) -> None:
        self.wait_until(lambda: False)

    def kill(self) -> bool:
        """Kill the ranks and their launcher. Returns whether they were still there to be killed."""
        if self._process.poll() is not None:
            return False
        ranks = psutil.Process(self._process.pid).children(recursive=True)
        for process in [*ranks, self._process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        return True

    def losses(self) -> list[tuple[int, float]]:
        rows = map(json.loads, (self.dump_folder / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row["loss"]) for row in rows]

    def differing_steps(self, unbroken: "Job") -> list[int]:
        def is_same(path: Path) -> bool:
            ours, theirs = stored_tensors(path), stored_tensors(unbroken.folder / path.name)
            return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)

        return [step for step, path in list_steps(self.folder).items() if not is_same(path)]


def measure(folder: Path, arguments: list[str], kills: int, kills_per_run: int, seed: int) -> dict[str, int]:
    unbroken = Job(folder / "unbroken", arguments)
    unbroken.start()
    began = unbroken.wait_for_save(2 * INTERVAL)
    save_seconds = unbroken.wait_until((unbroken.folder / f"step-{2 * INTERVAL}").exists) - began
    interval_seconds = unbroken.wait_for_save(3 * INTERVAL) - began
    unbroken.finish()

    rng = random.Random(seed)
    counts = {"kills": 0, "kills_inside_a_save": 0, "runs": 0, "runs_that_differ": 0}
    while counts["kills"] < kills:
        counts["runs"] += 1
        mode = ("disabled", "async")[counts["runs"] % 2]
        keys = ["--checkpoint.keep_latest_k", "2", "--checkpoint.async_mode", mode]
        job, differing = Job(folder / f"run-{counts['runs']}", [*arguments, *keys]), []
        for kills_left in range(min(kills_per_run, kills - counts["kills"]), 0, -1):
            saves = range(max(list_steps(job.folder), default=0) + INTERVAL, STEPS + 1, INTERVAL)
            if not saves:
                break
            step = rng.choice(saves[: max(1, len(saves) // kills_left)])
            job.start()
            job.wait_until(lambda job=job: not any(job.folder.glob(".unfinished-*")))  # those of the last kill
            job.wait_for_save(step)
            time.sleep(rng.uniform(0, rng.choice([save_seconds, 2 * interval_seconds])))
            counts["kills"] += job.kill()
            counts["kills_inside_a_save"] += any(job.folder.glob(".unfinished-step-*"))
            differing += job.differing_steps(unbroken)
        job.start()
        job.finish()
        differing += job.differing_steps(unbroken)
        is_same = not differing and STEPS in list_steps(job.folder) and job.losses() == unbroken.losses()
        counts["runs_that_differ"] += not is_same
        print(f"run {counts['runs']} ({mode}): {'same' if is_same else f'DIFFERS {differing}'}", file=sys.stderr)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--kills-per-run", type=int, default=1, help="kills before a run is allowed to finish")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["--nproc", str(args.nproc), *overrides]
        counts = measure(Path(folder), arguments, args.kills, args.kills_per_run, args.seed)
    print(json.dumps(counts))
    return 1 if counts["runs_that_differ"] else 0


if __name__ == "__main__":
    sys.exit(main())
