"""The difference between two configs, with its reasons, and the user's TOML with it applied. Imports no torch."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import as_written
from torchtitan_ext.config.text import read_text
from torchtitan_ext.config.values import show

_SAME_BATCH = "the global batch stays as it was"
_RECOMPUTING = {
    "none": "there is room for all activations, so none is recomputed",
    "selective": "some activations are recomputed, and the rest fit",
    "full": "only each block's input is kept; backward recomputes the rest",
}
# A pair is the reason for raising the value, or turning it on, and then for the opposite.
_REASONS: dict[str, str | tuple[str, str]] = {
    "training.enable_cpu_offload": ("the training state moves to host memory", "the training state fits the GPUs"),
    "training.local_batch_size": ("larger micro-batches fit, and run faster", "smaller micro-batches need less memory"),
    "training.gradient_accumulation_steps": _SAME_BATCH,
    "training.tile_tokens": "the MLP holds one tile's temporaries at a time",
    "training.loss_chunk_tokens": "fewer logits are held at a time",
    "offload.engine": "the fast engine needs less host memory and moves fewer bytes",
    "offload.weights": ("the weights leave the GPU too", "the weights fit the GPU, so they cross the bus only once"),
    "offload.resident_layers": "the GPU has room for this many blocks, which spares the bus and the host",
    "offload.activations": ("each block's input waits on the host", "the blocks' inputs fit the GPU"),
    "offload.max_micro_batches": "this many micro-batches share one gather of a block, and wait on the host",
    "activation_checkpoint.selective_ac_option": "the least recomputation that fits",
    "parallelism.fsdp_reshard_after_forward": "blocks do not stay gathered",
    "optimizer.state": "8 bytes per parameter; allowed, and it changes the maths",
    "lora.enable": "only adapters are trained; allowed, and it changes the maths",
    "lora.quantize_base": "the frozen blocks take 4.5 bits; allowed, and it changes the maths",
}


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def reason(self) -> str:
        reason = _RECOMPUTING[self.new] if self.key == "activation_checkpoint.mode" else _REASONS[self.key]
        return reason if isinstance(reason, str) else reason[self.new < self.old]

    @property
    def flag(self) -> str:
        return f"--{self.key}={self.new if isinstance(self.new, str) else show(self.new)}"

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)} ({self.reason})"


def _shown(value: Any) -> str:
    return "unset" if value is None else show(value)


def changes_between(old: Config, new: Config) -> list[Change]:
    before = old.flat()
    return [Change(key, before[key], value) for key, value in new.flat().items() if value != before[key]]


def learning_rate_notice(old: Config, new: Config) -> str | None:
    if old["lora.enable"] or not new["lora.enable"]:
        return None
    return (
        f"optimizer.lr stays at {new.optimizer.lr:g}, which was chosen for training every weight. LoRA usually takes "
        "about 2e-4, and from 1e-4 to 1e-3."
    )


def rewritten_toml(config: Config) -> str:
    """The config's file, changed to say all that was set on top of it. Other lines and all comments stay."""
    import tomlkit

    assert config.source is not None
    in_file = config.in_file
    try:
        document = tomlkit.parse(read_text(config.source))
    except tomlkit.exceptions.TOMLKitError:  # a run's config.json
        document, in_file = tomlkit.document(), {}
    for key, value in config.flat().items():
        old = in_file.get(key)
        if key not in config.given_keys:
            if old:  # a flag for its alternative has taken its place
                table, name = _table_of(document, old.spelling)
                table.pop(name, None)
            continue
        if old.value == value if old else value is None:
            continue
        spelling, written = as_written(config, key, value) if old else (key, value)
        if old and (spelling != old.spelling or value is None):
            table, name = _table_of(document, old.spelling)
            table.pop(name, None)
        if value is not None:
            table, name = _table_of(document, spelling)
            table[name] = written
    return tomlkit.dumps(document)


def _table_of(document: MutableMapping[str, Any], key: str) -> tuple[MutableMapping[str, Any], str]:
    """The table that holds the dotted `key`, made if need be, and the key's name within it."""
    section, dot, rest = key.partition(".")
    if key in document or not dot:
        return document, key
    if section not in document:
        document[section] = {}
    return _table_of(document[section], rest)
