"""LoRA steps of a real model on transformers' modules, and its first loss beside transformers' own.

    python benchmarks/real_transformers.py HUB_ID DATA [--steps 8] [--dtype float32]

DATA is a file of instructions or chats, which are packed. Both losses are without dropout. Exits with 1 if they differ.
"""

import argparse
import logging
import sys
from pathlib import Path

import torch
from harness import in_new_process, trainer_for

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.every_model import one_example_at_a_time
from benchmarks.tiny_models import load_model
from torchtitan_ext.data.batch import Batch

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def ours(model: str, data: str, steps: int, dtype: str) -> tuple[Batch, float, float]:
    """A batch that is never trained on, and its loss before and after."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchtitan_ext").setLevel(logging.INFO)
    values = {"model.pretrained": model, "lora.enable": True, "training.enable_cpu_offload": True}
    values |= {"training.dataset": "sft", "training.dataset_path": data, "training.steps": steps}
    values |= {"training.local_batch_size": 1, "training.seq_len": 256, "training.mixed_precision_param": dtype}
    values |= {"optimizer.lr": 1e-3, "lr_scheduler.warmup_steps": 0, "activation_checkpoint.mode": "full"}
    with trainer_for(values) as trainer:
        batch, executor = trainer.run.feed.next_batch(), trainer.run.built.executor
        before = executor.summed_loss(batch).item()
        for _ in range(steps):
            trainer.step()
        trainer.engine.wait()
        return batch, before / batch.trained_tokens, executor.summed_loss(batch).item() / batch.trained_tokens


@torch.no_grad()
def transformers_loss(model: str, batch: Batch) -> float:
    return one_example_at_a_time(load_model(model), batch).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    args = parser.parse_args()
    batch, before, after = in_new_process(ours, args.model, args.data, args.steps, args.dtype)
    theirs = in_new_process(transformers_loss, args.model, batch)
    print(f"transformers: {theirs:.6f}; ours: {before:.6f} ({before / theirs - 1:+.1e}); after the steps: {after:.6f}")
    sys.exit(abs(before / theirs - 1) > TOLERANCES[args.dtype])


if __name__ == "__main__":
    main()
