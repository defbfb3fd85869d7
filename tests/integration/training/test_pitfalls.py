"""Settings that would run and disappoint are named first."""

import pytest

from tests.support.adapters import SIZES
from tests.support.hf_models import save_llama
from tests.support.training import tiny_config, train
from torchtitan_ext.errors import UserError
from torchtitan_ext.training.pitfalls import warn_of_pretraining_defaults

TUNING = SIZES | {"model.pretrained": "owner/model"}
UNSET = dict.fromkeys(["optimizer.lr", "lr_scheduler.warmup_steps"])


@pytest.mark.parametrize(
    ("values", "steps", "advice"),
    [
        (TUNING | UNSET, 60, ["1e-5 to 2e-5", "warmup_ratio 0.03"]),
        (TUNING | UNSET | {"lora.enable": True}, 5000, ["1e-4 to 1e-3"]),
        (TUNING | UNSET | {"optimizer.lr": 8e-4, "lr_scheduler.warmup_ratio": 0.5}, 60, []),
        (TUNING, 60, []),
        (UNSET, 60, []),
    ],
)
def test_the_defaults_for_pretraining_are_warned_of_in_a_fine_tune(caplog, values, steps, advice):
    warn_of_pretraining_defaults(tiny_config(values), steps)
    assert all(part in message for part, message in zip(advice, caplog.messages, strict=True))


def test_a_run_warns_of_them_and_does_not_write_into_its_models_folder(tmp_path):
    values = TUNING | UNSET | {"model.pretrained": str(save_llama(tmp_path)), "training.steps": 1}
    assert any("optimizer.lr is not set" in notice for notice in train(values).notices)
    with pytest.raises(UserError, match=r"holds a model.*job\.dump_folder"):
        train(values | {"job.dump_folder": str(tmp_path)})
