"""A vocabulary of an odd size gets padded logits, and the maths of one plain process."""

from unittest.mock import patch

import pytest
import torch

from tests.support.adapters import LORA
from tests.support.exhaustive import fewer_steps
from tests.support.preferences import preference_data
from tests.support.ranks import on_ranks
from tests.support.settings import TIED, tensor
from tests.support.training import (
    FP32,
    OFFLOAD,
    REFERENCE,
    STOCK,
    assert_matches_in_fp32,
    plain_model,
    reference,
    relative_error,
    tiny_trainer,
    train_each,
)
from torchtitan_ext.extension import Extension
from torchtitan_ext.kernels.matmul import aligned_spans
from torchtitan_ext.nn import padded_logits

# The bytes are tokens up to 258, so the labels reach the second rank's part.
ODD = {"model.vocab_size": 262, "model.n_layers": 2, "training.local_batch_size": 2, "training.global_batch_size": 6}


def test_a_row_is_cut_where_it_is_aligned():
    cuts = {(size, offset): aligned_spans(size, offset) for size, offset in [(19, 0), (19, 3), (16, 8), (3, 2)]}
    assert {row: [span.stop for span in spans] for row, spans in cuts.items()} == {
        (19, 0): [16, 19], (19, 3): [5, 13, 19], (16, 8): [16], (3, 2): [3],
    }  # fmt: skip


@pytest.mark.parametrize(
    ("ranks", "runs"),
    [(1, [{}, STOCK, TIED | OFFLOAD]), (3, [OFFLOAD]), (2, [tensor(2), tensor(2) | STOCK])],
    ids=["one rank", "FSDP", "TP"],
)
def test_training_is_that_of_one_plain_process(ranks, runs, accelerator):
    runs = [values | fewer_steps(2) for values in runs]
    outcomes = train_each([ODD | FP32 | values for values in runs], ranks, accelerator(ranks))
    for values, outcome in zip(runs, outcomes, strict=True):
        assert_matches_in_fp32(outcome, reference(ODD | values))


def test_trained_rows_and_pairs_are_as_on_the_references_and_bf16_is_as_near(accelerator, tmp_path):
    rows = ODD | FP32 | LORA | {"lora.trainable_token_indices": [101, 261]}
    runs = [rows, rows | preference_data(tmp_path) | {"training.steps": 2}, ODD | {"training.steps": 1}]
    outcomes = train_each([values | backend for values in runs for backend in ({}, REFERENCE)], 1, accelerator())
    for padded, plain in (outcomes[0:2], outcomes[2:4]):
        assert_matches_in_fp32(padded, plain, max_norm=0)
    padded, plain = (relative_error(outcome.gradients, reference(ODD).gradients) for outcome in outcomes[4:])
    assert padded <= 1.1 * plain


class SeesLogits(Extension):
    def contribute(self, policies, job):
        def wrap(loss):
            return lambda logits, *others: _widths.add(logits.shape[1]) or loss(logits, *others)

        policies.cross_entropy_wrappers.append(wrap)


_widths = set()


def _what_others_see():
    tokens = torch.arange(16).view(2, 8)
    with (
        patch.object(padded_logits, "padded_linear", wraps=padded_logits.padded_linear) as padded,
        tiny_trainer(ODD | FP32 | {"job.extensions": [f"{__name__}:SeesLogits"]}) as trainer,
    ):
        error = relative_error(trainer.model(tokens), plain_model(trainer.config)(tokens).detach())
        trainer.step()
    return padded.called, _widths, error


def test_an_extensions_loss_and_a_callback_see_no_padding(accelerator):
    ((was_padded, widths, error),) = on_ranks(1, _what_others_see, device=accelerator())
    assert was_padded and widths == {262} and error < 1e-5
