"""An extension from outside the package is planned, saved, resumed, exported and generated from as ours are."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.support import FIXTURES
from tests.support.adapters import LORA, QLORA, SIZES
from tests.support.hf_models import load_llama, save_llama
from tests.support.outside_extensions import using
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.runs import final_state, logged, run
from tests.support.saved_runs import TOKENS
from tests.support.settings import tensor
from tests.support.training import FP32, OFFLOAD, relative_error, tiny_trainer, train
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.config.load import load_config
from torchtitan_ext.data.batch import Batch
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.errors import UserError
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.inference.adapter_folder import adapted_model
from torchtitan_ext.inference.placement import Room, load_for_inference
from torchtitan_ext.inference.prompting import complete
from torchtitan_ext.inference.trained import trained_model
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.planner.checks import preflight
from torchtitan_ext.planner.fitting.search import fit
from torchtitan_ext.planner.memory.timeline import peak
from torchtitan_ext.planner.plan import make_plan

ROOMY = Room(torch.device("cpu"), 2**30)
DEEP = {"model.n_layers": 20, "training.global_batch_size": None, "training.local_batch_size": 2}
SHORT = {"training.seq_len": 8}  # so that the state decides the peak
FIRST_EIGHT = using("Freeze") | {"freeze.numbers": list(range(8))}

# Planning


@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        pytest.param(1, FIRST_EIGHT | SHORT, id="frozen blocks"),
        pytest.param(2, FIRST_EIGHT | OFFLOAD | {"offload.resident_layers": 11}, id="frozen and resident"),
        pytest.param(2, FIRST_EIGHT | {"parallelism.pipeline_parallel_degree": 2}, id="frozen, in a pipeline"),
        pytest.param(
            2,
            using("Freeze") | tensor(2) | {"freeze.numbers": [9, 11], "model.n_layers": 20},
            id="frozen in the middle, TP",
        ),
        pytest.param(1, using("Unfreeze") | LORA, id="norms beside LoRA"),
        pytest.param(1, using("Unfreeze") | QLORA | {"unfreeze.names": ["output", "layers.9.ffn_norm"]}, id="QLoRA"),
        pytest.param(1, using("Mix") | SHORT, id="added parameters"),
        pytest.param(1, using("RecomputeSome"), id="no parameter changed"),
    ],
)
@pytest.mark.exhaustive_cases("frozen blocks", "norms beside LoRA")
def test_the_device_peak_is_predicted(tracer, ranks, values):
    plan = make_plan(tracer, workload(DEEP | values, ranks), machine(ranks))
    measured = max(measured_device_peaks(DEEP | values, ranks, "sim"))
    assert plan.device.peak_bytes == pytest.approx(measured, rel=1e-4)
    assert plan.work.floor.device <= measured


def test_blocks_that_an_extension_places_are_told_apart(tracer):
    work = workload(DEEP | SHORT | using("OffloadSome"))
    plan, block = make_plan(tracer, work, machine()), work.inventory.first_blocks[1].trained
    assert peak(plan.host.moments)[1]["optimizer state"] == pytest.approx(9 * block * 8, rel=1e-3)


def test_fit_counts_the_frozen_blocks_as_they_are(tracer):
    values = DEEP | SHORT | using("Freeze") | {"freeze.numbers": list(range(18))}
    small = machine(gpu_bytes=int(1.3 * make_plan(tracer, workload(values), machine()).device.peak_bytes))
    assert not fit(tracer, workload(values), small).work.strategy.offloads
    assert fit(tracer, workload(DEEP | SHORT), small).work.strategy.offloads


def test_the_check_before_a_run_counts_them_too(monkeypatch, tracer):
    monkeypatch.setattr(preflight, "Tracer", lambda: nullcontext(tracer))
    monkeypatch.setattr(preflight, "gpu_memory_bytes", lambda device: 64 * GIB)

    def check(frozen):
        words = ["--training.seq_len=512", f"--job.extensions={using('Freeze')['job.extensions'][0]}"]
        words.append(f"--freeze.numbers={','.join(map(str, range(frozen)))}")
        preflight.check(load_config("llama3_8b", words, BUILT_IN), 1, 1)

    check(30)
    with pytest.raises(UserError, match=r"at least 100\.\d GiB of memory on each GPU"):
        check(8)


def _train_with_host_memory(folder, values, size_bytes):
    preflight.host.memory_limit_bytes = lambda: size_bytes
    run(folder, values, stop_after=1)


def test_what_an_extension_unfreezes_is_checked_before_it_is_allocated(tmp_path):
    values = LORA | SHORT | {"model.vocab_size": 20_000, "unfreeze.names": ["norm"]} | using("Unfreeze")
    on_ranks(1, _train_with_host_memory, tmp_path / "fits", values, 2**24)
    with pytest.raises(UserError, match="cannot fit"):
        on_ranks(1, _train_with_host_memory, tmp_path / "not", values | {"unfreeze.names": ["output"]}, 2**24)


# Export and generation

CASES = {
    "frozen": using("Freeze"),
    "norms": using("Unfreeze") | LORA,
    "norms beside NF4": using("Unfreeze") | QLORA,
    "embedding": using("Unfreeze") | LORA | {"unfreeze.names": ["tok_embeddings"]},
    "tied embedding": using("Unfreeze") | LORA | {"unfreeze.names": ["tok_embeddings"], "model.pretrained": "tied"},
    "an adapted layer": using("Unfreeze") | LORA | {"unfreeze.names": ["layers.0.attention.wq"]},
    "its own adapter": using("AdaptHead") | LORA,
    "a hook that watches": using("Scale") | QLORA,
    "a hook that scales": using("Scale") | {"scale.factor": 0.9},
    "other base weights": using("OtherBase") | LORA,
    "added": using("Mix"),
    "added and frozen": using("Mix") | QLORA | {"mix.is_trained": False},
}


def _train_each(folder):
    logits = {}
    for name, values in CASES.items():
        values = SIZES | FP32 | values | {"optimizer.lr": 0.01, "training.global_batch_size": 8, "training.seq_len": 48}
        values |= {"model.pretrained": str(folder / values.get("model.pretrained", "base"))}
        with tiny_trainer(values | {"job.dump_folder": str(folder / name), "checkpoint.enable": True}) as trainer:
            for _ in range(2):
                trainer.step()
            trainer.save()
            built = trainer.run.built
            with built.model.head.register_forward_hook(lambda _, __, out, n=name: logits.update({n: out.clone()})):
                built.executor.summed_loss(Batch(TOKENS, TOKENS, None, 1))
    return {name: values.view(*TOKENS.shape, -1) for name, values in logits.items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each with the logits that the model gave in the trainer."""
    folder = tmp_path_factory.mktemp("runs")
    save_llama(folder / "base"), save_llama(folder / "tied", tie_word_embeddings=True)
    (logits,) = on_ranks(1, _train_each, folder)
    return {name: SimpleNamespace(step=folder / name / "checkpoint/step-2", logits=logits[name]) for name in CASES}


