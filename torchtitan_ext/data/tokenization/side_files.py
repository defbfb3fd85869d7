"""What lies beside a tokenizer in a model's folder. Training has no use for it, but an export must have it again."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_ext.config.text import read_text
from torchtitan_ext.errors import UserError

# llama.cpp and other converters prefer these to tokenizer.json.
COPIED_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")

# These describe the source's own files or code, or are other spellings of what an export writes.
_STALE_KEYS = {
    *("_from_model_config", "_name_or_path", "name_or_path", "transformers_version", "auto_map", "tokenizer_file"),
    *("dtype", "rope_parameters", "is_local", "local_files_only", "backend"),
}


@dataclass(frozen=True)
class SideFiles:
    """The settings and files that came with a tokenizer, kept so that an export can write them again."""

    tokenizer_settings: dict[str, Any] = field(default_factory=dict)
    generation_settings: dict[str, Any] = field(default_factory=dict)
    model_settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "SideFiles":
        names = ("tokenizer_config.json", "generation_config.json", "config.json")
        tokenizer, generation, model = (settings_to_keep(folder / name) for name in names)
        # transformers reads this older file only if the settings do not list the added tokens, and ours do.
        roles = read_settings(folder / "special_tokens_map.json")
        tokenizer = {role: _token_texts(token) for role, token in roles.items()} | tokenizer
        files = {name: (folder / name).read_bytes() for name in COPIED_FILES if (folder / name).is_file()}
        return cls(tokenizer, generation, model if "model_type" in model else {}, files)


def _token_texts(entry: Any) -> Any:
    if isinstance(entry, list):
        return list(map(_token_texts, entry))
    return entry.get("content", entry) if isinstance(entry, dict) else entry


def settings_to_keep(path: Path | None) -> dict[str, Any]:
    """A file's settings, without those that would be stale in an export."""
    return {key: value for key, value in (read_settings(path) if path else {}).items() if key not in _STALE_KEYS}


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}). Mend it, or download it again."
        ) from None
    except (RecursionError, ValueError):
        settings = None
    if not isinstance(settings, dict):
        raise UserError(f"{path} does not hold a JSON object. Download it again.")
    return settings


def write_settings(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
