"""Options that say which model is trained."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torchtitan_ext.config.limits import MAX_LAYERS, MAX_VOCAB_SIZE, MAX_WIDTH
from torchtitan_ext.config.options import Finding, Notice, Options, Refusal, option

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config
    from torchtitan_ext.config.sections.checkpoint import CheckpointOptions

_SIZE_FIELDS = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "vocab_size", "tie_embeddings")


class ModelOptions(Options):
    """The model."""

    name: str = option("model.name", "llama3", "The series that `model.flavor` is a size of.")
    flavor: str = option("model.flavor", "debugmodel", "Size of the model, such as `1B`, `8B` or `70B`.")
    pretrained: str | None = option(
        "model.pretrained", None, "Hugging Face folder or hub id: architecture, tokenizer and starting weights."
    )
    revision: str | None = option(
        "model.revision", None, "Branch, tag or commit of a hub model. A resumed run keeps its commit."
    )
    implementation: Literal["auto", "native", "transformers"] = option(
        "model.implementation", "auto", "Whose modules run a pretrained model. `auto` takes a native family if it can."
    )
    trust_remote_code: bool = option(
        "model.trust_remote_code", False, "Run the Python code in the model's folder, if transformers lacks the model."
    )
    hf_assets_path: str | None = option("model.hf_assets_path", None, "Folder or hub id that has the tokenizer.")
    tokenizer_path: str | None = option("model.tokenizer_path", None, "Tokenizer file or folder; overrides the others.")
    new_tokens: list[str] = option(
        "model.new_tokens", [], "Add these to the tokenizer and the model. They are recognised wherever they are typed."
    )
    new_special_tokens: list[str] = option(
        "model.new_special_tokens", [], "The same for tokens that only a chat template writes."
    )
    print_after_conversion: bool = option("model.print_after_conversion", False, "Print the model once it is built.")

    dim: int | None = option("model.dim", None, "Width, in place of the flavor's.", gt=0, le=MAX_WIDTH)
    n_layers: int | None = option(
        "model.n_layers", None, "Number of blocks, in place of the flavor's.", gt=0, le=MAX_LAYERS
    )
    n_heads: int | None = option("model.n_heads", None, "Query heads, in place of the flavor's.", gt=0)
    n_kv_heads: int | None = option("model.n_kv_heads", None, "Key and value heads, in place of the flavor's.", gt=0)
    ffn_dim: int | None = option(
        "model.ffn_dim", None, "Width of the MLP, in place of the flavor's.", gt=0, le=MAX_WIDTH
    )
    vocab_size: int | None = option(
        "model.vocab_size", None, "Vocabulary, in place of the flavor's.", gt=0, le=MAX_VOCAB_SIZE
    )
    tie_embeddings: bool | None = option(
        "model.tie_embeddings", None, "Whether input and output share a matrix, in place of the flavor's choice."
    )
    rope_scaling_factor: float | None = option(
        "model.rope_scaling_factor", None, "The stretch of RoPE, in place of the flavor's; 1 for none.", ge=1
    )

    @property
    def size_overrides(self) -> dict[str, Any]:
        return {field: value for field in _SIZE_FIELDS if (value := getattr(self, field)) is not None}

    def weights_location(self, checkpoint: CheckpointOptions) -> str | None:
        """The Hugging Face folder or hub id that the run starts from, if any."""
        if self.pretrained or not checkpoint.initial_load_in_hf:
            return self.pretrained or None
        return checkpoint.initial_load_path or self.hf_assets_path or None

    def refusals(self, checkpoint: CheckpointOptions) -> Iterator[Refusal]:
        location = self.weights_location(checkpoint)
        if location is None:
            if self.implementation == "transformers":
                yield Refusal("model.implementation", '"transformers" needs a config.json. Set model.pretrained.')
            if checkpoint.initial_load_in_hf:
                yield Refusal("checkpoint.initial_load_in_hf", "Nothing says which weights. Set model.pretrained.")
            return
        for field in (*self.size_overrides, *(["rope_scaling_factor"] if self.rope_scaling_factor else [])):
            yield Refusal(f"model.{field}", f"The weights in {location} fix the model's sizes. Remove this key.")
        if checkpoint.initial_load_in_hf and (checkpoint.initial_load_path or location) != location:
            yield Refusal("checkpoint.initial_load_path", "model.pretrained names other weights. Keep one of the two.")

    def review(self, config: Config) -> Iterator[Finding]:
        yield from self.refusals(config.checkpoint)
        for name in ("new_tokens", "new_special_tokens"):
            for token in getattr(self, name):
                if not token or [*self.new_tokens, *self.new_special_tokens].count(token) > 1:
                    yield Refusal(f"model.{name}", f"{token!r} is empty, or is listed twice. Remove it")
        location = self.weights_location(config.checkpoint)
        if location and self.flavor != "debugmodel":
            yield Notice("model.flavor", f"Has no effect: the architecture is that of {location}.")
        source = location or self.hf_assets_path
        if self.revision and (not source or Path(source).expanduser().is_dir()):
            yield Notice("model.revision", "Has no effect: the model does not come from the hub.")
        if self.pretrained and self.hf_assets_path and self.hf_assets_path != self.pretrained:
            yield Notice("model.hf_assets_path", "Has no effect beside model.pretrained; model.tokenizer_path would.")