def assert_same(logits, trained):
    assert relative_error(logits.detach(), trained.logits) < 1e-5


REFUSALS = {
    "a hook that scales": r"Scale changes layers\.0\.attention",
    "other base weights": "OtherBase changes the base's weights",
    "added": r"Mix adds or reshapes layers\.1\.feed_forward\.mix",
    "added and frozen": r"Mix adds or reshapes layers\.1\.feed_forward\.mix",
}


@pytest.mark.parametrize("name", CASES)
def test_the_export_gives_the_trained_logits_or_is_refused_by_name(runs, name, tmp_path):
    if name not in REFUSALS:
        export_checkpoint(runs[name].step, tmp_path / "out", merge=True)
        assert_same(load_llama(tmp_path / "out")(TOKENS).logits, runs[name])
        return
    for merge in (False, True):
        with pytest.raises(UserError, match=REFUSALS[name]):
            export_checkpoint(runs[name].step, tmp_path / "out", merge)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["norms", "embedding", "tied embedding", "its own adapter"])
def test_an_adapter_carries_all_that_was_trained(runs, name, tmp_path):
    from peft import PeftModel

    export_checkpoint(runs[name].step, tmp_path)
    base = load_llama(json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"])
    assert_same(PeftModel.from_pretrained(base, tmp_path)(TOKENS).logits, runs[name])
    assert_same(load_for_inference(adapted_model(tmp_path), ROOMY, 64)(TOKENS), runs[name])


def test_what_peft_cannot_hold_is_refused(runs, tmp_path):
    with pytest.raises(UserError, match=r"layers\.0\.attention\.wq as well as an adapter.*--merge"):
        export_checkpoint(runs["an adapted layer"].step, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_generation_runs_the_model_that_was_trained(runs, name):
    model = load_for_inference(trained_model(SavedCheckpoint(runs[name].step)), ROOMY, 64)
    assert_same(model(TOKENS), runs[name])

    tokenizer = load_tokenizer(runs[name].step / "tokenizer")
    tokens = prompt = [tokenizer.bos_id, *tokenizer.encode("The target list")]
    while len(tokens) < len(prompt) + 8 and tokens[-1] not in tokenizer.stop_ids:
        tokens = [*tokens, int(model(torch.tensor([tokens]))[0, -1].argmax())]
    new = [token for token in tokens[len(prompt) :] if token not in tokenizer.stop_ids]
    assert "".join(complete(runs[name].step, "The target list", max_new_tokens=8)) == tokenizer.decode(new)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_last_save_is_exported_beside_a_hook_or_refused_at_the_start(tmp_path, ranks):
    exports = {"checkpoint.last_save_in_hf": True, "training.steps": 1}
    on_ranks(ranks, run, tmp_path / "hook", using("Scale") | exports)
    assert (tmp_path / "hook/huggingface/step-1/model.safetensors").exists()
    with pytest.raises(UserError, match=r"checkpoint\.last_save_in_hf: .*Mix adds"):
        on_ranks(ranks, run, tmp_path / "mix", using("Mix") | exports)
    assert not (tmp_path / "mix/metrics.jsonl").exists()


def test_no_code_is_run_from_a_runs_folder(tmp_path, monkeypatch):
    (tmp_path / "download").mkdir()
    (tmp_path / "download/planted.py").write_text("from tests.support.outside_extensions import Scale")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    on_ranks(1, run, tmp_path / "download", {"job.extensions": ["download.planted:Scale"]}, stop_after=1)
    with pytest.raises(UserError, match=r"needs the extension download\.planted:Scale, but it lies in"):
        complete(tmp_path / "download", "x")
    (tmp_path / "download").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"there is no module download\.planted"):
        complete(tmp_path / "moved", "x")


def test_a_run_of_format_1_is_exported_with_the_embedding_that_it_trained(tmp_path):
    """From commit 09c6894: QLoRA with an unfrozen embedding, the logits that it gave, and its next two losses."""
    expected = json.loads((FIXTURES / "format_1_runs/qlora.json").read_text())
    step = shutil.copytree(FIXTURES / "format_1_runs/qlora", tmp_path / "run/checkpoint/step-2")
    export_checkpoint(step, tmp_path / "out", merge=True)
    logits = load_llama(tmp_path / "out")(torch.tensor([expected["tokens"]])).logits
    assert relative_error(logits[0, -1].detach(), expected["last_logits"]) < 1e-5

    on_ranks(1, run, tmp_path / "run", expected["values"] | using("Unfreeze"), stop_after=2)
    assert logged(tmp_path / "run", "loss") == pytest.approx(expected["next_losses"], rel=1e-5)


# Saving and resuming


def _stop_and_resume(folder, values):
    run(folder / "unbroken", values)
    run(folder / "resumed", values, stop_after=2)
    run(folder / "resumed", values)


@pytest.mark.parametrize("name", ["added", "added and frozen", "norms beside NF4"])
def test_a_run_resumes_bit_for_bit(tmp_path, name):
    on_ranks(2, _stop_and_resume, tmp_path, CASES[name] | OFFLOAD | {"training.local_batch_size": 6})
    saved = final_state(tmp_path / "resumed")
    torch.testing.assert_close(saved, final_state(tmp_path / "unbroken"), rtol=0, atol=0)
    assert ("layers.1.feed_forward.mix" in saved) == name.startswith("added")


def _first_weights(values):
    with tiny_trainer(values) as trainer:
        return {shard.name: trainer.engine.read(shard, "weight", shard.box) for shard in trainer.engine.shards}


def test_a_new_run_starts_from_the_added_parameters_of_another(tmp_path):
    on_ranks(1, run, tmp_path, using("Mix"))
    values = using("Mix") | {"model.n_layers": 2, "checkpoint.initial_load_path": str(tmp_path)}
    (weights,), saved = on_ranks(1, _first_weights, values), final_state(tmp_path)
    assert all(torch.equal(weight, saved[name]) for name, weight in weights.items())
    assert weights["layers.1.feed_forward.mix"].std() > 0


# The build


def test_a_description_must_agree_with_the_module():
    assert workload(using("DescribedMix")).trained_parameters == workload({}).trained_parameters + 2 * 64 * 64
    assert "layers.3.feed_forward.mix" in train(using("DescribedMix") | {"training.steps": 1}).weights
    with pytest.raises(UserError, match=r"mix is described as \[64, 65\] and trained, but is \[64, 64\]"):
        train(using("DescribedMix") | {"mix.error": 1})


def test_tensor_parallel_leaves_frozen_what_was_frozen():
    trained = train(using("Freeze") | tensor(2) | {"training.steps": 1}, 2).weights
    assert not [name for name in trained if name.startswith("layers.0.")] and "layers.1.ffn_norm.weight" in trained


@pytest.mark.parametrize(
    ("ranks", "values", "message"),
    [
        (1, using("Stray"), "adds temperature to the model as a whole"),
        (1, using("Mix") | {"mix.has_values": False}, r"adds layers\.1\.feed_forward\.mix, but no starting values"),
        (2, using("Mix") | tensor(2), r"does not know how to split layers\.1\.feed_forward\.mix"),
    ],
)
def test_a_parameter_that_cannot_be_trained_is_refused_by_name(ranks, values, message):
    with pytest.raises(UserError, match=message):
        train(values, ranks)
