"""The outside extensions of a saved run, for a model that cannot be built without them."""

import logging
from collections.abc import Iterable
from pathlib import Path

from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import recorded_config
from torchtitan_ext.config.schema import import_extension
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.families import outside_families

logger = logging.getLogger(__name__)


def import_run(checkpoint: SavedCheckpoint, others: Iterable[str] = ()) -> Config:
    """The run's config, as for one rank. `others` are extensions that it had without naming them in job.extensions."""
    values = {key: value for key, value in checkpoint.manifest.config.items() if not key.startswith("parallelism.")}
    extensions = []
    for name in dict.fromkeys([*values.get("job.extensions", ()), *others]):
        logger.info(f"Importing {name}, an extension of the run")
        try:
            _refuse_code_from(checkpoint.path, name)
            extensions.append(import_extension(name))
        except UserError as error:
            raise UserError(f"The model of {checkpoint.path} needs the extension {name}, but {error}.") from None
    config = recorded_config(values, extensions)
    outside_families(config)  # which imports them
    return config


def _refuse_code_from(step_folder: Path, extension: str) -> None:
    """A run's folder may be a download, and a dotted name could lead from the current folder into it."""
    here, step_folder = Path.cwd().resolve(), step_folder.resolve()
    module = here.joinpath(*extension.partition(":")[0].split("."))
    for folder in (step_folder, *step_folder.parents[:2]):
        if module.is_relative_to(folder) and not here.is_relative_to(folder):
            raise UserError(f"it lies in {folder}, and no code is run from a run's folder. If you trust it, install it")
