"""What follows a run's last step: the export, if one is asked for, and the closing lines of the log."""

import logging
from pathlib import Path

from torchtitan_ext.checkpoint.folder import list_steps
from torchtitan_ext.checkpoint.manifest import Best
from torchtitan_ext.training.run import Run

logger = logging.getLogger(__name__)


def export_last_step(run: Run, checkpoint: Path, step: int) -> None:
    from torchtitan_ext.export import export_checkpoint

    output = Path(run.config.job.dump_folder).expanduser() / "huggingface" / checkpoint.name
    if not output.exists():
        export_checkpoint(checkpoint, output)
    elif step > run.start.step:
        logger.warning(f"Replacing {output}, which an earlier run to this step exported")
        export_checkpoint(checkpoint, output, overwrite=True)
    logger.info(f"The Hugging Face export is in {output}")


def log_outcome(run: Run, step: int, best: Best | None) -> None:
    options = run.config.checkpoint
    if best and step < run.total_steps:
        logger.info(f"Stopping early: {best.validations_since} validation(s) have shown no progress.")
    if best and options.keep_best and best.step in list_steps(run.checkpointer.folder):
        logger.info(f"The best step is {best.step}, with {best.loss:.4f}. `export --best` takes it.")
    unsaved = "" if options.enable else " The weights were not saved; --checkpoint.enable does that."
    logger.info(f"Training is complete at step {step}.{unsaved}")
