"""A LoRA step of a real model on chats, and its first loss beside transformers' on the same chats.

    python benchmarks/real_model.py [HUB_ID_OR_FOLDER]

transformers renders and tokenizes each chat itself, and takes only the mask of the trained tokens from us.
SmolLM3-3B, the default, is a download of 6 GB and needs 16 GiB of memory. Exits with 1 if the losses differ.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from harness import in_new_process, trainer_for

from torchtitan_ext.data.batch import IGNORED_LABEL, Batch

CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in (
        ("Why do leaves change colour?", "Trees stop making chlorophyll in autumn, so other pigments show through."),
        ("Give me a word for a fear of heights.", "Acrophobia. Vertigo is the dizziness that may come with it."),
    )
]
SYSTEM = {"role": "system", "content": "Answer briefly. /system_override /no_think"}  # so that no date is rendered
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def ours(model: str, data: Path, dtype: str) -> tuple[Batch, list[float]]:
    values = {"model.pretrained": model, "lora.enable": True, "training.enable_cpu_offload": True}
    values |= {"training.dataset": "sft", "training.dataset_path": str(data), "data.shuffle": False}
    values |= {"training.local_batch_size": 1, "training.seq_len": 160, "training.mixed_precision_param": dtype}
    values |= {"optimizer.lr": 2e-4, "lr_scheduler.warmup_steps": 0, "activation_checkpoint.mode": "full"}
    with trainer_for(values) as trainer:
        batch = trainer.run.feed.next_batch()
        trainer.run.feed.put_back()
        return batch, [trainer.step().loss for _ in range(2)]


@torch.no_grad()
def transformers_loss(name: str, batch: Batch) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rendered = [tokenizer.apply_chat_template([SYSTEM, *chat])["input_ids"] for chat in CHATS]
    starts = (batch.positions[0] == 0).nonzero().flatten()[1:]
    total = 0.0
    for inputs, labels in zip(batch.inputs[0].tensor_split(starts), batch.labels[0].tensor_split(starts), strict=True):
        if len(trained := (labels != IGNORED_LABEL).nonzero().flatten()):
            end = trained[-1] + 1
            ids = next(torch.tensor(ids) for ids in rendered if ids[:end] == inputs[:end].tolist())
            logits = model(ids[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits[trained], ids[trained + 1], reduction="sum").item()
    return total / batch.trained_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "chats.jsonl"
        data.write_text("\n".join(json.dumps({"messages": [SYSTEM, *chat]}) for chat in CHATS))
        runs = {dtype: in_new_process(ours, model, data, dtype) for dtype in TOLERANCES}
    theirs = in_new_process(transformers_loss, model, runs["float32"][0])
    print(f"transformers, float32: {theirs:.6f}")
    for dtype, (_, losses) in runs.items():
        print(f"ours, {dtype}: {losses[0]:.6f} ({losses[0] / theirs - 1:+.1e}), and {losses[1]:.6f} after a step")
    sys.exit(any(abs(losses[0] / theirs - 1) > TOLERANCES[dtype] for dtype, (_, losses) in runs.items()))


if __name__ == "__main__":
    main()
