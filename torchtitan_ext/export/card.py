"""An export's model card: its base, data, settings and held-out loss, below the metadata that the hub reads.

All of it comes from the checkpoint, or from the run's `metrics.jsonl`. A card is meant to be published, so it has no
path of the machine that trained it.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from torchtitan_ext.checkpoint.manifest import Manifest
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.datasets import hub_name
from torchtitan_ext.data.storage.hub import is_hub_name
from torchtitan_ext.data.storage.memory import EVAL_ROWS, TRAIN_ROWS
from torchtitan_ext.export.origin import base_location, public_name
from torchtitan_ext.inference.trained import saved_data_options, was_tuned_on_chats
from torchtitan_ext.models.hf.hub import is_hub_id
from torchtitan_ext.models.spec import ModelSpec

logger = logging.getLogger(__name__)

CARD_FILE, SPARE_CARD_FILE = "README.md", "MODEL_CARD.md"
_SIGNATURE = "<!-- torchtitan-ext export --overwrite replaces this file, unless it has been edited. Checksum: {} -->\n"

_KINDS = {"sft": "Instructions or chats", "preference": "Preference pairs", "text": "Plain text"}
# The settings that shape the result. Those for memory and speed do not change the maths.
_KEYS = (
    *("model.new_tokens", "model.new_special_tokens", "training.steps", "training.epochs", "training.seq_len"),
    *("training.global_batch_size", "training.local_batch_size", "training.gradient_accumulation_steps"),
    *("training.max_norm", "training.mixed_precision_param", "debug.seed"),
)
_CHAT_KEYS = ("data.chat_template", "data.chat_template_kwargs", "data.train_on", "data.packing")


def write_card(checkpoint: SavedCheckpoint, spec: ModelSpec, draft: Path, output: Path, is_adapter: bool) -> None:
    """Write the card in `draft`, under a name that will not replace a file of the user's in `output`."""
    text = model_card(checkpoint, spec, output.resolve().name, is_adapter)
    free = [name for name in (CARD_FILE, SPARE_CARD_FILE) if not os.path.lexists(output / name)]
    names = [name for name in (CARD_FILE, SPARE_CARD_FILE) if _is_unedited_card(output / name)]
    if CARD_FILE not in names:
        names += free[:1]
    if CARD_FILE not in names:
        outcome = f"the model card is {SPARE_CARD_FILE}" if names else "there is no new model card"
        logger.warning(f"{output / CARD_FILE} is your own, so it stays as it is, and {outcome}.")
    for name in names:
        (draft / name).write_bytes(_signed(text.encode()))


def _signed(card: bytes) -> bytes:
    return card + _SIGNATURE.format(hashlib.sha256(card).hexdigest()[:16]).encode()


def _is_unedited_card(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return content == _signed(content[: -len(_signed(b""))])


def model_card(checkpoint: SavedCheckpoint, spec: ModelSpec, title: str, is_adapter: bool) -> str:
    manifest = checkpoint.manifest
    base, revision = _base(manifest)
    parts = _trained_data(manifest)
    is_on_hub = base is not None and is_hub_id(base)
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": base if is_on_hub else None,
        "base_model_relation": ("adapter" if is_adapter else "finetune") if is_on_hub else None,
        "datasets": list(dict.fromkeys(filter(None, (_hub_dataset(part) for part, _ in parts)))),
        "tags": ["torchtitan-ext", *["lora"] * bool(spec.adapters), *["dpo"] * parts[0][0].has_pairs],
    }
    if not spec.adapters or spec.saves_base:
        what = "A language model"
    else:
        what = "A LoRA adapter" if is_adapter else "A language model with a LoRA adapter merged into it"
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---",
        f"# {title}",
        f"{what}, trained with torchtitan-ext for {manifest.step:,} steps ({checkpoint.tokens_seen:,} tokens).",
        f"## Base\n\n{_describe_base(manifest, base, revision)}",
        "## Data\n\n" + "\n".join(f"- {_describe_data(part, share)}" for part, share in parts),
        f"## Held-out loss\n\n{' '.join(_describe_held_out(checkpoint))}",
        "## Settings\n\n```\n" + "".join(f"{line}\n" for line in _settings(checkpoint, spec)) + "```",
    ]
    return "\n\n".join(sections) + "\n\n"


def _base(manifest: Manifest) -> tuple[str | None, str | None]:
    """A full run of format 1 recorded no origin, so its base is known only by the name in its config."""
    return base_location(manifest.base_weights or {"location": manifest.config.get("model.pretrained")})


def _describe_base(manifest: Manifest, base: str | None, revision: str | None) -> str:
    config, kind = manifest.config, (manifest.base_weights or {}).get("kind")
    is_continued = config.get("checkpoint.initial_load_path") and not config.get("checkpoint.initial_load_in_hf")
    if base is None:
        if is_continued or kind == "checkpoint":
            return "A checkpoint of an earlier run."
        is_random = kind == "random" or not config.get("checkpoint.initial_load_path")
        return "None: the weights began as random numbers." if is_random else "The checkpoint does not record it."
    name = _link(base, revision) if is_hub_id(base) else f"The local model `{public_name(base)}`"
    return f"{name}, by way of an earlier run's checkpoint." if is_continued else f"{name}."


