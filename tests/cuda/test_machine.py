"""The lines that talk to CUDA itself: pinning, the bus, the allocator's failures, and what is asked of the card."""

import os
import pickle
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import torchtitan_ext
from tests import stubcuda
from tests.support.any_model import MODELS, offload, train_steps
from tests.support.ranks import on_ranks
from tests.support.settings import COMPILE, tensor
from tests.support.stub_runs import observe, on_cards
from tests.support.training import OFFLOAD, TINY, plain_model, tiny_config, tiny_trainer
from torchtitan_ext.errors import UserError
from torchtitan_ext.inference.generation import generate_tokens
from torchtitan_ext.machine import device as devices
from torchtitan_ext.machine.bus import SLICE_BYTES
from torchtitan_ext.machine.pcie import Link
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.planner import gpu as planned

SMALL = {
    "model.n_layers": 2,
    "training.seq_len": 64,
    "training.loss_chunk_tokens": 128,
    "training.global_batch_size": 8,
}


def test_large_weights_cross_the_bus_in_slices():
    step = on_cards("RTX 4090", observe, SMALL | OFFLOAD | {"model.vocab_size": 3 << 16}, ()).last_step
    assert step.largest_upload_bytes == SLICE_BYTES < (3 << 16) * 64 * 2


def test_a_host_that_will_pin_no_more_gets_one_warning_and_pageable_copies():
    limit = {"STUB_CUDA_PINNED_LIMIT_BYTES": str(4 << 20)}
    observed = on_cards("RTX 4090", observe, SMALL | OFFLOAD | {"model.vocab_size": 1 << 15}, (), **limit)
    assert ["would pin no more" in notice for notice in observed.notices] == [True]
    assert observed.last_step.pageable_copies > 1


def _pinned_bytes_during_and_after():
    with tiny_trainer(SMALL | OFFLOAD) as trainer:
        during, held = stubcuda.counters().pinned_bytes, plain_spec(trainer.run.args).numel
    return during, stubcuda.counters().pinned_bytes, held


def test_what_was_pinned_is_unpinned():
    during, after, parameters = on_cards("RTX 4090", _pinned_bytes_during_and_after)
    assert during - after >= 4 * parameters


def _train(values):
    with tiny_trainer(values) as trainer:
        trainer.loop()


def test_running_out_of_memory_gives_advice_and_a_snapshot(tmp_path):
    values = SMALL | {"job.dump_folder": str(tmp_path), "profiling.enable_memory_snapshot": True}
    values |= {"training.seq_len": 1 << 16, "training.loss_chunk_tokens": 1 << 20, "model.vocab_size": 1 << 16}
    with pytest.raises(UserError, match="The device ran out of memory"):
        on_cards("RTX 4090", _train, values)
    (snapshot,) = tmp_path.rglob("*.pickle")
    assert any(entry["action"] == "oom" for entry in pickle.loads(snapshot.read_bytes())["device_traces"][0])


def _facts():
    device = torch.device("cuda", 0)
    questions = devices.device_architecture, devices.multiprocessor_count, devices.has_symmetric_memory
    return [ask(device) for ask in (*questions, devices.has_bf16_units, devices.has_float8_matmul, devices.pci_bus_id)]


@pytest.mark.parametrize(
    ("card", "facts"),
    [
        ("T4", ["sm_75", 40, False, False, False]),
        ("RTX 3090", ["sm_86", 82, False, True, False]),
        ("H100", ["sm_90", 132, True, True, True]),
    ],
)
def test_what_is_asked_of_the_card(card, facts):
    assert on_cards(card, _facts, ranks=2) == [*facts, "0000:01:00.0"]


def _overlaps_tensor_parallel():
    from torch._inductor import config

    with tiny_trainer(SMALL | tensor(2) | COMPILE | {"parallelism.enable_async_tensor_parallel": True}):
        return config._micro_pipeline_tp


def test_asynchronous_tensor_parallel_is_switched_on_only_with_peer_access():
    assert [on_cards(card, _overlaps_tensor_parallel, ranks=2) for card in ("H100", "RTX 4090")] == [True, False]


def _cudnn_was_allowed_in_generation():
    model, allowed, attend = plain_model(tiny_config({})).cuda().bfloat16(), [], F.scaled_dot_product_attention

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    with patch.object(F, "scaled_dot_product_attention", watched):
        tokens = generate_tokens(model, torch.device("cuda"), [5, 6], max_new_tokens=3, vocab_size=320, stop_ids=())
        between = [torch.backends.cuda.cudnn_sdp_enabled() for _ in tokens]
    return allowed, between


def test_generation_keeps_cudnn_out_of_its_own_attention_only():
    assert on_cards("H100", _cudnn_was_allowed_in_generation) == ([False] * 3 * 4, [True] * 3)


def _traffic_under_offload_model(kinds):
    traffic = {}
    for kind in kinds:
        model = MODELS[kind]()
        trained_bytes = sum(2 * parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        optimizer = offload(model, dtype=torch.bfloat16, resident_blocks=kind == "recomputed")
        stubcuda.reset_counters()
        train_steps(model, optimizer, range(2))
        traffic[kind] = optimizer.device.type, stubcuda.counters().bytes_to_host / trained_bytes
        optimizer.load_state_dict(optimizer.state_dict())
    return traffic


@pytest.mark.parametrize("ranks", [1, 2])
def test_offload_model_trains_other_peoples_models(ranks):
    traffic = on_cards("RTX 4090", _traffic_under_offload_model, ["gpt2", "recomputed", "peft"], ranks=ranks)
    assert all(device == "cuda" and gradients_out >= 1 for device, gradients_out in traffic.values()), traffic


def _state_around_train(folder):
    def state():
        return torch.cuda.current_device(), [each.tolist() for each in torch.cuda.get_rng_state_all()]

    del os.environ["LOCAL_RANK"]  # as in a notebook
    torch.cuda.manual_seed_all(7)
    torch.cuda.set_device(1)
    before = state()
    result = torchtitan_ext.train(TINY | SMALL | {"training.steps": 1, "job.dump_folder": folder})
    return before, state(), len(result.metrics)


def test_train_gives_the_caller_its_card_and_generators_back(tmp_path):
    environment = stubcuda.environment(count=2)
    before, after, steps = on_ranks(1, _state_around_train, tmp_path, device="cuda", environment=environment)[0]
    assert after == before and before[0] == 1 and steps == 1


def _bus_ids_that_detection_asks_about():
    with patch.object(planned, "slowest_link", return_value=Link(4, 8)) as slowest_link:
        count, gpu = planned.detect_gpus("auto", used=2)
    return count, gpu.link, slowest_link.call_args.args[0]


def test_the_link_is_looked_up_under_the_names_that_linux_gives_the_cards_in_use():
    environment = stubcuda.CARDS["T4"].environment() | {"STUB_CUDA_COUNT": "3"}
    (found,) = on_ranks(1, _bus_ids_that_detection_asks_about, device="cuda", environment=environment)
    assert found == (3, Link(4, 8), ["0000:01:00.0", "0000:02:00.0"])
