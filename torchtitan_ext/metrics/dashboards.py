"""TensorBoard and Weights & Biases, both under torchtitan's tags."""

import io
import itertools
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtitan_ext.errors import UserError, optional_import
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.metrics.history import append_whole
from torchtitan_ext.metrics.report import Rates, StepReport, percent

_WANDB_KEYS = {"entity": "WANDB_TEAM"} | {
    name: f"WANDB_RUN_{name.upper()}" for name in ("name", "id", "notes", "tags", "group", "job_type")
}


def scalars(report: StepReport, rates: Rates, device_capacity_bytes: int | None) -> dict[str, float]:
    """The report by tag. Times are per step."""
    values = {
        "loss_metrics/global_avg_loss": report.loss,
        "loss_metrics/global_max_loss": report.max_loss,
        "validation_metrics/loss": report.val_loss,
        "grad_norm": report.grad_norm,
        "lr": report.lr,
        "n_tokens_seen": report.tokens_seen,
        "throughput(tps)": rates.tokens_per_second_per_device,
        "tflops": rates.tflops,
        "mfu(%)": rates.mfu_percent,
        "time_metrics/end_to_end(s)": report.seconds / rates.steps,
        "time_metrics/data_loading(s)": report.data_seconds / rates.steps,
        "time_metrics/data_loading(%)": percent(report.data_seconds, report.seconds),
        "time_metrics/forward_backward(s)": report.forward_backward_seconds / rates.steps,
        "time_metrics/optimizer(s)": report.optimizer_seconds / rates.steps,
        "time_metrics/host_wait(s)": report.host_wait_seconds / rates.steps,
        "memory/max_active(GiB)": report.device_peak_bytes / GIB,
        "memory/max_active(%)": percent(report.device_peak_bytes, device_capacity_bytes),
        "memory/max_reserved(GiB)": report.device_reserved_bytes / GIB,
        "memory/max_reserved(%)": percent(report.device_reserved_bytes, device_capacity_bytes),
        "memory/num_alloc_retries": report.alloc_retries,
        "memory/num_ooms": report.ooms,
        "memory/host_peak(GiB)": report.host_peak_bytes / GIB,
        **{f"loss_metrics/{name}": value for name, value in report.figures_of(held_out=False).items()},
        **{f"validation_metrics/{name}": value for name, value in report.figures_of(held_out=True).items()},
    }
    return {tag: value for tag, value in values.items() if value is not None}


class TensorBoard:
    """Events in `folder/DATE-TIME/rank_folder`. A resumed run continues the curves of the newest run there."""

    def __init__(self, folder: Path, first_step: int, rank_folder: str = "") -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        earlier = [run / rank_folder for run in sorted(folder.glob("[0-9]*-[0-9]*")) if (run / rank_folder).is_dir()]
        if first_step > 1 and earlier:
            run = earlier[-1]
        else:
            minute = time.strftime("%Y%m%d-%H%M")
            names = itertools.chain([minute], (f"{minute}-{number:02}" for number in itertools.count(2)))
            run = next(path for name in names if not (path := folder / name / rank_folder).exists())
        run.mkdir(parents=True, exist_ok=True)
        self._path = run / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        # This drops the steps from here on. On a fresh run too: TensorBoard acts on it only if it has seen one before.
        self._append(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._append(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def _append(self, **fields: Any) -> None:
        """Not through SummaryWriter, whose thread dies of a full disk, with a traceback."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append_whole(self._path, record.getvalue())

    def close(self, failed: bool) -> None:
        """Nothing is left open."""


class WeightsAndBiases:
    """Set up by wandb's own environment variables, and by torchtitan's. A resumed run continues its earlier one."""

    def __init__(self, folder: Path, config: Mapping[str, Any], first_step: int = 1) -> None:
        wandb = optional_import("wandb", "metrics.enable_wandb", "wandb")
        settings: dict[str, Any] = {name: os.environ[key] for name, key in _WANDB_KEYS.items() if os.environ.get(key)}
        if "tags" in settings:
            settings["tags"] = [tag.strip() for tag in settings["tags"].split(",") if tag.strip()]
        id_file = folder / "wandb_run_id"
        settings.setdefault("id", id_file.read_text() if first_step > 1 and id_file.exists() else secrets.token_hex(6))
        folder.mkdir(parents=True, exist_ok=True)
        id_file.write_text(settings["id"])
        try:
            project, resume = os.environ.get("WANDB_PROJECT", "torchtitan-ext"), os.environ.get("WANDB_RESUME", "allow")
            self._run = wandb.init(project=project, dir=str(folder), config=dict(config), resume=resume, **settings)
        except wandb.Error as error:
            raise UserError(
                f"metrics.enable_wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline to log to disk."
            ) from error

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
