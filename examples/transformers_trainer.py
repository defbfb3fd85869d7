"""transformers' Trainer with offload, on one GPU. If the machine has several, choose one with CUDA_VISIBLE_DEVICES.

python examples/transformers_trainer.py [--model NAME] [--steps 10] [--output outputs/trainer] [--resume CHECKPOINT]
"""

import argparse
import json
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from torchtitan_ext import offload_model

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="outputs/trainer")
parser.add_argument("--resume")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model)
rows = map(json.loads, (Path(__file__).parent / "conversions.jsonl").read_text().splitlines())
examples = [tokenizer(f"{row['instruction']} {row['output']}").input_ids for row in rows]

# The rate, the decay and the clipping are set here, and not in TrainingArguments. So is bf16.
optimizer = offload_model(model, lr=1e-4, weight_decay=0.1, max_norm=1.0, dtype=torch.bfloat16)
warnings.filterwarnings("ignore", "clip_grad_norm_")  # the Trainer always calls it, for the norm in its log

trainer = Trainer(
    model,
    TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        logging_steps=1,
        save_steps=0.5,
        report_to=[],
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in examples],
    optimizers=(optimizer, None),  # the Trainer adds its schedule
)
trainer.train(args.resume)
model.save_pretrained(args.output, state_dict=optimizer.trained_weights())
tokenizer.save_pretrained(args.output)
