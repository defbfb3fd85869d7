"""New tokens, whole modules and a continued adapter, against transformers and PEFT."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests.support.adapters import LORA, QLORA, SIZES
from tests.support.hf_models import TOKENIZER_SIZE, load_llama, peft_adapter, save_llama
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.training import (
    FP32,
    OFFLOAD,
    relative_error,
    tiny_config,
    tiny_trainer,
    train,
    train_each,
    whole_batches,
)
from torchtitan_ext.checkpoint.folder import newest_checkpoint
from torchtitan_ext.errors import UserError
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.inference.adapter_folder import adapted_model
from torchtitan_ext.inference.placement import Room, load_for_inference
from torchtitan_ext.planner.plan import make_plan

RUN = SIZES | FP32 | {"training.global_batch_size": 4, "training.local_batch_size": 2, "optimizer.lr": 1e-2}
NEW = {"model.new_tokens": ["<city>", "<fjord>"], "model.new_special_tokens": ["<|plan|>"]}
WHOLE = {"lora.modules_to_save": ["embed_tokens", "lm_head", "norm"]}
TOKENS = torch.tensor([[0, 17, 384, 90, 386, 385, 200, 384, 5, 3]])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "places.jsonl"
    rows = [{"prompt": f"Where is {n}?", "completion": f"<city> {n} by the<fjord>"} for n in range(40)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return {"training.dataset": "sft", "training.dataset_path": str(path), "training.seq_len": 64}


def _logits_after_training(runs, tokens=TOKENS):
    """Each run stops after two steps, and is resumed."""
    logits = []
    for values in runs:
        for steps in (2, 3):
            with tiny_trainer(values | {"training.steps": steps, "checkpoint.enable": True}) as trainer:
                trainer.loop()
                last = trainer.model(tokens)
        logits.append(last)
    return logits


@pytest.mark.parametrize(("is_tied", "ranks"), [(False, 2), (True, 1)])
@torch.no_grad()
def test_exports_give_our_logits(tmp_path, data, is_tied, ranks):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    base = save_llama(tmp_path / "base", tie_word_embeddings=is_tied)
    methods = {"full": OFFLOAD, "rows": LORA | OFFLOAD, "whole": LORA | WHOLE, "quantised": QLORA | WHOLE | OFFLOAD}
    job = RUN | data | NEW | {"model.pretrained": str(base)}
    runs = [job | method | {"job.dump_folder": str(tmp_path / name)} for name, method in methods.items()]
    for name, ours in zip(methods, on_ranks(ranks, _logits_after_training, runs)[0], strict=True):
        assert ours.shape[-1] == TOKENIZER_SIZE + 3
        checkpoint, merged, adapter = newest_checkpoint(tmp_path / name), tmp_path / f"{name}-m", tmp_path / f"{name}-a"
        export_checkpoint(checkpoint, merged, merge=True)
        assert relative_error(load_llama(merged)(TOKENS).logits, ours) < 1e-5, name
        assert AutoTokenizer.from_pretrained(merged).encode("<city><fjord><|plan|>") == [0, 384, 385, 386]
        if name in ("rows", "whole"):
            export_checkpoint(checkpoint, adapter)
            theirs = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
            assert relative_error(theirs(input_ids=TOKENS).logits, ours) < 1e-5, name
            ours_again = load_for_inference(adapted_model(adapter), Room(torch.device("cpu"), 2**32, 2**32), 64)
            assert relative_error(ours_again(TOKENS), ours) < 1e-5, name

    before, after = (load_llama(folder).get_input_embeddings().weight for folder in (base, tmp_path / "rows-m"))
    assert torch.equal(after[:TOKENIZER_SIZE], before) and not torch.allclose(after[384], after[385], atol=1e-3)


def test_new_rows_start_from_the_mean_of_the_old(tmp_path, data):
    base = load_llama(save_llama(tmp_path))
    values = RUN | data | NEW | {"model.pretrained": str(tmp_path), "training.steps": 1, "optimizer.lr": 1e-12}
    weights = train(values, ranks=2).weights
    for ours, theirs in (("tok_embeddings", base.model.embed_tokens), ("output", base.lm_head)):
        expected = torch.cat([theirs.weight, theirs.weight.mean(0).expand(3, -1)])
        torch.testing.assert_close(weights[f"{ours}.weight"], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("more", [{}, WHOLE])
def test_the_device_peak_is_planned(tmp_path, data, tracer, more):
    values = RUN | data | NEW | LORA | OFFLOAD | more | {"model.pretrained": str(save_llama(tmp_path))}
    planned = make_plan(tracer, workload(values), machine()).device.peak_bytes
    assert planned == pytest.approx(measured_device_peaks(values, 1, "sim")[0], rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"], "use_rslora": True},
        {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"down_proj": 3}},
        {"target_modules": ["o_proj"], "layers_to_transform": [1], "trainable_token_indices": [2, 3]},
    ],
)
def test_a_continued_adapter_begins_with_pefts_loss_and_exports_again(tmp_path, data, settings):
    from peft import PeftModel

    base = save_llama(tmp_path / "base")
    theirs = peft_adapter(base, tmp_path / "adapter", **settings)
    values = RUN | data | OFFLOAD | {"model.pretrained": str(base), "data.packing": False, "training.steps": 2}
    values |= {"lora.enable": True, "lora.init_adapter": str(tmp_path / "adapter")}
    batch = whole_batches(tiny_config(values))[0]
    expected = F.cross_entropy(theirs(input_ids=batch.inputs).logits.mT, batch.labels)
    layouts = [{}] if "trainable_token_indices" in settings else [{}, {"parallelism.tensor_parallel_degree": 2}]
    for outcome in train_each([values | layout for layout in layouts], ranks=2):
        assert outcome.losses[0] == pytest.approx(expected.item(), rel=1e-5)

    ((ours,),) = on_ranks(
        1, _logits_after_training, [values | {"job.dump_folder": str(tmp_path / "run")}], TOKENS % TOKENIZER_SIZE
    )
    export_checkpoint(newest_checkpoint(tmp_path / "run"), tmp_path / "again")
    again = PeftModel.from_pretrained(load_llama(base), tmp_path / "again")
    assert relative_error(again(input_ids=TOKENS % TOKENIZER_SIZE).logits, ours) < 1e-5


def test_an_adapter_for_another_model_is_refused(tmp_path, data):
    peft_adapter(save_llama(tmp_path / "wide", hidden_size=96), tmp_path / "adapter", target_modules=["q_proj"])
    values = {"model.pretrained": str(save_llama(tmp_path / "base")), "lora.init_adapter": str(tmp_path / "adapter")}
    with pytest.raises(UserError, match=r"adapter for another model: its .*q_proj.* is \[4, 96\], not \[4, 64\].*wide"):
        train(RUN | data | values | {"lora.enable": True})
