"""Fine-tune any causal model of transformers with offload, in a loop of your own.

python examples/plain_loop.py [--model NAME] [--steps 10] [--output outputs/plain_loop]
torchrun --standalone --nproc-per-node 2 examples/plain_loop.py
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchtitan_ext import offload_model

MICRO_BATCHES = 2

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="outputs/plain_loop")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model).train()  # on the CPU: it need never fit the GPU
model.gradient_checkpointing_enable()

optimizer = offload_model(model, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, max_norm=1.0, dtype=torch.bfloat16)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

rank, ranks = dist.get_rank(), dist.get_world_size()
rows = map(json.loads, (Path(__file__).parent / "conversions.jsonl").read_text().splitlines())
texts = [f"{row['instruction']} {row['output']}" for row in rows][rank::ranks]

for step in range(args.steps):
    for number in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
        tokens = tokenizer(texts[number % len(texts)], return_tensors="pt").input_ids.to(optimizer.device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        (loss / MICRO_BATCHES).backward()
    optimizer.step()  # it clips, too
    optimizer.zero_grad()
    schedule.step()
    if rank == 0:
        print(f"step {step + 1}: loss {loss.item():.4f}, gradient norm {optimizer.grad_norm:.3f}")

weights = optimizer.trained_weights()  # every rank takes part, and rank 0 gets them
if rank == 0:
    model.save_pretrained(args.output, state_dict=weights)
    tokenizer.save_pretrained(args.output)
dist.destroy_process_group()
