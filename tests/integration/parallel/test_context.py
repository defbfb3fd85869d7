"""Context parallel. It runs on the simulated device, and with --gpu on NCCL."""

import pytest
import torch

from benchmarks.tiny_models import save_tiny_model
from tests import simdevice
from tests.support import runs
from tests.support.adapters import LORA, QLORA, chats, plain_lora
from tests.support.exhaustive import fewer_steps, if_exhaustive
from tests.support.hf_models import save_tokenizer
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.settings import (
    COMPILE,
    HEAD_TILES,
    KEEP_ATTENTION,
    TILES,
    context,
    pipeline,
    recompute,
    replicate,
    tensor,
)
from tests.support.training import (
    FP32,
    OFFLOAD,
    STOCK,
    assert_matches_in_bf16,
    assert_matches_in_fp32,
    reference,
    relative_error,
    tiny_trainer,
    train_each,
)
from tests.support.transformers_models import packed, run_of, trained_by_transformers
from torchtitan_ext.errors import UserError
from torchtitan_ext.planner.plan import make_plan
from torchtitan_ext.planner.speed.demands import exchanged_bytes

# Twelve query heads divide among two, three and four ranks. The two key heads and the length do not.
MODEL = {"model.dim": 96, "model.n_heads": 12, "model.n_kv_heads": 2, "model.n_layers": 2, "training.seq_len": 37}
RUN = MODEL | {"training.global_batch_size": 4, "training.local_batch_size": 2} | fewer_steps(2)
WINDOWS = {"model.name": "gemma3", "training.seq_len": 157}  # which are 64 tokens wide
OVERLAPPED = HEAD_TILES | {"model.n_kv_heads": 12}  # enough tiles for one's exchange to run beside the next
EVEN = {"training.seq_len": 38}  # as tensor parallel needs, and still no multiple of four


def examples(folder):
    """Of 30 to 60 tokens, so that they cross the ranks' borders."""
    return chats(folder) | {"training.seq_len": 133}


def assert_each_matches(jobs, ranks, device):
    for values, outcome in zip(jobs, train_each(jobs, ranks, device), strict=True):
        is_lora = "lora.enable" in values
        plain = plain_lora(values) if is_lora else reference(values)
        assert_matches_in_fp32(outcome, plain, values.get("training.max_norm", 0.1))


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_it_matches_one_process(ranks, accelerator, tmp_path):
    on_disk = OFFLOAD | {"offload.disk_path": str(tmp_path / "disk"), "offload.resident_layers": 1}
    ways = {
        2: [STOCK | recompute("op"), QLORA | OFFLOAD | examples(tmp_path), OVERLAPPED],
        3: [OFFLOAD | KEEP_ATTENTION | WINDOWS, on_disk | TILES | examples(tmp_path)],
        4: [OFFLOAD | examples(tmp_path) | WINDOWS | HEAD_TILES, LORA | recompute("full")],
    }[ranks]
    ways += if_exhaustive({}, OFFLOAD | examples(tmp_path), OFFLOAD | HEAD_TILES | {"model.n_kv_heads": 4})
    assert_each_matches([RUN | FP32 | context(ranks) | way for way in ways], ranks, accelerator(ranks))


