"""Finds a run's best step, or says why it has none. Imports no torch."""

import json
from pathlib import Path

from torchtitan_ext.checkpoint.folder import MANIFEST_FILE, list_steps, newest_checkpoint
from torchtitan_ext.checkpoint.manifest import Best, Manifest
from torchtitan_ext.errors import UserError, first_few


def best_step(dump_folder: Path) -> int:
    """The step with the lowest held-out loss, as the newest checkpoint knows it."""
    newest = newest_checkpoint(dump_folder)
    steps = list_steps(newest.parent)
    choose = f"Choose one with --step: {first_few(list(steps)[::-1], 10)}."
    try:
        saved = Manifest(**json.loads((newest / MANIFEST_FILE).read_bytes()))
        best = Best(**saved.best) if saved.best else None
    except (OSError, ValueError, TypeError):
        raise UserError(f"{newest} has no {MANIFEST_FILE} that says which step is the best. {choose}") from None
    if best and best.step in steps:
        return best.step
    if not saved.config.get("checkpoint.keep_best"):
        raise UserError(f"{dump_folder} has not kept its best step. A run does so with --checkpoint.keep_best.")
    if best is None:
        raise UserError(f"{dump_folder} had not yet measured a loss on its held-out data at {newest.name}. {choose}")
    raise UserError(f"{dump_folder} no longer has its best step. {why_best_is_missing(best)} {choose}")


def why_best_is_missing(best: Best) -> str:
    causes = {
        False: "came before checkpoint.keep_best was turned on",
        True: "was deleted, as happens once a later step is better, even if checkpoint.load_step then goes back",
    }
    cause = ", or ".join(causes.values()) if best.was_kept is None else causes[best.was_kept]
    return f"Step {best.step}, with a held-out loss of {best.loss:.4f}, {cause}."
