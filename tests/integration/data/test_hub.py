"""Models and data from a hub that changes, fails, or is not there."""

import json
import os
import time
from unittest.mock import patch

import pytest

from tests.support.adapters import SIZES, chats
from tests.support.fake_hub import serving_hub
from tests.support.hf_models import save_llama
from tests.support.ranks import on_ranks
from tests.support.runs import LORA, logged, run
from torchtitan_ext.errors import UserError


@pytest.fixture
def hub(tmp_path):
    with serving_hub(tmp_path / "cache") as hub:
        yield hub


def _with_environment(environment, function, *args):
    import sys

    assert "datasets" not in sys.modules, "it would not read the address"
    for name in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
        del sys.modules[name]  # it reads the address as it is imported
    with patch.dict(
        os.environ, {name: value for name, value in environment.items() if "HF_" in name or "PROXY" in name}
    ):
        import huggingface_hub.utils._http

        from torchtitan_ext.data.storage import hub

        assert environment["HF_ENDPOINT"] == huggingface_hub.constants.ENDPOINT
        hub.RETRY_SECONDS = (0.01,) * 3
        with patch.object(huggingface_hub.utils._http, "time", wraps=time) as clock:  # the client's own pauses
            clock.sleep = lambda seconds: None
            return function(*args)


def against(hub, function, *args, **variables):
    return on_ranks(1, _with_environment, hub.environment | variables, function, *args)[0]


def documents(*words):
    rows = ([json.dumps({"text": f"{word} {number} " * 30}) for number in range(3)] for word in words)
    return {f"train-{index}.jsonl": "\n".join(lines).encode() for index, lines in enumerate(rows)}


def long_text(word):
    """The second file is opened only once training has begun."""
    first = "\n".join(json.dumps({"text": f"{word} {number} " * 20}) for number in range(1100))
    return {"train-0.jsonl": first.encode(), "train-1.jsonl": first.upper().replace("TEXT", "text").encode()}


STREAM = {"training.dataset": "text", "training.dataset_path": "some/text", "model.n_layers": 1, "model.dim": 16}
STREAM |= {"training.seq_len": 128, "training.global_batch_size": 256, "training.local_batch_size": 256}
STREAM |= {"model.ffn_dim": 16, "training.loss_chunk_tokens": 8192, "training.mixed_precision_param": "float32"}
STREAM |= {"model.n_heads": 1, "model.n_kv_heads": 1, "training.steps": 7}


def test_a_stream_outlasts_a_short_outage_and_saves_in_a_long_one(hub, tmp_path):
    hub.commit("some/text", long_text("word"))
    against(hub, run, tmp_path / "unbroken", STREAM)

    failures = iter([502] * 12)
    hub.status_for = lambda method, path: next(failures, None) if (method, path[-7:]) == ("GET", "1.jsonl") else None
    against(hub, run, tmp_path / "short", STREAM)
    assert next(failures, None) is None

    hub.status_for = lambda method, path: 502 if (method, path[-7:]) == ("GET", "1.jsonl") else None
    with pytest.raises(UserError, match=r"(?s)outage \(HTTP 502\).*Step \d is saved") as refusal:
        against(hub, run, tmp_path / "long", STREAM)
    assert "Check its name" not in str(refusal.value)

    hub.status_for = lambda method, path: None
    hub.commit("some/text", long_text("other"))  # which a resumed run must not see
    against(hub, run, tmp_path / "long", STREAM)
    assert (
        logged(tmp_path / "short", "loss") == logged(tmp_path / "long", "loss") == logged(tmp_path / "unbroken", "loss")
    )


def _download(name):
    from huggingface_hub import snapshot_download

    snapshot_download(name, repo_type="dataset")


def _first_text(name):
    from tests.support.data_fixtures import feed_of, options_for

    return bytes(feed_of(options_for("text", name)).next_batch().inputs[0, 1:8].tolist())


def test_a_data_set_that_was_downloaded_loads_offline(hub):
    hub.commit("some/text", documents("apple", "pear"))
    with pytest.raises(UserError, match="hf download some/text --repo-type dataset"):
        against(hub, _first_text, "some/text", HF_HUB_OFFLINE="1")
    against(hub, _download, "some/text")
    hub.requests.clear()
    assert against(hub, _first_text, "some/text", HF_HUB_OFFLINE="1") == b"apple 0"
    assert hub.requests == []


def _template_of(name, revision=None):
    from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
    from torchtitan_ext.config.sections.model import ModelOptions
    from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
    from torchtitan_ext.models.source import tokenizer_location

    model = ModelOptions(pretrained=name, revision=revision)
    return load_tokenizer(tokenizer_location(model, CheckpointOptions())).chat_template


@pytest.mark.parametrize("status", [429, 503])
def test_only_a_404_means_that_a_model_has_no_such_file(hub, tmp_path, status):
    hub.commit("some/model", save_llama(tmp_path / "model", chat_template="{{ 'its own' }}"))
    hub.status_for = lambda method, path: status if path.endswith(".jinja") else None
    with pytest.raises(UserError, match=rf"chat_template.jinja could not be fetched.*{status}"):
        against(hub, _template_of, "some/model")
    hub.status_for = lambda method, path: None
    assert against(hub, _template_of, "some/model") == "{{ 'its own' }}"
    assert against(hub, _template_of, "some/model", HF_HUB_OFFLINE="1") == "{{ 'its own' }}"


def test_a_revision_pins_a_model(hub, tmp_path):
    first = hub.commit("some/model", save_llama(tmp_path / "first", chat_template="{{ 1 }}"))
    hub.commit("some/model", save_llama(tmp_path / "second", chat_template="{{ 2 }}"))
    assert against(hub, _template_of, "some/model", first) == "{{ 1 }}"
    with pytest.raises(UserError, match="no revision v9"):
        against(hub, _template_of, "some/model", "v9")


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "LoRA"])
def test_a_run_resumes_after_its_models_repository_has_changed(hub, tmp_path, method):
    values = SIZES | chats(tmp_path) | method | {"model.pretrained": "some/model", "training.steps": 3}
    hub.commit("some/model", save_llama(tmp_path / "first"))
    against(hub, run, tmp_path / "unbroken", values)
    against(hub, run, tmp_path / "broken", values, 1)

    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    hub.commit("some/model", save_llama(tmp_path / "second", seed=1, chat_template=template, rms_norm_eps=0.1))
    hub.cache, hub.requests = tmp_path / "empty cache", []
    against(hub, run, tmp_path / "broken", values)
    assert logged(tmp_path / "broken", "loss") == logged(tmp_path / "unbroken", "loss")
    assert bool(hub.requests) == bool(method), "a full run has no need of its base"