@pytest.mark.parametrize("ranks", [4, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_it_matches_beside_the_other_layouts(ranks, accelerator, tmp_path):
    layouts = [
        OFFLOAD,
        tensor(2) | EVEN | OFFLOAD | examples(tmp_path) | {"training.seq_len": 134},
        pipeline("1F1B") | OFFLOAD,
        *if_exhaustive(replicate(2), tensor(2) | EVEN | QLORA | HEAD_TILES),
    ]
    if ranks == 8:
        layouts = [pipeline("GPipe") | tensor(2) | EVEN | OFFLOAD, tensor(2) | EVEN | HEAD_TILES]
    assert_each_matches([RUN | FP32 | context(2) | layout for layout in layouts], ranks, accelerator(ranks))


def test_it_compiles():
    assert_each_matches([RUN | FP32 | context(2) | COMPILE | {"compile.backend": "aot_eager"}], 2, "cpu")


def test_in_bf16_the_fast_engine_matches_the_stock_one(accelerator, tmp_path):
    values = RUN | context(3) | examples(tmp_path) | {"training.steps": 1}
    fast, stock = train_each([values | OFFLOAD, values | STOCK], 3, accelerator(3))
    assert_matches_in_bf16(fast, stock)
    assert relative_error(stock.gradients, reference(values).gradients) < 0.03


def _what_a_user_sees(jobs):
    seen = []
    for values in jobs:
        with tiny_trainer(values) as trainer:
            result, tokens = trainer.step(), torch.arange(14).view(2, 7)
            numbers = [result.loss, result.max_loss, trainer.validate(), trainer.tokens_seen]
            seen.append((numbers, trainer.model(tokens)))
    return seen


def test_validation_logits_and_counts_are_those_of_one_rank(tmp_path):
    (held_out := tmp_path / "held_out.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    values = RUN | FP32 | EVEN | {"validation.enable": True, "validation.dataset_path": str(held_out)}
    values |= {"validation.seq_len": 50}
    (((numbers, logits),),) = on_ranks(1, _what_a_user_sees, [values])
    layouts = [context(4), context(2) | tensor(2), context(2) | pipeline("GPipe")]
    for own_numbers, own_logits in on_ranks(4, _what_a_user_sees, [values | layout for layout in layouts])[1]:
        assert own_numbers == pytest.approx(numbers, rel=1e-5)
        assert relative_error(own_logits, logits) < 1e-5


def test_a_run_resumes_under_another_degree_on_the_same_data(tmp_path):
    values = MODEL | FP32 | examples(tmp_path) | {"training.global_batch_size": 4}
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    on_ranks(1, runs.run, whole, values)
    on_ranks(3, runs.run, moved, values | context(3), stop_after=2)
    on_ranks(2, runs.run, moved, values, stop_after=2)
    on_ranks(2, runs.run, moved, values | context(2) | OFFLOAD)
    assert runs.logged(moved, "loss") == pytest.approx(runs.logged(whole, "loss"), rel=1e-5)


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4", "deepseek_v3", "gpt2", "qwen2_moe"])
@pytest.mark.exhaustive_cases("gemma4", "deepseek_v3", "gpt2", "qwen2_moe")
def test_transformers_models_match_transformers(model_type, accelerator):
    values = run_of(model_type) | FP32 | OFFLOAD | context(2) | fewer_steps(2)
    # On the plain text, transformers' own Gemma 4 in fp32 is 4e-5 from its fp64 result by the third step.
    jobs = [values | packed() | {"training.seq_len": 95}, values | {"training.seq_len": 33, "training.steps": 2}]
    for job, outcome in zip(jobs, train_each(jobs, 2, accelerator(2)), strict=True):
        assert_matches_in_fp32(outcome, trained_by_transformers(job))


def test_the_balancing_loss_is_pooled_over_whole_sequences():
    values = run_of("qwen3_moe") | FP32 | packed() | {"moe.aux_loss_coef": 0.5, "training.seq_len": 95} | fewer_steps(2)
    ((alone,), (split,)) = train_each([values]), train_each([values | context(2)], 2)
    assert_matches_in_fp32(split, alone)
    assert split.figures[0]["aux_loss"] == pytest.approx(alone.figures[0]["aux_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("qwen3_5", "conv1d mixes tokens outside attention"),
        ("qwen4_moe", "attention|mask"),
        ("lfm2", "outside attention"),
    ],
)
def test_other_models_are_refused_before_anything_loads(model_type, reason):
    with pytest.raises(UserError, match=f"cannot split this model's sequences, since .*({reason}).*degree 1"):
        workload(run_of(model_type) | context(2), 2)


def test_rope_that_goes_by_the_length_is_refused_beyond_its_own(tmp_path):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32}
    values = (
        run_of("llama")
        | context(2)
        | {"model.pretrained": str(save_tokenizer(save_tiny_model("llama", tmp_path, **rope)))}
    )
    workload(values, 2)
    with pytest.raises(UserError, match="scaled by each sequence's length, beyond 32 tokens"):
        workload(values | {"training.seq_len": 33}, 2)


def _with_a_shift_that_knows_the_examples(values):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    own = LlamaDecoderLayer.forward

    def forward(self, hidden_states, *args, position_ids=None, **kwargs):
        earlier = torch.where((position_ids > 0).unsqueeze(-1), hidden_states.roll(1, 1), 0)
        return own(self, hidden_states + earlier, *args, position_ids=position_ids, **kwargs)

    LlamaDecoderLayer.forward = forward
    with tiny_trainer(values | {"parallelism.context_parallel_degree": 1}):
        pass
    with tiny_trainer(values):
        pass


def test_the_check_finds_tokens_that_mix_in_any_other_way():
    with pytest.raises(UserError, match="its block 0 mixes tokens outside attention"):
        on_ranks(2, _with_a_shift_that_knows_the_examples, run_of("llama") | FP32 | context(2))


def _exchanged_bytes(values):
    with tiny_trainer(values) as trainer:
        simdevice.reset_counters()
        trainer.step()
        return sum(size for (kind, _), size in simdevice.counters().collective_bytes.items() if kind == "all_to_all")


@pytest.mark.parametrize("more", [{}, OVERLAPPED], ids=["whole", "tiles"])
@pytest.mark.exhaustive_cases("whole")
def test_the_plan_has_its_peak_and_its_bytes(more, tracer):
    values = RUN | context(3) | OFFLOAD | {"model.n_layers": 6, "training.seq_len": 200} | more
    plan = make_plan(tracer, work := workload(values, 3), machine(3))
    assert plan.device.peak_bytes == pytest.approx(max(measured_device_peaks(values, 3, "sim")), rel=0.02)
    to_others = on_ranks(3, _exchanged_bytes, values, device="sim")[0] * 2 / 3
    assert exchanged_bytes(work, machine(3)) == pytest.approx(to_others)
    assert any("With no peer access" in note for note in plan.notes)
