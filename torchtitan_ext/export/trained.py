"""The weights that a run ended with: its own, or a frozen base and the adapters on it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from torchtitan_ext.checkpoint.reader import SavedCheckpoint, open_checkpoint
from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.chat import template_for, with_template
from torchtitan_ext.data.tokenizer import Tokenizer, load_tokenizer
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.hf_weights import HuggingFaceWeights
from torchtitan_ext.models.hub import ModelFiles
from torchtitan_ext.models.random_weights import RandomWeights
from torchtitan_ext.models.weights import WeightSource
from torchtitan_ext.nn import nf4

Base = Literal["nf4", "original"]


@dataclass(frozen=True)
class Rows:
    """Some rows of a weight, as compact as training held them."""

    columns: int
    base: Tensor  # NF4 codes, if there are scales
    nf4_scales: Tensor | None = None
    lora_a: Tensor | None = None
    scaled_lora_b: Tensor | None = None

    def to(self, device: torch.device) -> Rows:
        extras = (
            part if part is None else part.to(device) for part in (self.nf4_scales, self.lora_a, self.scaled_lora_b)
        )
        return Rows(self.columns, self.base.to(device), *extras)

    def merged(self, dtype: torch.dtype) -> Tensor:
        """Summed in fp32, and rounded once."""
        weight = self.base if self.nf4_scales is None else nf4.dequantize(self.base, self.nf4_scales, self.columns)
        if self.lora_a is not None and self.scaled_lora_b is not None:
            weight = torch.addmm(weight.float(), self.scaled_lora_b, self.lora_a)
        return weight.to(dtype)


@dataclass(frozen=True)
class TrainedModel:
    args: ModelArgs
    base: WeightSource
    adapters: dict[str, Tensor] = field(default_factory=dict)
    adapter_scale: float = 1.0
    frozen_dtype: torch.dtype | None = None  # what training cast the base to
    has_nf4_base: bool = False

    def is_quantized(self, name: str) -> bool:
        return self.has_nf4_base and name.startswith("layers.") and "norm" not in name

    def rows(self, name: str, band: Box) -> Rows:
        """`band` holds whole rows."""
        stored = self.base.read(name, band)
        if self.is_quantized(name):
            rows = Rows(band.sizes[-1], *nf4.quantize(stored))
        else:
            rows = Rows(band.sizes[-1], stored.to(self.frozen_dtype or stored.dtype))
        module = name.removesuffix(".weight")
        if f"{module}.lora_a" not in self.adapters:
            return rows
        lora_b = self.adapters[f"{module}.lora_b"][band.slices[0]]
        return replace(rows, lora_a=self.adapters[f"{module}.lora_a"], scaled_lora_b=lora_b * self.adapter_scale)


def saved_architecture(checkpoint: SavedCheckpoint) -> ModelArgs:
    """With a context that is at least as long as the sequences that it was trained on."""
    args = checkpoint.manifest.model_args
    return replace(args, max_seq_len=max(args.max_seq_len, checkpoint.manifest.config.get("training.seq_len", 0)))


def saved_adapters(checkpoint: SavedCheckpoint) -> dict[str, Tensor]:
    """Empty unless the run was LoRA."""
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if name.endswith((".lora_a", ".lora_b"))}
    return {name: checkpoint.read(name, Box.whole(shape)).float() for name, shape in shapes.items()}


def saved_tokenizer(checkpoint: SavedCheckpoint) -> Tokenizer:
    """After chats, it stops at the token that was trained to end a turn."""
    tokenizer = load_tokenizer(checkpoint.path / "tokenizer")
    if was_tuned_on_chats(checkpoint):
        return with_template(tokenizer, template_for(tokenizer, DataOptions()))
    return tokenizer


def was_tuned_on_chats(checkpoint: SavedCheckpoint) -> bool:
    # An extension's data set has a name of its own, but only chats are packed.
    manifest = checkpoint.manifest
    return manifest.config.get("training.dataset") == "sft" or "data.packing" in manifest.data_identity


def is_qlora(checkpoint: SavedCheckpoint) -> bool:
    config = checkpoint.manifest.config
    return bool(config.get("lora.enable")) and config.get("lora.quantize_base") == "nf4"


def trained_model(checkpoint: SavedCheckpoint, base: Base | None = None, base_path: str | None = None) -> TrainedModel:
    """By default the base is as training saw it. `base_path` says where it has been moved to."""
    args, config, adapters = saved_architecture(checkpoint), checkpoint.manifest.config, saved_adapters(checkpoint)
    if base == "nf4" and not is_qlora(checkpoint):
        raise UserError(f"{checkpoint.path} was not trained on an NF4 base. Leave out --base nf4.")
    if not adapters:
        if base or base_path:
            raise UserError(f"{checkpoint.path} is a whole model, with no base. Leave out --base and --base-path.")
        checkpoint.check_weights(args.weight_shapes)
        return TrainedModel(args, checkpoint)
    frozen = reopen(checkpoint.manifest.base_weights or {}, args, base_path)
    model = TrainedModel(args, frozen, adapters, config["lora.alpha"] / config["lora.rank"])
    if base == "original":
        return model
    compute_dtype = getattr(torch, config["training.mixed_precision_param"])
    return replace(model, frozen_dtype=compute_dtype, has_nf4_base=is_qlora(checkpoint))


def reopen(origin: dict[str, Any], args: ModelArgs, moved_to: str | None = None) -> WeightSource:
    """The weights that a `WeightSource.origin` describes. Refuses them if their content has changed."""
    fix = "If the base model is elsewhere now, give its place with --base-path."
    source: WeightSource
    try:
        match origin.get("kind"):
            case "huggingface":
                files = ModelFiles(moved_to) if moved_to else ModelFiles(origin["location"], origin["revision"])
                source = HuggingFaceWeights(files, args)
            case "checkpoint":
                path = Path(moved_to or origin["path"]).expanduser()
                if not path.is_dir():
                    raise UserError(f"The folder {path} does not exist.")
                source = open_checkpoint(path, args.n_kv_heads)
            case "random" if not moved_to:
                source = RandomWeights(args, origin["seed"])
            case "random":
                raise UserError("It is random, and made again from its seed. Leave out --base-path.")
            case _:
                raise UserError("The checkpoint does not say what it was.")
    except UserError as error:
        advice = f" {fix}" if origin.keys() & {"location", "path"} and not moved_to else ""
        raise UserError(f"The base model of these adapters cannot be opened. {error}{advice}") from None
    if source.origin["fingerprint"] != origin["fingerprint"]:
        raise UserError(f"These adapters were trained on other weights than these: {source.description}. {fix}")
    return source
