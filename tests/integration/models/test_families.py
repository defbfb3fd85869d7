"""Each family against transformers: training, the export, the adapter and generation."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support.adapters import LORA, QLORA, SIZES, chats
from tests.support.exhaustive import fewer_steps, is_exhaustive
from tests.support.families import PARTICULARS, WINDOW, save_model, trained_by_transformers
from tests.support.hf_models import load_adapter, load_llama
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.settings import COMPILE, EARLY, KEEP_ATTENTION, TILES, pipeline, recompute
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    REFERENCE,
    TRITON,
    assert_matches_in_fp32,
    relative_error,
    tiny_trainer,
    train_each,
)
from torchtitan_ext.checkpoint.folder import newest_checkpoint
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.data.batch import Batch
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.inference.adapter_folder import adapted_model
from torchtitan_ext.inference.generation import generate_tokens
from torchtitan_ext.inference.placement import Room, load_for_inference
from torchtitan_ext.inference.trained import trained_model
from torchtitan_ext.planner.plan import make_plan

FAMILIES = list(PARTICULARS)
TP = {"parallelism.tensor_parallel_degree": 2}
RUN = SIZES | {"training.global_batch_size": 6, "training.local_batch_size": 2, "training.loss_chunk_tokens": 512}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The settings that fine-tune a family's model, on text or on packed examples."""
    packed = chats(tmp_path_factory.mktemp("data")) | {"training.seq_len": 80}

    @functools.cache
    def job(model_type, is_packed=False):
        if is_packed:
            return job(model_type) | packed
        return RUN | {"model.pretrained": str(save_model(tmp_path_factory.mktemp(model_type), model_type))}

    return job


@functools.cache
def _oracle(items):
    return trained_by_transformers(dict(items))


def oracle(values):
    return _oracle(tuple(values.items()))


