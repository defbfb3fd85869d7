"""LoRA steps of a real model on transformers' modules, and its first loss beside transformers' own.

    python benchmarks/real_transformers.py HUB_ID DATA [--steps 8] [--dtype float32] [--qlora]

DATA is a file of instructions or chats, which are packed. Both losses are without dropout. It then compares its
logits with PEFT's for the exported adapter, and exits with 1 if either differs. With --qlora nothing is compared.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import in_new_process, trainer_for
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.every_model import one_example_at_a_time
from benchmarks.tiny_models import load_model
from torchtitan_ext import export
from torchtitan_ext.data.batch import Batch

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def ours(model: str, data: str, steps: int, dtype: str, settings: dict[str, Any]) -> tuple[Batch, float, float, Tensor]:
    """A batch that is never trained on, its loss before and after, and then the logits of `_prompt`."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchtitan_ext").setLevel(logging.INFO)
    values = {"model.pretrained": model, "lora.enable": True, "training.enable_cpu_offload": True}
    values |= {"training.dataset": "sft", "training.dataset_path": data, "training.steps": steps}
    values |= {"training.local_batch_size": 1, "training.seq_len": 256, "training.mixed_precision_param": dtype}
    values |= {"optimizer.lr": 1e-3, "lr_scheduler.warmup_steps": 0, "activation_checkpoint.mode": "full"}
    with trainer_for(values | settings) as trainer:
        batch, executor = trainer.run.feed.next_batch(), trainer.run.built.executor
        before = executor.summed_loss(batch).item()
        for _ in range(steps):
            trainer.step()
        trainer.engine.wait()
        losses = [loss / batch.trained_tokens for loss in (before, executor.summed_loss(batch).item())]
        trainer.save()
        return batch, *losses, executor.logits(_prompt(batch), torch.ones_like(_prompt(batch), dtype=torch.bool))


def _prompt(batch: Batch) -> Tensor:
    return batch.inputs[:, :32]


@torch.no_grad()
def transformers_loss(model: str, batch: Batch) -> float:
    return one_example_at_a_time(load_model(model), batch).item()


@torch.no_grad()
def peft_logits(model: str, run: str, batch: Batch) -> Tensor:
    from peft import PeftModel

    adapter = export(run, Path(run, "adapter"), dtype="float32")
    return PeftModel.from_pretrained(load_model(model), adapter)(_prompt(batch)).logits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--qlora", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as run:
        settings = {
            "job.dump_folder": run,
            "checkpoint.enable": True,
            "lora.quantize_base": "nf4" if args.qlora else "none",
        }
        batch, before, after, logits = in_new_process(ours, args.model, args.data, args.steps, args.dtype, settings)
        print(f"Held-out loss: {before:.6f} before the steps, and {after:.6f} after.")
        if args.qlora:
            return
        theirs = in_new_process(transformers_loss, args.model, batch)
        error = float((in_new_process(peft_logits, args.model, run, batch) - logits).norm() / logits.norm())
    print(f"transformers starts at {theirs:.6f} ({before / theirs - 1:+.1e}). PEFT's logits differ by {error:.1e}.")
    sys.exit(max(abs(before / theirs - 1), error) > TOLERANCES[args.dtype])


if __name__ == "__main__":
    main()
