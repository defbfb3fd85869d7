"""The model card of an export."""

import json
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard

from tests.support import FIXTURES
from tests.support.hf_models import save_llama
from tests.support.saved_runs import save_run
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.export.card import model_card

COMMIT = "0123456789" * 4


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """Its base was given as a folder of the hub's cache."""
    folder = tmp_path_factory.mktemp("card")
    base = save_llama(folder / "hub/models--some-lab--Tiny-1.0/snapshots" / COMMIT)
    config = {"training.dataset": "sft", "training.dataset_path": str(folder / "mine.jsonl"), "optimizer.lr": 2e-4}
    config |= {"data.chat_template": str(folder / "own.jinja"), "lora.init_adapter": "~/stages/first"}
    return save_run(folder / "run", base, lora=True, config=config | {"offload.disk_path": str(folder), "dpo.beta": 1})


def card_with(step_folder, config=None, **fields):
    saved = SavedCheckpoint(step_folder)
    saved.manifest = replace(saved.manifest, config=saved.manifest.config | (config or {}), **fields)
    return ModelCard(model_card(saved, saved.spec, "Title", is_adapter=False))


@pytest.mark.parametrize(
    ("merge", "library", "relation"), [(False, "peft", "adapter"), (True, "transformers", "finetune")]
)
def test_a_cached_base_goes_by_its_id_and_no_path_is_published(lora, tmp_path, merge, library, relation):
    export_checkpoint(lora.step_folder, tmp_path, merge=merge)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.to_dict() == {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": "some-lab/Tiny-1.0",
        "base_model_relation": relation,
        "tags": ["torchtitan-ext", "lora"],
    }
    for part in (COMMIT, "chats from `mine.jsonl`", "optimizer.lr = 0.0002", "lora.rank = 4", '= "own.jinja"'):
        assert part in card.text
    assert "It was not measured" in card.text and "dpo" not in card.text and "stages" not in card.text
    assert not any(str(lora.dump_folder.parent).encode() in path.read_bytes() for path in tmp_path.iterdir())
    if not merge:
        config = json.loads((tmp_path / "adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == ("some-lab/Tiny-1.0", COMMIT)


def test_only_what_is_on_the_hub_is_in_the_metadata(lora):
    mix = [{"path": "lab/chats", "weight": 3}, {"path": "data/train"}, {"path": "lab/unused", "weight": 0}]
    card = card_with(
        lora.step_folder,
        {"training.dataset_path": None, "data.mix": mix},
        data_source={"mix_revisions": [COMMIT, None, COMMIT]},
        base_weights={"kind": "huggingface", "location": "/home/someone/base", "revision": None},
    )
    assert (card.data.datasets, card.data.base_model) == (["lab/chats"], None)
    assert "The local model `base`." in card.text and "`data/train`: 25% of the sequences" in card.text


@pytest.mark.parametrize(("path", "shown"), [("customer/chats.jsonl", "chats.jsonl"), ("client/chats", "chats")])
def test_a_relative_path_of_data_does_not_pass_for_a_hub_id(lora, tmp_path, monkeypatch, path, shown):
    (tmp_path / "client").mkdir()
    monkeypatch.chdir(tmp_path)
    assert f"chats from `{shown}`" in card_with(lora.step_folder, {"training.dataset_path": path}).text


def test_the_loss_is_that_of_the_exported_step(lora, tmp_path):
    step_folder = shutil.copytree(lora.step_folder, tmp_path / "checkpoint/step-1")

    def card_beside(losses):
        lines = (json.dumps({"step": step, "val_loss": loss}) + "\n" for step, loss in losses.items())
        (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 41, "val')
        return card_with(step_folder, step=30, best={"step": 20, "loss": 1.5}).text

    assert "**1.7500** at step 30. The lowest was 1.5000, at step 20." in card_beside({20: 1.5, 30: 1.75, 40: 1.25})
    assert "**1.5000** at step 20. That is the lowest;" in card_beside({20: 9.0, 30: 8.0}), "those are another run's"


def test_only_a_card_that_no_one_has_edited_is_replaced(lora, tmp_path):
    readme, spare = tmp_path / "README.md", tmp_path / "MODEL_CARD.md"
    for merge, library in ((False, "peft"), (True, "transformers")):
        export_checkpoint(lora.step_folder, tmp_path, merge=merge, overwrite=True)
        assert ModelCard.load(readme).data.library_name == library and not spare.exists()
    readme.write_text(edited := readme.read_text().replace("pipeline_tag", "license: mit\npipeline_tag"))
    export_checkpoint(lora.step_folder, tmp_path, overwrite=True)
    assert readme.read_text() == edited and ModelCard.load(spare).data.library_name == "peft"


@pytest.mark.parametrize(
    ("fixture", "parts"),
    [
        ("format_1_runs/sft", ["began as random numbers", "Instructions or chats from `"]),
        (
            "format_2_runs/sft",
            ["from `rows.parquet`", "**5.2362** at step 2. The held-out data is from `held_out.jsonl`"],
        ),
    ],
)
def test_earlier_formats_give_what_they_recorded(tmp_path, fixture, parts):
    export_checkpoint(FIXTURES / fixture, tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert [part for part in parts if part not in text] == []


def test_a_full_run_of_format_1_knows_its_base_by_name():
    card = card_with(FIXTURES / "format_1_runs/sft", {"model.pretrained": "some-lab/Tiny"}, base_weights=None)
    assert card.data.base_model == "some-lab/Tiny"
