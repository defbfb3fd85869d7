"""Tries a run's result, or a Hugging Face folder, on a prompt."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torchtitan_ext.checkpoint.folder import kept_from_pruning, read_newest
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.chat import prompt_tokens, template_for, with_template
from torchtitan_ext.data.tokenizer import Tokenizer, load_tokenizer
from torchtitan_ext.errors import UserError
from torchtitan_ext.inference.adapter_folder import adapted_model
from torchtitan_ext.inference.generation import generate_tokens, stream_text
from torchtitan_ext.inference.placement import Room, load_for_inference
from torchtitan_ext.inference.trained import TrainedModel, saved_tokenizer, trained_model, was_tuned_on_chats
from torchtitan_ext.models.hf.config import read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles, read_json
from torchtitan_ext.models.hf.names import PEFT_CONFIG_FILE
from torchtitan_ext.models.hf.weights import HuggingFaceWeights

logger = logging.getLogger(__name__)


def complete(
    folder: Path,
    prompt: str,
    *,
    step: int | None = None,
    base_path: str | None = None,
    chat: bool | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[str]:
    """The answer to `prompt`, or without `chat` its continuation, piece by piece."""
    holds = ExitStack()  # a model that fits no memory is read again for each token
    model, tokenizer, is_chat_model = _open(folder.expanduser(), step, base_path, holds)
    if is_chat_model if chat is None else chat:
        template = template_for(tokenizer, DataOptions())
        tokenizer = with_template(tokenizer, template)
        tokens = prompt_tokens(tokenizer, template, [{"role": "user", "content": prompt}])
    else:
        tokens = ([] if tokenizer.bos_id is None else [tokenizer.bos_id]) + tokenizer.encode(prompt)
    if not tokens:
        raise UserError("The prompt is empty, and this tokenizer has no token that begins a text. Give some text.")
    if max(tokens) >= model.args.vocab_size:
        raise UserError(f"The tokenizer in {folder} has tokens that the model lacks. Use the model's own tokenizer.")
    context_tokens = len(tokens) + max_new_tokens
    if context_tokens > model.args.max_seq_len:
        logger.warning(
            "The model was made for %d tokens, and this may run to %d.", model.args.max_seq_len, context_tokens
        )

    room = Room.measure()
    new_tokens = generate_tokens(
        load_for_inference(model, room, context_tokens),
        room.device,
        tokens,
        max_new_tokens=max_new_tokens,
        vocab_size=tokenizer.vocab_size,
        stop_ids=tokenizer.stop_ids,
        temperature=temperature,
        seed=seed,
        use_cache=not model.spec.rewrites,  # an extension may mix tokens in ways of its own
    )
    return _then_closing(stream_text(tokenizer, tokens, new_tokens), holds)


def _then_closing(pieces: Iterator[str], holds: ExitStack) -> Iterator[str]:
    with holds:
        yield from pieces


def _open(
    folder: Path, step: int | None, base_path: str | None, holds: ExitStack
) -> tuple[TrainedModel, Tokenizer, bool]:
    """The model, its tokenizer, and whether it expects a chat."""
    is_adapter, config_file = (folder / PEFT_CONFIG_FILE).is_file(), folder / "config.json"
    # A dump folder has a config.json too: the run's.
    if not is_adapter and not (config_file.is_file() and "model_type" in read_json(config_file)):

        def open_step(path: Path) -> tuple[TrainedModel, Tokenizer, bool]:
            holds.enter_context(kept_from_pruning(path))
            saved = SavedCheckpoint(path)
            return trained_model(saved, base_path=base_path), saved_tokenizer(saved), was_tuned_on_chats(saved)

        return read_newest(folder, step, open_step)
    if step is not None:
        raise UserError(f"{folder} is an exported model, which has no steps. Leave out --step.")
    if is_adapter:
        model = adapted_model(folder, base_path)
    elif base_path:
        raise UserError(f"{folder} is a whole model, with no base. Leave out --base-path.")
    else:
        files = ModelFiles(str(folder))
        args = read_architecture(files)
        model = TrainedModel(args.spec, HuggingFaceWeights(files, args))
    tokenizer = load_tokenizer(folder)
    return model, tokenizer, tokenizer.chat_template is not None
