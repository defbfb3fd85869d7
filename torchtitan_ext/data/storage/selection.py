"""Which files of a folder are data. Every other file in it is named, with the reason."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_ext.data.storage.files import find_files, format_suffix
from torchtitan_ext.errors import UserError, first_few

_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"}

# No one would expect these to be trained on, so they are named without a warning.
_RUN_OUTPUT = "written by a run"
_DESCRIPTIVE = "not data"
_DESCRIPTIVE_NAME = re.compile(r"(readme|licen[sc]e)(\.(?!txt)\w+)?", re.IGNORECASE)
_DATASETS_METADATA = re.compile(r"dataset_(info|infos|dict)\.json")
_SAVE_TO_DISK_METADATA = re.compile(r"state\.json|cache-\w+\.arrow")
_RUN_OUTPUT_NAME = re.compile(
    r"config\.json|metrics(\.\d+)?\.jsonl|tb|wandb|huggingface|profile_traces|memory_snapshot"
)


@dataclass(frozen=True)
class Purpose:
    """Whether a folder is read for training or for validation, which decides the splits that are taken from it."""

    is_held_out: bool = False
    held_out_elsewhere: str | None = None  # validation.dataset_path, which must not be trained on

    def passed_over(self, folder: Path, files: list[Path]) -> dict[Path, str]:
        """The folder's data files that do not serve this purpose, each with the reason."""
        return _other_splits(folder, files, self)


@dataclass
class Selection:
    files: list[Path]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def select_files(location: str, suffixes: Collection[str], purpose: Purpose) -> Selection:
    folder, found = Path(location).expanduser(), find_files(location, suffixes)
    if not folder.is_dir():
        return _glob_selection(location, found, purpose)

    reasons = dict(_never_data(folder, suffixes))
    files = [file for file in found if not any(path in reasons for path in (file, *file.parents))]
    reasons |= purpose.passed_over(folder, files)
    selection = Selection([file for file in files if file not in reasons])
    if not selection.files:
        raise UserError(f"The folder {folder} has no data: {'; '.join(_by_reason(folder, reasons))}.")

    harmless = {path: reason for path, reason in reasons.items() if reason in (_RUN_OUTPUT, _DESCRIPTIVE)}
    names = [file.relative_to(folder) for file in selection.files]
    selection.notes = [f"Reading {len(names):,} file(s) in {folder}: {first_few(names)}."]
    selection.notes += [f"Passing over {line}." for line in _by_reason(folder, harmless)]
    others = {path: reason for path, reason in reasons.items() if path not in harmless}
    selection.warnings = [f"In {folder}, passing over {line}." for line in _by_reason(folder, others)]
    return selection


def _glob_selection(location: str, files: list[Path], purpose: Purpose) -> Selection:
    """Select every match, since a glob or a file's name says exactly what is meant."""
    if len(files) == 1:
        return Selection(files)
    selection = Selection(files, [f"Reading {len(files):,} files that match {location}: {first_few(files)}."])
    common = Path(os.path.commonpath([file.absolute() for file in files]))
    if not purpose.is_held_out and (held_out := _other_splits(common, [file.absolute() for file in files], purpose)):
        selection.warnings = [f"{location} matches {first_few(list(held_out))}: held-out data is trained on too."]
    return selection


def _never_data(folder: Path, suffixes: Collection[str]) -> Iterator[tuple[Path, str]]:
    """The files and whole subfolders that are not data for any purpose, each with the reason."""
    for root, subfolders, names in os.walk(folder):
        parent, is_dump_folder = Path(root), _is_a_dump_folder(Path(root))
        if {"manifest.json", "checksums.json"} <= set(names) or (is_dump_folder and parent != folder):
            subfolders.clear()
            yield parent, _RUN_OUTPUT
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in sorted((*subfolders, *names)):
            path = parent / name
            if is_dump_folder and _RUN_OUTPUT_NAME.fullmatch(name):
                subfolders[:] = [other for other in subfolders if other != name]
                yield path, _RUN_OUTPUT
            elif path.is_dir():
                if path.is_symlink():
                    yield path, "linked folders, which are not followed"
            elif _DATASETS_METADATA.fullmatch(name) or (
                "dataset_info.json" in names and _SAVE_TO_DISK_METADATA.fullmatch(name)
            ):
                yield path, _DESCRIPTIVE
            elif name.startswith("."):
                if format_suffix(path) in suffixes and not name.startswith("._"):
                    yield path, "hidden"
            elif format_suffix(path) not in suffixes:
                unknown = f"not ending in {', '.join(suffixes)}"
                yield path, _DESCRIPTIVE if _DESCRIPTIVE_NAME.fullmatch(name) else unknown


def _is_a_dump_folder(folder: Path) -> bool:
    """Whether a run writes here, as shown by the lock file that it leaves in its dump and checkpoint folders."""
    locks = (folder / name for name in (".lock", ".save.lock"))
    return any(os.access(lock, os.R_OK) and lock.is_file() and lock.read_bytes()[:8] == b"process " for lock in locks)


def _other_splits(folder: Path, files: list[Path], purpose: Purpose) -> dict[Path, str]:
    """The held-out files beside a training split, or for held-out data the other way round."""
    words = {file: set(re.findall("[a-z]+", str(file.relative_to(folder)).lower())) for file in files}
    training = [file for file in files if words[file] & _TRAINING_WORDS]
    held_out = [file for file in files if words[file] & _HELD_OUT_WORDS and not words[file] & _TRAINING_WORDS]
    if purpose.is_held_out:
        return dict.fromkeys(training if held_out else (), "the training split")
    reason = "held-out splits. Name one in validation.dataset_path, or use a glob to train on them"
    others = dict.fromkeys(held_out if training else (), reason)
    if purpose.held_out_elsewhere and (named := Path(purpose.held_out_elsewhere).expanduser().resolve()).exists():
        inside = [file for file in files if file.resolve().is_relative_to(named)]
        others |= dict.fromkeys(inside if len(inside) < len(files) else (), "named by validation.dataset_path")
    return others


def _by_reason(folder: Path, reasons: dict[Path, str]) -> list[str]:
    names = defaultdict(list)
    for path, reason in reasons.items():
        names[reason].append(path.relative_to(folder))
    return [f"{first_few(paths)} ({len(paths):,} in all): {reason}" for reason, paths in names.items()]