def _link(hub_id: str, revision: str | None, section: str = "") -> str:
    return f"[{hub_id}](https://huggingface.co/{section}{hub_id})" + (f" at `{revision}`" if revision else "")


def _trained_data(manifest: Manifest) -> list[tuple[DataOptions, float]]:
    """Each data set, at the revision that the run read, with its share of the sequences."""
    data, source = saved_data_options(manifest), manifest.data_source or {}
    data = data.at_revisions(source.get("mix_revisions") or [source.get("hub_revision")])
    weights = [entry.weight for entry in data.mix] or [1.0]
    return [(part, own / sum(weights)) for part, own in zip(data.parts.values(), weights, strict=True) if own]


def _hub_dataset(part: DataOptions) -> str | None:
    """Only a data set on the hub has a revision. A relative path can look like a hub id, so its form does not tell."""
    return (part.dataset_path or hub_name(part, {})) if part.hub_revision else None


def _describe_data(part: DataOptions, share: float) -> str:
    kind, hub_id = _KINDS.get(part.dataset, f"The data set `{part.dataset}`"), _hub_dataset(part)
    if hub_id and is_hub_id(hub_id):
        subset = f"`{part.hub_config}`, " if part.hub_config else ""
        kind += f" from {_link(hub_id, part.hub_revision, 'datasets/')} ({subset}split `{part.hub_split}`)"
    elif part.dataset_path:
        kind += f" from {_describe_path(part.dataset_path)}"
    return f"{kind}: {share:.0%} of the sequences." if share < 1 else f"{kind}."


def _describe_path(location: str) -> str:
    if location in (TRAIN_ROWS, EVAL_ROWS):
        return "rows given in Python"
    return f"`{location if is_hub_name(location) else Path(location).name}`"


def _describe_held_out(checkpoint: SavedCheckpoint) -> Iterator[str]:
    config, best = checkpoint.manifest.config, checkpoint.manifest.best
    if not best:
        yield "The checkpoint does not record it." if config.get("validation.enable") else "It was not measured."
        return
    step, loss = _last_validation(checkpoint, best)
    yield f"**{loss:.4f}** at step {step:,}."
    if step != best["step"]:
        yield f"The lowest was {best['loss']:.4f}, at step {best['step']:,}."
    elif step != checkpoint.manifest.step:
        yield "That is the lowest; the loss of the exported step is not known."
    if location := config.get("validation.dataset_path"):
        yield f"The held-out data is from {_describe_path(location)}."
    elif name := config.get("validation.hub_split") or config.get("validation.dataset"):
        yield f"The held-out data is `{name}`."
    elif (share := checkpoint.manifest.data_identity.get("the share of the data held out", "0%")) != "0%":
        yield f"{share} of the data was held out."


def _last_validation(checkpoint: SavedCheckpoint, best: Mapping[str, Any]) -> tuple[int, float]:
    """The last step up to the checkpoint's that was validated, and its loss.

    A checkpoint holds only the best one. The later ones are in the run's metrics, if it is still beside them.
    """
    config, steps_folder = checkpoint.manifest.config, checkpoint.path.resolve().parent
    for dump_folder in (steps_folder, *steps_folder.parents, Path(config.get("job.dump_folder", "")).expanduser()):
        if (dump_folder / Path(config["checkpoint.folder"]).expanduser()).resolve() != steps_folder:
            continue
        losses = _held_out_losses(dump_folder / "metrics.jsonl")
        if losses.get(best["step"]) == best["loss"]:  # or else they are another run's
            return max(entry for entry in losses.items() if entry[0] <= checkpoint.manifest.step)
    return best["step"], best["loss"]


def _held_out_losses(path: Path) -> dict[int, float]:
    losses = {}
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # a line with no validation, or one that a crash cut off
                row = json.loads(line)
                losses[int(row["step"])] = float(row["val_loss"])
    return losses


def _settings(checkpoint: SavedCheckpoint, spec: ModelSpec) -> Iterator[str]:
    manifest = checkpoint.manifest
    keys = {*_KEYS, *(_CHAT_KEYS if was_tuned_on_chats(checkpoint) else ())}
    if manifest.config.get("training.epochs") is not None:
        keys.remove("training.steps")
    has_effect = {"lora": spec.adapters, "dpo": saved_data_options(manifest).has_pairs, "moe": spec.expert_stacks}
    sections = {"optimizer", "lr_scheduler", *filter(has_effect.get, has_effect)}
    for key, value in (manifest.config | manifest.decisions | dict(spec.settings if spec.adapters else {})).items():
        if (key in keys or key.partition(".")[0] in sections) and value not in (None, -1, [], {}):
            if isinstance(value, str):
                value = "a template of its own" if "{{" in value else public_name(value)
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
