"""One step folder, as a source of weights or of the whole training state."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.checkpoint import keys
from torchtitan_ext.checkpoint.folder import CHECKSUMS_FILE, is_ours
from torchtitan_ext.checkpoint.format_1 import spec_from_settings
from torchtitan_ext.checkpoint.manifest import Checksums, read_manifest
from torchtitan_ext.checkpoint.store import TensorStore
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError, shell_word
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.spec import EMBEDDING_WEIGHT, HEAD_WEIGHT, ModelSpec
from torchtitan_ext.models.torchtitan import Unfused
from torchtitan_ext.optim.state import FIELDS, TrainingState, chunk_numel


class Checkpoint:
    """A distributed checkpoint, ours or torchtitan's. A `WeightSource`; it needs no process group."""

    _IDENTIFYING_FILE = ".metadata"

    def __init__(self, path: Path, checksums: Checksums | None = None, n_kv_heads: int | None = None) -> None:
        self.path = Path(path)
        self._store = TensorStore(self.path, checksums)
        self._tensors: TensorStore | Unfused = self._store
        if checksums is None:  # torchtitan's
            self._tensors = Unfused(self._store.shapes, self._store.read, n_kv_heads)
        self.shapes = {key: shape for key, shape in self._tensors.shapes.items() if keys.is_weight(key)}
        self.has_optimizer = any(keys.state_key(name, "exp_avg") in self._tensors.shapes for name in self.shapes)

    @property
    def description(self) -> str:
        return f"the checkpoint {self.path}"

    @property
    def origin(self) -> dict[str, Any]:
        fingerprint = hashlib.sha256((self.path / self._IDENTIFYING_FILE).read_bytes()).hexdigest()[:16]
        return {"kind": "checkpoint", "path": str(self.path.resolve()), "fingerprint": fingerprint}

    @property
    def step(self) -> int:
        return self._store.read_count(keys.STEP)

    @property
    def tokens_seen(self) -> int:
        return self._store.read_count(keys.TOKENS_SEEN)

    def read(self, name: str, box: Box) -> Tensor:
        return self._tensors.read(name, box)

    def check_weights(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a checkpoint that does not hold exactly these weights."""
        extra = [name for name in self.shapes if name not in expected]
        if HEAD_WEIGHT in extra and self._is_tied():
            extra.remove(HEAD_WEIGHT)
        faults = {
            "it lacks": [name for name in expected if name not in self.shapes],
            "the model has no": extra,
            "it holds": [
                f"{name} as {list(self.shapes[name])} instead of {list(shape)}"
                for name, shape in expected.items()
                if self.shapes.get(name, shape) != shape
            ],
        }
        found = [
            f"{verb} {names[0]}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
            for verb, names in faults.items()
            if names
        ]
        if found:
            raise UserError(
                f"The checkpoint {self.path} is of another model: {'; '.join(found)}. "
                "Set model.flavor, the other [model] keys and the extensions as they were in the run that saved it."
            )

    def _is_tied(self) -> bool:
        """Whether the head equals the embedding. torchtitan stores a tied matrix under both names."""
        shape = self.shapes[HEAD_WEIGHT]
        if self.shapes.get(EMBEDDING_WEIGHT) != shape:
            return False
        sample = next(Box.whole(shape).row_chunks())
        return torch.equal(self.read(HEAD_WEIGHT, sample), self.read(EMBEDDING_WEIGHT, sample))

    def restore(self, state: TrainingState, with_optimizer: bool) -> None:
        """Fill those of this rank's shards that it holds, one chunk at a time."""
        max_numel = chunk_numel(state)
        for shard in state.shards:
            if not (shard.name in self.shapes and shard.box.numel):
                continue
            for field in FIELDS if with_optimizer and shard.trainable else FIELDS[:1]:
                key = keys.state_key(shard.name, field)
                if key not in self._tensors.shapes:
                    raise UserError(f"The checkpoint {self.path} lacks {key}. Only its weights can be loaded.")
                for chunk in shard.box.row_chunks(max_numel):
                    state.write(shard, field, chunk, self._tensors.read(key, chunk))
        if with_optimizer:
            counts = (keys.state_key(name, "step") for name in self.shapes)
            state.updates_done = max(self._store.read_count(key) for key in counts if key in self._tensors.shapes)


class SavedCheckpoint(Checkpoint):
    """A checkpoint of ours. Whatever is read from it has passed its checksum."""

    _IDENTIFYING_FILE = CHECKSUMS_FILE

    def __init__(self, path: Path) -> None:
        if not is_ours(Path(path)):
            raise UserError(
                f"{path} is not a checkpoint of torchtitan-ext. If it is torchtitan's, a run can start from it: "
                f"pass --checkpoint.initial_load_path {shell_word(path)}, with a new job.dump_folder."
            )
        self.manifest, self._checksums = read_manifest(Path(path))
        super().__init__(path, self._checksums)

    @cached_property
    def spec(self) -> ModelSpec:
        """The model's spec. If an extension defines its family, that extension must have been imported."""
        args, recorded = self.manifest.model_args, self.manifest.spec
        if recorded is None:
            return spec_from_settings(args, self.manifest.config, self.shapes)
        return ModelSpec.from_json(args, recorded, plain_spec(args).chain)

    def verify(self) -> None:
        """Read every byte, and raise `DamagedCheckpoint` if one is wrong."""
        for name in self._checksums.files:
            self._checksums.check_file(name)


def open_checkpoint(path: Path, n_kv_heads: int | None = None) -> Checkpoint:
    """Open a checkpoint of ours or of torchtitan's.

    torchtitan's do not record `n_kv_heads`, by which some of them lay out their attention weights.
    """
    return SavedCheckpoint(path) if is_ours(path) else Checkpoint(path, n_kv_heads=n_kv_heads)
