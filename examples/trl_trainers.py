"""TRL's SFT, DPO and GRPO trainers with offload, on one GPU, in full or with LoRA. Install TRL yourself.

python examples/trl_trainers.py {sft,dpo,grpo} [--lora] [--model NAME] [--steps 10] [--output outputs/trl]
"""

import argparse
import json
import warnings
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchtitan_ext import offload_model

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("--lora", action="store_true")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="outputs/trl")
args = parser.parse_args()


def rows(file: str) -> list[dict[str, str]]:
    return list(map(json.loads, (Path(__file__).parent / file).read_text().splitlines()))


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    """GRPO's reward."""
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.model)

# The order matters: the adapters, then offload_model, then the trainer. So the trainer gets no peft_config.
if args.lora:
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
# The rate, the decay and the clipping are set here, and not in the trainer's arguments. So is bf16.
optimizer = offload_model(model, lr=1e-3 if args.lora else 2e-5, max_norm=1.0, dtype=torch.bfloat16)
warnings.filterwarnings("ignore", "clip_grad_norm_")  # the trainer always calls it, for the norm in its log

common = {"processing_class": tokenizer, "optimizers": (optimizer, None)}  # the trainer adds its schedule
settings = {"output_dir": args.output, "max_steps": args.steps, "per_device_train_batch_size": 4, "bf16": False}
settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": []}
answers = [{"prompt": row["instruction"] + "\n", "completion": row["output"]} for row in rows("conversions.jsonl")]

if args.method == "sft":
    trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=Dataset.from_list(answers), **common)
elif args.method == "dpo":
    # In full, TRL would put a second model on the GPU. This takes the reference's figures from ours, at the start.
    config = trl.DPOConfig(**settings, precompute_ref_log_probs=True)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=Dataset.from_list(rows("preferences.jsonl")), **common)
else:
    # With beta=0 there is no reference. Each token that is generated takes all blocks over the bus.
    config = trl.GRPOConfig(**settings, beta=0.0, num_generations=4, max_completion_length=12)
    prompts = Dataset.from_list(answers).select_columns("prompt")
    trainer = trl.GRPOTrainer(model, share_of_digits, config, train_dataset=prompts, **common)

trainer.train()
trainer.save_state()
model.save_pretrained(args.output, state_dict=optimizer.trained_weights())
tokenizer.save_pretrained(args.output)
