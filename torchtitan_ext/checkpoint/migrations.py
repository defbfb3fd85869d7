"""What a run keeps from the checkpoint format that it began in, where a later release would do otherwise.

Imports no torch. `data/readers.py` has the earlier readers themselves, and `format_1.py` works out format 1's spec.
"""

from pathlib import Path
from typing import Any

from torchtitan_ext.checkpoint.manifest import Manifest

_HELD_OUT_KEYS = [f"validation.{name}" for name in ("dataset", "hub_split", "steps", "seq_len")]


def reader_version(saved: Manifest) -> int:
    """The version of the run's data reader. Format 1 had only one reader, and did not record it."""
    return (saved.data_source or {}).get("reader_version", 1)


def decisions(saved: Manifest) -> dict[str, Any]:
    """The values that the run chose for options that its config left open.

    Before format 3, DPO's reference was the base even if the run began from tuned adapters.
    """
    config = saved.config
    kinds = {entry.get("dataset") for entry in config.get("data.mix") or ()} | {config.get("training.dataset")}
    began_tuned = config.get("lora.init_adapter") or config.get("checkpoint.initial_load_path")
    if saved.format_version < 3 and "preference" in kinds and config.get("lora.enable") and began_tuned:
        return saved.decisions | {"dpo.reference": "base"}
    return saved.decisions


def has_same_held_out(saved: Manifest, now: Manifest) -> bool:
    """Whether both validate on the same data. Before format 3, only the settings that name it were recorded."""
    if saved.held_out is not None:
        return saved.held_out == now.held_out

    def settings(manifest: Manifest) -> list[Any]:
        path = manifest.config.get("validation.dataset_path")
        source = Path(path).expanduser().resolve() if path else manifest.data_identity  # which it is split off
        return [source, *map(manifest.config.get, _HELD_OUT_KEYS)]

    return settings(saved) == settings(now)
