"""Held-out loss of the options that change the maths.

python benchmarks/quality.py pretrain          the debug model, 500 steps, two seeds: exact and compact state
python benchmarks/quality.py finetune FILE     SmolLM2-135M on instructions: exact, compact, LoRA and QLoRA
python benchmarks/quality.py float8 FILE       the same with LoRA, on a bf16 base and on an emulated float8 one

Each state is also updated early, during backward.
"""

import argparse
from typing import Any

from harness import in_new_process, trainer_for

COMMON = {"training.enable_cpu_offload": True, "validation.enable": True, "activation_checkpoint.mode": "none"}
COMMON |= {"offload.update": "after_backward"}
COMPACT = {"optimizer.state": "compact"}
EARLY = {"offload.update": "during_backward"}
PRETRAIN = {
    "training.steps": 500,
    "training.local_batch_size": 4,
    "training.seq_len": 64,
    "lr_scheduler.warmup_steps": 25,
    "data.shuffle": True,
}
FINETUNE = {
    "model.pretrained": "HuggingFaceTB/SmolLM2-135M",
    "training.dataset": "sft",
    "training.epochs": 1,
    "training.local_batch_size": 1,
    "training.seq_len": 512,
    "validation.split_ratio": 0.1,
    "optimizer.lr": 1e-5,
    "lr_scheduler.warmup_steps": 2,
}
LORA = {"lora.enable": True, "optimizer.lr": 5e-4}
FLOAT8 = {"model.converters": ["quantize.linear.float8"], "quantize.linear.float8.emulate": True}


def held_out_losses(values: dict[str, Any]) -> tuple[float, float, int]:
    with trainer_for(COMMON | values) as trainer:
        before = trainer.validate()
        for _ in range(trainer.run.total_steps):
            trainer.step()
        return before, trainer.validate(), trainer.steps_done


def report(name: str, values: dict[str, Any], peer_loss: float | None = None, peer: str = "exact") -> float:
    before, after, steps = in_new_process(held_out_losses, values)
    beside = f", {after / peer_loss - 1:+.2%} from {peer}" if peer_loss else ""
    print(f"{name}: {before:.4f} -> {after:.4f} in {steps} steps{beside}", flush=True)
    return after


def compare_states(name: str, values: dict[str, Any]) -> None:
    exact_loss = report(f"{name}, exact", values)
    for variant, more in {"compact": COMPACT, "exact, early": EARLY, "compact, early": COMPACT | EARLY}.items():
        report(f"{name}, {variant}", values | more, exact_loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pretrain")
    commands.add_parser("finetune").add_argument("file")
    commands.add_parser("float8").add_argument("file")
    args = parser.parse_args()
    if args.command == "pretrain":
        for seed in (0, 1):
            compare_states(f"seed {seed}", PRETRAIN | {"debug.seed": seed})
        return
    values = FINETUNE | {"training.dataset_path": args.file}
    if args.command == "float8":
        report("LoRA on float8", values | LORA | FLOAT8, report("LoRA", values | LORA), "bf16")
        return
    compare_states("full", values)
    report("LoRA", values | LORA)
    report("QLoRA", values | LORA | {"lora.quantize_base": "nf4"})


if __name__ == "__main__":
    main()
