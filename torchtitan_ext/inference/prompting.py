"""Tries a run's result, or a Hugging Face folder, on a prompt."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torchtitan_ext.checkpoint.folder import kept_from_pruning, read_newest
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.config.text import read_text
from torchtitan_ext.data.chat import prompt_tokens, template_for, with_template
from torchtitan_ext.data.examples import MAX_ROW_CHARS
from torchtitan_ext.data.files import format_suffix
from torchtitan_ext.data.records import RECORD_SUFFIXES, read_records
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

_Opened = tuple[TrainedModel, Tokenizer, bool, Mapping[str, Any] | None]


@dataclass(frozen=True)
class Prompt:
    text: str
    system: str | None = None


class Prompter:
    """From a prompt to the tokens that a model continues."""

    def __init__(self, tokenizer: Tokenizer, is_chat: bool, variables: Mapping[str, Any] | None = None) -> None:
        self._template = template_for(tokenizer, DataOptions()) if is_chat else None
        self.tokenizer = with_template(tokenizer, self._template) if self._template else tokenizer
        self._variables = variables

    def tokens(self, prompt: str, system: str | None = None) -> list[int]:
        if self._template:
            turns = [*([("system", system)] if system else []), ("user", prompt)]
            messages = [{"role": role, "content": content} for role, content in turns]
            return prompt_tokens(self.tokenizer, self._template, messages, self._variables)
        if system:
            raise UserError("A system message needs the chat template. Add --chat, or leave it out.")
        if tokens := ([] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]) + self.tokenizer.encode(prompt):
            return tokens
        raise UserError("The prompt is empty, and this tokenizer has no token that begins a text. Give some text.")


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
    system: str | None = None,
) -> Iterator[str]:
    """The answer to `prompt`, or without `chat` its continuation, piece by piece."""
    answers = complete_each(folder, [Prompt(prompt, system)], step, base_path, chat, max_new_tokens, temperature, seed)
    return chain(next(answers), chain.from_iterable(answers))


def complete_each(
    folder: Path,
    prompts: Sequence[Prompt],
    step: int | None,
    base_path: str | None,
    chat: bool | None,
    max_new_tokens: int,
    temperature: float,
    seed: int,
) -> Iterator[Iterator[str]]:
    """The model is loaded once. Read each answer to its end before taking the next."""
    with ExitStack() as holds:  # a model that fits no memory is read again for each token
        model, tokenizer, is_chat_model, variables = _open(folder.expanduser(), step, base_path, holds)
        prompter = Prompter(tokenizer, is_chat_model if chat is None else chat, variables)
        encoded = [prompter.tokens(prompt.text, prompt.system) for prompt in prompts]
        if max(map(max, encoded)) >= model.args.vocab_size:
            raise UserError(
                f"The tokenizer in {folder} has tokens that the model lacks. Use the model's own tokenizer."
            )
        context_tokens = max(map(len, encoded)) + max_new_tokens
        if context_tokens > model.args.max_seq_len:
            logger.warning(
                "The model was made for %d tokens, and this may run to %d.", model.args.max_seq_len, context_tokens
            )

        room = Room.measure()
        module = load_for_inference(model, room, context_tokens)
        for tokens in encoded:
            new_tokens = generate_tokens(
                module,
                room.device,
                tokens,
                max_new_tokens=max_new_tokens,
                vocab_size=tokenizer.vocab_size,
                stop_ids=prompter.tokenizer.stop_ids,
                temperature=temperature,
                seed=seed,
                use_cache=not model.spec.rewrites,  # an extension may mix tokens in ways of its own
            )
            yield stream_text(tokenizer, tokens, new_tokens)


def read_prompts(path: Path, system: str | None) -> list[Prompt]:
    """One on each line of a text file, or in the column `prompt` of a table, which may have a `system` too."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give --prompts-file a text file with a prompt on each line.")
    if format_suffix(path) not in RECORD_SUFFIXES:
        prompts = [Prompt(line, system) for line in read_text(path).split("\n") if line.strip()]
    else:
        prompts = []
        for row in read_records(path, MAX_ROW_CHARS):
            if "prompt" not in row.fields:
                raise row.error(f'expected a column "prompt", but found {row.column_names()}. Rename yours.')
            text, own_system = (row.text(row.fields.get(name), name) for name in ("prompt", "system"))
            prompts.append(Prompt(text, own_system or system))
    if not prompts:
        raise UserError(f"{path} has no prompts. Write one on each line.")
    return prompts


def _open(folder: Path, step: int | None, base_path: str | None, holds: ExitStack) -> _Opened:
    """The model, its tokenizer, whether it expects a chat, and what its template was given in training."""
    is_adapter, config_file = (folder / PEFT_CONFIG_FILE).is_file(), folder / "config.json"
    # A dump folder has a config.json too: the run's.
    if not is_adapter and not (config_file.is_file() and "model_type" in read_json(config_file)):

        def open_step(path: Path) -> _Opened:
            holds.enter_context(kept_from_pruning(path))
            saved = SavedCheckpoint(path)
            model, config = trained_model(saved, base_path=base_path), saved.manifest.config
            return model, saved_tokenizer(saved), was_tuned_on_chats(saved), config.get("data.chat_template_kwargs")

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
    return model, tokenizer, tokenizer.chat_template is not None, None
