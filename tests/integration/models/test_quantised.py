"""Training on a quantised base is training on its dequantised copy, in less memory."""

import json
import logging
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import LORA, QLORA, SIZES
from tests.support.hf_models import load_llama, save_llama
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.quantised import bitsandbytes_settings, fp8_settings, in_four_bits, in_fp8, quantised_copy
from tests.support.ranks import on_ranks
from tests.support.runs import final_state, logged, run
from tests.support.settings import accumulating, recompute
from tests.support.training import FP32, OFFLOAD, REFERENCE, STOCK, assert_matches_in_fp32, train_each
from torchtitan_ext.cli import main
from torchtitan_ext.errors import UserError
from torchtitan_ext.inference.placement import place
from torchtitan_ext.inference.trained import SavedCheckpoint, trained_model
from torchtitan_ext.planner.plan import make_plan
from torchtitan_ext.training import loading

SHORT = SIZES | {"training.steps": 2, "training.global_batch_size": 6, "training.local_batch_size": 2}
FORMATS = {  # each leaves a layer alone without saying so in its config.json
    "fp8": (partial(in_fp8, block=(24, 128)), fp8_settings((24, 128))),
    "nf4": (partial(in_four_bits, nested=True), bitsandbytes_settings()),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """By format, the quantised folder and the dequantised one."""
    source = save_llama(tmp_path_factory.mktemp("source"))
    return {
        name: quantised_copy(source, tmp_path_factory.mktemp(name), *format, left_alone=["1.self_attn.v_proj"])
        for name, format in FORMATS.items()
    }


def on(folder):
    return SHORT | {"model.pretrained": str(folder)}


def test_runs_match_those_on_the_dequantised_folder(bases, tmp_path, accelerator):
    on_disk = OFFLOAD | {"offload.frozen": "disk", "offload.disk_path": str(tmp_path)}
    cases = [
        ("fp8", LORA | on_disk | accumulating(2) | recompute("full")),
        ("fp8", LORA | STOCK | REFERENCE | {"lora.modules_to_save": ["o_proj"]}),
        ("nf4", LORA | FP32 | on_disk),
    ]
    outcomes = train_each([on(folder) | values for name, values in cases for folder in bases[name]], 3, accelerator(3))
    for case, ours, plain in zip(cases, outcomes[::2], outcomes[1::2], strict=True):
        assert (ours.losses, ours.norms) == (plain.losses, plain.norms), case
        assert all(torch.equal(ours.weights[name], weight) for name, weight in plain.weights.items()), case


def test_a_base_is_split_by_tensor_parallel_as_it_is_stored(tmp_path):
    source = save_llama(tmp_path / "source", hidden_size=128, intermediate_size=256)
    runs = [
        on(folder) | LORA | FP32 | {"parallelism.tensor_parallel_degree": 2, "training.local_batch_size": 6}
        for name, format in FORMATS.items()
        for folder in quantised_copy(source, tmp_path / name, *format)
    ]
    outcomes = train_each(runs, 2)
    for ours, plain in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert_matches_in_fp32(ours, plain, LORA["training.max_norm"])


def test_float8_is_refused_on_a_base_that_is_quantised_already(bases):
    with pytest.raises(UserError, match="quantised already"):
        workload(on(bases["fp8"][0]) | LORA | {"model.converters": ["float8"]})


def _run_each(runs):
    """What each run says of its base, or why it is refused."""
    lines, handler, said = [], logging.Handler(), {}
    handler.emit = lambda record: lines.append(record.getMessage())
    loading.logger.addHandler(handler)
    loading.logger.setLevel(logging.INFO)
    for folder, values, stop_after in runs:
        try:
            run(folder, values | {"training.steps": 6}, stop_after)
            said[folder.name] = lines[-1]
        except UserError as error:
            said[folder.name] = str(error)
    return said


@pytest.fixture(scope="module")
def runs(bases, tmp_path_factory):
    root, common = tmp_path_factory.mktemp("runs"), FP32 | {"training.global_batch_size": 2}
    fp8, nf4 = (on(bases[name][0]) | common for name in FORMATS)
    plans = [
        ("fp8", fp8 | LORA, None),
        ("nf4", nf4 | LORA, None),
        ("resumed", fp8 | LORA, 3),
        ("resumed", fp8 | LORA, None),
        ("twice", fp8 | QLORA, 1),
        ("once", on(bases["fp8"][1]) | common | QLORA, 1),
        ("full", nf4, 1),
        ("full, dequantised", on(bases["nf4"][1]) | common, 1),
        ("on a checkpoint", nf4 | LORA | {"checkpoint.initial_load_path": str(root / "full")}, 1),
    ]
    said = on_ranks(1, _run_each, [(root / name, *rest) for name, *rest in plans])[0]
    return SimpleNamespace(root=root, said=said)


def test_the_log_says_what_became_of_the_base(runs):
    assert "in FP8: 13 of the blocks' 14 linear layers are kept as they are stored" in runs.said["fp8"]
    assert "NF4: 11 of the blocks' 14 linear layers are kept" in runs.said["nf4"]  # down_proj's rows cut its blocks
    assert "14 linear layers are quantised a second time" in runs.said["twice"]
    assert runs.said["full"].endswith("it is dequantised while it is read")
    assert "export it, and give that folder as model.pretrained" in runs.said["on a checkpoint"]


def test_a_base_that_is_not_kept_has_its_dequantised_values(runs):
    for ours, plain in (("twice", "once"), ("full", "full, dequantised")):
        assert logged(runs.root / ours, "grad_norm") == logged(runs.root / plain, "grad_norm") != []
    manifest = json.loads((runs.root / "once/checkpoint/step-1/manifest.json").read_text())
    assert "quantization" not in manifest["architecture"]


def test_a_run_resumes(runs):
    whole, resumed = (final_state(runs.root / name) for name in ("fp8", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_exports_and_generation_have_the_model_that_was_trained(bases, runs, name, tmp_path, capsys):
    from peft import PeftModel

    folder, adapter, merged = str(runs.root / name), str(tmp_path / "adapter"), tmp_path / "merged"
    assert main(["export", folder, "--output", adapter, "--dtype", "float32"]) == 0
    assert main(["export", folder, "--output", str(merged), "--dtype", "float32", "--merge"]) == 0
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    peft = PeftModel.from_pretrained(load_llama(bases[name][1]), adapter).merge_and_unload()
    torch.testing.assert_close(load_file(merged / "model.safetensors"), peft.state_dict(), rtol=1e-5, atol=1e-7)

    # With no room on the device, the codes stay on the host.
    model, tokens = trained_model(SavedCheckpoint(runs.root / name / "checkpoint/step-6")), torch.arange(20)[None]
    compact, _ = place(model, torch.device("cpu"), torch.float32, host_bytes=1e9)
    torch.testing.assert_close(compact(tokens), peft(tokens).logits, rtol=1e-4, atol=1e-4)

    def generated(source):
        capsys.readouterr()
        assert main(["generate", str(source), "--prompt", "The", "--max-new-tokens", "6", "--no-chat"]) == 0
        return capsys.readouterr().out

    assert generated(folder) == generated(adapter) == generated(merged) != ""
    assert generated(bases[name][0]) == generated(bases[name][1])


def test_a_plan_needs_only_the_config(bases, tmp_path, tracer, accelerator):
    quantize, settings = FORMATS["fp8"]
    base, plain = quantised_copy(bases["fp8"][1], tmp_path, quantize, settings)
    (tmp_path / "config").mkdir()
    shutil.copy(base / "config.json", tmp_path / "config")
    work, device = workload(on(tmp_path / "config") | LORA), accelerator()
    assert {each.storage for each in work.inventory.spec.parameters.values() if each.is_block_matrix} == {"fp8"}
    assert work.inventory.whole.frozen_bytes < workload(on(plain) | LORA).inventory.whole.frozen_bytes
    if device == "sim":  # on a GPU, cuBLAS's workspaces would hide so small a model
        measured = measured_device_peaks(on(base) | LORA, 1, device)[0]
        assert make_plan(tracer, work, machine()).stage_peak_bytes[0] == pytest.approx(measured, rel=1e-4)
