"""Tiny models of transformers' types in folders, and what transformers makes of training them."""

import functools
import tempfile
from itertools import starmap
from pathlib import Path

from benchmarks.every_model import one_example_at_a_time
from benchmarks.tiny_models import load_model, save_tiny_model
from tests.support.adapters import SIZES, chats
from tests.support.hf_models import save_tokenizer
from tests.support.training import descend_plainly, tiny_config, whole_batches
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.source import architecture

_HOME = tempfile.TemporaryDirectory()

RUN = SIZES | {"model.implementation": "transformers", "training.global_batch_size": 4, "training.local_batch_size": 1}
RUN |= {"training.loss_chunk_tokens": 40, "activation_checkpoint.mode": "full"}


@functools.cache
def folder_of(model_type):
    """Shared by a process's tests, so none may change it."""
    return save_tokenizer(save_tiny_model(model_type, Path(_HOME.name, model_type)))


def run_of(model_type):
    return RUN | {"model.pretrained": str(folder_of(model_type))}


def packed():
    """Several examples in each sequence, and padding at its end."""
    return chats(Path(_HOME.name)) | {"training.seq_len": 96}


def trained_by_transformers(values, loss_of=one_example_at_a_time):
    """With our names and layouts for the weights."""
    config = tiny_config(values)
    model = load_model(config.model.pretrained).train()
    ours = {
        each.hf_name: each for each in plain_spec(architecture(config.model, config.checkpoint)).parameters.values()
    }
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in ours and ours[name].is_trained)
    outcome = descend_plainly(config, model, functools.partial(loss_of, model), whole_batches(config))

    def as_ours(name, values):
        values = values.mT if ours[name].hf_is_transposed else values
        return ours[name].name, values.reshape(ours[name].shape)

    outcome.gradients, outcome.weights = (
        dict(starmap(as_ours, each.items())) for each in (outcome.gradients, outcome.weights)
    )
    return outcome
