"""A family that is defined outside the package gets all that ours do."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import REPOSITORY, parallel_family
from tests.support.adapters import LORA, QLORA, SIZES
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.runs import RUN, final_state, run
from tests.support.training import FP32, OFFLOAD, assert_matches_in_fp32, tiny_config, train, train_each, train_plainly
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.extension import Extension, ParameterSpec
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.planner.plan import make_plan

pytestmark = pytest.mark.quick

FAMILY = SIZES | {"job.extensions": [f"{parallel_family.__name__}:Parallel"], "model.name": "parallel"}
FAMILY |= {"model.flavor": "small", "training.local_batch_size": 6}


def plain(values, read=None):
    args = workload(values).model
    model, random = parallel_family.ParallelFamily().module(args), RandomWeights(args, 0)
    for name, parameter in model.named_parameters():
        parameter.data = read(name) if read else random.read(name, Box.whole(parameter.shape))
    return model


def test_it_is_short():
    assert len(Path(parallel_family.__file__).read_text().splitlines()) < 100


def test_it_trains_with_offload_as_one_plain_process_does(accelerator):
    values = FAMILY | FP32 | {"model.n_layers": 3}
    model = plain(values)
    expected = train_plainly(tiny_config(values), model, lambda batch: model(batch.inputs))
    assert_matches_in_fp32(train(values | OFFLOAD, 2, accelerator(2)), expected)


def test_adapters_find_its_layers_and_nf4_keeps_its_biases():
    values = FAMILY | FP32 | {"model.n_layers": 2, "training.steps": 1}
    full, lora, qlora = train_each([values, values | LORA | {"lora.targets": ["up"]}, values | QLORA])
    assert set(lora.weights) == {f"layers.{layer}.up.lora_{matrix}" for layer in (0, 1) for matrix in "ab"}
    assert lora.losses[0] == pytest.approx(full.losses[0], rel=1e-6)
    assert qlora.losses[0] == pytest.approx(full.losses[0], rel=5e-3)


def test_it_is_planned(tracer):
    work = workload(FAMILY | OFFLOAD)
    predicted = make_plan(tracer, work, machine()).device.peak_bytes
    assert predicted == pytest.approx(measured_device_peaks(FAMILY | OFFLOAD, 1, "sim")[0], rel=1e-4)
    assert work.floor.device < predicted


def _stop_and_resume(folder, values):
    run(folder / "unbroken", values)
    run(folder / "resumed", values, stop_after=2)
    run(folder / "resumed", values)


def test_it_saves_resumes_and_generates(tmp_path):
    values = FAMILY | FP32 | OFFLOAD | {"model.n_layers": 2, "optimizer.lr": 0.02}
    on_ranks(1, _stop_and_resume, tmp_path, values)
    saved = final_state(tmp_path / "resumed")
    torch.testing.assert_close(saved, final_state(tmp_path / "unbroken"), rtol=0, atol=0)

    model, tokenizer = plain(RUN | values, saved.get), load_tokenizer(None)
    tokens = prompt = [tokenizer.bos_id, *tokenizer.encode("The ")]
    for _ in range(12):
        tokens = [*tokens, int(model(torch.tensor([tokens]))[0, -1, : tokenizer.vocab_size].argmax())]
    command = [sys.executable, "-m", "torchtitan_ext", "generate", tmp_path / "resumed", "--prompt", "The "]
    done = subprocess.run([*command, "--max-new-tokens=12"], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.stdout == tokenizer.decode(tokens[len(prompt) :]) + "\n", done.stderr

    with pytest.raises(UserError, match="ParallelFamily has no Hugging Face form"):
        export_checkpoint(tmp_path / "resumed/checkpoint/step-6", tmp_path / "out")


def test_what_it_lacks_is_refused_by_name():
    with pytest.raises(UserError, match="ParallelFamily has no plan for tensor parallel"):
        workload(FAMILY | {"parallelism.tensor_parallel_degree": 2}, 2)
    with pytest.raises(UserError, match=r"training\.tile_tokens .* ParallelBlock has none"):
        train(FAMILY | {"training.tile_tokens": 8})
    with pytest.raises(UserError, match=r"'q_proj' matches no layer.*qkv, merge"):
        workload(FAMILY | LORA | {"lora.targets": ["q_proj"]})
    with pytest.raises(UserError, match="'parallel' is not supported"):
        tiny_config(FAMILY | {"job.extensions": []})


class StackedBlock(parallel_family.ParallelBlock):
    def __init__(self, args):
        super().__init__(args)
        self.experts = torch.nn.ParameterDict({"stack": torch.empty(3, args.dim, args.dim)})

    def forward(self, x, rope, positions):
        return super().forward(x, rope, positions) + x @ self.experts["stack"].mean(0)


class StackedFamily(parallel_family.ParallelFamily):
    def block(self, args, layer):
        return StackedBlock(args)

    def block_parameters(self, args, layer):
        yield from super().block_parameters(args, layer)
        yield ParameterSpec("experts.stack", (3, args.dim, args.dim), "mlp", init_std=0.1)


class Stacked(Extension):
    def families(self):
        return [StackedFamily]


def test_a_weight_of_three_dimensions_is_planned_and_named_where_lora_cannot_reach_it():
    values = FAMILY | {"model.n_layers": 2, "training.steps": 1}
    stacked = values | {"job.extensions": [f"{__name__}:Stacked"]}
    assert workload(stacked).inventory.matrix_numel - workload(values).inventory.matrix_numel == 2 * 3 * 48 * 48
    assert any("experts.stack [3, 48, 48] is not a linear" in notice for notice in train(stacked | LORA).notices)
    with pytest.raises(UserError, match=r"lora\.quantize_base: experts\.stack \[3, 48, 48\]"):
        train(stacked | QLORA)
