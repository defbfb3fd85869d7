"""Which of transformers' causal language models train here?

    python benchmarks/every_model.py [TYPE ...]

A tiny model of each type takes one step on packed examples, in fp32 on the CPU, offloaded and layer-major. Its loss and
gradients are held against those of transformers' own model on one example at a time. It prints the table of
docs/transformers.md.
"""

import argparse
import json
import logging
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.tiny_models import load_model, save_tiny_model
from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.data.batch import Batch
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.distributed.world import process_group
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.models.transformers.description import describe
from torchtitan_ext.nn.attention import example_spans
from torchtitan_ext.training.run import open_run

TOLERANCE = 1e-4  # of the gradients, whose order of summing differs
SETTINGS = {
    "model.implementation": "transformers",
    "training.mixed_precision_param": "float32",
    "training.enable_cpu_offload": True,
    "training.local_batch_size": 1,
    "training.global_batch_size": 2,
    "training.seq_len": 20,
    "training.loss_chunk_tokens": 7,
    "activation_checkpoint.mode": "full",
}


def packed_batch() -> Batch:
    tokens = torch.randint(4, 256, (2, 21), generator=torch.Generator().manual_seed(0))
    positions = torch.stack([torch.cat([torch.arange(n), torch.arange(20 - n)]) for n in (7, 12)])
    return Batch(tokens[:, :-1], tokens[:, 1:], positions, trained_tokens=40)


def one_example_at_a_time(model, batch: Batch) -> torch.Tensor:
    """The mean loss of the batch's trained tokens."""
    whole_rows = [(slice(None), 0, None)]
    spans = whole_rows if batch.positions is None else example_spans(batch.positions)
    total = 0
    for rows, start, stop in spans:
        logits = model(input_ids=batch.inputs[rows, start:stop], use_cache=False).logits
        total += F.cross_entropy(logits.flatten(0, 1), batch.labels[rows, start:stop].flatten(), reduction="sum")
    return total / batch.trained_tokens


def try_type(model_type: str, folder: Path) -> tuple[str, str]:
    """The outcome, and what explains it."""
    batch = packed_batch()
    try:
        oracle = load_model(save_tiny_model(model_type, folder))
        (expected := one_example_at_a_time(oracle, batch)).backward()
    except Exception as error:
        return "no tiny model", f"{type(error).__name__}: {error}"
    values = SETTINGS | {"model.pretrained": str(folder), "job.dump_folder": str(folder / "run")}
    try:
        loss, gradients, way = _one_step(values, folder, batch)
    except UserError as error:
        return "refused", str(error).replace(f"{folder} cannot be loaded: ", "")
    except Exception:
        return "TRACEBACK", traceback.format_exc(limit=-4)

    theirs = {
        name: each.grad for name, each in oracle.named_parameters(remove_duplicate=False) if each.grad is not None
    }
    lost = {id(each) for each in theirs.values() if each.any()} - {id(theirs.get(name)) for name in gradients}
    error = sum((ours - theirs.get(name, 0)).square().sum() for name, ours in gradients.items()).sqrt()
    error /= sum(ours.square().sum() for ours in gradients.values()).sqrt()
    if lost or not error < TOLERANCE or not abs(loss / expected.item() - 1) < 1e-5:
        return "WRONG", f"loss {loss} for {expected.item()}, gradients off by {error:.1e}, {len(lost)} missing"
    return way, ""


def _one_step(values: dict, folder: Path, batch: Batch) -> tuple[float, dict[str, torch.Tensor], str]:
    load_tokenizer(None).save_pretrained(folder)
    config = config_from_values(values, BUILT_IN)
    with open_run(config) as run:
        built, description = run.built, describe(run.args)
        loss = built.executor.forward_backward(batch).item()
        built.engine.squared_gradient_norm()
        built.engine.update(lr=0.0, gradient_scale=1.0)
        gradients = {}
        for shard in (each for each in built.engine.shards if each.trainable):
            gradient = built.engine.read(shard, "exp_avg", shard.box) / (1 - config.optimizer.beta1)
            weight = built.spec.parameters[shard.name]
            gradient = gradient.unflatten(0, (weight.experts, -1)) if weight.experts else gradient
            gradients[weight.hf_name] = gradient.mT if weight.hf_is_transposed else gradient
        if description.survey.own_attention:
            return loss, gradients, "trains, on its own attention or none, an example at a time"
        return loss, gradients, "trains, with examples apart in some blocks" if built.model.kept_apart else "trains"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    types = parser.parse_args().types
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.getLogger("torchtitan_ext").setLevel(logging.ERROR)
    outcomes = defaultdict(list)
    with process_group(torch.device("cpu"), 60):
        for model_type in types:
            with tempfile.TemporaryDirectory() as folder:
                outcome, detail = try_type(model_type, Path(folder))
            print(json.dumps([model_type, outcome, detail]), file=sys.stderr, flush=True)
            outcomes[f"refused: {detail.partition(' (')[0].rstrip('.')}" if outcome == "refused" else outcome].append(
                model_type
            )
    print(f"transformers {transformers.__version__}\n\n| Outcome | Count | `model_type` |\n|---|--:|---|")
    for outcome, own in sorted(outcomes.items(), key=lambda item: (not item[0].startswith("trains"), -len(item[1]))):
        print(f"| {outcome[0].upper()}{outcome[1:]} | {len(own)} | {', '.join(own)} |")
    sys.exit(bool(outcomes.keys() & {"WRONG", "TRACEBACK"}))


if __name__ == "__main__":
    main()
