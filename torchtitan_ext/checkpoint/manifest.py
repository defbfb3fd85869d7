"""What a checkpoint says about itself: the run that it belongs to, and the checksums of its files."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from torchtitan_ext.checkpoint.folder import CHECKSUMS_FILE, MANIFEST_FILE, DamagedCheckpoint
from torchtitan_ext.checkpoint.format_1 import terms_from_settings
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import DEFAULT_FAMILY, args_from_json
from torchtitan_ext.models.spec import ModelSpec, ParameterSpec

# 2 adds the spec, `decisions`, `best`, a full run's base, `data_source`, the text's checksum, the tokenizer's
# side files and the objective's state. 3 adds `held_out`, `earlier_bests`, `Best.was_kept`, `objective_saw_checkpoint`
# and the third reader. `migrations.py` says what stands in for those. It also adds a base's `quantization`, if any.
FORMAT_VERSION = 3

Segment = tuple[int, int]  # length in bytes, CRC-32


@dataclass(frozen=True)
class RunDescription:
    """What a checkpoint records of its run, and what is compared when one is resumed."""

    architecture: ModelArgs
    config: dict[str, Any]  # by canonical dotted key
    data_identity: dict[str, Any]
    base_weights: dict[str, Any] | None  # origin of the starting weights
    save_tokenizer: Callable[[Path], None]
    data_source: dict[str, Any] | None = None  # the version of the reader, and the hub's revision
    # Given a saved position in data that has changed since: whether it was only mended, beyond that position.
    was_mended_after: Callable[[dict[str, Any]], bool] = lambda position: False
    spec: ModelSpec | None = None  # if None, it follows from `config` as it did in format 1
    decisions: dict[str, Any] = field(default_factory=dict)  # the values that options such as "auto" took
    held_out: str | None = None  # a fingerprint of what the held-out loss is measured on
    earlier_bests: Sequence[int] = ()  # steps that were the best on other held-out data
    objective_saw_checkpoint: bool = False  # it was prepared on weights that a resumed run cannot make again

    @property
    def adapters_only(self) -> bool:
        """Whether the base's frozen weights are left out, to be found again through `base_weights`."""
        return not (self.spec.saves_base if self.spec else terms_from_settings(self.config)["saves_base"])

    @property
    def added(self) -> list[ParameterSpec]:
        """The parameters that extensions have added."""
        return [each for each in self.spec.parameters.values() if each.is_added] if self.spec else []


@dataclass(frozen=True)
class Best:
    """The lowest held-out loss so far."""

    step: int
    loss: float
    loss_to_beat: float  # the last loss that fell by more than the threshold
    validations_since: int = 0  # since `loss_to_beat` was set
    is_extra_save: bool = False  # the step was saved only for being the best
    has_stopped_the_run: bool = False
    was_kept: bool | None = None  # whether `keep_best` was on at that step, if that is known


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0
    tokens_seen: int = 0
    data_state: dict[str, Any] | None = None  # None starts the data from its beginning
    best: Best | None = None


@dataclass(frozen=True)
class Manifest:
    format_version: int
    step: int
    weights_only: bool
    architecture: dict[str, Any]
    base_weights: dict[str, Any] | None
    data_identity: dict[str, Any]
    data_state: dict[str, Any] | None
    config: dict[str, Any]
    data_source: dict[str, Any] | None = None
    spec: dict[str, Any] | None = None
    decisions: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    held_out: str | None = None
    earlier_bests: list[int] = field(default_factory=list)
    objective_saw_checkpoint: bool = False

    @classmethod
    def describe(cls, run: RunDescription, progress: Progress, weights_only: bool = False) -> Manifest:
        """The manifest as it will read back: it has JSON's types, and shares nothing with its arguments."""
        manifest = cls(
            format_version=FORMAT_VERSION,
            step=progress.step,
            weights_only=weights_only,
            architecture={k: v for k, v in asdict(run.architecture).items() if (k, v) != ("quantization", None)},
            base_weights=run.base_weights,
            data_identity=run.data_identity,
            data_state=progress.data_state,
            config=run.config,
            data_source=run.data_source,
            spec=run.spec.as_json() if run.spec else None,
            decisions=run.decisions,
            best=asdict(progress.best) if progress.best else None,
            held_out=run.held_out,
            earlier_bests=list(run.earlier_bests),
            objective_saw_checkpoint=run.objective_saw_checkpoint,
        )
        return cls(**json.loads(manifest.to_json()))

    @property
    def model_args(self) -> ModelArgs:
        return args_from_json(self.architecture)

    @property
    def family(self) -> str:
        return self.architecture.get("family", DEFAULT_FAMILY)

    @property
    def terms(self) -> dict[str, Any]:
        """The spec's `saves_base`, `settings` and `storage_settings`, which can be read without its family."""
        return self.spec or terms_from_settings(self.config)

    def to_json(self) -> str:
        return json.dumps(vars(self), indent=1) + "\n"