LAYOUTS = {
    "one rank": (1, FAMILIES, {}, OFFLOAD | KEEP_ATTENTION),
    "three ranks": (3, FAMILIES, OFFLOAD | TILES | {"training.local_batch_size": 1}, recompute("op")),
    "TP": (2, FAMILIES, TP | {"training.local_batch_size": 6}, TP | OFFLOAD | {"training.local_batch_size": 6}),
    "PP": (2, ["qwen2", "smollm3"], pipeline("1F1B"), pipeline("GPipe")),  # the others are tied, or like these
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_matches_transformers(job, layout):
    ranks, families, *settings = LAYOUTS[layout]
    # By default a family meets each layout once, on text and on packed examples in turn.
    cases = [
        (job(family, is_packed) | fewer_steps(2), settings[is_packed])
        for number, family in enumerate(families, list(LAYOUTS).index(layout))
        for is_packed in (False, True)
        if is_exhaustive() or is_packed == number % 2
    ]
    outcomes = train_each([values | more | FP32 for values, more in cases], ranks)
    for (values, _), outcome in zip(cases, outcomes, strict=True):
        assert_matches_in_fp32(outcome, oracle(values))


@pytest.mark.parametrize(
    ("family", "is_packed", "ranks"),
    [("qwen2", False, 2), ("qwen3", False, 2), ("mistral", False, 1), ("smollm3", True, 1), ("gemma3_text", True, 2)],
)
@pytest.mark.exhaustive_cases("qwen3-False-2", "mistral-False-1")
def test_triton_is_exact_in_fp32_and_as_near_as_the_reference_in_bf16(job, accelerator, family, is_packed, ranks):
    pytest.importorskip("triton")
    values = job(family, is_packed) | {"training.steps": 1, "training.global_batch_size": 2}
    more = TP if ranks > 1 else OFFLOAD | recompute("full")
    runs = [values | more | kernels for kernels in (TRITON | FP32, TRITON, REFERENCE)]
    in_fp32, *in_bf16 = train_each(runs, ranks, accelerator(ranks))
    assert_matches_in_fp32(in_fp32, oracle(values))
    on_twins, on_references = (relative_error(run.gradients, oracle(values).gradients) for run in in_bf16)
    assert on_twins <= 1.1 * on_references and on_twins != on_references


def test_the_other_options_leave_a_family_as_near_to_transformers_as_bf16_does(job, accelerator):
    for family, more in (("gemma3_text", COMPILE), ("qwen2", EARLY)):
        values = job(family, True) | {"training.steps": 1}
        runs = train_each([values | more, values | REFERENCE], 1, accelerator())
        with_option, without = (relative_error(run.gradients, oracle(values).gradients) for run in runs)
        assert with_option <= 1.1 * without, family


def test_float8_trains_each_familys_random_model(accelerator):
    small = {"model.n_layers": 2, "training.global_batch_size": 4, "training.local_batch_size": 4} | fewer_steps(2)
    names = [small | {"model.name": name} for name in ("qwen2", "qwen3", "mistral", "smollm3", "gemma3")]
    outcomes = train_each([values | more for values in names for more in (FLOAT8, {})], 1, accelerator())
    for in_float8, in_bf16 in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert 0 < relative_error(in_float8.losses, in_bf16.losses) < 0.02
        assert relative_error(in_float8.gradients, in_bf16.gradients) < 0.125  # a step of e4m3 is an eighth


CPU = torch.device("cpu")
TOKENS = torch.randint(4, 384, (2, 3 * WINDOW), generator=torch.Generator().manual_seed(0))


def _loss_after_training(runs):
    """On TOKENS. Each run stops after two steps, and is resumed."""
    losses = []
    for values in runs:
        with tiny_trainer(values | {"training.steps": 2}) as trainer:
            trainer.loop()
        with tiny_trainer(values | {"training.steps": 3}) as trainer:
            assert trainer.steps_done == 2
            trainer.loop()
            batch = Batch(TOKENS, TOKENS.flip(1), positions=None, trained_tokens=TOKENS.numel())
            losses.append(trainer.run.built.executor.summed_loss(batch).item())
    return losses


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
@torch.no_grad()
def test_the_export_and_the_adapter_give_our_logits_and_tokens(job, family, tmp_path):
    saving = job(family) | FP32 | OFFLOAD | {"checkpoint.enable": True, "optimizer.lr": 1e-2}
    methods = {"full": {}, "qlora": QLORA, "lora": LORA | {"optimizer.lr": 3e-2}}
    runs = [saving | method | {"job.dump_folder": str(tmp_path / name)} for name, method in methods.items()]
    (losses,) = on_ranks(1, _loss_after_training, runs)
    base, room = load_llama(saving["model.pretrained"])(TOKENS).logits, Room(CPU, 2**32, 2**32)
    for name, loss in zip(methods, losses, strict=True):
        checkpoint = newest_checkpoint(tmp_path / name)
        ours = load_for_inference(trained_model(SavedCheckpoint(checkpoint)), room, 64)(TOKENS)
        assert F.cross_entropy(ours.mT, TOKENS.flip(1), reduction="sum").item() == pytest.approx(loss, rel=1e-5)
        export_checkpoint(checkpoint, tmp_path / f"{name}-merged", merge=True)
        assert relative_error(load_llama(tmp_path / f"{name}-merged")(TOKENS).logits, ours) < 1e-5, name
        assert relative_error(base, ours) > 1e-2

    export_checkpoint(checkpoint, tmp_path / "adapter")
    adapted = load_adapter(tmp_path / "adapter")
    assert relative_error(adapted(input_ids=TOKENS).logits, ours) < 1e-5

    prompt, model = TOKENS[:1, : WINDOW + 2], load_for_inference(adapted_model(tmp_path / "adapter"), room, 64)
    ours = generate_tokens(model, CPU, prompt[0].tolist(), max_new_tokens=3 * WINDOW, vocab_size=386, stop_ids=[])
    theirs = adapted.generate(input_ids=prompt, max_new_tokens=3 * WINDOW, do_sample=False, eos_token_id=None)
    assert list(ours) == theirs[0, prompt.shape[1] :].tolist()
    assert len(set(theirs[0, prompt.shape[1] :].tolist())) > 2


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("qwen2", QLORA | recompute("full")),
        ("qwen3", OFFLOAD | recompute("2")),
        ("mistral", REFERENCE | recompute("full")),
        ("smollm3", {}),
        ("gemma3", OFFLOAD | KEEP_ATTENTION),
        ("gemma3", FP32),
    ],
)
def test_the_device_peak_is_planned(name, more, tracer):
    batch = {"training.global_batch_size": None, "training.local_batch_size": 2, "training.seq_len": 160}
    values = batch | more | {"model.name": name, "model.n_layers": 14}
    planned = make_plan(tracer, workload(values), machine()).device.peak_bytes
    assert planned == pytest.approx(measured_device_peaks(values, 1, "sim")[0], rel=0.02)