def segment_of(content: bytes | memoryview) -> Segment:
    return len(content), zlib.crc32(content)


@dataclass(frozen=True)
class Checksums:
    """Each file as consecutive segments, one for each stored tensor, so that a rank checks just what it reads."""

    checkpoint: Path
    files: dict[str, list[Segment]]

    def to_json(self) -> str:
        return json.dumps(self.files, sort_keys=True) + "\n"

    @cached_property
    def _segments(self) -> dict[tuple[str, int], Segment]:
        """Each segment, by its file's name and its offset in that file."""
        return {
            (name, end - segment[0]): segment
            for name, segments in self.files.items()
            for segment, end in zip(segments, accumulate(length for length, _ in segments), strict=True)
        }

    def check_sizes(self) -> None:
        for name, segments in self.files.items():
            if not (self.checkpoint / name).is_file():
                raise DamagedCheckpoint(self.checkpoint, f"{name} is missing")
            size, expected = (self.checkpoint / name).stat().st_size, sum(length for length, _ in segments)
            if size != expected:
                fault = "is truncated" if size < expected else "has grown"
                raise DamagedCheckpoint(self.checkpoint, f"{name} {fault}: it has {size} bytes, not {expected}")

    def check_segment(self, name: str, offset: int, content: bytes) -> None:
        if segment_of(content) != self._segments.get((name, offset)):
            raise DamagedCheckpoint(self.checkpoint, f"{name} is corrupted: the checksum at byte {offset} is wrong")

    def check_file(self, name: str) -> None:
        if name not in self.files:
            raise DamagedCheckpoint(self.checkpoint, f"{CHECKSUMS_FILE} does not list {name}")
        with (self.checkpoint / name).open("rb") as file:
            for length, _ in self.files[name]:
                self.check_segment(name, file.tell(), file.read(length))


def read_manifest(checkpoint: Path) -> tuple[Manifest, Checksums]:
    """Check the format, the size of every file, and the content of all but the tensor files."""
    fields = _read_json(checkpoint, MANIFEST_FILE)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {checkpoint} has format version {version}, which is newer than this release of "
            f"torchtitan-ext reads ({FORMAT_VERSION}). Upgrade torchtitan-ext."
        )
    listed = _read_json(checkpoint, CHECKSUMS_FILE)
    try:
        checksums = Checksums(checkpoint, {name: [(int(n), crc) for n, crc in listed[name]] for name in listed})
    except (TypeError, ValueError):
        raise DamagedCheckpoint(checkpoint, f"{CHECKSUMS_FILE} is corrupted") from None
    checksums.check_sizes()
    for name in {MANIFEST_FILE, ".metadata", *checksums.files}:
        if not name.endswith(".distcp"):
            checksums.check_file(name)
    return Manifest(**fields), checksums


def _read_json(checkpoint: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads((checkpoint / name).read_bytes())
    except FileNotFoundError:
        raise DamagedCheckpoint(checkpoint, f"{name} is missing") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedCheckpoint(checkpoint, f"{name} is truncated or corrupted")
    return content
